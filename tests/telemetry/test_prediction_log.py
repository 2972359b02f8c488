"""`--log-predictions`, and replaying the log with `inferry batch`."""

import datetime
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from support import callers
from support.server import children_running, run_inferry, serve, wait_for, write_files
from support.small_models import adder, answer, metric

from inferry.telemetry.prediction_writer import RotatedFiles

SHOUT = """
def predict(word: str, times: int = 1) -> str:
    assert word != "bad"
    return word.upper() * times
"""


def lines(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().split("\n")[:-1]]


def writer_of(server):
    return wait_for(lambda: children_running(server.process.pid, RotatedFiles.__module__), "the writer")[0]


def test_each_answered_row_is_one_private_line_whatever_the_protocol(tmp_path):
    log, odd = tmp_path / "log", 'a "word"\nwith\u2028breaks'
    with serve(write_files(tmp_path / "models", {"shout.py": SHOUT}), f"--log-predictions={log}") as server:
        server.predict("shout", [odd, "b"], id="mine", parameters={"times": 2})
        assert server.predict("shout", ["bad"]).status == 500
        for caller in callers.CALLERS:
            caller(server, "shout", caller.__name__)
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(
                    lambda number: answer(server, "shout", f"w{number}", {"x-request-id": f"w{number}"}), range(200)
                )
            )
    first, second, *rest = lines(log / "shout")
    assert abs(datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(first.pop("time"))).seconds < 600
    about = {"id": "mine", "model": "shout", "version": "1", "row": 0, "options": {"times": 2}}
    assert first == {**about, "inputs": {"word": odd}, "outputs": {"output": odd.upper() * 2}}
    assert (second["id"], second["row"], second["inputs"]) == ("mine", 1, {"word": "b"})
    assert [each["inputs"]["word"] for each in rest[:-200]] == [caller.__name__ for caller in callers.CALLERS]
    assert all(each["outputs"]["output"] == each["inputs"]["word"].upper() for each in rest)
    assert all(each["id"] == each["inputs"]["word"] for each in rest[-200:])
    assert {stat.S_IMODE(path.stat().st_mode) for path in (log, *log.rglob("*"))} == {0o700, 0o600}


def test_a_sample_keeps_each_request_with_its_own_answer(tmp_path):
    files = {"m/model.onnx": adder(1), "m/inferry.toml": "max_batch_size = 64\nmax_wait_ms = 5"}
    flags = (f"--log-predictions={tmp_path / 'log'}", "--log-predictions-sample=0.25")
    with serve(write_files(tmp_path / "models", files), *flags) as server, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: answer(server, "m", number), range(400)))
    logged = lines(tmp_path / "log/m")
    assert 50 < len(logged) < 150
    assert all(each["outputs"]["y"] == each["inputs"]["x"] + 1 for each in logged)


def test_a_writer_that_stalls_or_dies_never_holds_up_a_request(tmp_path):
    with serve(
        write_files(tmp_path / "models", {"shout.py": SHOUT}), f"--log-predictions={tmp_path / 'log'}"
    ) as server:
        (writer := writer_of(server)).suspend()
        assert all(len(answer(server, "shout", "x" * 2**20)) == 2**20 for _ in range(20))
        assert metric(server, "inferry_predictions_dropped_total") > 0
        assert "some predictions are not logged" in server.output
        writer.kill()
        wait_for(lambda: answer(server, "shout", "again") == "AGAIN" and lines(tmp_path / "log/shout"), pause=0.1)


def test_the_oldest_files_make_room_and_other_files_are_left_alone(tmp_path):
    write_files(tmp_path, {"a/notes.txt": "x" * 5000})
    for start in (0, 500):  # The second writer counts the first one's files.
        files = RotatedFiles(tmp_path, 4000)
        for number in range(start, start + 500):
            files.append("ab"[number % 2], b"%19d\n" % number)
            assert sum(path.stat().st_size for path in tmp_path.glob("*/*.jsonl")) <= 4000
    kept = sorted([*lines(tmp_path / "a"), *lines(tmp_path / "b")])
    assert kept[-150:] == list(range(850, 1000))
    assert (tmp_path / "a/notes.txt").exists()


def test_a_folder_that_cannot_be_written_stops_the_start(tmp_path):
    write_files(tmp_path, {"m.onnx": adder(1)})
    ended = run_inferry("serve", tmp_path, f"--log-predictions={tmp_path / 'm.onnx/log'}")
    assert "--log-predictions: cannot create" in ended.stderr


@pytest.mark.parametrize("has_columns", [True, False])
def test_the_log_is_replayed_on_a_new_version(tmp_path, has_columns):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": random.random(200), "time": random.random(200), "plan": random.choice(["a", "b"], 200)})
    target = (table["id"] + table["time"] > 1).map({True: "yes", False: "no"})
    if has_columns:
        table.loc[::7, "time"] = np.nan
        encoder = make_column_transformer((OrdinalEncoder(), ["plan"]), remainder="passthrough")
        old, new = (
            make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=count)).fit(table, target)
            for count in (1, 9)
        )
        instances = json.loads(table.to_json(orient="records", double_precision=15))
    else:
        table = table[["id", "time"]].to_numpy()
        old, new = (LogisticRegression(C=strength).fit(table, target) for strength in (0.001, 10))
        instances = table.tolist()
    for number, model in enumerate((old, new), 1):
        (tmp_path / f"m/{number}").mkdir(parents=True)
        joblib.dump(model, tmp_path / f"m/{number}/model.joblib")
    with serve(tmp_path / "m", f"--log-predictions={tmp_path / 'log'}") as server:
        for start, stop in ((0, 1), (1, 50), (50, 200)):
            assert server.predict("m/versions/2", instances[start:stop], id=f"from-{start}").status == 200
    ended = run_inferry("batch", tmp_path / "m", tmp_path / "log/m", "-o", tmp_path / "out.csv", "--model-version=1")
    assert ended.returncode == 0, ended.stderr
    replayed = pd.read_csv(tmp_path / "out.csv")
    assert list(replayed["logged_predict"]) == list(new.predict(table))
    assert list(replayed["predict"]) == list(old.predict(table)) != list(new.predict(table))
    assert replayed.loc[2, ["request_id", "request_row", "request_version"]].tolist() == ["from-1", 1, 2]
    assert "choose one" in run_inferry("batch", tmp_path / "m", tmp_path / "log", "-o", tmp_path / "x.csv").stderr


def tensor(datatype, *values):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": [len(values)], "data": values}]}


@pytest.mark.parametrize(
    ("signature", "result", "route", "bodies"),
    [
        (
            "x: float, by: int = 1) -> str",
            "str(x * by)",
            "v1",
            [{"instances": [1.5, float("inf"), None]}, {"instances": [2.5], "parameters": {"by": 2}}],
        ),
        ("x: np.ndarray)", "x / x.sum()", "v1", [{"instances": [1, 3]}, {"instances": [1, 1, 2]}]),
        ("x: np.ndarray)", "np.array([x.mean()])", "v1", [{"instances": [1, 3]}]),
        (
            "x: np.ndarray)",
            "np.array([x.dtype.name] * len(x))",
            "v2",
            [tensor("UINT64", 2**63), tensor("FP32", 0.1, 2)],
        ),
        (
            "x: pd.DataFrame)",
            "np.array([''.join(x)] * len(x))",
            "v1",
            [{"instances": [{"a": 1}]}, {"instances": [{"b": 3, "a": 1}]}],
        ),
        ("x: bytes) -> dict", "{'id': x.hex(), 'time': 1.5}", "v1", [{"instances": [{"b64": "/wA="}]}]),
        ("x: dict) -> str", "repr(x)", "v1", [{"instances": [{"a": [1, None]}, {"b": "c"}]}]),
    ],
)
def test_a_replay_on_the_same_model_gives_the_logged_answers(tmp_path, signature, result, route, bodies):
    code = f"import numpy as np, pandas as pd\ndef predict({signature}:\n    return {result}"
    with serve(write_files(tmp_path / "models", {"m.py": code}), f"--log-predictions={tmp_path / 'log'}") as server:
        for body in bodies:
            path = "/v1/models/m:predict" if route == "v1" else "/v2/models/m/infer"
            assert server.post(path, body | {"id": "mine"}).status == 200
    logged = lines(tmp_path / "log/m")
    with next(tmp_path.glob("log/m/*")).open("a") as file:
        file.write('{"time": "2027-')
    ended = run_inferry("batch", tmp_path / "models/m.py", tmp_path / "log/m", "-o", tmp_path / "out.jsonl")
    assert f"Rejected 1: {tmp_path}" in ended.stderr
    replayed = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for line, row in zip(logged, replayed, strict=True):
        assert row["request_id"] == "mine"
        assert all(row[name] == row[f"logged_{name}"] == value for name, value in line["outputs"].items())
