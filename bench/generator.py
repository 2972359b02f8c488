"""A load generator for what wrk cannot send well: gRPC calls, event streams and large tensors.

Each client has one connection and one call in flight. The requests are encoded beforehand, and a large tensor goes to
the kernel without a copy. All the requests of a call have answers of one size, so any other size counts as an error.
"""

import bisect
import contextlib
import functools
import gc
import itertools
import select
import socket
import struct
import time

import hpack
import httptools
import numpy as np

from bench import traffic

#: How long a server may take to accept a connection, or to finish the calls that are in flight when a turn ends.
_PATIENCE_S = 60
#: Some of Triton's event streams never end, so the last ones of a turn are given up after this much silence.
_STREAM_SILENCE_S = 1
#: Linux takes at most this many buffers in one call of `sendmsg`.
_MOST_BUFFERS = 1024

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
#: The first field holds the payload's size in its upper three bytes and the frame's type in the lowest.
_FRAME_HEAD = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ANSWER_FRAMES = {_DATA, _HEADERS, _RST_STREAM}
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_HEADER_TABLE_SIZE, _ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 1, 2, 4, 5
_CANCEL = 8
_DEFAULT_WINDOW, _LEAST_FRAME_SIZE = 65_535, 16_384
#: The window and the largest frame that grpcio's client offers. A call's whole answer must fit in the window.
_OFFERED_SIZE = 4 << 20


def take_turn(call, protocol, port, clients, seconds, answer_size, first=0):
    """Load the server, starting with the request that has the index `first`, and return the figures.

    Calls in flight at the end are finished. When they are cut off, Triton may crash, or write the rest of an event
    stream to a later connection. A stream that is incomplete is an error, but the chunks that it got count as work.
    """
    kind = _GrpcConnection if protocol == "grpc" else _HttpConnection
    requests = _prepare(kind, call)
    silence = _STREAM_SILENCE_S if protocol == "http" and call.answers > 1 else _PATIENCE_S
    with contextlib.ExitStack() as stack:
        poller = stack.enter_context(select.epoll())
        connections = [
            kind(stack.enter_context(socket.create_connection(("127.0.0.1", port), _PATIENCE_S)), poller, call)
            for _ in range(clients)
        ]
        gc.disable()  # A full collection would stop every client for tens of milliseconds.
        stack.callback(gc.enable)
        started, cpu_started = time.perf_counter(), time.thread_time()
        latencies, failed, ended = _drive(poller, connections, requests, first, answer_size, started + seconds, silence)
        elapsed, cpu = ended - started, time.thread_time() - cpu_started
    partly_answered = sum(failed) / answer_size if call.answers > 1 else 0
    return {
        "rate": (len(latencies) + partly_answered) * call.answers / elapsed,
        **latency_figures(latencies or [elapsed]),  # If no call ended, the turn's length is a lower bound.
        "errors": len(failed),
        "requests": len(latencies) + len(failed),
        "generator_cpu": cpu / elapsed,
    }


def latency_figures(seconds):
    middle, p99 = np.percentile(seconds, [50, 99]).tolist()
    return {"latency_us": middle * 1e6, "p99_ms": p99 * 1e3}


@functools.cache
def _prepare(kind, call):
    return [kind.encode(call, index) for index in range(traffic.REQUESTS)]


def _drive(poller, connections, requests, index, answer_size, deadline, silence):
    """Start calls until `deadline`, and wait for the last ones unless nothing arrives for `silence` seconds.

    Return the latency of each call that succeeded, the bytes received by each that failed, and when activity ended.
    """
    busy = {each.socket.fileno(): each for each in connections}
    latencies, failed, clock = [], [], time.perf_counter
    for connection in connections:
        connection.started = clock()
        connection.start(*requests[index % len(requests)])
        index += 1
    while (active := clock()) < deadline + _PATIENCE_S and busy:
        ready = poller.poll(max(deadline - active, 0) + silence, len(connections))
        if not ready:
            active = max(active, deadline)
            break
        for descriptor, events in ready:
            connection = busy[descriptor]
            try:
                if events & select.EPOLLOUT:
                    connection.flush()
                if events == select.EPOLLOUT or not connection.receive():
                    continue
                now = clock()
                if connection.received == answer_size:
                    latencies.append(now - connection.started)
                else:
                    failed.append(connection.received)
                if now < deadline:
                    connection.started = now
                    connection.start(*requests[index % len(requests)])
                    index += 1
                    continue
            except (ConnectionError, httptools.HttpParserError):
                failed.append(connection.received)
            poller.unregister(descriptor)
            del busy[descriptor]
    return latencies, failed + [each.received for each in busy.values()], active


class _Connection:
    """A subclass adds `encode`, `start` for what that returns, and `receive`, which says whether the call ended."""

    def __init__(self, connected, poller):
        self.socket, self._poller = connected, poller
        #: When the call in flight began, and how many bytes of its answer have arrived.
        self.started, self.received = 0.0, 0
        self._unsent, self._waits_for_room = [], False
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(False)
        poller.register(connected, select.EPOLLIN)

    def flush(self):
        """Send as much as the socket takes, and ask the poller to report when there is room for the rest."""
        unsent = self._unsent
        try:
            sent = self.socket.sendmsg(unsent[:_MOST_BUFFERS])
        except BlockingIOError:
            sent = 0
        if sent == sum(map(len, unsent)):
            unsent.clear()
        else:
            ends = list(itertools.accumulate(map(len, unsent)))
            partly_sent = bisect.bisect_right(ends, sent)
            unsent[: partly_sent + 1] = [unsent[partly_sent][sent - ends[partly_sent] :]]
        if self._waits_for_room != bool(unsent):
            self._waits_for_room = bool(unsent)
            self._poller.modify(self.socket, select.EPOLLIN | (select.EPOLLOUT if unsent else 0))

    def _read(self):
        if data := self.socket.recv(65_536):
            return data
        raise ConnectionError("the server closed the connection")


class _HttpConnection(_Connection):
    def __init__(self, connected, poller, _):
        super().__init__(connected, poller)
        self._parser, self._ended = httptools.HttpResponseParser(self), False

    @staticmethod
    def encode(call, index):
        request = call.http_request(index)
        return traffic.http_bytes(call.path, request), request.tensor

    def start(self, opening, tensor):
        self.received, self._ended = 0, False
        self._unsent += opening, tensor
        self.flush()

    def receive(self):
        self._parser.feed_data(self._read())
        return self._ended

    def on_body(self, body):
        if self._parser.get_status_code() == 200:
            self.received += len(body)

    def on_message_complete(self):
        self._ended = True


class _GrpcConnection(_Connection):
    """The answers' headers are not decoded, which would cost more than all the rest. A failed call has no message."""

    def __init__(self, connected, poller, call):
        super().__init__(connected, poller)
        self._settings = {
            _HEADER_TABLE_SIZE: 4096,
            _INITIAL_WINDOW_SIZE: _DEFAULT_WINDOW,
            _MAX_FRAME_SIZE: _LEAST_FRAME_SIZE,
        }
        self._window, self._stream_window, self._stream = _DEFAULT_WINDOW, 0, -1
        #: What is left of the request's opening and of its tensor, while they wait for the windows to open.
        self._body = None
        #: The start of a frame that has not fully arrived, and the bytes received since our last WINDOW_UPDATE.
        self._partial, self._consumed = b"", 0
        self._greet()
        # As from grpcio, the common headers enter the server's table with the first call and are indexes after that.
        encoder = hpack.Encoder()
        encoder.header_table_size = min(encoder.header_table_size, self._settings[_HEADER_TABLE_SIZE])
        common = {":method": "POST", ":scheme": "http", ":path": call.grpc_path, ":authority": "127.0.0.1"}
        common |= {"content-type": "application/grpc", "te": "trailers", "user-agent": "grpc-python/1.76.0"}
        self._first_headers, self._later_headers = (encoder.encode(common, huffman=False) for _ in range(2))

    @staticmethod
    def encode(call, index):
        """The request's own metadata is in literals that do not enter the table, again as from grpcio."""
        request = call.grpc_request(index)
        metadata = b"".join(
            b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
            for name, value in request.headers.items()
        )
        opening = struct.pack(">BI", 0, len(request.body) + len(request.tensor)) + request.body
        return metadata, opening, request.tensor

    def start(self, metadata, opening, tensor):
        self.received = 0
        self._stream += 2
        self._stream_window = self._settings[_INITIAL_WINDOW_SIZE]
        headers = (self._later_headers if self._stream > 1 else self._first_headers) + metadata
        self._queue(_HEADERS, _END_HEADERS, self._stream, headers)
        if not tensor and len(opening) <= min(self._window, self._stream_window, _LEAST_FRAME_SIZE):
            self._window -= len(opening)
            self._queue(_DATA, _END_STREAM, self._stream, opening)
        else:
            self._body = opening, tensor
            self._queue_body()
        self.flush()

    def receive(self):
        data, position, ended = self._partial + self._read(), 0, False
        while position + _FRAME_HEAD.size <= len(data):
            size_and_type, flags, stream = _FRAME_HEAD.unpack_from(data, position)
            size, kind = size_and_type >> 8, size_and_type & 255
            end = position + _FRAME_HEAD.size + size
            if end > len(data):
                break
            if kind == _DATA:
                self._consumed += size
                self.received += size
            if kind not in _ANSWER_FRAMES:
                self._control(kind, flags, stream, data[end - size : end])
            elif stream == self._stream and (flags & _END_STREAM or kind == _RST_STREAM):
                ended = True
            position = end
        self._partial = data[position:]
        if self._consumed > _OFFERED_SIZE // 2:
            self._queue(_WINDOW_UPDATE, 0, 0, self._consumed.to_bytes(4))
            self._consumed = 0
        if self._body and ended:  # The server refused the call before it had the whole request.
            self._body = None
            self._queue(_RST_STREAM, 0, self._stream, _CANCEL.to_bytes(4))
        elif self._body:
            self._queue_body()
        if self._unsent:
            self.flush()
        return ended

    def _greet(self):
        """Exchange settings, so that the first call already follows the server's."""
        ours = {_ENABLE_PUSH: 0, _INITIAL_WINDOW_SIZE: _OFFERED_SIZE, _MAX_FRAME_SIZE: _OFFERED_SIZE}
        self._unsent.append(_PREFACE)
        self._queue(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in ours.items()))
        self._queue(_WINDOW_UPDATE, 0, 0, (_OFFERED_SIZE - _DEFAULT_WINDOW).to_bytes(4))
        self._greeted = False
        self.socket.settimeout(_PATIENCE_S)
        self.flush()
        while not self._greeted:
            self.receive()
        self.socket.setblocking(False)

    def _control(self, kind, flags, stream, payload):
        if kind == _WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(payload)
        elif kind == _WINDOW_UPDATE and stream == self._stream:
            self._stream_window += int.from_bytes(payload)
        elif kind == _PING and not flags & _ACK:
            self._queue(_PING, _ACK, 0, payload)
        elif kind == _SETTINGS and not flags & _ACK:
            before = self._settings[_INITIAL_WINDOW_SIZE]
            self._settings.update(_SETTING.iter_unpack(payload))
            self._stream_window += self._settings[_INITIAL_WINDOW_SIZE] - before
            self._queue(_SETTINGS, _ACK, 0, b"")
            self._greeted = True
        elif kind == _GOAWAY:
            raise ConnectionError(f"the server sent GOAWAY: {payload!r}")

    def _queue_body(self):
        """Queue as much of the request as both windows allow, in frames as large as the server takes."""
        (opening, tensor), largest = self._body, self._settings[_MAX_FRAME_SIZE]
        left = len(opening) + len(tensor)
        size = min(left, self._window, self._stream_window)
        if size <= 0:
            return
        self._window -= size
        self._stream_window -= size
        unsent, skipped = self._unsent, len(opening)
        for start in range(0, size, largest):
            end = start + largest if start + largest < size else size
            unsent.append(_FRAME_HEAD.pack((end - start) << 8 | _DATA, _END_STREAM if end == left else 0, self._stream))
            if start < skipped:
                unsent += opening[start:end], tensor[: max(end - skipped, 0)]
            else:
                unsent.append(tensor[start - skipped : end - skipped])
        self._body = (opening[size:], tensor[max(size - skipped, 0) :]) if size < left else None

    def _queue(self, kind, flags, stream, payload):
        self._unsent.append(_FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload)
