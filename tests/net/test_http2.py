"""HTTP/2 on the wire."""

import random

import pytest
from h2.errors import ErrorCodes
from support.net import BLOCK, GRPC, PATIENCE_S, Http1, Http2, framed, listening

pytestmark = pytest.mark.in_process

ANY_STREAM = 2**31 - 1


@pytest.fixture
def site():
    with listening(client_timeout_s=3600) as site:
        yield site


@pytest.fixture
def client(site):
    with Http2(site.port) as client:
        yield client


def test_one_connection_carries_bodies_of_every_size(client):
    for size in (0, 1, 16_385, 65_537, 9_000_000, 2):
        body = random.Random(size).randbytes(size)
        for headers in ((), [("content-length", str(size))]):
            stream = client.request("/echo", body, headers)
            assert (stream.status, stream.headers["content-length"], stream.body == body) == (200, str(size), True)


def test_a_stream_that_waits_does_not_hold_up_the_others(site, client):
    held = client.open("/hold", end=True)
    streams = [client.open("/echo") for _ in range(100)]
    for end in (False, True):
        for stream in streams:
            client.send(stream, b"%d," % stream.id, end=end)
    assert [client.answer(stream).body for stream in streams] == [b"%d," % stream.id * 2 for stream in streams]
    assert not held.headers
    site.release()
    assert client.answer(held).status == 200


def test_frames_may_come_a_byte_at_a_time(site, client):
    stream = client.open("/test/Echo", GRPC)
    for byte in framed(b"hi"):
        client.frames.send_data(stream.id, bytes([byte]), pad_length=2)
    client.frames.end_stream(stream.id)
    with Http1(site.port) as other:
        for byte in client.frames.data_to_send():
            client.socket.sendall(bytes([byte]))
            other.request("GET", "/echo")  # So that each byte is a read of its own.
    assert (client.answer(stream).body, stream.headers["grpc-status"]) == (framed(b"hi"), "0")


def test_a_connection_cut_short_anywhere_leaves_nothing_behind(site, client):
    stream = client.open("/echo")
    client.frames.send_data(stream.id, b"hello", end_stream=True)
    data = client.frames.data_to_send()
    for size in range(len(data)):
        with Http1(site.port) as cut:
            cut.send(data[:size])
    client.socket.sendall(data)
    assert client.answer(stream).body == b"hello"


def test_trailers_end_a_body(client):
    stream = client.open("/echo")
    client.send(stream, b"hi")
    client.frames.send_headers(stream.id, [("checksum", "1")], end_stream=True)
    assert client.answer(stream).body == b"hi"


def test_continue_is_sent_when_the_body_is_wanted(client):
    stream = client.open("/echo", [("expect", "100-continue")])
    client.until(lambda: stream.continued)
    client.send(stream, b"hi", end=True)
    assert client.answer(stream).body == b"hi"


@pytest.mark.parametrize(("path", "length"), [("/large?1", str(len(BLOCK))), ("/flood?1", None)])
def test_head_gets_the_headers_of_get_and_no_body(client, path, length):
    stream = client.request(path, method="HEAD")
    assert (stream.status, stream.headers.get("content-length"), stream.body) == (200, length, b"")


def test_an_early_refusal_reaches_a_client_that_is_still_sending(client):
    assert client.request("/nowhere", bytes(9 << 20)).status == 404
    assert client.request("/echo", b"next").body == b"next"


@pytest.mark.parametrize("headers", [[("content-length", "1")], [("content-length", "3")], [("te", "gzip")]])
def test_a_malformed_request_is_never_answered_as_good(client, headers):
    stream = client.open("/echo", headers)
    client.send(stream, b"hi", end=True)
    client.until(lambda: stream.reset is not None or client.goaways)
    assert ErrorCodes.PROTOCOL_ERROR in (stream.reset, *(code for code, _ in client.goaways))
    assert not stream.headers


def test_a_broken_frame_ends_the_connection_and_its_handlers(site, client):
    client.open("/hold", end=True)
    client.sync()
    client.socket.sendall(bytes(9))  # DATA on stream 0.
    client.until(lambda: client.closed)
    assert client.goaways == [(ErrorCodes.PROTOCOL_ERROR, 1)]
    site.wait_for("cancelled")


def test_a_client_may_send_data_reset_its_stream_and_say_goaway_at_once(site, client):
    stream = client.open("/hold")
    client.send(stream, b"unread")
    client.sync()
    client.frames.reset_stream(stream.id)
    client.frames.close_connection()
    client.flush()
    site.wait_for("cancelled")


def test_a_response_that_fails_midway_is_reset(client):
    stream = client.request("/broken")
    assert (stream.ended, stream.reset) == (False, ErrorCodes.INTERNAL_ERROR)


def test_a_reset_cancels_only_its_own_handler(site, client):
    dropped, kept = client.open("/hold", end=True), client.open("/hold", end=True)
    client.sync()
    client.frames.reset_stream(dropped.id)
    client.sync()
    site.release()
    assert (client.answer(kept).status, site.seen["cancelled"]) == (200, 1)


def test_thousands_of_quick_resets_are_no_offence(client):
    for _ in range(3000):
        client.frames.reset_stream(client.open("/hold", end=True).id)
    assert client.request("/echo", b"next").body == b"next"


def test_the_window_stays_shut_until_the_handler_reads(site, client):
    stream = client.open("/hold")
    client.sync()
    window = client.window(stream)
    client.send(stream, bytes(window))
    assert client.request("/echo", b"other").body == b"other"
    client.sync()
    assert client.window(stream) == 0
    site.release()
    client.send(stream, b"more", end=True)
    assert len(client.answer(stream).body) == window + 4


def test_a_writer_waits_for_the_clients_window(site, client):
    client.reading = False
    stream = client.open("/flood?50", end=True)
    client.until(lambda: len(stream.body) == 65_535)
    assert client.request("/echo", b"other").body == b"other"
    assert site.seen["blocks"] < 5
    client.frames.increment_flow_control_window(50 * len(BLOCK), stream.id)
    assert len(client.answer(stream).body) == 50 * len(BLOCK)


def test_a_writer_waits_for_a_client_that_opens_its_window_and_does_not_read(site, client):
    stream = client.open("/flood?600", end=True)
    client.frames.increment_flow_control_window(1 << 30, stream.id)
    client.flush()
    site.wait_for("blocks")
    for _ in range(10):
        site.settle()
    assert site.seen["blocks"] < 300
    assert len(client.answer(stream).body) == 600 * len(BLOCK)


def test_a_drain_says_goaway_twice_and_answers_what_was_on_its_way(site, client):
    held = client.open("/hold", end=True)
    client.sync()
    late = client.open("/echo", end=True)
    on_its_way = client.frames.data_to_send()
    drained = site.drain()
    client.socket.sendall(on_its_way)
    client.until(lambda: len(client.goaways) == 2)
    assert (client.goaways, drained.done()) == ([(0, ANY_STREAM), (0, late.id)], False)
    site.release()
    assert [client.answer(stream).status for stream in (held, late)] == [200, 200]
    drained.result(PATIENCE_S)


@pytest.mark.parametrize("listens", [True, False], ids=["client reads", "client is asleep"])
def test_streams_left_open_and_idle_do_not_hold_up_a_drain(site, client, listens):
    idle, answered = client.open("/test/Chat", GRPC), client.open("/nowhere")
    client.answer(answered)
    drained = site.drain()
    if not listens:
        drained.result(PATIENCE_S)
    client.answer(idle)
    assert (idle.headers["grpc-status"], idle.headers["grpc-message"]) == ("14", "the server is stopping")
    drained.result(PATIENCE_S)
