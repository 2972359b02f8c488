"""What is sent, and what must come back."""

import dataclasses
import json
import math
import struct

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model that returns the first `kept` values of one FP32 row."""

    name: str
    dims: tuple[int, ...]
    kept: int
    callers: int
    binary: bool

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
        return struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString()

    def check(self, protocol, port):
        """Fail unless the real client gets the right answer. Over gRPC, return the size of a framed one."""
        module = tritonclient.grpc if protocol == "grpc" else tritonclient.http
        tensor = module.InferInput("x", [1, *self.dims], "FP32")
        tensor.set_data_from_numpy(self.row)
        with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
            result = client.infer(self.name, [tensor])
        np.testing.assert_array_equal(result.as_numpy("output"), self.row.reshape(1, -1)[:, : self.kept])
        return 5 + result.get_response().ByteSize() if protocol == "grpc" else None


TINY = Workload("tiny", (16,), kept=16, callers=64, binary=False)
IMAGE = Workload("image", (3, 224, 224), kept=1000, callers=8, binary=True)
