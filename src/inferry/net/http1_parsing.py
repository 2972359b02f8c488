"""Parses HTTP/1.1 headers and chunked bodies with llhttp. A body of known length needs no parser."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import httptools

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from inferry.net.status import headers_too_large

_MAX_CACHED_BYTES = 2048
#: A chunked body can end only after a blank line. One that spans two reads ends within the first two bytes of a read.
_BLANK_LINE = re.compile(rb"\n\r(?=\n)")


class ParsedHeaders(NamedTuple):
    """A parsed request line and its headers."""

    method: bytes
    target: bytes
    headers: Mapping[bytes, bytes]
    #: The length of the body, or `None` if the body is chunked.
    length: int | None
    keep_alive: bool
    is_http10: bool
    #: `Exchange` documents this field and the next.
    headers_key: object = None
    header_names: Sequence[bytes] = ()


def parse_headers(data: bytes) -> ParsedHeaders:
    """Parse a request line and headers that end in a blank line. Results are cached, since clients repeat headers."""
    return _parse_cached(data) if len(data) <= _MAX_CACHED_BYTES else _parse(data)


def check_partial_headers(data: bytes) -> None:
    """Reject bytes that can never become valid headers, such as a TLS handshake, without waiting for their end."""
    _HeaderParser().feed(data)


class _HeaderParser:
    """Collects what httptools reports about a request line and its headers."""

    def __init__(self) -> None:
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self.header_names: list[bytes] = []
        #: The method, the HTTP version, and whether to keep the connection alive.
        self.summary: tuple[bytes, str, bool] | None = None

    def feed(self, data: bytes) -> None:
        if len(data) > MAX_HEADER_BYTES:
            raise headers_too_large()
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # A server may ignore an offer to switch protocols, such as Java's client makes.
        except httptools.HttpParserError as error:
            raise InvalidInput(f"malformed HTTP request: {error}") from None
        finally:
            del self._parser  # This breaks a reference cycle.

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.header_names.append(name)
        self.fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.summary = (self._parser.get_method(), self._parser.get_http_version(), self._parser.should_keep_alive())


def _parse(data: bytes) -> ParsedHeaders:
    parsed = _HeaderParser()
    parsed.feed(data)
    if parsed.summary is None:
        raise InvalidInput("malformed HTTP request: its head is not whole")
    if len(parsed.fields) > MAX_HEADER_COUNT:
        raise headers_too_large()
    method, version, keep_alive = parsed.summary
    headers: dict[bytes, bytes] = {}
    for name, value in parsed.fields:
        headers[name] = headers[name] + b"," + value if name in headers else value
    length: int | None = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    if (coding := headers.get(b"transfer-encoding")) is not None:
        if coding.lower() != b"chunked":
            raise Unsupported(f"Transfer-Encoding {show(coding.decode('latin-1'))} is not supported")
        length = None
    target = parsed.target
    if target.startswith((b"http://", b"https://")):  # A client uses this absolute form for a proxy.
        headers[b"host"], _, path = target.partition(b"//")[2].partition(b"/")
        target = b"/" + path
    return ParsedHeaders(method, target, headers, length, keep_alive, version != "1.1", None, parsed.header_names)


@functools.lru_cache(maxsize=1024)
def _parse_cached(data: bytes) -> ParsedHeaders:
    return _parse(data)._replace(headers_key=object())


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
