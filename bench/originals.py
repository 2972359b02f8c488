"""GraphPipe and Clarifai, each beside a server made of that protocol's own library."""

import contextlib
import functools
import http.client
import itertools
import sys
import time
from statistics import median

import grpc
import numpy as np
from clarifai_grpc.grpc.api import service_pb2
from graphpipe import convert, remote

from bench import load, servers, traffic
from bench.calls import GRPC_PREFIX_SIZE, Call, grpc_once
from bench.targets import OURS, UNCHANGED_CLASS

ORIGINALS = servers.MODELS / "originals"
_CALLS = 5


class Features(Call):
    """One GraphPipe request of 128 images, 77 MB, whose answer is 13 MB."""

    path = "/graphpipe/features"

    def __init__(self):
        self._random, self._indexes = np.random.default_rng(0), itertools.count()
        images = self._random.random((128, 224, 224, 3), np.float32)
        self._whole_body = bytearray(self._body(images))
        # These are views of the body, so that one change reaches all three.
        start = self._whole_body.index(images[0, 0].tobytes())
        self.images = np.frombuffer(self._whole_body, np.float32, images.size, start).reshape(images.shape)
        self.expected = self.images.reshape(128, -1)[:, : 7 * 7 * 512].reshape(128, 7, 7, 512)
        self._answer = bytearray(b"?") * (self.expected.nbytes + 4096)

    def on_the_wire(self, port):
        """Seconds from the first byte of the body to the last of the answer. The memory for both is there before."""
        self._vary()
        headers = traffic.proxy_headers(next(self._indexes))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            started = time.perf_counter()
            connection.request("POST", self.path, self._whole_body, headers)
            size = connection.getresponse().readinto(self._answer)
            seconds = time.perf_counter() - started
        np.testing.assert_array_equal(convert.deserialize_infer_response(self._answer[:size])[0][0], self.expected)
        self._answer[:size] = bytes(size)
        return seconds

    def with_the_client(self, port):
        """Seconds from an array to an array."""
        self._vary()
        started = time.perf_counter()
        answer = remote.execute(f"http://127.0.0.1:{port}{self.path}", self.images)
        seconds = time.perf_counter() - started
        np.testing.assert_array_equal(answer, self.expected)
        return seconds

    def _vary(self):
        """Give every image a new first row of pixels. Making all 77 MB anew would take longer than the call."""
        self.images[:, 0] = self._random.random((128, 224, 3), np.float32)

    def _http(self, _):
        """A small one, to see whether the server is up."""
        return traffic.Request({}, self._body(self.images[:1]))

    def _body(self, images):
        return bytes(convert.serialize_infer_request(convert.InferReq(input_tensors=[images])))


class Shout(Call):
    """What the SDK sends for `predict(text=...)`."""

    protocols = ("grpc",)
    grpc_path = "/clarifai.api.V2/PostModelOutputs"

    def check(self, protocol, port, index=0):
        [raw] = grpc_once(self, port, index)
        answer = service_pb2.MultiOutputResponse.FromString(raw)
        assert [output.data.parts[0].data.string_value for output in answer.outputs] == [self._text(index).upper()], (
            answer
        )
        return GRPC_PREFIX_SIZE + len(raw)

    def is_up(self, ports):
        with contextlib.suppress(grpc.RpcError, AssertionError):  # Inferry answers while it loads.
            return self.check("grpc", ports["grpc"])

    def _text(self, index):
        return f"hello {index:05}"

    def _grpc(self, index):
        data = {"parts": [{"id": "text", "data": {"string_value": self._text(index)}}]}
        request = service_pb2.PostModelOutputsRequest(
            model_id="shout", inputs=[{"id": traffic.request_id(index), "data": data}]
        )
        request.inputs[0].data.metadata["_method_name"] = "predict"
        return (request.SerializeToString(),)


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
    call = Shout()
    with servers.group() as launch:

        def turn(*command):
            return load.turn(run, launch(servers.serve(run, command, call, variables)), 32, "grpc")

        turns = {
            OURS: turn(servers.INFERRY, "serve", servers.MODELS / "inferry/shout.py"),
            UNCHANGED_CLASS: turn(servers.INFERRY, "serve", ORIGINALS / "shout.py"),
        }
        threads = {"32 threads": turn(*sdk, "--threads=32"), "1 thread": turn(*sdk, "--threads=1")}
        turns["the SDK's server"] = run.best("clarifai", "the SDK's server", threads)
        run.compare("clarifai", turns)
