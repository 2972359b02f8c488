"""`--model-control-mode on-demand`: loading at the first request, and eviction within a memory budget."""

import concurrent.futures
import contextlib

import joblib
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from sklearn.neighbors import KNeighborsRegressor
from support import callers
from support.managed import managed, source
from support.server import run_inferry, serve, wait_for, write_files
from support.small_models import adder, answer, metric

from inferry.engine.pool.memory import usable_bytes

ON_DEMAND = "--model-control-mode=on-demand"
CALLER = """
import inferry

def predict(x: float) -> float:
    return float(inferry.model("inner").predict(x=[x])["y"][0]) * 2
"""
LARGE = """
import os, pathlib, time

import inferry

class Large(inferry.Model):
    def load(self):
        self.weights = []
        for _ in range(self.settings["mb"]):
            self.weights.append(b"x" * 2**20)
            time.sleep(0.002)

    def predict(self, gate: str) -> int:
        while gate and pathlib.Path(gate).exists():
            time.sleep(0.005)
        return os.getpid()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = write_files(tmp_path_factory.mktemp("models"), {f"m{number}.onnx": adder(number) for number in range(3)})
    with managed(models, ON_DEMAND, "--load-model=m0") as site:
        yield site


def state(site, name):
    return site.call("GetModel", name=name)["state"]


def test_every_model_is_listed_and_ready_although_only_the_named_one_is_loaded(site):
    server = site.server
    assert "2 models load on demand" in server.output
    assert server.get("/v1/models").json["models"][:3] == ["m0", "m1", "m2"]
    assert [server.get(f"/v2/{path}/ready").status for path in ("health", "models/m2", "models/m3")] == [200, 200, 400]
    assert server.get("/v1/models/m2").json["ready"]
    assert "m2" in [each["id"] for each in server.get("/v2/users/me/apps/app/models").json["models"]]
    assert server.get("/console/state?model=m2").json["model"]["loads_on_demand"]
    assert [state(site, name) for name in ("m0", "m2")] == ["ready", "unloaded"]


def test_concurrent_requests_share_one_load(site):
    model = site.model().write(v1="first")
    with model.holding("load"):
        answers = [model.send() for _ in range(8)]
        model.wait_for("first load")
    assert [each() for each in answers] == ["first"] * 8
    assert model.notes.count("first load") == 1


@pytest.mark.parametrize("caller", callers.CALLERS)
def test_a_request_over_any_protocol_loads_the_model(site, caller):
    model = site.model().write(v1="tag")
    caller(site.server, model.name, "word")
    assert model.notes[0] == "tag load"
    assert "tag word" in model.notes or caller is callers.clarifai_stream
    model.call("UnloadModel")


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
def test_tritons_clients_get_the_metadata_and_configuration_of_a_cold_model(site, protocol):
    address = site.server.http if protocol is tritonclient.http else site.server.grpc
    with contextlib.closing(protocol.InferenceServerClient(address)) as client:
        for ask in (client.get_model_metadata, client.get_model_config):
            site.call("UnloadModel", name="m1")
            assert "FP64" in str(ask("m1"))


def test_a_nested_call_loads_its_model_also_after_an_unload(site):
    write_files(site.models, {"outer.py": CALLER, "inner.onnx": adder(5)})
    assert answer(site.server, "outer", 1) == 12
    site.call("UnloadModel", name="inner")
    assert answer(site.server, "outer", 2) == 14


def test_an_unknown_or_removed_model_is_a_404_and_leaves_nothing_behind(site):
    write_files(site.models, {"brief.onnx": adder(7)})
    assert answer(site.server, "brief") == 7
    site.call("UnloadModel", name="brief")
    (site.models / "brief.onnx").unlink()
    assert [answer(site.server, name) for name in ("brief", "never", "..%2Fm0")] == [404] * 3
    assert not {"brief", "never"} & {each["name"] for each in site.server.get("/console/state").json["models"]}


def test_a_model_that_fails_to_load_is_a_503_with_the_cause_until_it_is_mended(site):
    model = site.model().write(v1="broken")
    replies = [site.server.predict(model.name, ["word"]) for _ in range(3)]
    assert [(each.status, "the weights are missing" in each.error) for each in replies] == [(503, True)] * 3
    model.write(v1="mended")
    wait_for(lambda: model.ask() == "mended", "another load", pause=0.2)


def test_a_broken_new_version_does_not_take_the_model_down(site):
    model = site.model().write(v1="old", v2="broken")
    assert model.ask() == "old"
    assert "version 2 failed to load" in model.report["error"]


def test_jobs_load_their_model_also_after_a_restart(tmp_path):
    (gate := tmp_path / "gate").touch()
    models = write_files(tmp_path / "models", {"slow/model.py": LARGE, "slow/inferry.toml": "[settings]\nmb = 1"})
    flags = (models, ON_DEMAND, f"--state-dir={tmp_path / 'state'}")
    with serve(*flags) as server:
        assert server.request("PUT", "/v1/models/slow/jobs/one", {"instances": [str(gate)]}).status == 202
        server.process.kill()
    gate.unlink()
    with serve(*flags) as server:
        assert server.get("/v1/models/slow/jobs/one?wait=60").json["state"] == "done"


def test_with_watch_only_loaded_models_are_followed_and_new_ones_are_listed(tmp_path):
    with serve(write_files(tmp_path, {"a.onnx": adder(1), "b.onnx": adder(2)}), ON_DEMAND, "--watch") as server:
        assert answer(server, "a") == 1
        write_files(tmp_path, {"a.onnx": adder(10), "b.onnx": adder(20), "c.onnx": adder(30)})
        wait_for(lambda: answer(server, "a") == 10, "the swap")
        assert server.get("/v1/models").json["models"] == ["a", "b", "c"]
        assert "'b'" not in server.output
        assert answer(server, "b") == 20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A server with room for its pinned model and two others."""
    files = {}
    for name, mb in {"pinned": 1, "a": 150, "b": 150, "c": 150, "huge": 900}.items():
        settings = f"pinned = {str(name == 'pinned').lower()}\n[settings]\nmb = {mb}"
        files |= {f"{name}/model.py": LARGE, f"{name}/inferry.toml": settings}
    with managed(write_files(tmp_path_factory.mktemp("models"), files), ON_DEMAND, "--max-memory-mb=600") as site:
        assert [answer(site.server, "pinned", "")] == [each.pid for each in site.server.workers("pinned")]
        yield site


def loaded(site):
    return {each["name"] for each in site.call("ListModels")["models"] if each["state"] == "ready"}


def test_the_least_recently_used_model_is_evicted_and_its_counters_continue(small):
    server = small.server
    first = {name: answer(server, name, "") for name in ("a", "b", "a", "c")}
    assert loaded(small) == {"pinned", "a", "c"}
    assert not psutil.pid_exists(first["b"])
    assert answer(server, "b", "") not in (503, first["b"])
    assert loaded(small) == {"pinned", "b", "c"}
    assert metric(server, 'inferry_requests_total{model="b",outcome="ok",version="1"}') == 2
    assert metric(server, "inferry_model_evictions_total") == 2
    assert metric(server, "inferry_memory_used_bytes") < metric(server, "inferry_memory_limit_bytes") == 600 * 2**20


def test_a_model_with_work_in_hand_is_never_evicted(small, tmp_path):
    server, gate = small.server, tmp_path / "gate"
    pids = {name: answer(server, name, "") for name in "cab"}
    gate.touch()
    busy = {name: small.later(answer, server, name, str(gate)) for name in "ab"}
    wait_for(lambda: sum(each["requests"] for each in small.call("ListWorkers")["workers"]) == 2, "both to run")
    third = small.later(answer, server, "c", "")
    with pytest.raises(concurrent.futures.TimeoutError):
        third.result(1)
    gate.unlink()
    assert {name: each.result() for name, each in busy.items()} == {"a": pids["a"], "b": pids["b"]}
    assert [third.result()] == [each.pid for each in server.workers("c")]


def test_a_model_that_cannot_fit_gets_a_503_that_says_so_and_evicts_nothing_the_second_time(small):
    server = small.server
    reply = server.predict("huge", [""])
    assert reply.status == 503
    assert "does not fit in memory" in reply.error
    assert "--max-memory-mb (600)" in reply.error
    assert not server.workers("huge")
    assert server.get("/v2/models/huge/ready").status == 400
    pid = answer(server, "a", "")
    assert "does not fit in memory" in server.predict("huge", [""]).error
    assert (answer(server, "a", ""), "pinned" in loaded(small)) == (pid, True)


def evict(site, name):
    """Call the other models until that one has had to make room."""
    wait_for(lambda: [answer(site.server, other, "") for other in "abc"] and name not in loaded(site), "the eviction")


def test_an_eviction_keeps_the_serving_version_and_a_canarys_errors(small):
    model = small.model().write(v1="old")
    small.call("CreateModel", name=model.name, files={"model.py": source("raises")})
    evict(small, model.name)
    assert model.ask() == "old"
    model.call("SetTraffic", shares={"1": 50, "2": 50})
    sticky = ({"inferry-routing-key": str(number)} for number in range(100))
    canary = next(each for each in sticky if answer(small.server, model.name, "word", each) == 500)
    stable = next(each for each in sticky if answer(small.server, model.name, "word", each) == "old")
    evict(small, model.name)
    assert model.report["traffic"] == {"1": 50, "2": 50}
    for _ in range(300):
        assert answer(small.server, model.name, "word", stable) == "old"
    evict(small, model.name)
    # One error says little unless the stable version's successes are still known.
    assert [answer(small.server, model.name, "word", canary) for _ in range(2)][-1] == "old"
    assert "version 2 was rolled back" in model.report["error"]


@pytest.mark.parametrize("split", ["shadow = '2'", "canaries = {2 = 50}"])
def test_a_canary_or_shadow_that_does_not_load_leaves_the_stable_version_serving(site, split):
    model = site.model().write({"inferry.site.toml": f"[traffic]\nstable = '1'\n{split}"}, v1="old", v2="broken")
    assert {model.ask() for _ in range(10)} == {"old"}
    wait_for(lambda: "version 2 failed to load: OSError" in model.report["error"], "the failure")


def test_a_shared_worker_returns_a_models_memory_and_is_stopped_for_one_that_does_not_fit(tmp_path):
    """Nearest neighbours have no compiled form, and these files are small only because they are compressed."""
    write_files(tmp_path, {"pinned.toml": "pinned = true"})
    for name, rows in {"pinned": 10, "large": 100_000, "huge": 700_000}.items():
        model = KNeighborsRegressor(algorithm="brute").fit(np.zeros((rows, 100)), np.ones(rows))
        joblib.dump(model, tmp_path / f"{name}.joblib", compress=1)
    with managed(tmp_path, ON_DEMAND, "--max-memory-mb=600", "--shared-workers=1") as site:
        server, row = site.server, [0] * 100
        assert answer(server, "pinned", row) == 1
        before = metric(server, "inferry_memory_used_bytes")
        for _ in range(3):
            assert answer(server, "large", row) == 1
            site.call("UnloadModel", name="large")
        assert metric(server, "inferry_memory_used_bytes") < before + 60e6
        assert "does not fit in memory" in server.predict("huge", [row]).error
        assert [answer(server, name, row) for name in ("pinned", "large")] == [1, 1]
        assert metric(server, "inferry_memory_used_bytes") < 600 * 2**20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-memory-mb=500"], "--max-memory-mb needs --model-control-mode=on-demand"),
        ([ON_DEMAND, "--load-model=n"], "failed to load 'n': there is no such model"),
    ],
)
def test_mistakes_in_the_flags_are_named(tmp_path, flags, message):
    assert message in run_inferry("serve", write_files(tmp_path, {"m.onnx": adder(1)}), *flags).stderr


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/memory.max": "4096",
                "sys/fs/cgroup/a/b/memory.max": "max",
            },
            4096,
        ),
        ({"proc/self/cgroup": "4:memory:/a", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "8192"}, 8192),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_the_default_budget_starts_from_the_cgroup_limit_or_the_machine(tmp_path, files, limit):
    assert usable_bytes(write_files(tmp_path, files)) == limit
