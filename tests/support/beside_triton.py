"""Serves one repository from real Triton and from Inferry, and asks either through tritonclient, in plain values."""

import contextlib
import dataclasses
import http.client
import json
import queue
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import real_triton
from support.server import REPOSITORY, Reply, serve, wait_for

MODELS = REPOSITORY / "tests/integrations/triton_repository"
_FORWARDED = r"^x-team|^timeout$|^triton_x|^y[[:punct:]]|(?-i)^My\pP"
#: HTTP's statuses under gRPC's names, so that one table serves both.
_STATUSES = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "500": "INTERNAL", "501": "UNIMPLEMENTED"}
_STATUSES |= {"403": "PERMISSION_DENIED", "409": "ALREADY_EXISTS", "503": "UNAVAILABLE"}


@dataclasses.dataclass
class Refused:
    status: str
    message: str = dataclasses.field(default="", compare=False)

    @classmethod
    def of(cls, status, message):
        name = str(status).removeprefix("StatusCode.")
        return cls(_STATUSES.get(name, name), message)


def outcome(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except InferenceServerException as error:
        return Refused.of(error.status(), error.message())


@dataclasses.dataclass
class Side:
    """One of the two servers."""

    folder: Path
    ports: dict[str, int]
    log: Path

    def request(self, method, path, body=None, headers=None, port="http"):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.ports[port], timeout=120)) as connection:
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def metrics(self, pattern):
        lines = self.request("GET", "/metrics", port="metrics").body.decode().splitlines()
        pairs = [line.rpartition(" ") for line in lines if re.match(pattern, line)]
        return {series: float(value) for series, _, value in pairs}

    def pending(self, model):
        return sum(self.metrics(f'nv_inference_pending_request_count{{model="{model}"').values())

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("GET", "/v2/health/ready").status == 200


@contextlib.contextmanager
def _both(scratch, models):
    """Triton's process and the two sides, each with a copy of the repository and with those models loaded."""
    home, free = real_triton.home(), real_triton.free_ports(6)
    sides, flags = [], []
    for folder in (scratch / "triton", scratch / "inferry"):
        shutil.copytree(MODELS, folder / "models")
        ports = {role: free.pop() for role in ("http", "grpc", "metrics")}
        sides.append(Side(folder, ports, folder / "log"))
        flags.append(
            [
                *(f"--model-repository={folder}/models", "--model-control-mode=explicit", "--exit-timeout-secs=1"),
                *(f"--load-model={name}" for name in models),
                *(f"--{role}-address=127.0.0.1" for role in ports),
                *(f"--{role}-port={port}" for role, port in ports.items()),
                *(f"--backend-directory={home}/backends", f"--cache-directory={home}/caches"),
                *("--cache-config=local,size=1048576", "--allow-gpu-metrics=false", f"--log-file={folder}/log"),
                *(f"--trace-config=triton,file={folder}/trace", "--trace-config=level=OFF"),
                *(f"--{role}-header-forward-pattern={_FORWARDED}" for role in ("http", "grpc")),
            ]
        )
    # This Triton is older than the last flag, and always allows it.
    with real_triton.run(*flags[0]) as triton, serve(*flags[1], "--allow-client-shm=true"):
        wait_for(lambda: triton.poll() is not None or all(side.is_ready() for side in sides), "both", 300)
        assert triton.poll() is None, sides[0].log.read_text()
        yield triton, sides


class Pair(contextlib.ExitStack):
    """Triton and Inferry, kept from one comparison to the next for as long as Triton lives."""

    TRIES = 3

    def __init__(self, scratch, models):
        super().__init__()
        self._scratch, self._models = scratch, models
        self.triton = self._sides = None

    def compare(self, check):
        """Call `check` with Triton's side and Inferry's. It is tried again only if Triton crashed and gave no verdict.

        Both then start afresh, so that they have still seen the same requests.
        """
        for tries_left in reversed(range(self.TRIES)):
            if self.triton is None:
                scratch = Path(tempfile.mkdtemp(dir=self._scratch))
                self.triton, self._sides = self.enter_context(_both(scratch, self._models))
            try:
                check(*self._sides)
                return
            except Exception as error:
                if not real_triton.has_crashed(self.triton):
                    raise
                self.triton = None
                self.close()
                if not tries_left:
                    raise
                warnings.warn(f"Triton crashed, so both servers start again: {error!r:.200}", stacklevel=2)


class Caller:
    """For one thread. Whatever it does not have itself is its tritonclient's."""

    def __init__(self, side, protocol):
        self.side, self.protocol = side, protocol
        self.module = getattr(tritonclient, protocol)
        self.client = self.module.InferenceServerClient(f"127.0.0.1:{side.ports[protocol]}")

    def __getattr__(self, name):
        method = getattr(self.client, name)
        return lambda *arguments, **keywords: plain(method(*arguments, **keywords))

    def tensors(self, inputs, **how):
        """Lists are INT32."""
        tensors = []
        for name, value in inputs.items():
            array = value if isinstance(value, np.ndarray) else np.array(value, np.int32)
            tensors.append(self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            tensors[-1].set_data_from_numpy(array, **how)
        return tensors

    def infer(self, model, inputs, outputs=(), classes=0, **more):
        wanted = [self.module.InferRequestedOutput(name, class_count=classes) for name in outputs]
        return answer(self.client.infer(model, self.tensors(inputs), outputs=wanted or None, **more))

    def seen(self, model, inputs, tell="", parameters=None, **more):
        """What the model tells of a call."""
        parameters = {**(parameters or {}), **({"tell": tell} if tell else {})}
        return self.infer(model, inputs, ["seen"], parameters=parameters, **more)["outputs"]["seen"][2][0]

    def stream(self, *requests, headers=None):
        """Every message for those requests, each a model, its inputs and keywords. An error is its text."""
        messages = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: messages.put(error or answer(result)), headers=headers)
        try:
            for model, inputs, more in requests:
                self.client.async_stream_infer(model, self.tensors(inputs), **more)
        finally:
            self.client.stop_stream()
        return [messages.get() for _ in range(messages.qsize())]

    def config(self, model, version=""):
        found = self.get_model_config(model, version)
        config = found.get("config", found)
        config.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)  # It has a case of its own.
        return config

    def listed(self, method, key, *arguments):
        """What is a bare list over HTTP."""
        found = getattr(self, method)(*arguments)
        return found if isinstance(found, list) else found.get(key, [])


def answer(result):
    """Each output is its datatype, its shape and its flat values. `seen` holds JSON."""
    response = plain(result.get_response())
    outputs = {}
    for output in response.pop("outputs", ()):
        array = result.as_numpy(output["name"])
        values = None if array is None else array.ravel().tolist()
        values = list(map(json.loads, values)) if output["name"] == "seen" else values
        outputs[output["name"]] = (output["datatype"], output.get("shape", []), values)
    response.pop("raw_output_contents", None)
    # This Triton adds some to every answer of an ensemble. One case looks at those, and the others need not.
    parameters = {key: each for key, each in response.get("parameters", {}).items() if not key.startswith("sequence_")}
    return {**response, "parameters": parameters, "outputs": outputs}


def plain(value):
    """A protobuf message as a dict of the fields that are set."""
    if hasattr(value, "ListFields"):
        return {field.name: plain(each) for field, each in value.ListFields()}
    if hasattr(value, "items"):
        return {key: plain(each) for key, each in value.items()}
    return value if isinstance(value, str | bytes | int | float | None) else list(map(plain, value))
