"""Starting and closing `inferry.Server` and `inferry.AsyncServer`. `test_handles.py` has their handles."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from support.server import wait_for, write_files
from support.tables import ROUTES, ask

import inferry
from inferry.server import with_options

MODELS = {
    "repeat.py": """
        import inferry

        def predict(text: str, repeat: int = 1) -> str:
            if text == "rude":
                raise inferry.InvalidInput("be polite")
            return text * (repeat // len(text))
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


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def listening():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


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


def test_options_that_no_plugin_reads_stop_the_start(tmp_path):
    async def start():
        folder = write_files(tmp_path, {"m.py": "def predict(word: str) -> str:\n    return word"})
        await with_options(inferry.AsyncServer(folder), plugin_options=[range(1)]).start()

    with pytest.raises(inferry.Unsupported, match="no plug-in of this server reads range"):
        asyncio.run(start())
