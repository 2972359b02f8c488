"""GraphPipe and Clarifai, each beside a server made of that protocol's own library."""

import contextlib
import functools
import http.client
import sys
import time
from statistics import median

import grpc
import numpy as np
from clarifai_grpc.grpc.api import service_pb2
from graphpipe import convert, remote

from bench import load, servers
from bench.calls import Call, framed
from bench.targets import OURS, UNCHANGED_CLASS

ORIGINALS = servers.MODELS / "originals"
_CALLS = 5


class Features(Call):
    """One GraphPipe request of 128 images, 77 MB, whose answer is 13 MB."""

    path = "/graphpipe/features"

    def __init__(self):
        self.images = np.random.default_rng(0).random((128, 224, 224, 3), np.float32)
        self.expected = self.images.reshape(128, -1)[:, : 7 * 7 * 512].reshape(128, 7, 7, 512)
        self._answer = bytearray(b"?") * (self.expected.nbytes + 4096)

    def http_request(self):
        """A small one, to see whether the server is up."""
        return self._body(self.images[:1]), {}

    def on_the_wire(self, port):
        """Seconds from the first byte of the body to the last of the answer. The memory for both is there before."""
        body = self._whole_body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            started = time.perf_counter()
            connection.request("POST", self.path, body)
            size = connection.getresponse().readinto(self._answer)
            seconds = time.perf_counter() - started
        np.testing.assert_array_equal(convert.deserialize_infer_response(self._answer[:size])[0][0], self.expected)
        self._answer[:size] = bytes(size)
        return seconds

    def with_the_client(self, port):
        """Seconds from an array to an array."""
        started = time.perf_counter()
        answer = remote.execute(f"http://127.0.0.1:{port}{self.path}", self.images)
        seconds = time.perf_counter() - started
        np.testing.assert_array_equal(answer, self.expected)
        return seconds

    @functools.cached_property
    def _whole_body(self):
        return self._body(self.images)

    def _body(self, images):
        return bytes(convert.serialize_infer_request(convert.InferReq(input_tensors=[images])))


class Shout(Call):
    """What the SDK sends for `predict(text="hello")`."""

    grpc_path = "/clarifai.api.V2/PostModelOutputs"
    request = service_pb2.PostModelOutputsRequest(
        model_id="shout",
        inputs=[{"data": {"parts": [{"id": "text", "data": {"string_value": "hello"}}]}}],
    )
    request.inputs[0].data.metadata["_method_name"] = "predict"

    def grpc_request(self):
        return framed(self.request)

    def check(self, protocol, port):
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            raw = channel.unary_unary(self.grpc_path)(self.request.SerializeToString(), timeout=60)
        answer = service_pb2.MultiOutputResponse.FromString(raw)
        assert [output.data.parts[0].data.string_value for output in answer.outputs] == ["HELLO"], answer
        return len(framed(answer))

    def is_up(self, ports):
        with contextlib.suppress(grpc.RpcError, AssertionError):  # Inferry answers while it loads.
            return self.check("grpc", ports["grpc"])


def graphpipe(run):
    call = Features()
    # With a later flatbuffers, the library's answers are corrupt.
    environment = servers.install("graphpipe", ["flatbuffers==1.9", f"numpy=={np.__version__}", "graphpipe==1.0.4"])
    plain = [environment / "bin/python", "-B", ORIGINALS / "serve_graphpipe.py"]

    def take(timed, server, _):
        return {"ms": median(timed(server.ports["http"]) for _ in range(_CALLS)) * 1e3}

    with (
        servers.inferry(run, call, servers.MODELS / "inferry/features.py") as ours,
        servers.serve(run, plain, call, {"PYTHONPATH": str(servers.MODELS / "inferry")}) as theirs,
    ):
        for timed in (call.on_the_wire, call.with_the_client):
            running = {OURS: ours, "the library's server": theirs}
            turns = {name: functools.partial(take, timed, server) for name, server in running.items()}
            run.compare(f"graphpipe, {timed.__name__}", turns, "ms")


def clarifai(run):
    sdk = [sys.executable, "-B", ORIGINALS / "serve_clarifai.py"]
    variables = {"CLARIFAI_API_BASE": "http://127.0.0.1:1", "LOG_LEVEL": "WARNING"}
    with contextlib.ExitStack() as stack:

        def turn(*command):
            return load.turn(run, stack.enter_context(servers.serve(run, command, Shout(), variables)), 32, "grpc")

        turns = {
            OURS: turn(servers.INFERRY, "serve", servers.MODELS / "inferry/shout.py"),
            UNCHANGED_CLASS: turn(servers.INFERRY, "serve", ORIGINALS / "shout.py"),
        }
        threads = {"32 threads": turn(*sdk, "--threads=32"), "1 thread": turn(*sdk, "--threads=1")}
        turns["the SDK's server"] = run.best("clarifai", "the SDK's server", threads)
        run.compare("clarifai", turns)
