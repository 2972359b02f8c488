"""Models without user code share processes, and none of them can fail another's request."""

import pickle
import signal

import cloudpickle
import numpy as np
import polars
import psutil
import pytest
import skops.io
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.managed import managed
from support.server import serve, wait_for, write_files
from support.small_models import adder, answer, counter

from inferry.engine.pool.shared_pool import default_process_count

FOREVER = 10**15
ROWS = np.random.default_rng(0).random((40, 3))


def worker(site, name):
    return wait_for(
        lambda: [
            each for each in site.call("ListWorkers")["workers"] if (each["model"], each["state"]) == (name, "ready")
        ]
    )[0]


def start_counting(site, count):
    """Send a request to `counter`, and return its future once the worker is running it."""
    process = psutil.Process(worker(site, "counter")["pid"])
    before = process.cpu_times().user
    running = site.later(answer, site.server, "counter", count)
    wait_for(lambda: process.cpu_times().user > before + 0.1, "the model to run")
    return running, process


@pytest.fixture
def site(tmp_path):
    files = {"one.onnx": adder(1), "two/model.onnx": adder(2), "two/inferry.toml": "timeout_s = 0.5"}
    files |= {"counter/model.onnx": counter(), "counter/inferry.toml": "timeout_s = 8"}
    with managed(write_files(tmp_path, files), "--shared-workers=1") as site:
        yield site


def test_only_plain_models_share_and_each_gives_its_own_librarys_answers(tmp_path):
    forests = [RandomForestRegressor(5, random_state=seed).fit(ROWS[:, : 2 + seed], ROWS[:, seed]) for seed in (0, 1)]
    with_code = make_pipeline(FunctionTransformer(lambda rows: rows * 2), LinearRegression()).fit(ROWS, ROWS[:, 0])
    with_package = make_pipeline(FunctionTransformer(polars.DataFrame), LinearRegression())
    files = {f"forest{number}.pkl": pickle.dumps(forest) for number, forest in enumerate(forests)}
    files |= {"graph.onnx": adder(1), "with_code.pkl": cloudpickle.dumps(with_code)}
    files |= {"with_package.skops": skops.io.dumps(with_package.fit(ROWS, ROWS[:, 0]))}
    own = {"isolated": "true", "workers": "1", "threads": "1", "device": "'cpu'", "repeatable": "false"}
    for key, value in own.items():
        files |= {f"{key}/model.onnx": adder(1), f"{key}/inferry.toml": f"{key} = {value}"}
    with managed(write_files(tmp_path, files), "--shared-workers=1") as site:
        workers = site.call("ListWorkers")["workers"]
        assert {each["model"] for each in workers if each["shared"]} == {"forest0", "forest1", "graph"}
        assert len({each["pid"] for each in workers}) == len(site.server.workers()) == 3 + len(own)
        assert [each["restarts"] for each in workers] == [0] * len(workers)
        for name, model in {"forest0": forests[0], "forest1": forests[1], "with_code": with_code}.items():
            rows = ROWS[:, : model.n_features_in_]
            np.testing.assert_allclose(
                site.server.predict(name, rows.tolist()).json["predictions"], model.predict(rows)
            )


@pytest.mark.parametrize(("limit", "processes", "shared"), [(0, 3, 0), (2, 2, 2)])
def test_the_number_of_shared_workers_can_be_set(tmp_path, limit, processes, shared):
    write_files(tmp_path, {f"m{number}.onnx": adder(number) for number in range(3)})
    with serve(tmp_path, f"--shared-workers={limit}") as server:
        assert [answer(server, f"m{number}") for number in range(3)] == [0, 1, 2]
        assert (len(server.workers()), len(server.workers("(shared)"))) == (processes, shared)


@pytest.mark.parametrize(("cpus", "gigabytes", "count"), [(1, 64, 1), (8, 64, 4), (8, 2, 2), (8, 0.5, 1), (96, 512, 8)])
def test_the_default_number_follows_the_cpus_and_the_memory(cpus, gigabytes, count):
    assert default_process_count(cpus, int(gigabytes * 2**30)) == count


def test_a_crash_fails_no_other_models_request_and_the_culprit_gets_its_own_worker(site):
    running, process = start_counting(site, FOREVER)
    waiting = [site.later(answer, site.server, name, 10) for name in ("one", "two")]
    wait_for(lambda: worker(site, "one")["requests"] and worker(site, "two")["requests"], "the requests to be sent")
    process.send_signal(signal.SIGSEGV)
    assert [each.result() for each in waiting] == [11, 12]
    assert [worker(site, name)["shared"] for name in ("one", "two", "counter")] == [True, True, False]
    assert "'counter' gets a worker of its own, since a shared worker was killed by SIGSEGV" in site.server.output
    assert not running.done()  # It runs again, in the new worker.
    site.server.process.kill()


def test_a_hang_fails_no_other_models_request_even_one_with_a_shorter_timeout(site):
    running, _ = start_counting(site, FOREVER)
    assert [each.result() for each in [site.later(answer, site.server, name) for name in ("one", "two")]] == [1, 2]
    assert running.result() == 504
    assert answer(site.server, "counter", 3) == 3
    assert [worker(site, name)["shared"] for name in ("one", "two", "counter")] == [True, True, False]


def test_a_slow_model_moves_out_once_it_has_held_up_another(site):
    """Stopping the process for a while makes the batch slow on any machine."""
    running, process = start_counting(site, 1_000_000)
    process.suspend()
    waiting = site.later(answer, site.server, "one")
    with pytest.raises(TimeoutError):
        waiting.result(1.5)
    process.resume()
    assert (waiting.result(), running.result()) == (1, 1_000_000)
    wait_for(lambda: not worker(site, "counter")["shared"], "the move")
    assert answer(site.server, "counter", 3) == 3


def test_a_kill_from_outside_blames_no_model(site):
    for _ in range(4):
        psutil.Process(worker(site, "one")["pid"]).kill()
        assert [answer(site.server, name) for name in ("one", "two")] == [1, 2]
    assert all(worker(site, name)["shared"] for name in ("one", "two", "counter"))


def test_scaling_gives_a_model_its_own_workers_and_the_process_ends_with_its_last_model(site):
    shared = psutil.Process(worker(site, "one")["pid"])
    site.call("ScaleWorkers", name="one", count=2)
    wait_for(lambda: answer(site.server, "one") == 1 and len(site.call("GetModel", name="one")["workers"]) == 2)
    assert len(site.server.workers("one")) == 2
    site.call("UnloadModel", name="counter")
    assert (answer(site.server, "two"), worker(site, "two")["pid"]) == (2, shared.pid)
    site.call("UnloadModel", name="two")
    assert not shared.is_running()


def test_a_broken_file_and_large_tensors_leave_the_other_models_alone(site):
    pid = worker(site, "one")["pid"]
    write_files(site.models, {"broken.onnx": b"not a model"})
    with pytest.raises(Exception, match="424"):
        site.call("LoadModel", name="broken")
    values = np.arange(300_000.0)
    calls = [site.later(site.server.predict, name, values.tolist()) for name in ("one", "two", "one")]
    for call, amount in zip(calls, (1, 2, 1), strict=True):
        assert call.result().json["predictions"] == (values + amount).tolist()
    assert worker(site, "one")["pid"] == pid
