"""The other servers: how each is installed, and started in every setting that might be its best."""

import importlib.metadata
import math
import shutil
import tempfile
from pathlib import Path

from bench import calls, servers

_UVICORN = ["uvicorn[standard]==0.58.0", "httptools==0.9.0"]
_ORJSON = "orjson==3.13.0"
PACKAGES = {
    "mosec": ["mosec==0.9.8", _ORJSON],
    "FastAPI": ["fastapi==0.169.1", *_UVICORN, "uvloop==0.24.0", _ORJSON],
    # It does not start with a later uvloop, and pip finds no OpenTelemetry for it unaided.
    "MLServer": [
        *("mlserver==1.7.1", "fastapi==0.115.14", *_UVICORN, "uvloop==0.21.0", _ORJSON),
        *(f"opentelemetry-{name}==1.37.0" for name in ("sdk", "exporter-otlp-proto-grpc")),
        *(f"opentelemetry-instrumentation-{name}==0.58b0" for name in ("fastapi", "grpc")),
    ],
}
#: What the models run on. The peers get the versions that Inferry has.
LIBRARIES = ("numpy", "scipy", "scikit-learn", "joblib", "pandas", "onnxruntime", "tokenizers")
#: Triton 2.51's Python backend was built for NumPy 1, and with NumPy 2 every request fails. pandas 3.1 needs NumPy 2.
TRITON_LIBRARIES = {"numpy": "numpy==1.26.4", "pandas": "pandas==3.0.6"}
NO_BATCHING = "no batching"


def install():
    """Returns their environments."""
    same = {name: f"{name}=={importlib.metadata.version(name)}" for name in LIBRARIES}
    triton = servers.install_triton((same | TRITON_LIBRARIES).values())
    others = {
        name: servers.install(name.lower(), [*pins, *same.values()], alone=False) for name, pins in PACKAGES.items()
    }
    return {"Triton": triton, **others}


def start(run, workload, launch):
    """Return a running server by peer and setting. `launch` comes from `servers.group`."""
    running = {"Triton": {}, "mosec": {}, "FastAPI": {}, "MLServer": {}}
    call = calls.Tensors(workload, missing=math.nan)  # Triton refuses null in a tensor, but reads NaN.
    for setting, repository in triton_repositories(run, workload).items():
        running["Triton"][setting] = launch(triton(run, repository, call))
    bare = calls.Bare(workload)
    for peer in PACKAGES:
        call, batchings = bare, workload.batchings
        if peer == "MLServer" and workload.name != "image":
            call = calls.Tensors(workload)
        elif peer == "MLServer":
            call, batchings = calls.Packed(workload), ()  # A route of the model's own bypasses the batcher.
        elif peer == "FastAPI":
            batchings = ()
        script = servers.MODELS / f"peers/serve_{peer.lower()}.py"
        for size, wait in [(1, 0), *batchings]:
            wait_ms = max(wait, 1)  # To these two, 0 means the default or no batching.
            command = [install()[peer] / "bin/python", "-B", script, workload.name]
            command += [f"--batch-size={size}", f"--wait-ms={wait_ms}"]
            server = servers.serve(run, command, call, _variables(run))
            running[peer][_setting(size, wait_ms)] = launch(server)
    return running


def triton(run, repository, call):
    environment = install()["Triton"]
    home = servers.triton_home(environment)
    command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={home}/backends"]
    command += ["--allow-metrics=false", "--http-address=127.0.0.1", "--grpc-address=127.0.0.1"]
    command += ["--exit-timeout-secs=2"]  # It would wait for the streams that never end.
    return servers.serve(run, command, call, _variables(run) | servers.triton_variables(environment))


def triton_repositories(run, workload):
    """By setting."""
    row, answer = workload.samples[0], workload.expected[0]
    if workload.columns:
        inputs = [(name, datatype.replace("BYTES", "STRING"), [1]) for name, datatype in workload.columns.items()]
    else:
        inputs = [("text", "STRING", [1]) if isinstance(row, str) else ("x", "FP32", list(row.shape))]
    answer_type = "FP32" if answer.dtype.kind == "f" else "INT64"
    tensors = "".join(
        f'input {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}\n' for name, kind, dims in inputs
    )
    tensors += f'output {{ name: "output" data_type: TYPE_{answer_type} dims: {answer.size} }}\n'
    configs = {NO_BATCHING: "max_batch_size: 1"} | {
        _setting(
            size, wait
        ): f"max_batch_size: {size} dynamic_batching {{ max_queue_delay_microseconds: {wait * 1000} }}"
        for size, wait in workload.batchings
    }
    file = workload.name if workload.name in ("tiny", "image", "pipeline") else "joined"
    return {setting: _repository(run, workload.name, file, tensors + config) for setting, config in configs.items()}


def triton_token_repositories(run):
    config = """
        input { name: "prompt" data_type: TYPE_STRING dims: 1 }
        input { name: "count" data_type: TYPE_INT64 dims: 1 }
        output { name: "output" data_type: TYPE_STRING dims: 1 }
        model_transaction_policy { decoupled: true }
    """
    files = {"a thread a stream": "tokens_threads", "one stream at a time": "tokens_inline"}
    return {setting: _repository(run, "tokens", file, config) for setting, file in files.items()}


def _repository(run, name, file, config):
    folder = Path(tempfile.mkdtemp(dir=run.scratch)) / name
    (folder / "1").mkdir(parents=True)
    shutil.copy(servers.MODELS / "triton" / f"{file}.py", folder / "1/model.py")
    shutil.copy(servers.MODELS / "peers/functions.py", folder / "1")
    (folder / "config.pbtxt").write_text(f'backend: "python" instance_group {{ kind: KIND_CPU }}\n{config}')
    return folder.parent


def waits(setting):
    """Whether a request waits for others to fill its batch. That can only delay a lone client."""
    return " within " in setting


def _setting(size, wait_ms):
    return NO_BATCHING if size == 1 else f"batches of {size}" + (f" within {wait_ms} ms" if wait_ms else "")


def _variables(run):
    """With one thread, as Inferry gives its worker on one core."""
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
    return {"BENCH_FILES": str(run.scratch), "MOSEC_LOG_LEVEL": "warning", **dict.fromkeys(threads, "1")}
