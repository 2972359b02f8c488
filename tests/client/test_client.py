"""What `Client` and `AsyncClient` add to the handle: connections, retries, plugins, TLS, and other servers."""

import base64
import contextlib
import functools
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme
from support.handle_models import Gate, only
from support.handles import client_of, lists, running_loop, sockets_to, values
from support.other_servers import ANSWER, METADATA, grpc_server, http_server, message, reply
from support.server import serve, wait_for, write_files
from tritonclient.http.auth import BasicAuth as TritonBasicAuth

import inferry

pytestmark = pytest.mark.filterwarnings("error::ResourceWarning")
KEY = "a-key-that-only-this-test-uses"
SCHEMES = pytest.mark.parametrize("scheme", ["http", "grpc"])
INPUTS = {"x": [1, 2], "s": "é"}
TYPED = message(
    "ModelInferResponse", outputs=[{"name": "y", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [7]}}]
)
CALLS = pytest.mark.parametrize(
    "call",
    [lambda model: model.predict(**INPUTS), lambda model: next(model.infer(INPUTS)).outputs],
    ids=["predict", "infer"],
)


@pytest.fixture(scope="module", params=["sync", "async"])
def connect(request):
    with running_loop() as loop:
        yield functools.partial(client_of, loop=loop if request.param == "async" else None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), only("repeat", "gated", "script"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-request-mb=1", env={"INFERRY_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server")
    client = authority.issue_cert("client.test")
    client.cert_chain_pems[0].write_to_path(folder / "cert")
    client.private_key_pem.write_to_path(folder / "key")
    trustme.CA().cert_pem.write_to_path(folder / "stranger")
    return folder


@pytest.fixture(scope="module")
def secure(folder, tls):
    """The port of a server under TLS, and one that also wants a client's certificate."""
    with inferry.Server(folder / "script.py") as server:
        wishes = ({}, {"tls_client_ca": tls / "ca"})
        yield [server.listen("127.0.0.1", 0, 0, tls_cert=tls / "server", **each)._asdict() for each in wishes]


@pytest.fixture
def port():
    """One that refuses connections."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@SCHEMES
def test_calls_and_their_errors_reuse_one_connection(connect, server, scheme):
    with connect(f"{scheme}://{server.http}", api_key=KEY) as client:
        repeat, script = client.model("repeat"), client.model("script")
        [first] = sockets_to(server.http)
        repeat.predict("a")
        with pytest.raises(inferry.ModelError):
            repeat.predict("")
        assert len([*repeat.infer("a"), *script.generate("a b"), *script.infer("a")]) == 4
        assert sockets_to(server.http) == {first}
    wait_for(lambda: not sockets_to(server.http))


def test_a_forked_child_does_not_share_its_parents_connection(server):
    program = """if True:
        import inferry, os, psutil, sys
        ports = lambda: {each.laddr.port for each in psutil.Process().net_connections()}
        model, parents = inferry.Client(sys.argv[1], api_key=sys.argv[2]).model("repeat"), ports()
        if child := os.fork():
            os.wait()
        print(*model.predict("a")["output"], ports() == parents, flush=True)
    """
    printed = subprocess.check_output([sys.executable, "-c", program, server.http, KEY], text=True, timeout=60)
    assert printed == "a False\na True\n"


@SCHEMES
def test_a_client_waits_for_its_server_and_outlives_a_restart(connect, folder, port, scheme):
    attempts = []
    with connect(f"{scheme}://127.0.0.1:{port}", retries=30) as client, ThreadPoolExecutor(1) as pool:
        assert not client.is_ready()
        with pytest.raises(inferry.DeadlineExceeded, match=r"the server was not ready.*cannot connect"):
            client.wait_until_ready(timeout=0.01)
        waiting = pool.submit(client.wait_until_ready, "repeat")
        with inferry.Server(folder / "repeat.py") as server:
            server.listen("127.0.0.1", port, port)
            waiting.result(60)
            assert client.is_ready()
            assert not client.is_ready("repeat", version=2)
            with pytest.raises(inferry.DeadlineExceeded, match="model 'absent' was not ready"):
                client.wait_until_ready("absent", timeout=0.01)
            model = client.model("repeat")
        assert not client.is_ready()
        client.register_plugin(attempts.append)
        calling = pool.submit(model.predict, "a")
        wait_for(lambda: len(attempts) > 1, "a failed connect to be retried")
        with inferry.Server(folder / "repeat.py") as server:
            server.listen("127.0.0.1", port, port)
            assert values([calling.result(60)]) == ["a"]


@CALLS
@SCHEMES
def test_a_refusal_is_retried_as_often_as_allowed(connect, scheme, call):
    refusal = reply(503, {"error": "not now"}, "retry-after: 1") if scheme == "http" else {"retry-after": "1"}
    mock = http_server(*[refusal] * 3, ANSWER) if scheme == "http" else grpc_server(*[refusal] * 3, TYPED)
    with mock as other, connect(other.url, retries=1) as client:
        with pytest.raises(inferry.Unavailable, match="not now"):
            call(client.model("m"))
        assert len(other.posts) == 2
        assert lists(call(client.model("m"))) == {"y": [7]}


@CALLS
@pytest.mark.parametrize("answer", [b"", ANSWER[:-1].replace(b" X", b" OK"), reply(503, b"busy"), {}], ids=range(4))
def test_a_request_that_may_have_started_is_not_sent_again(connect, answer, call):
    mock = grpc_server(answer, TYPED) if answer == {} else http_server(answer, ANSWER)
    with mock as other, connect(other.url) as client:
        with pytest.raises(inferry.Unavailable):
            call(client.model("m"))
        assert len(other.posts) == 1


@SCHEMES
def test_a_model_that_raises_unavailable_is_run_once(connect, server, scheme, tmp_path):
    (gate := Gate(tmp_path / "gate")).open()
    attempts = []
    with connect(f"{scheme}://{server.http}", api_key=KEY) as client:
        gated, script = client.model("gated"), client.model("script")
        client.register_plugin(attempts.append)
        with pytest.raises(inferry.Unavailable):
            gated.predict(gate.path, refuse=True)
        with pytest.raises(inferry.Unavailable):
            list(gated.infer(gate.path, parameters={"refuse": True}))
        with pytest.raises(inferry.Unavailable):
            list(script.generate("Unavailable"))
    assert (gate.log.read_text(), len(attempts)) == ("xx", 3)


def test_a_call_that_is_closed_while_it_waits_to_retry_is_not_sent_again(monkeypatch):
    with http_server(reply(503, b"", "retry-after: 1"), ANSWER) as other, inferry.Client(other.url) as client:
        attempts, model = [], client.model("m")
        client.register_plugin(attempts.append)
        responses = model.infer(INPUTS)
        monkeypatch.setattr("time.sleep", lambda _: responses.close())
        assert (list(responses), len(attempts)) == ([], 1)


@SCHEMES
def test_a_request_that_is_refused_before_it_is_all_sent_gets_the_reason(connect, server, scheme):
    with connect(f"{scheme}://{server.http}", api_key=KEY) as client:
        repeat, script, text = client.model("repeat"), client.model("script"), "x" * 2**24
        with pytest.raises(inferry.TooLarge):
            repeat.predict(text)
        with pytest.raises(inferry.TooLarge):
            list(script.generate(text))
        with pytest.raises(inferry.TooLarge):
            list(script.stream([text] * 2))
        client.register_plugin(inferry.BearerAuth("wrong"))
        with pytest.raises(inferry.Unauthenticated):
            list(script.stream(["a"] * 1000))


@SCHEMES
def test_a_key_is_given_as_an_argument_or_by_a_plugin(connect, server, scheme):
    with connect(f"{scheme}://{server.http}") as client:
        assert client.is_ready()
        with pytest.raises(inferry.Unauthenticated):
            client.model("script")
        bearers = inferry.BearerAuth(f"{KEY}\n"), inferry.BearerAuth(lambda: KEY)
        for plugin in (*bearers, inferry.BasicAuth("me", KEY), TritonBasicAuth("me", KEY)):
            client.register_plugin(plugin)
            assert values(client.model("script").stream(["a", "b"])) == ["a", "b"]
            client.unregister_plugin()
        with pytest.raises(inferry.Unauthenticated):
            client.model("script")


def test_there_is_room_for_one_plugin(connect):
    with connect("127.0.0.1:1") as client:
        assert client.plugin() is None
        with pytest.raises(inferry.NotFound):
            client.unregister_plugin()
        with pytest.raises(TypeError):
            client.register_plugin("key")
        client.register_plugin(print)
        with pytest.raises(inferry.Conflict):
            client.register_plugin(repr)
        assert client.plugin() is print
    with pytest.raises(inferry.InvalidInput):
        inferry.BasicAuth("a:b", "c")


@SCHEMES
def test_a_plugin_edits_each_requests_headers_but_cannot_break_it(connect, scheme):
    added = {}
    with http_server(ANSWER) if scheme == "http" else grpc_server(TYPED) as other, connect(other.url) as client:
        model = client.model("m")
        client.register_plugin(lambda request: (inferry.BasicAuth("é", ":")(request), request.headers.update(added)))
        for name, value in [("a b", "c"), ("Content-Length", "1"), ("a", "secret\r\nb: c"), ("a", "é"), ("a", 1)]:
            added = {name: value}
            with pytest.raises(inferry.InvalidInput) as raised:
                model.predict(**INPUTS)
            assert "secret" not in str(raised.value)
        added = {"X-Tenant": "mine"}
        model.predict(**INPUTS)
    [post] = other.posts
    assert post.headers["x-tenant"] == "mine"
    assert post.headers["authorization"] == f"Basic {base64.b64encode('é::'.encode()).decode()}"


@SCHEMES
def test_tls_checks_the_server_and_shows_it_the_clients_certificate(connect, secure, tls, scheme):
    words = ["a" * 2**20, "b"] * 3
    one_way, mutual = (each[scheme] for each in secure)
    trusting = {"tls_ca": tls / "ca"}
    for url, files in [(one_way, trusting), (mutual, {**trusting, "tls_cert": tls / "cert", "tls_key": tls / "key"})]:
        with connect(url, **files) as client:
            assert values(client.model("script").stream(words)) == words
    misnamed = one_way.replace("127.0.0.1", "localhost")
    for url, files in [
        (one_way, {}),
        (one_way, {"tls_ca": tls / "stranger"}),
        (mutual, trusting),
        (misnamed, trusting),
    ]:
        with connect(url, retries=0, **files) as client, pytest.raises(inferry.Unavailable):
            client.model("script")


@SCHEMES
def test_tls_files_that_cannot_be_used_are_refused_at_once(tls, scheme):
    for files in ({"tls_ca": "absent"}, {"tls_ca": "key"}, {"tls_cert": "cert"}, {"tls_key": "key"}):
        with pytest.raises(inferry.InvalidInput, match=r"TLS files|tls_cert"):
            inferry.Client(f"{scheme}s://127.0.0.1:1", **{name: tls / file for name, file in files.items()})
    with pytest.raises(inferry.InvalidInput, match=f"use {scheme}s://"):
        inferry.Client(f"{scheme}://127.0.0.1:1", tls_ca=tls / "ca")


@pytest.mark.parametrize(
    "url",
    [
        *("", "http://", "ftp://localhost", "localhost:x", "localhost:0", "localhost:65536", "http://[::1"),
        *("localhost/a b", "localhost?a", "localhost#a", "grpc://localhost/a", "me:secret@localhost"),
        "http://:secret@localhost",
    ],
)
def test_a_bad_url_is_refused_and_its_password_is_not_repeated(url):
    with pytest.raises(inferry.InvalidInput) as raised:
        inferry.Client(url)
    assert "secret" not in str(raised.value)


def test_a_server_of_json_alone_is_called_in_json_under_its_prefix(connect):
    path = "/%C3%A9/a%20b/v2/models/m%2F1/versions/9"
    with (
        http_server(ANSWER, ANSWER, pages={path: reply(200, METADATA)}) as other,
        connect(f"{other.url}/é/a%20b/") as client,
    ):
        model = client.model("m/1", version=9)
        assert (model.config.version, model.config.decoupled, model.config.inputs[0].shape) == ("9", False, (-1, 2))
        assert model.predict(**INPUTS)["y"].dtype == np.int32
        assert len(list(model.infer(INPUTS, parameters={"method": "stream"}))) == 1
        with pytest.raises(inferry.InvalidInput):
            model.predict(x=[1, 2], s=b"\xff")
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
        {"name": "s", "datatype": "BYTES", "shape": [1], "data": ["é"]},
    ]
    assert [(post.path, json.loads(post.body)) for post in other.posts] == [
        (f"{path}/infer", {"inputs": inputs}),
        (f"{path}/infer", {"inputs": inputs, "parameters": {"method": "stream"}}),
    ]


@CALLS
def test_a_grpc_server_with_typed_contents_and_no_config_is_understood(connect, call):
    with grpc_server(TYPED) as other, connect(other.url) as client:
        assert client.model("m").config.version == "10"
        np.testing.assert_array_equal(call(client.model("m"))["y"], np.array([7], "i4"), strict=True)
    request = other.posts[0].request
    assert [(each.datatype, each.shape) for each in request.inputs] == [("FP32", [1, 2]), ("BYTES", [1])]
    assert not request.parameters


def output(**changes):
    return reply(200, {"outputs": [{"name": "y", "datatype": "INT32", "shape": [1], "data": [7], **changes}]})


@CALLS
def test_an_answer_of_garbage_is_an_error_and_blames_no_input(connect, call):
    answers = [
        b"SSH-2.0\r\n",
        reply(200, b"<html>"),
        reply(200, []),
        reply(200, b"[" * 10**5),
        reply(302, b"[" * 10**5),
    ]
    answers += [output(shape=[2]), output(datatype="WORD"), output(data=["a"]), output(shape=[-1])]
    answers += [output(parameters={"binary_data_size": size}) for size in (4, -1, "4")]
    answers += [reply(200, b"{}", "inference-header-content-length: x")]
    short = message("ModelInferResponse", outputs=[{"datatype": "INT32", "shape": [2]}], raw_output_contents=[b"a"])
    for mock, count in [(http_server(*answers), len(answers)), (grpc_server(b"\xff", short), 2)]:
        with mock as other, connect(other.url) as client:
            for _ in range(count):
                with pytest.raises(inferry.Error, match=r"breaks the protocol|not HTTP|status 302"):
                    call(client.model("m"))


def test_a_description_of_garbage_is_an_error(connect):
    bodies = [b"<html>", b"[" * 10**5, [], {"inputs": [1]}, {"inputs": [{}]}, {"properties": {"inferry": "AAAA"}}]
    mocks = [http_server(pages={"/v2/models/m": reply(200, body)}) for body in bodies]
    for mock in [*mocks, grpc_server(metadata=b"\xff")]:
        with mock as other, connect(other.url) as client, pytest.raises(inferry.Error, match="breaks the protocol"):
            client.model("m")


@pytest.mark.parametrize(
    ("kind", "rest", "error"),
    [
        ("text/event-stream", ": a comment\n\n", None),
        ("text/event-stream", 'data: {"error": "no"}\n\n', "^no$"),
        ("text/event-stream", 'data: {"y": ', "breaks the protocol"),
        ("text/event-stream", "data: 1\n\n", "breaks the protocol"),
        ("text/html", "", "breaks the protocol"),
    ],
)
def test_events_that_end_badly_are_not_taken_for_a_whole_stream(connect, kind, rest, error):
    pages = {
        "/v2/models/m": reply(200, METADATA),
        "/v2/models/m/config": reply(200, {"model_transaction_policy": {"decoupled": True}}),
    }
    answer = f'HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n\r\ndata: {{"y": 7}}\r\n\r\n{rest}'.encode()
    with http_server(answer, pages=pages) as other, connect(other.url) as client:
        chunks = client.model("m").generate(**INPUTS)
        assert lists(next(chunks)) == {"y": [7]}
        with pytest.raises(inferry.Error, match=error) if error else contextlib.nullcontext():
            assert list(chunks) == []
