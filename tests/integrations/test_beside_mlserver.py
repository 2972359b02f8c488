"""One folder, served by the real MLServer and by Inferry, and called through MLServer's codecs over HTTP and gRPC.

Each case is in `support/mlserver_client.py`. `DIFFERENCES` has all those that may differ.
"""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import catboost
import joblib
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.linear_model import LogisticRegression
from support import mlflow_models
from support.mlflow_models import IRIS, IS_VIRGINICA, SPECIES
from support.real_peers import Difference, alike, running
from support.real_triton import free_ports
from support.server import REPOSITORY, serve, wait_for, write_files

from bench import migrations

pytestmark = pytest.mark.timeout(900)  # The first run installs the peers.

ECHO = """
from mlserver import MLModel
from mlserver.codecs import Base64Codec, DatetimeCodec, NumpyCodec, StringCodec
from mlserver.errors import InferenceError
from mlserver.types import InferenceResponse
from mlserver.utils import get_model_uri

CODECS = {"numbers": NumpyCodec, "words": StringCodec, "files": Base64Codec, "moments": DatetimeCodec}

class Echo(MLModel):
    async def load(self):
        with open(await get_model_uri(self.settings)) as file:
            self.suffix = file.read() + self.settings.parameters.extra["mark"]
        return True

    async def predict(self, payload):
        if payload.inputs[0].name == "refused":
            raise InferenceError("no")
        outputs = [
            CODECS[each.name].encode_output(each.name, self.decode(each, StringCodec)) for each in payload.inputs
        ]
        seen = {
            "greeting": getattr(payload.parameters, "greeting", "") + self.suffix,
            "team": payload.parameters.headers["x-team"],
            "asked": " ".join(each.name for each in payload.outputs or ()),
            "own_id": payload.id == "mine",
        }
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=outputs, parameters=seen)
"""
DOUBLER = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyRequestCodec, decode_args

class Doubler(MLModel):
    @decode_args
    async def predict(self, values: np.ndarray) -> np.ndarray:
        return values * 2

class Batched(MLModel):
    async def predict(self, payload):
        values = self.decode_request(payload, NumpyRequestCodec)
        return self.encode_response(np.column_stack([values * 2, np.full(len(values), len(values))]))
"""
SKLEARN, MLFLOW = "mlserver_sklearn.SKLearnModel", "mlserver_mlflow.MLflowRuntime"
PLAN = {"name": "plan", "datatype": "BYTES", "shape": [-1, 1], "parameters": {"content_type": "str"}}
DAY = {"name": "day", "datatype": "BYTES", "shape": [-1, 1], "parameters": {"content_type": "datetime"}}
CLIENTS_MISTAKE = Difference("Data that does not fit the model is a 400", "INTERNAL", "INVALID_ARGUMENT")
DIFFERENCES = {
    **{
        f"{model}, too few columns": CLIENTS_MISTAKE
        for model in ("iris", "xgboost-classifier", "xgboost-booster", "lightgbm", "catboost", "mlflow-tensor")
    },
    **{f"{model}, a missing column": CLIENTS_MISTAKE for model in ("churn", "mlflow-churn")},
}


def model_folder(root, path, implementation, settings=None, **parameters):
    content = {"implementation": implementation, "parameters": parameters, **(settings or {})}
    return write_files(root / "models" / path, {"model-settings.json": json.dumps(content)})


def save_models(root):
    for version, strength in (("v1.0", 1), ("v1.1", 1e-4)):
        folder = model_folder(root, f"flowers/{version}", SKLEARN, {"name": "iris"}, version=version)
        joblib.dump(
            LogisticRegression(C=strength, max_iter=500).fit(IRIS, SPECIES + 1 / strength), folder / "model.joblib"
        )
    options = {"uri": "./files/forest.bin", "content_type": "pd", "extra": {"predict_fn": "predict_proba"}}
    (folder := model_folder(root, "churn", SKLEARN, {"inputs": [PLAN]}, **options) / "files").mkdir()
    joblib.dump(mlflow_models.churn_pipeline(), folder / "forest.bin")
    folder = model_folder(root, "xgboost-classifier", "mlserver_xgboost.XGBoostModel")
    xgboost.XGBClassifier(n_estimators=5).fit(IRIS, SPECIES).save_model(folder / "model.json")
    folder = model_folder(root, "xgboost-booster", "mlserver_xgboost.XGBoostModel")
    xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(IRIS, IS_VIRGINICA), 5).save_model(
        folder / "model.ubj"
    )
    folder = model_folder(root, "lightgbm", "mlserver_lightgbm.LightGBMModel")
    lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(IRIS, IS_VIRGINICA), 5).save_model(
        folder / "model.bst"
    )
    folder = model_folder(root, "catboost", "mlserver_catboost.CatboostModel")
    catboost.CatBoostClassifier(5, verbose=0, allow_writing_files=False).fit(IRIS, SPECIES).save_model(
        folder / "model.cbm"
    )
    saved = {"churn": mlflow_models.churn, "tensor": mlflow_models.xgboost_classifier, "scaler": mlflow_models.scaler}
    for name, save in saved.items():
        save(model_folder(root, f"mlflow-{name}", MLFLOW, uri="model") / "model")
    mlflow_models.texts(root / ".texts")
    shutil.copy(root / ".texts/model.pkl", model_folder(root, "texts", SKLEARN))
    mlflow_models.with_code(root / ".weekdays")
    folder = model_folder(root, "weekdays", SKLEARN, {"inputs": [DAY]})
    for file in ("model.pkl", "code/weekday_steps.py"):
        shutil.copy(root / ".weekdays" / file, folder)
    python = f'python = "{migrations.install()}"'
    folder = model_folder(root, "echo", "models.Echo", uri="suffix.txt", version="3", extra={"mark": "!"})
    write_files(folder, {"models.py": ECHO, "suffix.txt": ", world", "inferry.toml": python})
    for name, settings in (("Doubler", {}), ("Batched", {"max_batch_size": 8, "max_batch_time": 0.3})):
        folder = model_folder(root, name.lower(), f"shared_runtime.{name}", settings)
        write_files(folder, {"inferry.toml": python})
    write_files(root, {"shared_runtime.py": DOUBLER})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    save_models(root := tmp_path_factory.mktemp("mlserver"))
    http, grpc = free_ports(2)
    settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc, "parallel_workers": 0, "debug": False}
    return write_files(
        root, {"settings.json": json.dumps(settings | {"metrics_endpoint": None, "server_name": "mine"})}
    )


@pytest.fixture(scope="module")
def inferry(root):
    with serve(root) as server:
        yield server


def outcomes(http, grpc):
    command = [migrations.install() / "bin/python", "-P", REPOSITORY / "tests/support/mlserver_client.py", http, grpc]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_both_servers_answer_alike(root, inferry):
    settings, ours = json.loads((root / "settings.json").read_text()), outcomes(inferry.http, inferry.grpc)
    ready = "/v2/health/ready"
    path = str(root / "models/weekdays")  # Unlike Inferry, MLServer does not look for a pickle's modules beside it.
    with running(["mlserver", "start", root], settings["http_port"], ready, PYTHONPATH=path) as mlserver:
        wait_for(
            lambda: all(
                mlserver.get(f"/v2/models/{name}/ready").status == 200
                for name in inferry.get("/v1/models").json["models"]
            )
        )
        theirs = outcomes(mlserver.http, f"127.0.0.1:{settings['grpc_port']}")
        assert mlserver.get("/v2").json["name"] == inferry.get("/v2").json["name"]
        declared = [each | {"parameters": ...} for each in inferry.get("/v2/models/churn").json["inputs"]]
        assert alike(mlserver.get("/v2/models/churn").json["inputs"], declared)
    unlisted = {}
    for case in theirs:
        if difference := DIFFERENCES.get(case) or DIFFERENCES.get(case.rpartition(", ")[0]):
            difference.check("mlserver.md", theirs[case], ours[case])
        elif not alike(theirs[case], ours[case]):
            unlisted[case] = theirs[case], ours[case]
    assert unlisted == {}
    assert DIFFERENCES.keys() <= {*theirs, *(case.rpartition(", ")[0] for case in theirs)}
    assert sum(isinstance(each, list) for each in theirs.values()) > len(theirs) / 2


def test_a_custom_class_is_batched_as_its_settings_say(inferry):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda number: inferry.predict("batched", [{"values": [number]}]), range(8)))
    rows = np.array([reply.json["predictions"][0] for reply in replies])
    assert rows[:, 0].tolist() == list(range(0, 16, 2))
    assert rows[:, 1].max() > 1


def test_the_other_protocols_give_the_output_of_predict_fn(inferry):
    person = {"age": 30, "income": 40.5, "score": 0.25, "plan": "free", "active": True}
    for model in ("churn", "mlflow-churn"):
        assert sum(inferry.predict(model, [person]).json["predictions"][0]) == pytest.approx(1)
    body, headers = {"dataframe_records": [person]}, {"Content-Type": "application/json"}
    assert (
        inferry.post("/mlflow/mlflow-churn/invocations", body, headers).json == inferry.predict("churn", [person]).json
    )
