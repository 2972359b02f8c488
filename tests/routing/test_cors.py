"""`--cors-origin`. A real browser follows these rules in the console's tests."""

import pytest
from support.server import run_inferry, serve, write_files
from support.small_models import adder

PAGE, PATH = "https://app.example.com", "/v1/models/m:predict"
KEY = {"authorization": "Bearer key"}
ALLOWED = "access-control-allow-origin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = write_files(tmp_path_factory.mktemp("models"), {"m.onnx": adder(1)})
    keys = {"INFERRY_API_KEY": "key", "INFERRY_ADMIN_KEY": "admin"}
    with serve(models, "--cors-origin=HTTPS://App.Example.com:443/", env=keys) as server:
        yield server


def preflight(server, path, origin=PAGE):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
    return server.request("OPTIONS", path, None, {"origin": origin, **asked})


@pytest.mark.parametrize("path", [PATH, "/inference.GRPCInferenceService/ModelInfer"])
def test_a_preflight_needs_no_key(server, path):
    reply = preflight(server, path)
    assert (reply.status, reply.headers[ALLOWED]) == (200, PAGE)
    assert reply.headers["access-control-allow-headers"] == "authorization,content-type"
    assert "access-control-allow-credentials" not in reply.headers


@pytest.mark.parametrize(("headers", "body", "status"), [(KEY, [1], 200), (KEY, ["text"], 400), ({}, [1], 401)])
def test_the_page_can_read_answers_and_errors(server, headers, body, status):
    reply = server.post(PATH, {"instances": body}, {"origin": PAGE, **headers})
    assert (reply.status, reply.headers[ALLOWED], reply.headers["vary"]) == (status, PAGE, "origin")


@pytest.mark.parametrize("origin", ["https://other.example.com", "http://app.example.com", f"{PAGE}.evil.test", "null"])
def test_other_pages_are_refused(server, origin):
    for reply in (preflight(server, PATH, origin), server.post(PATH, {"instances": [1]}, {"origin": origin, **KEY})):
        assert (reply.status, reply.headers[ALLOWED]) == (403, None)


def test_management_is_never_open_to_a_page(server):
    path, headers = "/admin/v1/models/m/unload", {"origin": PAGE, "authorization": "Bearer admin"}
    for reply in (preflight(server, path), server.post(path, {}, headers)):
        assert (reply.status, reply.headers[ALLOWED]) == (403, None)


@pytest.mark.parametrize(
    ("origin", "message"),
    [("example.com", "expected * or an origin"), (f"{PAGE}/path", "expected *"), ("*", "any web page")],
)
def test_a_mistaken_or_unsafe_origin_stops_the_start(tmp_path, origin, message):
    write_files(tmp_path, {"m.onnx": adder(1)})
    assert message in run_inferry("serve", tmp_path, "--http-port=0", "--grpc-port=0", f"--cors-origin={origin}").stderr
