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

_PIECE, _OVERLAP = 1 << 20, 1024
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7zXZ": lzma.open, b"]\0": lzma.open}
_LZ4 = b"\x04\x22\x4d\x18"
#: What may follow a module's name in a reference: the attribute's name, or its place in the memo, and STACK_GLOBAL.
_STACK_GLOBAL = rb"(?:\.[\w.]+)?\x94?(?:\x8c.[\w.]+\x94?|h.|j....)\x93"


def modules_beside(file: Path) -> list[Path]:
    folder = file.parent
    names = {entry.name.partition(".")[0] for entry in folder.iterdir()}
    modules = {name: path for name in names if (path := module_in(folder, name)) is not None and path != file}
    if not modules:
        return []
    # The runtime looks for what the training script defined in the modules beside the file.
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
    """Another model or a folder of data may well have the name of a column or a label."""
    return not (path / "__init__.py").is_file() if path.is_dir() else path.suffix == ".py" and defines_model(path)


def _reference(module: str, *, strict: bool) -> bytes:
    """Unless `strict`, any string with the name counts, since a function that cloudpickle saved may import it."""
    name = re.escape(module.encode())
    forms = [
        rb"c%b(?:\.[\w.]+)?\n[\w.]+\n" % name,
        rb"\x8c.%b%b" % (name, _STACK_GLOBAL),
        rb'"__module__": "%b[."]' % name,
    ]
    return b"|".join(forms if strict else [*forms, _string(module), rb"(?:\x8c.|X.\0\0\0)%b\.\w" % name])


def _string(text: str) -> bytes:
    """The text as a pickle holds it, after its length, or as the JSON of a skops file does."""
    data = text.encode()
    return rb'%b(?:\0\0\0)?%b|"%b"' % (re.escape(bytes([len(data) % 256])), re.escape(data), re.escape(data))


def _search(file: Path, patterns: dict[tuple[str, str], bytes]) -> set[tuple[str, str]]:
    found: set[tuple[str, str]] = set()
    tail = b""
    try:
        for piece in _decompressed(file):
            text = tail + piece
            for key in patterns.keys() - found:
                if key[1].encode() in text and re.search(patterns[key], text, re.DOTALL):
                    found.add(key)
            tail = text[-_OVERLAP:]
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise LoadError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    return found


def _decompressed(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        opening = stream.peek(8)
        if opening.startswith(b"PK\x03\x04"):  # PyTorch and skops keep the arrays in members of their own.
            with zipfile.ZipFile(stream) as archive:
                for name in archive.namelist():
                    if name.endswith((".pkl", "schema.json")):
                        yield archive.read(name)
        elif opening.startswith(_LZ4):
            raise Unsupported(f"cannot tell which modules {file.name} needs, since it is compressed with LZ4")
        elif opening.startswith(b"x"):  # zlib, which is joblib's default.
            inflater = zlib.decompressobj()
            while not inflater.eof and (data := inflater.unconsumed_tail or stream.read(_PIECE)):
                yield inflater.decompress(data, _PIECE)
        else:
            opener = next((each for magic, each in _OPENERS.items() if opening.startswith(magic)), None)
            content = stream if opener is None else opener(stream)
            yield from iter(lambda: content.read(_PIECE), b"")
