"""How a workload's rows travel to each kind of server, and the check of what comes back."""

import contextlib
import http.client
import json
import struct
from collections import Counter
from typing import NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

from bench import traffic
from bench.traffic import Request

_JSON = {"Content-Type": "application/json"}
_HEAD_LENGTH = "Inference-Header-Content-Length"
#: The bytes before each gRPC message, which hold its size.
GRPC_PREFIX_SIZE = 5


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=60)


def post(connection, path, request):
    connection.request("POST", path, request.body + request.tensor, request.headers)
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def post_once(call, port, index):
    with contextlib.closing(connect(port)) as connection:
        return post(connection, call.path_of(index), call.http_request(index))


def grpc_once(call, port, index):
    """Return the messages of the answer."""
    request = call.grpc_request(index)
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        method = channel.unary_stream(call.grpc_path)
        return list(method(request.body + request.tensor, timeout=60, metadata=tuple(request.headers.items())))


class Call:
    """A series of different requests, each known by its index.

    A subclass has `_http`, `_grpc` or both, to make a request. Its `check(protocol, port, index)` fails unless that
    request gets the right answer, and returns the size of the answer.
    """

    #: The number of chunks in each answer.
    answers = 1
    protocols = ("http",)
    #: Whether a turn sends a fixed share of the samples, and not as many as its time allows.
    by_count = False
    api_key = None

    def path_of(self, index):
        return self.path

    def http_request(self, index):
        request = self._http(index)
        return request._replace(headers=request.headers | traffic.proxy_headers(index) | self._authorization())

    def grpc_request(self, index):
        """The body is one message, without its prefix."""
        return Request(traffic.trace_headers(index) | self._authorization(), *self._grpc(index))

    def is_up(self, ports):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return post_once(self, ports["http"], 0).status == 200

    def _authorization(self):
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


class Bare(Call):
    """The row alone, as JSON or as its bytes: the least that a server with no protocol of its own can be sent."""

    path = "/inference"

    def __init__(self, workload):
        self.workload, self.by_count = workload, workload.by_count

    def read(self, reply):
        return np.frombuffer(reply.body, np.float32) if self.workload.binary else json.loads(reply.body)

    def verify(self, answer, index):
        expected = self.workload.expected[index % len(self.workload.expected)]
        np.testing.assert_allclose(np.ravel(answer), np.ravel(expected), atol=1e-5)

    def check(self, protocol, port, index=0):
        reply = post_once(self, port, index)
        assert reply.status == 200, reply
        self.verify(self.read(reply), index)
        return len(reply.body)

    def _row(self, index):
        return self.workload.samples[index % len(self.workload.samples)]

    def _http(self, index):
        row = self._row(index)
        if isinstance(row, str):
            return Request({}, row.encode())
        return Request({}, b"", row.data.cast("B")) if self.workload.binary else _json_request(row.tolist())


class Instances(Bare):
    """Inferry's `/v1` route. A table's row is an object of its cells by column."""

    @property
    def path(self):
        return f"/v1/models/{self.workload.name}:predict"

    def read(self, reply):
        return json.loads(reply.body)["predictions"]

    def _http(self, index):
        row, columns = self._row(index).tolist(), self.workload.columns
        return _json_request({"instances": [dict(zip(columns, row, strict=True)) if columns else row]})


class Invocations(Instances):
    """MLflow's `/invocations`, in the form that its own examples have."""

    path = "/invocations"

    def _http(self, index):
        table = {"columns": list(self.workload.columns), "data": [self._row(index).tolist()]}
        return _json_request({"dataframe_split": table})


class Embeddings(Bare):
    """OpenAI's `/v1/embeddings`, one text a request."""

    path = "/v1/embeddings"

    def read(self, reply):
        return json.loads(reply.body)["data"][0]["embedding"]

    def _http(self, index):
        return _json_request({"model": self.workload.name, "input": self._row(index)})


class Chat(Call):
    """OpenAI's `/v1/chat/completions`, streamed."""

    path = "/v1/chat/completions"

    def __init__(self, model):
        self._model = model

    def stream(self, port, messages, tokens):
        """Return the text, which must have exactly so many tokens."""
        with contextlib.closing(connect(port)) as connection:
            *events, _done = post(connection, self.path, self._request(messages, tokens)).body.split(b"data: ")[1:]
        *chunks, last = map(json.loads, events)
        assert last["usage"]["completion_tokens"] == tokens, last
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    def _http(self, index):
        return self._request([{"role": "user", "content": "Hello"}], 1)

    def _request(self, messages, tokens):
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return _json_request({"model": self._model, "messages": messages, "max_tokens": tokens, **streamed})


class Tensors(Bare):
    """The Open Inference Protocol."""

    protocols = ("http", "grpc")
    grpc_path = "/inference.GRPCInferenceService/ModelInfer"

    def __init__(self, workload, missing=None, api_key=None):
        """`missing` is the value that is sent for a missing number. By default, that is JSON's null."""
        super().__init__(workload)
        self._missing, self.api_key = missing, api_key

    @property
    def path(self):
        return f"/v2/models/{self.workload.name}/infer"

    def read(self, reply):
        if _HEAD_LENGTH in reply.headers:
            return np.frombuffer(reply.body[int(reply.headers[_HEAD_LENGTH]) :], np.float32)
        return json.loads(reply.body)["outputs"][0]["data"]

    def check(self, protocol, port, index=0):
        if protocol == "http":
            return super().check(protocol, port, index)
        [raw] = grpc_once(self, port, index)
        answer = service_pb2.ModelInferResponse.FromString(raw)
        self.verify(np.frombuffer(answer.raw_output_contents[0], triton_to_np_dtype(answer.outputs[0].datatype)), index)
        return GRPC_PREFIX_SIZE + len(raw)

    def _http(self, index):
        row, rest = self._row(index), {"id": traffic.request_id(index)}
        if self.workload.binary:
            rest["parameters"] = {"binary_data_output": True}
        if self.workload.columns:
            return _json_request({"inputs": self._column_tensors(row), **rest})
        if isinstance(row, str):
            tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [row]}
        elif not self.workload.binary:
            tensor = self._tensor() | {"data": row.tolist()}
        else:
            tensor = self._tensor() | {"parameters": {"binary_data_size": row.nbytes}}
            head = json.dumps({"inputs": [tensor], **rest}).encode()
            return Request({_HEAD_LENGTH: str(len(head))}, head, row.data.cast("B"))
        return _json_request({"inputs": [tensor], **rest})

    def _grpc(self, index):
        return self._message(index, self._tensor())

    def _tensor(self):
        return {"name": "x", "datatype": "FP32", "shape": [1, *self._row(0).shape]}

    def _column_tensors(self, row):
        return [
            {"name": name, "datatype": datatype, "shape": [1, 1], "data": [self._missing if cell is None else cell]}
            for (name, datatype), cell in zip(self.workload.columns.items(), row, strict=True)
        ]

    def _message(self, index, tensor, before_values=b""):
        """The last field, `raw_input_contents`, is written here, so that a large tensor need not be copied into it."""
        values = self._row(index).data.cast("B")
        head = service_pb2.ModelInferRequest(
            model_name=self.workload.name, id=traffic.request_id(index), inputs=[tensor]
        )
        tag = head.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
        body = head.SerializeToString() + _varint(tag) + _varint(len(before_values) + len(values)) + before_values
        return (body, values) if self.workload.binary else (body + values,)


class Packed(Tensors):
    """For MLServer, which unpacks a tensor number by number: a bare body over HTTP, and one BYTES value over gRPC."""

    path, _http, read = Bare.path, Bare._http, Bare.read

    def _grpc(self, index):
        tensor = {"name": "x", "datatype": "BYTES", "shape": [1]}
        return self._message(index, tensor, struct.pack("<I", self._row(index).nbytes))


class Tokens(Call):
    """To a model that streams one short text back `answers` times."""

    answers = 100
    protocols = ("http", "grpc")
    path = "/v2/models/tokens/generate_stream"
    grpc_path = "/inference.GRPCInferenceService/ModelStreamInfer"

    def check(self, protocol, port, index=0):
        if protocol == "http":
            body = post_once(self, port, index).body
            texts, size = [json.loads(event)["output"] for event in body.split(b"data: ")[1:]], len(body)
        else:
            raws = grpc_once(self, port, index)
            chunks = map(service_pb2.ModelStreamInferResponse.FromString, raws)
            texts = [chunk.infer_response.raw_output_contents[0][4:].decode() for chunk in chunks]
            size = sum(GRPC_PREFIX_SIZE + len(raw) for raw in raws)
        assert texts == [self._prompt(index)] * self.answers, Counter(texts)
        return size

    def _prompt(self, index):
        return f"{index:05}"

    def _http(self, index):
        return _json_request({"id": traffic.request_id(index), "prompt": self._prompt(index), "count": self.answers})

    def _grpc(self, index):
        inputs = [
            {"name": "prompt", "datatype": "BYTES", "shape": [1]},
            {"name": "count", "datatype": "INT64", "shape": [1]},
        ]
        prompt = self._prompt(index).encode()
        raws = [struct.pack("<I", len(prompt)) + prompt, struct.pack("<q", self.answers)]
        request = service_pb2.ModelInferRequest(
            model_name="tokens", id=traffic.request_id(index), inputs=inputs, raw_input_contents=raws
        )
        return (request.SerializeToString(),)


def _json_request(value):
    return Request(_JSON, json.dumps(value).encode())


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
