"""Connections leave file descriptors for workers and files. `faults/resources.py` adds and kills workers meanwhile."""

import contextlib
import resource
import socket

import psutil
import pytest
from support.net import Http1
from support.piped import free_port, piped, wait_until_ok
from support.server import INFERRY, Caller, wait_for, write_files

LIMIT = 128


@pytest.mark.parametrize("role", ["http", "grpc", "metrics"])
def test_silent_connections_to_any_port_leave_room_for_a_reload(tmp_path, role):
    folder = write_files(tmp_path / "m", {"model.py": "def predict(x: int) -> int: return x"})
    ports = {each: free_port() for each in ("http", "grpc", "metrics")}
    command = ["sh", "-c", f'ulimit -n {LIMIT}; exec "$@"', "sh", INFERRY, "serve", folder]
    command += [f"--{each}-port={port}" for each, port in ports.items()]
    with piped(command, env={"INFERRY_ADMIN_KEY": "admin-key"}) as process, contextlib.ExitStack() as stack:
        process.log.start_reading()
        front, server = psutil.Process(process.pid), Caller(f"127.0.0.1:{ports['http']}")
        wait_until_ok(server, "/v2/health/ready")
        assert front.rlimit(resource.RLIMIT_NOFILE) == (LIMIT, LIMIT)
        client = stack.enter_context(Http1(server.port))
        assert client.request("GET", "/v2").status == 200
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", ports[role]), 30)) for _ in range(LIMIT)]
        assert silent[-1].recv(1) == b""
        assert LIMIT / 2 < front.num_fds() < LIMIT - 16

        reply = client.request("POST", "/admin/v1/models/m/reload", b"{}", "Authorization: Bearer admin-key")
        assert reply.status == 200, reply.body
        assert client.request("POST", "/v1/models/m:predict", b'{"instances": [3]}').json == {"predictions": [3]}
        stack.close()
        wait_for(lambda: front.num_fds() < LIMIT / 2, "the connections to close")
        wait_until_ok(server, "/v2")
        assert "the limit on open files (ulimit -n) leaves room for" in process.log.text
        assert "Too many open files" not in process.log.text
