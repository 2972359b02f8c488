"""scikit-learn, XGBoost, LightGBM and CatBoost models, served from their files and compared with a direct call."""

import json
from concurrent.futures import ThreadPoolExecutor

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import DBSCAN, KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from support.server import serve, write_files
from support.tables import ROUTES, ask, assert_same, customers, save

import inferry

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


def cat(kind=catboost.CatBoostClassifier, **more):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return kind(iterations=8, **quiet, **{"cat_features": ["country"]} | more)


def passing_on(booster):
    first = make_column_transformer((StandardScaler(), ["amount"]), remainder="passthrough")
    return make_pipeline(first.set_output(transform="pandas"), booster)


def lgb(kind=lightgbm.LGBMClassifier, **more):
    return kind(verbose=-1, min_child_samples=5, min_data_per_group=5, **TREES | more)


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
        ({"amount": "a dozen"}, "input 'amount': expected a number"),
        ({"country": 3}, "input 'country': expected a string, got 3"),
        ({"visits": {}}, "input 'visits': expected a number"),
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
ACCENTED = CODED.assign(country=CODED.country.cat.rename_categories(["Köln", "Genève", "東京"]))
FLAGGED = CODED.astype({"member": "category"})
FILLED = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
TARGETS = np.column_stack([MATRIX[:, 0], CLASSES])
LINEAR = LogisticRegression(max_iter=1000)
VOTERS = [("a", prepared(LINEAR)), ("b", prepared(RandomForestClassifier(**TREES)))]
SPECIALISTS = [
    (name, make_pipeline(make_column_transformer((step, [name])), LINEAR))
    for name, step in (("visits", StandardScaler()), ("country", OneHotEncoder()))
]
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
    "lightgbm ordered categories": ("m.txt", lgb(), ORDERED, CLASSES),
    "lightgbm ordered categories in joblib": ("m.joblib", lgb(), ORDERED, LABELS),
    "lightgbm named as KServe names it": ("model.bst", lgb(), CODED, CLASSES),
    "lightgbm categories outside ASCII": ("m.joblib", lgb(), ACCENTED, LABELS),
    "lightgbm with categories passed through": ("m.joblib", passing_on(lgb()), NUMBERED, LABELS),
    "lightgbm with ordered categories passed through": ("m.joblib", passing_on(lgb()), ORDERED, LABELS),
    "xgboost with categories passed through": ("m.joblib", passing_on(xgb()), NUMBERED, CLASSES),
    "histogram boosting with categories passed through": (
        "m.joblib",
        passing_on(HistGradientBoostingClassifier(max_iter=5)),
        NUMBERED,
        LABELS,
    ),
    "catboost": ("m.cbm", cat(), GAPLESS, LABELS),
    "catboost binary": ("m.cbm", cat(), GAPLESS, CLASSES > 0),
    "catboost counts": ("m.cbm", cat(catboost.CatBoostRegressor, loss_function="Poisson"), GAPLESS, CLASSES),
    "catboost in joblib": ("m.joblib", cat(cat_features=["country", "visits"]), GAPLESS, LABELS),
    "catboost on a matrix": ("m.cbm", cat(cat_features=None), MATRIX, CLASSES),
    "catboost in a pipeline": ("m.joblib", prepared(cat(cat_features=None)), TABLE, CLASSES),
    "calibrated": ("m.joblib", CalibratedClassifierCV(prepared(LINEAR), cv=2), TABLE, LABELS),
    "frozen": (
        "m.joblib",
        CalibratedClassifierCV(FrozenEstimator(clone(prepared(LINEAR)).fit(TABLE, LABELS))),
        TABLE,
        LABELS,
    ),
    "fixed threshold": ("m.joblib", FixedThresholdClassifier(prepared(LINEAR), threshold=0.8), TABLE, CLASSES > 0),
    "tuned threshold": ("m.joblib", TunedThresholdClassifierCV(prepared(LINEAR), cv=2), TABLE, CLASSES > 0),
    "one versus rest": ("m.joblib", OneVsRestClassifier(prepared(LINEAR)), TABLE, LABELS),
    "one model a target": ("m.joblib", MultiOutputRegressor(prepared(LinearRegression())), TABLE, TARGETS),
    "transformed target": ("m.joblib", TransformedTargetRegressor(prepared(LinearRegression())), TABLE, CLASSES),
    "stacking": ("m.joblib", StackingClassifier(VOTERS, cv=2), TABLE, LABELS),
    "voters that read different columns": ("m.joblib", VotingClassifier(SPECIALISTS, voting="soft"), TABLE, LABELS),
    "a booster in a wrapper": ("m.joblib", CalibratedClassifierCV(xgb(), cv=2), NUMBERED, CLASSES),
    "clusters of named float32": (
        "m.joblib",
        make_pipeline(StandardScaler(), KMeans(3, n_init=1)),
        NUMBERS.astype("float32"),
        None,
    ),
    "text in an array": ("m.joblib", make_pipeline(OneHotEncoder(), LINEAR), GAPLESS[["country"]].to_numpy(), LABELS),
    "polars between the steps": (
        "m.joblib",
        clone(prepared(LINEAR, OneHotEncoder(sparse_output=False))).set_output(transform="polars"),
        GAPLESS,
        LABELS,
    ),
    "lightgbm boolean categories": ("m.txt", lgb(), FLAGGED, CLASSES),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names", "error::FutureWarning")
@pytest.mark.parametrize(("file", "model", "rows", "target"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("accelerate", [True, False])
def test_each_kind_of_model_answers_as_it_does_when_called(load, accelerate, file, model, rows, target):
    runtime = load(model.fit(rows, target), file, accelerate=accelerate)
    given = (
        pd.DataFrame(rows, columns=["x0"])
        if np.asarray(rows).dtype == object and not hasattr(rows, "columns")
        else rows
    )
    for output in [name for name in BOTH if hasattr(model, name)]:
        expected = getattr(model, output)(rows)
        assert_same(runtime.call(given, output), expected)
        if isinstance(rows, pd.DataFrame):
            assert_same(runtime.csv(rows.to_csv(index=False), output), expected)
        for row in range(3):  # Alone, a row with an empty cell shows nothing of that column's type.
            assert_same(runtime.call(given[row : row + 1], output), expected[row : row + 1])
    assert runtime.signature.max_batch_size == 16384


def test_a_text_pipeline_takes_plain_texts(load, tmp_path):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS.text, LABELS)
    runtime = load(save(model, tmp_path / "m.joblib"))
    assert_same(runtime.call([*TEXTS.text, ""]), model.predict([*TEXTS.text, ""]))
    assert_same(runtime.call(["a", None]), model.predict(["a", ""]))


def test_xgboost_stops_at_its_best_round(load, tmp_path):
    model = xgb(n_estimators=50, early_stopping_rounds=3)
    model.fit(MATRIX, CLASSES, eval_set=[(MATRIX, np.roll(CLASSES, 1))], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    assert_same(load(model, "m.json").call(MATRIX, "predict_proba"), model.predict_proba(MATRIX))


def test_a_pipeline_with_a_function_in_it_is_not_batched(load, tmp_path):
    model = make_pipeline(FunctionTransformer(np.sort), LinearRegression()).fit(MATRIX, CLASSES)
    assert load(save(model, tmp_path / "m.joblib")).signature.max_batch_size == 0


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
    assert_same(load(path).call(TABLE, "predict_proba"), models[file].predict_proba(CODED))


def pickle_of(module):
    """An instance of `module.Total`, which this process cannot import to pickle."""
    return f"c{module}\nTotal\n)R.".encode()


def test_a_pickles_own_class_is_found_beside_it_and_its_rows_are_not_batched(load, tmp_path):
    source = "class Total:\n    def predict(self, rows):\n        return rows.sum(axis=1)"
    runtime = load(write_files(tmp_path, {"model.pkl": pickle_of("own_total"), "own_total.py": source}) / "model.pkl")
    assert_same(runtime.call(MATRIX), MATRIX.sum(axis=1))
    assert runtime.signature.max_batch_size == 0


def test_a_pickle_of_a_training_scripts_class_says_how_to_save_it(load, tmp_path):
    with pytest.raises(inferry.LoadError, match=r"refers to 'Total' .*Move that code into a module"):
        load(write_files(tmp_path, {"m.pkl": pickle_of("__main__")}) / "m.pkl")


def test_column_names_outside_ascii_survive_json_escapes(load, tmp_path):
    table = NUMBERS.rename(columns={"member": "fidèle"})
    model = xgb().fit(table, CLASSES)
    path = save(model, tmp_path / "m.json")
    path.write_text(json.dumps(json.loads(path.read_bytes())))
    assert_same(load(path).call(table), model.predict(table))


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
        ("m.joblib", lambda: DBSCAN().fit(MATRIX), "holds a DBSCAN, which has no predict"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(load, tmp_path, file, make, message):
    with pytest.raises(inferry.LoadError, match=message):
        load(save(make(), tmp_path / file))
