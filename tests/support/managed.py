"""A server with management on, and a model whose every answer says which files gave it."""

import concurrent.futures
import contextlib
import http.client
import json
import tempfile
import uuid
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from inferry.wire.protobuf import POOL, message_class
from support.server import serve, wait_for, write_files

KEY = "test-admin-key"
ADMIN = {"INFERRY_ADMIN_KEY": KEY}
SERVICE = "inferry.admin.v1.Admin"
ROUTES = {
    "ListModels": "GET /models",
    "GetModel": "GET /models/{name}",
    "CreateModel": "POST /models",
    "DeleteModel": "DELETE /models/{name}",
    "LoadModel": "POST /models/{name}/load",
    "UnloadModel": "POST /models/{name}/unload",
    "ReloadModel": "POST /models/{name}/reload",
    "RollBackModel": "POST /models/{name}/rollback",
    "ConfigureModel": "POST /models/{name}/configure",
    "SetTraffic": "POST /models/{name}/traffic",
    "ListWorkers": "GET /workers",
    "GetWorker": "GET /workers/{id}",
    "StartWorker": "POST /models/{name}/workers",
    "ScaleWorkers": "POST /models/{name}/scale",
    "ReloadWorker": "POST /workers/{id}/reload",
    "StopWorker": "POST /workers/{id}/stop",
}
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "FAILED_PRECONDITION": 424,
}

# Its notes and its gates lie outside the repository, where they would count as the model's files.
_MODEL = """
import os, pathlib, sys, time
from collections.abc import Iterator

import inferry

TAG = {tag!r}
DESK = pathlib.Path(os.environ["TEST_DESK"])
NAME = sys.orig_argv[-1]

def step(what):
    with (DESK / NAME).open("a") as notes:
        notes.write(f"{{TAG}} {{what}}\\n")
    while (DESK / f"{{NAME}} {{what}}").exists():
        time.sleep(0.005)

class Tagged(inferry.Model):
    def load(self):
        step("load")
        if TAG == "broken" or self.settings.get("broken") or (DESK / f"{{NAME}} fail").exists():
            raise OSError("the weights are missing")
        if TAG == "exits":
            os._exit(3)

    def predict(self, word: str, prefix: str = "") -> str:
        step(prefix + word)
        if TAG == "raises":
            raise ValueError(f"cannot take {{word}}")
        if TAG == "refuses" and word != "fine":
            raise inferry.InvalidInput("no longer taken")
        if TAG == "dies":
            os._exit(4)
        return TAG + str(self.settings.get("suffix", ""))

    def generate(self, word: str) -> Iterator[str]:
        yield TAG
        step(word)
        yield TAG

    def stream(self, word: Iterator[str]) -> Iterator[str]:
        for each in word:
            yield f"{{TAG}} {{each}}"

    def close(self):
        step("close")
"""


def source(tag):
    """The tags `broken` and `exits` fail to load, and `raises`, `refuses` and `dies` fail their requests."""
    return _MODEL.format(tag=tag)


class Refused(Exception):
    """Its text starts with the HTTP status, which a gRPC code is turned into."""


def refused(status, message=""):
    return pytest.raises(Refused, match=f"(?s)^{status} .*{message}")


class Site:
    """`transport` is the one that `call` uses."""

    def __init__(self, server, models, desk, stack):
        self.server, self.models, self.desk = server, models, desk
        self.transport = "http"
        self._stack = stack
        self._channel = stack.enter_context(grpc.insecure_channel(server.grpc))
        self._threads = concurrent.futures.ThreadPoolExecutor(16)
        stack.callback(self._threads.shutdown, wait=False)

    def model(self, name=None):
        return Tagged(self, name or f"m{uuid.uuid4().hex[:8]}")

    def call(self, rpc, key=KEY, **fields):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return (self._http if self.transport == "http" else self._grpc)(rpc, fields, headers)

    def later(self, function, *arguments, **keywords):
        return self._threads.submit(function, *arguments, **keywords)

    def send(self, path, body):
        """A POST that the server has read by the time this returns."""
        connection = self._stack.enter_context(contextlib.closing(http.client.HTTPConnection(self.server.http)))
        connection.request("POST", path, json.dumps(body), {"authorization": f"Bearer {KEY}"})
        for _ in range(2):
            assert self.server.get("/v2/health/live").status == 200
        return connection

    def _http(self, rpc, fields, headers):
        method, path = ROUTES[rpc].split()
        body = {name: value for name, value in fields.items() if f"{{{name}}}" not in path}
        reply = self.server.request(method, "/admin/v1" + path.format(**fields), body or None, headers)
        if reply.status != 200:
            raise Refused(f"{reply.status} {reply.error}")
        return reply.json

    def _grpc(self, rpc, fields, headers):
        method = POOL.FindMethodByName(f"{SERVICE}.{rpc}")
        for table, encode in (("settings", json.dumps), ("files", str.encode)):
            if table in fields:
                fields[table] = {name: encode(value) for name, value in fields[table].items()}
        request = message_class(method.input_type.full_name)(**fields).SerializeToString()
        try:
            data = self._channel.unary_unary(f"/{SERVICE}/{rpc}")(request, metadata=list(headers.items()))
        except grpc.RpcError as error:
            raise Refused(f"{_STATUSES.get(error.code().name, error.code())} {error.details()}") from None
        message = message_class(method.output_type.full_name).FromString(data)
        answer = MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        if "settings" in answer:
            answer["settings"] = {name: json.loads(value) for name, value in answer["settings"].items()}
        return answer


class Tagged:
    """One model of a site, which is on disk once it has been written."""

    def __init__(self, site, name):
        self.site, self.name, self.folder = site, name, site.models / name

    def write(self, files=None, **versions):
        """`v2="new"` writes version 2 with the tag `new`."""
        tagged = {f"{version[1:]}/model.py": source(tag) for version, tag in versions.items()}
        write_files(self.folder, {**(files or {}), **tagged})
        return self

    def load(self, **fields):
        self.call("LoadModel", **fields)
        return self

    def call(self, rpc, **fields):
        return self.site.call(rpc, name=self.name, **fields)

    def later(self, rpc, **fields):
        return self.site.later(self.call, rpc, **fields)

    @property
    def report(self):
        return self.call("GetModel")

    @property
    def states(self):
        return [worker["state"] for worker in self.report["workers"]]

    @property
    def processes(self):
        return self.site.server.workers(self.name)

    @property
    def notes(self):
        path = self.site.desk / self.name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def ask(self, word="word"):
        """The answer's tag, or else the status."""
        reply = self.site.server.predict(self.name, [word])
        return reply.json["predictions"][0] if reply.status == 200 else reply.status

    def send(self, word="word"):
        """Returns once the request has been accepted, with a function that waits for what `ask` would give."""
        connection = self.site.send(f"/v1/models/{self.name}:predict", {"instances": [word]})

        def result():
            reply = connection.getresponse()
            return json.load(reply)["predictions"][0] if reply.status == 200 else reply.status

        return result

    def wait_for(self, note, count=1):
        wait_for(lambda: self.notes.count(note) >= count, f"the note {note!r}")

    @contextlib.contextmanager
    def holding(self, step):
        """Inside, the model waits at `load`, `close` or a word. With `fail`, it does not load."""
        (gate := self.site.desk / f"{self.name} {step}").touch()
        try:
            yield
        finally:
            gate.unlink()


@contextlib.contextmanager
def managed(models, *flags, env=ADMIN):
    with tempfile.TemporaryDirectory() as desk, contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(models, *flags, env={**env, "TEST_DESK": desk}))
        server.models = models
        yield Site(server, models, Path(desk), stack)
