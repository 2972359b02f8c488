"""Serving goes on, and the process still exits, when nobody reads standard output or standard error."""

import json
import re
import sys

import pytest
from support.piped import free_port, piped, serve_piped, wait_until_ok
from support.server import INFERRY, Caller, wait_for, write_files

MODEL = """
    import os, sys

    def predict(lines: int) -> int:
        for _ in range(lines):
            print("o" * 1000)
            print("e" * 1000, file=sys.stderr)
            os.write(1, b"n" * 1000 + b"\\n")
        return 1 // (lines != 7)
"""
EMBEDDING = """
import contextlib, sys, inferry

with inferry.Server(sys.argv[1]) as server:
    for lines in map(int, sys.argv[2:]):
        with contextlib.suppress(inferry.ModelError):
            server.model("m").predict(lines=lines)
"""


@pytest.fixture
def model(tmp_path):
    return write_files(tmp_path / "m", {"model.py": MODEL})


def dropped(server):
    return int(re.search(rb"\ninferry_log_lines_dropped_total (\d+)", server.get("/metrics").body)[1])


@pytest.mark.parametrize("flags", [(), ("--log-file=/dev/stdout",)])
def test_a_server_starts_serves_and_exits_though_its_pipes_are_never_read(model, flags):
    with serve_piped(model, "--log-requests", *flags, full=True) as server:
        assert [server.predict("m", [lines]).status for lines in (3000, 7, 1)] == [200, 500, 200]
        assert dropped(server) > 0
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_every_line_is_either_written_or_counted_and_the_last_ones_are_kept(model):
    with serve_piped(model, "--log-format=json") as server:
        assert server.predict("m", [3000]).status == 200
        server.process.log.start_reading()
        wait_for(lambda: "were dropped" in server.process.log.text, "the log to flow again")
        count = dropped(server)
        server.process.terminate()
        assert server.process.wait(30) == 0
        server.process.log.wait_for_end()
    messages = [json.loads(line)["message"] for line in server.process.log.text.splitlines()]
    reported = sum(int(message.split()[0]) for message in messages if "were dropped" in message)
    assert reported == count > 0
    assert sum(len(message) > 1000 for message in messages) + count == 9000
    assert messages[-1].startswith("stopping once")


def test_a_log_that_is_read_loses_nothing(model):
    with serve_piped(model) as server:
        server.process.log.start_reading()
        assert server.predict("m", [5000]).status == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
        server.process.log.wait_for_end()
    assert len(re.findall("[oen]{1000}\n", server.process.log.text)) == 15_000


def test_an_error_at_the_start_ends_the_process_though_it_cannot_be_shown(tmp_path):
    with piped([INFERRY, "serve", tmp_path / "absent"], full=True) as process:
        assert process.wait(30) == 1


def test_a_runner_starts_and_exits_though_its_pipes_are_never_read(model):
    port, hub = free_port(), f"--hub=grpc://127.0.0.1:{free_port()}"
    command = [INFERRY, "runner", model, hub, "--runner-id=m", f"--health-port={port}"]
    with piped(command, full=True, env={"INFERRY_RUNNER_KEY": "test-key"}) as process:
        wait_until_ok(Caller(f"127.0.0.1:{port}"), "/healthz/startup")
        process.terminate()
        assert process.wait(30) == 0


def test_an_embedded_server_and_its_model_are_not_blocked_by_the_programs_pipes(model):
    with piped([sys.executable, "-c", EMBEDDING, model, 3000, 7, 1], full=True) as process:
        assert process.wait(60) == 0


def test_an_embedded_models_prints_keep_to_their_own_streams(model):
    with piped([sys.executable, "-c", EMBEDDING, model, 7]) as process:
        for pipe in (process.out, process.log):
            pipe.start_reading()
        assert process.wait(60) == 0
        for pipe in (process.out, process.log):
            pipe.wait_for_end()
    assert process.out.text.split() == ["o" * 1000, "n" * 1000] * 7
    assert (process.log.text.count("e" * 1000), "ZeroDivisionError" in process.log.text) == (7, True)
