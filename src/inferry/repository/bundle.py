"""Writes and reads bundles, a piece at a time. docs/formats.md has the format."""

import contextlib
import gzip
import hashlib
import struct
import tarfile
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from inferry.core.errors import Conflict, InvalidInput, LoadError, show
from inferry.repository.manifest import Entry, Manifest, decode

SUFFIX = ".inferry.tar.gz"
PIECE = 1 << 20
_MANIFEST = "manifest.json"
_MAX_MANIFEST = 32 << 20
#: What may stand between two members. `tarfile` would hold a header of any size in memory.
_MAX_BETWEEN = 4 * PIECE
#: With no name, no time and no operating system.
_GZIP_HEAD = b"\x1f\x8b\x08" + bytes(6) + b"\xff"

#: Gives up to that many bytes, and none at the end.
Read = Callable[[int], bytes]
#: A file's path in the manifest, and its bytes in pieces.
Contents = Iterable[tuple[str, Iterable[bytes]]]


def write(
    manifest: Manifest, paths: dict[str, Path], advance: Callable[[int], None] = lambda _: None
) -> Iterator[bytes]:
    """The same bytes for the same files. A piece that will not shrink, as weights seldom do, is stored as it is."""
    yield _GZIP_HEAD
    checksum = size = 0
    for piece in _in_pieces(_tar(manifest, paths)):
        checksum, size = zlib.crc32(piece, checksum), size + len(piece)
        advance(len(piece))
        sample = piece[len(piece) // 2 :][:8192]
        deflater = zlib.compressobj(6 if len(zlib.compress(sample, 1)) < 0.85 * len(sample) else 0, wbits=-15)
        yield deflater.compress(piece) + deflater.flush(zlib.Z_SYNC_FLUSH)
    yield zlib.compress(b"", wbits=-15) + struct.pack("<II", checksum, size % 2**32)


def read(source: Read) -> tuple[Manifest, Contents]:
    """The contents raise at the first fault that they find, so nothing of them may be used before their end."""
    stream = _Allowance(source)
    with _refusing():
        archive = tarfile.open(fileobj=stream, mode="r|", bufsize=64 * 1024)  # type: ignore[call-overload]  # noqa: SIM115
        first = archive.next()
        if first is None or first.name != _MANIFEST or not _is_plain(first) or first.size > _MAX_MANIFEST:
            raise InvalidInput(f"this is not a bundle: its first member is not a {_MANIFEST}")
        manifest = decode(b"".join(_member(archive, first, stream)))
    return manifest, _contents(archive, manifest, stream)


def _contents(archive: tarfile.TarFile, manifest: Manifest, stream: "_Allowance") -> Contents:
    due = dict(manifest.files)
    with _refusing():
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header, each of megabytes.
            archive.pax_headers = {}
            shown = show(member.name, 200)
            if not _is_plain(member):
                raise InvalidInput(f"the bundle's member {shown} is not a regular file")
            if (entry := due.pop(member.name, None)) is None:
                raise InvalidInput(f"the bundle's member {shown} is not in its manifest, or comes twice")
            if member.size != entry.size:
                raise InvalidInput(f"the bundle was altered: {shown} has {member.size} bytes, not {entry.size}")
            altered = InvalidInput(f"the bundle was altered: the SHA-256 of {shown} is not its manifest's")
            yield member.name, _verified(_member(archive, member, stream), entry, altered)
        while stream.read(PIECE):  # gzip's own checksum comes last.
            pass
    if due:
        raise InvalidInput(f"the bundle is not whole: it lacks {show(min(due), 200)}")


def _member(archive: tarfile.TarFile, member: tarfile.TarInfo, stream: "_Allowance") -> Iterator[bytes]:
    stream.left = member.size + _MAX_BETWEEN
    file = archive.extractfile(member)
    assert file is not None
    with _refusing():
        yield from _pieces_of(file)


def _is_plain(member: tarfile.TarInfo) -> bool:
    return member.isreg() and not member.issparse() and member.size >= 0


def _verified(pieces: Iterable[bytes], entry: Entry, otherwise: Exception) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        yield piece
    if digest.hexdigest() != entry.sha256:
        raise otherwise


def _tar(manifest: Manifest, paths: dict[str, Path]) -> Iterator[bytes]:
    text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    yield from _with_header(_MANIFEST, Entry(len(text), ""), [text])
    for name, entry in manifest.files.items():
        changed = Conflict(f"{paths[name]} changed while it was being exported")
        try:
            with paths[name].open("rb") as file:
                yield from _with_header(name, entry, _verified(_pieces_of(file), entry, changed))
        except OSError as error:
            raise LoadError(f"cannot read {paths[name]}: {error.strerror}") from None
    yield bytes(2 * tarfile.BLOCKSIZE)


def _with_header(name: str, entry: Entry, pieces: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size, header.mode = entry.size, 0o755 if entry.executable else 0o644
    yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
    yield from pieces
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE), b"")


def _in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for part in parts:
        buffer += part
        if len(buffer) >= PIECE:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise InvalidInput("the bundle is cut short") from None
    except (
        gzip.BadGzipFile,
        zlib.error,
        tarfile.TarError,
        ValueError,
        OverflowError,
        IndexError,
        RecursionError,
    ) as error:
        raise InvalidInput(f"the bundle is damaged, or is no tar.gz: {str(error)[:200]}") from None


class _Allowance:
    """A gzip stream's bytes, of which no more are inflated than its members account for."""

    def __init__(self, source: Read) -> None:
        compressed: Any = types.SimpleNamespace(read=source)
        self._file = gzip.GzipFile(fileobj=compressed, mode="rb")
        self.left = _MAX_BETWEEN

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise InvalidInput("the bundle holds more than its manifest lists")
        return data
