"""The fast path gives the original's answers and refusals, and the log says which steps it runs."""

import sys
import threading

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import decomposition, ensemble, feature_selection, linear_model, preprocessing, svm, tree
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from support.server import run_inferry, serve, wait_for, write_files
from support.tables import save

import inferry
from inferry.runtimes.tabular.compiled import fast_path, kernel, sklearn_trees
from inferry.runtimes.tabular.compiled.plan import Planner
from inferry.runtimes.tabular.runtime import TabularRuntime

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(300, 5)).round(3)
GAPPED = np.where(RANDOM.random(ROWS.shape) < 0.15, np.nan, ROWS)
FRAME = pd.DataFrame(ROWS, columns=list("abcde"))
MIXED = FRAME.assign(kind=RANDOM.choice(list("pqrstuvwxyzklmnofghij"), len(ROWS)))
CODED = MIXED.assign(size=RANDOM.choice([10, 20, 30], len(ROWS))).mask(RANDOM.random((300, 7)) < 0.1)
CODED = CODED.astype({"kind": "category", "size": pd.CategoricalDtype([30, 10, 20])})
AMOUNT = ROWS[:, 0] * 3 + ROWS[:, 1] + RANDOM.normal(size=len(ROWS)) + 2 * (MIXED.kind < "m").to_numpy()
POSITIVE, TWO = np.exp(AMOUNT / 5), np.c_[AMOUNT + 2, 1000 * AMOUNT - 300]
LABEL = np.select([AMOUNT < -1, AMOUNT < 1], ["low", "middle"], "high")
CLASS = np.unique(LABEL, return_inverse=True)[1]
FEW = {"n_estimators": 12, "random_state": 0}
METHODS = ("predict", "predict_proba", "decision_function", "transform")


def forest():
    return ensemble.RandomForestClassifier(**FEW)


def xgb(kind=xgboost.XGBRegressor, **more):
    return kind(n_jobs=1, **FEW | {"enable_categorical": True} | more)


def lgb(kind=lightgbm.LGBMRegressor, **more):
    return kind(n_jobs=1, verbose=-1, min_data_per_group=2, **FEW | more)


def encoded(step, encoder=None, **more):
    first = make_column_transformer((encoder or OneHotEncoder(), ["kind"]), remainder=StandardScaler(), **more)
    return make_pipeline(first, step)


def passing_categories(step):
    first = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough")
    return make_pipeline(first.set_output(transform="pandas"), step)


def add_ratio(table):
    return table.assign(ratio=table["a"] / (1 + table["b"].abs()))


class OwnScaler(StandardScaler):
    def transform(self, X, copy=None):
        return -super().transform(X)


#: Their every output equals the original's to the last bit.
EXACT = {
    "forest": (forest(), GAPPED, LABEL),
    "named forest": (forest(), FRAME, AMOUNT > 0),
    "forest of one class": (forest(), ROWS, np.zeros(300)),
    "forest of many classes": (forest(), ROWS, np.arange(300) % 40),
    "one tree": (tree.DecisionTreeRegressor(), GAPPED, AMOUNT),
    "extra trees of two targets": (ensemble.ExtraTreesRegressor(**FEW), ROWS, TWO),
    "boosting": (ensemble.GradientBoostingClassifier(**FEW), ROWS, AMOUNT > 0),
    "boosting of three classes": (ensemble.GradientBoostingClassifier(**FEW), ROWS, LABEL),
    "boosted quantiles": (ensemble.GradientBoostingRegressor(loss="quantile", **FEW), ROWS, AMOUNT),
    "histogram boosting": (ensemble.HistGradientBoostingClassifier(max_iter=8), GAPPED, LABEL),
    "histogram categories": (ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=8), CODED, POSITIVE),
    "xgboost": (xgb(), GAPPED, AMOUNT + 2),
    "xgboost of two targets": (xgb(), ROWS, TWO),
    "xgboost of parallel trees": (xgb(num_parallel_tree=3), ROWS, AMOUNT + 2),
    "xgboost pruned": (xgb(tree_method="exact", enable_categorical=False, gamma=20), ROWS, AMOUNT),
    "xgboost categories": (xgb(), CODED, AMOUNT),
    "xgboost with its own gap": (xgb(missing=-999.0), FRAME.mask(FRAME > 0.5, -999.0), AMOUNT),
    "xgboost on a sparse matrix": (encoded(xgb()), MIXED, AMOUNT),
    "xgboost with categories passed through": (passing_categories(xgb()), CODED, AMOUNT),
    "lightgbm": (lgb(), GAPPED, AMOUNT),
    "lightgbm categories": (lgb(), CODED, AMOUNT),
    "lightgbm with categories passed through": (passing_categories(lgb()), CODED, AMOUNT),
    "lightgbm with zero as missing": (lgb(zero_as_missing=True), FRAME.mask(FRAME.abs() < 0.5, 0), AMOUNT),
    "lightgbm forest": (lgb(boosting_type="rf", subsample=0.5, subsample_freq=1), ROWS, AMOUNT),
    "lightgbm of one leaf": (lgb(min_child_samples=1000), ROWS, AMOUNT),
    "search": (GridSearchCV(make_pipeline(StandardScaler(), forest()), {}, cv=2), ROWS, LABEL),
    "sparse pipeline": (encoded(forest()), MIXED, LABEL),
    "infrequent categories": (encoded(forest(), OneHotEncoder(min_frequency=14, drop="first")), MIXED, LABEL),
    "ordinal": (encoded(forest(), OrdinalEncoder(max_categories=5)), MIXED, LABEL),
    "target encoding": (encoded(forest(), TargetEncoder()), MIXED, LABEL),
    "weights": (ColumnTransformer([("x", StandardScaler(), [0, 2])], transformer_weights={"x": 3}), ROWS, None),
    "indicators": (SimpleImputer(add_indicator=True), GAPPED, None),
    "a number as the gap": (SimpleImputer(missing_values=0), ROWS.round(), None),
    "union": (make_union(preprocessing.MinMaxScaler(clip=True), preprocessing.RobustScaler()), GAPPED, None),
    "ufunc": (make_pipeline(FunctionTransformer(np.tanh), preprocessing.MaxAbsScaler()), ROWS, None),
    "selection": (make_pipeline(feature_selection.SelectKBest(k=2), forest()), FRAME, LABEL),
}
#: Their sums or their exponentials may be rounded in another way.
ROUNDED = {
    "xgboost binary": (xgb(xgboost.XGBClassifier), FRAME, AMOUNT > 0),
    "xgboost of three classes": (xgb(xgboost.XGBClassifier), CODED, CLASS),
    "xgboost softmax": (xgb(xgboost.XGBClassifier, objective="multi:softmax"), ROWS, CLASS),
    "xgboost counts": (xgb(objective="count:poisson"), ROWS, POSITIVE),
    "lightgbm binary": (lgb(lightgbm.LGBMClassifier, sigmoid=0.7), ROWS, AMOUNT > 0),
    "lightgbm of three classes": (lgb(lightgbm.LGBMClassifier), CODED, LABEL),
    "lightgbm one versus all": (lgb(lightgbm.LGBMClassifier, objective="multiclassova"), ROWS, LABEL),
    "lightgbm tweedie": (lgb(objective="tweedie", boosting_type="dart"), ROWS, POSITIVE),
    "least squares": (encoded(linear_model.LinearRegression()), MIXED, AMOUNT),
    "ridge of two targets": (linear_model.Ridge(), ROWS, TWO),
    "one target as a column": (linear_model.LinearRegression(), ROWS, AMOUNT[:, None]),
    "poisson": (linear_model.PoissonRegressor(), FRAME, POSITIVE),
    "logistic": (encoded(linear_model.LogisticRegression()), MIXED, LABEL),
    "logistic binary": (linear_model.LogisticRegression(), ROWS, AMOUNT > 0),
    "stochastic gradients": (linear_model.SGDClassifier(loss="log_loss", random_state=0), ROWS, LABEL),
    "linear support vectors": (svm.LinearSVC(), ROWS, LABEL),
    "principal components": (make_pipeline(decomposition.PCA(3, whiten=True), forest()), FRAME, LABEL),
    "singular vectors": (encoded(decomposition.TruncatedSVD(3)), MIXED, None),
}


@pytest.fixture
def on_original(monkeypatch):
    """The number of rows of each call of the original model as a whole."""
    calls, original = [], TabularRuntime._on_original

    def record(self, inputs, count, methods, chosen=None):
        calls.append(count if chosen is None else len(chosen))
        return original(self, inputs, count, methods, chosen)

    monkeypatch.setattr(TabularRuntime, "_on_original", record)
    return calls


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else np.asarray(result)


def assert_answers_as(model, loaded, rows, *, exactly=False):
    for method in [name for name in METHODS if hasattr(model, name)]:
        got, expected = loaded.call(rows, method), dense(getattr(model, method)(rows))
        assert got.shape == expected.shape
        if exactly or expected.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected)
        else:
            tolerance = 1e-6 if expected.dtype == np.float32 else 1e-12
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_each_kind_of_step_is_lowered_and_gives_the_originals_answers(name, load, on_original):
    model, rows, target = (EXACT | ROUNDED)[name]
    loaded = load(model.fit(rows, target))
    assert loaded.fast_path == "on"
    assert loaded.execution.startswith("the fast path runs")
    assert "original" not in loaded.execution
    for count in (1, 300):
        assert_answers_as(model, loaded, rows[:count], exactly=name in EXACT)
    # LightGBM's decision_function is not lowered.
    assert on_original == [1, 300] * (
        isinstance(model, lightgbm.LGBMClassifier) and hasattr(model, "decision_function")
    )


@pytest.mark.parametrize("file", ["model.json", "model.txt"])
def test_a_boosters_own_file_is_lowered(file, load, on_original):
    model = (xgb(xgboost.XGBClassifier) if file == "model.json" else lgb(lightgbm.LGBMClassifier)).fit(CODED, CLASS)
    loaded = load(model, file)
    assert loaded.call(CODED).tolist() == model.predict(CODED).tolist()
    np.testing.assert_allclose(loaded.call(CODED, "predict_proba"), model.predict_proba(CODED), atol=1e-6)
    assert not on_original


def test_xgboost_stops_at_its_best_round_on_the_fast_path(load, on_original):
    model = xgb(n_estimators=50, early_stopping_rounds=3)
    model.fit(ROWS, AMOUNT, eval_set=[(ROWS, np.roll(AMOUNT, 1))], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    assert_answers_as(model, load(model), ROWS, exactly=True)
    assert not on_original


PARTLY = {
    "the user's first step": (
        make_pipeline(FunctionTransformer(add_ratio), encoded(forest())),
        "the fast path runs ColumnTransformer, RandomForestClassifier; FunctionTransformer runs on the original, "
        "since it is not scikit-learn's own code",
    ),
    "a subclass": (
        make_pipeline(encoded(OwnScaler(), sparse_threshold=0), forest()),
        "the fast path runs ColumnTransformer, RandomForestClassifier; OwnScaler runs on the original",
    ),
    "the last step": (
        encoded(svm.SVC()),
        "the fast path runs ColumnTransformer; SVC runs on the original, since it has no compiled form",
    ),
    "a step in a branch": (
        make_pipeline(make_column_transformer((KNNImputer(), ["a", "b"]), (OneHotEncoder(), ["kind"])), forest()),
        "the fast path runs RandomForestClassifier; ColumnTransformer runs on the original, "
        "since it holds a KNNImputer",
    ),
    "a vectoriser": (
        make_pipeline(make_column_transformer((TfidfVectorizer(analyzer="char"), "kind")), forest()),
        "the fast path runs RandomForestClassifier; ColumnTransformer runs on the original",
    ),
}


@pytest.mark.parametrize(("model", "summary"), PARTLY.values(), ids=PARTLY)
def test_steps_that_cannot_be_lowered_run_on_the_original_between_those_that_can(model, summary, load, on_original):
    loaded = load(model.fit(MIXED, LABEL))
    assert loaded.execution.startswith(summary)
    assert_answers_as(model, loaded, MIXED, exactly=True)
    assert not on_original


@pytest.mark.parametrize(
    ("model", "target", "reason"),
    [
        (lgb(linear_tree=True), AMOUNT, "its leaves are linear models"),
        (xgb(multi_strategy="multi_output_tree"), TWO, "its leaves hold several targets"),
        (xgb(booster="dart"), AMOUNT, "its booster is dart"),
        (KNeighborsRegressor(), AMOUNT, "it has no compiled form"),
        (make_pipeline(FunctionTransformer(list), ensemble.RandomForestRegressor(**FEW)), AMOUNT, "it is not scikit"),
    ],
)
def test_a_model_that_is_not_lowered_keeps_its_answers_and_says_why(model, target, reason, load):
    loaded = load(model.fit(ROWS, target))
    assert f"runs on the original, since {reason}" in loaded.execution
    assert_answers_as(model, loaded, ROWS[:50], exactly=True)


@pytest.mark.parametrize("name", ["forest", "xgboost", "histogram boosting", "lightgbm"])
def test_values_on_and_beside_thresholds_take_the_originals_side(name, load, on_original):
    model, _, target = EXACT[name]
    model.fit(grid := ROWS.round(1), target)
    values = np.concatenate(
        [grid, grid + 0.05, (grid.astype(np.float32) / 2.0 + (grid + 0.1).astype(np.float32) / 2.0)]
    )
    near = [np.nextafter(values.astype(kind), kind(side)) for kind in (np.float32, np.float64) for side in (-9, 9)]
    halfway = (near[1].astype(float) + values.astype(np.float32)) / 2
    assert_answers_as(model, load(model), np.concatenate([values, *near, halfway]), exactly=True)
    assert not on_original


def test_what_lightgbm_reads_as_zero_is_zero(load, on_original):
    model = lgb().fit(FRAME.round(), AMOUNT)
    rows = FRAME[:5] * 0 + np.array([[-1.0000000180025095e-35], [-1.1e-35], [1e-35], [0], [1.1e-35]])
    assert_answers_as(model, load(model), rows, exactly=True)
    assert not on_original


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_matrix_is_computed_in_the_precision_that_it_came_in(dtype, load, on_original):
    model = make_pipeline(SimpleImputer(), StandardScaler(), preprocessing.MinMaxScaler(), forest()).fit(ROWS, LABEL)
    assert_answers_as(model, load(model), (ROWS * 2).astype(dtype), exactly=True)
    assert not on_original


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("boosting", np.nan, "the value is missing"),
        ("logistic binary", np.nan, "the value is missing"),
        ("search", np.inf, "the value is infinite"),
        ("forest", np.inf, "the value is infinite"),
        ("forest", -1e300, "the estimator refused -1e.300: .*too large"),
    ],
)
def test_what_the_original_refuses_is_still_refused(name, value, cause, load):
    model, rows, target = (EXACT | ROUNDED)[name]
    batch = np.tile(ROWS, (4, 1))
    batch[700, 2] = value
    with pytest.raises(inferry.InvalidInput, match=rf"row 700 \(counting from 0\): column 3 of 5: {cause}"):
        load(model.fit(rows, target)).call(batch)


def test_only_the_rows_that_the_fast_path_declines_run_on_the_original(load, on_original):
    model = lgb().fit(GAPPED, AMOUNT)
    rows = np.tile(GAPPED, (4, 1))
    rows[[3, 1100], 0] = np.inf, -np.inf
    assert_answers_as(model, load(model), rows, exactly=True)
    assert on_original == [2]


@pytest.mark.parametrize("make", [xgb, lgb])
def test_odd_codes_in_a_matrix_get_the_libraries_answers(make, load):
    rows = np.column_stack([MIXED.kind.astype("category").cat.codes, ROWS])
    model = make(feature_types=["c", *"qqqqq"]) if make is xgb else make()
    model.fit(rows, AMOUNT, **({} if make is xgb else {"categorical_feature": [0]}))
    rows[:8, 0] = [-1, -0.5, 2.5, 21, 64, 1e6, 1e12, np.nan]
    loaded = load(model)
    assert "original" not in loaded.execution
    assert_answers_as(model, loaded, rows, exactly=True)


def test_a_boosters_exact_tie_gets_the_originals_class(load, on_original):
    random = np.random.default_rng(4)
    rows, labels = random.integers(0, 2, (150, 12)) * 1.0, random.integers(0, 2, 150)
    model = ensemble.GradientBoostingClassifier(n_estimators=1, max_depth=None, init="zero", random_state=0)
    loaded = load(model.fit(np.vstack([rows, rows[:1]]), np.r_[labels, 1 - labels[0]]))
    assert loaded.call(rows[:9]).tolist() == model.predict(rows[:9]).tolist()
    assert model.predict(rows[:1]).tolist() == [1]
    assert on_original == [1]


def test_a_kernel_that_rounds_otherwise_at_the_thresholds_is_found_out(load, monkeypatch):
    monkeypatch.setattr(sklearn_trees, "float32_threshold", np.asarray)
    loaded = load(model := forest().fit(ROWS, LABEL))
    assert "RandomForestClassifier runs on the original, since its compiled form gave other answers" in loaded.execution
    assert_answers_as(model, loaded, ROWS[:5], exactly=True)


def test_a_step_that_computes_otherwise_than_its_lowering_is_found_out(load, monkeypatch):
    transform = StandardScaler.transform
    monkeypatch.setattr(StandardScaler, "transform", lambda self, X: np.nextafter(transform(self, X), 0))
    loaded = load(make_pipeline(StandardScaler(), forest()).fit(ROWS, LABEL))
    assert loaded.execution.startswith("the fast path runs RandomForestClassifier; StandardScaler runs on the original")
    assert loaded.fast_path == "partly"


def test_a_large_batch_is_shared_among_the_workers_threads(load):
    fast_path._thread_pool.cache_clear()
    model, before = encoded(forest()).fit(MIXED, LABEL), set(threading.enumerate())
    loaded = load(model, threads=3)
    assert_answers_as(model, loaded, pd.concat([MIXED] * 20), exactly=True)
    for _ in range(2):  # The models of one process use the same threads.
        assert_answers_as(model, load(model, threads=3), pd.concat([MIXED] * 20), exactly=True)
    assert 0 < sum(thread.name.startswith("inferry-score") for thread in set(threading.enumerate()) - before) <= 3


def test_the_original_serves_while_a_large_model_is_compiled(load, on_original, monkeypatch):
    may_compile, plan = threading.Event(), Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self: may_compile.wait(60) and plan(self))
    monkeypatch.setattr(fast_path, "_LOAD_BUDGET_S", 0)
    loaded = load(model := ensemble.RandomForestRegressor(**FEW).fit(ROWS, AMOUNT))
    assert loaded.execution == "it runs on the original until its fast path is compiled"
    assert_answers_as(model, loaded, ROWS, exactly=True)
    assert on_original == [300]
    may_compile.set()
    loaded.runtime.close()
    assert_answers_as(model, loaded, ROWS, exactly=True)
    assert on_original == [300]


def test_without_llvmlite_the_trees_run_on_the_original_and_the_log_says_how_to_get_it(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(kernel, "_compile", kernel._compile.__wrapped__)
    loaded = load(model := forest().fit(ROWS, LABEL))
    assert "pip install llvmlite" in loaded.execution
    assert loaded.fast_path == "off"
    assert_answers_as(model, loaded, ROWS[:5], exactly=True)


def test_the_log_and_the_check_name_each_models_steps_and_the_setting_turns_the_fast_path_off(tmp_path):
    model = make_pipeline(preprocessing.Normalizer(), forest()).fit(ROWS, LABEL)
    for name in ("fast", "plain"):
        save(model, tmp_path / f"{name}.joblib")
    summary = (
        "the fast path runs RandomForestClassifier; Normalizer runs on the original, since it has no compiled form"
    )
    with serve(write_files(tmp_path, {"plain.toml": "accelerate = false"})) as server:
        wait_for(lambda: f"model 'fast': {summary}" in server.output, "the fast path")
        assert "model 'plain': it runs on the original, since accelerate is false" in server.output
        for name in ("fast", "plain"):
            reply = server.predict(name, ROWS[:3].tolist(), outputs=["predict_proba"])
            assert reply.json["predictions"] == model.predict_proba(ROWS[:3]).tolist()
    assert summary in run_inferry("check", tmp_path / "fast.joblib").stdout
