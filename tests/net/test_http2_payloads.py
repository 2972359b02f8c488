"""Large gRPC messages, whose bytes go past libnghttp2, arrive whole however they are framed and read."""

import asyncio
import random

import h2.connection
import h2.events
import pytest
from hyperframe.frame import DataFrame, HeadersFrame
from hypothesis import given, settings
from hypothesis import strategies as st
from support.net import GRPC, framed

from inferry.net.grpc import GrpcCall, Method
from inferry.net.http2 import Http2Session
from inferry.net.limits import BodyMemory, Limits
from inferry.net.session import ListenerContext

pytestmark = pytest.mark.in_process

START = [(":method", "POST"), (":scheme", "http"), (":path", "/any"), (":authority", "localhost"), *GRPC]


class Pair(asyncio.Transport):
    """A client and a session that are joined in memory. The session records the messages that it receives."""

    def __init__(self):
        super().__init__()
        self.messages, self.events, self.bytes_in_library = [], [], 0
        self.client = h2.connection.H2Connection()
        self.client.initiate_connection()
        memory = BodyMemory(lambda size: memoryview(bytearray(size)), 1 << 30)
        context = ListenerContext(lambda call: GrpcCall(call, 1 << 30).serve(Method(self._record)), Limits(), memory)
        self.session = Http2Session(context, self)
        self._receive_frames, self.session.receive_frames = self.session.receive_frames, self._count

    def write(self, data):
        self.events += self.client.receive_data(data)

    def is_closing(self):
        return False

    def close(self):
        pass

    async def deliver(self, read_sizes=lambda: 1 << 30):
        while data := memoryview(self.client.data_to_send()):
            while data:
                buffer = self.session.buffer()
                size = min(len(buffer), len(data), read_sizes())
                buffer[:size], data = data[:size], data[size:]
                self.session.received(size)
            for _ in range(8):
                await asyncio.sleep(0)

    async def _record(self, message, call):
        self.messages.append(bytes(message))
        return [b""]

    def _count(self, data):
        self.bytes_in_library += len(data)
        self._receive_frames(data)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from([7, 9000, 100_000, 1 << 20]))
def test_interleaved_messages_arrive_whole_however_they_are_framed_and_read(rng, read_size):
    async def scenario():
        pair = Pair()
        await pair.deliver()
        largest = 20_000 if read_size < 100 else 600_000
        messages = {stream: rng.randbytes(rng.randrange(largest)) for stream in (1, 3, 5)}
        unsent = {stream: framed(message) for stream, message in messages.items()}
        while unsent:
            stream = rng.choice([each for each in unsent if each <= pair.client.highest_outbound_stream_id + 2])
            if stream > pair.client.highest_outbound_stream_id:
                length = [("content-length", str(len(unsent[stream])))] * (rng.random() < 0.2)
                pair.client.send_headers(stream, START + length)
            size, padding = rng.choice([3, 8192, 16_384, 200_000]), rng.choice([None, None, None, 5])
            payload, unsent[stream] = unsent[stream][:size], unsent[stream][size:]
            pair.client.send_data(stream, payload, end_stream=not unsent[stream], pad_length=padding)
            unsent = {stream: rest for stream, rest in unsent.items() if rest}
            if not unsent or rng.random() < 0.3:
                await pair.deliver(lambda: rng.randint(1, read_size))
        assert sorted(pair.messages) == sorted(messages.values())

    asyncio.run(scenario())


@pytest.mark.parametrize("frame_size", [16_384, 256 * 1024])
def test_a_message_larger_than_the_window_bypasses_the_library_and_its_credit_is_returned(frame_size):
    async def scenario():
        pair, message = Pair(), random.Random(0).randbytes(9_000_000)
        await pair.deliver()
        connection_window, unsent = pair.client.outbound_flow_control_window, memoryview(framed(message))
        pair.client.send_headers(1, START)
        while unsent:
            if pair.client.local_flow_control_window(1) < frame_size:
                await pair.deliver()
            pair.client.send_data(1, unsent[:frame_size], end_stream=len(unsent) <= frame_size)
            unsent = unsent[frame_size:]
        await pair.deliver()
        assert pair.messages == [message]
        assert pair.bytes_in_library < len(message) / 1000
        assert connection_window - pair.client.outbound_flow_control_window < 2 << 20

    asyncio.run(scenario())


def test_a_stream_that_is_reset_in_the_middle_of_a_message_does_not_disturb_the_next():
    async def scenario():
        pair, message = Pair(), random.Random(0).randbytes(200_000)
        await pair.deliver()
        pair.client.send_headers(1, START)
        pair.client.send_data(1, framed(message)[:100_000])
        pair.client.reset_stream(1)
        pair.client.send_headers(3, START)
        pair.client.send_data(3, framed(message), end_stream=True)
        await pair.deliver()
        assert pair.messages == [message]
        assert [each.stream_id for each in pair.events if isinstance(each, h2.events.StreamEnded)] == [3]

    asyncio.run(scenario())


def test_a_large_data_frame_within_a_block_of_headers_ends_the_connection():
    async def scenario():
        pair, message = Pair(), framed(bytes(100_000))
        await pair.deliver()
        pair.client.send_headers(1, START)
        pair.client.send_data(1, message[:20_000])
        await pair.deliver()
        pair.session.feed(HeadersFrame(3, b"\x83").serialize() + DataFrame(1, message[20_000:]).serialize())
        await asyncio.sleep(0)
        assert any(isinstance(each, h2.events.ConnectionTerminated) for each in pair.events)

    asyncio.run(scenario())
