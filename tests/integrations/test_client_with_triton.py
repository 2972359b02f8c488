"""The client against a real Triton, with an ordinary and a decoupled model."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
from support import real_triton
from support.handle_models import Gate
from support.handles import client_of, lists, running_loop
from support.server import run_inferry, wait_for, write_files

import inferry
from inferry.core.errors import Interrupted

pytestmark = pytest.mark.timeout(900)  # The first run installs Triton.
KINDS = ["http", "grpc", "async-http", "async-grpc"]
MODELS = {
    "plain/config.pbtxt": """
        backend: "python" max_batch_size: 4 instance_group { kind: KIND_CPU }
        input [{ name: "x" data_type: TYPE_FP32 dims: 2 }, { name: "text" data_type: TYPE_STRING dims: 1 },
               { name: "unused" data_type: TYPE_BOOL dims: 1 optional: true }]
        output [{ name: "y" data_type: TYPE_FP32 dims: 2 }, { name: "upper" data_type: TYPE_STRING dims: 1 }]
    """,
    "plain/1/model.py": """
        import json, numpy as np, triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                return [self.answer(request) for request in requests]

            def answer(self, request):
                x, text = (pb.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "text"))
                if text[0, 0] == b"fail":
                    return pb.InferenceResponse(error=pb.TritonError("as asked"))
                upper = np.array([[each.upper()] for each in text.flat], object)
                scale = {"scale": 2, **json.loads(request.parameters())}
                assert scale.keys() == {"scale"}, scale
                return pb.InferenceResponse([pb.Tensor("y", x * scale["scale"]), pb.Tensor("upper", upper)])
    """,
    "words/config.pbtxt": """
        backend: "python" model_transaction_policy { decoupled: true } instance_group { kind: KIND_CPU }
        input { name: "script" data_type: TYPE_STRING dims: 1 }
        output [{ name: "word" data_type: TYPE_STRING dims: 1 }, { name: "n" data_type: TYPE_INT32 dims: [1, 2] }]
    """,
    "words/1/model.py": """
        import json, pathlib, threading, time, numpy as np, triton_python_backend_utils as pb

        FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

        class TritonPythonModel:
            def execute(self, requests):
                for request in requests:
                    script = pb.get_input_tensor_by_name(request, "script").as_numpy()[0].decode().split()
                    gate = pathlib.Path(json.loads(request.parameters()).get("gate", "gate"))
                    threading.Thread(target=self.run, args=(request.get_response_sender(), script, gate)).start()

            def run(self, sender, script, gate):
                for n, word in enumerate(script):
                    if word == "fail":
                        return sender.send(pb.InferenceResponse(error=pb.TritonError("as asked")), FINAL)
                    while word == "wait" and not gate.exists():
                        if sender.is_cancelled():
                            gate.with_suffix(".closed").touch()
                            return sender.send(flags=FINAL)
                        time.sleep(0.005)
                    outputs = [pb.Tensor("word", np.array([word], object)), pb.Tensor("n", np.array([[n, n]], "i4"))]
                    sender.send(pb.InferenceResponse(outputs), FINAL if word == "last" else 0)
                if "last" not in script:
                    sender.send(flags=FINAL)
    """,
}
# These two models hold a request until the file that it names exists, and have room for one more in their queue.
for name, decoupled in ("narrow", False), ("narrow_decoupled", True):
    MODELS[f"{name}/config.pbtxt"] = f"""
        backend: "python" max_batch_size: 1 instance_group {{ kind: KIND_CPU }}
        model_transaction_policy {{ decoupled: {decoupled} }}
        dynamic_batching {{ default_queue_policy {{ max_queue_size: 1 }} }}
        input {{ name: "gate" data_type: TYPE_STRING dims: 1 }}
        output {{ name: "gate" data_type: TYPE_STRING dims: 1 }}
    """
    MODELS[f"{name}/1/model.py"] = f"""
        import os, time, triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                gate = pb.get_input_tensor_by_name(requests[0], "gate")
                while not os.path.exists(gate.as_numpy().item()):
                    time.sleep(0.005)
                response = pb.InferenceResponse([gate])
                if not {decoupled}:
                    return [response]
                requests[0].get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """


@contextlib.contextmanager
def serving(folder):
    """Its URLs by their schemes."""
    ports = dict(zip(("http", "grpc"), real_triton.free_ports(2), strict=True))
    flags = [f"--model-repository={write_files(folder, MODELS)}", f"--backend-directory={real_triton.home()}/backends"]
    flags += [flag for each in ports for flag in (f"--{each}-address=127.0.0.1", f"--{each}-port={ports[each]}")]
    urls = {scheme: f"{scheme}://127.0.0.1:{port}" for scheme, port in ports.items()}
    with real_triton.run(*flags, "--allow-metrics=false", "--exit-timeout-secs=1"):
        for url in urls.values():
            with inferry.Client(url) as client:
                client.wait_until_ready(timeout=120)
        yield urls


@contextlib.contextmanager
def connected(urls, kind):
    with running_loop() as loop, client_of(urls[kind[-4:]], "async" in kind and loop) as client:
        yield client


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("triton")) as urls:
        yield urls


@pytest.fixture(scope="module", params=KINDS)
def client(request, triton):
    with connected(triton, request.param) as client:
        yield client


@pytest.fixture(params=KINDS)
def lone_client(request, tmp_path):
    """With a Triton of its own, for a test that cuts a call short: Triton may crash afterwards."""
    with serving(tmp_path / "models") as urls, connected(urls, request.param) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


def words(chunks):
    return [chunk["word"].item() for chunk in chunks]


def test_it_reads_readiness_and_each_models_description(client):
    assert [client.is_ready(name) for name in ("", "plain", "absent")] == [True, True, False]
    config = client.model("plain").config
    assert (config.version, config.decoupled, config.max_batch_size) == ("1", False, 4)
    inputs = {each.name: (each.datatype, each.shape, each.optional) for each in config.inputs}
    assert inputs == {
        "x": ("FP32", (-1, 2), False),
        "text": ("BYTES", (-1, 1), False),
        "unused": ("BOOL", (-1, 1), True),
    }
    assert client.model("words").config.decoupled


def test_lists_and_strings_get_the_declared_datatypes_and_the_batch_axis(client):
    model = client.model("plain", version=1)
    for got in (model.predict(x=[1, 2], text="aé"), *model.generate(x=np.array([[1.0, 2]]), text=["aé"])):
        assert lists(got) == {"y": [[2, 4]], "upper": [["Aé".encode()]]}
        assert got["y"].dtype == np.float32
    got = model.predict(x=[[1, 2], [3, 4]], text=["a", b"\xff"], unused=None)
    assert lists(got) == {"y": [[2, 4], [6, 8]], "upper": [[b"A"], [b"\xff"]]}


def test_infer_takes_parameters_outputs_and_an_id_for_both_kinds_of_model(client):
    [response] = client.model("plain").infer({"x": [1, 2], "text": "a"}, parameters={"scale": 3}, outputs="y", id="me")
    assert (response.model_name, response.model_version, response.id) == ("plain", "1", "me")
    assert lists(response.outputs) == {"y": [[3, 6]]}
    [response] = client.model("words").infer("a", outputs=["n"], id="me")
    assert (response.model_name, response.model_version, response.id) == ("words", "1", "me")
    np.testing.assert_array_equal(response.outputs.pop("n"), np.zeros((1, 2), "i4"), strict=True)
    assert not response.outputs


@pytest.mark.parametrize("script", ["", "a é", "a last", "last"])
def test_a_stream_is_whole_whether_or_not_its_final_message_has_outputs(client, script):
    assert words(client.model("words").generate(script)) == script.encode().split()


def test_chunks_come_as_they_are_made_and_an_error_after_them(client, gate):
    chunks = client.model("words").infer("a wait fail", parameters={"gate": gate.path})
    assert words([next(chunks).outputs]) == [b"a"]
    gate.open()
    assert words([next(chunks).outputs]) == [b"wait"]
    with pytest.raises(inferry.ModelError, match="as asked"):
        next(chunks)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model("absent"), inferry.NotFound, "absent"),
        (lambda model: model("plain", version=2), inferry.NotFound, "version 2"),
        (lambda model: model("plain").predict(x=[1, 2]), inferry.InvalidInput, "text"),
        (lambda model: model("plain").predict(x=[[1]], text="a"), inferry.InvalidInput, "unexpected shape"),
        (lambda model: model("plain").predict(x=[1, 2] * 5, text=["a"] * 5), inferry.InvalidInput, "batch-size"),
        (lambda model: model("plain").predict(x=[1, 2], text="fail"), inferry.ModelError, "as asked"),
        (lambda model: list(model("words").generate("fail")), inferry.ModelError, "as asked"),
        (lambda model: list(model("words").generate()), inferry.InvalidInput, "expected 1 inputs"),
        (lambda model: list(model("words").infer(["a", "b"])), inferry.InvalidInput, "shape"),
        (lambda model: model("words").predict("a"), inferry.Unsupported, "decoupled"),
        (lambda model: model("words").stream(["a"]), inferry.Unsupported, "no stream method"),
    ],
)
def test_its_errors_get_our_classes(client, call, error, message):
    with pytest.raises(error, match=message):
        call(client.model)


@pytest.mark.parametrize("name", ["narrow", "narrow_decoupled"])
@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_full_queue_may_be_retried_unless_it_is_only_a_text_in_a_stream(triton, gate, scheme, name):
    with inferry.Client(triton[scheme], retries=0) as client, ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(lambda: list(client.model(name).infer(gate.path))) for _ in range(8)]
        try:
            error = next(as_completed(calls, timeout=60)).exception()
        finally:
            gate.open()
    assert type(error) is (Interrupted if (scheme, name) == ("grpc", "narrow_decoupled") else inferry.Unavailable)
    assert "Exceeds maximum queue size" in str(error)


def test_triton_outlives_many_streams_that_fail(triton):
    """With the header `triton_grpc_error`, a few hundred such calls from several threads crash Triton."""
    with inferry.Client(triton["grpc"]) as client, ThreadPoolExecutor(8) as pool:

        def fail(_):
            with pytest.raises(inferry.ModelError, match="as asked"):
                list(client.model("words").generate("fail"))

        list(pool.map(fail, range(3000)))
        assert client.is_ready("words")


def test_a_stream_that_outlasts_its_timeout_raises(lone_client, gate):
    with pytest.raises(inferry.DeadlineExceeded):
        list(lone_client.model("words", timeout=0.2).infer("a wait", parameters={"gate": gate.path}))


@pytest.mark.parametrize("lone_client", ["grpc", "async-grpc"], indirect=True)
def test_closing_a_stream_cancels_its_request(lone_client, gate):
    with lone_client.model("words").infer("a wait", parameters={"gate": gate.path}) as chunks:
        next(chunks)
    wait_for(gate.closed)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_infer_command_calls_both_kinds_of_model(triton, scheme):
    assert run_inferry("infer", triton[scheme], "plain", "x=[1,2]", "text=a", "-o", "upper").stdout == "A\n"
    assert run_inferry("infer", triton[scheme], "words", "script=a b", "-o", "word").stdout == "ab\n"
