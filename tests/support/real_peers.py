"""Runs the real MLflow and MLServer, and compares what they answer with what Inferry does."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
from typing import NamedTuple

from bench import migrations
from support.server import REPOSITORY, Caller, environment, wait_for


class Difference(NamedTuple):
    """`listed_as` is text of the page that lists the difference. The other two are the statuses, or the answers."""

    listed_as: str
    peer: object
    inferry: object

    def check(self, page, peer, inferry):
        assert self.listed_as in " ".join((REPOSITORY / "docs" / page).read_text().split())
        assert alike(peer, self.peer), peer
        assert alike(inferry, self.inferry), inferry


def alike(one, other):
    """Numbers may differ by the rounding of float32. `...` in `other` stands for anything."""
    if other is ...:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(alike, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6) or (math.isnan(one) and math.isnan(other))
    return type(one) is type(other) and one == other


@contextlib.contextmanager
def running(command, port, ready_path, **variables):
    """Run a program of the peers' environment, and yield a caller once it is ready."""
    programs = migrations.install() / "bin"
    variables = environment(PATH=f"{programs}:{os.environ['PATH']}", MLFLOW_DISABLE_TELEMETRY="true", **variables)
    caller = Caller(f"127.0.0.1:{port}")

    def is_ready():
        assert process.poll() is None, "the peer has ended"
        with contextlib.suppress(OSError):
            return caller.get(ready_path).status == 200

    with tempfile.TemporaryDirectory() as scratch:
        command = [programs / command[0], *map(str, command[1:])]
        process = subprocess.Popen(command, cwd=scratch, env=variables, process_group=0)
        try:
            wait_for(is_ready, "the peer", 170, 0.1)
            yield caller
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
