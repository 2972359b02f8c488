"""Generated pipelines on awkward rows: the fast path agrees with the original, and no row depends on its batch."""

import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import base, decomposition, ensemble, feature_selection, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from support.tables import Loaded, save

import inferry

RANDOM = np.random.default_rng(0)
COUNT = 120
TABLE = pd.DataFrame(
    {
        "amount": RANDOM.normal(50, 20, COUNT).round(1),
        "rare": RANDOM.choice([0, 0, 0, 1.5, -2], COUNT),
        "constant": 1.0,
        "town": pd.Series(RANDOM.choice(["Bern", " Bern", "Köln", "NA", ""], COUNT, p=[0.4, 0.3, 0.2, 0.05, 0.05])),
        "grade": RANDOM.choice([3, 1, 20], COUNT),
        "member": RANDOM.random(COUNT) < 0.4,
        "id": np.arange(COUNT).astype(str),
    }
)
SCORE = (TABLE.amount / 10 + 3 * (TABLE.town == "Köln") + TABLE.grade / 10 + TABLE.rare - TABLE.member).to_numpy()
TABLE.loc[::7, "amount"], TABLE.loc[::9, "town"] = np.nan, np.nan
TARGETS = {"amount": SCORE, "two classes": (SCORE > 6) * 1, "three classes": np.digitize(SCORE, [5, 7])}
FEW = {"n_estimators": 6, "random_state": 0}
#: A regressor, and the classifier of its kind.
ESTIMATORS = [
    (linear_model.Ridge(), linear_model.LogisticRegression()),
    (ensemble.RandomForestRegressor(**FEW), ensemble.ExtraTreesClassifier(**FEW)),
    (ensemble.GradientBoostingRegressor(**FEW), ensemble.GradientBoostingClassifier(**FEW)),
    (ensemble.HistGradientBoostingRegressor(max_iter=6), ensemble.HistGradientBoostingClassifier(max_iter=6)),
    (xgboost.XGBRegressor(n_jobs=1, **FEW), xgboost.XGBClassifier(n_jobs=1, **FEW)),
    tuple(
        kind(n_jobs=1, verbose=-1, min_child_samples=3, **FEW)
        for kind in (lightgbm.LGBMRegressor, lightgbm.LGBMClassifier)
    ),
]

scalers = st.sampled_from(
    [
        "passthrough",
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.MinMaxScaler(clip=True),
        preprocessing.RobustScaler(),
        preprocessing.MaxAbsScaler(),
    ]
)
number_imputers = st.builds(
    SimpleImputer, strategy=st.sampled_from(["mean", "median", "constant"]), add_indicator=st.booleans()
)
text_imputers = st.sampled_from(
    ["passthrough", SimpleImputer(strategy="most_frequent"), SimpleImputer(strategy="constant")]
)
encoders = st.one_of(
    st.builds(
        preprocessing.OneHotEncoder,
        handle_unknown=st.sampled_from(["error", "ignore", "infrequent_if_exist"]),
        drop=st.sampled_from([None, "first", "if_binary"]),
        min_frequency=st.sampled_from([None, 15]),
        sparse_output=st.booleans(),
    ),
    st.just(preprocessing.OrdinalEncoder(encoded_missing_value=-2)),
    st.just(
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)
    ),
    st.just(preprocessing.TargetEncoder(cv=2)),
)
middles = st.sampled_from(
    ["passthrough", preprocessing.MaxAbsScaler(), feature_selection.VarianceThreshold(), decomposition.PCA(3)]
)


@st.composite
def pipelines(draw):
    target = draw(st.sampled_from(list(TARGETS)))
    estimator = draw(st.sampled_from(ESTIMATORS))[target != "amount"]
    sparse = draw(st.booleans()) and "Hist" not in type(estimator).__name__
    first = make_column_transformer(
        (make_pipeline(draw(number_imputers), draw(scalers)), ["rare", "amount", "constant"]),
        (make_pipeline(draw(text_imputers), draw(encoders)), ["town"]),
        (draw(encoders | st.just("passthrough")), ["grade", "member"]),
        sparse_threshold=float(sparse),
    )
    return base.clone(make_pipeline(first, draw(middles), estimator)).fit(TABLE, TARGETS[target])


numbers = st.sampled_from([np.nan, 0.0, -0.0, 1e-40, 1e30, np.inf, *TABLE.amount[1:6], 1.5]) | st.floats(-200, 200)
rows = st.fixed_dictionaries(
    {
        "amount": numbers,
        "rare": numbers,
        "constant": st.sampled_from([1.0, 2.0]),
        "town": st.sampled_from(["Bern", " Bern", "Köln", "NA", "", "Zug", "nan", np.nan]),
        "grade": st.sampled_from([3, 1, 20, 3, 1, 20, 2, 99]),
        "member": st.booleans(),
    }
)


def as_trained(records):
    return pd.DataFrame(records).astype({"town": object}).assign(id="")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(pipelines(), st.lists(rows, min_size=6, max_size=10))
def test_a_generated_pipeline_answers_and_refuses_as_the_original_does(pipeline, records):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("inferry.runtimes.tabular.compiled.fast_path._LOAD_BUDGET_S", 600)
        loaded = Loaded(save(pipeline, Path(folder, "model.joblib")))
    assert "original" not in loaded.execution
    answered = []
    for record in records:
        try:
            pipeline.predict(as_trained([record]))
        except ValueError:
            with pytest.raises(inferry.InvalidInput):
                loaded.call(as_trained([record]))
        else:
            answered.append(record)
    table = pd.concat([as_trained([*answered, *TABLE.to_dict("records")])] * 5, ignore_index=True)
    method = "predict_proba" if base.is_classifier(pipeline) else "predict"
    scores, expected = loaded.call(table, method), getattr(pipeline, method)(table)
    tolerance = 1e-6 if expected.dtype == np.float32 else 1e-9
    np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=tolerance)
    if base.is_classifier(pipeline):
        assert loaded.call(table).tolist() == pipeline.predict(table).tolist()
    for index in range(len(answered) + 3):
        np.testing.assert_array_equal(loaded.call(table[index : index + 1], method)[0], scores[index])
