"""`inferry infer` and `inferry check`."""

import base64
import contextlib
import io
import json
import logging
import os
import subprocess

import numpy as np
import PIL.Image
import psutil
import pytest
from click.testing import CliRunner
from support.handle_models import Gate, only
from support.other_servers import ANSWER, http_server
from support.server import INFERRY, environment, wait_for, write_files

import inferry
from inferry.cli.main import main

IMAGE = inferry.Image.from_pil(PIL.Image.new("RGB", (2, 3))).data
SIZE = "def predict(data: bytes) -> int:\n    return len(data)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models = only("repeat", "whole", "nested", "kinds", "script") | {"size.py": SIZE}
    return write_files(tmp_path_factory.mktemp("models"), models)


@pytest.fixture(scope="module")
def urls(folder):
    with inferry.Server(folder) as server:
        yield server.listen("127.0.0.1", 0, 0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    np.save(array := io.BytesIO(), np.array([[0.1, 2]], "f4"))
    files = {"cat.png": IMAGE, "x.npy": array.getvalue(), "cut.npy": array.getvalue()[:-1], "word": "é"}
    monkeypatch.chdir(write_files(tmp_path, files))
    logger = logging.getLogger("inferry")
    monkeypatch.setattr(logger, "handlers", [])  # `check` sets up the log, as a program may.
    level = logger.level
    yield
    logger.setLevel(level)


def run(*arguments, **more):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **more)


@contextlib.contextmanager
def started(*arguments, stdout=subprocess.PIPE):
    with subprocess.Popen([INFERRY, *arguments], stdout=stdout, stderr=subprocess.PIPE, env=environment()) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("repeat text=a repeat=2", "aa"),
        ("repeat text=1", "1"),
        ("repeat text=a=b repeat=3", "a=b"),
        ("repeat text=@word", "é"),
        ("repeat text=@- repeat=5", "piped"),
        ("repeat text=@@ --model-version 1", "@"),
        ("repeat text=a --json", '{"output": ["a"]}'),
        ("repeat text=a text=b", '{"output": ["a", "b"]}'),
        ("whole x=@x.npy", '{"x": [[0.1, 2.0]]}'),
        ("whole x=[[1,2]] --method predict -o rank", '{"rank": [2]}'),
        ("size data=@x.npy", '{"output": [136]}'),
        ('nested messages=[{"text":"a"}]', '{"output": [[{"text": "a"}]]}'),
        ("nested span=[1,2] span=[3,4]", '{"output": [[1, 2], [3, 4]]}'),
        ("nested bag=[1] bag=[2]", '{"output": [[1], [2]]}'),
        ('nested --method stream message={"text":"a"} prefix=b salt=c', "ba63"),
        ("script script=a\tb", "ab"),
        ("script script=a\tb --json", '{"output": ["a"]}\n{"output": ["b"]}'),
        ("kinds image=@cat.png x=1 limit=null scale=2 flag=True -o text", "(None, b'', 2.0, True)"),
    ],
)
def test_infer_reads_values_as_their_declared_types_and_prints_the_answer(urls, arguments, printed):
    for url in urls:
        result = run("infer", url, *arguments.split(" "), input="piped")
        assert (result.exit_code, result.output) == (0, printed + "\n")


def test_infer_prints_media_and_bytes_as_base64(urls):
    printed = json.loads(run("infer", urls.http, "kinds", "image=@cat.png", "x=[1]").stdout)
    assert base64.b64decode(printed["image"][0]["b64"]) == IMAGE
    assert (printed["data"], printed["concepts"]) == ([{"b64": "/w=="}], [[{"name": "cat", "value": 0.5}]])


@pytest.mark.parametrize(
    ("arguments", "printed", "error"),
    [
        ("absent", "", "'absent' is not found"),
        ("repeat", "", "missing input 'text'"),
        ("repeat a", "", "expected NAME=VALUE, got 'a'; the model is predict(text: text"),
        ("repeat text=a repeet=1", "", "did you mean 'repeat'?"),
        ("repeat text=a repeat=x", "", "option 'repeat': expected int"),
        ("repeat text=", "", "ZeroDivisionError"),
        ("repeat text=a --method stream", "", "unknown method 'stream'"),
        ("repeat text=@absent", "", "cannot read absent: No such file"),
        ("repeat text=@~no-such-user/a", "", "cannot read ~no-such-user/a"),
        ("whole x=@cut.npy", "", "cannot read cut.npy"),
        ("whole x=[1,", "", "not valid JSON"),
        ("kinds image=@word x=1", "", "expected an image"),
        ("script script=a\tInvalidInput", "a\n", "as asked"),
        ("script script=wait gate=FOLDER/gate --timeout 0.05", "", "deadline"),
    ],
)
def test_infer_fails_with_the_reason_and_status_1(urls, tmp_path, arguments, printed, error):
    result = run("infer", urls.http, *(each.replace("FOLDER", str(tmp_path)) for each in arguments.split(" ")))
    assert (result.exit_code, result.stdout) == (1, printed)
    assert result.stderr.startswith("Error: ")
    assert error in result.stderr


def test_infer_sends_another_server_the_key_and_no_parameter_of_ours():
    with http_server(ANSWER) as other:
        result = run("infer", other.url, "m", "x=[1,2]", "s=1", env={"INFERRY_API_KEY": "mine"})
    assert result.output == '{"y": [7]}\n'
    assert other.posts[0].headers["authorization"] == "Bearer mine"
    assert json.loads(other.posts[0].body).keys() == {"inputs"}


def test_infer_prints_each_chunk_as_it_comes(urls, tmp_path):
    gate = Gate(tmp_path / "gate")
    with started("infer", urls.grpc, "script", "script=a wait b", f"gate={gate.path}") as process:
        assert process.stdout.read(1) == b"a"
        gate.open()
        assert (*process.communicate(timeout=60), process.returncode) == (b"b\n", b"", 0)


def test_infer_ends_quietly_and_closes_the_generator_when_its_reader_leaves(urls, tmp_path):
    gate = Gate(tmp_path / "gate")
    with started("infer", urls.http, "script", "script=forever", f"gate={gate.path}") as process:
        assert process.stdout.read(3) == b"xxx"
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 1)
    wait_for(gate.closed)


def test_infer_lets_no_model_command_a_terminal(urls):
    screen, terminal = os.openpty()
    arguments = ("infer", urls.http, "repeat", "text=\x1b[2J", "repeat=4")
    with os.fdopen(screen, "rb") as shown, os.fdopen(terminal, "wb"), started(*arguments, stdout=terminal):
        assert shown.readline() == b"\\u001b[2J\r\n"


def test_check_prints_each_signature_and_tries_each_method_on_a_made_up_input(folder):
    result = run("check", folder)
    assert result.exit_code == 0
    assert "repeat (version 1, python)\n  predict(text: text, repeat: int = 1) -> output: text\n" in result.stdout
    assert "generate, on a made-up input:\nhello\n\n\nstream, on a made-up input:\nhello\n" in result.stdout
    assert result.stdout.count("on a made-up input") == 11
    assert "Not verified" not in result.stdout


def test_check_tries_given_values_with_no_port_open(tmp_path):
    gate = Gate(tmp_path / "gate")
    with started("check", write_files(tmp_path, only("script")), "script=a wait b", f"gate={gate.path}") as process:
        wait_for(gate.reached)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        assert [each.net_connections() for each in family] == [
            [],
            [],
            [],
        ]  # The command, its worker and the orphan reaper.
        gate.open()
        assert b"generate, on your input:\nab\n" in process.communicate(timeout=60)[0]
    assert (process.returncode, any(each.is_running() for each in family[1:])) == (0, False)


@pytest.mark.parametrize(
    ("source", "values", "status", "printed"),
    [
        ("def predict(n: int) -> int: return 1 // 0", [], 1, "FAILED: ZeroDivisionError"),
        (
            "def predict(n: int) -> int: raise inferry.InvalidInput('no')",
            [],
            0,
            "Not verified: no\nThat input was only",
        ),
        ("def predict(n: int) -> int: raise inferry.InvalidInput('no')", ["n=1"], 1, "FAILED: no"),
        ("def predict(x): return undefined", [], 1, "FAILED: NameError"),
        ("def predict(x): return x[5]", [], 0, "Not verified: IndexError"),
        ("def predict(bag: list) -> str: return repr(bag)", [], 0, "\n['hello']\n"),
        ("def predict() -> np.ndarray: return np.zeros((1, 99))", [], 0, "float64[1, 99]"),
        ("def generate() -> Iterator[str]:\n while True: yield 'x'", [], 0, f"\n{'x' * 100}\n"),
        ("1 / 0", [], 1, "m: ZeroDivisionError"),
    ],
)
def test_check_fails_only_where_the_model_is_at_fault(tmp_path, source, values, status, printed):
    write_files(tmp_path, {"m.py": f"import inferry, numpy as np\nfrom collections.abc import Iterator\n{source}"})
    result = run("check", "m.py", *values)
    assert result.exit_code == status
    assert printed in result.output


def test_check_goes_on_past_a_model_that_fails_and_names_it(tmp_path):
    result = run("check", write_files(tmp_path / "models", {"a.py": f"{SIZE}\n1 / 0", "b.py": SIZE}))
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, "Error: failed: a")
    assert '{"output": [5]}' in result.stdout
    assert run("check", "absent").exit_code == 1
