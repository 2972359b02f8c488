"""Takes the payloads of large DATA frames past libnghttp2, straight into the buffer that a handler is waiting on.

The library would copy each payload into an object of its own. So this module follows the frame boundaries, and passes
everything else to the library, which still checks the protocol and keeps the state of every stream.

Invariants:
- The library sees a valid sequence of frames, in which a large DATA frame is replaced by shorter ones, or by none.
- The library's events are handled before any bytes bypass it, so a body's bytes stay in order.
- Bytes bypass the library only into memory that a handler has already allocated, and never for a body with a
  `content-length`, which the library checks.
- The library does not count bypassing bytes against its windows, so `window_updates` gives that credit to the client.
"""

import struct
from typing import Protocol

from inferry.net.body import Body

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_FRAME_SIZE = 256 * 1024

#: A frame's header. The first field has the payload's size in its upper three bytes, and the frame's type in the last.
_HEADER = struct.Struct(">IBI")
_HEADER_SIZE = _HEADER.size
_DATA, _WINDOW_UPDATE = 0, 8
#: These are HEADERS and CONTINUATION.
_HEADER_FRAMES = (1, 9)
_END_STREAM, _END_HEADERS, _PADDED = 1, 4, 8
_MIN_PAYLOAD = 8 * 1024
#: A shorter rest of a payload does not pay for a system call of its own.
_MIN_DIRECT_READ = 32 * 1024
#: A gRPC handler allocates its buffer once it has read this much, which holds the size of the message.
_GRPC_PREFIX_SIZE = 5
#: The library returns credit after half of a stream's window. With this much more outstanding, a client can still send.
_CREDIT_BYTES = 1 << 20


class FrameConsumer(Protocol):
    """The session that owns the library's connection."""

    def receive_frames(self, data: bytes | memoryview) -> None:
        """Give bytes to the library."""

    def handle_events(self) -> None: ...

    def body_of(self, stream_id: int) -> Body | None: ...


class PayloadReader:
    """Reads all the incoming bytes of one connection."""

    def __init__(self) -> None:
        #: Encoded frames, which the session must send between two of the library's own.
        self.window_updates = b""
        #: The bytes that are left of a frame that goes to the library as it is.
        self._to_forward = len(PREFACE)
        self._partial_header = b""
        #: A DATA frame within a block of headers is an error, which the library must see.
        self._in_header_block = False
        #: The large DATA frame that is arriving.
        self._payload_left = self._stream_id = 0
        self._ends_stream = False
        #: By stream id, with 0 for the connection, the bypassing bytes whose credit has not been returned.
        self._uncredited: dict[int, int] = {}

    def feed(self, data: memoryview, consumer: FrameConsumer) -> None:
        if self._partial_header:
            data, self._partial_header = memoryview(self._partial_header + data), b""
        start = self._take_payload(data, consumer) if self._payload_left else 0
        position, end = start + self._to_forward, len(data)
        while (payload_at := position + _HEADER_SIZE) <= end:
            size_and_type, flags, stream_id = _HEADER.unpack_from(data, position)
            size = size_and_type >> 8
            if size < _MIN_PAYLOAD or not self._may_bypass(size_and_type, flags, consumer.body_of(stream_id)):
                self._in_header_block = size_and_type & 0xFF in _HEADER_FRAMES and not flags & _END_HEADERS
                position = payload_at + size
                continue
            if start < position:
                consumer.receive_frames(data[start:position])
            self._payload_left, self._stream_id, self._ends_stream = size, stream_id, bool(flags & _END_STREAM)
            start = position = payload_at + self._take_payload(data[payload_at:], consumer)
        if position < end:
            self._partial_header, self._to_forward = bytes(data[position:]), 0
        else:
            self._to_forward = position - end
        if rest := data[start:position]:
            consumer.receive_frames(rest)

    def direct_buffer(self, consumer: FrameConsumer) -> memoryview | None:
        """Return the handler's own memory, if the next bytes can be read into it. Call `received_directly` then."""
        if self._payload_left < _MIN_DIRECT_READ or (window := _window_of(consumer.body_of(self._stream_id))) is None:
            return None
        return window[: self._payload_left]

    def received_directly(self, size: int, consumer: FrameConsumer) -> None:
        self._payload_left -= size
        self._advance(size, consumer)
        self._forward(b"", consumer)

    def forget(self, stream_id: int) -> None:
        self._uncredited.pop(stream_id, None)

    def _may_bypass(self, size_and_type: int, flags: int, body: Body | None) -> bool:
        """A stream without a body has probably been opened by the same read, and its handler is about to start."""
        is_plain_data = size_and_type & 0xFF == _DATA and size_and_type >> 8 <= MAX_FRAME_SIZE and not flags & _PADDED
        return is_plain_data and not self._in_header_block and (body is None or _window_of(body) is not None)

    def _take_payload(self, data: memoryview, consumer: FrameConsumer) -> int:
        """Deliver the part of the current payload that `data` starts with, and return its size."""
        payload = data[: self._payload_left]
        size = len(payload)
        if size > _GRPC_PREFIX_SIZE and consumer.body_of(self._stream_id) is None:
            self._forward(payload[:_GRPC_PREFIX_SIZE], consumer)
            payload = payload[_GRPC_PREFIX_SIZE:]
        self._payload_left -= size
        consumer.handle_events()
        if (window := _window_of(consumer.body_of(self._stream_id))) is not None:
            fitting = min(len(window), len(payload))
            window[:fitting] = payload[:fitting]
            self._advance(fitting, consumer)
            payload = payload[fitting:]
        self._forward(payload, consumer)
        return size

    def _forward(self, payload: bytes | memoryview, consumer: FrameConsumer) -> None:
        """Give the library a part of the payload as a frame of its own. The last part may have to end the stream."""
        flags = _END_STREAM if self._ends_stream and not self._payload_left else 0
        if payload or flags:
            consumer.receive_frames(_HEADER.pack(len(payload) << 8 | _DATA, flags, self._stream_id) + payload)

    def _advance(self, size: int, consumer: FrameConsumer) -> None:
        body = consumer.body_of(self._stream_id)
        assert body is not None
        body.advance(size)
        for stream_id in (0, self._stream_id):
            owed = self._uncredited.pop(stream_id, 0) + size
            if owed >= _CREDIT_BYTES:
                self.window_updates += _HEADER.pack(4 << 8 | _WINDOW_UPDATE, 0, stream_id) + owed.to_bytes(4, "big")
            else:
                self._uncredited[stream_id] = owed


def _window_of(body: Body | None) -> memoryview | None:
    return None if body is None or body.length is not None or body.ended else body.window
