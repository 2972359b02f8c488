"""Parses HTTP/1.1 headers and chunked bodies with llhttp. A body of known length needs no parser."""

import re
from collections.abc import Collection, Mapping

import httptools
import msgspec

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from inferry.net.status import headers_too_large

#: A chunked body can end only after a blank line. One that spans two reads ends within the first two bytes of a read.
_BLANK_LINE = re.compile(rb"\n\r(?=\n)")


class ParsedHeaders(msgspec.Struct, gc=False):
    """A parsed request line and its headers."""

    method: bytes
    target: bytes
    headers: Mapping[bytes, bytes]
    #: The length of the body, or `None` if the body is chunked.
    length: int | None
    keep_alive: bool
    is_http10: bool
    #: The names as the client wrote them.
    header_names: Collection[bytes] = ()


class HeaderParser:
    """Parses request lines and headers, one complete set at a time."""

    def __init__(self) -> None:
        self._fields: dict[bytes, bytes] = {}
        #: httptools calls this for each header. A built-in method spares it a Python frame each time.
        self.on_header = self._fields.setdefault

    def parse(self, data: bytes) -> ParsedHeaders:
        """Parse a request line and headers that end in a blank line."""
        self.check(data)
        fields = self._fields
        headers = {name.lower(): value.rstrip() for name, value in fields.items()}
        if (count := data.count(b"\n") - 2) > MAX_HEADER_COUNT:
            raise headers_too_large()
        if len(headers) != count:
            headers = _join_repeated(data)
        request_line = data[: data.index(b"\r")]
        method, target = request_line.split()[:2]
        length: int | None = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
        if b"transfer-encoding" in headers:
            if (coding := headers[b"transfer-encoding"]).lower() != b"chunked":
                raise Unsupported(f"Transfer-Encoding {show(coding.decode('latin-1'))} is not supported")
            length = None
        if target.startswith((b"http://", b"https://")):  # A client uses this absolute form for a proxy.
            headers[b"host"], _, path = target.partition(b"//")[2].partition(b"/")
            target = b"/" + path
        keep_alive = is_http11 = request_line.endswith(b" HTTP/1.1")
        if b"connection" in headers:
            options = headers[b"connection"].lower().replace(b",", b" ").split()
            keep_alive = b"close" not in options and (is_http11 or b"keep-alive" in options)
        return ParsedHeaders(method, target, headers, length, keep_alive, not is_http11, tuple(fields))

    def check(self, data: bytes) -> None:
        """Reject bytes that can never become valid headers, such as a TLS handshake. They need not be complete."""
        if len(data) > MAX_HEADER_BYTES:
            raise headers_too_large()
        self._fields.clear()
        try:
            httptools.HttpRequestParser(self).feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # A server may ignore an offer to switch protocols, such as Java's client makes.
        except httptools.HttpParserError as error:
            raise InvalidInput(f"malformed HTTP request: {error}") from None


def _join_repeated(data: bytes) -> dict[bytes, bytes]:
    """Read headers that llhttp has accepted, and join the values of each repeated name with commas."""
    values: dict[bytes, list[bytes]] = {}
    for line in data.splitlines()[1:-1]:
        name, colon, value = line.partition(b":")
        if colon:
            values.setdefault(name.lower(), []).append(value.strip(b" \t"))
    return {name: b",".join(each) for name, each in values.items()}


class ChunkedParser:
    """Decodes one chunked body, and discards its trailers."""

    def __init__(self) -> None:
        self.ended = False
        self._chunks: list[bytes] = []
        self._framing_bytes = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the body's bytes in `data`, and whatever follows the end of the body.

        llhttp does not report where in its input a message ended, so it is fed up to each possible end in turn.
        """
        start = 0
        try:
            for stop in (1, 2, *(match.end() + 1 for match in _BLANK_LINE.finditer(data)), len(data)):
                self._parser.feed_data(data[start:stop])
                start = stop
                if self.ended:
                    del self._parser
                    break
        except httptools.HttpParserError as error:
            raise InvalidInput(f"malformed chunked body: {error}") from None
        body = b"".join(self._chunks)
        self._chunks.clear()
        self._framing_bytes = 0 if body else self._framing_bytes + len(data)
        if self._framing_bytes > MAX_HEADER_BYTES:
            raise headers_too_large()
        return body, data[start:]

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        self.ended = True
