"""Models that the real MLflow saves, in each of the flavors that Inferry treats in its own way."""

import contextlib
import functools
import os
import sys

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from support.server import write_files

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
from mlflow.models import infer_signature

IRIS, SPECIES = load_iris(return_X_y=True)
FLOWERS = pd.DataFrame(IRIS, columns=["sepal length", "sepal_width", "petal_length", "petal_width"])
IS_VIRGINICA = (SPECIES == 2).astype(int)
_STEPS = """
def with_weekday(table):
    return table.assign(day=table["day"].dt.dayofweek)
"""
_SCALER = """
import mlflow
import pandas as pd

class Scaler(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        if (model_input["x"] < 0).any():
            raise ValueError("x is negative")
        scaled = model_input["x"] * params["factor"] + sum(params["offsets"])
        return pd.DataFrame({"scaled": scaled, "tags": model_input["tags"].map("+".join).astype(object)})

mlflow.models.set_model(Scaler())
"""
_CHAT = """
import mlflow

class Chat(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return {"kind": type(model_input).__name__, "size": len(model_input)}

mlflow.models.set_model(Chat())
"""
_HINTED = """
import mlflow

class Shout(mlflow.pyfunc.PythonModel):
    def predict(self, model_input: list[str], params=None) -> list[str]:
        return [text.upper() for text in model_input]

mlflow.models.set_model(Shout())
"""


@functools.cache
def customers():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": random.integers(18, 80, 200),
            "income": random.normal(50, 10, 200),
            "score": random.random(200).astype("float32"),
            "plan": random.choice(["free", "plus", "pro"], 200),
            "active": random.random(200) > 0.5,
        }
    )
    return table, np.where(table["income"] + 10 * (table["plan"] == "pro") > 52, "stay", "leave")


def churn_pipeline():
    encoder = make_column_transformer(
        (SimpleImputer(), ["age", "income", "score"]),
        (OneHotEncoder(handle_unknown="ignore"), ["plan"]),
        ("passthrough", ["active"]),
    )
    return make_pipeline(encoder, RandomForestClassifier(10, random_state=0)).fit(*customers())


def _save(flavor, model, folder, **options):
    """MLflow would take seconds to infer the requirements. These pin releases that are not installed."""
    pins = ["mlflow==3.0.0", "scikit-learn==1.6.0"]
    if flavor is mlflow.pyfunc:
        flavor.save_model(str(folder), python_model=model, pip_requirements=pins, **options)
    else:
        flavor.save_model(model, str(folder), pip_requirements=pins, **options)


def _sklearn(model, folder, **options):
    _save(mlflow.sklearn, model, folder, **{"serialization_format": "cloudpickle", **options})


def churn(folder):
    table = customers()[0]
    signature = infer_signature(table, np.zeros((1, 2)), params={"threshold": 0.5})
    _sklearn(churn_pipeline(), folder, signature=signature, input_example=table[:2], pyfunc_predict_fn="predict_proba")


def unnamed(folder):
    """Only the signature knows the names of the columns."""
    model = LogisticRegression(max_iter=500).fit(IRIS, SPECIES)
    options = {"serialization_format": "skops", "pyfunc_predict_fn": "predict_log_proba"}
    _sklearn(model, folder, signature=infer_signature(FLOWERS), **options)


def unsigned(folder):
    targets = np.column_stack([SPECIES, IS_VIRGINICA])
    _sklearn(RandomForestClassifier(5, random_state=0).fit(IRIS, targets), folder, pyfunc_predict_fn="predict_proba")


def with_gaps(folder):
    """Its answer is 1 for a missing plan, and 0 for one that it does not know."""
    table = pd.DataFrame({"plan": ["free", np.nan]}, dtype=object)
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore", drop="first"), ["plan"]))
    _sklearn(make_pipeline(encoder, LogisticRegression(C=100)).fit(table, [0, 1]), folder)


def without_width(folder):
    """Only the signature knows the number of columns."""
    model = make_pipeline(FunctionTransformer(lambda rows: rows[:, 2:]), LogisticRegression()).fit(IRIS, SPECIES)
    _sklearn(model, folder, signature=infer_signature(IRIS))


def texts(folder):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(["good day", "bad day"], ["up", "down"])
    _sklearn(model, folder, signature=infer_signature(np.array(["good"])))


def with_code(folder):
    steps = write_files(folder.parent / ".code", {"weekday_steps.py": _STEPS}) / "weekday_steps.py"
    with contextlib.ExitStack() as stack:
        sys.path.insert(0, str(steps.parent))
        stack.callback(sys.path.remove, str(steps.parent))
        from weekday_steps import with_weekday

        table = pd.DataFrame({"day": pd.date_range("2025-01-01", periods=30), "visits": np.arange(30)})
        model = make_pipeline(FunctionTransformer(with_weekday), Ridge()).fit(table, table["day"].dt.dayofweek)
        _sklearn(model, folder, signature=infer_signature(table), code_paths=[str(steps)])


def single_precision(folder):
    """In float32, 0.1 is not above 0.1. Widened to float64, it is."""
    table = pd.DataFrame({"a": [0.1, 0.5], "b": [0.5, 0.1]}, dtype="float32")
    model = make_pipeline(FunctionTransformer(lambda rows: (rows > 0.1) * 1.0), Ridge(0.01)).fit(table, [0, 100])
    _sklearn(model, folder, signature=infer_signature(table))


def xgboost_booster(folder):
    booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(FLOWERS, IS_VIRGINICA), 5)
    _save(mlflow.xgboost, booster, folder, input_example=FLOWERS[:2])


def xgboost_classifier(folder):
    model = xgboost.XGBClassifier(n_estimators=5).fit(IRIS, SPECIES)
    _save(mlflow.xgboost, model, folder, signature=infer_signature(IRIS, SPECIES))


def lightgbm_booster(folder):
    options = {"objective": "multiclass", "num_class": 3, "verbose": -1}
    booster = lightgbm.train(options, lightgbm.Dataset(FLOWERS, SPECIES), 5)
    _save(mlflow.lightgbm, booster, folder, signature=infer_signature(FLOWERS))


def lightgbm_classifier(folder):
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(FLOWERS, np.array(["a", "b", "c"])[SPECIES])
    _save(mlflow.lightgbm, model, folder)


def catboost_classifier(folder):
    model = catboost.CatBoostClassifier(5, cat_features=["plan"], verbose=0, allow_writing_files=False)
    _save(mlflow.catboost, model.fit(*customers()), folder, signature=infer_signature(customers()[0]))


def onnx_classifier(folder):
    graph = to_onnx(LogisticRegression(max_iter=500).fit(IRIS, SPECIES), IRIS[:1].astype("float32"))
    _save(mlflow.onnx, graph, folder, onnx_execution_providers=["CPUExecutionProvider"])


def onnx_signed(folder):
    graph = to_onnx(LogisticRegression(max_iter=500).fit(IRIS, SPECIES), rows := IRIS[:1].astype("float32"))
    _save(
        mlflow.onnx, graph, folder, onnx_execution_providers=["CPUExecutionProvider"], signature=infer_signature(rows)
    )


def _from_code(source, folder, **options):
    script = write_files(folder.parent / ".code" / folder.name, {"model.py": source}) / "model.py"
    _save(mlflow.pyfunc, str(script), folder, **options)


def scaler(folder):
    example = pd.DataFrame({"x": [1.0], "tags": [["a", "b"]]})
    result = pd.DataFrame({"scaled": [2.0], "tags": ["a+b"]})
    _from_code(_SCALER, folder, signature=infer_signature(example, result, {"factor": 2.0, "offsets": [0.0]}))


def chat(folder):
    _from_code(_CHAT, folder)


def hinted(folder):
    _from_code(_HINTED, folder, input_example=["a"])


NATIVE = [churn, unnamed, unsigned, texts, with_code, single_precision, xgboost_booster, xgboost_classifier]
NATIVE += [lightgbm_booster, lightgbm_classifier, catboost_classifier, onnx_classifier, onnx_signed]
NATIVE += [with_gaps, without_width]
PYFUNC = [scaler, chat, hinted]


def save_all(folder, savers):
    folder.mkdir(exist_ok=True)
    for save in savers:
        save(folder / save.__name__)
    return folder
