"""`server.asgi()` in other programs. The protocols' own tests run against it too, as their `asgi` cases."""

import asyncio
import contextlib
import functools
import hashlib
import http.client
import json
import logging
import re

import fastapi
import pytest
from support.net import Http1, head
from support.scripted import is_gone
from support.server import children_running, under_uvicorn, wait_for, write_files
from support.streaming import models_of, streaming, unique

import inferry
from inferry import service
from inferry.net.limits import Limits

DIGEST = {
    "digest.py": """
        import hashlib

        def predict(text: str) -> str:
            return hashlib.sha256(text.encode()).hexdigest()
    """
}
FILES = {**DIGEST, **streaming("sync", "Sync")}
PREDICT = "/v1/models/digest:predict"
each_class = pytest.mark.parametrize("kind", [inferry.Server, inferry.AsyncServer], ids=["Server", "AsyncServer"])


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def workers():
    return set(children_running(None, "inferry.workers.child"))


@pytest.fixture(autouse=True)
def no_faults(caplog):
    yield
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert [each for each in errors if not re.search("no weights|without completing", each)] == []


@pytest.fixture(scope="module", params=["Server on h11", "AsyncServer on httptools"])
def site(request, tmp_path_factory):
    """A FastAPI app with a route of its own, and ours at `/ml`, at `/named` and, last, at the root."""
    kind, _, parser = request.param.split()
    folder = write_files(tmp_path_factory.mktemp("models"), FILES)
    server = getattr(inferry, kind)(folder, state_dir=tmp_path_factory.mktemp("state"))

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(server) if kind == "Server" else await stack.enter_async_context(server)
            yield

    app = fastapi.FastAPI(lifespan=lifespan)
    app.get("/own")(lambda: "mine")
    app.mount("/ml", server.asgi())
    app.mount("/teams/é 1", server.asgi())
    app.mount("/named", server.asgi(allow_hosts=["models.example"]))
    app.mount("/", server.asgi())
    with under_uvicorn(app, http=parser) as site:
        site.models = folder
        yield site


@pytest.fixture
def model(site):
    with models_of(site) as named:
        yield named("sync")


@pytest.fixture
def lone(tmp_path):
    return write_files(tmp_path, DIGEST) / "digest.py"


def test_it_answers_under_its_prefix_beside_the_hosts_own_routes(site):
    assert site.get("/own").json == "mine"
    assert site.post(f"/ml{PREDICT}", {"instances": ["a"]}).json == {"predictions": [digest("a")]}
    reply = site.get("/ml/nowhere?a=b")
    assert (reply.status, reply.error) == (404, "there is no route '/nowhere'")


def test_our_client_calls_and_streams_under_a_prefix(site):
    with inferry.Client(f"http://{site.http}/ml") as client:
        assert client.model("digest").predict("a")["output"].tolist() == [digest("a")]
        assert [chunk["output"][0] for chunk in client.model("sync").stream(["a", "b"])] == ["A", "B"]


@pytest.mark.parametrize("prefix", ["", "/ml", "/teams/%C3%A9%201"])
def test_the_location_of_a_job_has_the_prefix(site, prefix):
    path = f"{prefix}/v1/models/digest/jobs/a%2Fb{len(prefix)}"
    reply = site.request("PUT", path, {"instances": ["a"]})
    assert (reply.status, reply.headers["location"]) == (202, path)
    assert site.get(f"{path}?wait=60").json["result"] == {"predictions": [digest("a")]}


def test_behind_a_proxy_that_strips_a_prefix_a_location_has_it(lone, tmp_path):
    with under_uvicorn(inferry.AsyncServer(lone, state_dir=tmp_path / "state").asgi(), root_path="/api") as site:
        reply = site.request("PUT", "/v1/models/digest/jobs/a", {"instances": ["a"]})
    assert reply.headers["location"] == "/api/v1/models/digest/jobs/a"


def test_head_gives_the_length_and_no_body(site):
    with Http1(site.port) as client:
        first, second = client.request("HEAD", "/ml/v2"), client.request("GET", "/ml/v2")
    assert (first.status, second.status, int(first.headers["content-length"])) == (200, 200, len(second.body))


@pytest.mark.parametrize("chunked", [False, True], ids=["announced", "chunked"])
@pytest.mark.parametrize("size", [10, 20_000_000])
def test_a_body_comes_whole_whatever_its_size_and_framing(site, size, chunked):
    text = "0123456789" * (size // 10)
    body = json.dumps({"instances": [text]}).encode()
    step = len(body) // 7
    with contextlib.closing(http.client.HTTPConnection(site.http)) as connection:
        for _ in range(2):
            connection.request(
                "POST", PREDICT, (body[at : at + step] for at in range(0, len(body), step)) if chunked else body
            )
            assert json.load(connection.getresponse()) == {"predictions": [digest(text)]}


def test_a_body_over_the_limit_is_refused_before_it_is_asked_for(site):
    with Http1(site.port) as client:
        client.send(head("POST", PREDICT, f"Content-Length: {Limits.max_request_bytes + 1}", "Expect: 100-continue"))
        assert client.reply().status == 413


def test_a_caller_that_waits_to_be_asked_for_its_body_is_asked(site):
    body = b'{"instances": ["a"]}'
    with Http1(site.port) as client:
        client.send(head("POST", PREDICT, f"Content-Length: {len(body)}", "Expect: 100-continue"))
        assert client.reply().status == 100
        client.send(body)
        assert client.reply().json == {"predictions": [digest("a")]}


def test_a_caller_that_leaves_halfway_through_its_body_disturbs_nobody(site, model):
    with Http1(site.port) as client:
        client.send(head("POST", PREDICT, "Content-Length: 2000000") + bytes(1_000_000))
        model.settle()
    assert site.predict("digest", ["a"]).status == 200


def test_too_many_headers_are_refused(site):
    with Http1(site.port) as client:
        assert client.request("GET", "/v2", b"", *(f"X-{number}: a" for number in range(500))).status == 431


@pytest.mark.parametrize("word", ["until", "flood-100000"])
def test_a_caller_that_leaves_in_mid_stream_closes_the_generator(model, word):
    call = model.generate(unique(word), tag=(tag := unique()))
    assert call.read()
    call.close()
    model.wait_for(f"finally {tag}")
    assert f"end {tag}" not in model.notes


def test_a_slow_reader_pauses_only_its_own_generator_and_loses_nothing(model):
    call, counts = model.generate(word := unique("flood-1000")), [-1]
    model.wait_for(word)

    def has_paused():
        assert model.generate("a b").rest() == ["A", "B"]
        counts.append(model.notes.count(word))
        return len({*counts[-10:]}) == 1

    wait_for(has_paused, "the generator to pause")
    assert counts[-1] < 500
    assert [int(chunk) for chunk in call.rest()] == list(range(1000))


@pytest.mark.parametrize(
    ("prefix", "headers", "status"),
    [
        ("/ml", {"Host": "localhost"}, 200),
        ("/ml", {"Host": "models.example"}, 403),
        ("/ml", {"Origin": "https://models.example"}, 403),
        ("/named", {"Host": "models.example"}, 200),
        ("/named", {"Origin": "https://models.example"}, 200),
        ("/named", {"Host": "other.example"}, 403),
    ],
)
def test_on_loopback_a_host_or_an_origin_must_be_local_or_allowed(site, prefix, headers, status):
    assert site.get(f"{prefix}/v2", headers).status == status


@pytest.mark.parametrize(("allowed", "status"), [([], 200), (["models.example"], 403)])
def test_beyond_loopback_any_name_is_answered_unless_some_are_listed(lone, allowed, status):
    app = inferry.AsyncServer(lone).asgi(allow_hosts=allowed)

    async def as_if_public(scope, receive, send):
        await app({**scope, "server": ("192.0.2.1", 80)}, receive, send)

    with under_uvicorn(as_if_public) as site:
        assert site.get("/v2", {"Host": "other.example"}).status == status


@each_class
def test_as_the_main_app_it_starts_and_closes_the_server_with_its_lifespan(lone, kind):
    before = workers()
    with under_uvicorn(kind(lone).asgi()) as site:
        [worker] = workers() - before
        assert site.predict("digest", ["a"]).status == 200
    assert is_gone(worker)


def test_a_server_whose_models_do_not_load_fails_the_hosts_start_with_the_cause(tmp_path):
    source = "raise OSError('no weights')\ndef predict(x: int) -> int: ..."
    app = inferry.AsyncServer(write_files(tmp_path, {"m.py": source})).asgi()

    async def main():
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "lifespan.startup"})
        await app({"type": "lifespan"}, received.get, sent.put)
        return sent.get_nowait()

    message = asyncio.run(main())
    assert (message["type"], "no weights" in message["message"]) == ("lifespan.startup.failed", True)


@each_class
def test_an_unusable_key_fails_when_the_app_is_made(lone, monkeypatch, kind):
    monkeypatch.setenv("INFERRY_API_KEY", "")
    before = workers()
    with pytest.raises(inferry.InvalidInput, match="INFERRY_API_KEY is set but empty"):
        kind(lone).asgi()
    assert workers() <= before


def test_a_caller_that_stalls_in_sending_or_in_reading_is_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(
        service, "NetworkOptions", functools.partial(service.NetworkOptions, limits=Limits(client_timeout_s=0.5))
    )
    app = inferry.AsyncServer(write_files(tmp_path, streaming("sync", "Sync"))).asgi()
    with under_uvicorn(app) as site, models_of(site) as named, Http1(site.port) as client:
        site.models = tmp_path
        client.send(head("POST", "/v1/models/sync:predict", "Content-Length: 100") + b"{")
        named("sync").generate("flood-100000", tag="unread")
        assert client.reply().status == 408
        named("sync").wait_for("finally unread")


def test_mounted_with_no_lifespan_it_starts_once_at_the_first_requests(lone):
    before, server, app = workers(), inferry.AsyncServer(lone), fastapi.FastAPI()
    app.mount("/ml", server.asgi())
    app.post("/close")(server.close)
    with under_uvicorn(app) as site, Http1(site.port) as first, Http1(site.port) as second:
        assert workers() == before
        for client in (first, second):
            client.send(head("GET", "/ml/v2/models/digest/ready"))
        assert (first.reply().status, second.reply().status, len(workers() - before)) == (200, 200, 1)
        site.post("/close", b"")


@each_class
def test_closing_the_server_answers_the_accepted_ends_the_open_and_refuses_the_later(tmp_path, kind):
    server, app = kind(write_files(tmp_path, streaming("async", "Async"))), fastapi.FastAPI()
    app.post("/close")(server.close)
    app.mount("/", server.asgi())
    with under_uvicorn(app) as site, models_of(site) as named, Http1(site.port) as closer, Http1(site.port) as idle:
        site.models = tmp_path
        model, wait = named("async"), unique("wait")
        accepted = model.predict(f"{wait} a")
        model.wait_for(wait)
        idle.send(head("POST", "/v1/models/async:predict", "Content-Length: 100") + b"{")
        model.settle()
        closer.send(head("POST", "/close", "Content-Length: 0"))
        wait_for(lambda: site.get("/v2/health/live").status == 503, "the close to begin")
        model.touch(wait)
        assert (accepted.result(), closer.reply().status, idle.reply().status) == ((200, "A"), 200, 503)
        reply = site.predict("async", ["a"])
        assert (reply.status, reply.error) == (503, "the server is closed")


def test_a_websocket_is_turned_away(lone):
    async def main():
        sent = asyncio.Queue()
        await inferry.AsyncServer(lone).asgi()({"type": "websocket", "path": "/"}, asyncio.Queue().get, sent.put)
        return sent.get_nowait()

    assert asyncio.run(main()) == {"type": "websocket.close"}
