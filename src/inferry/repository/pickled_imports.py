"""Finds the modules beside a pickle that loading it imports, without unpickling it.

The file is searched for names, because joblib puts raw arrays between the opcodes and `pickletools` cannot read that.
"""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferry.core.errors import LoadError, Unsupported
from inferry.core.scripts import importable_definitions
from inferry.repository.formats import defines_model
from inferry.repository.imports import module_in

_CHUNK_BYTES, _OVERLAP_BYTES = 1 << 20, 1024
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7zXZ": lzma.open, b"]\0": lzma.open}
_LZ4 = b"\x04\x22\x4d\x18"
#: In a reference, the module's name is followed by the attribute's name or memo index, and then by STACK_GLOBAL.
_STACK_GLOBAL = rb"(?:\.[\w.]+)?\x94?(?:\x8c.[\w.]+\x94?|h.|j....)\x93"


def modules_beside(file: Path) -> list[Path]:
    folder = file.parent
    names = {entry.name.partition(".")[0] for entry in folder.iterdir()}
    modules = {name: path for name in names if (path := module_in(folder, name)) is not None and path != file}
    if not modules:
        return []
    # The runtime searches the modules beside the file for the names that the training script defined in `__main__`.
    definitions = {path: importable_definitions(path) for path in modules.values() if path.suffix == ".py"}
    patterns = {name: _reference(name, strict=_is_ambiguous(path)) for name, path in modules.items()}
    attributes = {name: _string(name) + b"|\n%b\n" % name.encode() for name in set().union(*definitions.values())}
    found = _search(
        file,
        {("module", name): pattern for name, pattern in (patterns | {"__main__": b"__main__"}).items()}
        | {("attribute", name): pattern for name, pattern in attributes.items()},
    )
    needed = {path for name, path in modules.items() if ("module", name) in found}
    if ("module", "__main__") in found:
        needed |= {path for path, own in definitions.items() if any(("attribute", name) in found for name in own)}
    return sorted(needed)


def _is_ambiguous(path: Path) -> bool:
    """Return whether the path is another model or a data folder, which may share its name with a column or label."""
    return not (path / "__init__.py").is_file() if path.is_dir() else path.suffix == ".py" and defines_model(path)


def _reference(module: str, *, strict: bool) -> bytes:
    """Match references to a module. Unless `strict`, its bare name counts: a cloudpickled function may import it."""
    name = re.escape(module.encode())
    forms = [
        rb"c%b(?:\.[\w.]+)?\n[\w.]+\n" % name,
        rb"\x8c.%b%b" % (name, _STACK_GLOBAL),
        rb'"__module__": "%b[."]' % name,
    ]
    return b"|".join(forms if strict else [*forms, _string(module), rb"(?:\x8c.|X.\0\0\0)%b\.\w" % name])


def _string(text: str) -> bytes:
    """Return a pattern for the text as a length-prefixed pickle string, or as a JSON string in a skops file."""
    data = text.encode()
    return rb'%b(?:\0\0\0)?%b|"%b"' % (re.escape(bytes([len(data) % 256])), re.escape(data), re.escape(data))


def _search(file: Path, patterns: dict[tuple[str, str], bytes]) -> set[tuple[str, str]]:
    found: set[tuple[str, str]] = set()
    tail = b""
    try:
        for chunk in _decompressed(file):
            text = tail + chunk
            for key in patterns.keys() - found:
                if key[1].encode() in text and re.search(patterns[key], text, re.DOTALL):
                    found.add(key)
            tail = text[-_OVERLAP_BYTES:]
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise LoadError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    return found


def _decompressed(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        header = stream.peek(8)
        if header.startswith(b"PK\x03\x04"):  # PyTorch and skops keep the arrays in members of their own.
            with zipfile.ZipFile(stream) as archive:
                for name in archive.namelist():
                    if name.endswith((".pkl", "schema.json")):
                        yield archive.read(name)
        elif header.startswith(_LZ4):
            raise Unsupported(f"cannot tell which modules {file.name} needs, since it is compressed with LZ4")
        elif header.startswith(b"x"):  # This is zlib, which is joblib's default.
            inflater = zlib.decompressobj()
            while not inflater.eof and (data := inflater.unconsumed_tail or stream.read(_CHUNK_BYTES)):
                yield inflater.decompress(data, _CHUNK_BYTES)
        else:
            opener = next((each for magic, each in _OPENERS.items() if header.startswith(magic)), None)
            content = stream if opener is None else opener(stream)
            yield from iter(lambda: content.read(_CHUNK_BYTES), b"")
