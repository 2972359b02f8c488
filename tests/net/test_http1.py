"""HTTP/1.1 on the wire."""

import asyncio
import gzip
import random
import socket
import zlib

import pytest
import uvloop
from support.net import BLOCK, PATIENCE_S, Http1, head, listening
from support.server import wait_for

pytestmark = pytest.mark.in_process

CHUNKED = head("POST", "/echo", "Transfer-Encoding: chunked")
WHOLE = {
    "sized": head("POST", "/echo", "Content-Length: 11") + b"hello world",
    "chunked": CHUNKED + b"5;note=x\r\nhello\r\n6\r\n world\r\n0\r\nChecksum: 1\r\n\r\n",
}


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def site(request):
    with listening(new_loop=request.param) as site:
        yield site


@pytest.fixture
def client(site):
    with Http1(site.port) as client:
        yield client


def test_one_connection_carries_bodies_of_every_size(client):
    for size in (0, 1, 4000, 16_384, 65_536, 65_537, 3_000_000, 2):
        body = random.Random(size).randbytes(size)
        assert client.request("POST", "/echo", body).body == body


@pytest.mark.parametrize(("path", "method", "status"), [("/nowhere", "GET", 404), ("/echo", "PUT", 405)])
def test_a_miss_leaves_the_connection_open(client, path, method, status):
    reply = client.request(method, path)
    assert (reply.status, reply.headers["allow"]) == (status, "GET, POST" if status == 405 else None)
    assert client.request("POST", "/echo", b"next").body == b"next"


def test_connection_close_is_obeyed_after_the_whole_answer(client):
    reply = client.request("GET", "/large?200", b"", "Connection: close")
    assert (reply.headers["connection"], len(reply.body), client.rest()) == ("close", 200 * len(BLOCK), b"")


def test_http_1_0_stays_open_only_if_asked_and_gets_no_chunks(client):
    client.send(b"GET /echo HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert client.reply().headers["connection"] == "keep-alive"
    client.send(b"GET /flood?2 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    reply = client.reply()
    assert (reply.headers["transfer-encoding"], reply.body) == (None, BLOCK * 2)


def test_http_1_0_is_never_told_to_continue(site, client):
    client.send(b"POST /echo HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    site.settle()
    client.send(b"hi")
    assert client.reply().status == 200


@pytest.mark.parametrize("form", WHOLE)
def test_a_request_may_come_a_byte_at_a_time(site, client, form):
    with Http1(site.port) as other:
        for byte in WHOLE[form] * 2:
            client.send(bytes([byte]))
            other.request("GET", "/echo")  # So that each byte is a read of its own.
    assert [client.reply().body for _ in range(2)] == [b"hello world"] * 2


@pytest.mark.parametrize("form", WHOLE)
def test_a_request_cut_short_anywhere_is_never_answered(site, form):
    for size in range(len(WHOLE[form])):
        with Http1(site.port) as client:
            client.send(WHOLE[form][:size])
            client.socket.shutdown(socket.SHUT_WR)
            assert client.rest() == b""


def test_a_large_chunked_body_arrives_whole(client):
    chunks = [random.Random(size).randbytes(size) + b"\r\n0\r\n\r\n" for size in (1, 70_000, 5, 2_000_000)]
    client.send(CHUNKED + b"".join(b"%X\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n\r\n")
    assert client.reply().body == b"".join(chunks)


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("Deflate", zlib.compress), ("identity", bytes)]
)
def test_a_body_is_decompressed(client, encoding, pack):
    for body in (b"small", b"large" * 100_000):
        assert client.request("POST", "/echo", pack(body), f"Content-Encoding: {encoding}").body == body


def test_continue_is_sent_when_the_body_is_wanted(client):
    client.send(head("POST", "/echo", "Expect: 100-Continue", "Content-Length: 2"))
    assert client.reply().status == 100
    client.send(b"hi")
    assert client.reply().body == b"hi"


def test_a_refusal_comes_instead_of_continue(client):
    client.send(head("POST", "/nowhere", "Expect: 100-continue", "Content-Length: 2"))
    assert (client.reply().status, client.rest()) == (404, b"")


def test_an_early_refusal_reaches_a_client_that_is_still_sending(client):
    assert client.request("POST", "/nowhere", bytes(20 << 20)).status == 404


def test_pipelined_requests_are_answered_in_order(site, client):
    bodies = [b"%d" % number * 20 for number in range(1000)]
    later = b"".join(head("POST", "/echo", f"Content-Length: {len(body)}") + body for body in bodies)
    client.send(head("GET", "/hold") + WHOLE["chunked"] + b"\r\n" + later)
    site.wait_for("held")
    site.release()
    assert [client.reply().body for _ in range(1002)] == [b"", b"hello world", *bodies]


def test_head_gets_the_headers_of_get_and_no_body(client):
    assert client.request("HEAD", "/large?1").headers["content-length"] == str(len(BLOCK))
    assert client.request("HEAD", "/flood?1").headers["transfer-encoding"] == "chunked"
    assert client.request("HEAD", "/nowhere").status == 404
    assert client.request("POST", "/echo", b"next").body == b"next"


def test_an_offer_to_upgrade_is_ignored(client):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    assert [client.request("POST", "/echo", b"hi", *offer).body for _ in range(2)] == [b"hi", b"hi"]


def test_a_target_written_for_a_proxy_is_understood(client):
    assert client.request("POST", "http://localhost:1/echo?a=b", b"hi").body == b"hi"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01\x00", 400),
        (b"GET /echo HTTP/1.1\nHost: localhost\n\n", 400),
        (b"GET /echo HTTP/9.9\r\n\r\n", 400),
        (head("GET", "/echo", "Name : value"), 400),
        (head("GET", "/echo", "Name: one", " two"), 400),
        (head("POST", "/echo", "Content-Length: -1"), 400),
        (head("POST", "/echo", "Content-Length: " + "9" * 30), 400),
        (head("POST", "/echo", "Content-Length: 1", "Content-Length: 2"), 400),
        (head("POST", "/echo", "Content-Length: 1", "Transfer-Encoding: chunked"), 400),
        (head("POST", "/echo", "Transfer-Encoding: gzip, chunked"), 501),
        (CHUNKED + b"xyz\r\n", 400),
        (CHUNKED + b"1\r\nab\r\n0\r\n\r\n", 400),
    ],
)
def test_what_cannot_be_read_is_refused_and_closed(client, data, status):
    client.send(data)
    reply = client.reply()
    assert (reply.status, reply.headers["connection"], client.rest()) == (status, "close", b"")
    assert reply.error.startswith("malformed" if status == 400 else "Transfer-Encoding 'gzip, chunked'")


def test_a_good_request_before_a_malformed_one_is_answered(client):
    client.send(WHOLE["sized"] + b"\0\0\0")
    assert [client.reply().status for _ in range(2)] == [200, 400]


def test_a_response_that_fails_midway_has_no_last_chunk(client):
    client.send(head("GET", "/broken"))
    assert client.rest().endswith(b"\r\n\r\n4\r\nhalf\r\n")


def test_a_fault_in_a_handler_is_logged_and_not_shown(site, client):
    reply = client.request("GET", "/large?secret")
    assert (reply.status, reply.error) == (500, "internal error; the server's log has the cause")
    assert "secret" in site.faults.format(site.faults.buffer.pop())


def test_a_client_that_leaves_cancels_its_handler(site):
    with Http1(site.port) as client:
        client.send(head("GET", "/hold"))
        site.wait_for("held")
    site.wait_for("cancelled")


def test_a_writer_waits_for_a_client_that_is_behind(site, client):
    client.send(head("GET", "/flood?600"))
    site.wait_for("blocks")
    site.settle()
    assert site.seen["blocks"] < 300
    assert len(client.reply().body) == 600 * len(BLOCK)


def test_a_body_that_nobody_reads_yet_stays_with_its_sender(site, client):
    client.send(head("POST", "/hold", "Content-Length: 250000") + bytes(250_000))
    site.settle()
    assert 0 < site.memory.used < 100_000
    site.release()
    assert client.reply().body == bytes(250_000)


def test_a_drain_answers_what_has_begun_and_closes_the_rest(site, client):
    with Http1(site.port) as idle, Http1(site.port) as silent:
        idle.request("GET", "/echo")
        client.send(head("POST", "/hold", "Content-Length: 2") + b"h")
        site.wait_for("held")
        wait_for(lambda: len(site.listener.connections) == 3)
        drained = site.drain()
        assert (idle.rest(), silent.rest(), drained.done()) == (b"", b"", False)
    client.send(b"i")
    site.release()
    reply = client.reply()
    assert (reply.body, reply.headers["connection"]) == (b"hi", "close")
    drained.result(PATIENCE_S)
