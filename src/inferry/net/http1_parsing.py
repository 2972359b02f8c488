"""Reads HTTP/1.1 heads and chunked bodies with llhttp. A body of known length needs no parser."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import httptools

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from inferry.net.status import headers_too_large

_MAX_REMEMBERED = 2048
#: A chunked body can end only here, or in the first two bytes of a read, where this may have been cut.
_BLANK_LINE = re.compile(rb"\n\r(?=\n)")


class Head(NamedTuple):
    method: bytes
    #: Still percent-encoded, and with its query.
    target: bytes
    headers: Mapping[bytes, bytes]
    #: Of the body. `None` if it is chunked.
    length: int | None
    keep_alive: bool
    #: HTTP/1.0, which has no chunks.
    legacy: bool
    #: See `Exchange.head_key`.
    key: object = None
    #: See `Exchange.header_names`.
    names: Sequence[bytes] = ()


def parse_head(data: bytes) -> Head:
    """Parse a request line and its headers, with the blank line after them.

    Callers send the same few heads again and again, so each is parsed once.
    """
    return _remembered(data) if len(data) <= _MAX_REMEMBERED else _parse_head(data)


def check_unfinished_head(data: bytes) -> None:
    """Refuse what can never become a head, such as a TLS handshake, without waiting for its end."""
    _HeadParser().feed(data)


class _HeadParser:
    def __init__(self) -> None:
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self.names: list[bytes] = []
        self.facts: tuple[bytes, str, bool] | None = None

    def feed(self, data: bytes) -> None:
        if len(data) > MAX_HEADER_BYTES:
            raise headers_too_large()
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # An offer to switch protocols, as Java's client makes, may be ignored.
        except httptools.HttpParserError as error:
            raise InvalidInput(f"malformed HTTP request: {error}") from None
        finally:
            del self._parser  # It refers back to this object.

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.names.append(name)
        self.fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.facts = (self._parser.get_method(), self._parser.get_http_version(), self._parser.should_keep_alive())


def _parse_head(data: bytes) -> Head:
    parsed = _HeadParser()
    parsed.feed(data)
    if parsed.facts is None:
        raise InvalidInput("malformed HTTP request: its head is not whole")
    if len(parsed.fields) > MAX_HEADER_COUNT:
        raise headers_too_large()
    method, version, keep_alive = parsed.facts
    headers: dict[bytes, bytes] = {}
    for name, value in parsed.fields:
        headers[name] = headers[name] + b"," + value if name in headers else value
    length: int | None = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    if (coding := headers.get(b"transfer-encoding")) is not None:
        if coding.lower() != b"chunked":
            raise Unsupported(f"Transfer-Encoding {show(coding.decode('latin-1'))} is not supported")
        length = None
    target = parsed.target
    if target.startswith((b"http://", b"https://")):  # As a client writes it for a proxy.
        headers[b"host"], _, path = target.partition(b"//")[2].partition(b"/")
        target = b"/" + path
    return Head(method, target, headers, length, keep_alive, version != "1.1", None, parsed.names)


@functools.lru_cache(maxsize=1024)
def _remembered(data: bytes) -> Head:
    return _parse_head(data)._replace(key=object())


class ChunkedParser:
    """Takes the framing off one chunked body. Its trailers are dropped."""

    def __init__(self) -> None:
        self.ended = False
        self._chunks: list[bytes] = []
        self._framing = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's bytes in `data`, and whatever follows the body's end.

        llhttp does not say where in its input a message ended, so it is fed up to each place where one can.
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
        self._framing = 0 if body else self._framing + len(data)
        if self._framing > MAX_HEADER_BYTES:
            raise headers_too_large()
        return body, data[start:]

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        self.ended = True
