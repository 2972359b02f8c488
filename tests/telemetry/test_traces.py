"""OpenTelemetry: what a collector gets over OTLP, and that nothing about it can harm a request."""

import contextlib
import json
import secrets
import socket

import pytest
from support import callers
from support.scripted import MODEL, Scripted
from support.server import serve, wait_for, write_files
from support.triton_site import WORDS, ensemble
from support.watched import collecting

import inferry

PARENT = "00f067aa0ba902b7"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "10"}
OUTER = """
    import inferry

    def predict(word: str) -> str:
        print("passing on")
        return inferry.model("m").predict(word=word)["output"][0]
"""
STEP = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            words = [pb_utils.get_input_tensor_by_name(each, "WORD").as_numpy() for each in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", word)]) for word in words]
"""


def traceparent(flags="01"):
    id = secrets.token_hex(16)
    return id, {"traceparent": f"00-{id}-{PARENT}-{flags}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {"m/model.py": MODEL, "outer.py": OUTER, "step/config.pbtxt": WORDS, "step/1/model.py": STEP}
    files |= {"chain/config.pbtxt": ensemble(("step", "WORD", "OUT")), "chain/1/.keep": ""}
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(folder, collector):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http, **PROMPTLY}
    with serve(folder, "--log-format=json", env=variables) as server:
        yield server


def settle(server, collector):
    """Returns once the spans of all earlier requests have come."""
    id, headers = traceparent()
    callers.v1(server, "m", "last", headers)
    collector.trace(id, 3)


@pytest.mark.parametrize("ask", callers.CALLERS)
def test_every_protocol_continues_the_callers_trace_with_spans_for_the_queue_and_the_model(server, collector, ask):
    id, headers = traceparent()
    ask(server, "m", "fine", headers)
    spans = collector.trace(id, 3)
    queue, model = spans.pop("queue m"), spans.pop("model m")
    [whole] = spans.values()
    assert (whole.parent, whole.is_server, queue.parent, model.parent) == (PARENT, True, whole.id, whole.id)
    assert queue.start <= queue.end == model.start <= model.end
    assert not any(span.failed for span in (whole, queue, model))


def test_spans_name_the_route_the_model_and_the_request(server, collector):
    id, headers = traceparent()
    server.post("/v1/models/m:predict?suffix=secret", {"instances": ["a", "b"]}, headers | {"X-Request-Id": "mine"})
    callers.v2_grpc(server, "m", "a", (other := traceparent())[1])
    spans = collector.trace(id, 3)
    assert spans["POST /v1/models/{name}:predict"].attributes == {
        "http.request.method": "POST",
        "http.route": "/v1/models/{name}:predict",
        "url.path": "/v1/models/m:predict",
    }
    about = {"model": "m", "version": "1", "method": "predict", "request_id": "mine", "rows": 2, "outcome": "ok"}
    assert spans["model m"].attributes == {f"inferry.{name}": value for name, value in about.items()}
    assert spans["model m"].resource["service.name"] == "inferry"
    assert "inference.GRPCInferenceService/ModelInfer" in collector.trace(other[0], 3)


def test_a_model_that_another_calls_is_in_the_same_trace_and_the_log_names_that(server, collector):
    id, headers = traceparent()
    callers.v1(server, "outer", "a", headers)
    spans = collector.trace(id, 5)
    assert spans.keys() >= {"queue outer", "model outer", "queue m", "model m"}
    [record] = [json.loads(line) for line in server.output.splitlines() if "passing on" in line]
    assert record["trace_id"] == id


def test_the_steps_of_an_ensemble_are_in_the_same_trace(server, collector):
    id, headers = traceparent()
    assert server.post("/v1/models/chain:predict", {"instances": [["a"]]}, headers).status == 200
    assert collector.trace(id, 5).keys() >= {"model chain", "queue step", "model step"}


@pytest.mark.parametrize("ask", [callers.v1, callers.v2_grpc, callers.graphpipe])
@pytest.mark.parametrize(("word", "kind", "failed"), [("raise", "ModelError", True), ("refuse", "InvalidInput", False)])
def test_an_error_shows_by_its_kind_alone_and_only_ours_is_a_failure(server, collector, ask, word, kind, failed):
    id, headers = traceparent()
    ask(server, "m", f"{word}-secret", headers)
    spans = collector.trace(id, 3)
    assert "error.type" not in spans.pop("queue m").attributes
    assert [(span.attributes["error.type"], span.failed) for span in spans.values()] == [(kind, failed)] * 2
    assert "secret" not in repr(spans)


def test_a_request_that_never_ran_has_no_span_for_the_model(server, collector, folder):
    (late, headers), (unknown, others) = traceparent(), traceparent()
    with contextlib.ExitStack() as stack:
        held = (m := Scripted(server, folder / "m", stack)).hold()
        server.post("/v1/models/m:predict", {"instances": ["a"], "parameters": {"timeout": 1000}}, headers)
        m.touch("wait")
        held.result()
    assert collector.trace(late, 2)["queue m"].attributes["inferry.outcome"] == "timeout"
    callers.v1(server, "nobody", "a", others)
    assert [span.attributes["error.type"] for span in collector.trace(unknown, 1).values()] == ["NotFound"]


def test_a_trace_that_its_caller_does_not_sample_and_a_probe_leave_no_spans(server, collector):
    (unsampled, headers), (probed, others) = traceparent("00"), traceparent()
    callers.v1(server, "outer", "a", headers)
    for path in ("/v2/health/ready", "/metrics"):
        server.get(path, others)
    settle(server, collector)
    assert not {unsampled, probed} & {span.trace for span in collector.spans}


def test_a_malformed_traceparent_and_a_job_each_start_a_trace(server, collector):
    callers.v1(server, "m", "a", {"traceparent": "00-zz", "X-Request-Id": "malformed"})
    with inferry.Client(f"http://{server.http}") as client:
        client.model("m").submit({"word": ["a"]}).result()
    settle(server, collector)
    [id] = {span.trace for span in collector.spans if span.attributes.get("inferry.request_id") == "malformed"}
    assert collector.trace(id, 3)["POST /v1/models/{name}:predict"].parent == ""
    [id] = [span.trace for span in collector.spans if span.name == "call m"]
    assert collector.trace(id, 3).keys() == {"call m", "queue m", "model m"}


def test_the_standard_variables_are_followed_over_grpc_and_the_last_spans_leave_at_the_stop(folder):
    with collecting() as collector:
        variables = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.grpc,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_HEADERS": "tenant=blue",
            "OTEL_SERVICE_NAME": "scorer",
            "OTEL_RESOURCE_ATTRIBUTES": "region=north",
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        }
        with serve(folder / "m", env=variables) as server:
            id, headers = traceparent()
            callers.v1(server, "m", "not sampled")
            callers.v1(server, "m", "a", headers)
            assert collector.spans == []
    assert [span.trace for span in collector.spans] == [id] * 3
    assert collector.spans[0].resource.items() >= {"service.name": "scorer", "region": "north"}.items()
    assert collector.headers["tenant"] == "blue"


def test_a_collector_that_never_answers_holds_up_no_request_nor_the_stop(folder):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", **PROMPTLY}
        with serve(folder / "m", env=variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}) as server:
            assert server.predict("m", ["a"]).status == 200
            with deaf.accept()[0]:
                assert {server.predict("m", ["a"]).status for _ in range(20)} == {200}
                assert server.stop() == 0
            assert "the last traces are dropped" in server.output


def test_a_collector_that_is_down_and_variables_that_cannot_be_followed_are_warnings_in_the_log(folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1",
            "OTEL_TRACES_EXPORTER": "pigeon,otlp",
            "OTEL_PROPAGATORS": "smoke",
        }
        with serve(folder / "m", "--log-format=json", env=variables | PROMPTLY) as server:
            assert server.predict("m", ["a"]).status == 200
            wait_for(lambda: "Failed to export" in server.output, "the exporter's complaint")
            for sign in ("Failed to export", "not exported to 'pigeon'", "only traceparent is followed"):
                line = next(line for line in server.output.splitlines() if sign in line)
                assert json.loads(line)["level"] in ("WARNING", "ERROR")


@pytest.mark.parametrize(("disabled", "warns"), [("false", True), ("true", False)])
def test_without_the_extra_it_warns_and_serves_unless_traces_are_turned_off(
    folder, collector, tmp_path, disabled, warns
):
    write_files(tmp_path, {"opentelemetry.py": "raise ModuleNotFoundError(name='opentelemetry')"})
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http, "OTEL_SDK_DISABLED": disabled}
    with serve(folder / "m", env=variables | {"PYTHONPATH": str(tmp_path)}) as server:
        assert server.predict("m", ["a"]).status == 200
        assert ("pip install 'inferry[otel]'" in server.output) == warns
