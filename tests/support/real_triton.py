"""Runs real Triton. It crashes now and then: after a call is cut short, and while one model calls another."""

import contextlib
import os
import signal
import socket
import subprocess

import psutil

from bench import servers
from support.scripted import is_gone


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def home():
    return servers.triton_home(servers.install_triton())


@contextlib.contextmanager
def run(*flags):
    """Its process, which may not be ready yet."""
    variables = os.environ | servers.triton_variables(servers.install_triton())
    with subprocess.Popen([home() / "bin/tritonserver", *flags], env=variables, process_group=0) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its models' processes may outlive it.


def has_crashed(process):
    """Whether it has died, or one of its models' processes has. A caller may learn of that before the system does."""
    try:
        process.wait(3)
    except subprocess.TimeoutExpired:
        return any(map(is_gone, psutil.Process(process.pid).children()))
    return True
