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
from bench.workloads import framed

ORIGINALS = servers.MODELS / "originals"
_CALLS = 5


class Features:
    """One GraphPipe request of 128 images, 77 MB, whose answer is 13 MB."""

    name = "features"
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


class Shout:
    """What the SDK sends for `predict(text="hello")`."""

    name = "shout"
    callers = 32
    answers = 1
    grpc_path = "/clarifai.api.V2/PostModelOutputs"
    request = service_pb2.PostModelOutputsRequest(
        model_id=name,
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


def measure_graphpipe(seconds, cores, scratch, figures):
    workload = Features()
    # With a later flatbuffers, the library's answers are corrupt.
    environment = servers.install("graphpipe", ["flatbuffers==1.9", f"numpy=={np.__version__}", "graphpipe==1.0.4"])
    plain = [environment / "bin/python", "-B", ORIGINALS / "serve_graphpipe.py"]
    variables = {"PYTHONPATH": str(servers.MODELS / "inferry")}
    with (
        servers.inferry(workload, cores[0], scratch) as ours,
        servers.serve(plain, servers.answering(workload), cores[0], scratch, variables) as theirs,
    ):
        for call in (workload.on_the_wire, workload.with_the_client):
            times = load.in_turns(
                {"ours": ours, "theirs": theirs},
                lambda server, _, call=call: median(call(server.ports["http"]) for _ in range(_CALLS)),
            )
            figures["graphpipe", call.__name__].append((times["ours"], times["theirs"]))


def measure_clarifai(seconds, cores, scratch, figures):
    workload = Shout()
    sdk = [sys.executable, "-B", ORIGINALS / "serve_clarifai.py"]
    commands = {
        "native": [servers.INFERRY, "serve", servers.MODELS / "inferry/shout.py"],
        "unchanged": [servers.INFERRY, "serve", ORIGINALS / "shout.py"],
        "32 threads": [*sdk, "--threads=32"],
        "1 thread": [*sdk, "--threads=1"],
    }
    variables = {"CLARIFAI_API_BASE": "http://127.0.0.1:1", "LOG_LEVEL": "WARNING"}
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(servers.serve(command, workload.is_up, cores[0], scratch, variables))
            for name, command in commands.items()
        }
        rates = load.rates(running, workload, "grpc", cores[1], seconds, scratch)
    for name in ("native", "unchanged"):
        figures["clarifai", name].append((rates[name], max(rates["32 threads"], rates["1 thread"])))


MEASURES = {"graphpipe": measure_graphpipe, "clarifai": measure_clarifai}


def report(names, figures):
    """Print a table, and say whether every target in it was met."""
    rows = [
        ("graphpipe", "on_the_wire", "GraphPipe, 77 MB, on the wire", 2.0),
        ("graphpipe", "with_the_client", "GraphPipe, 77 MB, with the `graphpipe` client's own work", None),
        ("clarifai", "native", "Clarifai predict, 32 callers", 3.0),
        ("clarifai", "unchanged", "Clarifai predict, 32 callers, the same `ModelClass` file", None),
    ]
    print("\n| Workload | Inferry | The library's server | Times as fast (range) | Target |\n|---|--:|--:|--:|--:|")
    met = True
    for name, kind, title, target in (row for row in rows if row[0] in names):
        pairs, timed = figures[name, kind], name == "graphpipe"
        ratios = [theirs / ours if timed else ours / theirs for ours, theirs in pairs]
        cells = [
            f"{median(each) * 1e3:.0f} ms" if timed else f"{median(each):,.0f}" for each in zip(*pairs, strict=True)
        ]
        met &= target is None or median(ratios) >= target
        print(f"| {title} | {' | '.join(cells)} | {load.spread(ratios)} | {target or ''} |")
    return met
