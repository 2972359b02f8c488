"""gRPC's call shapes, with grpcio's client, and with bare frames for what it would never send."""

import gzip
import queue
import random
import zlib

import grpc
import pytest
from support.net import BLOCK, GRPC, PATIENCE_S, Http2, channel, failure, framed, listening

pytestmark = pytest.mark.in_process


@pytest.fixture
def site():
    with listening(client_timeout_s=3600) as site:
        yield site


@pytest.fixture
def calls(site):
    with channel(site.address) as opened:
        yield opened


@pytest.fixture
def client(site):
    with Http2(site.port) as client:
        yield client


@pytest.fixture
def chat(calls):
    """A two-way call that has had one answer, and the queue that feeds it."""
    outbox = queue.SimpleQueue()
    call = calls.stream_stream("/test/Chat")(iter(outbox.get, None))
    outbox.put(b"hello")
    assert next(call) == b"hello"
    yield call, outbox
    outbox.put(None)


@pytest.mark.parametrize("compression", list(grpc.Compression), ids=lambda each: each.name)
def test_every_call_shape_carries_messages_of_every_size(calls, compression):
    messages = [b"", b"a", b"b" * 70_000, random.Random(0).randbytes(5_000_000), b"", b"c"]
    keywords = {"compression": compression, "timeout": 120}
    assert [calls.unary_unary("/test/Echo")(message, **keywords) for message in messages] == messages
    assert list(calls.unary_stream("/test/Flood")(b"100", **keywords)) == [BLOCK] * 100
    assert calls.stream_unary("/test/Join")(iter(messages), **keywords) == b"".join(messages)
    assert list(calls.stream_stream("/test/Chat")(iter(messages), **keywords)) == messages


def test_a_stream_may_have_no_messages(calls):
    assert list(calls.unary_stream("/test/Flood")(b"0")) == []
    assert calls.stream_unary("/test/Join")(iter([])) == b""
    assert list(calls.stream_stream("/test/Chat")(iter([]))) == []


def test_calls_at_once_get_their_own_answers(calls):
    messages = [b"%d" % number * number for number in range(1500)]
    futures = [calls.unary_unary("/test/Echo").future(message) for message in messages]
    assert [future.result() for future in futures] == messages


def test_an_error_after_some_answers_is_the_calls_status(chat):
    call, outbox = chat
    outbox.put(b"fail")
    assert failure(next, call) == ("INVALID_ARGUMENT", "fail")


def test_an_errors_message_arrives_as_written(calls):
    message = "100% wrong:\r\n'é' %41"
    assert failure(calls.unary_unary("/test/Fail"), message.encode()) == ("INVALID_ARGUMENT", message)


def test_a_long_message_is_cut_so_that_its_status_survives(calls):
    status, message = failure(calls.unary_unary("/test/Fail"), "é".encode() * 50_000)
    assert (status, message[:3], message[-3:]) == ("INVALID_ARGUMENT", "ééé", "...")


def test_an_unknown_method_is_unimplemented(calls):
    assert failure(calls.unary_unary("/test/No"), b"") == ("UNIMPLEMENTED", "there is no gRPC method '/test/No'")


def test_a_deadline_ends_the_call(calls):
    assert failure(calls.unary_unary("/test/Hold"), b"", timeout=0.05)[0] == "DEADLINE_EXCEEDED"


@pytest.mark.parametrize(("method", "end"), [("Hold", True), ("Chat", False)])
def test_the_server_keeps_a_deadline_by_itself_and_cancels_the_handler(site, client, method, end):
    stream = client.open(f"/test/{method}", [*GRPC, ("grpc-timeout", "50m")])
    client.send(stream, framed(b"hi"), end=end)
    headers = client.answer(stream).headers
    assert (headers["grpc-status"], headers["grpc-message"]) == ("4", "the call's deadline of 0.05 s has passed")
    site.wait_for("cancelled")


def test_cancelling_a_call_cancels_its_handler_wherever_it_waits(site, calls, chat):
    held, flood = calls.unary_unary("/test/Hold").future(b""), calls.unary_stream("/test/Flood")(b"100000")
    site.wait_for("held")
    next(flood)
    for count, call in enumerate((held, flood, chat[0]), 1):
        call.cancel()
        site.wait_for("cancelled", count)
    assert calls.unary_unary("/test/Echo")(b"next") == b"next"


def test_a_server_stream_waits_for_its_reader(site, calls):
    flood = calls.unary_stream("/test/Flood")(b"2000")
    next(flood)
    for _ in range(200):
        calls.unary_unary("/test/Echo")(b"")
    assert site.seen["blocks"] < 1000
    assert sum(1 for _ in flood) == 1999


def test_a_client_stream_waits_for_its_reader(site, calls):
    messages = iter([b"hold", *[BLOCK] * 300])
    call = calls.stream_unary("/test/Join").future(messages)
    site.wait_for("held")
    for _ in range(400):
        calls.unary_unary("/test/Echo")(b"")
    assert site.memory.used <= 5 << 20
    assert messages.__length_hint__() > 100
    site.release()
    assert len(call.result()) == 4 + 300 * len(BLOCK)


@pytest.mark.parametrize(("name", "codec"), [("gzip", gzip), ("deflate", zlib)])
def test_a_client_that_compresses_gets_compressed_answers(client, name, codec):
    stream = client.request("/test/Echo", framed(codec.compress(BLOCK), 1), [*GRPC, ("grpc-encoding", name)])
    assert (stream.headers["grpc-encoding"], stream.body[0], codec.decompress(stream.body[5:])) == (name, 1, BLOCK)


@pytest.mark.parametrize(
    ("body", "headers", "code", "message"),
    [
        (b"", {}, 3, "expected one request message, got none"),
        (framed(b"a") * 2, {}, 3, "expected one request message, got more"),
        (b"\0\0\0", {}, 3, "the call ended inside a message's prefix"),
        (framed(b"hello")[:-2], {}, 3, "expected a message of 5 bytes, got 3"),
        (b"\0\xff\xff\xff\xff", {}, 8, "the message of 4294967295 bytes is over the limit"),
        (framed(b"a", 1), {}, 3, "names no grpc-encoding"),
        (framed(b"abc", 1), {"grpc-encoding": "gzip"}, 3, "not valid gzip"),
        (framed(b"a", 1), {"grpc-encoding": "snappy"}, 12, "'snappy' is not supported; use gzip or deflate"),
        (framed(b"a"), {"grpc-timeout": "soon"}, 3, "malformed grpc-timeout 'soon'"),
    ],
)
def test_a_call_that_breaks_the_framing_is_told_how(client, body, headers, code, message):
    stream = client.request("/test/Echo", body, [*GRPC, *headers.items()])
    assert (stream.status, stream.headers["grpc-status"], stream.body) == (200, str(code), b"")
    assert message in stream.headers["grpc-message"]


@pytest.mark.parametrize("kind", ["application/grpc+proto", "application/grpc; charset=utf-8"])
def test_the_content_type_may_have_a_suffix(client, kind):
    assert client.request("/test/Echo", framed(b"a"), [("content-type", kind)]).body == framed(b"a")


def test_a_drain_finishes_running_calls_and_ends_idle_streams(site, calls, chat):
    held = calls.unary_unary("/test/Hold").future(b"kept")
    site.wait_for("held")
    drained = site.drain()
    assert failure(next, chat[0]) == ("UNAVAILABLE", "the server is stopping")
    assert failure(calls.unary_unary("/test/Echo"), b"")[0] == "UNAVAILABLE"
    assert not drained.done()
    site.release()
    assert held.result() == b"kept"
    drained.result(PATIENCE_S)
