"""scikit-learn, XGBoost and LightGBM models, served from their files and compared with a direct call."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from support.discovery import discover
from support.server import serve, write_files
from support.tables import ROUTES, ask, assert_same, customers

import inferry
from inferry.client.arguments import name_inputs, to_arrays, to_tensors
from inferry.core.request import Request
from inferry.engine.checks import Checker
from inferry.runtimes import loading

TABLE, LABELS = customers()
CODED = TABLE.astype({"country": "category"})
CLASSES = np.unique(LABELS, return_inverse=True)[1]
MATRIX = TABLE[["amount", "visits", "member"]].fillna(0).to_numpy(float)
TEXTS = pd.DataFrame({"text": [f"{label} order {index % 3}" for index, label in enumerate(LABELS)]})
BOTH = ["predict", "predict_proba"]
TREES = {"n_estimators": 8, "n_jobs": 1}


def prepared(estimator, encoder=None):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = (numbers, ["amount", "visits"]), (encoder or OneHotEncoder(), ["country"])
    return make_pipeline(make_column_transformer(*steps, remainder="passthrough"), estimator)


def xgb(kind=xgboost.XGBClassifier, **more):
    return kind(enable_categorical=True, **TREES | more)


def lgb(kind=lightgbm.LGBMClassifier, **more):
    return kind(verbose=-1, min_child_samples=5, min_data_per_group=5, **TREES | more)


def save(model, path):
    if path.suffix == ".skops":
        skops.io.dump(model, path)
    elif path.suffix == ".joblib":
        joblib.dump(model, path)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
    else:
        getattr(model, "booster_", model).save_model(path)
    return path


@pytest.fixture(scope="module")
def models():
    return {
        "pipeline.joblib": prepared(LogisticRegression()).fit(TABLE, LABELS),
        "forest.skops": RandomForestClassifier(**TREES, random_state=0).fit(MATRIX, LABELS),
        "xgb.json": xgb().fit(CODED, CLASSES),
        "lgb.txt": lgb().fit(CODED, CLASSES),
    }


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for file, model in models.items():
        save(model, folder / file)
    with serve(folder) as server:
        yield server


@pytest.fixture
def load(monkeypatch):
    """Loads a file in this process, which has imported the libraries already. A worker takes seconds to."""
    monkeypatch.syspath_prepend("")
    return lambda path: loading.load(discover([path])[path.stem])


def call(runtime, rows, outputs=("predict",)):
    signature = runtime.description.signatures["predict"]
    request = Request(to_tensors(signature, name_inputs(signature, rows)), None, tuple(outputs))
    inputs, form = Checker(signature).check(request)
    return to_arrays(runtime.run("predict", inputs, {}, form.outputs, form.rows))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("file", "table"), [("pipeline.joblib", TABLE), ("xgb.json", CODED), ("lgb.txt", CODED)])
def test_mixed_columns_with_empty_cells_are_matched_by_name(server, models, route, file, table):
    got = ask(server, route, file.split(".")[0], TABLE.iloc[:, ::-1], BOTH)
    for output in BOTH:
        assert_same(got[output], getattr(models[file], output)(table))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_matrix_goes_by_any_name_and_text_labels_come_back_whole(server, models, route, dtype):
    rows = MATRIX.astype(dtype)
    got = ask(server, route, "forest", {"anything": rows}, BOTH)
    assert "élevé" in got["predict"]
    for output in BOTH:
        assert_same(got[output], getattr(models["forest.skops"], output)(rows))


def test_rows_may_be_plain_lists_and_the_default_output_is_predict(server, models):
    rows = TABLE[:9].astype(object).where(TABLE.notna(), None).to_numpy().tolist()
    assert server.predict("pipeline", rows).json["predictions"] == [*models["pipeline.joblib"].predict(TABLE[:9])]
    assert server.predict("forest", MATRIX.tolist()).json["predictions"] == [*models["forest.skops"].predict(MATRIX)]


@pytest.mark.parametrize(("file", "table"), [("pipeline.joblib", TABLE), ("xgb.json", CODED), ("lgb.txt", CODED)])
def test_single_rows_from_many_callers_get_their_own_answers(server, models, file, table):
    def one(row):
        return ask(server, "v1", file.split(".")[0], TABLE[row : row + 1], ["predict_proba"])["predict_proba"][0]

    with ThreadPoolExecutor(8) as pool:
        assert_same(np.array(list(pool.map(one, range(24)))), models[file].predict_proba(table[:24]))


def test_tabular_models_batch_with_no_settings(server):
    assert server.output.count("batches of up to 16384 rows") == 4


@pytest.mark.parametrize("model", ["pipeline", "xgb", "lgb"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"amount": "12"}, "input 'amount': expected a number"),
        ({"country": 3}, "input 'country': expected a string, got 3"),
        ({"colour": 1}, "unexpected inference input 'colour'"),
    ],
)
def test_a_cell_of_the_wrong_type_is_refused_by_column(server, model, change, message):
    reply = server.predict(model, [{"amount": 1, "visits": 1, "country": "fr", "member": True} | change])
    assert reply.status == 400
    assert message in reply.error


@pytest.mark.parametrize(
    ("model", "row", "message"),
    [
        ("pipeline", [1, 1, "zz", True], "zz"),
        ("xgb", [1, 1, "zz", True], "input 'country': unknown category 'zz'"),
        ("forest", [1, 2], "expected [-1, 3], got [1, 2]"),
        ("forest", [1, 2, 1e300], "too large"),
    ],
)
def test_a_value_that_the_model_refuses_is_the_callers_fault(server, model, row, message):
    reply = server.predict(model, [row])
    assert reply.status == 400
    assert message in reply.error


def test_no_rows_give_no_rows(server):
    got = ask(server, "http", "forest", {"x": MATRIX[:0]}, ["predict_proba"])
    assert got["predict_proba"].shape == (0, 3)


NUMBERS = pd.DataFrame(MATRIX, columns=["sum paid", "input", "member"])
GAPLESS = TABLE.fillna({"country": "de", "amount": 0})
ORDERED = TABLE.astype({"country": pd.CategoricalDtype(["jp", "fr", "de"], ordered=True)})
NUMBERED = CODED.astype({"visits": "category"})
FLAGGED = CODED.astype({"member": "category"})
FILLED = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
TARGETS = np.column_stack([MATRIX[:, 0], CLASSES])
LINEAR = LogisticRegression(max_iter=1000)
VOTERS = [("a", prepared(LINEAR)), ("b", prepared(RandomForestClassifier(**TREES)))]
WORDS = make_column_transformer((TfidfVectorizer(), "text"), ("passthrough", ["visits"]))
KINDS = {
    "named numbers": ("m.pkl", LinearRegression(), NUMBERS, CLASSES),
    "two targets": ("m.joblib", LinearRegression(), MATRIX, TARGETS),
    "boolean labels": ("m.joblib", LINEAR, MATRIX, CLASSES > 0),
    "several labels a row": ("m.joblib", OneVsRestClassifier(LINEAR), MATRIX, np.eye(3, dtype=int)[CLASSES]),
    "clusters": ("m.joblib", KMeans(3, n_init=1), MATRIX.astype("float32"), None),
    "pipeline in skops": ("m.skops", prepared(LINEAR), TABLE, LABELS),
    "imputed text": ("m.joblib", prepared(LINEAR, FILLED), TABLE, LABELS),
    "target encoding": ("m.joblib", prepared(LINEAR, TargetEncoder()), TABLE, LABELS),
    "every column encoded": ("m.joblib", make_pipeline(OrdinalEncoder(), LINEAR), GAPLESS, LABELS),
    "a text column": ("m.joblib", make_pipeline(WORDS, LINEAR), TEXTS.assign(visits=TABLE.visits, id="a"), LABELS),
    "grid search": ("m.joblib", GridSearchCV(prepared(LINEAR), {}, cv=2), TABLE, LABELS),
    "voting": ("m.joblib", VotingClassifier(VOTERS, voting="soft"), TABLE, LABELS),
    "histogram boosting": ("m.joblib", HistGradientBoostingClassifier(max_iter=5), CODED, LABELS),
    "xgboost in joblib": ("m.joblib", xgb(), CODED, CLASSES),
    "xgboost in a pipeline": ("m.joblib", prepared(xgb()), TABLE, CLASSES),
    "xgboost binary": ("m.ubj", xgb(), CODED, CLASSES > 0),
    "xgboost raw margins": ("m.json", xgb(objective="binary:logitraw"), MATRIX, CLASSES > 0),
    "xgboost hinge": ("m.json", xgb(objective="binary:hinge"), MATRIX, CLASSES > 0),
    "xgboost regressor of shares": (
        "m.json",
        xgb(xgboost.XGBRegressor, objective="binary:logistic"),
        MATRIX,
        CLASSES / 4,
    ),
    "xgboost softmax": ("m.json", xgb(objective="multi:softmax"), MATRIX, CLASSES),
    "xgboost linear": ("m.json", xgb(booster="gblinear"), MATRIX, CLASSES),
    "xgboost linear softmax": ("m.json", xgb(booster="gblinear", objective="multi:softmax"), MATRIX, CLASSES),
    "xgboost dart": ("m.json", xgb(booster="dart"), CODED, CLASSES),
    "xgboost two targets": ("m.json", xgb(xgboost.XGBRegressor), NUMBERS, TARGETS),
    "xgboost several labels a row": ("m.json", xgb(), MATRIX, np.eye(3, dtype=int)[CLASSES]),
    "xgboost numbered categories": ("m.json", xgb(), NUMBERED, CLASSES),
    "lightgbm in joblib": ("m.joblib", lgb(), CODED, LABELS),
    "lightgbm in a pipeline": ("m.joblib", prepared(lgb()), TABLE, LABELS),
    "lightgbm binary": ("m.txt", lgb(), MATRIX, CLASSES > 0),
    "lightgbm regression": ("m.lgb", lgb(lightgbm.LGBMRegressor), CODED, CLASSES),
    "lightgbm numbered categories": ("m.txt", lgb(), NUMBERED, CLASSES),
    "lightgbm boolean categories": ("m.txt", lgb(), FLAGGED, CLASSES),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names", "error::FutureWarning")
@pytest.mark.parametrize(("file", "model", "rows", "target"), KINDS.values(), ids=KINDS)
def test_each_kind_of_model_answers_as_it_does_when_called(load, tmp_path, file, model, rows, target):
    runtime = load(save(model.fit(rows, target), tmp_path / file))
    for output in [name for name in BOTH if hasattr(model, name)]:
        expected = getattr(model, output)(rows)
        assert_same(call(runtime, rows, [output])[output], expected)
        for row in range(3):  # Alone, a row with an empty cell shows nothing of that column's type.
            assert_same(call(runtime, rows[row : row + 1], [output])[output], expected[row : row + 1])
    assert runtime.description.signatures["predict"].max_batch_size == 16384


def test_a_text_pipeline_takes_plain_texts(load, tmp_path):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS.text, LABELS)
    runtime = load(save(model, tmp_path / "m.joblib"))
    assert_same(call(runtime, [*TEXTS.text, ""])["predict"], model.predict([*TEXTS.text, ""]))
    assert_same(call(runtime, ["a", None])["predict"], model.predict(["a", ""]))


def test_xgboost_stops_at_its_best_round(load, tmp_path):
    model = xgb(n_estimators=50, early_stopping_rounds=3)
    model.fit(MATRIX, CLASSES, eval_set=[(MATRIX, np.roll(CLASSES, 1))], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    assert_same(call(load(save(model, tmp_path / "m.json")), MATRIX, BOTH)[BOTH[1]], model.predict_proba(MATRIX))


def test_a_pipeline_with_a_function_in_it_is_not_batched(load, tmp_path):
    model = make_pipeline(FunctionTransformer(np.sort), LinearRegression()).fit(MATRIX, CLASSES)
    assert load(save(model, tmp_path / "m.joblib")).description.signatures["predict"].max_batch_size == 0


@pytest.mark.parametrize("file", ["xgb.json", "lgb.txt"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")], ids=["crlf", "bom", "utf-16"]
)
def test_a_model_file_that_an_editor_saved_again_answers_the_same(load, models, tmp_path, file, encoding, newline):
    path = save(models[file], tmp_path / file)
    text = path.read_text()
    if path.suffix == ".json":
        text = json.dumps(dict(reversed(json.loads(text).items())), indent=2)
    path.write_text(f"\n{text}\n", encoding, newline=newline)
    assert_same(call(load(path), TABLE, BOTH)["predict_proba"], models[file].predict_proba(CODED))


def pickle_of(module):
    """An instance of `module.Total`, which this process cannot import to pickle."""
    return f"c{module}\nTotal\n)R.".encode()


def test_a_pickles_own_class_is_found_beside_it_and_its_rows_are_not_batched(load, tmp_path):
    source = "class Total:\n    def predict(self, rows):\n        return rows.sum(axis=1)"
    runtime = load(write_files(tmp_path, {"model.pkl": pickle_of("own_total"), "own_total.py": source}))
    assert_same(call(runtime, MATRIX)["predict"], MATRIX.sum(axis=1))
    assert runtime.description.signatures["predict"].max_batch_size == 0


def test_a_pickle_of_a_training_scripts_class_says_how_to_save_it(load, tmp_path):
    with pytest.raises(inferry.LoadError, match=r"Move that code into a module .*'Total'"):
        load(write_files(tmp_path, {"m.pkl": pickle_of("__main__")}) / "m.pkl")


def test_column_names_outside_ascii_survive_json_escapes(load, tmp_path):
    table = NUMBERS.rename(columns={"member": "fidèle"})
    model = xgb().fit(table, CLASSES)
    path = save(model, tmp_path / "m.json")
    path.write_text(json.dumps(json.loads(path.read_bytes())))
    assert_same(call(load(path), table)["predict"], model.predict(table))


@pytest.mark.parametrize("file", ["xgb.json", "xgb.ubj", "lgb.txt"])
def test_a_half_copied_file_fails_the_load_in_one_line(load, models, tmp_path, file):
    path = save(models[file.replace("ubj", "json")], tmp_path / file)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(inferry.LoadError, match=r"^(XGBoost cannot read|the file is cut short).*$"):
        load(path)


@pytest.mark.parametrize(
    ("file", "make", "message"),
    [
        ("m.joblib", lambda: {"model": 1}, "holds a dict, which has no predict"),
        ("m.txt", lambda: lgb().fit(ORDERED, CLASSES), "train with unordered categories"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(load, tmp_path, file, make, message):
    with pytest.raises(inferry.LoadError, match=message):
        load(save(make(), tmp_path / file))
