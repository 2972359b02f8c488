"""MLServer's settings files, with no MLServer installed. `integrations/test_beside_mlserver.py` has the real one."""

import base64
import io
import json

import joblib
import pytest
from sklearn.dummy import DummyRegressor
from support.server import run_inferry, serve, wait_for, write_files

from inferry.core.errors import LoadError
from inferry.repository.discovery import read_model
from inferry.repository.repository import ModelRepository

SKLEARN = "mlserver_sklearn.SKLearnModel"
ROW = {"inputs": [{"name": "any", "datatype": "FP64", "shape": [1, 1], "data": [0]}]}


def save(folder, constant=1, file="model.joblib", settings=None, **parameters):
    joblib.dump(DummyRegressor().fit([[0]], [constant]), pickled := io.BytesIO())
    content = {"implementation": SKLEARN, "parameters": parameters, **(settings or {})}
    return write_files(folder, {file: pickled.getvalue(), "model-settings.json": json.dumps(content)})


def tensor(content_type):
    return {"name": "x", "datatype": "BYTES", "shape": [-1], "parameters": {"content_type": content_type}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"implementation": None}}, "implementation: Expected `str`"),
        ({"settings": {"name": "a/b"}}, "name: Expected `str` matching"),
        ({"settings": {"max_batch_size": "many"}}, "max_batch_size: Expected `int`"),
        ({"settings": {"inputs": [tensor("pillow")]}}, r"inputs\[0\].parameters.content_type: 'pillow' is not"),
        ({"settings": {"outputs": [tensor("base64")]}}, r"outputs\[0\].parameters.content_type: 'base64' is not"),
        ({"content_type": "img"}, "parameters.content_type: 'img' is not supported"),
        ({"uri": "gs://bucket/model"}, "parameters.uri: only a path is supported"),
        ({"uri": "./other.joblib"}, "parameters.uri: expected a folder with model.joblib"),
        ({"extra": {"predict_fn": 3}}, "parameters.extra.predict_fn: expected the name of a method"),
    ],
)
def test_a_setting_that_is_wrong_or_unsupported_fails_the_load_by_name(tmp_path, options, message):
    with pytest.raises(LoadError, match=f"model-settings.json: {message}"):
        read_model("m", save(tmp_path, **options), "")


def test_broken_json_is_named_by_its_line_and_a_key_without_effect_is_noted(tmp_path):
    with pytest.raises(LoadError, match=r"model-settings\.json, line 2: this is not valid JSON"):
        read_model("m", write_files(tmp_path, {"model-settings.json": '{\n"name": }'}), "")
    spec = read_model("m", save(tmp_path, settings={"cache_enabled": True}, predict_fn="predict_proba"), "")
    assert [note.split("'")[1] for note in spec.notes] == ["cache_enabled", "parameters.predict_fn"]
    settings = {"implementation": "mlserver_xgboost.XGBoostModel"}
    folder = save(tmp_path / "trees", file="model.json", settings=settings, extra={"predict_fn": "predict_proba"})
    assert [note.split("'")[1] for note in read_model("m", folder, "").notes] == ["parameters.extra.predict_fn"]


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [(["9", "10"], ["9", "10"]), (["v1.0", "v1.1"], ["1", "2"]), (["0", "1"], ["2", "3"]), (["5", None], ["6", "7"])],
)
def test_folders_with_one_name_are_its_versions_and_no_number_is_another_versions_label(tmp_path, labels, numbers):
    for index, label in enumerate(labels):
        save(tmp_path / f"group/folder-{-index}", settings={"name": "m"}, version=label)
    repository = ModelRepository([tmp_path])
    plan = repository.plan("m", repository.locate("m"))
    assert [(each.spec.version, each.spec.version_label or None) for each in plan[::-1]] == [
        *zip(numbers, labels, strict=True)
    ]


def test_two_folders_with_one_name_and_version_are_an_error(tmp_path):
    for folder in "ab":
        save(tmp_path / folder, settings={"name": "m"}, version="v1")
    with pytest.raises(LoadError, match="two models are named 'm'"):
        ModelRepository([tmp_path]).initial_scan()


def test_a_folder_is_served_by_its_settings_on_demand_and_watched(tmp_path):
    models = tmp_path / "root/models"
    save(models / "first", 1, "files/weights.bin", {"name": "price"}, uri="files/weights.bin", version="v1")
    save(tmp_path / "elsewhere", 7)
    save(models / "outside", uri=str(tmp_path / "elsewhere/model.joblib"))
    write_files(tmp_path / "root", {"settings.json": '{"server_name": "mine", "debug": "true", "http_port": 1}'})
    with serve(tmp_path / "root", "--model-control-mode=on-demand", "--watch") as server:
        assert server.get("/v2").json["name"] == "mine"
        assert "settings.json: 'debug' has no effect" in server.output
        reply = server.post("/v2/models/price/versions/v1/infer", ROW).json
        assert (reply["model_version"], reply["outputs"][0]["shape"], reply["outputs"][0]["data"]) == (
            "v1",
            [1, 1],
            [1],
        )
        assert server.predict("outside", [[0]]).json == {"predictions": [7]}
        save(models / "second", 2, settings={"name": "price"}, version="v2")
        wait_for(lambda: server.predict("price", [[0]]).json == {"predictions": [2]}, "the new version")
        assert server.post("/v2/models/price/versions/v1/infer", ROW).json["outputs"][0]["data"] == [1]


def test_a_folder_is_exported_and_imported_under_the_name_that_it_declares(tmp_path):
    folder = save(tmp_path / "source", 4, "files/weights.bin", {"name": "price"}, uri="files/weights.bin")
    assert run_inferry("export", folder, "-o", bundle := tmp_path / "price.inferry.tar.gz").returncode == 0
    (models := tmp_path / "models").mkdir()
    assert "its files name the model 'price'" in run_inferry("import", bundle, models, "--name", "other").stderr
    assert run_inferry("import", bundle, models).returncode == 0
    with serve(models) as server:
        assert server.predict("price", [[0]]).json == {"predictions": [4]}


def test_any_model_takes_the_content_types(tmp_path):
    with serve(write_files(tmp_path, {"size.py": "def predict(data: bytes) -> int: return len(data)"})) as server:
        given = tensor("base64") | {"name": "input-1", "shape": [1, 1], "data": [base64.b64encode(b"\xff\0").decode()]}
        assert server.post("/v2/models/size/infer", {"inputs": [given]}).json["outputs"][0]["data"] == [2]


def test_a_custom_class_says_that_it_needs_mlserver(tmp_path):
    ended = run_inferry("check", save(tmp_path / "m", settings={"implementation": "models.Mine"}))
    assert "a custom class needs the package mlserver" in ended.stdout + ended.stderr
