"""`inferry.Server`, `inferry.AsyncServer` and their model handles."""

import asyncio
import enum
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from support.server import wait_for, write_files
from support.tables import ROUTES, ask

import inferry

MODELS = {
    "repeat.py": """
        import inferry

        def predict(text: str, repeat: int = 1) -> str:
            if text == "rude":
                raise inferry.InvalidInput("be polite")
            return text * (repeat // len(text))
    """,
    "whole.py": """
        import numpy as np

        def predict(x: np.ndarray, mask: np.ndarray | None = None) -> dict:
            return {"x": x if mask is None else x * mask, "rank": x.ndim}
    """,
    "nested.py": """
        from typing import NamedTuple, TypedDict

        class Message(TypedDict):
            text: str

        class Span(NamedTuple):
            start: int
            stop: int

        def predict(messages: list[Message] | None = None, spans: list[Span] | None = None, span: Span | None = None,
                    bag: list | None = None, nulls: list[int | None] | None = None) -> list:
            return messages or spans or span or bag or nulls or []
    """,
    "table.py": """
        import pandas as pd

        def predict(table: pd.DataFrame) -> pd.DataFrame:
            return table
    """,
    "among.py": """
        import inferry

        @inferry.batched(max_size=4)
        def predict(n: list[int]) -> list[list[int]]:
            return [[one, len(n)] for one in n]
    """,
    "among.toml": "max_wait_ms = 60000",
    "gated/model.py": """
        import os, time, inferry

        class Gated(inferry.Model):
            def predict(self, gate: str) -> int:
                open(gate + ".reached", "w").close()
                while not os.path.exists(gate):
                    time.sleep(0.005)
                return os.getpid()

            def close(self):
                (self.directory / f"closed.{os.getpid()}").touch()
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), MODELS)


@pytest.fixture(scope="module")
def server(folder):
    with inferry.Server(folder) as server:
        yield server


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def listening():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


class Word(enum.Enum):
    A = "a"


@pytest.mark.parametrize("text", ["a", ["a"], ("a",), np.array(["a"]), pd.Series(["a"]), Word.A, [Word.A]], ids=type)
def test_an_input_may_be_a_single_value_a_list_or_an_array(server, text):
    model = server.model("repeat")
    assert lists(model.predict(text=text, repeat=np.int64(2))) == {"output": ["aa"]}
    assert lists(model.predict(text)) == {"output": ["a"]}


@pytest.mark.parametrize(
    "x",
    [np.arange(6, dtype="f2").reshape(2, 3).T, np.zeros((2, 0), "u1"), np.arange(300_000.0)],
    ids=["strided", "empty", "large"],
)
def test_an_array_comes_back_as_the_callers_own(server, x):
    got = server.model("whole").predict(x=x, mask=None)["x"]
    np.testing.assert_array_equal(got, x, strict=True)
    assert got.flags.writeable


@pytest.mark.parametrize(
    ("name", "value", "rows"),
    [
        ("messages", [{"text": "a"}, {"text": "b"}], [[{"text": "a"}, {"text": "b"}]]),
        ("messages", [[{"text": "a"}], []], [[{"text": "a"}], []]),
        ("messages", [[], [{"text": "a"}]], [[], [{"text": "a"}]]),
        ("messages", pd.Series([[{"text": "a"}], []]), [[{"text": "a"}], []]),
        ("messages", [None, [{"text": "a"}]], [[], [{"text": "a"}]]),
        ("span", (1, 2), [[1, 2]]),
        ("span", [(1, 2), (3, 4)], [[1, 2], [3, 4]]),
        ("span", np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        ("spans", [(1, 2), (3, 4)], [[[1, 2], [3, 4]]]),
        ("bag", [[1], [2]], [[[1], [2]]]),
        ("nulls", [None, 1], [[None, 1]]),
    ],
)
def test_a_structured_value_is_one_row_and_a_list_of_them_is_many(server, name, value, rows):
    assert server.model("nested").predict(**{name: value})["output"].tolist() == rows


def test_an_optional_structured_input_given_as_none_is_left_out(server):
    assert server.model("nested").predict(span=[(1, 2), (3, 4)], bag=None)["output"].tolist() == [[1, 2], [3, 4]]


def test_a_data_frame_is_sent_as_its_columns(server):
    table = pd.DataFrame({"n": pd.array([1, None]), "word": pd.Categorical([None, "é"]), "x": [0.5, 1]})
    expected = {"n": [1, None], "word": [None, "é"], "x": [0.5, 1]}
    model = server.model("table")
    assert lists(model.predict(table)) == lists(model.predict(table=table)) == expected
    assert lists(model.predict(**table)) == expected
    assert server.model("repeat").predict(pd.DataFrame({"text": ["a"]}))["output"].tolist() == ["a"]
    assert server.model("whole").predict(pd.DataFrame({"a": [0.5, 1]}))["x"].tolist() == [[0.5], [1]]


def test_infer_takes_parameters_outputs_and_an_id(server):
    [response] = server.model("whole", version=1).infer(inputs={"x": [[1]]}, outputs=["rank"], id="mine")
    assert (response.model_name, response.model_version, response.id) == ("whole", "1", "mine")
    assert lists(response.outputs) == {"rank": [2]}
    [response] = server.model("repeat").infer({"text": "a"}, parameters={"repeat": 3})
    assert lists(response.outputs) == {"output": ["aaa"]}


def test_infer_sends_at_once(server):
    sent = [server.model("among").infer({"n": n}) for n in range(4)]
    assert [next(responses).outputs["output"][0] for responses in sent] == [[n, 4] for n in range(4)]


def test_threads_share_a_handle_and_its_batches(server):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(server.model("among").predict, range(4)))
    assert [answer["output"][0] for answer in answers] == [[n, 4] for n in range(4)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda server: server.model("absent"), inferry.NotFound, "'absent'"),
        (lambda server: server.model("repeat", version=2), inferry.NotFound, "version 2"),
        (lambda server: server.model("repeat").predict(text="rude"), inferry.InvalidInput, "^be polite$"),
        (lambda server: server.model("repeat").predict(text=""), inferry.ModelError, "ZeroDivisionError"),
        (lambda server: server.model("repeat").predict(text=1), inferry.InvalidInput, "'text': expected a string"),
        (lambda server: server.model("repeat").predict("a", text="a"), inferry.InvalidInput, "got it twice"),
        (lambda server: server.model("repeat").predict("a", timeout=1), inferry.InvalidInput, "input 'timeout'"),
        (lambda server: server.model("whole").predict([[1], []]), inferry.InvalidInput, "'x': .* equal length"),
        (lambda server: server.model("whole").predict(np.ones(1, "c8")), inferry.InvalidInput, "'x': .*complex64"),
        (lambda server: server.model("whole").predict([np.array(1), object()]), inferry.InvalidInput, "'x'"),
        (lambda server: server.model("nested").predict(bag=[object()]), inferry.InvalidInput, "'bag': .* JSON"),
        (lambda server: server.model("nested").predict([1]), inferry.InvalidInput, "give the inputs by name"),
    ],
)
def test_a_mistake_raises_the_error_that_says_whose_it_is(server, call, error, message):
    with pytest.raises(error, match=message):
        call(server)


def test_a_call_that_outlasts_its_timeout_raises_and_the_model_serves_on(server, tmp_path):
    gate = tmp_path / "gate"
    try:
        with pytest.raises(inferry.DeadlineExceeded):
            server.model("gated", timeout=0.05).predict(str(gate))
    finally:
        gate.touch()
    assert server.model("gated", timeout=60).predict(str(gate))["output"].shape == (1,)


def test_a_withdrawn_request_is_never_run(server, tmp_path):
    model = server.model("gated")
    running = model.infer(str(tmp_path / "first"))
    wait_for((tmp_path / "first.reached").exists)
    model.infer(str(tmp_path / "second")).close()
    server.model("repeat").predict("a")  # The server takes what it is given in order, so it has seen the withdrawal.
    write_files(tmp_path, {"second": "", "first": ""})
    assert lists(next(running).outputs) == lists(model.predict(str(tmp_path / "first")))
    assert not (tmp_path / "second.reached").exists()


def test_no_port_is_open_until_listen_or_after_close(folder):
    before = listening()
    with inferry.Server(folder / "repeat.py") as server, socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(inferry.Error, match=str(taken.getsockname()[1])):
            server.listen(http_port=0, grpc_port=taken.getsockname()[1])
        assert listening() == before | {taken.getsockname()[1]}
        http, grpc = (url.partition("://")[2] for url in server.listen(http_port=0, grpc_port=0))
        for route in ROUTES[1:]:
            got = ask(SimpleNamespace(http=http, grpc=grpc), route, "repeat", {"text": pd.Series(["a"])}, ["output"])
            assert lists(got) == {"output": ["a"]}
    assert listening() == before


def test_close_answers_what_was_accepted_closes_the_model_and_leaves_nothing(folder, tmp_path):
    threads = set(threading.enumerate())
    server = inferry.Server(folder / "gated")
    model = server.model("gated")
    accepted = model.infer(str(tmp_path / "gate"))
    wait_for((tmp_path / "gate.reached").exists)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(server.close)
        wait_for(lambda: refuses(lambda: server.model("gated")))
        (tmp_path / "gate").touch()
        closing.result()
    [worker] = next(accepted).outputs["output"].tolist()
    assert (folder / f"gated/closed.{worker}").exists()
    assert not psutil.pid_exists(worker)
    wait_for(lambda: set(threading.enumerate()) <= threads, "the server's threads to end")
    assert refuses(lambda: model.predict("a"))
    assert refuses(lambda: server.listen(http_port=0, grpc_port=0))
    server.close()


def refuses(call):
    try:
        call()
    except inferry.Unavailable:
        return True
    return False


def test_a_server_with_no_model_that_loads_raises_and_leaves_no_worker(tmp_path):
    children = set(psutil.Process().children())
    with pytest.raises(inferry.LoadError, match=r"m: ZeroDivisionError.*m.py, line 1"):
        inferry.Server(write_files(tmp_path, {"m.py": "1 / 0"}) / "m.py").start()
    with pytest.raises(inferry.LoadError, match="cannot read"):
        inferry.Server(tmp_path / "absent").start()
    assert set(psutil.Process().children()) <= children


def test_a_program_that_forgets_to_close_still_closes_its_model(folder, tmp_path):
    program = "import inferry, sys; print(*inferry.Server(sys.argv[1]).model('gated').predict(sys.argv[2])['output'])"
    gate = write_files(tmp_path, {"gate": ""}) / "gate"
    command = [sys.executable, "-W", "error", "-c", program, folder / "gated", gate]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert ended.stderr == ""
    assert (folder / f"gated/closed.{int(ended.stdout)}").exists()


def test_the_async_server_mirrors_it_on_the_callers_loop(folder, tmp_path):
    async def main():
        async with inferry.AsyncServer(folder / "among.py", folder / "gated") as server:
            among = server.model("among")
            sent = among.infer({"n": [0, 1]})
            assert lists(await among.predict(n=[2, 3])) == {"output": [[2, 4], [3, 4]]}
            assert [lists(response.outputs) async for response in sent] == [{"output": [[0, 4], [1, 4]]}]
            with pytest.raises(inferry.DeadlineExceeded):
                await server.model("gated", timeout=0.05).predict(str(tmp_path / "gate"))
            (tmp_path / "gate").touch()
            port = int((await server.listen(http_port=0, grpc_port=0)).http.rpartition(":")[2])
            assert port in listening()
            accepted = server.model("gated").infer(str(tmp_path / "gate"))
        assert port not in listening()
        with pytest.raises(inferry.Unavailable):
            await among.predict(n=1)
        return (await anext(accepted)).outputs["output"].item()

    assert not psutil.pid_exists(asyncio.run(main()))


def test_callers_that_start_an_async_server_together_all_wait_for_the_load(folder):
    async def main():
        server = inferry.AsyncServer(folder / "repeat.py")

        async def use():
            return lists(await (await server.start()).model("repeat").predict("a"))

        try:
            return await asyncio.gather(use(), use())
        finally:
            await server.close()

    assert asyncio.run(main()) == [{"output": ["a"]}] * 2
