"""Parses an HTTP/1.1 response with llhttp."""

import httptools

from inferry.core.errors import Interrupted

_MAX_HEADER_BYTES = 256 * 1024


class ResponseParser:
    """Parses one response. `status` is 0 until the headers are complete, and `chunks` collects the body."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.complete = False
        self.keep_alive = False
        self._bytes_since_body = 0
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Parse more bytes. Empty `data` means that the connection has closed."""
        if not data:
            has_framing = b"content-length" in self.headers or b"transfer-encoding" in self.headers
            if not self.status or has_framing:
                hint = "; a server that wants TLS does so" * (not self.status and not self._bytes_since_body)
                raise Interrupted(f"the connection closed before the answer was whole{hint}")
            self.complete, self.keep_alive = True, False
            return
        self._bytes_since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self.complete:
                raise Interrupted(f"the answer is not HTTP/1.1: {error}") from None
            self.keep_alive = False
        if self.complete:
            del self._parser  # The parser refers back to this object, which makes a cycle.
        elif self._bytes_since_body > _MAX_HEADER_BYTES:
            raise Interrupted(f"the answer's headers are over {_MAX_HEADER_BYTES} bytes")

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()
        else:
            self.headers.clear()

    def on_body(self, data: bytes) -> None:
        self._bytes_since_body = 0
        self.chunks.append(data)

    def on_message_complete(self) -> None:
        self.complete = self.status > 0
