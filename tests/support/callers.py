"""One word to a model over each protocol, with headers. Each returns once it has any answer, good or bad."""

import contextlib
import struct

import grpc

from inferry.compat.graphpipe.codec import InferRequest, encode_request
from inferry.core.values import from_nested
from support.clarifai_api import Calls, request, text
from support.net import INFER, channel, infer_message, tensor

STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


def message(model, word, name="word", **fields):
    raw = struct.pack("<I", len(word.encode())) + word.encode()
    return infer_message(model, tensor(name, "BYTES", [1]), raws=[raw], **fields)


def v1(server, model, word, headers=None):
    server.post(f"/v1/models/{model}:predict", {"instances": [word]}, headers)


def v2_http(server, model, word, headers=None):
    server.post(f"/v2/models/{model}/infer", {"inputs": [tensor("word", "BYTES", [1], data=[word])]}, headers)


def generate(server, model, word, headers=None):
    server.post(f"/v2/models/{model}/generate", {"word": word}, headers)


def events(server, model, word, headers=None):
    server.post(f"/v2/models/{model}/generate_stream", {"word": word}, headers)


def graphpipe(server, model, word, headers=None):
    body = b"".join(encode_request(InferRequest([from_nested([word])], [], [], "")))
    server.post(f"/graphpipe/{model}", body, headers)


def clarifai_rest(server, model, word, headers=None):
    server.post(f"/v2/models/{model}/outputs", {"inputs": [{"data": text(word)}]}, headers)


def v2_grpc(server, model, word, headers=None):
    with _connected(server) as connection:
        connection.unary_unary(INFER)(message(model, word), metadata=_metadata(headers))


def v2_stream(server, model, word, headers=None):
    with _connected(server) as connection:
        list(connection.stream_stream(STREAM_INFER)(iter([message(model, word)]), metadata=_metadata(headers)))


def clarifai_grpc(server, model, word, headers=None):
    with _connected(server) as connection:
        Calls(connection).predict(request(model, text(word)), metadata=_metadata(headers))


def clarifai_stream(server, model, word, headers=None):
    with _connected(server) as connection:
        list(Calls(connection).stream(iter([request(model, text(word))]), metadata=_metadata(headers)))


CALLERS = [v1, v2_http, generate, events, graphpipe, clarifai_rest, v2_grpc, v2_stream, clarifai_grpc, clarifai_stream]


@contextlib.contextmanager
def _connected(server):
    with channel(server.grpc) as connection, contextlib.suppress(grpc.RpcError):
        yield connection


def _metadata(headers):
    return [(name.lower(), value) for name, value in (headers or {}).items()]
