"""The cases of `integrations/test_ray.py`, on a cluster of two nodes with one CPU each, by Ray's own commands.

They use fixed ports, and refuse to run where there is any network but loopback.
"""

import contextlib
import json
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import yaml

import inferry
from support.handle_models import Gate, only
from support.handles import Pieces, values
from support.net import MODELS, channel, failure, model
from support.scripted import MODEL, is_gone
from support.server import REPOSITORY, Caller, children_running, environment, wait_for, write_files
from support.triton_site import fails, tensors

KEY, RAY_TOKEN = "test-key", "test-token-of-the-cluster"
ADDRESSES = {"http": "127.0.0.1:8000", "grpc": "127.0.0.1:8001"}
TRITON = {"http": tritonclient.http, "grpc": tritonclient.grpc}
HEAD, PATIENCE_S = "127.0.0.2:6379", 170
FILES = {
    **only("script"),
    "scale.py": MODELS["scale.py"],
    "where.py": """
        import os, inferry

        def predict(word: str) -> str:
            if word in inferry.__all__:
                raise getattr(inferry, word)("as asked, 100% é")
            return f"{word} {os.getppid()}"
    """,
    "counter/config.pbtxt": """
        backend: "python"
        max_batch_size: 1
        input { name: "X" data_type: TYPE_INT32 dims: 1 }
        output { name: "Y" data_type: TYPE_INT32 dims: 1 }
        sequence_batching {}
    """,
    "counter/1/model.py": """
        class TritonPythonModel:
            def execute(self, requests):
                raise AssertionError("a sequence got through")
    """,
}
pytestmark = pytest.mark.timeout(600)
each_scheme = pytest.mark.parametrize("scheme", ADDRESSES)
web = Caller(ADDRESSES["http"])


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # A socket's path must be short.
        stack.callback(_show_logs, Path(scratch))
        self._variables = environment(
            INFERRY_API_KEY=KEY,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_TMPDIR=scratch,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=RAY_TOKEN,
            RAY_memory_monitor_refresh_ms="0",
            RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING="0",
            # For a busy machine.
            RAY_raylet_start_wait_time_s=str(PATIENCE_S),
            RAY_worker_register_timeout_seconds=str(PATIENCE_S),
            RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=str(PATIENCE_S),
            RAY_agent_register_timeout_ms=str(PATIENCE_S * 1000),
        )

    def start(self, program, *arguments):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log", delete=False) as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=self._variables, cwd=self._folder)
        process.output = Path(log.name).read_text
        self._stack.callback(_end, process)
        return process

    def add_node(self, *arguments):
        """A raylet gives its agent a fixed 15 s to start, which on a busy machine may take another try."""

        def has_failed(node):
            return node.poll() is not None or any(map(is_gone, psutil.Process(node.pid).children()))

        for _ in range(5):
            node = self.start("ray", "start", "--block", "--num-cpus=1", "--object-store-memory=200000000", *arguments)
            wait_for(lambda node=node: "--block" in node.output() or has_failed(node), "a node", PATIENCE_S, pause=0.2)
            if "--block" in node.output():
                return
            _end(node)
        pytest.fail("the node did not start")

    def deploy(self, arguments, **more):
        """`deploy/ray.yaml`, with these changes to its application."""
        config = yaml.safe_load((REPOSITORY / "deploy/ray.yaml").read_text())
        config["proxy_location"] = "HeadOnly"  # These nodes share their ports.
        [app] = config["applications"]
        app |= {"args": app["args"] | arguments, **more}
        (self._folder / "ray.yaml").write_text(yaml.safe_dump(config))
        command = self.start("serve", "deploy", "ray.yaml")
        assert command.wait() == 0, command.output()

    def deployment(self, name):
        reply = Caller("127.0.0.1:8265").get("/api/serve/applications/", {"authorization": f"Bearer {RAY_TOKEN}"})
        assert reply.status == 200, reply.body
        return reply.json["applications"].get(name, {}).get("deployments", {}).get("Inferry", {})

    def replicas(self, count, name="inferry", besides=()):
        """The nodes of so many running replicas, by their process ids, once there are."""

        def running():
            replicas = [each for each in self.deployment(name).get("replicas", ()) if each["state"] == "RUNNING"]
            found = {each["pid"]: each["node_id"] for each in replicas if each["pid"] not in besides}
            return len(found) == count and found

        return wait_for(running, f"{count} replicas", PATIENCE_S, pause=0.5)


def _end(process):
    everything = [] if process.poll() is not None else psutil.Process(process.pid).children(recursive=True)
    for each in [process, *everything]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    print(process.args, process.output()[-5000:])


def _show_logs(scratch):
    for log in [
        log for name in ("raylet*.err", "serve/*.log") for log in scratch.glob(f"ray/session_latest/logs/{name}")
    ]:
        print(log.name, *[line for line in log.read_text().splitlines() if not line.startswith("INFO")][-60:], sep="\n")


def authorized():
    """Anew each time, since tritonclient adds to the headers that it is given."""
    return {"authorization": f"Bearer {KEY}"}


def workers_of(pid):
    workers = children_running(pid, "inferry.workers.child")
    assert workers
    return workers


def is_ready(prefix=""):
    with contextlib.suppress(OSError):
        return web.get(f"{prefix}/v2/health/ready").status == 200


def connect(scheme, api_key=KEY, **settings):
    return inferry.Client(f"{scheme}://{ADDRESSES[scheme]}", api_key=api_key, **settings)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"], "run test_ray.py"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Under a shell's `&`, the commands would ignore it.
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("ray"), stack)
        cluster.add_node("--head", "--node-ip-address=127.0.0.2", "--disable-usage-stats")
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=20000", "--max-worker-port=21000"]
        cluster.add_node(f"--address={HEAD}", "--node-ip-address=127.0.0.3", *ports)
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def scaled(cluster, tmp_path_factory):
    """The replicas at the start, and those after streams were held open until Ray added one."""
    folder = write_files(tmp_path_factory.mktemp("models"), FILES)
    cluster.deploy({"repository": str(folder), "max_replicas": 2, "target_ongoing_requests": 2})
    before, gate = cluster.replicas(1), Gate(tmp_path_factory.mktemp("gate") / "gate")
    wait_for(is_ready, "the proxy", PATIENCE_S)
    with connect("http") as client:
        streams = [client.model("script").generate("a wait b", gate=gate.path) for _ in range(16)]
        assert [values([next(each)]) for each in streams] == [["a"]] * 16
        after = cluster.replicas(2)
        gate.open()
        assert [values(each) for each in streams] == [["b"]] * 16
    return before, after


@pytest.fixture(params=ADDRESSES)
def client(request):
    with connect(request.param) as client:
        yield client


@pytest.fixture
def triton(scheme):
    with TRITON[scheme].InferenceServerClient(ADDRESSES[scheme]) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


def test_load_adds_a_replica_on_the_other_node(scaled):
    before, after = scaled
    assert (len(before), before.items() < after.items(), len({*after.values()})) == (1, True, 2)


def test_both_replicas_answer(client, scaled):
    where, seen = client.model("where"), set()

    def ask():
        with ThreadPoolExecutor(8) as pool:
            seen.update(pool.map(lambda _: where.predict("a")["output"][0], range(8)))
        return len(seen) > 1

    wait_for(ask, "an answer from each")
    assert seen == {f"a {pid}" for pid in scaled[1]}


@each_scheme
def test_tritonclient_gets_the_answer_of_the_direct_call(triton, scheme):
    x = np.random.default_rng(0).random((20_000, 2), np.float32)
    result = triton.infer("scale", tensors({"x": x}, TRITON[scheme]), parameters={"factor": 0.3}, headers=authorized())
    np.testing.assert_array_equal(result.as_numpy("output"), model("scale")(x, factor=0.3), strict=True)


def test_our_client_gets_the_answer_of_the_direct_call(client):
    x = np.random.default_rng(1).random((1000, 2), np.float32)
    np.testing.assert_array_equal(client.model("scale").predict(x)["output"], model("scale")(x), strict=True)


def test_a_message_of_megabytes_goes_round(client):
    word = "é" * 3_000_000
    assert client.model("where").predict(word)["output"][0].split()[0] == word


@each_scheme
def test_probes_need_no_key_and_metadata_does(triton, scheme):
    assert (triton.is_server_live(), triton.is_server_ready()) == (True, True)
    assert (triton.is_model_ready("scale"), triton.is_model_ready("absent")) == (True, False)
    with fails("needs a key", {"http": "401", "grpc": "UNAUTHENTICATED"}[scheme]):
        triton.get_model_metadata("scale")
    as_json = {"as_json": True} if scheme == "grpc" else {}
    assert triton.get_model_metadata("scale", headers=authorized(), **as_json)["inputs"][0]["datatype"] == "FP32"
    assert triton.get_model_config("scale", headers=authorized())


@each_scheme
def test_a_wrong_key_is_refused_for_a_call_and_for_a_stream(scheme):
    with connect(scheme) as client:
        where, script = client.model("where"), client.model("script")
        client.register_plugin(inferry.BearerAuth("wrong"))
        for call in (
            lambda: where.predict("a"),
            lambda: list(script.generate("a")),
            lambda: list(script.stream(["a"])),
        ):
            with pytest.raises(inferry.Unauthenticated, match="the key is wrong"):
                call()


@each_scheme
@pytest.mark.parametrize("error", ["InvalidInput", "ModelError", "Unavailable"])
def test_an_error_keeps_its_class_and_its_words(scheme, error):
    with connect(scheme, retries=0) as client, pytest.raises(getattr(inferry, error), match="as asked, 100% é"):
        client.model("where").predict(error)


@each_scheme
def test_tritonclient_gets_an_errors_code(triton, scheme):
    inputs = tensors({"x": np.zeros((1, 3), np.float32)}, TRITON[scheme])
    with fails("unknown model: 'absent'", {"http": "404", "grpc": "NOT_FOUND"}[scheme]):
        triton.infer("absent", inputs, headers=authorized())
    with fails("unexpected shape", {"http": "400", "grpc": "INVALID_ARGUMENT"}[scheme]):
        triton.infer("scale", inputs, headers=authorized())


def test_generate_gives_each_chunk_as_it_is_made_and_an_error_after_them(client, gate):
    chunks = client.model("script").generate("a wait b InvalidInput", gate=gate.path)
    assert values([next(chunks)]) == ["a"]
    gate.open()
    assert values([next(chunks)]) == ["b"]
    with pytest.raises(inferry.InvalidInput, match="as asked"):
        next(chunks)


def test_a_stream_answers_before_its_input_ends(client):
    chunks = client.model("script").stream(pieces := Pieces())
    for word in "abc":
        pieces.put(word)
        assert values([next(chunks)]) == [word]
    pieces.put(None)
    assert values(chunks) == []


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_caller_that_leaves_closes_the_generator(client, gate, method):
    (pieces := Pieces()).put("a wait")
    call = getattr(client.model("script"), method)
    with call(pieces if method == "stream" else "a wait", gate=gate.path) as chunks:
        next(chunks)
    wait_for(gate.closed, "the generator to close")
    pieces.put(None)


def test_server_sent_events_come_through():
    reply = web.post("/v2/models/script/generate_stream", {"script": "a b"}, authorized())
    assert [json.loads(event[6:])["output"] for event in reply.body.split(b"\n\n")[:-1]] == ["a", "b"]


@pytest.mark.parametrize("scheme", ["grpc"])
def test_tritonclients_stream_stays_open_after_an_error(triton):
    answers = queue.Queue()
    triton.start_stream(lambda result, error: answers.put(error or result.as_numpy("output")[0]), headers=authorized())
    for name, script, expected in (("absent", "a", ["unknown model"]), ("script", "a b", ["b'a'", "b'b'"])):
        triton.async_stream_infer(name, tensors({"script": np.array([script], object)}))
        for each in expected:
            assert each in str(answers.get(timeout=60))
    triton.stop_stream()
    assert answers.empty()


@each_scheme
def test_what_holds_for_one_replica_only_is_refused_with_the_reason(triton, scheme):
    inputs = tensors({"X": np.ones((1, 1), np.int32)}, TRITON[scheme])
    for reason, call, arguments, keywords in (
        ("keeps sequences", triton.infer, ("counter", inputs), {"sequence_id": 1, "sequence_start": True}),
        ("shared memory", triton.register_system_shared_memory, ("region", "/region", 8), {}),
        ("management", triton.load_model, ("scale",), {}),
        ("management", triton.unload_model, ("scale",), {}),
        ("counters", triton.get_inference_statistics, ("scale",), {}),
        ("settings", triton.update_log_settings, ({"log_info": False},), {}),
    ):
        with fails(f"{reason}.*cannot work across replicas", {"http": "501", "grpc": "UNIMPLEMENTED"}[scheme]):
            call(*arguments, **keywords, headers=authorized())


def test_jobs_are_refused_with_the_reason(client):
    with pytest.raises(inferry.Unsupported, match=r"jobs are kept by one server.*across replicas"):
        client.model("where").submit({"word": "a"})


def test_the_admin_routes_are_refused_with_the_reason():
    reply = web.post("/admin/v1/models/scale/unload", {}, authorized())
    assert (reply.status, "management changes one server" in reply.error) == (501, True)
    with channel(ADDRESSES["grpc"]) as calls:
        call = calls.unary_unary("/inferry.admin.v1.Admin/ListModels")
        status, why = failure(call, b"", metadata=[*authorized().items()])
    assert (status, "management changes one server" in why) == ("UNIMPLEMENTED", True)


def test_a_name_that_is_not_the_servers_is_refused_on_loopback():
    assert web.get("/v2/health/live", {"Host": "other.example"}).status == 403
    assert web.get("/v2/health/live", {"Host": socket.gethostname()}).status == 200


def test_service_comes_back_after_a_replica_is_killed_under_load_and_its_workers_are_gone(cluster):
    victim, survivor = cluster.replicas(2)
    workers, done, answered, failed = workers_of(victim), threading.Event(), [], []

    def load(scheme):
        with connect(scheme) as client:
            where = client.model("where")
            while not done.wait(0.02):
                try:
                    word, pid = where.predict(sent := f"{scheme}-{len(answered)}")["output"][0].split()
                    assert word == sent
                    answered.append((scheme, int(pid)))
                except inferry.Error as error:
                    failed.append(error)

    def all_answer(*pids):
        answered.clear()
        wait_for(lambda: {*answered} >= {(scheme, pid) for scheme in ADDRESSES for pid in pids}, "answers", PATIENCE_S)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(load, scheme) for scheme in [*ADDRESSES] * 2]
        try:
            all_answer(victim, survivor)
            psutil.Process(victim).kill()
            all_answer(survivor)
            wait_for(lambda: all(map(is_gone, workers)), "the workers to go")
            all_answer(*cluster.replicas(2, besides=[victim]))
        finally:
            done.set()
    assert [each.result() for each in callers] == [None] * 4
    assert len(failed) <= len(callers), f"only the calls that the replica had taken may fail: {failed}"


def test_a_replica_whose_models_can_no_longer_serve_is_replaced(cluster, tmp_path):
    earlier = [*cluster.replicas(2)]
    workers = [worker for pid in earlier for worker in workers_of(pid)]
    folder = write_files(tmp_path / "m", {"model.py": MODEL})
    checks = [{"name": "Inferry", "health_check_period_s": 0.5}]
    cluster.deploy({"repository": str(folder), "max_replicas": 1}, deployments=checks)
    [first] = cluster.replicas(1, besides=earlier)
    wait_for(lambda: all(map(is_gone, workers)), "the earlier application's workers to go")

    (folder / "raise-in-load.tmp").touch()
    replica = psutil.Process(first)
    workers_of(first)[0].kill()
    wait_for(lambda: is_gone(replica), "Ray to end the replica", PATIENCE_S)
    (folder / "raise-in-load.tmp").unlink()
    cluster.replicas(1, besides=[first])
    assert web.post("/v1/models/m:predict", {"instances": ["a"]}, authorized()).json == {"predictions": ["A"]}


def test_serve_run_serves_under_a_prefix_until_it_is_interrupted_and_then_closes_the_models(cluster, tmp_path):
    folder = write_files(tmp_path / "m", {"model.py": MODEL})
    options = [f"--address={HEAD}", "--name=run", "--route-prefix=/ml"]
    arguments = [f"repository={folder}", "num_replicas=1", "num_cpus=0", "allow_hosts=a.example,b.example"]
    command = cluster.start("serve", "run", *options, "inferry.ray:application", *arguments)
    [replica] = cluster.replicas(1, "run")
    wait_for(lambda: is_ready("/ml"), "the route", PATIENCE_S)
    reply = web.post("/ml/v1/models/m:predict", {"instances": ["a"]}, {**authorized(), "Host": "b.example"})
    assert reply.json == {"predictions": ["A"]}
    [worker] = workers_of(replica)
    wait_for(lambda: "is ready at" in command.output(), "the command to block")
    command.send_signal(signal.SIGINT)
    assert command.wait() == 0, command.output()
    wait_for(lambda: is_gone(worker), "the worker to go")
    assert (folder / "closes.tmp").read_text() == f"{worker.pid}\n"
