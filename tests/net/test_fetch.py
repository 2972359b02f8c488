"""Media by URL. Names are resolved from a table here, and every connection is to this test's own server or to none."""

import asyncio
import contextlib
import errno
import gzip
import http.client
import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from support.origin import origin
from support.server import run_inferry, serve, wait_for, write_files

import inferry
from inferry.net import fetch

WAV = b"RIFF\0\0\0\0WAVE"
PUBLIC = "93.184.216.34"
MODEL = """
    import inferry

    def predict(audio: inferry.Audio) -> str:
        return audio.data[12:].decode()
"""


def download(fetcher, *urls):
    async def run():
        with fetcher(len(urls)) as get:
            return await asyncio.gather(*map(get, urls))

    return asyncio.run(run())


def redirect(location, status=302):
    return lambda handler: handler.reply(b"", status, {"location": location, "content-length": 0})


class Stall:
    """A page that sends half of its file, and notes when the other side hangs up."""

    def __init__(self):
        self.began, self.dropped = threading.Event(), threading.Event()

    def __call__(self, handler):
        handler.reply(WAV, headers={"content-length": 2 * len(WAV)})
        self.began.set()
        with contextlib.suppress(ConnectionError):
            handler.rfile.read(1)
        self.dropped.set()


@pytest.fixture
def attempts(monkeypatch):
    """`attempts(rules, url, *addresses)`: where a connection would be made if the host had them. None is made."""
    tried = []

    def record(addresses, host, parts):
        tried.extend(address[:2] for _, address in addresses)
        raise OSError(errno.ECANCELED, "only recorded")

    def attempt(rules, url, *addresses):
        async def resolver(host, port):
            return [(socket.AF_INET6 if ":" in each else socket.AF_INET, (each, port)) for each in addresses]

        tried.clear()
        with pytest.raises((inferry.Forbidden, inferry.InvalidInput)) as caught:
            download(fetch.UrlFetcher(rules, 1000, resolver=resolver), url)
        return list(tried) or caught.type

    monkeypatch.setattr(fetch, "_get", record)
    return attempt


@pytest.fixture
def site():
    with origin({"/file": WAV}) as site:
        site.url = f"http://files.test:{site.port}"
        yield site


@pytest.fixture
def fetcher(site):
    """Makes a fetcher for which every name leads to `site`."""

    async def resolver(host, port):
        return [(socket.AF_INET, ("127.0.0.1", site.port))]

    return lambda rules="files.test", size=1000, **more: fetch.UrlFetcher(rules, size, resolver=resolver, **more)


def test_no_host_is_allowed_by_default(attempts):
    assert attempts([], "http://files.test/a", PUBLIC) is inferry.Forbidden


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7", "100.64.0.1", "224.0.0.1"),
        *("255.255.255.255", "::1", "::", "fe80::1", "fd12::1", "fec0::1", "ff0e::1", "::ffff:10.0.0.1"),
        *("::10.0.0.1", "::ffff:0:a00:1", "64:ff9b::a00:1", "64:ff9b:1::a00:1", "2002:a00:1::"),
    ],
)
def test_a_star_allows_no_address_that_is_not_public(attempts, address):
    assert attempts(["*"], "http://files.test/a", address) is inferry.Forbidden
    assert attempts(["*"], "http://files.test/a", address, PUBLIC) == [(PUBLIC, 80)]


@pytest.mark.parametrize("address", [PUBLIC, "2606:2800::1", f"64:ff9b::{PUBLIC}"])
def test_a_star_allows_a_public_address(attempts, address):
    assert attempts(["*"], "https://files.test/a", address) == [(address, 443)]


@pytest.mark.parametrize(
    ("rule", "url", "port"),
    [
        ("files.test", "http://files.test:81/a", 81),
        ("Files.Test.", "HTTP://FILES.test./a", 80),
        ("files.test", "http://a.files.test/", None),
        ("files.test", "http://files.test.other.test/", None),
        ("files.test", "http://other.test/files.test", None),
        ("files.test", "http://other.test#files.test", None),
        ("files.test:443", "https://files.test/", 443),
        ("files.test:443", "http://files.test/", None),
        ("*.files.test", "http://a.b.files.test/", 80),
        ("*.files.test", "http://files.test/", None),
        ("*.files.test", "http://myfiles.test/", None),
        ("*.files.test:81", "http://a.files.test/", None),
        ("*:443", "http://files.test/", None),
        ("bücher.test", "http://xn--bcher-kva.test/", 80),
        ("fd12:0::1", "http://[FD12::1]:81/", 81),
        ("[fd12::1]:81", "http://[fd12::1]/", None),
    ],
)
def test_a_rule_allows_its_own_names_and_port_even_at_a_private_address(attempts, rule, url, port):
    assert attempts([rule], url, "10.1.2.3") == ([("10.1.2.3", port)] if port else inferry.Forbidden)


def test_a_link_local_address_is_allowed_only_by_a_rule_that_spells_it_out(attempts):
    assert attempts(["files.test"], "http://files.test/", "169.254.7.7") is inferry.Forbidden
    assert attempts(["169.254.7.7"], "http://169.254.7.7/", "169.254.7.7") == [("169.254.7.7", 80)]


@pytest.mark.parametrize(
    "url",
    [
        *("file:///no/such/file", "ftp://a.files.test/", "http:///a", "http://a.files.test:99999/", "http://[::1/"),
        *("http://me:secret@a.files.test/", "http://a.files.test@other.test/", "http://*/", "http://*.files.test/"),
        *("http://127.0.0.1\0.files.test/", "http://127.0.0.1 .files.test/", "http://[::1%25.files.test]/"),
    ],
)
def test_a_url_that_is_not_plainly_http_to_one_host_is_refused(attempts, url):
    assert attempts(["*", "*.files.test"], url, "127.0.0.1") is inferry.InvalidInput


@pytest.mark.parametrize(
    "rule", ["", "http://files.test", "files.test/a", "*files.test", "a.*.test", "*.", "a:b", "a b"]
)
def test_a_rule_that_is_no_host_is_refused(rule):
    with pytest.raises(inferry.InvalidInput, match="expected HOST, HOST:PORT"):
        fetch.UrlFetcher([rule], 1000)


def test_a_name_is_resolved_once_and_the_checked_address_is_the_one_connected_to(site):
    asked = []

    async def resolver(host, port):
        asked.append((host, port))
        return [(socket.AF_INET, ("127.0.0.1", site.port))]

    assert download(fetch.UrlFetcher("files.test", 1000, resolver=resolver), f"{site.url}/file?a=é b#c") == [WAV]
    [(target, headers)] = site.seen
    assert asked == [("files.test", site.port)]
    assert (target, headers["host"]) == ("/file?a=%C3%A9%20b", f"files.test:{site.port}")


def test_an_ip_address_in_the_url_does_not_bypass_the_checked_address(site, fetcher):
    with origin({"/file": b"unchecked"}) as other:
        assert download(fetcher("127.0.0.1"), f"{other.url}/file") == [WAV]
    assert (other.seen, site.seen[0][1]["host"]) == ([], other.host)


def test_a_proxy_in_the_environment_is_not_used(site, fetcher, monkeypatch):
    with origin() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert download(fetcher(), f"{site.url}/file") == [WAV]
    assert [target for target, _ in site.seen + proxy.seen] == ["/file"]


def test_a_cookie_is_not_sent_back(site, fetcher):
    site.pages["/a"] = lambda handler: handler.reply(b"", 302, {"location": "/file", "set-cookie": "a=b"})
    assert download(fetcher(), f"{site.url}/a") == [WAV]
    assert "cookie" not in site.seen[-1][1]


def test_a_compressed_response_is_not_expanded(site, fetcher):
    packed = gzip.compress(bytes(100_000))
    site.pages["/a"] = lambda handler: handler.reply(packed, headers={"content-encoding": "gzip"})
    assert download(fetcher(), f"{site.url}/a") == [packed]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_redirects_are_followed(site, fetcher, status):
    site.pages |= {"/a": redirect(f"http://other.test:{site.port}/b", status), "/b": redirect("file", status)}
    assert download(fetcher(["files.test", "other.test"]), f"{site.url}/a") == [WAV]
    assert site.seen[-1][1]["host"] == f"other.test:{site.port}"


@pytest.mark.parametrize(
    ("rules", "location", "error", "cause"),
    [
        ([], "http://other.test/file", inferry.Forbidden, "may not download from 'other.test'"),
        (["*"], "http://other.test/file", inferry.Forbidden, "not at a public address"),
        (["*"], "file:///no/such/file", inferry.InvalidInput, "expected an http or https URL"),
        ([], "http://me:secret@files.test/file", inferry.InvalidInput, "no user name or password"),
    ],
)
def test_each_redirect_is_checked(site, fetcher, rules, location, error, cause):
    site.pages["/a"] = redirect(location)
    with pytest.raises(error, match=cause):
        download(fetcher(["files.test", *rules]), f"{site.url}/a")
    assert [target for target, _ in site.seen] == ["/a"]


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (None, "answered with status 404"),
        (redirect("/a"), "over 5 redirects"),
        (lambda handler: handler.reply(b"", 302), "answered with status 302"),
        (lambda handler: handler.reply(WAV, headers={"content-length": 99}), "closed before the answer was whole"),
        (lambda handler: handler.wfile.write(b"SSH-2.0\r\n"), "not HTTP/1.1"),
        (lambda handler: handler.reply(b"", headers={"x": "y" * 600_000}), "headers are over"),
        (lambda handler: handler.reply(b"", headers={f"x{n}": "y" for n in range(200)}), "headers are over"),
    ],
)
def test_a_failed_download_gives_its_cause_but_not_its_query(site, fetcher, page, cause):
    site.pages["/a"] = page
    with pytest.raises(inferry.InvalidInput, match=cause) as caught:
        download(fetcher(), f"{site.url}/a?signature=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "page",
    [
        bytes,
        lambda size: lambda handler: handler.reply(bytes(size), headers={}),
        lambda size: (
            lambda handler: handler.reply(
                b"%x\r\n%b\r\n0\r\n\r\n" % (size, bytes(size)), headers={"transfer-encoding": "chunked"}
            )
        ),
    ],
    ids=["sized", "until closed", "chunked"],
)
def test_a_file_is_capped_however_its_length_is_told(site, fetcher, page):
    site.pages |= {"/fits": page(1000), "/over": page(1001)}
    assert download(fetcher(), f"{site.url}/fits") == [bytes(1000)]
    with pytest.raises(inferry.TooLarge, match="1000 bytes"):
        download(fetcher(), f"{site.url}/over")


def test_the_cap_is_on_all_files_of_a_request_and_is_given_back_after_it(site, fetcher):
    site.pages["/half"], shared = bytes(501), fetcher()
    for _ in range(10):
        with pytest.raises(inferry.TooLarge, match="the request's downloads are over"):
            download(shared, *[f"{site.url}/half"] * 2)
    with pytest.raises(inferry.TooLarge, match="at most 256 URLs"):
        download(shared, *[f"{site.url}/file"] * 257)
    assert download(shared, f"{site.url}/half") == [bytes(501)]


def test_a_download_that_stalls_runs_out_of_time(site, fetcher):
    site.pages["/slow"] = Stall()
    with pytest.raises(inferry.InvalidInput, match=r"not downloaded within 0\.2 s"):
        download(fetcher(timeout_s=0.2), f"{site.url}/slow")


def test_https_needs_a_trusted_certificate_for_the_name_in_the_url(monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("files.test").configure_cert(context)

    async def resolver(host, port):
        return [(socket.AF_INET, ("127.0.0.1", site.port))]

    with origin({"/file": bytes(500_000)}, context) as site:
        fetcher = fetch.UrlFetcher("*.test", 500_000, resolver=resolver)
        with pytest.raises(inferry.InvalidInput, match="certificate verify failed"):
            download(fetcher, "https://files.test/file")
        trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        monkeypatch.setattr(fetch, "_tls", lambda: trusting)
        assert download(fetcher, "https://files.test/file") == [bytes(500_000)]
        with pytest.raises(inferry.InvalidInput, match="Hostname mismatch"):
            download(fetcher, "https://other.test/file")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"hear.py": MODEL})


@pytest.fixture(scope="module")
def allowed():
    with origin({"/file": WAV + b"hello"}) as site:
        yield site


@pytest.fixture(scope="module")
def server(model, allowed):
    with serve(model, "--allow-url-host", allowed.host, "--max-request-mb=1") as server:
        yield server


@pytest.mark.parametrize("flags", [[], ["--allow-url-host=*"]])
def test_a_server_does_not_download_from_its_own_machine_unless_it_is_named(model, site, flags):
    with serve(model, *flags) as server:
        reply = server.predict("hear", [f"http://{site.host}/file"])
    assert (reply.status, site.seen) == (403, [])
    assert "--allow-url-host" in reply.error


def test_a_bad_rule_stops_the_server_from_starting(model):
    result = run_inferry("serve", model, "--http-port=0", "--grpc-port=0", "--allow-url-host=http://files.test")
    assert result.returncode != 0
    assert "expected HOST, HOST:PORT" in result.stderr


def test_no_header_of_the_caller_reaches_the_host(server, allowed):
    headers = dict.fromkeys(["Authorization", "Cookie", "User-Agent", "X-Trace"], "secret")
    reply = server.post("/v1/models/hear:predict", {"instances": [f"{allowed.url}/file"]}, headers)
    assert reply.json == {"predictions": ["hello"]}
    assert allowed.seen[-1][1].keys() == {"host", "user-agent", "accept", "accept-encoding", "connection"}
    assert "secret" not in str(allowed.seen)


def test_a_failure_names_its_row_and_has_its_own_status(server, allowed, site):
    allowed.pages |= {"/huge": bytes(2**20 + 1), "/page": b"<html>"}
    for url, status, cause in [
        (f"{allowed.url}/gone", 400, "status 404"),
        (f"{allowed.url}/huge", 413, "--max-request-mb"),
        (f"{allowed.url}/page", 400, "expected an audio file"),
        (f"http://{site.host}/file", 403, f"port {site.port}"),
        ("file:///no/such/file", 400, "expected an http or https URL"),
    ]:
        reply = server.predict("hear", [f"{allowed.url}/file", url])
        subject = "instance 1: input 'audio':" if status == 400 else "input 'audio', row 1:"
        assert (reply.status, reply.error[: len(subject)]) == (status, subject)
        assert cause in reply.error


def test_the_files_of_a_request_are_downloaded_together_and_keep_their_order(server, allowed):
    everyone = threading.Barrier(8, timeout=60)

    def meet(handler):
        everyone.wait()
        handler.reply(WAV + handler.path[-1].encode())

    allowed.pages["/meet"] = meet
    assert server.predict("hear", [f"{allowed.url}/meet?{n}" for n in range(8)]).json["predictions"] == [*"01234567"]


def test_a_download_holds_no_place_in_the_queue(server, allowed):
    began, release = threading.Event(), threading.Event()

    def held(handler):
        began.set()
        release.wait(60)
        handler.reply(WAV + b"late")

    allowed.pages["/held"] = held
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.predict, "hear", [f"{allowed.url}/held"])
        wait_for(began.is_set)
        assert server.predict("hear", [f"{allowed.url}/file"]).json == {"predictions": ["hello"]}
        assert not waiting.done()
        release.set()
        assert waiting.result().json == {"predictions": ["late"]}


@pytest.mark.parametrize("route", ["/v1/models/hear:predict", "/v2/models/hear/generate_stream"])
def test_a_caller_that_leaves_stops_its_download(server, allowed, route):
    stall = allowed.pages["/slow"] = Stall()
    with contextlib.closing(http.client.HTTPConnection(server.http)) as connection:
        connection.request(
            "POST", route, json.dumps({"instances" if "v1" in route else "audio": [f"{allowed.url}/slow"]})
        )
        wait_for(stall.began.is_set)
    wait_for(stall.dropped.is_set, "the download to end before its own time limit", fetch.TIMEOUT_S / 2)


def test_one_failed_download_stops_the_others_of_its_request(server, allowed):
    stall = allowed.pages["/slow"] = Stall()
    allowed.pages["/fail"] = lambda handler: stall.began.wait(60) and handler.reply(b"", 500)
    assert "status 500" in server.predict("hear", [f"{allowed.url}/slow", f"{allowed.url}/fail"]).error
    wait_for(stall.dropped.is_set, "the download to end before its own time limit", fetch.TIMEOUT_S / 2)
