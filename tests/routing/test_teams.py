"""`--keys-file`: each named key sees only its own models and jobs, at its own rate."""

import asyncio
import contextlib
import hashlib
import queue
import re

import grpc
import pytest
import tritonclient.grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import callers
from support.managed import ADMIN, managed, source
from support.manual_files import TRITON_CONFIG, TRITON_MODEL
from support.net import INFER, channel
from support.server import run_inferry, wait_for, write_files
from support.small_models import adder, answer
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

import inferry
from inferry.options import NetworkOptions, ServerOptions
from inferry.routing.access import Access, Level
from inferry.service import Service, read_models

KEYS = f"""
[fraud]
key = "fraud-key"
models = ["fraud-*", "common"]

[search]
sha256 = "{hashlib.sha256(b"search-key").hexdigest()}"
models = ["secret", "common"]
"""
CALLER = """
import inferry

def predict(word: str) -> str:
    return inferry.model("secret").predict(word="nested")["output"][0]
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


FRAUD, SEARCH, EVERYTHING = map(bearer, ("fraud-key", "search-key", "api-key"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    files = {f"models/{name}/model.py": source(name) for name in ("fraud-1", "secret", "common")}
    write_files(folder, {**files, "models/fraud-2.py": CALLER, "keys.toml": KEYS})
    with managed(
        folder / "models", f"--keys-file={folder / 'keys.toml'}", env={**ADMIN, "INFERRY_API_KEY": "api-key"}
    ) as site:
        site.keys = folder / "keys.toml"
        yield site


def add_team(site, name, settings):
    site.keys.write_text(f'{KEYS}\n[{name}]\nkey = "{name}"\n{settings}')
    wait_for(lambda: site.server.get("/v1/models", bearer(name)).status == 200, "the new key")
    return bearer(name)


@pytest.mark.parametrize("caller", callers.CALLERS)
def test_a_key_runs_only_its_own_models_over_every_protocol(site, caller):
    def calls(model):
        return site.server.get(f"/v2/models/{model}/stats", EVERYTHING).json["model_stats"][0]["inference_stats"]

    before = calls("secret"), calls("fraud-1")
    for model in ("secret", "fraud-1"):
        caller(site.server, model, caller.__name__, FRAUD)
    wait_for(lambda: calls("fraud-1") != before[1], "the team's own call")
    assert calls("secret") == before[0]


def test_another_teams_model_looks_like_one_that_does_not_exist_on_every_route(site):
    async def routes():
        service = Service(read_models([], ServerOptions()), ServerOptions())
        try:
            return service.routes(NetworkOptions("127.0.0.1", 0, 0), Access("127.0.0.1"))
        finally:
            await service.stop()

    table = asyncio.run(routes())
    for route in table.http:
        replies = []
        for name in ("secret", "secrex"):
            path = re.sub(r"{\w+}", "1", route.template.replace("{name}", name))
            reply = site.server.request(route.method, path, b"{}" if route.method != "GET" else None, FRAUD)
            replies.append((reply.status, re.sub(rb'"req_id":"\w+"', b"", reply.body.replace(name.encode(), b"NAME"))))
            if route.level not in (Level.TEAM, Level.PROBE, Level.MODEL_PROBE):
                assert reply.status in (401, 403), route
            elif "{name}" in route.template:
                assert reply.status == 404, route
            else:
                assert b"secret" not in reply.body, route
        assert replies[0] == replies[1] or "{name}" not in route.template, route
    assert "did you mean" not in site.server.predict("fraud-3", ["x"]).body.decode()
    with channel(site.server.grpc) as connection:
        for path, (_, level) in table.grpc.items():
            if level in (Level.TEAM, Level.MODEL_PROBE) and b"clarifai" not in path:
                # Each request message that names a model has the name as its first field.
                outcomes = [
                    grpc_outcome(connection, path, b"\n\x06" + name).replace(name, b"NAME")
                    for name in (b"secret", b"secrex")
                ]
                assert outcomes[0] == outcomes[1], path
            elif level not in (Level.TEAM, Level.PROBE, Level.RUNNER):
                assert b"PERMISSION_DENIED" in grpc_outcome(connection, path, b""), path


def grpc_outcome(connection, path, message):
    try:
        return b"".join(connection.stream_stream(path.decode())(iter([message]), metadata=list(FRAUD.items())))
    except grpc.RpcError as error:
        return f"{error.code().name} {error.details()}".encode()


@pytest.mark.parametrize(
    "path",
    ["/v1/models", "/metrics", "/console/state", "/openapi.json", "/v2/models/stats", "/v2/users/a/apps/b/models"],
)
def test_listings_show_a_team_its_own_models_and_the_api_key_all(site, path):
    def named(headers):
        text = site.server.get(path, headers).body.decode()
        return {name for name in ("fraud-1", "secret", "common") if re.search(rf"[\"/]{name}[\"/:]", text)}

    assert named(FRAUD) == {"fraud-1", "common"}
    assert named(SEARCH) == {"secret", "common"}
    assert named(EVERYTHING) == {"fraud-1", "secret", "common"}


def test_probes_of_the_server_need_no_key_but_those_of_a_model_do(site):
    server = site.server
    assert [server.get(f"/v2/{path}/ready").status for path in ("health", "models/secret")] == [200, 401]
    with contextlib.closing(tritonclient.grpc.InferenceServerClient(server.grpc)) as client:
        assert [client.is_model_ready("secret", headers=each) for each in (FRAUD, SEARCH)] == [False, True]
        assert {each.name for each in client.get_model_repository_index(headers=SEARCH).models} == {"secret", "common"}
        with pytest.raises(InferenceServerException, match="needs a key"):
            client.is_model_ready("secret")
    with channel(server.grpc) as connection:
        check = health_pb2_grpc.HealthStub(connection).Check
        assert check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        for metadata, code in (([], "UNAUTHENTICATED"), (list(FRAUD.items()), "NOT_FOUND")):
            with pytest.raises(grpc.RpcError, match=code):
                check(health_pb2.HealthCheckRequest(service="secret"), metadata=metadata)


def test_a_teams_model_may_call_one_that_the_team_cannot(site):
    assert answer(site.server, "fraud-2", "word", FRAUD) == "secret"


def test_teams_have_separate_jobs_on_a_common_model(site):
    server, path = site.server, "/v1/models/common/jobs/nightly"
    assert server.request("PUT", path, {"instances": ["a"]}, FRAUD).json["id"] == "nightly"
    assert [server.request(method, path, None, SEARCH).status for method in ("GET", "DELETE")] == [404, 404]
    assert server.get("/v1/models/common/jobs/fraud%0Anightly", SEARCH).status == 404
    assert server.request("PUT", path, {"instances": ["b", "c"]}, SEARCH).status == 202
    assert [len(server.get(f"{path}?wait=30", each).json["result"]["predictions"]) for each in (FRAUD, SEARCH)] == [
        1,
        2,
    ]
    assert "job 'nightly' exists" in server.request("PUT", path, {"instances": ["z"]}, FRAUD).error
    with inferry.Client(f"grpc://{server.grpc}", api_key="search-key") as client:
        assert len(client.model("common").job("nightly").result()["output"]) == 2


def test_a_team_can_use_neither_shared_memory_nor_another_teams_sequence(site):
    tensor = {"name": "word", "datatype": "BYTES", "shape": [1]}
    place = {"parameters": {"shared_memory_region": "region", "shared_memory_byte_size": 8}}
    in_output = {"inputs": [tensor | {"data": ["a"]}], "outputs": [{"name": "output", **place}]}
    for body in ({"inputs": [tensor | place]}, in_output):
        assert site.server.post("/v2/models/common/infer", body, FRAUD).status == 403
    config = TRITON_CONFIG + "    sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    write_files(site.models, {"fraud-steps/1/model.py": TRITON_MODEL, "fraud-steps/config.pbtxt": config})
    site.call("LoadModel", name="fraud-steps")

    def step(key, **flags):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]
        body = {"inputs": inputs, "parameters": {"sequence_id": 1, **flags}}
        return site.server.post("/v2/models/fraud-steps/infer", body, key).status

    assert step(EVERYTHING, sequence_start=True) == 200
    assert [step(FRAUD), step(FRAUD, sequence_start=True), step(FRAUD, sequence_end=True)] == [409] * 3
    assert step(EVERYTHING, sequence_end=True) == 200
    wait_for(lambda: step(FRAUD, sequence_start=True, sequence_end=True) == 200, "the id to be free")


def test_a_key_over_its_rate_gets_429_with_retry_after_and_others_go_on(site):
    server, slow = site.server, add_team(site, "slow", 'models = "common"\nrequests_per_second = 0.01')
    assert answer(server, "common", "word", slow) == "common"
    for path in (
        "/v1/models/common:predict",
        "/v2/models/common/outputs",
        "/graphpipe/common",
        "/v1/models/common/jobs",
    ):
        reply = server.post(path, {"instances": ["word"]}, slow)
        assert reply.status == 429
        assert 50 < int(reply.headers["retry-after"]) <= 100
    with channel(server.grpc) as connection, pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED") as raised:
        connection.unary_unary(INFER)(callers.message("common", "word"), metadata=list(slow.items()))
    assert "retry-after" in dict(raised.value.trailing_metadata())
    for url in (f"http://{server.http}", f"grpc://{server.grpc}"):
        with (
            inferry.Client(url, api_key="slow", retries=0) as client,
            pytest.raises(inferry.Unavailable, match="limit"),
        ):
            client.model("common").predict(word="word")
    for caller in callers.CALLERS:
        caller(server, "common", "over-the-limit", slow)
    assert "common over-the-limit" not in site.model("common").notes
    assert server.get("/v2/models/common", slow).status == 200
    assert answer(server, "common", "word", FRAUD) == "common"


def test_a_removed_key_stops_working_even_on_an_open_stream(site):
    brief, messages = add_team(site, "brief", 'models = ["*"]'), queue.Queue()
    with channel(site.server.grpc) as connection:
        method = connection.stream_stream(callers.STREAM_INFER, None, service_pb2.ModelStreamInferResponse.FromString)
        responses = method(iter(messages.get, None), metadata=list(brief.items()))
        messages.put(callers.message("common", "word"))
        assert not next(responses).error_message
        site.keys.write_text(KEYS)
        wait_for(lambda: site.server.get("/v1/models", brief).status == 401, "the key to go")
        messages.put(callers.message("common", "word"))
        messages.put(None)
        assert "revoked" in str(list(responses))


def test_a_broken_file_changes_no_key(site):
    site.keys.write_text("[fraud\nkey = 'fraud-key'")
    wait_for(lambda: "the keys stay as they were" in site.server.output, "the error")
    assert answer(site.server, "common", "word", SEARCH) == "common"
    assert "fraud-key" not in site.server.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("team = 'hush'", "'team': expected a table"),
        ("[a]\nkey = 'hush'", "'a': expected models"),
        ("[a]\nkey = ' '\nmodels = []", "expected a key that is not empty"),
        ("[a]\nkey = 'hush\u00e9'\nmodels = []", "key: expected printable ASCII"),
        ("[a]\nkey = 'hush'\nmodels = 'a-*, b-*'", "models: expected a list"),
        ("[a]\nmodels = []", "expected a key"),
        ("[a]\nsha256 = 'hush'\nmodels = []", "64 hexadecimal digits"),
        ("[a]\nkey = 'hush'\nmodel = 'm'", "did you mean 'models'"),
        ("[a]\nkey = 'hush'\nmodels = []\nrequests_per_second = 0", "requests_per_second"),
        ("[a]\nkey = 'hush'\nmodels = []\n[b]\nkey = ['hush']\nmodels = []", "'b': it has the same key as 'a'"),
    ],
)
def test_a_mistake_in_the_file_stops_the_start_and_quotes_no_key(tmp_path, text, message):
    write_files(tmp_path, {"models/m.onnx": adder(1), **({"keys.toml": text} if text else {})})
    ended = run_inferry("serve", tmp_path / "models", f"--keys-file={tmp_path / 'keys.toml'}")
    assert (ended.returncode, message in ended.stderr, "hush" in ended.stderr) == (1, True, False), ended.stderr
