"""`--cors-origin`: the headers that let a web page from another origin call the server."""

from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from inferry.core.errors import InvalidInput, show
from inferry.net.exchange import Headers

#: A browser sends this header in a preflight request, with which it asks whether the real request may be sent.
REQUESTED_METHOD = b"access-control-request-method"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class CorsOrigins:
    """The allowed origins. No page may send cookies or a password that the browser has stored; it sends a key."""

    def __init__(self, origins: Iterable[str] = ()) -> None:
        self._origins = frozenset(map(_as_browsers_send_it, origins))

    def __bool__(self) -> bool:
        return bool(self._origins)

    def allows(self, origin: bytes | None) -> bool:
        return origin is not None and (b"*" in self._origins or origin.lower() in self._origins)

    def response_headers(self, origin: bytes) -> Headers:
        allowed = b"*" if b"*" in self._origins else origin
        return (b"access-control-allow-origin", allowed), (b"access-control-expose-headers", b"*"), (b"vary", b"origin")


def preflight_headers(request: Mapping[bytes, bytes]) -> Headers:
    return (
        (b"access-control-allow-methods", request[REQUESTED_METHOD]),
        (b"access-control-allow-headers", request.get(b"access-control-request-headers", b"authorization")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"600"),
    )


def _as_browsers_send_it(origin: str) -> bytes:
    if origin == "*":
        return b"*"
    try:
        url = urlsplit(origin.strip().lower())
        if not (url.scheme and url.hostname) or url.path.strip("/") or url.query or {"*", "@"} & {*url.netloc}:
            raise ValueError
        host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname.encode("idna").decode()
        port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
    except ValueError:
        raise InvalidInput(
            f"--cors-origin: expected * or an origin such as https://example.com, got {show(origin)}"
        ) from None
    return f"{url.scheme}://{host}{port}".encode()
