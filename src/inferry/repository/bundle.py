"""Writes and reads bundles, a chunk at a time. docs/formats.md describes the format."""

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
CHUNK_BYTES = 1 << 20
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 32 << 20
#: The limit on the bytes between two members. `tarfile` would hold a header of any size in memory.
_MAX_GAP_BYTES = 4 * CHUNK_BYTES
#: The header has no file name, no time and no operating system.
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_DECODE_ERRORS = gzip.BadGzipFile, zlib.error, tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError

#: A function that returns up to the given number of bytes, and no bytes at the end of the input.
Read = Callable[[int], bytes]
#: Each item is a file's path in the manifest and the chunks of that file.
Contents = Iterable[tuple[str, Iterable[bytes]]]


def write(
    manifest: Manifest, paths: dict[str, Path], advance: Callable[[int], None] = lambda _: None
) -> Iterator[bytes]:
    """Yield the bundle, whose bytes depend only on the files. Chunks that compress badly are stored uncompressed."""
    yield _GZIP_HEADER
    checksum = size = 0
    for chunk in _rechunked(_tar(manifest, paths)):
        checksum, size = zlib.crc32(chunk, checksum), size + len(chunk)
        advance(len(chunk))
        sample = chunk[len(chunk) // 2 :][:8192]
        deflater = zlib.compressobj(6 if len(zlib.compress(sample, 1)) < 0.85 * len(sample) else 0, wbits=-15)
        yield deflater.compress(chunk) + deflater.flush(zlib.Z_SYNC_FLUSH)
    yield zlib.compress(b"", wbits=-15) + struct.pack("<II", checksum, size % 2**32)


def read(source: Read) -> tuple[Manifest, Contents]:
    """Open a bundle. The contents are validated as they are read, so do not use them before they are exhausted."""
    stream = _BoundedReader(source)
    with _as_invalid_input():
        archive = tarfile.open(fileobj=stream, mode="r|", bufsize=64 * 1024)  # type: ignore[call-overload]  # noqa: SIM115
        first = archive.next()
        if first is None or first.name != _MANIFEST or not _is_regular_file(first) or first.size > _MAX_MANIFEST_BYTES:
            raise InvalidInput(f"this is not a bundle: its first member is not a {_MANIFEST}")
        manifest = decode(b"".join(_member_chunks(archive, first, stream)))
    return manifest, _contents(archive, manifest, stream)


def _contents(archive: tarfile.TarFile, manifest: Manifest, stream: "_BoundedReader") -> Contents:
    unread = dict(manifest.files)
    with _as_invalid_input():
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # It keeps every header, and each may be megabytes.
            archive.pax_headers = {}
            shown = show(member.name, 200)
            if not _is_regular_file(member):
                raise InvalidInput(f"the bundle's member {shown} is not a regular file")
            if (entry := unread.pop(member.name, None)) is None:
                raise InvalidInput(f"the bundle's member {shown} is not in its manifest, or comes twice")
            if member.size != entry.size:
                raise InvalidInput(f"the bundle was altered: {shown} has {member.size} bytes, not {entry.size}")
            altered = InvalidInput(f"the bundle was altered: the SHA-256 of {shown} is not its manifest's")
            yield member.name, _verified(_member_chunks(archive, member, stream), entry, altered)
        while stream.read(CHUNK_BYTES):  # gzip's own checksum comes last.
            pass
    if unread:
        raise InvalidInput(f"the bundle is not whole: it lacks {show(min(unread), 200)}")


def _member_chunks(archive: tarfile.TarFile, member: tarfile.TarInfo, stream: "_BoundedReader") -> Iterator[bytes]:
    stream.remaining = member.size + _MAX_GAP_BYTES
    file = archive.extractfile(member)
    assert file is not None
    with _as_invalid_input():
        yield from _chunks_of(file)


def _is_regular_file(member: tarfile.TarInfo) -> bool:
    return member.isreg() and not member.issparse() and member.size >= 0


def _verified(chunks: Iterable[bytes], entry: Entry, mismatch: Exception) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != entry.sha256:
        raise mismatch


def _tar(manifest: Manifest, paths: dict[str, Path]) -> Iterator[bytes]:
    text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    yield from _with_header(_MANIFEST, Entry(len(text), ""), [text])
    for name, entry in manifest.files.items():
        changed = Conflict(f"{paths[name]} changed while it was being exported")
        try:
            with paths[name].open("rb") as file:
                yield from _with_header(name, entry, _verified(_chunks_of(file), entry, changed))
        except OSError as error:
            raise LoadError(f"cannot read {paths[name]}: {error.strerror}") from None
    yield bytes(2 * tarfile.BLOCKSIZE)


def _with_header(name: str, entry: Entry, chunks: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size, header.mode = entry.size, 0o755 if entry.executable else 0o644
    yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
    yield from chunks
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _rechunked(parts: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for part in parts:
        buffer += part
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)


@contextlib.contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise InvalidInput("the bundle is cut short") from None
    except _DECODE_ERRORS as error:
        raise InvalidInput(f"the bundle is damaged, or is no tar.gz: {str(error)[:200]}") from None


class _BoundedReader:
    """Decompresses a gzip stream, and refuses to inflate more bytes than the archive's members account for."""

    def __init__(self, source: Read) -> None:
        compressed: Any = types.SimpleNamespace(read=source)
        self._file = gzip.GzipFile(fileobj=compressed, mode="rb")
        self.remaining = _MAX_GAP_BYTES

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.remaining -= len(data)
        if self.remaining < 0:
            raise InvalidInput("the bundle holds more than its manifest lists")
        return data
