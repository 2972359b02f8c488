"""Faults that leave a worker running but unsound, and processes that a model starts."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.scripted import is_gone
from support.server import serve, wait_for, write_files

from inferry import InvalidInput
from inferry.core.fatal_errors import fatal_cause

POISONED = """
    import inferry

    ERRORS = {{
        "memory": MemoryError(),
        "cuda": RuntimeError("CUDA error: device-side assert triggered\\nCompile with `TORCH_USE_CUDA_DSA`."),
    }}
    poison = None

    def run(word):
        global poison
        poison = poison or ERRORS.get(word)
        if poison:
            raise poison
        return word

    {}
"""
EXECUTORS = {
    "row": "def predict(word: str) -> str:\n        return run(word)",
    "batch": "@inferry.batched\n    def predict(word: list[str]) -> list[str]:\n        return list(map(run, word))",
    "later": "async def predict(word: str) -> str:\n        return run(word)",
    "chunks": "def generate(word: str) -> __import__('typing').Iterator[str]:\n        yield run(word)",
}
FORKING = """
    import os, sys

    {}def predict(ending: str) -> str:
        if (pid := os.fork()) == 0:
            if ending == "exit":
                sys.exit(3)
            if ending == "raise":
                raise ValueError("in the child")
            return "from the child"
        return f"the child exited with {{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}}"
"""
STARTING = """
    import os, subprocess, sys, time

    def predict(how: str) -> int:
        if how == "fork":
            if (pid := os.fork()) == 0:
                os.setsid()
                time.sleep(300)
            return pid
        if how == "daemon":
            script = "sleep 300 >/dev/null 2>&1 & echo $!"
            return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
        options = {"plain": {}, "session": {"start_new_session": True}, "bare": {"env": {}, "process_group": 0}}
        return subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"], **options[how]).pid
"""
MAPPING = """
    import functools, pathlib, time
    import numpy as np

    FOLDER = pathlib.Path(__file__).parent
    OUTSIDE = FOLDER.parents[1]
    FIRST = int(np.load({path})[0])
    weights = functools.cache(lambda: np.load({path}, mmap_mode="{mode}"))
    if {eager}:
        weights()

    def predict(word: str) -> list[int]:
        (OUTSIDE / f"began {{word}}").touch()
        while (OUTSIDE / f"hold {{word}}").exists():
            time.sleep(0.005)
        return [FIRST, int(weights()[0])]
"""


def ask(server, model, word):
    return server.post(f"/v2/models/{model}/generate", {"word": word})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {f"{name}.py": POISONED.format(code) for name, code in EXECUTORS.items()}
    files |= {"forks.py": FORKING.format(""), "forks_later.py": FORKING.format("async ")}
    files |= {"hangs.toml": "timeout_s = 0.3"}
    files["hangs.py"] = "import re\ndef predict(word: str) -> bool:\n    return bool(re.match('(a+)+$', word))"
    with serve(write_files(tmp_path_factory.mktemp("models"), files)) as server:
        yield server


@pytest.mark.parametrize("model", EXECUTORS)
@pytest.mark.parametrize(("word", "cause"), [("memory", "MemoryError"), ("cuda", "device-side assert triggered")])
def test_a_poisoned_worker_is_replaced_and_only_the_guilty_request_fails(server, model, word, cause):
    with ThreadPoolExecutor(4) as pool:
        guilty, *others = pool.map(lambda each: ask(server, model, each), [word, "a", "b", "c"])
    assert (guilty.status, cause in guilty.error) == (500, True), guilty.body
    assert [reply.json["output"] for reply in (*others, ask(server, model, "d"))] == ["a", "b", "c", "d"]


def raised_while_handling(first, second):
    second.__context__ = first
    return second


@pytest.mark.parametrize(
    ("error", "is_fatal"),
    [
        (raised_while_handling(MemoryError(), KeyError("a")), True),
        (ExceptionGroup("", [ValueError(), RuntimeError("CUDA failure 700: an illegal memory access was seen")]), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"), True),
        (raised_while_handling(MemoryError(), InvalidInput("too many rows")), False),
        (RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"), False),
        (ValueError("cannot parse 'CUDA error: device-side assert triggered'"), False),
    ],
)
def test_which_errors_cost_a_worker(error, is_fatal):
    assert (fatal_cause(error) is not None) == is_fatal


@pytest.mark.parametrize("model", ["forks", "forks_later"])
def test_a_forked_child_never_answers(server, model):
    endings = ["exit", "raise"] + ["return"] * (model == "forks")
    expected = [f"the child exited with {status}" for status in (3, 1, 0)]
    [worker] = server.workers(model)
    assert [server.predict(model, [ending]).json["predictions"][0] for ending in endings] == expected[: len(endings)]
    assert server.workers(model) == [worker]


def test_a_hang_in_native_code_logs_the_python_stack(server):
    assert server.predict("hangs", ["a" * 60 + "b"]).status == 504
    wait_for(lambda: 'hangs.py", line 3 in predict' in server.output, "the stack")


def test_a_load_that_hangs_logs_the_python_stack(tmp_path):
    files = {"m.py": "import time\ntime.sleep(300)\ndef predict(x): ...", "m.toml": "load_timeout_s = 3"}
    with serve(write_files(tmp_path, files), wait=False) as server:
        assert server.process.wait(60) == 1
        assert 'm.py", line 2 in <module>' in server.output


@pytest.mark.parametrize("killed", ["server", "worker"])
def test_no_process_that_a_model_has_started_outlives_sigkill(tmp_path, killed):
    with serve(write_files(tmp_path, {"m.py": STARTING})) as server:
        [worker] = server.workers()
        pids = server.predict("m", ["plain", "session", "bare", "fork", "daemon"]).json["predictions"]
        family = {*map(psutil.Process, pids)}
        if killed == "server":
            family |= {*psutil.Process(server.process.pid).children(recursive=True)}
        try:
            (server.process if killed == "server" else worker).send_signal(signal.SIGKILL)
            wait_for(lambda: all(map(is_gone, family)), "the model's processes to end", 20)
        finally:
            for process in family:
                if not is_gone(process):
                    process.kill()


def overwrite(path, value):
    with path.open("r+b") as file:
        file.seek(-8, 2)
        file.write(np.int64(value).tobytes())


def mapping_model(folder, place="m", mode="r", *, eager=True, settings=""):
    path = (folder / "models/m" if place == "m" else folder) / "weights.npy"
    code = MAPPING.format(path=json.dumps(str(path)), mode=mode, eager=eager)
    write_files(folder / "models", {"m/model.py": code, "m/inferry.toml": settings})
    np.save(path, np.array([1], np.int64))
    return path


@pytest.mark.parametrize(
    "variant",
    [{}, {"place": "outside"}, {"mode": "r+"}, {"mode": "c", "eager": False}, {"settings": "repeatable = false"}],
    ids=str,
)
def test_mapped_weights_that_are_overwritten_never_mix_with_the_old_version(tmp_path, variant):
    path = mapping_model(tmp_path, **variant)
    with serve(tmp_path / "models") as server:
        assert server.predict("m", ["a"]).json == {"predictions": [[1, 1]]}
        overwrite(path, 2)
        assert server.predict("m", ["a"]).json == {"predictions": [[2, 2]]}


@pytest.mark.parametrize(("repeatable", "mode", "workers"), [(True, "r", 1), (False, "r", 1), (True, "r+", 2)])
def test_a_result_is_discarded_if_the_weights_were_overwritten_meanwhile(tmp_path, repeatable, mode, workers):
    path = mapping_model(tmp_path, mode=mode, settings=f"repeatable = {json.dumps(repeatable)}\nworkers = {workers}")
    with serve(tmp_path / "models") as server, ThreadPoolExecutor(1) as pool:
        (tmp_path / "hold slow").touch()
        pending = pool.submit(server.predict, "m", ["slow"])
        wait_for((tmp_path / "began slow").exists)
        overwrite(path, 2)
        (tmp_path / "hold slow").unlink()
        if repeatable:
            assert pending.result().json == {"predictions": [[2, 2]]}
        else:
            assert (pending.result().status, "weights.npy was overwritten" in pending.result().error) == (503, True)


def test_weights_that_are_replaced_by_a_rename_and_a_models_own_state_cost_no_worker(tmp_path):
    path = mapping_model(tmp_path)
    counter = """
        import numpy as np
        counts = np.load(__file__.replace("model.py", "counts.npy"), mmap_mode="r+")
        def predict(step: int) -> int:
            counts[0] += step
            counts.flush()
            return int(counts[0])
    """
    write_files(tmp_path / "models", {"counter/model.py": counter})
    np.save(tmp_path / "models/counter/counts.npy", np.array([0]))
    with serve(tmp_path / "models") as server:
        workers = server.workers()
        np.save(tmp_path / "new.npy", np.array([2]))
        (tmp_path / "new.npy").replace(path)
        assert server.predict("m", ["a"]).json == {"predictions": [[1, 1]]}
        assert [server.predict("counter", [1]).json["predictions"] for _ in range(3)] == [[1], [2], [3]]
        assert server.workers() == workers


CALLEE = """
    import pathlib, time
    OUTSIDE = pathlib.Path(__file__).parents[1]
    (OUTSIDE / "loading").touch()
    while (OUTSIDE / "hold load").exists():
        time.sleep(0.005)

    def predict(x: int) -> int:
        while (OUTSIDE / "hold call").exists():
            time.sleep(0.005)
        return x
"""
CALLERS = {
    "direct": "def predict(x: int) -> int:\n    return int(inferry.model('inner').predict(x=x)['output'][0])",
    "indirect": "def predict(x: int) -> int:\n    return int(inferry.model('direct').predict(x=x)['output'][0])",
    "later": "async def predict(x: int) -> int:\n"
    "    return int((await inferry.async_model('inner').predict(x=x))['output'][0])",
    "chunks": "async def generate(x: int) -> typing.AsyncIterator[int]:\n"
    "    yield int((await inferry.async_model('inner').predict(x=x))['output'][0])",
}


def test_callers_outlast_a_called_models_restart_and_its_hang(tmp_path):
    files = {f"{name}.py": f"import inferry, typing\n{code}" for name, code in CALLERS.items()}
    files |= {f"{name}.toml": "timeout_s = 1" for name in (*CALLERS, "clock")}
    files |= {"inner.py": CALLEE, "clock.py": "import asyncio\nasync def predict(x: int):\n    await asyncio.sleep(9)"}
    with serve(write_files(tmp_path / "models", files)) as server, ThreadPoolExecutor(4) as pool:

        def call(name):
            return server.post(f"/v2/models/{name}/generate", {"x": 7})

        assert [call(name).json["output"] for name in CALLERS] == [7] * 4
        workers = {name: server.workers(name) for name in CALLERS}
        (tmp_path / "hold load").touch()
        (tmp_path / "loading").unlink()
        server.workers("inner")[0].kill()
        wait_for((tmp_path / "loading").exists)
        pending = [pool.submit(call, name) for name in CALLERS]
        for _ in range(2):  # Twice the callers' timeout passes.
            assert call("clock").status == 504
        (tmp_path / "hold load").unlink()
        assert [each.result().json.get("output") for each in pending] == [7] * 4

        (tmp_path / "hold call").touch()
        assert call("direct").status == 504
        (tmp_path / "hold call").unlink()
        assert {name: server.workers(name) for name in CALLERS} == workers
