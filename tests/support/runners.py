"""Runs `inferry runner` as a user does, against a hub on loopback."""

import contextlib
import http.client
import re
import subprocess
import tempfile
from pathlib import Path

from support.server import INFERRY, environment, wait_for

RUNNER_KEY = {"INFERRY_RUNNER_KEY": "test-runner-key"}
REMOTE = 'runtime = "remote"\n'


class RunnerProcess:
    def __init__(self, command, env, log):
        self._log = log
        with log.open("wb") as output:
            variables = environment(**{"XDG_STATE_HOME": str(log.parent), **env})
            self.process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=variables)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def probe(self, name):
        """The status, or `None` once its port has closed."""
        pattern = r"Probes  http://([^/]+)/"
        wait_for(lambda: re.search(pattern, self.output) or self.process.poll() is not None, "the banner", 170)
        found = re.search(pattern, self.output)
        assert found, self.output
        connection = http.client.HTTPConnection(found[1], timeout=120)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", f"/healthz/{name}")
            return connection.getresponse().status
        return None


@contextlib.contextmanager
def running(command, env):
    """It is killed on leaving, which fails if it met a fault of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        runner = RunnerProcess(command, env, Path(scratch, "runner.log"))
        try:
            yield runner
        finally:
            runner.process.kill()
            runner.process.wait()
            print(runner.output[-10_000:])
        faults = re.search("internal error|Exception in callback|Fatal error|never retrieved", runner.output)
        assert faults is None, runner.output[faults.start() :][:5000]


def runner(path, hub, id, *flags, env=RUNNER_KEY):
    """`hub` is `host:port`. This does not wait for the runner to attach."""
    return running([INFERRY, "runner", path, f"--hub={hub}", f"--runner-id={id}", "--health-port=0", *flags], env)
