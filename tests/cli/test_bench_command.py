"""`inferry bench`: what it sends, what it prints and how it ends. Nothing here depends on a speed."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest
import trustme
from support.scripted import MODEL, Scripted
from support.server import INFERRY, environment, run_inferry, serve, wait_for, write_files
from support.watched import outcomes

BRIEFLY = ["--callers=2", "--seconds=0.1"]
WARNING = "The load generator was the limit"
FILES = {
    "m/model.py": MODEL,
    "ticks.py": """
        from collections.abc import Iterator

        def generate(prompt: str) -> Iterator[str]:
            yield from "abcd"

        def stream(chunk: Iterator[str]) -> Iterator[str]:
            yield from chunk
    """,
    "picky.py": """
        import time
        from typing import Annotated
        import numpy as np, inferry

        def predict(x: Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]) -> np.ndarray:
            if x.tolist() != [[3, 4]]:
                raise inferry.InvalidInput("not my numbers")
            time.sleep(0.3)
            return x
    """,
}
#: The command, with a generator that works hard at every call of a function.
HOBBLED = """
import sys, inferry.cli.main, inferry.client.load

def hobble(frame, *_):
    sum(range(20_000 * (frame.f_globals.get("__name__") == "inferry.client.load")))

sys.setprofile(hobble)
inferry.cli.main.main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), FILES)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture
def m(server, folder):
    (folder / "m/calls.tmp").unlink(missing_ok=True)
    return Scripted(server, folder / "m", None)


def url_of(server, scheme="http"):
    return f"{scheme}://{server.grpc if scheme.startswith('grpc') else server.http}"


def table(output):
    """Each row's figures by column, with `None` for a dash."""
    head, *rows = [re.split(r"  +", line.strip(" *")) for line in output.split("\n\n")[1].splitlines()]
    figures = [[None if cell == "-" else float(cell.replace(",", "")) for cell in row] for row in rows]
    return [dict(zip(head, row, strict=True)) for row in figures]


def bench(*arguments, env=None):
    done = run_inferry("bench", *arguments, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@contextlib.contextmanager
def under_way(server, scheme, *flags):
    """A run whose first step has begun."""
    before = outcomes(server, "m").get("ok", 0)
    command = [INFERRY, "bench", url_of(server, scheme), "m", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, env=environment()) as process:
        try:
            wait_for(lambda: outcomes(server, "m").get("ok", 0) > before + 10, "the load")
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_it_makes_up_an_input_and_prints_a_row_for_each_number_of_callers(server, m, scheme):
    output = bench(url_of(server, scheme), "m", "--callers=1,3", "--seconds=0.1")
    assert output.startswith("m: predict(word: text")
    rows = table(output)
    assert [(row["callers"], row["errors"]) for row in rows] == [(1, 0), (3, 0)]
    assert all(0 < row["p50 ms"] <= row["p95 ms"] <= row["p99 ms"] for row in rows)
    words = [word for batch in m.calls for word in batch]
    assert set(words) == {"hello"}
    assert 0 < sum(row["requests/s"] * 0.1 for row in rows) <= len(words)


@pytest.mark.parametrize(("scheme", "flags", "chunks"), [("http", [], 4), ("grpc", ["--method=stream"], 1)])
def test_a_stream_has_its_chunks_counted_and_the_first_one_timed(server, scheme, flags, chunks):
    [row] = table(bench(url_of(server, scheme), "ticks", *flags, *BRIEFLY))
    assert row["chunks/s"] == pytest.approx(chunks * row["requests/s"], rel=0.02, abs=0.3)
    assert 0 < row["first ms"] <= row["p50 ms"]


def test_the_rows_of_a_file_are_sent_in_turn_and_those_that_fail_set_the_exit_status(server, m, tmp_path):
    write_files(tmp_path, {"rows.csv": "word\nfirst\nrefuse\nthird\n"})
    done = run_inferry("bench", url_of(server), "m", "suffix=!", "-i", tmp_path / "rows.csv", "-c1,1", "--seconds=0.1")
    assert m.calls[:5] == [["first"], ["first"], ["refuse"], ["third"], ["first"]]
    assert done.returncode == 1
    errors = sum(row["errors"] for row in table(done.stdout))
    assert done.stderr == f"Error: {errors:,.0f} requests failed, first with: will not take refuse\n"


def test_a_model_that_refuses_what_was_made_up_takes_a_value_or_a_file_and_if_slow_brings_no_warning(server, tmp_path):
    done = run_inferry("bench", url_of(server), "picky")
    assert (done.returncode, done.stdout) == (1, "")
    assert "not my numbers\nThat input was made up" in done.stderr
    write_files(tmp_path, {"rows.jsonl": json.dumps({"x": [3, 4]})})
    for given in ("x=[[3, 4]]", f"--input={tmp_path}/rows.jsonl"):
        assert "*" not in bench(url_of(server), "picky", given, "-c1", "--seconds=0.1")


def test_it_warns_when_its_callers_wait_for_itself(server):
    command = [sys.executable, "-c", HOBBLED, "bench", url_of(server), "m", "--callers=32", "--seconds=0.5"]
    output = subprocess.check_output(command, text=True, env=environment(), timeout=120)
    assert re.search(rf" 0 \*\n\n\* {WARNING}", output)


def test_it_speaks_tls_and_sends_the_key(folder, tmp_path):
    authority, key = trustme.CA(), {"INFERRY_API_KEY": "test-key"}
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server")
    with serve(folder / "m", "--tls-cert", tmp_path / "server", env=key) as server:
        for scheme in ("https", "grpcs"):
            [row] = table(bench(url_of(server, scheme), "m", "--tls-ca", tmp_path / "ca", *BRIEFLY, env=key))
            assert row["requests/s"] > row["errors"] == 0
        keyless = run_inferry("bench", url_of(server, "https"), "m", "--tls-ca", tmp_path / "ca")
        assert keyless.returncode == 1
        assert "key" in keyless.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["mm"], 1, "did you mean 'm'?"),
        (["m", "--model-version=7"], 1, "version 7 is not found"),
        (["m", "--callers=4,0"], 2, "expected numbers from 1 to 10000"),
    ],
)
def test_a_mistake_is_told_before_any_load(server, m, arguments, status, message):
    done = run_inferry("bench", url_of(server), *arguments)
    assert (done.returncode, done.stdout, m.calls) == (status, "", [])
    assert message in done.stderr


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_server_that_dies_midway_ends_the_run_with_an_error(folder, scheme):
    with serve(folder / "m") as server, under_way(server, scheme, f"--callers={'8,' * 999}8", "--seconds=0.1") as run:
        server.process.kill()
        output, errors = run.communicate(timeout=60)
    assert run.returncode == 1
    assert table(output)[-1]["p50 ms"] is None
    assert re.fullmatch(r"Error: [\d,]+ requests failed, first with: .+\n", errors)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_ctrl_c_ends_it_without_a_traceback(server, scheme):
    with under_way(server, scheme, "--callers=4", "--seconds=3600") as run:
        run.send_signal(signal.SIGINT)
        assert (run.communicate(timeout=60)[1].strip(), run.returncode) == ("Aborted!", 1)
