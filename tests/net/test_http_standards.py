"""The `Date` header, gzip bodies of several members, and a sub-path behind a proxy."""

import gzip
import json
import random
import time
import zlib
from email.utils import parsedate_to_datetime

import pytest
from support.net import Http2
from support.server import run_inferry, serve, wait_for, write_files

import inferry

MODEL = """
    from collections.abc import Iterator

    def predict(text: str) -> int:
        return len(text)

    def generate(text: str) -> Iterator[str]:
        yield text
"""
PREDICT, GZIP = "/v1/models/m:predict", {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m.py": MODEL})


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--root-path=/ml/a b/", "--max-request-mb=2") as server:
        yield server


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/v2/health/live", b""),
        ("GET", "/absent", b""),
        ("POST", PREDICT, b'{"instances": ["a"]}'),
        ("POST", "/v2/models/m/generate_stream", b'{"text": "a"}'),
    ],
)
def test_a_response_has_the_date_in_both_versions_of_http(server, method, path, body):
    before = int(time.time())
    with Http2(server.port) as client:
        replies = [server.request(method, path, body), client.request(path, body, method=method)]
    for reply in replies:
        assert reply.headers["date"].endswith(" GMT")
        assert before <= parsedate_to_datetime(reply.headers["date"]).timestamp() <= time.time()


def test_the_date_of_a_repeated_response_moves_on(server):
    first = server.get("/v2").headers["date"]
    assert wait_for(lambda: server.get("/v2").headers["date"] != first, "the next second", 5)


@pytest.mark.parametrize(("size", "member"), [(10, 1), (500_000, 70_000), (500_000, 100)])
def test_the_members_of_a_gzip_body_are_joined(server, size, member):
    body = json.dumps({"instances": [random.Random(1).randbytes(size).hex()]}).encode()
    members = [gzip.compress(body[start : start + member]) for start in range(0, len(body), member)]
    assert server.post(PREDICT, b"".join([*members, gzip.compress(b"")]), GZIP).json == {"predictions": [2 * size]}


@pytest.mark.parametrize(
    ("body", "encoding", "status", "cause"),
    [
        (gzip.compress(b" " * (1 << 20)) * 3, "gzip", 413, "decompressed"),
        (gzip.compress(b"") * 70_000, "gzip", 413, "members"),
        ((gzip.compress(b"{}") * 2)[:-1], "gzip", 400, "cut short"),
        (gzip.compress(b"{}") + b"more", "gzip", 400, "bytes after its end"),
        (zlib.compress(b"{}") * 2, "deflate", 400, "bytes after its end"),
    ],
    ids=range(5),
)
def test_limits_and_checks_cover_all_members(server, body, encoding, status, cause):
    reply = server.post(PREDICT, body, {"Content-Encoding": encoding})
    assert (reply.status, cause in reply.error) == (status, True), reply.error


@pytest.mark.parametrize("passed_on", ["", "/ml/a%20b"])
def test_links_have_the_root_path_whether_or_not_the_proxy_strips_it(server, passed_on):
    forged = {"X-Forwarded-Prefix": "/other"}
    reply = server.request("PUT", f"{passed_on}/v1/models/m/jobs/one", {"instances": ["ab"]}, forged)
    assert reply.headers["location"] == "/ml/a%20b/v1/models/m/jobs/one"
    assert server.get(reply.headers["location"] + "?wait=60").json["result"] == {"predictions": [2]}
    assert server.get(f"{passed_on}/openapi.json", forged).json["servers"] == [{"url": "/ml/a%20b"}]
    page = server.get(passed_on or "/", {"Accept": "text/html", **forged})
    assert b'<base href="/ml/a%20b/">' in page.body
    assert "base-uri 'self'" in page.headers["content-security-policy"]
    with inferry.Client(f"http://{server.http}{passed_on}") as client:
        assert client.model("m").submit({"text": ["abc"]}).result(60)["output"].tolist() == [3]


def test_a_root_path_that_begins_a_route_hides_no_route(folder):
    with serve(folder, "--root-path=/v2") as server:
        assert [server.get(path).status for path in ("/v2/health/live", "/v2/v2/health/live")] == [200, 200]


@pytest.mark.parametrize("path", ["ml", "//host", "https://host/ml", "/a/../b", "/a?b", "/a\nb"])
def test_a_root_path_that_is_no_plain_path_stops_the_start(folder, path):
    result = run_inferry("serve", folder, "--http-port=0", "--grpc-port=0", f"--root-path={path}")
    assert (result.returncode, "--root-path: expected a path" in result.stderr) == (1, True)
