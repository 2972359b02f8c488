"""How a workload's rows travel to each kind of server, and the check of what comes back."""

import contextlib
import http.client
import json
import struct
from typing import NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

from bench import traffic

_JSON = {"Content-Type": "application/json"}
_HEAD_LENGTH = "Inference-Header-Content-Length"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=60)


def post(connection, path, body, headers):
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def post_once(call, port, *index):
    """Send the sample with this index, or else the call's usual request."""
    with contextlib.closing(connect(port)) as connection:
        return post(connection, call.path, *call.http_request(*index))


def framed(request):
    return struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString()


class Call:
    """One request that gets one answer."""

    answers = 1
    samples = (None,)
    protocols = ("http",)
    real_traffic = False

    def is_up(self, ports):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return post_once(self, ports["http"]).status == 200


class Bare(Call):
    """The row alone, as JSON or as its bytes: the least that a server with no protocol of its own can be sent."""

    path = "/inference"

    def __init__(self, workload):
        self.workload, self.samples = workload, workload.samples
        self.real_traffic = workload.real_traffic

    def http_request(self, index=0):
        """The body and its headers."""
        body, headers = self._encode(index)
        return body, (headers | traffic.proxy_headers(index) if self.real_traffic else headers)

    def _encode(self, index):
        row = self.samples[index]
        if self.workload.binary:
            return row.encode() if isinstance(row, str) else row.tobytes(), {}
        return json.dumps(row.tolist()).encode(), _JSON

    def read(self, reply):
        return np.frombuffer(reply.body, np.float32) if self.workload.binary else json.loads(reply.body)

    def verify(self, answer, index=0):
        np.testing.assert_allclose(np.ravel(answer), np.ravel(self.workload.expected[index]), atol=1e-5)

    def check(self, protocol, port):
        """Fail unless the very request of the load gets the right answer, and return the size of that."""
        return self.check_sample(port, 0)

    def check_sample(self, port, index):
        """Fail unless this sample gets the right answer over HTTP, and return the size of the answer."""
        reply = post_once(self, port, index)
        assert reply.status == 200, reply
        self.verify(self.read(reply), index)
        return len(reply.body)


class Tensors(Bare):
    """The Open Inference Protocol."""

    protocols = ("http", "grpc")
    grpc_path = "/inference.GRPCInferenceService/ModelInfer"

    def __init__(self, workload, missing=None):
        """`missing` is the value that is sent for a missing number. By default, that is JSON's null."""
        super().__init__(workload)
        self._missing = missing

    @property
    def path(self):
        return f"/v2/models/{self.workload.name}/infer"

    def _encode(self, index):
        row = self.samples[index]
        request = {"parameters": {"binary_data_output": True}} if self.workload.binary else {}
        if self.real_traffic:
            request["id"] = traffic.request_id(index)
        if self.workload.columns:
            return json.dumps({"inputs": self._column_tensors(row), **request}).encode(), _JSON
        if isinstance(row, str):
            tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [row]}
        elif not self.workload.binary:
            tensor = self._tensor() | {"data": row.tolist()}
        else:
            tensor = self._tensor() | {"parameters": {"binary_data_size": row.nbytes}}
            head = json.dumps({"inputs": [tensor], **request}).encode()
            return head + row.tobytes(), {_HEAD_LENGTH: str(len(head))}
        return json.dumps({"inputs": [tensor], **request}).encode(), _JSON

    def grpc_request(self):
        """One framed message."""
        return self._message(self._tensor(), self.samples[0].tobytes())

    def read(self, reply):
        if _HEAD_LENGTH in reply.headers:
            return np.frombuffer(reply.body[int(reply.headers[_HEAD_LENGTH]) :], np.float32)
        return json.loads(reply.body)["outputs"][0]["data"]

    def check(self, protocol, port):
        if protocol == "http":
            return super().check(protocol, port)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            raw = channel.unary_unary(self.grpc_path)(self.grpc_request()[5:], timeout=60)
        answer = service_pb2.ModelInferResponse.FromString(raw)
        self.verify(np.frombuffer(answer.raw_output_contents[0], triton_to_np_dtype(answer.outputs[0].datatype)))
        return 5 + len(raw)

    def _tensor(self):
        return {"name": "x", "datatype": "FP32", "shape": [1, *self.samples[0].shape]}

    def _column_tensors(self, row):
        return [
            {"name": name, "datatype": datatype, "shape": [1, 1], "data": [self._missing if cell is None else cell]}
            for (name, datatype), cell in zip(self.workload.columns.items(), row, strict=True)
        ]

    def _message(self, tensor, raw):
        name = self.workload.name
        return framed(service_pb2.ModelInferRequest(model_name=name, inputs=[tensor], raw_input_contents=[raw]))


class Packed(Tensors):
    """For MLServer, which unpacks a tensor number by number: a bare body over HTTP, and one BYTES value over gRPC."""

    path, _encode, read = Bare.path, Bare._encode, Bare.read

    def grpc_request(self):
        raw = self.samples[0].tobytes()
        return self._message({"name": "x", "datatype": "BYTES", "shape": [1]}, struct.pack("<I", len(raw)) + raw)


class Tokens(Call):
    """To a model that streams one short text back `answers` times."""

    answers = 100
    protocols = ("http", "grpc")
    path = "/v2/models/tokens/generate_stream"
    grpc_path = "/inference.GRPCInferenceService/ModelStreamInfer"

    def http_request(self):
        return json.dumps({"prompt": "token", "count": self.answers}).encode(), _JSON

    def grpc_request(self):
        inputs = [
            {"name": "prompt", "datatype": "BYTES", "shape": [1]},
            {"name": "count", "datatype": "INT64", "shape": [1]},
        ]
        raws = [struct.pack("<I", 5) + b"token", struct.pack("<q", self.answers)]
        return framed(service_pb2.ModelInferRequest(model_name="tokens", inputs=inputs, raw_input_contents=raws))

    def check(self, protocol, port):
        """Fail unless every chunk comes, and return the size of them all."""
        if protocol == "http":
            body = post_once(self, port).body
            assert [json.loads(event)["output"] for event in body.split(b"data: ")[1:]] == ["token"] * self.answers
            return len(body)
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            raws = list(channel.stream_stream(self.grpc_path)(iter([self.grpc_request()[5:]]), timeout=60))
        chunks = map(service_pb2.ModelStreamInferResponse.FromString, raws)
        assert [chunk.infer_response.raw_output_contents[0][4:] for chunk in chunks] == [b"token"] * self.answers
        return sum(5 + len(raw) for raw in raws)
