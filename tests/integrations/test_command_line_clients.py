"""Real curl and grpcurl get the answers that calling each model gives."""

import base64
import json
import re
import subprocess

import numpy as np
import pytest
from support.net import MODELS, model, tensor
from support.server import environment, serve, write_files
from support.streaming import streaming, unique

X = np.random.default_rng(0).random((3, 2), np.float32)
SERVICE = "inference.GRPCInferenceService"
each_version = pytest.mark.parametrize("version", ["--http1.0", "--http1.1", "--http2", "--http2-prior-knowledge"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), MODELS | streaming("writer", "Sync"))


@pytest.fixture(scope="module")
def server(models):
    with serve(models, "--max-request-mb=8") as server:
        yield server


def run(*command, stdin=""):
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment(), check=False)


def curl(server, path, body, *flags):
    url = f"http://{server.http}{path}"
    result = run("curl", "-q", "-sS", "-w", "\n%{http_code}", "-d", "@-", *flags, url, stdin=json.dumps(body))
    assert result.returncode == 0, result.stderr
    text, _, status = result.stdout.rpartition("\n")
    return int(status), json.loads(text)


def grpcurl(server, *words, body=None):
    return run("grpcurl", "-plaintext", "-d", "@", server.grpc, *words, stdin=json.dumps(body or {}))


@each_version
def test_curl_gets_the_models_answers_on_both_routes(server, version):
    rows = [{"text": "naïve", "count": 2}, {"text": "", "count": 0}]
    expected = [model("words")(**row) for row in rows]
    assert curl(server, "/v1/models/words:predict", {"instances": rows}, version) == (200, {"predictions": expected})
    body = {"inputs": [tensor(shape=X.shape, data=X.tolist())], "parameters": {"factor": 0.3}}
    _, answer = curl(server, "/v2/models/scale/infer", body, version, "--compressed")
    assert answer["outputs"] == [tensor("output", shape=X.shape, data=model("scale")(X, 0.3).ravel().tolist())]


@pytest.mark.parametrize("flags", [[], ["-H", "Transfer-Encoding: chunked"], ["--http2-prior-knowledge"]], ids=str)
def test_curl_sends_a_large_body_and_is_told_of_one_too_large(server, flags):
    rows = list(range(800_000))
    assert curl(server, "/v1/models/echo:predict", {"instances": rows}, *flags) == (200, {"predictions": rows})
    status, answer = curl(server, "/v1/models/echo:predict", {"instances": rows * 3}, *flags)
    assert (status, answer["error"].endswith("(--max-request-mb)")) == (413, True)


@each_version
def test_curl_prints_each_event_as_it_is_made(server, models, version):
    wait, url = unique("wait"), f"http://{server.http}/v2/models/writer/generate_stream"
    command = ["curl", "-q", "-sS", "-N", version, "-d", json.dumps({"word": f"a {wait} b refuse"}), url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        first = process.stdout.readline()
        (models / "writer" / wait).touch()
        events = [json.loads(line.removeprefix("data: ")) for line in (first, *process.stdout) if line != "\n"]
    assert [event.get("output") or event["error"] for event in events] == ["A", "B", "will not take refuse"]
    assert process.returncode == 0


def test_the_command_in_the_banner_works(server):
    command = re.search(r"Try it.*:\n +(.+)", server.output)[1]
    assert list(json.loads(run("sh", "-c", command).stdout)) == ["predictions"]


def test_grpcurl_finds_the_services_by_reflection(server):
    assert SERVICE in grpcurl(server, "list").stdout.split()
    assert "rpc ModelInfer" in grpcurl(server, "describe", f"{SERVICE}.ModelInfer").stdout
    assert json.loads(grpcurl(server, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}


@pytest.mark.parametrize("typed", [True, False], ids=["typed", "raw"])
def test_grpcurl_gets_the_models_answer(server, typed):
    body = {"model_name": "scale", "inputs": [tensor(shape=X.shape)], "parameters": {"factor": {"double_param": 0.3}}}
    if typed:
        body["inputs"][0]["contents"] = {"fp32_contents": X.ravel().tolist()}
    else:
        body["raw_input_contents"] = [base64.b64encode(X.tobytes()).decode()]
    answer = json.loads(grpcurl(server, f"{SERVICE}/ModelInfer", body=body).stdout)
    assert [base64.b64decode(each) for each in answer["rawOutputContents"]] == [model("scale")(X, 0.3).tobytes()]


def test_grpcurl_shows_an_error_with_its_code(server):
    result = grpcurl(server, f"{SERVICE}/ModelInfer", body={"model_name": "scale"})
    assert re.search(r"Code: InvalidArgument\s+Message: missing input 'x'", result.stderr)
