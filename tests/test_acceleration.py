"""Tree models on the faster engine give the original's answers and refusals, and the log says which engine runs."""

import dataclasses
import logging
import sys

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from support.server import serve, write_files

import inferry
from inferry.client.arguments import name_inputs, to_arrays, to_tensors
from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.checks import Checker
from inferry.runtimes import acceleration, estimators, loading

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(300, 5)).round(3)
FRAME = pd.DataFrame(ROWS, columns=list("abcde"))
MIXED = FRAME.assign(kind=RANDOM.choice(list("pqrstuvwxyzklmnofghij"), len(ROWS)))
AMOUNT = ROWS[:, 0] * 3 + ROWS[:, 1] + RANDOM.normal(size=len(ROWS))
LABEL = np.select([AMOUNT < -1, AMOUNT < 1], ["low", "middle"], "high")
CLASS = np.unique(LABEL, return_inverse=True)[1]
FEW = {"n_estimators": 12, "random_state": 0}


def forest():
    return ensemble.RandomForestClassifier(**FEW)


def encoded(step):
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler()), step)


MODELS = {
    "forest": (forest(), ROWS, LABEL),
    "named forest": (forest(), FRAME, AMOUNT > 0),
    "extra trees of two targets": (ensemble.ExtraTreesRegressor(**FEW), ROWS, np.c_[AMOUNT, -AMOUNT]),
    "boosting": (ensemble.GradientBoostingClassifier(**FEW), ROWS, AMOUNT > 0),
    "histogram boosting": (ensemble.HistGradientBoostingClassifier(max_iter=8), ROWS, LABEL),
    "histogram regressor": (ensemble.HistGradientBoostingRegressor(max_iter=8), FRAME, AMOUNT),
    "xgboost": (xgboost.XGBClassifier(n_jobs=1, **FEW), FRAME, CLASS),
    "lightgbm": (lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, **FEW), FRAME, LABEL),
    "search": (GridSearchCV(make_pipeline(StandardScaler(), forest()), {}, cv=2), ROWS, LABEL),
    "sparse pipeline": (encoded(forest()), MIXED, LABEL),
}


@pytest.fixture
def engine_calls(monkeypatch):
    """The rows of each call of the engine. Which one is faster is left to the benchmark."""
    calls, results = [], acceleration.Accelerator._results
    monkeypatch.setattr(acceleration.Accelerator, "_break_even", lambda self, rows: 64)
    monkeypatch.setattr(
        acceleration.Accelerator, "_results", lambda self, rows: calls.append(len(rows)) or results(self, rows)
    )
    return calls


@pytest.fixture
def load(tmp_path, caplog, engine_calls):
    """Loads a model as a worker does, and gives a function that runs it."""

    def load(model, **settings):
        joblib.dump(model, file := tmp_path / "trees.joblib")
        with caplog.at_level(logging.INFO, "inferry"):
            runtime = loading.load(ModelSpec("trees", "1", "sklearn", str(file), None, Settings(threads=1, **settings)))
        engine_calls.clear()
        signature = runtime.description.main

        def run(rows):
            inputs, form = Checker(signature).check(Request(to_tensors(signature, name_inputs(signature, rows))))
            return to_arrays(runtime.run("predict", inputs, {}, [each.name for each in signature.outputs], form.rows))

        return run

    return load


def assert_answers_as(model, outputs, rows):
    for name, got in outputs.items():
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, getattr(model, name)(rows), rtol=0, atol=1e-6)
        else:
            assert got.tolist() == getattr(model, name)(rows).tolist()


@pytest.mark.parametrize("name", MODELS)
def test_small_batches_run_on_the_engine_and_large_ones_on_the_original_with_the_same_answers(
    name, load, engine_calls, caplog
):
    model, rows, target = MODELS[name]
    run = load(model.fit(rows, target))
    assert "its trees run on Treelite" in caplog.text
    for count in (1, 64, 300):
        assert_answers_as(model, run(rows[:count]), rows[:count])
    assert engine_calls == [1, 64]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_bare_booster_runs_on_the_engine(library, load, engine_calls):
    model = MODELS[library][0].fit(FRAME, CLASS)
    run = load(model.get_booster() if library == "xgboost" else model.booster_)
    assert_answers_as(model, run(FRAME[:20]), FRAME[:20])
    assert engine_calls == [20]


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({}, AMOUNT + 2),
        ({}, np.c_[AMOUNT + 2, 1000 * AMOUNT - 300]),
        ({"multi_strategy": "multi_output_tree"}, np.c_[AMOUNT + 2, 1000 * AMOUNT - 300]),
        ({"num_parallel_tree": 3}, AMOUNT + 2),
    ],
    ids=["one target", "two targets", "two targets a tree", "parallel trees"],
)
def test_xgboosts_estimates_are_the_same_to_the_last_bit(settings, target, load, engine_calls):
    model = xgboost.XGBRegressor(n_jobs=1, **FEW, **settings).fit(ROWS, target)
    np.testing.assert_array_equal(load(model)(ROWS[:64])["predict"], model.predict(ROWS[:64]))
    assert engine_calls == [64]


def test_values_on_and_beside_every_threshold_take_the_originals_side(load, engine_calls):
    run = load(model := forest().fit(ROWS, LABEL))
    tree = model.estimators_[0].tree_
    for node in np.flatnonzero(tree.children_left >= 0)[:25]:
        rows = np.repeat(ROWS[model.estimators_[0].decision_path(ROWS)[:, [node]].nonzero()[0][:1]], 3, axis=0)
        rows[:, tree.feature[node]] = np.nextafter(tree.threshold[node], [-np.inf, tree.threshold[node], np.inf])
        np.testing.assert_array_equal(run(rows)["predict_proba"], model.predict_proba(rows))
    assert engine_calls == [3] * 25


def test_missing_values_are_answered_where_the_original_answers_them(load, engine_calls):
    run = load(model := forest().fit(ROWS, LABEL))
    rows = np.where(RANDOM.random((40, 5)) < 0.3, np.nan, ROWS[:40])
    assert_answers_as(model, run(rows), rows)
    assert engine_calls == [40]


@pytest.mark.parametrize(("name", "value"), [("boosting", np.nan), ("forest", np.inf), ("forest", -1e300)])
def test_what_the_original_refuses_is_still_refused(name, value, load):
    model, rows, target = MODELS[name]
    run = load(model.fit(rows, target))
    with pytest.raises(inferry.InvalidInput, match="the estimator refused its input"):
        run(np.array([[1, 2, value, 4, 5], [np.nan if name == "forest" else 0, 0, 0, 0, 0]]))


def test_what_lightgbm_reads_as_zero_is_left_to_it(load, engine_calls):
    run = load(model := lightgbm.LGBMRegressor(verbose=-1, **FEW).fit(FRAME.round(), AMOUNT))
    rows = FRAME[:4] * 0 + np.array([[-1.0000000180025095e-35], [1e-35], [0], [1]])
    assert_answers_as(model, run(rows), rows)
    assert_answers_as(model, run(rows[2:]), rows[2:])
    assert engine_calls == [2]


def test_a_near_tie_is_rerun_on_the_original_unless_the_engine_is_exact(load, monkeypatch):
    import treelite

    rows = RANDOM.normal(size=(64, 5))
    model = ensemble.RandomForestClassifier(2, random_state=0).fit(ROWS, RANDOM.random(len(ROWS)) < 0.5)
    tied = model.predict_proba(rows)[:, 0] == 0.5
    assert tied.any()
    predict = treelite.gtil.predict
    monkeypatch.setattr(treelite.gtil, "predict", lambda *a, **k: predict(*a, **k) + np.array([0, 1e-7]))
    outputs = load(model)(rows)
    assert outputs["predict"].tolist() == model.predict(rows).tolist()
    assert ((outputs["predict_proba"] == model.predict_proba(rows)).all(axis=1) == tied).all()


def test_an_engine_that_rounds_otherwise_at_the_thresholds_is_found_out(load, engine_calls, caplog, monkeypatch):
    trees_of = estimators.trees_of
    monkeypatch.setattr(estimators, "trees_of", lambda step: dataclasses.replace(trees_of(step), precision=np.float64))
    run = load(model := forest().fit(ROWS, LABEL))
    assert "its trees run on scikit-learn, and not on Treelite: the two give different answers" in caplog.text
    assert_answers_as(model, run(ROWS[:5]), ROWS[:5])
    assert not engine_calls


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (lightgbm.LGBMRegressor(verbose=-1, min_data_per_group=2, **FEW), MIXED.astype({"kind": "category"})),
        (lightgbm.LGBMRegressor(verbose=-1, linear_tree=True, **FEW), FRAME),
        (lightgbm.LGBMRegressor(verbose=-1, zero_as_missing=True, **FEW), FRAME.mask(FRAME.abs() < 0.5, 0)),
        (xgboost.XGBRegressor(missing=-999.0, **FEW), FRAME.mask(FRAME > 0.5, -999.0)),
        (encoded(xgboost.XGBRegressor(**FEW)), MIXED),
        (make_pipeline(FunctionTransformer(list), ensemble.RandomForestRegressor(**FEW)), ROWS),
    ],
)
def test_a_model_that_reads_its_input_in_a_way_of_its_own_keeps_its_answers(model, rows, load):
    run = load(model.fit(rows, AMOUNT + 5 * (MIXED.kind < "m")))
    np.testing.assert_allclose(run(rows[:50])["predict"], model.predict(rows[:50]), rtol=0, atol=1e-5)


def test_a_few_splits_that_take_zero_for_missing_are_enough_to_keep_the_original(load, caplog):
    random = np.random.default_rng(55)
    rows = random.uniform(1, 10, (2000, 10)) * (random.random((2000, 10)) > 0.05)
    target = rows @ random.uniform(0.5, 2, 10) + random.normal(size=2000) * 0.3
    load(lightgbm.LGBMRegressor(zero_as_missing=True, num_leaves=8, n_jobs=1, verbose=-1).fit(rows, target))
    assert "not on Treelite: it takes zero for a missing value" in caplog.text


def test_a_boosters_exact_tie_gets_the_originals_class(load):
    random = np.random.default_rng(4)
    rows, labels = random.integers(0, 2, (150, 12)) * 1.0, random.integers(0, 2, 150)
    model = ensemble.GradientBoostingClassifier(n_estimators=1, max_depth=None, init="zero", random_state=0)
    run = load(model.fit(np.vstack([rows, rows[:1]]), np.r_[labels, 1 - labels[0]]))
    assert run(rows[:1])["predict"].tolist() == model.predict(rows[:1]).tolist() == [1]


def test_the_log_says_when_a_pipelines_table_turns_out_not_to_suit_the_engine(load, caplog):
    run = load(encoded(xgboost.XGBRegressor(**FEW)).fit(MIXED, AMOUNT))
    with caplog.at_level(logging.INFO, "inferry"):
        run(MIXED[:1])
    assert "its trees run on XGBRegressor after all" in caplog.text


def test_without_the_engine_the_original_runs_and_the_log_says_how_to_get_it(load, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "treelite", None)
    run = load(model := forest().fit(ROWS, LABEL))
    assert "pip install treelite" in caplog.text
    assert_answers_as(model, run(ROWS[:5]), ROWS[:5])


def test_the_servers_log_names_each_models_engine_and_the_setting_turns_it_off(tmp_path):
    model = ensemble.RandomForestClassifier(100, random_state=0).fit(ROWS, LABEL)
    for name in ("fast", "plain"):
        joblib.dump(model, tmp_path / f"{name}.joblib")
    with serve(write_files(tmp_path, {"plain.toml": "accelerate = false"})) as server:
        for name in ("fast", "plain"):
            reply = server.predict(name, ROWS[:3].tolist(), outputs=["predict_proba"])
            assert reply.json["predictions"] == model.predict_proba(ROWS[:3]).tolist()
        assert "model 'fast': its trees run on Treelite, which agrees with scikit-learn exactly" in server.output
        assert "model 'plain': its trees run on scikit-learn, since accelerate is false" in server.output
