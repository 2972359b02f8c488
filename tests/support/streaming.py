"""Serves `streaming_model.py`, and calls it one chunk or one piece at a time."""

import contextlib
import http.client
import json
import struct
import tempfile
import uuid
from pathlib import Path

from inferry.wire.protobuf import message_class
from support.net import GRPC, Http2, Request, connect, framed
from support.server import serve, wait_for, write_files

_MODEL = Path(__file__).with_name("streaming_model.py").read_text()
STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"
StreamResponse = message_class("inference.ModelStreamInferResponse")
_KINDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def unique(word="tag"):
    return f"{word}-{uuid.uuid4().hex[:8]}"


def streaming(name, kind, settings=""):
    """The files of a model that is one of the classes of `streaming_model.py`."""
    source = f"{_MODEL}\n\nclass Chosen({kind}, inferry.Model): ...\n"
    return {f"{name}/model.py": source, f"{name}/inferry.toml": settings}


def message(model, word=None, id="", **parameters):
    inputs = [] if word is None else [{"name": "word", "datatype": "BYTES", "shape": [1]}]
    raws = [] if word is None else [struct.pack("<I", len(word)) + word.encode()]
    values = {name: {_KINDS[type(value)]: value} for name, value in parameters.items()}
    request = Request(model_name=model, id=id, inputs=inputs, raw_input_contents=raws, parameters=values)
    return framed(request.SerializeToString())


class Served:
    """One model of a server. What it opens is closed with `stack`."""

    def __init__(self, server, name, stack):
        self.server, self.name, self.folder, self._stack = server, name, server.models / name, stack

    @property
    def notes(self):
        path = self.folder / "notes.log"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    @property
    def pid(self):
        return self.predict("pid").result()[1]

    def wait_for(self, note, count=1):
        wait_for(lambda: self.notes.count(note) >= count, f"the note {note!r}")

    def touch(self, name):
        (self.folder / name).touch()

    def settle(self):
        """Two round trips, so that the server has dealt with all that was sent before the first."""
        for _ in range(2):
            assert self.server.get("/v2/health/live").status == 200

    def predict(self, word, **keys):
        return self._post("generate", {"word": word, "method": "predict", **keys})

    def generate(self, word, **keys):
        return self._post("generate_stream", {"word": word, **keys})

    def stream(self, *words, headers=(), **parameters):
        """A call to the `stream` method, whose later pieces go to `feed`."""
        call = self.converse(*headers)
        call.send(None, method="stream", sequence_id=1, **parameters)
        call.feed(*words)
        return call

    def converse(self, *headers):
        return Conversation(self._stack.enter_context(Http2(self.server.port)), self.name, headers)

    def _post(self, route, body):
        connection = self._stack.enter_context(contextlib.closing(http.client.HTTPConnection(self.server.http)))
        connection.sock = connect(self.server.port)
        connection.request("POST", f"/v2/models/{self.name}/{route}", json.dumps(body).encode())
        return self._stack.enter_context(contextlib.closing(Events(connection)))


class Events:
    """An HTTP call, read only when asked."""

    def __init__(self, connection):
        self._connection, self._response = connection, None

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    def result(self):
        """The status, and the output or the error's message, of an answer that is not a stream."""
        body = json.load(self.response)
        return self.response.status, body.get("output", body.get("error"))

    def read(self):
        """The next chunk, an error's message after `error: `, or `None` at the end."""
        assert self.response.status == 200, self.result()
        if not (line := self.response.readline()):
            return None
        assert (line[:6], self.response.readline()) == (b"data: ", b"\n")
        event = json.loads(line[6:])
        return event["output"] if "output" in event else f"error: {event['error']}"

    def rest(self):
        return list(iter(self.read, None))

    def close(self):
        if self._response is not None:
            self._response.close()
        self._connection.close()


class Conversation:
    """A ModelStreamInfer call, read only when asked."""

    def __init__(self, client, model, headers):
        self.client, self._model = client, model
        self.call = client.open(STREAM_INFER, [*GRPC, *headers])

    @property
    def status(self):
        return int(self.call.headers["grpc-status"])

    def send(self, word, **more):
        self.client.send(self.call, message(self._model, word, **more))

    def feed(self, *words, sequence_id=1):
        self.client.send(self.call, b"".join(message(self._model, word, sequence_id=sequence_id) for word in words))

    def end(self):
        self.client.send(self.call, b"", end=True)
        return self

    def read(self):
        """As `Events.read`."""
        body, call = self.call.body, self.call
        self.client.until(lambda: len(body) >= 5 + int.from_bytes(body[1:5]) or call.ended or call.reset is not None)
        if not body:
            return None
        end = 5 + int.from_bytes(body[1:5])
        answer = StreamResponse.FromString(bytes(body[5:end]))
        del body[:end]
        if answer.error_message:
            return f"error: {answer.error_message}"
        return answer.infer_response.raw_output_contents[0][4:].decode()

    def rest(self):
        return list(iter(self.read, None))

    def close(self):
        self.client.frames.reset_stream(self.call.id)
        self.client.flush()


@contextlib.contextmanager
def serve_files(files):
    with tempfile.TemporaryDirectory() as scratch, serve(write_files(Path(scratch), files)) as server:
        server.models = Path(scratch)
        yield server


@contextlib.contextmanager
def models_of(server):
    """A function from a model's name to its `Served`."""
    with contextlib.ExitStack() as stack:
        yield lambda name: Served(server, name, stack)
