"""`tritonserver`'s flags on `inferry serve`."""

import contextlib
import http.client
import json
import re

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme
from support.server import run_inferry, serve, wait_for, write_files
from support.triton_site import WORDS, ensemble, fails, said, source, triton_site, words

QUIET = ("--http-port=0", "--grpc-port=0", "--allow-metrics=false")
FILES = {"good/config.pbtxt": WORDS, "good/1/model.py": source()}
LACKING = {"fast/config.pbtxt": 'platform: "tensorrt_plan"', "fast/1/model.plan": "x"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), FILES | LACKING)


@pytest.fixture(scope="module")
def usual(mixed):
    flags = """
        --metrics-port 0 --exit-on-error=FALSE --log-verbose=true --strict-model-config=off --http-thread-count 16
        --backend-config=python,shm-default-byte-size=1 --backend-config=tensorflow,version=2
        --cache-config=redis,password=hush --http-header-forward-pattern=^X-Team|authorization|token
        --grpc-header-forward-pattern=trace|priority
    """
    with serve(
        "--model-repo", mixed, *flags.split(), env={"TEST_DESK": str(mixed.parent), "INFERRY_ADMIN_KEY": "k"}
    ) as it:
        yield it


def listening(server):
    found = psutil.Process(server.process.pid).net_connections()
    return sorted(each.laddr for each in found if each.status == psutil.CONN_LISTEN)


def http_get(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def test_one_model_that_fails_ends_the_server_by_default(mixed):
    done = run_inferry("serve", "--model-repository", mixed, *QUIET, env={"TEST_DESK": str(mixed.parent)})
    assert done.returncode == 1
    assert re.search("--exit-on-error=false.*\n  fast: the backend 'tensorrt' is not supported", done.stderr)


def test_otherwise_it_fails_alone_and_the_server_is_not_ready(usual):
    with tritonclient.http.InferenceServerClient(usual.http) as client:
        assert said(client.infer("good", words("a", module=tritonclient.http))) == "a"
        assert (client.is_server_live(), client.is_server_ready()) == (True, False)
        assert client.get_server_metadata()["name"] == "triton"
        fast, good = client.get_model_repository_index()
    assert (fast["state"], "'tensorrt'" in fast["reason"], good["state"]) == ("UNAVAILABLE", True, "READY")


def test_a_plain_path_keeps_our_own_defaults(mixed):
    with serve(mixed, env={"TEST_DESK": str(mixed.parent)}) as server:
        assert (server.get("/v2").json["name"], len(listening(server))) == ("inferry", 2)
        assert "where Triton would" not in server.output


def test_it_listens_on_loopback_and_says_so_and_the_metrics_port_has_nothing_else(usual):
    assert [each.ip for each in listening(usual)] == ["127.0.0.1"] * 3
    assert "listening on 127.0.0.1, where Triton would on every address" in usual.output
    address = re.search(r"metrics are at http://(\S+)/metrics", usual.output)[1]
    status, text = http_get(address, "/metrics")
    assert (status, 'nv_inference_count{model="good",version="1"}' in text) == (200, True)
    assert http_get(address, "/v2/models/good")[0] == 404


def test_a_flag_with_no_effect_is_named_once_and_its_value_never(usual):
    for name in ("--http-thread-count", "--backend-config", "--cache-config redis,password"):
        assert usual.output.count(f"{name} has no effect here") == 1
    assert "hush" not in usual.output
    assert usual.get("/v2/logging").json["log_verbose_level"] == 1


def test_headers_that_match_reach_the_model_but_keys_do_not(usual):
    headers = {"x-team-name": "red", "x-trace": "7", "priority": "u=1", "authorization": "Bearer k"}
    headers["x-clarifai-session-token"] = "k"
    for module, address, expected in [
        (tritonclient.http, usual.http, {"x-team-name": "red"}),
        (tritonclient.grpc, usual.grpc, {"x-trace": "7", "priority": "u=1"}),
    ]:
        with module.InferenceServerClient(address) as client:
            result = client.infer("good", words("parameters", module=module), headers=dict(headers))
        assert json.loads(said(result)) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--http-restricted-api=helth:key=hush", "did you mean 'health'"),
        ("--grpc-restricted-protocol=key=hush", "GROUPS:KEY=VALUE"),
        ("--grpc-use-ssl=1", "needs --grpc-server-cert"),
        ("--log-verbose=loud", "--log-verbose"),
    ],
)
def test_a_mistaken_flag_is_refused_without_its_secret(mixed, flag, message):
    done = run_inferry("serve", "--model-repository", mixed, *QUIET, flag)
    assert (bool(done.returncode), message in done.stderr, "hush" in done.stderr) == (True, True, False)


def test_lenient_readiness_a_name_a_named_configuration_and_no_auto_complete(tmp_path):
    files = {"good/configs/small.pbtxt": WORDS.replace("4", "2"), "bare/1/model.py": source()}
    flags = (
        "--exit-on-error=0 --strict-readiness=false --id=mine --model-config-name=small --disable-auto-complete-config"
    )
    with triton_site(write_files(tmp_path, FILES | files), *flags.split(), mode="none") as site:
        assert (site.grpc.is_server_ready(), site.grpc.get_server_metadata().name) == (True, "mine")
        assert site.model("good").config["max_batch_size"] == 2
        assert "it has no config.pbtxt, and auto-complete is turned off" in site.server.output
        assert len(listening(site.server)) == 2
        with fails("explicit model load / unload is not allowed"):
            site.model("good").unload()


def test_a_restricted_group_needs_its_header_and_neither_port_is_a_way_round_the_other(tmp_path):
    flags = "--http-restricted-api=model-repository,logging:Admin-Key=a=b", "--grpc-restricted-protocol=metadata:k=v"
    with triton_site(tmp_path, *flags) as site:
        for headers in ({}, {"admin-key": "a"}):
            for call in (site.http.get_model_repository_index, site.http.get_log_settings):
                with fails("This API is restricted, expecting header 'admin-key'", "403"):
                    call(headers=headers)
        assert site.http.get_model_repository_index({"admin-key": "a=b"}) == []
        assert (site.http.get_server_metadata()["name"], site.grpc.is_server_live()) == ("triton", True)
        with fails("This protocol is restricted", "UNAVAILABLE"):
            site.grpc.get_server_metadata({"k": "v"})
        assert site.grpc.get_server_metadata({"triton-grpc-protocol-k": "v"}).name == "triton"
        assert http_get(site.server.grpc, "/v2")[0] == 403
        with tritonclient.grpc.InferenceServerClient(site.server.http) as client, fails("takes only HTTP"):
            client.get_model_repository_index()


def test_each_protocol_keeps_to_the_address_that_it_is_given(tmp_path):
    with triton_site(tmp_path, "--http-address=127.0.0.1", "--grpc-address=localhost") as site:
        assert site.server.grpc.startswith("localhost:")
        assert (site.grpc.is_server_live(), site.http.is_server_live()) == (True, True)
        assert http_get(site.server.grpc, "/v2")[0] == 403
        assert "where Triton would" not in site.server.output


def test_a_protocol_that_is_turned_off_has_no_port_and_is_refused_on_the_other(tmp_path):
    with serve("--model-store", tmp_path, "--allow-metrics=false", "--allow-http=false", wait=False) as server:
        address = wait_for(lambda: re.search(r"HTTP  off\n  gRPC  grpc://(\S+)\n", server.output))[1]
        with tritonclient.grpc.InferenceServerClient(address) as client:
            assert client.is_server_ready()
        assert (len(listening(server)), http_get(address, "/v2")[0]) == (1, 403)


def test_grpc_alone_may_have_mutual_tls(tmp_path):
    authority, (ca, cert, key) = trustme.CA(), (tmp_path / name for name in ("ca", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    (leaf := authority.issue_cert("127.0.0.1")).cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    flags = f"--grpc-server-cert={cert}", f"--grpc-server-key={key}", f"--grpc-root-cert={ca}"
    with triton_site(tmp_path, "--grpc-use-ssl-mutual=1", *flags) as site:
        connect, address = tritonclient.grpc.InferenceServerClient, site.server.grpc
        with connect(address, ssl=True, root_certificates=ca, private_key=key, certificate_chain=cert) as client:
            assert client.is_server_live()
        assert site.http.is_server_live()
        for refused in (connect(address, ssl=True, root_certificates=ca), connect(address), connect(site.server.http)):
            with refused, fails():
                refused.is_server_live()


def test_polling_follows_edits_new_versions_and_new_ensembles(tmp_path):
    with triton_site(write_files(tmp_path, FILES), "--repository-poll-secs=0.1", mode="poll") as site:
        good = site.model("good")
        good.write(WORDS.replace("4", "8"), {"2/model.py": source("new ")})
        chain = site.model().write(ensemble((site.model().write(), "WORD", "A"), (good, "A", "OUT")))
        wait_for(lambda: chain.ready and (good.config["max_batch_size"], chain.ask("a")) == (8, "new a"))
        good.write(WORDS + "dynamic_batching {", {})
        wait_for(lambda: "serves on as it was: config.pbtxt, line 5" in site.server.output)
        assert (chain.ask("a"), site.grpc.is_server_ready()) == ("new a", True)


def test_models_and_ensembles_go_whole_through_export_and_import(tmp_path):
    files = {"chain/config.pbtxt": ensemble(("good", "WORD", "OUT")), "good/labels.txt": "cat"}
    origin, target = write_files(tmp_path / "origin", FILES | files), tmp_path / "target"
    for name in ("good", "chain"):
        for command in [("export", origin / name, "-o", tmp_path / "bundle"), ("import", tmp_path / "bundle", target)]:
            done = run_inferry(*command)
            assert done.returncode == 0, done.stderr
        (tmp_path / "bundle").unlink()
    assert (target / "good/labels.txt").read_text() == "cat"
    done = run_inferry("check", target, "--model=chain", 'WORD=[["hello"]]', env={"TEST_DESK": str(tmp_path)})
    assert (done.returncode, "hello" in done.stdout) == (0, True), done.stdout + done.stderr


def test_loose_files_in_a_model_repository_are_passed_over(tmp_path):
    strays = {"model.py": source(), "config.pbtxt": WORDS, "vocab.pkl": "x", "smoke.py": "def predict(x: int): ..."}
    flags = [f"--model-repository={write_files(tmp_path / 'models', FILES | strays)}", "--allow-metrics=false"]
    with serve(*flags, env={"TEST_DESK": str(tmp_path)}) as server:
        assert server.get("/v1/models").json["models"] == ["good"]
        assert "smoke.py is not served" in server.output
