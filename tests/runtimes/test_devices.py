"""The `device` setting and `--device`. No test here needs a GPU, and those that a machine has are hidden."""

import types

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from support.server import run_inferry, serve, write_files

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec, Settings
from inferry.core.values import from_array
from inferry.repository.settings_file import read_settings
from inferry.runtimes import devices, onnx_session
from inferry.runtimes.onnx import load

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
MODEL = """
    import os
    import inferry

    class Where(inferry.Model):
        def load(self):
            (self.directory / f"{os.getpid()}.{self.device}").touch()

        def predict(self, x: int) -> str:
            return self.device
"""
GRAPH = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
).SerializeToString()


def spec(device, index=0, file=""):
    return ModelSpec("m", "1", "onnx", str(file), None, Settings(device=device), worker_index=index)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)


@pytest.fixture
def graph(tmp_path):
    return write_files(tmp_path, {"net.onnx": GRAPH}) / "net.onnx"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {
        **{f"{name}/model.py": MODEL for name in ("unset", "own", "listed", "missing")},
        "own/inferry.toml": 'device = "cpu"',
        "listed/inferry.toml": 'workers = 3\ndevice = ["cpu", "mps"]',
        "missing/inferry.toml": 'device = "cuda:1"',
        "net.onnx": GRAPH,
        "net.toml": 'device = "cuda"',
    }
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--device=mps", env=NO_GPU) as server:  # To a Python model, it is only a name.
        yield server


def test_the_flag_is_for_models_whose_settings_name_no_device(server):
    assert [server.predict(name, [1]).json["predictions"] for name in ("unset", "own")] == [["mps"], ["cpu"]]


def test_a_list_goes_to_the_workers_in_turn(server, folder):
    assert sorted(file.suffix for file in folder.glob("listed/[0-9]*")) == [".cpu", ".cpu", ".mps"]


@pytest.mark.parametrize(("name", "device"), [("missing", "cuda:1"), ("net", "cuda")])
def test_a_missing_gpu_fails_the_load_with_its_cause(server, name, device):
    reply = server.predict(name, [1])
    assert reply.status == 503
    assert f"device is '{device}', but this process can see 0 NVIDIA GPUs" in reply.error


def test_an_unknown_device_stops_the_server_from_starting(folder):
    result = run_inferry("serve", folder, "--http-port=0", "--grpc-port=0", env={"INFERRY_DEVICE": "gpu"})
    assert result.returncode != 0
    assert "expected cpu, mps, cuda or cuda:N, got 'gpu'" in result.stderr


@pytest.mark.parametrize("value", ['"gpu"', '"cuda:"', '"cuda:-1"', '"cpu\\n"', "0", "[]", '["cpu", "tpu"]'])
def test_an_unknown_device_in_the_settings_is_refused_by_its_key(tmp_path, value):
    with pytest.raises(LoadError, match=r"inferry\.toml: device(\[1\])?: Expected (?!.*regex)"):
        read_settings(write_files(tmp_path, {"inferry.toml": f"device = {value}"}) / "inferry.toml")


@pytest.mark.parametrize(
    ("setting", "given"),
    [
        (None, ["cpu", "cpu", "cpu"]),
        ("cuda", ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", ["cuda:1", "cuda:1", "cuda:1"]),
        (["cuda:1", "cpu"], ["cuda:1", "cpu", "cuda:1"]),
    ],
)
def test_a_plain_cuda_spreads_the_workers_and_a_numbered_one_does_not(two_gpus, setting, given):
    assert [devices.device_of(spec(setting, index)) for index in range(3)] == given


def test_a_gpu_beyond_the_last_is_refused(two_gpus):
    with pytest.raises(LoadError, match="'cuda:2', but this process can see 2 NVIDIA GPUs"):
        devices.device_of(spec("cuda:2"))


def test_onnx_runtime_built_for_the_cpu_is_refused_a_gpu_with_advice(two_gpus, graph, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(LoadError, match="it needs onnxruntime-gpu"):
        load(spec("cuda", file=graph))


def test_onnx_runtime_is_asked_for_the_workers_gpu_and_may_not_fall_back_to_the_cpu(two_gpus, graph, monkeypatch):
    asked = []

    def session(file, options, providers, **more):
        asked.extend(providers)
        return types.SimpleNamespace(get_providers=lambda: ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(LoadError, match="no working CUDAExecutionProvider"):
        load(spec("cuda", 1, graph))
    assert asked == [("CUDAExecutionProvider", {"device_id": "1"})]


@pytest.fixture
def other_provider(monkeypatch):
    """Make `mps` select a real provider other than the CPU's, which every published build of ONNX Runtime has."""
    name = next(name for name in onnxruntime.get_available_providers() if name != "CPUExecutionProvider")
    monkeypatch.setitem(onnx_session._PROVIDERS, "mps", name)
    return name


def test_operators_that_stay_on_the_cpu_are_named_in_a_warning(other_provider, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["ai.onnx.ml": 1]> '
        "g (float[N] x) => (float[N] y) { y = ai.onnx.ml.Binarizer(x) }"
    )
    file = write_files(tmp_path, {"net.onnx": model.SerializeToString()}) / "net.onnx"
    with pytest.warns(
        UserWarning, match=f"m runs entirely on the CPU, because {other_provider} did not take Binarizer"
    ):
        load(spec("mps", file=file))


def test_a_provider_that_fails_at_load_reports_its_cause_and_is_not_retried_on_the_cpu(
    other_provider, graph, monkeypatch
):
    attempts = []

    def create(session, providers, *more):
        attempts.append(providers)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", create)
    with pytest.raises(LoadError, match=f"no working {other_provider}: out of memory"):
        load(spec("mps", file=graph))
    assert attempts == [[(other_provider, {})]]


@pytest.mark.filterwarnings("ignore:m runs .* on the CPU")
def test_a_provider_that_fails_in_a_run_fails_the_request_and_keeps_its_session(other_provider, graph, monkeypatch):
    state = onnxruntime.capi.onnxruntime_pybind11_state
    runtime = load(spec("mps", file=graph))

    def fail(*arguments):
        raise state.EPFail("the device was lost")

    monkeypatch.setattr(state.InferenceSession, "run", fail)
    with pytest.raises(state.EPFail, match="the device was lost"):
        runtime.run("predict", {"x": from_array(np.ones(1, np.float32))}, {}, ["y"], 1)
    assert other_provider in runtime._session.get_providers()
