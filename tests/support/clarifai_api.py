"""A server for Clarifai's clients, and their messages. Nothing here lets the SDK know any base but that server."""

import contextlib
import os
import socket
from unittest import mock

import grpc
from clarifai_grpc.grpc.api import resources_pb2, service_pb2

from support.server import serve

Response = service_pb2.MultiOutputResponse


@contextlib.contextmanager
def serve_clarifai(*arguments, env=None):
    """Its port is chosen first, so that the SDK in its workers, and here, has it as the default `base`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    base = f"http://127.0.0.1:{port}"
    with (
        mock.patch.dict(os.environ, CLARIFAI_API_BASE=base),
        serve(*arguments, f"--grpc-port={port}", env=env) as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        server.base, server.calls = base, Calls(channel)
        yield server


class Calls:
    """The three inference methods. A request is a message, or any bytes."""

    def __init__(self, channel):
        def method(shape, name):
            return shape(
                f"/clarifai.api.V2/{name}",
                lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
                Response.FromString,
            )

        self.channel = channel
        self.predict = method(channel.unary_unary, "PostModelOutputs")
        self.generate = method(channel.unary_stream, "GenerateModelOutputs")
        self.stream = method(channel.stream_stream, "StreamModelOutputs")


def request(model, *data, **fields):
    inputs = [resources_pb2.Input(id=f"input-{number}", data=each) for number, each in enumerate(data)]
    owner = {"user_id": "me", "app_id": "app"}
    return service_pb2.PostModelOutputsRequest(user_app_id=owner, model_id=model, inputs=inputs, **fields)


def text(raw):
    return {"text": {"raw": raw}}


def typed(method, **arguments):
    data = resources_pb2.Data(parts=[{"id": name, "data": value} for name, value in arguments.items()])
    data.metadata["_method_name"] = method
    return data
