"""MLflow's folders and routes, with no MLflow installed. `integrations/test_beside_mlflow.py` has the real one."""

import io
import json

import joblib
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from support.server import run_inferry, serve, write_files

from inferry.core.errors import LoadError
from inferry.repository.discovery import read_model

JSON = {"Content-Type": "application/json"}
TABLE = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [1, 0, 1, 0]})
MODEL = LogisticRegression().fit(TABLE, ["no", "no", "yes", "yes"])
BODY = {"dataframe_records": [{"a": 3, "b": 0}]}
INPUTS = [{"type": "double", "name": "a"}, {"type": "long", "name": "b"}]


def mlmodel(predict_fn="predict_proba", inputs=INPUTS, file="model.pkl"):
    """JSON is YAML too."""
    pyfunc = {"loader_module": "mlflow.sklearn", "predict_fn": predict_fn}
    return json.dumps(
        {
            "flavors": {"python_function": pyfunc, "sklearn": {"pickled_model": file}},
            "signature": {"inputs": json.dumps(inputs)},
            "saved_input_example_info": {"artifact_path": "input_example.json"},
            "mlflow_version": "2.9.2",
        }
    )


def save(folder, text=None, example='{"columns": ["a", "b"], "data": [[1, 1]]}', **files):
    joblib.dump(MODEL, pickled := io.BytesIO())
    own = {"MLmodel": text or mlmodel(), "model.pkl": pickled.getvalue(), "input_example.json": example}
    return write_files(folder, own | {"requirements.txt": "mlflow==2.9.2\nscikit-learn==1.3.0\n"} | files)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flavors: [", "MLmodel, line 1: this is not valid YAML"),
        ("run_id: 1", "MLmodel: .*missing required field `flavors`"),
        ("flavors: {spark: {}}", "MLmodel: flavors.python_function.loader_module: it is missing"),
        ("flavors: {sklearn: {}}", "MLmodel: flavors.sklearn.pickled_model: it is missing"),
        ("flavors: {sklearn: {pickled_model: 3}}", "MLmodel: flavors.sklearn.pickled_model: Expected `str`"),
        (mlmodel(file="../other.pkl"), "MLmodel: flavors.sklearn.pickled_model: expected a path inside"),
        (mlmodel(file="other.pkl"), "MLmodel: flavors.sklearn: its file other.pkl does not exist"),
        (mlmodel(inputs=[{"type": "decimal"}]), r"MLmodel: signature.inputs: .*'decimal' - at `\$\[0\].type`"),
        (mlmodel(inputs=INPUTS * 2), "MLmodel: signature.inputs: expected a different name"),
        (b"\xff\x00\x01", "MLmodel is not valid YAML"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named_with_its_field(tmp_path, text, message):
    with pytest.raises(LoadError, match=message):
        read_model("m", save(tmp_path, text), "")


@pytest.mark.parametrize("encode", [lambda text: text.encode("utf-16"), lambda text: text.encode("utf-8-sig")])
def test_a_file_that_an_editor_has_saved_is_read(tmp_path, encode):
    assert read_model("m", save(tmp_path, encode(mlmodel())), "").metadata["mlflow"]["predict_fn"] == "predict_proba"


@pytest.mark.parametrize(
    ("files", "runtime"),
    [({"model.py": "def predict(x): ..."}, "python"), ({"inferry.toml": 'runtime = "mlflow"'}, "mlflow")],
)
def test_a_user_may_say_how_else_to_load_the_folder(tmp_path, files, runtime):
    assert read_model("m", save(tmp_path, **files), "").runtime == runtime


def test_a_predict_fn_that_the_model_lacks_fails_the_load(tmp_path):
    ended = run_inferry("check", save(tmp_path / "m", mlmodel("predict_joint_log_proba")))
    assert ended.returncode == 1
    assert (
        "MLmodel: flavors.python_function.predict_fn: LogisticRegression has no method" in ended.stdout + ended.stderr
    )


def test_one_model_is_served_at_the_root_and_only_its_probes_need_no_key(tmp_path):
    key = {"Authorization": "Bearer secret-key"}
    save(tmp_path / "churn/2")
    with serve(tmp_path / "churn", env={"INFERRY_API_KEY": "secret-key"}) as server:
        assert [server.get(path).status for path in ("/ping", "/health", "/version")] == [200, 200, 401]
        assert server.get("/version", key).body == b"2.9.2"
        refused = server.post("/invocations", BODY, JSON)
        assert (refused.status, refused.json["error_code"]) == (401, "UNAUTHENTICATED")
        reply = server.post("/invocations", BODY, JSON | key)
        assert reply.json["predictions"][0] == pytest.approx(MODEL.predict_proba(TABLE)[3])
        assert reply.headers["inferry-model-version"] == "2"
        assert "input example" not in server.output


def test_several_models_are_named_in_the_path_and_any_model_answers(tmp_path):
    save(tmp_path / "churn", example='{"columns": ["a"], "data": [[1]]}')
    write_files(tmp_path, {"shout.py": "def predict(text: str, repeat: int = 1) -> str: return text.upper() * repeat"})
    with serve(tmp_path) as server:
        assert (
            "fails on its input example, input_example.json: the model's signature needs the inputs 'b'"
            in server.output
        )
        assert server.post("/mlflow/churn/invocations", BODY, JSON).status == 200
        shouted = server.post("/mlflow/shout/invocations", {"inputs": ["a"], "params": {"repeat": 2}}, JSON)
        assert shouted.json == {"predictions": ["AA"]}
        for path in ("/invocations", "/mlflow/other/invocations"):
            reply = server.post(path, BODY, JSON)
            assert (reply.status, reply.json["error_code"]) == (404, "RESOURCE_DOES_NOT_EXIST")
        assert server.get("/mlflow/other/ping").status == 503
        csv = server.post("/mlflow/churn/invocations", b"a,b\n1,1\n,1\n", {"Content-Type": "text/csv"})
        assert csv.json["message"].startswith("line 3: ")
        rows = {"dataframe_split": {"columns": ["a", "b"], "data": [[3, 0]] * 40_000}}
        assert len(server.post("/mlflow/churn/invocations", rows, JSON).json["predictions"]) == 40_000
