"""Runs `inferry serve` as a user does, in a process of its own, on free loopback ports."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
INFERRY = str(Path(sys.executable).with_name("inferry"))
_COMMANDS = {
    "listener": [INFERRY, "serve", "--http-port=0", "--grpc-port=0"],
    "asgi": [sys.executable, "-P", str(Path(__file__).with_name("asgi_host.py"))],
}
#: What answers HTTP: our own listener, or uvicorn with `AsyncServer.asgi()`. For a fixture's `params`.
FRONTS = [*_COMMANDS]


def wait_for(condition, what="the condition", timeout=60, pause=0.01):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return value


def children_running(pid, word, last=None):
    """The live children whose command has `word`, and ends with `last` if that is given."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):  # A child may end while it is being read.
            command = child.cmdline()
            if word in command and last in (None, command[-1]):
                found.append(child)
    return found


def write_files(folder, files):
    """Write {relative path: text or bytes} under `folder`, and return it. Text is dedented."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
    return folder


def environment(**variables):
    """The tests' own, without any settings of Inferry's or any proxy that it may hold for loopback."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("INFERRY_")}
    return {**kept, "no_proxy": "127.0.0.1,localhost", **variables}


def run_inferry(*arguments, env=None, timeout=120):
    """Run a command that is expected to end by itself."""
    command = [INFERRY, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(**env or {}), timeout=timeout, check=False
    )


@dataclasses.dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]


class Caller:
    """Calls whatever listens at `http`, which is `host:port`."""

    def __init__(self, http):
        self.http = http

    @property
    def port(self):
        return int(self.http.rpartition(":")[2])

    def request(self, method, path, body=None, headers=None):
        """One request on a new connection. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=120)) as connection:
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def predict(self, model, instances, **more):
        return self.post(f"/v1/models/{model}:predict", {"instances": instances, **more})


class ServerProcess(Caller):
    """`http` and `grpc` are `host:port`. `output` is all that it has printed, on either stream."""

    def __init__(self, arguments, env, log, front="listener"):
        self._log, self.front = log, front
        command = [*_COMMANDS[front], *map(str, arguments)]
        with log.open("wb") as output:
            variables = environment(**{"XDG_STATE_HOME": str(log.parent), **env})
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def http2_port(self):
        """Uvicorn speaks only HTTP/1."""
        return self.port if self.front == "listener" else int(self.grpc.rpartition(":")[2])

    def wait_until_started(self):
        pattern = r"HTTP  https?://(\S+)\n  gRPC  grpcs?://(\S+)\n"
        wait_for(lambda: re.search(pattern, self.output) or self.process.poll() is not None, "the banner", 170)
        assert self.process.poll() is None, self.output
        self.http, self.grpc = re.search(pattern, self.output).groups()

    def workers(self, model=None):
        """The live worker processes, of one model or of all."""
        return children_running(self.process.pid, "inferry.workers.child", last=model)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self.process.wait()


@contextlib.contextmanager
def serve(*arguments, env=None, wait=True, front="listener"):
    """A running server. Leaving fails if it met a fault of its own, whatever the test looked at."""
    with tempfile.TemporaryDirectory() as scratch:
        server = ServerProcess(arguments, env or {}, Path(scratch, "server.log"), front)
        try:
            if wait:
                server.wait_until_started()
            yield server
        finally:
            server.stop()
            print(server.output[-20_000:])
        faults = re.search(
            "internal error|Exception in callback|Exception in ASGI|Fatal error|never retrieved", server.output
        )
        assert faults is None, server.output[faults.start() :][:5000]


@contextlib.contextmanager
def under_uvicorn(app, **settings):
    """A `Caller` of an ASGI app that runs on a thread of this process."""
    import uvicorn

    host = uvicorn.Server(uvicorn.Config(app, lifespan="on", log_config=None, access_log=False, **settings))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=host.run, args=([listening],), daemon=True)
        caller = Caller(f"127.0.0.1:{listening.getsockname()[1]}")
        thread.start()
        try:
            wait_for(lambda: host.started or not thread.is_alive(), "uvicorn")
            assert host.started
            yield caller
        finally:
            host.should_exit = True
            thread.join()
