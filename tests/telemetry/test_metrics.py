"""`/metrics`: each request is counted once by how it ended, and the gauges follow the server."""

import contextlib
import http.client
import json
from collections import Counter

import grpc
import pytest
from support import callers
from support.net import INFER, Http2, framed
from support.scripted import scripted
from support.server import wait_for
from support.triton_site import WORDS
from support.watched import metric, outcomes, samples
from tritonclient.grpc import service_pb2, service_pb2_grpc

import inferry

ODD = 'a "b\\ é{,}\nc'
TICKS = """
    import time
    from collections.abc import Iterator

    def generate(word: str) -> Iterator[str]:
        yield word
        if word == "raise":
            raise ValueError("too late")
        while word == "for ever":
            time.sleep(0.01)
            yield word
"""
KEEPER = """
    import numpy as np
    import triton_python_backend_utils as pb_utils

    Family = pb_utils.MetricFamily

    class TritonPythonModel:
        def initialize(self, args):
            self.seen = Family("words_total", "Words\\nseen", Family.COUNTER).Metric({"by": 'the "model"'})
            self.sizes = Family("word_bytes", "Sizes", Family.HISTOGRAM).Metric(buckets=[2, 4])
            Family("inferry_workers", "Not the server's", Family.COUNTER).Metric().increment(99)

        def execute(self, requests):
            words = [pb_utils.get_input_tensor_by_name(each, "WORD").as_numpy() for each in requests]
            for word in words:
                self.seen.increment(1)
                self.sizes.observe(len(word.item()))
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", word)]) for word in words]
"""


@pytest.fixture(scope="module")
def m():
    files = {
        "ticks.py": TICKS,
        f"{ODD}.py": "def predict(word: str) -> str: return word",
        "broken.py": "raise OSError('no weights')\ndef predict(word: str) -> str: ...",
        "kept/config.pbtxt": WORDS + "version_policy { all {} } response_cache { enable: true }",
        **{f"kept/{version}/model.py": KEEPER for version in "12"},
    }
    with scripted("max_queue = 2", "--cache-config=local,size=1048576", files=files) as m:
        yield m


@contextlib.contextmanager
def counting(server, model, **expected):
    """Exactly these outcomes come of what is done inside."""
    before = Counter(outcomes(server, model))
    yield
    wait_for(lambda: (Counter(outcomes(server, model)) - before).total() >= sum(expected.values()), "the counts", 10)
    assert Counter(outcomes(server, model)) - before == expected


@pytest.mark.parametrize("ask", callers.CALLERS)
def test_an_answer_a_mistake_and_a_failure_are_each_counted_once_on_every_protocol(m, ask):
    for word, outcome in (("fine", "ok"), ("refuse", "invalid"), ("raise", "error")):
        with counting(m.server, "m", **{outcome: 1}):
            ask(m.server, "m", word)


def test_a_full_queue_is_counted_as_refused_on_every_protocol_and_shows_its_depth(m):
    with counting(m.server, "m", ok=3, refused=len(callers.CALLERS)):
        calls = [m.hold("wait-full"), m.send("a"), m.send("b")]
        for name in ("inferry_queue_depth", "nv_inference_pending_request_count"):
            assert metric(m.server, name, model="m") == 2
        for ask in callers.CALLERS:
            ask(m.server, "m", "one too many")
        m.touch("wait-full")
        assert [call.result()[0] for call in calls] == [200] * 3
    assert metric(m.server, "inferry_queue_depth", model="m") == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/models/m:predict", b"{"),
        ("/v1/models/m:predict", {"instances": [1]}),
        ("/v2/models/m/infer", b"{"),
        ("/v2/models/m/infer", {"inputs": []}),
        ("/v2/models/m/generate", {"other": "a"}),
        ("/v2/models/m/generate_stream", b"["),
        ("/v2/models/m/outputs", {"inputs": [{"data": {}}]}),
    ],
)
def test_a_request_that_never_reaches_the_queue_is_counted_once_as_invalid(m, path, body):
    with counting(m.server, "m", invalid=1):
        assert m.server.post(path, body).status == 400


def test_callers_who_leave_and_time_that_runs_out_are_told_apart(m):
    held = m.hold("wait-late")
    for send in (m.send, m.send_grpc):
        with counting(m.server, "m", cancelled=1):
            send("left").leave()
    with counting(m.server, "m", timeout=1):
        assert m.ask("late", timeout=1000)[0] == 504
    with counting(m.server, "m", timeout=1), Http2(m.server.port) as connection:
        headers = [("content-type", "application/grpc"), ("grpc-timeout", "50m")]
        assert connection.request(INFER, framed(callers.message("m", "late")), headers).headers["grpc-status"] == "4"
    with counting(m.server, "m", cancelled=1):
        held.leave()
    with counting(m.server, "m", ok=1):  # The answer that nobody waits for is not counted again.
        m.touch("wait-late")
        m.ask("last")


def test_a_job_is_counted_when_it_runs(m):
    with counting(m.server, "m", ok=1), inferry.Client(f"http://{m.server.http}") as client:
        client.model("m").submit({"word": ["a"]}).result()


def test_a_stream_is_one_request_however_it_ends_and_is_open_until_then(m):
    for word, outcome in (("fine", "ok"), ("raise", "error")):
        with counting(m.server, "ticks", **{outcome: 3}):
            for ask in (callers.events, callers.v2_stream, callers.clarifai_stream):
                ask(m.server, "ticks", word)
    with counting(m.server, "ticks", cancelled=1), contextlib.closing(http.client.HTTPConnection(m.server.http)) as it:
        it.request("POST", "/v2/models/ticks/generate_stream", json.dumps({"word": "for ever"}))
        with it.getresponse():
            assert metric(m.server, "inferry_open_streams", model="ticks") == 1
    wait_for(lambda: metric(m.server, "inferry_open_streams", model="ticks") == 0, "the stream to close")


def test_a_request_that_kills_two_workers_is_one_error_and_two_restarts(m):
    with counting(m.server, "m", error=1):
        assert m.ask("exit")[0] == 500
    wait_for(lambda: metric(m.server, "inferry_workers", model="m") == 1, "a new worker")
    assert metric(m.server, "inferry_worker_restarts_total", model="m") == 2
    assert metric(m.server, "inferry_worker_memory_bytes", model="m") == pytest.approx(m.worker.memory_info().rss, 0.2)
    assert metric(m.server, "process_resident_memory_bytes") > 10 << 20


def test_the_histograms_hold_the_answered_requests_and_their_times_add_up(m):
    assert m.ask("a", "b", "c")[0] == 200
    stages = [f"inferry_{stage}_duration_seconds" for stage in ("request", "queue", "model")]
    assert {metric(m.server, f"{name}_count", model="m") for name in stages} == {outcomes(m.server, "m")["ok"]}
    total, queue, model = (metric(m.server, f"{name}_sum", model="m") for name in stages)
    assert total == pytest.approx(queue + model)
    assert metric(m.server, "nv_inference_request_duration_us", model="m") == int(total * 1e6)
    sizes = {each.labels["le"]: each.value for each in samples(m.server, "inferry_batch_size_rows_bucket", model="m")}
    assert sizes["4"] - sizes["2"] == 1
    assert sizes["+Inf"] == metric(m.server, "nv_inference_exec_count", model="m")


def test_a_model_that_has_failed_is_not_ready_and_refuses(m):
    assert [metric(m.server, "inferry_model_ready", model=name) for name in ("broken", "ticks")] == [0, 1]
    assert metric(m.server, "inferry_workers", model="broken") == 0
    with counting(m.server, "broken", refused=5):
        for ask in (callers.v1, callers.v2_http, callers.v2_grpc, callers.events, callers.graphpipe):
            ask(m.server, "broken", "a")


def test_names_that_callers_make_up_make_no_series_and_odd_real_ones_are_escaped(m):
    callers.v2_grpc(m.server, ODD, "a")
    for ask in callers.CALLERS:
        ask(m.server, "made-up", "a")
    assert outcomes(m.server, ODD) == {"ok": 1}
    names = {sample.labels.get("model") for sample in samples(m.server, r"\w+")}
    assert names == {None, "m", "ticks", "broken", "kept", ODD}


def test_each_version_has_its_series_and_all_workers_share_those_that_a_model_keeps(m):
    for version, word in (("1", "a"), ("2", "abc"), ("2", "abcde"), ("2", "abcde")):
        assert m.server.post(f"/v1/models/kept/versions/{version}:predict", {"instances": [[word]]}).status == 200
    assert [outcomes(m.server, "kept", version=version) for version in "12"] == [{"ok": 1}, {"ok": 3}]
    assert metric(m.server, "nv_cache_num_hits_per_model", model="kept", version="2") == 1
    assert metric(m.server, "words_total", by='the "model"') == 3
    assert [sample.value for sample in samples(m.server, "word_bytes_bucket")] == [1, 2, 3]
    assert all("model" in sample.labels for sample in samples(m.server, "inferry_workers"))


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_a_grpc_tensor_that_cannot_be_read_is_counted_once(m, method):
    tensor = {"name": "word", "datatype": "FP32", "shape": [2]}
    request = service_pb2.ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=[b"short"])
    with grpc.insecure_channel(m.server.grpc) as channel, counting(m.server, "m", invalid=1):
        call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
        with contextlib.suppress(grpc.RpcError):
            call(request) if method == "ModelInfer" else list(call(iter([request])))


@pytest.mark.parametrize("ask", callers.CALLERS)
def test_a_request_to_a_model_that_is_not_ready_is_counted_once_as_refused(m, ask):
    with counting(m.server, "broken", refused=1):
        ask(m.server, "broken", "hello")
