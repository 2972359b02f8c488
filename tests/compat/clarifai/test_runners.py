"""Runners and their hub, each a real process: Inferry's runner, Clarifai's, and a mock of another hub."""

import concurrent.futures
import contextlib
import functools
import json
import queue
import signal
import sys
import types

import grpc
import numpy as np
import pytest
from clarifai_grpc.channel.clarifai_channel import ClarifaiChannel
from clarifai_grpc.grpc.api import resources_pb2 as resources
from clarifai_grpc.grpc.api import service_pb2 as service
from clarifai_grpc.grpc.api import service_pb2_grpc
from clarifai_grpc.grpc.api.status import status_code_pb2 as codes
from support.managed import ADMIN, KEY, managed, refused
from support.runners import REMOTE, RUNNER_KEY, runner, running
from support.server import run_inferry, serve, wait_for, write_files

import inferry
from inferry import graphpipe

# Both models keep notes and wait at gates as those of `support.managed` do.
STEPS = """
import os, pathlib, time
from collections.abc import Iterator

TAG, NAME, DESK = os.environ["TEST_TAG"], os.environ["TEST_NAME"], pathlib.Path(os.environ["TEST_DESK"])

def step(what):
    with (DESK / NAME).open("a") as notes:
        notes.write(f"{TAG} {what}\\n")
    while (DESK / f"{NAME} {what}").exists():
        time.sleep(0.005)
"""
OURS = f"""{STEPS}
import inferry

class Ours(inferry.Model):
    def load(self):
        step("load")

    @inferry.batched(max_size=16)
    def predict(self, word: list[str]) -> list[str]:
        step("+".join(sorted(word)))
        if "raise" in word:
            raise ValueError("out of luck")
        if "refuse" in word:
            raise inferry.InvalidInput("not that word")
        return [f"{{TAG}} {{each}}" for each in word]

    def generate(self, word: str) -> Iterator[str]:
        try:
            yield TAG
            if word == "refuse":
                raise inferry.InvalidInput("not that word")
            while word == "endless":
                yield word * 1000
            step(word)
            yield word
        finally:
            step(f"closed {{word}}")

    def stream(self, word: Iterator[str]) -> Iterator[str]:
        try:
            for each in word:
                yield f"{{TAG}} {{each}}"
        finally:
            step("closed stream")
"""
STOCK = f"""{STEPS}
from clarifai.runners.models.model_class import ModelClass
from clarifai.runners.models.model_runner import ModelRunner
from clarifai_protocol import register_item_abort_callback

class Stock(ModelClass):
    @ModelClass.method
    def predict(self, word: str) -> str:
        step(word)
        if word == "raise":
            raise ValueError("out of luck")
        return f"{{TAG}} {{word}}"

    @ModelClass.method
    def generate(self, word: str) -> Iterator[str]:
        yield TAG
        step(word)
        yield word

    @ModelClass.method
    def stream(self, word: Iterator[str]) -> Iterator[str]:
        for each in word:
            yield f"{{TAG}} {{each}}"

register_item_abort_callback(lambda *_: step("aborted"))
base, key = os.environ["CLARIFAI_API_BASE"], os.environ["INFERRY_RUNNER_KEY"]
ModelRunner(Stock(), NAME, "pool", "cluster", user_id="me", base_url=base, pat=key, health_check_port=None).start()
"""
FILES = {
    "ours/model.py": OURS,
    "other/model.py": "def predict(number: int) -> int:\n    return number + 1\n",
    "stock.py": STOCK,
}
RELAY = f"""{STEPS}
import inferry

def predict(word: str) -> str:
    step(word)
    return str(next(iter(inferry.model("stopping").predict([word]).values())).item())
"""


def remote(runner_id, settings=""):
    return f'{REMOTE}{settings}\n[settings]\nrunner_id = "{runner_id}"\n'


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("code"), FILES)


@pytest.fixture(scope="module")
def site(tmp_path_factory, code):
    """A hub, with a runner each for `ours` and `stock`, whose tags are their names."""
    files = {f"{name}/inferry.toml": REMOTE for name in ("ours", "stock", "pair", "leaving", "changing")}
    files |= {
        "hasty/inferry.toml": remote("ours", "timeout_s = 0.5"),
        "once/inferry.toml": remote("pair", "repeatable = false"),
        "leaving-once/inferry.toml": remote("leaving", "repeatable = false"),
    }
    models, state = write_files(tmp_path_factory.mktemp("hub"), files), tmp_path_factory.mktemp("state")
    with managed(models, f"--state-dir={state}", env=ADMIN | RUNNER_KEY) as site, contextlib.ExitStack() as stack:
        loopback = {"CLARIFAI_API_BASE": f"http://{site.server.grpc}", "HOME": str(state)}
        stack.enter_context(running([sys.executable, code / "stock.py"], variables(site, "stock", "stock") | loopback))
        site.runner = stack.enter_context(start(site, code, "ours", "ours"))
        for name in ("ours", "stock"):
            attached(site.model(name))
        yield site


@pytest.fixture(params=["ours", "stock"])
def model(request, site):
    return site.model(request.param)


def variables(site, name, tag):
    return {**RUNNER_KEY, "TEST_DESK": str(site.desk), "TEST_NAME": name, "TEST_TAG": tag}


def start(site, code, name, tag, *flags):
    return runner(code / "ours", site.server.grpc, name, *flags, env=variables(site, name, tag))


def attached(model, count=1):
    wait_for(lambda: model.states == ["ready"] * count, f"{count} runners of {model.name}", 150)


def holds(model, count):
    wait_for(lambda: sum(each["requests"] for each in model.report["workers"]) == count, f"{count} requests")


def is_ready(model):
    return model.site.server.get(f"/v2/models/{model.name}/ready").status == 200


@contextlib.contextmanager
def handle(model, scheme="grpc"):
    with inferry.Client(f"{scheme}://{getattr(model.site.server, scheme)}", retries=0) as client:
        yield client.model(model.name)


def text(outputs):
    [array] = outputs.values()
    return value.decode() if isinstance(value := np.asarray(array).item(), bytes) else value


def typed(method, word, model=""):
    request = service.PostModelOutputsRequest(model_id=model)
    data = request.inputs.add().data
    data.metadata["_method_name"] = method
    data.parts.add(id="word").data.string_value = word
    return request


def returned(response):
    assert response.status.code == codes.SUCCESS, response.status
    [part] = response.outputs[0].data.parts
    return part.data.string_value


@contextlib.contextmanager
def clarifai_stub(server):
    with ClarifaiChannel.get_insecure_grpc_channel("127.0.0.1", int(server.grpc.rpartition(":")[2])) as channel:
        yield service_pb2_grpc.V2Stub(channel)


def first_status(server, id, metadata):
    """What a runner is first told."""
    hello = service.PostRunnerItemOutputsRequest(runner_id=id, status={"code": codes.RUNNER_STREAM_START})
    with clarifai_stub(server) as stub:
        return next(stub.ProcessRunnerItems(iter([hello]), metadata=metadata)).status


def again_if_dropped(call):
    """Clarifai's runner now and then cancels a stream before its end has been sent, and the caller is told so."""

    @functools.wraps(call)
    def persistent(*arguments, **keywords):
        for _ in range(10):
            try:
                return call(*arguments, **keywords)
            except (AssertionError, inferry.Unavailable) as error:
                if "the runner dropped its call" not in str(error):
                    raise
        return call(*arguments, **keywords)

    return persistent


# Either runner, through our hub.


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@again_if_dropped
def test_the_inference_protocol_reaches_a_runner(model, scheme):
    with handle(model, scheme) as served:
        assert text(served.predict(["one"] if model.name == "ours" else "one")) == f"{model.name} one"
        assert [text(each) for each in served.generate("two")] == [model.name, "two"]


@again_if_dropped
def test_a_two_way_stream_is_answered_as_it_is_read(model):
    words = queue.SimpleQueue()
    with handle(model) as served:
        words.put("one")
        answers = served.stream(iter(words.get, None))
        assert text(next(answers)) == f"{model.name} one"
        words.put("two")
        assert text(next(answers)) == f"{model.name} two"
        words.put(None)
        assert list(answers) == []
        assert list(served.stream([])) == []


@again_if_dropped
def test_the_json_routes_and_graphpipe_reach_a_runner(model):
    server, name = model.site.server, model.name
    assert server.predict(name, ["a", "b"]).json == {"predictions": [f"{name} a", f"{name} b"]}
    events = server.post(f"/v2/models/{name}/generate_stream", {"word": "c"}).body.decode().split("data: ")[1:]
    assert [list(json.loads(each).values())[-1] for each in events] == [name, "c"], events
    answer = graphpipe.execute(f"http://{server.http}/graphpipe/{name}", np.array([b"d"], object))
    assert text({"": answer}) == f"{name} d"


@again_if_dropped
def test_clarifais_api_reaches_a_runner(model):
    name = model.name
    with clarifai_stub(model.site.server) as stub:
        assert returned(stub.PostModelOutputs(typed("predict", "a", name))) == f"{name} a"
        assert list(map(returned, stub.GenerateModelOutputs(typed("generate", "b", name)))) == [name, "b"]
        answers = stub.StreamModelOutputs(typed("stream", word, name) for word in "cd")
        assert list(map(returned, answers)) == [f"{name} c", f"{name} d"]
    reply = model.site.server.post(f"/v2/models/{name}/outputs", {"inputs": [{"data": {"text": {"raw": "e"}}}]})
    assert reply.json["outputs"][0]["data"]["text"]["raw"] == f"{name} e"


def test_more_callers_than_polls_each_get_their_own_answer(model):
    words = [f"many{index}" for index in range(48)]
    answers = [model.site.later(model.ask, word) for word in words]
    assert [each.result() for each in answers] == [f"{model.name} {word}" for word in words]
    ran = [word for note in model.notes if "many" in note for word in note.split()[1].split("+")]
    assert sorted(ran if model.name == "ours" else set(ran)) == sorted(words)  # A dropped item runs again.


def test_many_generators_at_once_each_end_whole(model):
    with handle(model) as served:
        words = [f"g{index}" for index in range(64)]
        generate = again_if_dropped(lambda word: list(map(text, served.generate(word))))
        answers = [model.site.later(generate, word) for word in words]
        assert [each.result() for each in answers] == [[model.name, word] for word in words]


def test_a_models_exception_fails_that_request_alone(model):
    reply = model.site.server.predict(model.name, ["raise"])
    assert reply.status == 500
    assert "out of luck" in reply.error
    assert reply.error.count("(request ") == 1
    assert "Traceback" not in reply.error
    assert model.ask() == f"{model.name} word"


def test_a_job_runs_on_a_runner(site):
    with handle(site.model("ours"), "http") as served:
        assert text(served.submit({"word": np.array(["job"], object)}).result(60)) == "ours job"


def test_clarifais_runner_is_told_of_a_cancellation(site):
    model = site.model("stock")
    with handle(model) as served, model.holding("slow"):
        with served.generate("slow") as chunks:
            next(chunks)
        model.wait_for("stock aborted")
    holds(model, 0)
    assert model.ask() == "stock word"


# Our runner.


def test_a_refusal_keeps_its_class_also_after_a_chunk(site):
    with handle(site.model("ours")) as served:
        with pytest.raises(inferry.InvalidInput, match="not that word"):
            served.predict(["refuse"])
        chunks = served.generate("refuse")
        assert text(next(chunks)) == "ours"
        with pytest.raises(inferry.InvalidInput, match="not that word"):
            next(chunks)


def test_requests_that_wait_for_a_runner_share_a_batch_and_fail_alone(site):
    model, words = site.model("ours"), [f"w{index}" for index in range(8)]
    with model.holding("first"):
        first = model.send("first")
        model.wait_for("ours first")
        results, bad = [model.send(word) for word in words], model.send("refuse")
    assert [each() for each in (first, *results, bad)] == ["ours first", *(f"ours {word}" for word in words), 400]
    assert any("w6+w7" in note for note in model.notes)


def test_a_caller_that_leaves_ends_its_generator_and_its_stream(site):
    model, words = site.model("ours"), queue.SimpleQueue()
    closed = model.notes.count("ours closed stream")
    words.put("one")
    with handle(model) as served, served.generate("endless") as chunks, served.stream(iter(words.get, None)) as answers:
        next(chunks)
        next(answers)
    model.wait_for("ours closed endless")
    model.wait_for("ours closed stream", closed + 1)
    words.put(None)
    holds(model, 0)


def test_open_streams_do_not_use_up_the_polls(site):
    model = site.model("ours")
    with handle(model) as served, contextlib.ExitStack() as stack:
        for _ in range(6):
            words = queue.SimpleQueue()
            words.put("one")
            stack.callback(words.put, None)
            next(stack.enter_context(served.stream(iter(words.get, None))))
        assert model.ask() == "ours word"


def test_timeout_s_ends_the_request_and_keeps_the_runner(site):
    model, hasty = site.model("ours"), site.model("hasty")
    attached(hasty)
    before = hasty.report["workers"]
    with model.holding("stuck"):
        assert hasty.ask("stuck") == 504
    assert model.ask() == "ours word"
    assert hasty.report["workers"] == before


def test_the_probes_of_a_runner_that_serves(site):
    assert [site.runner.probe(name) for name in ("liveness", "readiness", "startup", "other")] == [200, 200, 200, 404]


# Management.


def test_runners_are_listed_as_workers_and_cannot_be_started_from_the_hub(site):
    listing = run_inferry("workers", "list", "ours", "--json", f"--url=http://{site.server.http}", env=ADMIN)
    [worker] = json.loads(listing.stdout)["workers"]
    assert (worker["model"], worker["state"], worker["pid"]) == ("ours", "ready", 0)
    for rpc, fields in [
        ("StartWorker", {"name": "ours"}),
        ("ScaleWorkers", {"name": "ours", "count": 2}),
        ("ReloadWorker", {"id": worker["id"]}),
    ]:
        with refused(409, "are runners"):
            site.call(rpc, **fields)


def test_reloads_under_load_keep_the_runner_and_fail_nothing(site):
    model, done = site.model("ours"), []

    def ask():
        return {model.ask() for _ in iter(lambda: bool(done), True)}

    callers = [site.later(ask) for _ in range(8)]
    try:
        for _ in range(10):
            model.call("ReloadModel")
    finally:
        done.append(True)
    assert set().union(*(each.result() for each in callers)) == {"ours word"}
    attached(model)


def test_an_unload_finishes_what_waits_for_a_poll_and_a_load_finds_the_runner_again(site):
    model = site.model("stock")
    with model.holding("held"):
        results = [model.send("held") for _ in range(12)]
        unloading = model.later("UnloadModel")
        wait_for(lambda: model.report["state"] == "draining")
    assert [each() for each in results] == ["stock held"] * 12
    unloading.result()
    assert model.ask() == 404
    attached(model.load())
    assert model.ask() == "stock word"


def test_a_runner_that_was_stopped_gets_no_work_until_a_reload(site):
    model = site.model("ours")
    site.call("StopWorker", id=model.report["workers"][0]["id"])
    assert (model.ask(), model.states) == (503, [])
    model.call("ReloadModel")
    assert model.ask() == "ours word"


# Runners that come and go.


def test_a_lost_runners_work_goes_to_another_if_it_may_run_twice(site, code):
    model, once = site.model("pair"), site.model("once")
    assert not is_ready(model)
    assert "no runner is attached" in site.server.predict("pair", ["word"]).error
    with contextlib.ExitStack() as stack:
        with model.holding("load"):
            first = stack.enter_context(start(site, code, "pair", "a"))
            model.wait_for("a load")
            assert not is_ready(model)
        attached(model)
        attached(once)
        assert is_ready(model)
        with handle(model) as served, model.holding("held"):
            begun = served.generate("held")
            assert text(next(begun)) == "a"
            model.wait_for("a held")
            again, never = model.send("again"), once.send("never")
            second = stack.enter_context(start(site, code, "pair", "b"))
            attached(model, 2)
            attached(once, 2)
            first.process.kill()
            assert (again(), never()) == ("b again", 500)
            with pytest.raises(inferry.Unavailable, match="cannot be run again"):
                next(begun)
        assert not any("never" in note or note == "b held" for note in model.notes)
        assert once.ask() == "b word"
        second.process.kill()
        wait_for(lambda: not is_ready(model), "the model to be unready")
    assert (model.ask(), model.states) == (503, [])


def test_sigterm_of_the_only_runner_loses_nothing_that_was_accepted(site, code):
    model, once = site.model("leaving"), site.model("leaving-once")
    with start(site, code, "leaving", "a", "--polls=1") as leaving:
        attached(once)
        with model.holding("held"):
            held = once.send("held")
            model.wait_for("a held")
            waiting = [once.send(f"w{index}") for index in range(8)]
            leaving.process.terminate()
            wait_for(lambda: once.states == ["draining"], "the runner to be dismissed")
            assert (once.ask(), leaving.probe("readiness"), leaving.probe("liveness")) == (503, 503, 200)
        assert [each() for each in (held, *waiting)] == ["a held", *(f"a w{index}" for index in range(8))]
        assert leaving.process.wait(60) == 0
    assert once.states == []


def test_a_runner_with_another_signature_serves_only_when_the_others_have_left(site, code):
    model = site.model("changing")
    with start(site, code, "changing", "a") as old:
        attached(model)
        with runner(code / "other", site.server.grpc, "changing"):
            wait_for(lambda: "another signature" in site.server.output, "the refusal", 150)
            attached(model)
            assert {model.ask() for _ in range(8)} == {"a word"}
            old.process.terminate()
            wait_for(lambda: model.ask(1) == 2, "the new signature")


def test_sigterm_of_the_hub_loses_nothing_and_its_runner_finds_the_next(tmp_path, code):
    files = {"stopping/inferry.toml": REMOTE, "relay/model.py": RELAY}
    models, env = write_files(tmp_path, files), ADMIN | RUNNER_KEY
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(managed(models, env=env | {"TEST_NAME": "relay", "TEST_TAG": "relay"}))
        model, relay = site.model("stopping"), site.model("relay")
        puller = stack.enter_context(start(site, code, "stopping", "a", "--polls=1"))
        attached(model)
        with handle(model) as served:
            with model.holding("begun"), relay.holding("late"):
                chunks = served.generate("begun")
                next(chunks)
                late, waiting = relay.send("late"), [model.send(f"w{index}") for index in range(8)]
                site.server.process.terminate()
                wait_for(lambda: "stopping once" in site.server.output, "the signal to be taken")
            assert list(map(text, chunks)) == ["begun"]
        assert [each() for each in (late, *waiting)] == ["a late", *(f"a w{index}" for index in range(8))]
        assert site.server.process.wait(60) == 0
        wait_for(lambda: puller.probe("readiness") == 503, "the runner to be unready")
        assert (puller.probe("liveness"), puller.probe("startup")) == (200, 200)

        port = site.server.grpc.rpartition(":")[2]
        hub = stack.enter_context(serve(models / "stopping", f"--grpc-port={port}", env=env))
        wait_for(lambda: hub.predict("stopping", ["back"]).status == 200, "the runner to come back")
        assert puller.probe("readiness") == 200


# The key.


def test_only_the_runners_key_will_do_and_it_opens_nothing_else(tmp_path):
    key = RUNNER_KEY["INFERRY_RUNNER_KEY"]
    write_files(tmp_path, {"far/inferry.toml": REMOTE})
    with serve(tmp_path, env=ADMIN | RUNNER_KEY | {"INFERRY_API_KEY": "api-key"}) as hub:
        for metadata in [], [("authorization", "Key api-key")], [("authorization", f"Key {KEY}")]:
            assert first_status(hub, "far", metadata).code == codes.CONN_KEY_INVALID
        assert "dialled in" not in hub.output
        for path in "/v2/models/far", "/admin/v1/models":
            assert hub.get(path, {"authorization": f"Bearer {key}"}).status == 401
        assert first_status(hub, "near", [("authorization", f"Key {key}")]).code == codes.RUNNER_DOES_NOT_EXIST
        assert first_status(hub, "far", [("x-clarifai-session-token", key)]).code == codes.SUCCESS


@pytest.mark.parametrize(
    ("env", "message"), [({}, "needs INFERRY_RUNNER_KEY"), (ADMIN | {"INFERRY_RUNNER_KEY": KEY}, "must differ")]
)
def test_a_hub_needs_a_key_of_its_own_for_runners(tmp_path, env, message):
    write_files(tmp_path, {"far/inferry.toml": REMOTE})
    result = run_inferry("serve", tmp_path, "--http-port=0", "--grpc-port=0", env=env)
    assert result.returncode
    assert message in result.stderr


@pytest.mark.parametrize(
    ("id", "env", "message"),
    [
        ("ours", {}, "set INFERRY_RUNNER_KEY"),
        ("ours", {"INFERRY_RUNNER_KEY": KEY}, "not the one for runners"),
        ("nobody", RUNNER_KEY, "does not take the runner 'nobody'"),
    ],
)
def test_a_runner_that_checks_exits_with_the_reason(site, code, id, env, message):
    with runner(code / "other", site.server.grpc, id, "--check-runner-exists", env=env) as refused_one:
        assert refused_one.process.wait(120)
        assert message in refused_one.output
        assert "Traceback" not in refused_one.output


# Our runner, under another hub.


class MockHub(service_pb2_grpc.V2Servicer):
    """Each call lasts until `None` is put in its `down`. What the runner sends on it is in `up`."""

    def __init__(self):
        self.polls, self.controls, self.asked = queue.Queue(), queue.Queue(), []

    def GetRunner(self, request, context):
        self.asked.append(request)
        return service.SingleRunnerResponse(status={"code": codes.SUCCESS})

    def ProcessRunnerItems(self, up, context):
        call = types.SimpleNamespace(hello=next(up), up=up, down=queue.SimpleQueue())
        call.metadata = dict(context.invocation_metadata())
        context.add_callback(lambda: call.down.put(None))
        (self.controls if call.hello.runner_id.startswith("control-") else self.polls).put(call)
        yield from iter(call.down.get, None)

    def give(self, kind, *requests):
        call = self.polls.get(timeout=120)
        for request in requests:
            item = {"id": "item", "processing_info": {"runner_method_type": kind}}
            call.down.put(message(runner_items=[item | {"post_model_outputs_request": request}]))
        return call

    def run(self, kind, *requests):
        call = self.give(kind, *requests)
        if kind == resources.STREAMING_STREAMING:
            call.down.put(message(codes.RUNNER_STREAM_END))
        sent = list(call.up)
        call.down.put(None)
        assert {(each.runner_item_id, each.status.code) for each in sent} == {("item", codes.SUCCESS)}
        return [output.multi_output_response for each in sent for output in each.runner_item_outputs]


def message(code=codes.SUCCESS, **fields):
    return service.MultiRunnerItemResponse(status={"code": code}, **fields)


@pytest.fixture(scope="module")
def mock(site, code):
    hub, server = MockHub(), grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    service_pb2_grpc.add_V2Servicer_to_server(hub, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    flags = ["--user-id=me", "--compute-cluster-id=cluster", "--nodepool-id=pool", "--polls=3", "--check-runner-exists"]
    env = variables(site, "mocked", "m") | {"INFERRY_RUNNER_KEY": "", "INFERRY_RUNNER_TOKEN": "token"}
    try:
        with runner(code / "ours", address, "r1", *flags, env=env) as hub.runner:
            hub.model = site.model("mocked")
            yield hub
    finally:
        server.stop(None).wait()


def test_a_hub_sees_the_ids_the_token_and_the_polls(mock):
    wait_for(lambda: mock.polls.qsize() == 3 and mock.controls.qsize() == 1, "the polls", 150)
    polls, [control], [asked] = list(mock.polls.queue), mock.controls.queue, mock.asked
    for each in (asked, control.hello, *(poll.hello for poll in polls)):
        assert (each.user_app_id.user_id, each.compute_cluster_id, each.nodepool_id) == ("me", "cluster", "pool")
        assert each.runner_id == ("control-r1" if each is control.hello else "r1")
    for call in (control, *polls):
        assert call.hello.status.code == codes.RUNNER_STREAM_START
        assert call.hello.runner_replica_id == control.hello.runner_replica_id != ""
        assert (call.metadata["x-clarifai-session-token"], "authorization" in call.metadata) == ("token", False)


def test_typed_items_are_answered(mock):
    [listing] = mock.run(resources.UNARY_UNARY, typed("_GET_SIGNATURES", ""))
    assert json.loads(listing.outputs[0].data.text.raw).keys() == {"predict", "generate", "stream"}
    assert list(map(returned, mock.run(resources.UNARY_UNARY, typed("predict", "a")))) == ["m a"]
    assert list(map(returned, mock.run(resources.UNARY_STREAMING, typed("generate", "b")))) == ["m", "b"]
    answers = mock.run(resources.STREAMING_STREAMING, typed("stream", "c"), typed("stream", "d"))
    assert list(map(returned, answers)) == ["m c", "m d"]


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        (resources.UNARY_UNARY, service.PostModelOutputsRequest(), "at least one input"),
        (resources.UNARY_UNARY, typed("predict", "raise"), "out of luck"),
        (resources.UNARY_STREAMING, typed("nothing", "a"), "nothing"),
        (resources.STREAMING_UNARY, typed("predict", "a"), "method type"),
    ],
)
def test_a_bad_item_is_answered_with_its_cause(mock, kind, given, cause):
    [answer] = mock.run(kind, given)
    assert answer.status.code != codes.SUCCESS
    assert cause in answer.status.details


def test_the_runner_batches_the_inputs_of_an_item(mock):
    request = typed("predict", "x")
    request.inputs.extend([*typed("predict", "y").inputs, *typed("predict", "z").inputs])
    [answer] = mock.run(resources.UNARY_UNARY, request)
    assert [each.data.parts[0].data.string_value for each in answer.outputs] == ["m x", "m y", "m z"]
    # If the model's recent batches took under 1 ms, the scheduler dispatches the first input without the others.
    assert [note for note in mock.model.notes if note[2] in "xyz"] in (["m x+y+z"], ["m x", "m y+z"])


def test_a_notice_on_the_control_call_cancels_an_item(mock):
    next(mock.give(resources.UNARY_STREAMING, typed("generate", "endless")).up)
    notice = {"id": "item", "processing_info": {"status": {"code": codes.RUNNER_ITEM_CANCELLED}}}
    wait_for(lambda: mock.controls.queue)[-1].down.put(message(runner_items=[notice]))
    mock.model.wait_for("m closed endless")


@pytest.mark.parametrize("status", [codes.RUNNER_NEEDS_RETRY, codes.CONN_KEY_INVALID])
def test_a_poll_that_ends_with_no_work_is_made_again(mock, status):
    for _ in range(4):
        call = mock.polls.get(timeout=120)
        call.down.put(message(status))
        call.down.put(None)
    assert list(map(returned, mock.run(resources.UNARY_UNARY, typed("predict", "a")))) == ["m a"]


def test_under_another_hub_sigterm_finishes_the_item_in_hand(mock):
    with mock.model.holding("held"):
        call = mock.give(resources.UNARY_UNARY, typed("predict", "held"))
        mock.model.wait_for("m held")
        mock.runner.process.terminate()
        wait_for(lambda: mock.runner.probe("readiness") == 503, "the signal to be taken")
    [sent] = call.up
    call.down.put(None)
    assert returned(sent.runner_item_outputs[0].multi_output_response) == "m held"
    assert mock.runner.process.wait(60) == 0
    assert all(each.hello.status.code == codes.RUNNER_STREAM_START for each in mock.polls.queue)


SLOW_OR_LARGE = """
    import time
    import inferry

    @inferry.batched(max_size=16)
    def predict(size: list[int], seconds: float = 0.0) -> list[str]:
        time.sleep(seconds)
        return ["x" * each for each in size]
"""


def test_no_caller_fails_for_the_time_or_the_size_of_the_others(tmp_path):
    write_files(tmp_path, {"hub/far/inferry.toml": REMOTE + "timeout_s = 3", "far.py": SLOW_OR_LARGE})
    with (
        serve(tmp_path / "hub", "--max-request-mb=1", env=RUNNER_KEY) as server,
        runner(tmp_path / "far.py", server.grpc, "far"),
        concurrent.futures.ThreadPoolExecutor(16) as pool,
    ):

        def ask(size, seconds):
            return server.post("/v1/models/far:predict", {"instances": [size], "parameters": {"seconds": seconds}})

        wait_for(lambda: ask(1, 0).status == 200, "the runner", 150)
        # Each has other options, and so is a batch of its own. Together they take longer than timeout_s.
        assert [each.status for each in pool.map(ask, [1] * 4, [1, 1.01, 1.02, 1.03])] == [200] * 4
        *fitting, large = pool.map(ask, [400_000] * 15 + [2_000_000], [0.05] * 16)
        assert [each.status for each in fitting] == [200] * 15
        assert (large.status, "answer is too large for the hub" in large.error) == (500, True)


def test_the_work_of_a_runner_that_falls_silent_goes_to_another(tmp_path):
    write_files(tmp_path, {"hub/far/inferry.toml": REMOTE + "timeout_s = 2", "far.py": SLOW_OR_LARGE})
    with (
        serve(tmp_path / "hub", env=RUNNER_KEY) as server,
        runner(tmp_path / "far.py", server.grpc, "far") as silent,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        wait_for(lambda: server.predict("far", [1]).status == 200, "the runner", 150)
        assert server.post("/v1/models/far:predict", {"instances": [1], "parameters": {"seconds": 0.5}}).status == 200
        silent.process.send_signal(signal.SIGSTOP)
        answer = pool.submit(server.predict, "far", [2])
        with runner(tmp_path / "far.py", server.grpc, "far"):
            assert answer.result().json == {"predictions": ["xx"]}
        assert "has gone silent" in server.output
