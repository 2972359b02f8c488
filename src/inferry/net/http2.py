"""HTTP/2 on one connection. libnghttp2 reads and writes the frames; only this module imports ngh2.

Invariants of flow control:
- A stream's receive window reopens only while its handler is waiting for more data.
- The connection's receive window is as large as possible, so that one stalled stream cannot block the others.
- Frames are generated only while the transport accepts them, and `write` waits while its stream's queue is long.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence

import ngh2

from inferry.net import grpc
from inferry.net.body import Body
from inferry.net.dates import date_header
from inferry.net.exchange import Exchange, Headers, Part
from inferry.net.http2_payloads import MAX_FRAME_SIZE, PayloadReader
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT, MAX_STREAMS, StallDetector
from inferry.net.session import ListenerContext, Session
from inferry.net.status import headers_too_large

_STREAM_WINDOW = 4 << 20
_WRITE_SIZE = 256 * 1024
_QUEUE_LIMIT = 64 * 1024
#: The library copies what it is given, so a larger body is passed to it in chunks, as the client reads.
_CHUNK_SIZE = 4 << 20
_DRAIN_PING = b"draining"
#: An idle client may not be reading at all, and so may never acknowledge the drain's ping.
_DRAIN_PING_TIMEOUT_S = 1.0
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    # Under overload, many clients give up and reset their streams. That is not an attack.
    stream_reset_rate_limit=(100_000, 20_000),
    # Above these limits the whole connection is dropped. Below them, only the oversized request gets an error.
    max_inbound_header_list_size=2 * MAX_HEADER_BYTES,
    max_inbound_header_count=2 * MAX_HEADER_COUNT,
)
_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
    ngh2.Setting.MAX_FRAME_SIZE: MAX_FRAME_SIZE,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}


class Http2Session(Session):
    """The state of one HTTP/2 connection."""

    def __init__(self, context: ListenerContext, transport: asyncio.Transport) -> None:
        super().__init__(context, transport)
        self.frames = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.frames.initiate_connection(_SETTINGS)
        self.frames.set_local_window_size(2**31 - 1)
        #: By stream id, the future on which `write` is waiting for the client.
        self.writers: dict[int, asyncio.Future[None]] = {}
        #: By stream id, the rest of a large response.
        self.backlogs: dict[int, Iterator[bool]] = {}
        self._streams: dict[int, _Stream] = {}
        self._payloads = PayloadReader()
        self._reads_into_body = False
        self._flush_is_due = False
        self._goaway_at = math.inf
        self._sent_goaway = False
        self.is_open = True

    @property
    def busy(self) -> bool:
        return bool(self._streams)

    def buffer(self, size_hint: int = -1) -> memoryview:
        direct = self._payloads.direct_buffer(self)
        self._reads_into_body = direct is not None
        return direct or self.context.scratch

    def received(self, size: int) -> None:
        if self._reads_into_body:
            self._payloads.received_directly(size, self)
            self._after_reading()
        else:
            self.feed(self.context.scratch[:size])

    def feed(self, data: bytes | memoryview) -> None:
        self._payloads.feed(memoryview(data), self)
        self._after_reading()

    def receive_frames(self, data: bytes | memoryview) -> None:
        if self.is_open:
            try:
                self.frames.receive_data(data)
            except ngh2.NGH2Error:
                self.lost()
                self.transport.abort()

    def body_of(self, stream_id: int) -> Body | None:
        return None if (stream := self._streams.get(stream_id)) is None else stream.body

    def _after_reading(self) -> None:
        self.active = True
        self.handle_events()
        if self.is_open and (self.frames.want_write or self._payloads.window_updates):
            self.flush_soon()

    def writable(self) -> None:
        self.flush_soon()

    def check_stalls(self, now: float) -> None:
        timeout = self.context.limits.client_timeout_s
        if now > self._goaway_at:
            self._send_goaway()
        for stream in list(self._streams.values()):
            stream.body.check_stalls(now, timeout, stopping=self._sent_goaway)
            queued = self.frames.queued_body_size(stream.id)
            # A client stalls either by not reading, or by keeping a stream open after its response.
            if not queued and not stream.finished:
                stream.stall_detector = None
            elif self._sent_goaway and not (queued or stream.body.ended or self.frames.want_write):
                self._reset(stream, ngh2.ErrorCode.NO_ERROR)
            elif stream.stall_detector is None:
                stream.stall_detector = StallDetector(stream.written - queued, now)
            elif stream.stall_detector.stalled(stream.written - queued, now, timeout):
                self._reset(stream, ngh2.ErrorCode.CANCEL if queued else ngh2.ErrorCode.NO_ERROR)

    def drain(self) -> None:
        # The reply to the ping proves that the client has seen the notice, and that its last requests have arrived.
        if self._goaway_at < math.inf:
            return
        self._goaway_at = time.monotonic() + _DRAIN_PING_TIMEOUT_S
        if self.is_open:
            self.frames.send_shutdown_notice()
            self._flush()
        if self.is_open:
            self.frames.ping(_DRAIN_PING)
            self._flush()

    def close(self) -> None:
        if self.is_open:
            self.frames.terminate_connection()
            self._flush()
        self.lost()
        super().close()

    def lost(self) -> None:
        self.is_open = False
        self.backlogs.clear()
        while self._streams:
            self._streams.popitem()[1].abandon()

    def flush_soon(self) -> None:
        """Schedule a flush, so that all responses of one iteration of the event loop are sent in one write."""
        if not self._flush_is_due:
            self._flush_is_due = True
            if not (flushes := self.context.flushes):
                self.loop.call_soon(self.context.flush)
            flushes.append(self._flush)

    def _send_goaway(self) -> None:
        if self.is_open and not self._sent_goaway:
            self._sent_goaway = True
            self.frames.send_goaway()
            self.flush_soon()

    def _reset(self, stream: "_Stream", code: ngh2.ErrorCode) -> None:
        self.frames.reset_stream(stream.id, code)
        self.backlogs.pop(stream.id, None)
        stream.abandon()
        self.flush_soon()

    def _flush(self) -> None:
        self._flush_is_due = False
        while self.is_open and not self.congested and not self.transport.is_closing():
            data = self.frames.data_to_send(_WRITE_SIZE)
            if self._payloads.window_updates and len(data) < _WRITE_SIZE:  # Then the library's last frame is whole.
                data, self._payloads.window_updates = data + self._payloads.window_updates, b""
            if data:
                self.active = True
                self.written += len(data)
                self.transport.write(data)
            self.handle_events()
            if not data or not (self.is_open and (self.frames.want_write or self._payloads.window_updates)):
                break
        for stream_id, backlog in list(self.backlogs.items()) if self.backlogs and self.is_open else ():
            if self.frames.queued_body_size(stream_id) <= _QUEUE_LIMIT:
                if not next(backlog, False):
                    del self.backlogs[stream_id]
                self.flush_soon()
        for stream_id, waiter in self.writers.items() if self.writers and self.is_open else ():
            if not waiter.done() and self.frames.queued_body_size(stream_id) <= _QUEUE_LIMIT:
                waiter.set_result(None)

    def handle_events(self) -> None:
        if not self.is_open or not (events := self.frames.events()):
            return
        if type(events[-1]) is ngh2.ConnectionClosed:  # No earlier event can get a response now.
            self.lost()
            super().close()
            return
        streams = self._streams
        opened = []
        # The frames of each stream are delivered together, which is far cheaper than one by one.
        arrived: dict[int, list[bytes]] = {}
        for event in events:
            if type(event) is ngh2.DataReceived:
                if not event.end_stream:
                    arrived.setdefault(event.stream_id, []).append(event.data)
                else:
                    self._deliver(event.stream_id, [*arrived.pop(event.stream_id, ()), event.data], True)
            elif type(event) is ngh2.RequestReceived:
                opened.append(stream := _Stream(self, event))
                streams[stream.id] = stream
            elif type(event) is ngh2.StreamClosed:
                self.backlogs.pop(event.stream_id, None)
                self._payloads.forget(event.stream_id)
                if (closed := streams.pop(event.stream_id, None)) is not None:
                    closed.acknowledge()
                    if closed.continues_after_cancel and event.error_code == ngh2.ErrorCode.CANCEL:
                        closed.cut_off(arrived.get(event.stream_id, ()))
                    elif not closed.finished:
                        closed.abandon()
            elif type(event) is ngh2.TrailersReceived:
                self._deliver(event.stream_id, arrived.pop(event.stream_id, []), True)
            elif type(event) is ngh2.PingAcknowledged and event.opaque_data == _DRAIN_PING:
                self._send_goaway()
        while arrived:
            self._deliver(*arrived.popitem(), False)
        # Handlers start last, so that each finds as much of its body as has arrived.
        for stream in opened:
            if not stream.body.ended:
                stream.body.on_demand = stream.request_more
            if stream.is_oversized:
                grpc.refuse(stream, headers_too_large())
            elif not stream.finished:
                stream.run(self.context.handler)

    def _deliver(self, stream_id: int, chunks: list[bytes], last: bool) -> None:
        if stream_id in self._streams:
            self._streams[stream_id].received(chunks, last)
        elif chunks:  # The bytes of a closed stream still count against the connection's window.
            self.frames.acknowledge_received_data(sum(map(len, chunks)), stream_id)


class _Stream(Exchange):
    """One HTTP/2 request and its response."""

    multiplexed = True
    written = 0
    stall_detector: StallDetector | None = None
    _unacknowledged = 0

    def __init__(self, session: Http2Session, event: ngh2.RequestReceived) -> None:
        self.session = session
        self.id = event.stream_id
        fields = event.headers
        headers = dict(fields)
        if len(headers) < len(fields):
            headers = {name: b",".join([value for other, value in fields if other == name]) for name in headers}
        self.headers = headers
        self.method = headers[b":method"]
        self.target = headers.get(b":path", b"")
        size = len(b"".join([*headers, *headers.values()]))
        self.is_oversized = len(fields) > MAX_HEADER_COUNT or size > MAX_HEADER_BYTES
        length = headers.get(b"content-length")
        self.body = Body(session.context.memory, None if length is None else int(length[-19:]))
        if event.end_stream:
            self.body.end()

    def received(self, chunks: list[bytes], last: bool) -> None:
        body = self.body
        if last and len(chunks) == 1 and self.handling is None and not self.finished:
            self._unacknowledged = len(chunks[0])
            body.feed_whole(chunks[0])
            return
        self._unacknowledged += sum(map(len, chunks))
        is_consumed = body.has_waiting_reader or self.finished
        body.feed(chunks)
        if last:
            body.end()
        elif is_consumed:
            self.acknowledge()

    def cut_off(self, chunks: Sequence[bytes]) -> None:
        """End the body after a cancellation. The handler keeps running, and what it writes is discarded."""
        self.started = self.finished = True
        self.was_cut_off = not self.body.ended
        self.body.feed(chunks)
        self.body.end()

    def acknowledge(self) -> None:
        if self._unacknowledged and self.session.is_open:
            self.session.frames.acknowledge_received_data(self._unacknowledged, self.id)
            self._unacknowledged = 0

    def request_more(self) -> None:
        if self.awaits_continue():
            self.session.frames.send_informational_response(self.id, [(b":status", b"100")])
        self.acknowledge()
        if self.session.frames.want_write:
            self.session.flush_soon()

    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        if self.finished:
            return
        size = sum(map(len, parts))
        if size > _CHUNK_SIZE and self.method != b"HEAD":
            self.start(status, headers if trailers else (*headers, (b"content-length", b"%d" % size)))
            self.session.backlogs[self.id] = self._queue_in_chunks(parts, trailers)
            self._done()
            return
        if trailers and parts:
            frames = self.session.frames
            frames.send_response(self.id, ((b":status", b"%d" % status), date_header(), *headers, *self.extra_headers))
            self._queue(parts)
            frames.send_trailers(self.id, trailers)
            self._done()
            return
        # Without a body, the trailers join the headers. gRPC reports an early error in this form.
        extra = trailers or ((b"content-length", b"%d" % size),)
        if parts and self.method != b"HEAD":
            self.start(status, headers + extra)
            self._queue(parts)
            self.finish()
        else:
            fields = ((b":status", b"%d" % status), date_header(), *headers, *extra)
            self.session.frames.send_response(self.id, fields, end_stream=True)
            self._done()

    def start(self, status: int, headers: Headers) -> None:
        if not self.finished:
            self.started = True
            self.session.frames.send_response(
                self.id, ((b":status", b"%d" % status), date_header(), *headers, *self.extra_headers)
            )
            self.session.flush_soon()

    async def write(self, parts: Sequence[Part]) -> None:
        if self.finished or self.method == b"HEAD":
            return
        if sum(map(len, parts)) > _CHUNK_SIZE:
            for chunk in _split(parts):
                await self.write([chunk])
            return
        session = self.session
        self._queue(parts)
        session.flush_soon()
        if session.frames.queued_body_size(self.id) > _QUEUE_LIMIT:
            session.writers[self.id] = session.loop.create_future()
            try:
                await session.writers[self.id]
            finally:
                del session.writers[self.id]

    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        if self.finished:
            return
        if last:
            self._queue([last])
        if trailers:
            self.session.frames.send_trailers(self.id, trailers)
        else:
            self.session.frames.end_stream(self.id)
        self._done()

    def abort(self) -> None:
        if not self.finished:
            self.session.frames.reset_stream(self.id, ngh2.ErrorCode.INTERNAL_ERROR)
            self._done()

    def _queue(self, parts: Sequence[Part]) -> None:
        data = b"".join(parts)
        self.written += len(data)
        self.session.frames.send_data(self.id, data)

    def _queue_in_chunks(self, parts: Sequence[Part], trailers: Headers) -> Iterator[bool]:
        """Queue one chunk at each step, and end the stream at the last step."""
        for chunk in _split(parts):
            self._queue([chunk])
            yield True
        if trailers:
            self.session.frames.send_trailers(self.id, trailers)
        else:
            self.session.frames.end_stream(self.id)

    def _done(self) -> None:
        if not self.body.ended:
            self.acknowledge()
        self._close()
        self.session.flush_soon()


def _split(parts: Sequence[Part]) -> Iterator[memoryview]:
    for part in parts:
        view = memoryview(part)
        yield from (view[start : start + _CHUNK_SIZE] for start in range(0, len(view), _CHUNK_SIZE))
