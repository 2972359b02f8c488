"""Each limit refuses with its cause, and the server serves afterwards."""

import contextlib
import gzip
import json

import grpc
import pytest
from h2.errors import ErrorCodes
from support.net import (
    BLOCK,
    GRPC,
    INFER,
    MODELS,
    PATIENCE_S,
    Http1,
    Http2,
    channel,
    failure,
    framed,
    head,
    infer_message,
    listening,
    tensor,
)
from support.server import serve, wait_for, write_files

from inferry.core.errors import InvalidInput, TooLarge
from inferry.net.limits import MAX_HEADER_BYTES, MAX_HEADER_COUNT, MAX_STREAMS
from inferry.protocols.v2 import http_codec
from inferry.wire import inference_grpc
from inferry.wire.json import MAX_DEPTH, MAX_VALUES
from inferry.wire.protobuf import MAX_FIELDS

MIB = 1 << 20
PREDICT = "/v1/models/echo:predict"
OVER = f"is over the limit of {MIB} bytes (--max-request-mb)"
HEADERS = f"the request's headers are over {MAX_HEADER_BYTES} bytes or {MAX_HEADER_COUNT} fields"


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), MODELS) / "echo.py"


@pytest.fixture(scope="module")
def running(echo):
    with serve(echo, "--max-request-mb=1") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    assert running.predict("echo", [1]).json == {"predictions": [1]}


@pytest.fixture
def impatient():
    with listening(client_timeout_s=0.8) as site:
        yield site
        site.settle()


def test_a_body_may_be_as_large_as_the_limit_and_no_larger(server):
    body = b'{"instances": [1]}'.ljust(MIB)
    for data, headers in ((body, {}), (gzip.compress(body), {"Content-Encoding": "gzip"})):
        assert server.post(PREDICT, data, headers).status == 200
    reply = server.post(PREDICT, body + b" ")
    assert (reply.status, reply.error) == (413, f"the body of {MIB + 1} bytes {OVER}")
    reply = server.post(PREDICT, gzip.compress(body + b" "), {"Content-Encoding": "gzip"})
    assert (reply.status, reply.error) == (413, f"the decompressed request {OVER}")


def test_an_announced_size_is_refused_before_the_body_is_sent(server):
    with Http1(server.port) as one, Http2(server.port) as two:
        one.send(head("POST", PREDICT, f"Content-Length: {2**62}", "Expect: 100-continue"))
        assert one.reply().status == two.answer(two.open(PREDICT, [("content-length", str(2**62))])).status == 413


def test_a_body_of_unannounced_size_is_refused_once_it_passes_the_limit(server):
    with Http1(server.port) as one, Http2(server.port) as two:
        one.send(head("POST", PREDICT, "Transfer-Encoding: chunked") + b"%x\r\n" % (9 * MIB) + bytes(MIB + 1))
        two.send(stream := two.open(PREDICT), bytes(MIB + 1))
        assert one.reply().error == json.loads(two.answer(stream).body)["error"] == f"the body {OVER}"


def test_a_grpc_message_has_the_same_limit_as_sent_and_decompressed(server):
    message = infer_message("echo", tensor("x", "UINT8", [9 * MIB]), raws=[bytes(9 * MIB)])
    with channel(server.grpc) as calls:
        infer = calls.unary_unary(INFER)
        assert failure(infer, message) == ("RESOURCE_EXHAUSTED", f"the message of {len(message)} bytes {OVER}")
        refusal = failure(infer, message, compression=grpc.Compression.Gzip)
        assert refusal == ("RESOURCE_EXHAUSTED", f"the decompressed request {OVER}")
        assert infer(infer_message("echo", tensor(), raws=[bytes(8)]))


def test_a_probe_which_needs_no_key_may_send_only_a_little(server):
    with channel(server.grpc) as calls:
        refusal = failure(calls.unary_unary("/grpc.health.v1.Health/Check"), bytes(20_000))
    assert refusal == ("RESOURCE_EXHAUSTED", "the message of 20000 bytes is over the limit of 16384 bytes")


@pytest.mark.parametrize(
    "data",
    [
        head("GET", "/v2", "Name: " + "a" * MAX_HEADER_BYTES),
        head("GET", "/v2", *["Name: a"] * MAX_HEADER_COUNT),
        b"GET /" + b"a" * MAX_HEADER_BYTES,
        head("POST", PREDICT, "Transfer-Encoding: chunked") + b"0\r\n" + b"Trailer: a\r\n" * 20_000,
    ],
    ids=["bytes", "fields", "endless target", "endless trailers"],
)
def test_http1_headers_are_bounded(server, data):
    with Http1(server.port) as client:
        client.send(data)
        reply = client.reply()
    assert (reply.status, reply.error) == (431, HEADERS)


@pytest.mark.parametrize(
    "headers",
    [[(name, "a" * 33_000) for name in "ab"], [(name * 33_000, "a") for name in "ab"], [("a", "b")] * MAX_HEADER_COUNT],
    ids=["values", "names", "fields"],
)
def test_http2_headers_past_the_bound_cost_only_their_own_request(server, headers):
    with Http2(server.port) as client:
        stream = client.request(PREDICT, b"{}", headers)
        assert (stream.status, json.loads(stream.body)) == (431, {"error": HEADERS})
        assert client.request(INFER, framed(b""), [*GRPC, *headers]).headers["grpc-message"] == HEADERS
        assert client.request("/v2", method="GET").status == 200


def test_http2_headers_far_past_the_bound_cost_the_connection(server):
    with Http2(server.port) as client:
        stream = client.open("/v2", [("a", "b")] * 1000, method="GET", end=True)
        client.until(lambda: client.closed)
    assert not stream.headers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("depth", [MAX_DEPTH, 100_000])
def test_json_depth_is_bounded(server, depth, encoding):
    reply = server.post(PREDICT, ('{"instances": ' + "[" * depth + "]" * depth + "}").encode(encoding))
    assert (reply.status, reply.error) == (400, f"the request's JSON is nested too deeply: over {MAX_DEPTH} levels")


def test_values_that_would_each_become_an_object_are_counted_first():
    with pytest.raises(TooLarge, match=f"over {MAX_VALUES} values; send large tensors in binary"):
        http_codec.decode_request(b"[" + b"0," * MAX_VALUES + b"0]", None)


def test_typed_grpc_contents_have_the_same_bound(monkeypatch):
    monkeypatch.setattr(inference_grpc, "MAX_VALUES", 1)
    with pytest.raises(InvalidInput, match="at most 1 values in fp32_contents, got 2; use raw_input_contents"):
        inference_grpc.decode_request(infer_message("echo", tensor(contents={"fp32_contents": [1, 2]})))


def test_the_fields_of_a_grpc_message_are_counted_before_it_is_parsed(server):
    with channel(server.grpc) as calls:
        refusal = failure(calls.unary_unary(INFER), infer_message("", {}) * (MAX_FIELDS + 1))
    assert refusal == ("RESOURCE_EXHAUSTED", f"the message has over {MAX_FIELDS} fields")


def test_rows_that_each_have_a_key_of_their_own_do_not_make_a_square(server):
    reply = server.predict("echo", [{str(number): 0} for number in range(5000)])
    assert (reply.status, reply.error) == (
        413,
        f"5000 instances with 5000 different keys make over {MAX_VALUES} values",
    )


@pytest.mark.parametrize(
    ("datatype", "shape", "why"),
    [
        ("FP32", [1] * 33, "at most 32 dimensions, got 33"),
        ("FP32", [2**16, 2**15], "at most 2147483647 elements, got shape [65536, 32768]"),
        ("FP32", [0, 2**62, 2**62], f"at most 2147483647 elements, got shape [0, {2**62}, {2**62}]"),
        ("BYTES", [2**21 + 1], "at most 2097152 elements, got shape [2097153]"),
        ("FP32", [2**16 + 1, 0], "at most 65536 empty rows, got shape [65537, 0]"),
    ],
)
def test_rank_and_element_count_are_bounded(server, datatype, shape, why):
    reply = server.post("/v2/models/echo/infer", {"inputs": [tensor("x", datatype, shape, data=[])]})
    with channel(server.grpc) as calls:
        refusal = failure(calls.unary_unary(INFER), infer_message("echo", tensor("x", datatype, shape), raws=[b""]))
    assert (reply.status, refusal) == (400, ("INVALID_ARGUMENT", reply.error))
    assert reply.error == f"input 'x': expected {why}"


def test_a_connection_past_the_limit_is_told_why_until_another_closes(echo):
    why = "the server has its limit of 1 connections (--max-connections)"
    with serve(echo, "--max-connections=1") as server:
        with Http1(server.port) as first, channel(server.grpc) as calls:
            assert first.request("GET", "/v2").status == 200
            reply = server.get("/v2")
            assert (reply.status, reply.headers["retry-after"], reply.error) == (503, "1", why)
            assert failure(calls.unary_unary(INFER), b"", timeout=PATIENCE_S) == ("UNAVAILABLE", why)
            assert first.request("GET", "/v2").status == 200
        wait_for(lambda: server.get("/v2").status == 200)


def test_a_stream_past_the_limit_is_refused_and_the_others_are_answered():
    with listening() as site, Http2(site.port) as client:
        *streams, extra = [client.open("/hold", end=True) for _ in range(MAX_STREAMS + 1)]
        assert client.answer(extra).reset == ErrorCodes.REFUSED_STREAM
        assert client.frames.remote_settings.max_concurrent_streams == MAX_STREAMS
        site.release()
        assert {client.answer(stream).status for stream in streams} == {200}


def test_the_flag_sets_how_long_a_sender_may_stall(echo):
    with serve(echo, "--client-timeout-s=0.8") as server, Http1(server.port) as client:
        client.send(head("POST", PREDICT, "Content-Length: 9") + b"{")
        reply = client.reply()
    assert (reply.status, reply.error) == (408, "the body stalled: under 1024 bytes came in 0.8 s")


def test_a_sender_that_stalls_in_its_headers_is_told_and_a_silent_one_is_dropped(impatient):
    with Http1(impatient.port) as slow, Http1(impatient.port) as silent:
        slow.send(b"GET /echo HTTP/1.1\r\nHost: loc")
        reply = slow.reply()
        assert (reply.status, reply.error) == (408, "the request's headers did not arrive within 0.8 s")
        assert (slow.rest(), silent.rest()) == (b"", b"")


def test_a_stream_may_rest_between_messages_but_not_inside_one(impatient):
    with Http2(impatient.port) as client:
        resting = client.open("/test/Chat", GRPC)
        stalled = [client.open(f"/test/{method}", GRPC) for method in ("Echo", "Chat", "Chat")]
        for stream, size in zip(stalled, (0, 3, 7), strict=True):
            client.send(stream, framed(b"hello")[:size])
        for stream in stalled:
            assert client.answer(stream).headers["grpc-message"].startswith("the body stalled")
        client.until(lambda: all(stream.reset == ErrorCodes.NO_ERROR for stream in stalled))
        client.send(resting, framed(b"hi"), end=True)
        assert client.answer(resting).body == framed(b"hi")


def test_time_spent_in_a_handler_is_not_held_against_the_client(impatient):
    with Http1(impatient.port) as client, Http1(impatient.port) as silent:
        client.send(head("POST", "/hold", "Content-Length: 200000") + bytes(200_000))
        assert silent.rest() == b""
        impatient.release()
        assert client.reply().status == 200


@pytest.mark.parametrize("path", ["/flood?1000", "/large?500"])
def test_an_http1_reader_that_stalls_is_dropped(impatient, path):
    with Http1(impatient.port) as client:
        client.send(head("GET", path))
        client.file.peek()
        wait_for(lambda: not impatient.listener.connections)
        with contextlib.suppress(ConnectionResetError):
            assert len(client.rest()) < 500 * len(BLOCK)


def test_an_http2_reader_that_stalls_loses_only_that_stream(impatient):
    with Http2(impatient.port) as client:
        client.reading = False
        assert client.request("/flood?1000").reset == ErrorCodes.CANCEL
        impatient.wait_for("cancelled")
        assert client.request("/echo", b"next").body == b"next"


def test_the_bodies_being_read_have_one_bound_that_small_requests_pass():
    announce = head("POST", "/echo", f"Content-Length: {2 * MIB}")
    with listening(capacity=3 * MIB) as site, Http1(site.port) as first, Http1(site.port) as second:
        with Http1(site.port) as third, channel(site.address) as calls:
            second.send(announce)
            site.settle()
            first.send(announce + bytes(2 * MIB - 1))
            wait_for(
                lambda: site.memory.used >= 2 * MIB - 2**16 - 1
            )  # What is left of it is not counted until its end.
            second.send(bytes(2 * MIB))
            third.send(announce)
            why = "the server is reading too many large requests at once"
            assert [(reply.status, reply.error) for reply in (second.reply(), third.reply())] == [(503, why)] * 2
            assert failure(calls.unary_unary("/test/Echo"), bytes(2 * MIB)) == ("UNAVAILABLE", why)
            assert calls.unary_unary("/test/Echo")(bytes(60_000)) == bytes(60_000)
        first.send(b"\0")
        assert first.reply().status == first.request("POST", "/echo", bytes(2 * MIB)).status == 200
