"""The log, as text and as JSON: requests under their ids, and all that a model says under its name."""

import json
import re
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import callers
from support.managed import ADMIN, KEY
from support.server import environment, run_inferry, serve, wait_for, write_files

MODEL = Path(__file__).parents[1].joinpath("support").joinpath("talkative_model.py").read_bytes()
FORGERIES = [f'x{end}2030-01-01 00:00:00 ERROR forged{end}{{"level": "forged"}}' for end in "\n\r\x0b\x85\u2028"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m/model.py": MODEL})


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--log-format=json", "--log-requests", env=ADMIN) as server:
        server.banner = [line for line in server.output.split("\n") if not line.startswith("{")]
        yield server


@pytest.fixture(scope="module")
def plain(folder):
    with serve(folder, "--log-requests") as server:
        yield server


@pytest.fixture
def mark():
    return secrets.token_hex(6)


def records(server, text, count=1):
    """Those that hold the text, once there are that many. Every line but the banner's must be one."""

    def found():
        lines = [line for line in server.output.split("\n")[:-1] if line not in server.banner]
        holding = [record for record in map(json.loads, lines) if text in record["message"]]
        return len(holding) >= count and holding

    return wait_for(found, f"{text} in the log", 30)


def say(server, way, mark):
    reply = server.predict("m", [way], parameters={"mark": mark}, id="the-id")
    assert reply.status == 200, reply.error


@pytest.mark.parametrize("ask", callers.CALLERS)
def test_a_request_and_what_its_model_prints_are_logged_under_its_x_request_id(server, ask, mark):
    ask(server, "m", f"word-{mark}", {"X-Request-Id": mark})
    [printed] = records(server, f"word-{mark}")
    id = "input-0" if ask in (callers.clarifai_grpc, callers.clarifai_stream) else mark  # A request's own id wins.
    assert printed.items() >= {"model": "m", "version": "1", "request_id": id, "level": "INFO"}.items()
    ended = records(server, f"request '{id}': ok")[-1]
    assert ended.keys() == {*printed, "outcome", "rows", "queue_ms", "model_ms"}
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", ended["time"])


def test_a_request_with_no_id_gets_one_that_leads_from_its_error_to_its_traceback(server, mark):
    error = server.predict("m", ["raising"], parameters={"mark": mark}).error
    failure, ended = records(server, id := re.search(r"\(request '(\w+)'\)", error)[1], 2)
    assert (failure["level"], failure["request_id"], ended["outcome"]) == ("ERROR", id, "error")
    assert "in raising" in failure["message"]


def test_a_request_that_is_turned_away_is_logged_with_the_reason(server, mark):
    server.predict("m", ["a"], parameters={mark: 1})
    [record] = records(server, mark)
    assert record["message"].startswith(f"model 'm' request {record['request_id']!r}: invalid: unknown parameter")


@pytest.mark.parametrize(
    ("way", "level"),
    [
        *[(way, "INFO") for way in ("print", "stderr", "info", "surrogate", "inspecting", "endless")],
        *[(way, "WARNING") for way in ("warn", "own_handler")],
        *[(way, "ERROR") for way in ("error", "exception", "configured")],
    ],
)
def test_what_a_model_says_in_python_is_one_record_with_its_level_and_its_request(server, way, level, mark):
    say(server, way, mark)
    [record] = records(server, mark)
    assert (record["model"], record["request_id"], record["level"]) == ("m", "the-id", level)
    assert {"exception": "ValueError: the cause", "configured": "mine: "}.get(way, "") in record["message"]


@pytest.mark.parametrize("way", ["native", "bytes", "program", "forked", "replacing"])
def test_what_bypasses_pythons_streams_is_logged_under_the_models_name(server, way, mark):
    say(server, way, mark)
    assert [record["model"] for record in records(server, mark)] == ["m"]


def test_a_model_may_keep_a_log_file_of_its_own(server, tmp_path):
    say(server, "to_file", str(tmp_path / "model.log"))
    assert (tmp_path / "model.log").read_text() == "mine: in the file\n"


def test_what_is_printed_while_loading_is_logged(server):
    assert [records(server, word)[0]["message"] for word in ("imported", ": loaded")] == [
        "model 'm': imported",
        "model 'm': loaded",
    ]


def test_async_streams_that_overlap_each_print_under_their_own_request(server, mark):
    def pieces(name):
        return iter(
            [callers.message("m", f"{mark} {name}", id=name, parameters={"method": {"string_param": "stream"}})]
        )

    with callers.channel(server.grpc) as connection:
        for answers in [connection.stream_stream(callers.STREAM_INFER)(pieces(name)) for name in "abcdef"]:
            list(answers)
    found = records(server, mark, 6)
    assert sorted((record["request_id"], record["message"][-1]) for record in found) == [(n, n) for n in "abcdef"]


def test_lines_that_threads_print_at_once_stay_whole(server, mark):
    say(server, "threads", mark)
    lines = sorted(record["message"] for record in records(server, mark))
    assert lines == sorted(f"model 'm': {mark} {name} {index}" for name in "abcd" for index in range(300))


def test_a_progress_bar_is_logged_once_as_it_ended(server, mark):
    say(server, "progress", mark)
    [record] = records(server, mark)
    assert "50/50" in record["message"]


def test_a_flood_loses_no_line_and_keeps_its_order(server, mark):
    say(server, "flood", mark)
    messages = [record["message"] for record in records(server, mark, 6000)]
    for native in (False, True):
        assert [int(each.split()[-1]) for each in messages if ("native" in each) == native] == list(range(3000))


def test_a_crash_leaves_its_stack_under_the_models_name(server):
    assert server.predict("m", ["crash"]).status == 500
    for sign in ("Segmentation fault", "in string_at", "SIGSEGV"):
        assert records(server, sign)[0]["model"] == "m"


def test_reloads_leak_no_descriptors_and_an_unfinished_last_line_is_logged(server):
    def descriptors_after_reload(count):
        assert server.post("/admin/v1/models/m/reload", {}, {"Authorization": f"Bearer {KEY}"}).status == 200
        records(server, "model 'm': closed", count)
        return psutil.Process(server.process.pid).num_fds()

    first = descriptors_after_reload(1)
    for count in range(2, 7):
        descriptors_after_reload(count)
    wait_for(lambda: psutil.Process(server.process.pid).num_fds() <= first, "the descriptors to close", 10)


def test_text_has_the_time_the_level_the_model_and_the_request(plain, mark):
    say(plain, "error", mark)
    time, figure = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", r"[\d.]+ ms"
    assert re.search(rf"{time} ERROR model 'm' \(request 'the-id'\): {mark}$", plain.output)
    assert re.search(
        rf"{time} INFO model 'm' request 'the-id': ok, rows 1, queue {figure}, model {figure}$", plain.output
    )


def test_no_text_of_a_callers_can_pass_for_a_record_or_command_a_terminal(server, plain, mark):
    for each in (server, plain):
        for text in [*FORGERIES, "\x1b[2J"]:
            for way in ("print", "error", "native", "raising"):
                each.predict("m", [way], parameters={"mark": text}, id=text)
            each.predict("m", ["a"], parameters={text: 1})
        say(each, "native", mark)
    wait_for(lambda: mark in plain.output, "the last line")
    assert "forged" in plain.output
    assert "\x1b" not in plain.output + server.output
    assert not [line for line in plain.output.splitlines() if line.startswith(("2030", "{"))]
    assert records(server, mark)
    assert "forged" not in {record["level"] for record in records(server, "")}


@pytest.mark.parametrize(
    ("setup", "expected"),
    [("", "hello"), ("logging.basicConfig()", "hello"), ("logging.basicConfig(level='INFO')", "INFO:inferry:model")],
)
def test_an_embedded_server_shows_prints_however_its_program_has_set_up_logging(folder, setup, expected):
    program = f"import inferry, logging, sys\n{setup}\ninferry.Server(sys.argv[1]).model('m').predict('hello')"
    command = [sys.executable, "-c", program, folder]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=environment(), timeout=120)
    [line] = [line for line in output.splitlines() if "hello" in line]
    assert line.startswith(expected)


def test_an_error_that_ends_the_server_is_json_too(tmp_path):
    ended = run_inferry("serve", tmp_path / "absent", "--log-format=json")
    assert ended.returncode == 1
    assert "cannot read" in json.loads(ended.stderr)["message"]


def test_a_model_whose_name_is_not_text_is_named_and_passed_over(tmp_path):
    source = "def predict(word: str) -> str: return word"
    with serve(write_files(tmp_path, {"good.py": source, "caf\udce9.py": source})) as server:
        assert "'caf\\udce9.py' is not served: its name is not UTF-8" in server.output
    assert "is not UTF-8; rename it" in run_inferry("serve", tmp_path / "caf\udce9.py").stderr
