"""Keys, hosts and origins, and TLS."""

import asyncio
import base64
import re
import ssl

import grpc
import pytest
import trustme
import uvloop
from clarifai_grpc.grpc.api.service_pb2 import MultiOutputResponse
from clarifai_grpc.grpc.api.status.status_code_pb2 import CONN_KEY_INVALID
from cryptography.hazmat.primitives import serialization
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
from support.server import FRONTS, run_inferry, serve, wait_for, write_files

from inferry.core.errors import Forbidden, InvalidInput
from inferry.net.tls import server_context
from inferry.options import NetworkOptions, ServerOptions
from inferry.routing.access import Access, Level
from inferry.service import Service, read_models

API_KEY, ADMIN_KEY = "test-api:key", "test-admin-key"
KEYS = {"INFERRY_API_KEY": f"{API_KEY}\n", "INFERRY_ADMIN_KEY": ADMIN_KEY, "INFERRY_RUNNER_KEY": "test-a-runners-key"}
PROBES = {
    "GET /",
    "GET /console/files/{file}",
    "GET /ping",
    "GET /health",
    "GET /mlflow/{name}/ping",
    "GET /mlflow/{name}/health",
    "GET /v2/health/live",
    "GET /v2/health/ready",
    "GET /v2/models/{name}/ready",
    "GET /v2/models/{name}/versions/{version}/ready",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
}
each_loop = pytest.mark.parametrize("loop", [uvloop, asyncio], ids=["uvloop", "asyncio"])


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), MODELS) / "echo.py"


@pytest.fixture(scope="module", params=FRONTS)
def server(request, echo):
    with serve(echo, "--allow-host=models.example,https://App.example/", env=KEYS, front=request.param) as server:
        yield server


@pytest.mark.parametrize(
    "authorization",
    [f"Bearer {API_KEY}", f"bearer  {API_KEY}", f"Key {API_KEY}", basic(API_KEY), f"Key {ADMIN_KEY}"],
    ids=["Bearer", "loosely written", "Key", "Basic", "admin"],  # The test's name is in the server's environment.
)
def test_a_key_is_taken_in_each_form_on_each_protocol(server, authorization):
    assert server.post("/v1/models/echo:predict", {"instances": [1]}, {"Authorization": authorization}).status == 200
    with channel(server.grpc) as calls:
        message = infer_message("echo", tensor(), raws=[b"12345678"])
        assert calls.unary_unary(INFER)(message, metadata=[("authorization", authorization)]).endswith(b"12345678")


@pytest.mark.parametrize(
    "authorization",
    ["", "Bearer", API_KEY, f"Bearer {API_KEY[:-1]}", f"Bearer {API_KEY}x", f"Token {API_KEY}", "Basic é", basic("")],
)
def test_any_other_authorization_is_refused_and_not_repeated(server, authorization):
    reply = server.get("/v2", {"Authorization": authorization})
    assert (reply.status, reply.headers["www-authenticate"]) == (401, 'Basic realm="inferry"')
    assert "test-a" not in reply.error


def test_only_the_probes_are_open_of_all_routes_and_methods(server):
    async def table():
        service = Service(read_models([], ServerOptions()), ServerOptions())
        await service.stop()
        return service.routes(NetworkOptions("127.0.0.1", 0, 0), Access("127.0.0.1"))

    routes, answered = asyncio.run(table()), set()
    with Http2(server.http2_port) as client:
        for route in routes.http:
            path = re.sub(r"\{\w+\}", lambda field: "1" if field[0] == "{version}" else "echo", route.template)
            path = path.replace("/console/files/echo", "/console/files/main.js")
            for method in {route.method, route.method.replace("GET", "HEAD")}:
                statuses = {server.request(method, path).status, client.request(path, method=method).status}
                assert statuses in ({200}, {401})
                answered |= {f"{route.method} {route.template}"} if 200 in statuses else set()
        for path in map(bytes.decode, routes.grpc):
            client.send(stream := client.open(path, GRPC), framed(b""), end=True)
            client.until(lambda stream=stream: stream.body or stream.ended)
            if path.startswith("/clarifai."):  # Its refusals are statuses inside a message.
                refusal = MultiOutputResponse.FromString(bytes(client.answer(stream).body[5:]))
                assert refusal.status.code == CONN_KEY_INVALID
                assert [field.name for field, _ in refusal.ListFields()] == ["status"]
                assert stream.body == framed(refusal.SerializeToString())
                continue
            assert stream.body or stream.headers["grpc-status"] == "16"
            answered |= {path} if stream.body else set()
    assert answered == PROBES


def test_a_caller_with_no_key_learns_nothing_of_what_exists(server):
    assert {server.get(path).status for path in ("/nowhere", "/v2/models/absent", "/v2/models/echo/infer")} == {401}
    with channel(server.grpc) as calls:
        assert failure(calls.unary_unary("/no/Such"), b"")[0] == "UNAUTHENTICATED"


def test_the_key_is_checked_before_the_body_is_read_and_for_each_request(server):
    with Http1(server.port) as client:
        assert client.request("GET", "/v2", b"", f"Authorization: Key {API_KEY}").status == 200
        client.send(head("POST", "/v2/models/echo/infer", "Content-Length: 1000", "Expect: 100-continue"))
        assert client.reply().status == 401


@pytest.mark.parametrize("kind", [Http1, Http2])
def test_a_head_that_one_server_has_let_in_opens_no_other(kind):
    def statuses(site):
        with kind(site.port) as client:
            return [(client.request("GET", "/echo") if kind is Http1 else client.request("/echo")).status for _ in "ab"]

    with listening() as unguarded, listening(environment=KEYS) as guarded:
        assert [statuses(site) for site in (guarded, unguarded, guarded)] == [[401, 401], [200, 200], [401, 401]]


@pytest.mark.parametrize("kind", [Http1, Http2])
def test_a_repeated_head_keeps_its_request_id(kind):
    async def named(exchange):
        exchange.respond(200, (), [exchange.context.request_id.encode()])

    with listening() as site, kind(site.port) as client:
        site.routes.add("GET", "/id", named)
        for _ in range(2):
            if kind is Http1:
                assert client.request("GET", "/id", b"", "X-Request-Id: mine").body == b"mine"
            else:
                assert client.request("/id", method="GET", headers=[("x-request-id", "mine")]).body == b"mine"


def test_keys_reach_neither_the_log_nor_a_worker(server):
    for key in (API_KEY, ADMIN_KEY, f"{API_KEY}-mistyped"):
        server.post("/v1/models/echo:predict", b"{", {"Authorization": f"Bearer {key}"})
    (worker,) = server.workers()
    assert "PATH" in worker.environ()
    assert "test-a" not in f"{server.output} {worker.environ().values()} {worker.cmdline()}"


@pytest.mark.parametrize(
    ("environment", "statuses"),
    [
        (KEYS, [401, 403, 200]),
        ({"INFERRY_ADMIN_KEY": ADMIN_KEY}, [401, 401, 200]),
        ({"INFERRY_API_KEY": API_KEY}, [403, 403, 403]),
        ({}, [403, 403, 403]),
    ],
    ids=["both keys", "admin key", "API key", "no key"],
)
def test_an_admin_route_takes_only_the_admin_key_and_is_off_without_one(environment, statuses):
    with listening(environment=environment) as site, Http1(site.port) as client:
        site.routes.add("GET", "/admin", site.echo, Level.ADMIN)
        offers = [[], [f"Authorization: Bearer {API_KEY}"], [f"Authorization: {basic(ADMIN_KEY)}"]]
        assert [client.request("GET", "/admin", b"", *offer).status for offer in offers] == statuses
        assert client.request("GET", "/echo").status == (401 if "INFERRY_API_KEY" in environment else 200)


@pytest.mark.parametrize(
    ("variable", "key", "why"),
    [("INFERRY_API_KEY", "", "is set but empty"), ("INFERRY_ADMIN_KEY", "sécret", "must be printable ASCII")],
)
def test_an_unusable_key_stops_the_start(echo, variable, key, why):
    result = run_inferry("serve", echo, "--http-port=0", "--grpc-port=0", env={variable: key})
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Error: {variable} {why}")
    assert "sécret" not in result.stderr


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", None, 200),
        ("[::1]:8000", None, 200),
        ("MODELS.example.:443", None, 200),
        ("other.example", None, 403),
        ("localhost.other.example", None, 403),
        ("127.0.0.1.other.example:8000", None, 403),
        ("localhost:8000", "http://localhost:8000", 200),
        ("localhost:8000", "https://app.example", 200),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "https://other.example", 403),
        ("localhost:8000", "null", 403),
    ],
)
def test_host_and_origin_must_be_this_server_or_listed(server, host, origin, status):
    more = {"origin": origin} if origin else {}
    reply = server.get("/v2/health/live", {"Host": host, **more})
    assert reply.status == status
    assert status == 200 or re.search(
        f"{re.escape(repr(origin or host))}.*; see {'--cors-origin and ' * bool(origin)}--allow-host$", reply.error
    )
    with Http2(server.http2_port) as client:
        headers = [(":authority", host), *GRPC, *more.items()]
        stream = client.request("/grpc.health.v1.Health/Check", framed(b""), headers)
    assert stream.headers["grpc-status"] == ("0" if status == 200 else "7")


def test_beyond_loopback_any_name_is_answered_unless_some_are_listed_but_never_its_page():
    named, page = {b"host": b"other.example"}, {b"host": b"other.example", b"origin": b"http://other.example"}
    Access("0.0.0.0", environment={}).check(named, Level.API)
    Access("127.0.0.1", ["*"], {}).check(page, Level.API)
    for hosts, headers in (([], page), (["models.example"], named), (["*"], {**page, b"host": b"localhost"})):
        with pytest.raises(Forbidden):
            Access("0.0.0.0", hosts, {}).check(headers, Level.API)


class Certificates:
    def __init__(self, folder):
        self.ca, stranger = trustme.CA(), trustme.CA()
        own = self.ca.issue_cert("localhost", "127.0.0.1")
        self.friend, self.stranger = self.ca.issue_cert("friend"), stranger.issue_cert("stranger")
        locked = serialization.load_pem_private_key(own.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"a")
        )
        blobs = {"ca": self.ca.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
        blobs |= {"both": own.private_key_and_cert_chain_pem, "other": self.friend.private_key_pem}
        files = {name: blob.bytes() for name, blob in blobs.items()}
        self.folder = write_files(folder, files | {"locked": locked, "junk": b"junk"})

    def server(self):
        return server_context(self.folder / "both", None, None)

    def client(self, identity=None, protocol="http/1.1"):
        context = ssl.create_default_context(cafile=self.folder / "ca")
        context.set_alpn_protocols([protocol])
        if identity:
            identity.configure_cert(context)
        return context

    def credentials(self, identity=None):
        own = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()) if identity else ()
        return grpc.ssl_channel_credentials(self.ca.cert_pem.bytes(), *own)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@each_loop
def test_tls_carries_large_bodies_on_every_protocol(tls, loop):
    body = bytes(range(256)) * 30_000
    with listening(tls=tls.server(), new_loop=loop.new_event_loop) as site:
        with Http1(site.port, tls.client()) as client:
            for path, data in (("/echo", b"a"), ("/echo", body), ("/echo", b"b"), ("/nowhere", body)):
                reply = client.request("POST", path, data)
                assert reply.body == data if path == "/echo" else reply.status == 404
        with Http2(site.port, tls.client(protocol="h2")) as client:
            assert client.socket.selected_alpn_protocol() == "h2"
            assert client.request("/echo", body).body == body
        with channel(site.address, tls.credentials()) as calls:
            assert calls.unary_unary("/test/Echo")(body) == body


def test_mutual_tls_lets_in_only_clients_that_the_ca_signed(echo, tls):
    flags = [
        f"--tls-{flag}={tls.folder / name}" for flag, name in (("cert", "cert"), ("key", "key"), ("client-ca", "ca"))
    ]
    live = "/inference.GRPCInferenceService/ServerLive"

    def answer(context):
        try:
            with Http1(server.port, context) as client:
                client.send(head("GET", "/v2", "Connection: close"))
                return client.rest()[:12]
        except (ssl.SSLError, ConnectionError):
            return b""

    with serve(echo, *flags) as server:
        assert not answer(None).startswith(b"HTTP")
        for identity in (None, tls.stranger):
            assert answer(tls.client(identity)) == b""
            with channel(server.grpc, tls.credentials(identity)) as calls:
                assert failure(calls.unary_unary(live), b"")[0] == "UNAVAILABLE"
        assert answer(tls.client(tls.friend)) == b"HTTP/1.1 200"
        with channel(server.grpc, tls.credentials(tls.friend)) as calls, Http1(server.port, tls.client(tls.friend)):
            assert calls.unary_unary(live)(b"") == b"\x08\x01"
            assert server.stop() == 0


@each_loop
def test_idle_tls_clients_do_not_hold_up_a_drain(tls, loop):
    with (
        listening(tls=tls.server(), new_loop=loop.new_event_loop, client_timeout_s=3600) as site,
        Http1(site.port, tls.client()) as one,
        Http2(site.port, tls.client(protocol="h2")) as two,
        Http1(site.port, tls.client()),
        Http1(site.port) as not_even_a_handshake,
    ):
        assert one.request("GET", "/echo").status == two.request("/echo").status == 200
        wait_for(lambda: len(site.listener.connections) == 4)
        site.drain().result(PATIENCE_S)
        assert not_even_a_handshake.rest() == b""


@each_loop
def test_a_drain_waits_for_a_large_answer_that_is_still_leaving_over_tls(tls, loop):
    with (
        listening(tls=tls.server(), new_loop=loop.new_event_loop) as site,
        Http1(site.port, tls.client()) as client,
        Http1(site.port, tls.client()) as idle,
    ):
        client.send(head("GET", "/large?400"))
        site.wait_for("large")
        idle.request("GET", "/echo")
        drained = site.drain()
        wait_for(lambda: len(site.listener.connections) < 2)
        assert not drained.done()
        assert len(client.reply().body) == 400 * len(BLOCK)
        drained.result(PATIENCE_S)


@each_loop
def test_a_tls_client_that_stalls_in_its_handshake_or_its_reading_is_dropped(tls, loop):
    with (
        listening(tls=tls.server(), new_loop=loop.new_event_loop, client_timeout_s=1) as site,
        Http1(site.port, tls.client()) as reader,
    ):
        reader.send(head("GET", "/large?400"))
        site.wait_for("large")
        with Http1(site.port) as silent:
            assert silent.rest() == b""
        wait_for(lambda: not site.listener.connections)


@each_loop
def test_a_connection_that_ends_in_or_just_after_its_handshake_is_forgotten(tls, loop):
    with listening(tls=tls.server(), new_loop=loop.new_event_loop, client_timeout_s=3600) as site:
        for data in (b"", b"\x16\x03", head("GET", "/echo")) * 20:
            for context in (None, tls.client()):
                with Http1(site.port, context) as client:
                    client.send(data)
        with Http1(site.port, tls.client()) as client:
            assert client.request("GET", "/echo").status == 200
            wait_for(lambda: len(site.listener.connections) == 1)


@pytest.mark.parametrize(
    ("names", "why"),
    [
        ((None, "key", None), "TLS needs the server's certificate too"),
        ((None, None, "ca"), "TLS needs the server's certificate too"),
        (("cert", "absent", None), r"cannot read \S+absent: No such file"),
        (("junk", "key", None), r"expected a PEM certificate in \S+junk"),
        (("cert", None, None), r"its PEM key in \S+cert"),
        (("cert", "other", None), r"the key in \S+other is not that of the certificate"),
        (("cert", "locked", None), r"the key in \S+locked is encrypted"),
        (("cert", "key", "junk"), r"expected PEM certificates in \S+junk"),
    ],
)
def test_a_bad_tls_file_is_named(tls, names, why):
    with pytest.raises(InvalidInput, match=why):
        server_context(*(name and tls.folder / name for name in names))


def test_a_bad_tls_file_stops_the_start(echo, tls):
    result = run_inferry("serve", echo, "--http-port=0", "--grpc-port=0", f"--tls-cert={tls.folder / 'junk'}")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: expected a PEM certificate in")
