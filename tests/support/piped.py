"""Runs a command whose standard output and error are pipes that nobody reads until a test does."""

import contextlib
import os
import socket
import subprocess
import threading

from support.server import INFERRY, Caller, environment, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Pipe:
    """With `full`, the very first write to it would block."""

    def __init__(self, full=False):
        self.reader, self.writer = os.pipe()
        self._data = bytearray()
        self._thread = threading.Thread(target=self._read, daemon=True)
        if full:
            os.set_blocking(self.writer, False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(self.writer, b"\n" * 4096)
            os.set_blocking(self.writer, True)

    @property
    def text(self):
        return bytes(self._data).decode()

    def start_reading(self):
        self._thread.start()

    def wait_for_end(self):
        self._thread.join(60)
        assert not self._thread.is_alive()

    def _read(self):
        while piece := os.read(self.reader, 1 << 16):
            self._data += piece


@contextlib.contextmanager
def piped(command, *, full=False, env=None):
    """A process, with its pipes as `out` and `log`."""
    out, log = Pipe(full), Pipe(full)
    process = subprocess.Popen([*map(str, command)], stdout=out.writer, stderr=log.writer, env=environment(**env or {}))
    process.out, process.log = out, log
    for pipe in (out, log):
        os.close(pipe.writer)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        for pipe in (out, log):
            os.close(pipe.reader)


def wait_until_ok(caller, path):
    def is_ok():
        with contextlib.suppress(ConnectionRefusedError):
            return caller.get(path).status == 200

    wait_for(is_ok, path)


@contextlib.contextmanager
def serve_piped(*arguments, full=False):
    """A `Caller` of a ready server, with its `process`."""
    port = free_port()
    with piped([INFERRY, "serve", f"--http-port={port}", f"--grpc-port={port}", *arguments], full=full) as process:
        server = Caller(f"127.0.0.1:{port}")
        server.process, server.grpc = process, server.http
        wait_until_ok(server, "/v2/health/ready")
        yield server
