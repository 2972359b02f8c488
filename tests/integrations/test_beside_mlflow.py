"""The same folders, served by `mlflow models serve` and by Inferry, must answer the same bodies alike.

Of an error, the status and the code are compared. `DIFFERENCES` has all the cases that may differ.
"""

import json

import numpy as np
import pandas as pd
import pytest
from support import mlflow_models
from support.mlflow_models import FLOWERS, IRIS, customers
from support.real_peers import Difference, alike, running
from support.real_triton import free_ports
from support.server import serve, write_files

pytestmark = pytest.mark.timeout(900)  # The first run installs the peers.

JSON = {"Content-Type": "application/json"}
CSV = {"Content-Type": "text/csv"}
BAD, INVALID, ANSWERED = (400, "BAD_REQUEST"), (400, "INVALID_PARAMETER_VALUE"), (200, ...)
PEOPLE, SOME = customers()[0][:3], [0, 60, 120]
PERSON = json.loads(PEOPLE.to_json(orient="records"))[0]


def split(table, **options):
    return {"dataframe_split": json.loads(table.to_json(orient="split", date_format="iso", **options))}


def table_forms(table):
    records = json.loads(table.to_json(orient="records"))
    return {
        "split": split(table, index=False),
        "split with an index": split(table),
        "records": {"dataframe_records": records},
        "CSV": (table.to_csv(index=False).encode(), CSV),
    }


def signed_forms(table):
    records = json.loads(table.to_json(orient="records"))
    return table_forms(table) | {
        "instances": {"instances": records},
        "inputs by column": {"inputs": {name: [row[name] for row in records] for name in table}},
        "inputs by row": {"inputs": records},
        "one row of inputs": {"inputs": records[0]},
        "columns in another order": split(table[table.columns[::-1]]),
        "an extra column": split(table.assign(id=7)),
        "an extra column in CSV": (table.assign(id=7).to_csv(index=False).encode(), CSV),
        "a missing column": split(table[table.columns[1:]]),
        "a missing column in CSV": (table[table.columns[1:]].to_csv(index=False).encode(), CSV),
        "no column names": {"dataframe_split": {"data": split(table)["dataframe_split"]["data"]}},
    }


def person(**changes):
    return {"dataframe_records": [PERSON | changes]}


def matrix_forms():
    rows = IRIS[SOME].tolist()
    return {
        "inputs": {"inputs": rows},
        "instances": {"instances": rows},
        "split without names": {"dataframe_split": {"data": rows}},
        "too few columns": {"inputs": [row[:3] for row in rows]},
        "ragged rows": {"inputs": [rows[0], rows[1][:3]]},
        "text": {"inputs": [["a", "b", "c", "d"]]},
    }


SCALER_ROWS = {"dataframe_records": [{"x": 1.5, "tags": ["a", "b"]}]}
#: By model and name, a JSON body, or the bytes and the headers.
CASES = {
    "churn": signed_forms(PEOPLE)
    | {
        "a missing number": person(income=None),
        "NaN": person(income=float("nan")),
        "a missing integer": person(age=None),
        "a missing category": person(plan=None),
        "an unknown category": person(plan="gold"),
        "a whole float as an integer": person(age=30.0),
        "an integer as a float": person(income=30),
        "a number as text": person(income="30.5"),
        "1 as a boolean": person(active=1),
        "text as a number": person(income="high"),
        "a fraction as an integer": person(age=30.9),
        "text as a boolean": person(active="maybe"),
        "a list as a number": person(income=[1, 2]),
        "a param": person() | {"params": {"threshold": 0.1}},
        "an unknown param": person() | {"params": {"other": 1}},
        "a param of the wrong type": person() | {"params": {"threshold": "high"}},
        "params that are a list": person() | {"params": [1]},
        "an unknown key": person() | {"id": "7"},
        "no form": {"data": [PERSON]},
        "two forms": person() | {"inputs": PERSON},
        "a list": [PERSON],
        "records that are an object": {"dataframe_records": PERSON},
        "a split that is a list": {"dataframe_split": [PERSON]},
        "a split with another key": {"dataframe_split": split(PEOPLE)["dataframe_split"] | {"dtype": 1}},
        "a short row": {"dataframe_split": {"columns": list(PEOPLE), "data": [[1, 2]]}},
        "a short index": {"dataframe_split": split(PEOPLE)["dataframe_split"] | {"index": [0]}},
        "no rows": {"dataframe_split": {"columns": list(PEOPLE), "data": []}},
        "broken JSON": (b'{"inputs": [', JSON),
        "no body": (b"", JSON),
        "a charset": (json.dumps(person()).encode(), {"Content-Type": "application/json; charset=UTF-8"}),
        "another charset": (json.dumps(person()).encode(), {"Content-Type": "application/json; charset=latin-1"}),
        "a format parameter": (b"{}", {"Content-Type": "application/json; format=pandas-split"}),
        "another content type": (json.dumps(person()).encode(), {"Content-Type": "text/plain"}),
        "CSV with text as a number": (PEOPLE.assign(income="high").to_csv(index=False).encode(), CSV),
        "CSV with semicolons": (PEOPLE.to_csv(index=False, sep=";").encode(), CSV),
        "Parquet": (PEOPLE.to_parquet(), {"Content-Type": "application/vnd.apache.parquet"}),
    },
    "unnamed": signed_forms(FLOWERS.iloc[SOME]),
    "unsigned": table_forms(FLOWERS.iloc[SOME]) | matrix_forms(),
    "texts": {"inputs": {"inputs": ["good", "bad"]}, "instances": {"instances": ["bad"]}, "CSV": (b"0\ngood\n", CSV)},
    "with_code": {
        "ISO dates": {"dataframe_records": [{"day": "2025-03-01", "visits": 3}, {"day": "2025-03-04", "visits": 1}]},
        "CSV": (b"day,visits\n2025-03-01T10:00:00,3\n", CSV),
        "not a date": {"dataframe_records": [{"day": "soon", "visits": 3}]},
    },
    "single_precision": signed_forms(pd.DataFrame({"a": [0.1, 0.5], "b": [0.5, 0.1]})),
    "xgboost_booster": signed_forms(FLOWERS.iloc[SOME])
    | {"a missing number": split(FLOWERS[:1].assign(sepal_width=None))},
    "xgboost_classifier": table_forms(FLOWERS.iloc[SOME]) | matrix_forms() | {"an object": {"inputs": {"x": [[1]]}}},
    "lightgbm_booster": signed_forms(FLOWERS.iloc[SOME]),
    "lightgbm_classifier": table_forms(FLOWERS.iloc[SOME]) | matrix_forms(),
    "catboost_classifier": signed_forms(PEOPLE),
    "onnx_classifier": table_forms(FLOWERS.iloc[SOME])
    | matrix_forms()
    | {"by name": {"inputs": {"X": IRIS[:2].tolist()}}},
    "onnx_signed": table_forms(FLOWERS.iloc[SOME]) | matrix_forms(),
    "with_gaps": {
        "some nulls": {"dataframe_records": [{"plan": None}, {"plan": "free"}]},
        "only nulls": {"dataframe_records": [{"plan": None}]},
        "rows with no names": {"inputs": [["free"]]},
    },
    "scaler": {
        "records": SCALER_ROWS,
        "params": SCALER_ROWS | {"params": {"factor": 3, "offsets": [1, 2]}},
        "a param of the wrong type": SCALER_ROWS | {"params": {"offsets": 1}},
        "a missing column": {"dataframe_records": [{"x": 1.5}]},
        "text as a number": {"dataframe_records": [{"x": "a", "tags": []}]},
        "an exception": {"dataframe_records": [{"x": -1, "tags": ["a"]}]},
        "broken JSON": (b"{", JSON),
    },
    "chat": {
        "messages": {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0},
        "inputs": {"inputs": [[1, 2], [3, 4], [5, 6]]},
        "CSV": (b"a,b\n1,2\n", CSV),
        "Parquet": (PEOPLE.to_parquet(), {"Content-Type": "application/vnd.apache.parquet"}),
    },
    "hinted": {"inputs": {"inputs": ["a", "b"]}, "numbers": {"inputs": [1]}, "instances": {"instances": ["a"]}},
}
NEVER_GUESSED = Difference("A value is never truncated or guessed", ANSWERED, BAD)
DIFFERENCES = {
    ("churn", "a fraction as an integer"): NEVER_GUESSED,
    ("churn", "text as a boolean"): NEVER_GUESSED,
    ("churn", "CSV with semicolons"): Difference("CSV may have any separator", INVALID, ANSWERED),
    ("churn", "Parquet"): Difference("Parquet is read only by `mlflow.pyfunc`", ANSWERED, (415, "text/plain")),
    ("texts", "CSV"): Difference("A column of text must be headed with its input's name", ANSWERED, BAD),
    ("with_gaps", "only nulls"): Difference(
        "A null is the missing value that the model saw", (200, {"predictions": [0]}), (200, {"predictions": [1]})
    ),
    ("with_gaps", "rows with no names"): Difference(
        "Any form is accepted if its columns can be matched", BAD, ANSWERED
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mlflow_models.save_all(
        tmp_path_factory.mktemp("mlflow") / "models", mlflow_models.NATIVE + mlflow_models.PYFUNC
    )


@pytest.fixture(scope="module")
def native(folder, tmp_path_factory):
    """This server's workers cannot import MLflow."""
    blocked = write_files(tmp_path_factory.mktemp("path"), {"mlflow.py": "raise ModuleNotFoundError(name='mlflow')"})
    with serve(*(folder / each.__name__ for each in mlflow_models.NATIVE), env={"PYTHONPATH": str(blocked)}) as server:
        yield server


@pytest.fixture(scope="module")
def pyfunc(folder):
    with serve(*(folder / each.__name__ for each in mlflow_models.PYFUNC)) as server:
        yield server


def outcome(caller, path, case):
    reply = caller.post(path, *(case if isinstance(case, tuple) else (case, JSON)))
    if reply.status == 415:
        return reply.status, reply.headers.get_content_type()
    return reply.status, reply.json if reply.status == 200 else reply.json["error_code"]


@pytest.mark.parametrize("model", CASES)
def test_both_servers_answer_alike(model, folder, native, pyfunc):
    [port] = free_ports(1)
    inferry = pyfunc if any(each.__name__ == model for each in mlflow_models.PYFUNC) else native
    command = ["mlflow", "models", "serve", "-m", folder / model, "--env-manager=local", "--host=127.0.0.1", "-p", port]
    unlisted, answered = {}, 0
    with running(command, port, "/ping") as mlflow:
        for route in ("/ping", "/health", "/version"):
            assert mlflow.get(route).body == inferry.get(f"/mlflow/{model}{route}").body
        for name, case in CASES[model].items():
            theirs, ours = outcome(mlflow, "/invocations", case), outcome(inferry, f"/mlflow/{model}/invocations", case)
            answered += theirs[0] == 200
            if difference := DIFFERENCES.get((model, name)):
                difference.check("mlflow.md", theirs, ours)
            elif not alike(theirs, ours):
                unlisted[name] = theirs, ours
    assert unlisted == {}
    assert answered


def test_each_listed_difference_is_a_case():
    assert all(name in CASES[model] for model, name in DIFFERENCES)


def test_the_other_protocols_give_what_the_model_was_saved_to_return(native):
    expected = mlflow_models.churn_pipeline().predict_proba(PEOPLE[:1])
    np.testing.assert_allclose(native.predict("churn", [PERSON]).json["predictions"], expected)
    assert native.predict("churn", [PERSON], outputs=["predict"]).json["predictions"][0] in ("stay", "leave")
    assert [each["name"] for each in native.get("/v2/models/unnamed").json["inputs"]] == list(FLOWERS)
    assert native.get("/v2/models/without_width").json["inputs"][0]["shape"] == [-1, 4]
    assert native.predict("without_width", [IRIS[120].tolist()]).json["predictions"] == [2]
    [probability] = native.predict("xgboost_booster", [IRIS[120].tolist()]).json["predictions"]
    assert 0.5 < probability < 1


def test_the_tabular_flavors_run_on_the_fast_path_and_are_warmed_up(native):
    for model in ("churn", "xgboost_booster", "xgboost_classifier", "lightgbm_booster", "lightgbm_classifier"):
        assert f"model '{model}': the fast path runs" in native.output
    assert "input example" not in native.output


def test_a_pyfunc_model_takes_the_other_protocols_with_params_as_options(pyfunc):
    rows = [{"x": 1.5, "tags": ["a", "b"]}]
    assert pyfunc.predict("scaler", rows).json == {"predictions": [{"scaled": 3, "tags": "a+b"}]}
    reply = pyfunc.predict("scaler", rows, parameters={"factor": 4, "offsets": "[1, 2]"})
    assert reply.json["predictions"][0]["scaled"] == 9
    assert pyfunc.predict("scaler", [{"x": -1, "tags": ["a"]}]).status == 500
    assert pyfunc.predict("hinted", ["a", "b"]).json == {"predictions": ["A", "B"]}
    assert pyfunc.predict("chat", [[1, 2]]).json == {"predictions": [{"kind": "ndarray", "size": 1}]}
    assert pyfunc.predict("chat", [{"a": 1}, {"a": 2}]).json == {"predictions": [{"kind": "DataFrame", "size": 2}]}
    assert "input example" not in pyfunc.output
