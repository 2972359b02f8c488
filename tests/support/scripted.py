"""Serves `scripted_model.py`, and sends it requests in an order that a test decides."""

import contextlib
import http.client
import json
import struct
import tempfile
from pathlib import Path

import grpc
import psutil

from inferry.wire.protobuf import message_class
from support.server import serve, wait_for, write_files

MODEL = Path(__file__).with_name("scripted_model.py").read_bytes()

_SERVICE = "/inference.GRPCInferenceService"
_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")


class Scripted:
    """One served copy of the model. `send` and `send_grpc` return once the server has taken or refused the request."""

    def __init__(self, server, folder, stack):
        self.server, self.folder, self.name = server, folder, folder.name
        self._stack = stack
        self._channel = None

    @property
    def channel(self):
        self._channel = self._channel or self._stack.enter_context(grpc.insecure_channel(self.server.grpc))
        return self._channel

    @property
    def ready(self):
        return self.server.get(f"/v2/models/{self.name}/ready").status == 200

    @property
    def worker(self):
        return psutil.Process(self.noted("loads")[-1])

    @property
    def calls(self):
        return self.noted("calls")

    def noted(self, name):
        path = self.folder / f"{name}.tmp"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def touch(self, name):
        (self.folder / f"{name}.tmp").touch()

    def remove(self, name):
        (self.folder / f"{name}.tmp").unlink()

    def ask(self, *words, **parameters):
        return self.begin(*words, **parameters).result()

    def begin(self, *words, **parameters):
        connection = self._stack.enter_context(contextlib.closing(http.client.HTTPConnection(self.server.http)))
        body = json.dumps({"instances": words, "parameters": parameters}).encode()
        connection.request("POST", f"/v1/models/{self.name}:predict", body)
        return _HttpCall(connection)

    def send(self, *words, **parameters):
        call = self.begin(*words, **parameters)
        self.settle()
        return call

    def send_grpc(self, word, deadline=None):
        inputs = [{"name": "word", "datatype": "BYTES", "shape": [1]}]
        raw = struct.pack("<I", len(word)) + word.encode()
        request = _Request(model_name=self.name, inputs=inputs, raw_input_contents=[raw]).SerializeToString()
        self.settle_grpc()
        call = self.channel.unary_unary(f"{_SERVICE}/ModelInfer").future(request, timeout=deadline)
        self.settle_grpc()
        return _GrpcCall(call)

    def hold(self, word="wait"):
        """Occupy a worker until `touch(word)`."""
        call = self.begin(word)
        wait_for(lambda: [word] in self.calls, "the model to start")
        return call

    def settle(self):
        """Two round trips, so that the server has dealt with all that was sent before the first."""
        for _ in range(2):
            assert self.server.get("/v2/health/live").status == 200

    def settle_grpc(self):
        for _ in range(2):
            self.channel.unary_unary(f"{_SERVICE}/ServerLive")(b"")


class _HttpCall:
    def __init__(self, connection):
        self.connection = connection

    def result(self):
        """The status, and the predictions or the error's message."""
        response = self.connection.getresponse()
        self.headers, body = response.headers, json.load(response)
        return response.status, body.get("predictions") or body["error"]

    def leave(self):
        self.connection.close()


class _GrpcCall:
    def __init__(self, future):
        self.leave = future.cancel
        self._future = future

    def result(self):
        """The status's name, and the prediction or the error's message."""
        if error := self._future.exception():
            return error.code().name, error.details()
        return "OK", _Response.FromString(self._future.result()).raw_output_contents[0][4:].decode()


@contextlib.contextmanager
def scripted(settings="", *flags, files=None, wait=True):
    """A server whose model `m` has these settings. `files` are more of the repository's."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        write_files(Path(scratch), {"m/model.py": MODEL, "m/inferry.toml": settings, **(files or {})})
        server = stack.enter_context(serve(scratch, *flags, wait=wait))
        yield Scripted(server, Path(scratch, "m"), stack)


def is_gone(process):
    """An orphan stays a zombie where nothing reaps it, as in a container with no init."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
