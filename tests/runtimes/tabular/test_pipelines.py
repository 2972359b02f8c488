"""Pipelines on tables as people have them: with ids, dates, notes and spaces in their names."""

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.server import write_files

import inferry

TABLE = pd.DataFrame(
    {
        "id": list("abcdefgh"),
        "joined": pd.date_range("2024-01-31", periods=8),
        "zip": [10, 20] * 4,
        "note": ["late again", "very happy"] * 4,
        "monthly spend": np.arange(8.0),
    }
)
LABELS = [0, 1] * 4
STEPS = (OneHotEncoder(), ["zip"]), (TfidfVectorizer(), "note"), ("passthrough", ["monthly spend"])
PIPELINE = make_pipeline(make_column_transformer(*STEPS), LogisticRegression()).fit(TABLE, LABELS)
TREES = lightgbm.LGBMRegressor(verbose=-1, min_child_samples=1, min_data_in_bin=1, n_estimators=3, n_jobs=1)
TREES.fit(TABLE[["zip", "monthly spend"]], TABLE["monthly spend"])
DATES = """
    from typing import Annotated
    import pandas as pd
    import inferry

    def predict(table: Annotated[pd.DataFrame, inferry.Columns(when="datetime")]) -> pd.DataFrame:
        return pd.DataFrame({"next": table["when"] + pd.Timedelta(days=1)})
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), {"dates.py": DATES})
    dicts = make_pipeline(DictVectorizer(), LogisticRegression()).fit([{"a": 1}, {"b": 1}], [0, 1])
    for name, model in {"pipeline": PIPELINE, "trees": TREES, "dicts": dicts}.items():
        joblib.dump(model, folder / f"{name}.joblib")
    with inferry.Server(folder) as server:
        yield server


def probabilities(server, table):
    return next(server.model("pipeline").infer(table, outputs=["predict_proba"])).outputs["predict_proba"]


@pytest.mark.parametrize("left_out", [[], ["id", "joined"]])
def test_columns_that_the_pipeline_drops_may_be_sent_or_not(server, left_out):
    np.testing.assert_allclose(probabilities(server, TABLE.drop(columns=left_out)), PIPELINE.predict_proba(TABLE))


def test_an_empty_cell_is_the_empty_text_to_a_vectoriser(server):
    got = probabilities(server, TABLE.assign(note=[None, "happy"] * 4))
    np.testing.assert_allclose(got, PIPELINE.predict_proba(TABLE.assign(note=["", "happy"] * 4)))


def test_an_unknown_category_is_refused_under_its_columns_name(server):
    with pytest.raises(inferry.InvalidInput, match="input 'zip': unknown category 30"):
        probabilities(server, TABLE.assign(zip=30))


def test_lightgbm_takes_the_names_that_it_was_trained_with(server):
    table = TABLE[["zip", "monthly spend"]]
    np.testing.assert_allclose(server.model("trees").predict(table)["predict"], TREES.predict(table))


def test_a_pipeline_that_takes_dicts_gets_the_keys_that_were_given(server):
    assert [server.model("dicts").predict(**{key: 1})["predict"][0] for key in "ab"] == [0, 1]


def test_dates_travel_as_iso_text(server):
    model = server.model("dates")
    got = model.predict(when=["2024-02-28", None, "2024-12-31T23:30:00-01:00"])["next"]
    assert got.tolist() == ["2024-02-29T00:00:00", None, "2025-01-02T00:30:00"]
    assert model.predict(TABLE[["joined"]].set_axis(["when"], axis=1))["next"][0] == "2024-02-01T00:00:00"
    with pytest.raises(inferry.InvalidInput, match=r"input 'when': expected an ISO date .* got '01/02/2024'"):
        model.predict(when="01/02/2024")


def test_other_ways_of_asking_for_probabilities_are_pointed_to_the_right_one(server):
    with pytest.raises(inferry.InvalidInput, match=r"infer\(inputs, outputs="):
        server.model("pipeline").predict(TABLE, outputs=["predict_proba"])
    with pytest.raises(inferry.InvalidInput, match="ask for it under outputs"):
        server.model("pipeline").infer(TABLE, parameters={"method": "predict_proba"})
