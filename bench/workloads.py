"""What is sent, and what must come back."""

import contextlib
import dataclasses
import http.client
import json
import math
import struct

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model that returns the first `kept` values of one FP32 row."""

    name: str
    dims: tuple[int, ...]
    kept: int
    callers: int
    binary: bool

    grpc_path = "/inference.GRPCInferenceService/ModelInfer"
    answers = 1

    @property
    def path(self):
        return f"/v2/models/{self.name}/infer"

    @property
    def triton_settings(self):
        """Each setting's model file and configuration. The benchmark reports the one that does better."""
        config = f"""
            max_batch_size: 64
            input {{ name: "x" data_type: TYPE_FP32 dims: {list(self.dims)} }}
            output {{ name: "output" data_type: TYPE_FP32 dims: {self.kept} }}
        """
        return {"batching": (self.name, config + "dynamic_batching {}"), "no batching": (self.name, config)}

    @property
    def row(self):
        return np.random.default_rng(0).random((1, *self.dims), np.float32)

    def http_request(self):
        """The body and its headers."""
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, *self.dims]}
        if not self.binary:
            body = json.dumps({"inputs": [{**tensor, "data": self.row.ravel().tolist()}]}).encode()
            return body, {"Content-Type": "application/json"}
        tensor["parameters"] = {"binary_data_size": 4 * math.prod(self.dims)}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        return head + self.row.tobytes(), {"Inference-Header-Content-Length": str(len(head))}

    def grpc_request(self):
        """One framed message."""
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, *self.dims]}
        request = service_pb2.ModelInferRequest(
            model_name=self.name, inputs=[tensor], raw_input_contents=[self.row.tobytes()]
        )
        return framed(request)

    def check(self, protocol, port):
        """Fail unless the real client gets the right answer. Over gRPC, return the size of a framed one."""
        module = tritonclient.grpc if protocol == "grpc" else tritonclient.http
        tensor = module.InferInput("x", [1, *self.dims], "FP32")
        tensor.set_data_from_numpy(self.row)
        with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
            result = client.infer(self.name, [tensor])
        np.testing.assert_array_equal(result.as_numpy("output"), self.row.reshape(1, -1)[:, : self.kept])
        return 5 + result.get_response().ByteSize() if protocol == "grpc" else None


class Tokens:
    """A model that streams one short text back `answers` times."""

    name = "tokens"
    callers = 100
    answers = 100
    path = "/v2/models/tokens/generate_stream"
    grpc_path = "/inference.GRPCInferenceService/ModelStreamInfer"

    @property
    def triton_settings(self):
        config = """
            input { name: "prompt" data_type: TYPE_STRING dims: 1 }
            input { name: "count" data_type: TYPE_INT64 dims: 1 }
            output { name: "output" data_type: TYPE_STRING dims: 1 }
            model_transaction_policy { decoupled: true }
        """
        return {"a thread a stream": ("tokens_threads", config), "one stream at a time": ("tokens_inline", config)}

    def http_request(self):
        return json.dumps({"prompt": "token", "count": self.answers}).encode(), {"Content-Type": "application/json"}

    def grpc_request(self):
        inputs = [
            {"name": "prompt", "datatype": "BYTES", "shape": [1]},
            {"name": "count", "datatype": "INT64", "shape": [1]},
        ]
        raws = [struct.pack("<I", 5) + b"token", struct.pack("<q", self.answers)]
        return framed(service_pb2.ModelInferRequest(model_name=self.name, inputs=inputs, raw_input_contents=raws))

    def check(self, protocol, port):
        """Fail unless every chunk comes, and return the size of them all."""
        if protocol == "http":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request("POST", self.path, *self.http_request())
                body = connection.getresponse().read()
            assert [json.loads(event)["output"] for event in body.split(b"data: ")[1:]] == ["token"] * self.answers
            return len(body)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            request = service_pb2.ModelInferRequest.FromString(self.grpc_request()[5:])
            chunks = list(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), 60))
        assert [chunk.infer_response.raw_output_contents[0][4:] for chunk in chunks] == [b"token"] * self.answers
        return sum(5 + chunk.ByteSize() for chunk in chunks)


def framed(request):
    return struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString()


TOKENS = Tokens()
TINY = Workload("tiny", (16,), kept=16, callers=64, binary=False)
IMAGE = Workload("image", (3, 224, 224), kept=1000, callers=8, binary=True)
