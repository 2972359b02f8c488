"""gzip and deflate for HTTP bodies and gRPC messages. Large ones are handled in a thread, as zlib releases the GIL."""

import asyncio
import concurrent.futures
import functools
import zlib
from collections.abc import Sequence

from inferry.core.errors import InvalidInput, TooLarge, Unsupported, show
from inferry.net.body import too_large
from inferry.net.exchange import Part

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_MAX_INLINE = 64 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_MEMBERS = 1 << 16
#: tritonclient rejects a compressed response that decompresses to more than this.
_MAX_RESPONSE_BYTES = 32 << 20

#: Having only two threads limits the memory that small, highly compressed requests can claim at one time.
_threads = functools.cache(lambda: concurrent.futures.ThreadPoolExecutor(2, "inferry-zlib"))


def require_known(encoding: bytes) -> None:
    if encoding not in _WINDOW_BITS:
        raise Unsupported(f"the encoding {show(encoding.decode('latin-1'))} is not supported; use gzip or deflate")


async def decompress(data: Part, encoding: bytes, limit: int) -> bytes:
    require_known(encoding)
    if len(data) <= _MAX_INLINE and len(result := _inflate(data, encoding, _MAX_INLINE)) <= min(_MAX_INLINE, limit):
        return result
    result = await asyncio.get_running_loop().run_in_executor(_threads(), _inflate, data, encoding, limit)
    if len(result) > limit:
        del result
        raise too_large("the decompressed request", limit)
    return result


async def compress(parts: Sequence[Part], encoding: bytes) -> bytes | None:
    """Return `None` if compression would not help: a large response of random-looking numbers is faster without it."""
    size = sum(map(len, parts))
    if size <= _MAX_INLINE:
        return _deflate(parts, encoding)
    largest = max(parts, key=len)
    sample = largest[len(largest) // 2 :][:4096]
    if size > _MAX_RESPONSE_BYTES or len(zlib.compress(sample, 1)) > 0.8 * len(sample):
        return None
    return await asyncio.get_running_loop().run_in_executor(_threads(), _deflate, parts, encoding)


@functools.lru_cache(maxsize=64)
def negotiate(accept_encoding: bytes) -> bytes | None:
    """Return the encoding that an `Accept-Encoding` header prefers. The first entry wins a tie."""
    best, best_weight = None, 0.0
    for entry in accept_encoding.lower().replace(b" ", b"").split(b","):
        name, _, quality = entry.partition(b";q=")
        try:
            weight = float(quality or 1)
        except ValueError:
            continue
        if name in (b"gzip", b"deflate", b"identity") and weight > best_weight:
            best, best_weight = name, weight
    return None if best == b"identity" else best


def _inflate(data: Part, encoding: bytes, limit: int) -> bytes:
    """Decompress up to one byte past `limit`. gzip data is a series of members whose contents are joined (RFC 1952)."""
    name, rest, room = encoding.decode(), memoryview(data), limit + 1
    chunks: list[bytes] = []
    step = len(rest)
    for _ in range(_MAX_MEMBERS):
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        while rest and not inflater.eof:
            try:
                chunks.append(inflater.decompress(given := rest[:step], room))
            except zlib.error as error:
                raise InvalidInput(f"the request is not valid {name}: {error}") from None
            if not (room := room - len(chunks[-1])):
                return b"".join(chunks)
            rest, step = rest[len(given) - len(inflater.unused_data) :], 2 * step
        if not inflater.eof:
            raise InvalidInput(f"the request's {name} data is cut short")
        if not rest:
            return b"".join(chunks)
        if encoding == b"deflate" or rest[:2] != _GZIP_MAGIC:
            raise InvalidInput(f"the request's {name} data has bytes after its end")
        step = 1024  # zlib copies the input that follows a member, so large steps would take quadratic time.
    raise TooLarge(f"the request's {name} data has more than {_MAX_MEMBERS} members")


def _deflate(parts: Sequence[Part], encoding: bytes) -> bytes:
    return zlib.compress(b"".join(parts), 1, _WINDOW_BITS[encoding])
