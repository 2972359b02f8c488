"""What a tabular model's load works out: its columns, its outputs, and whether it can answer."""

import importlib
import io
import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from support.server import run_inferry, serve, write_files
from support.tables import assert_same, save

import inferry

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "a": RANDOM.normal(5, 1, 90).round(2),
        "b": RANDOM.integers(1, 9, 90),
        "town": ["Bern", "Köln", "Zug"] * 30,
        "day": pd.to_datetime(["2024-03-25", "2024-04-03"] * 45),
    }
)
TARGET = (TABLE.a * TABLE.b + 20 * (TABLE.town == "Köln") + 9 * (TABLE.day.dt.month == 3)).to_numpy()
NUMBERS = TABLE[["a", "b"]]
STEPS = """
    import pandas as pd
    import polars as pl
    from sklearn.base import BaseEstimator, TransformerMixin

    class Step(BaseEstimator, TransformerMixin):
        '''Unlike a FunctionTransformer, it does not record the columns that it was fitted on.'''
        def __init__(self, function): self.function = function
        def fit(self, X, y=None): return self
        def transform(self, X): return self.function(X)

    class Holder:
        def __init__(self, inner): self.inner = inner
        def fit(self, X, y): self.inner.fit(X, y); return self
        def predict(self, X): return self.inner.predict(X) + 1

    def ratio(X): return X.assign(ratio=X["a"] / X["b"])
    def month(X): return X.assign(month=X["day"].dt.month).drop(columns="day")
    def age(X): return X.assign(day=(pd.Timestamp("2025-01-01") - X["day"]).dt.days)
    def parsed_month(X): return X.assign(day=pd.to_datetime(X.day).dt.month)
    def lower(X): return X.assign(town=X["town"].str.lower())
    def length(X): return X.assign(letters=X.town.map(len)).drop(columns=["town"])
    def values(X): return X[["b", "a"]].to_numpy()
    def first_column(X): return X[:, :1]
    def as_text(X): return X.astype(str)
    def in_polars(X): return X.with_columns(ratio=pl.col("a") / pl.col("b"))
    def clean(texts): return [text.strip("!") for text in texts]
    def codes(X): return X.assign(town=X["town"].cat.codes)
    def adults(X):
        if not X["a"].between(2, 9).all():
            raise ValueError("a is out of range")
        return X
    def known_towns(X): return X.assign(town=[{"Bern": 1, "Köln": 2, "Zug": 3}[town] for town in X["town"]])
    def broken(X): return X.assign(ratio=X["a"] * FACTOR)
    FACTOR = 2
"""


@pytest.fixture
def steps(load, tmp_path):
    write_files(tmp_path, {"steps.py": STEPS})
    yield importlib.import_module("steps")
    del sys.modules["steps"]


def records(table):
    return [
        {key: value.isoformat() if hasattr(value, "isoformat") else value for key, value in row.items()}
        for row in table.to_dict("records")
    ]


def towns(*more):
    first = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough")
    return [first, *more, LinearRegression()]


@pytest.mark.parametrize("records_columns", [True, False])
@pytest.mark.parametrize(
    ("function", "columns", "rest"),
    [
        ("ratio", ["a", "b"], lambda: [StandardScaler(), Ridge()]),
        ("ratio", ["town", "a", "b"], towns),
        ("month", ["day", "a"], lambda: [Ridge()]),
        ("age", ["day", "a"], lambda: [Ridge()]),
        ("parsed_month", ["day", "a"], lambda: [Ridge()]),
        ("lower", ["town", "a"], towns),
        ("length", ["town", "a"], lambda: [Ridge()]),
        ("values", ["a", "b"], lambda: [Ridge()]),
        ("as_text", ["b", "town"], lambda: [OneHotEncoder(handle_unknown="ignore"), Ridge()]),
    ],
)
def test_a_first_step_of_the_users_own_gets_the_columns_that_it_needs(
    load, steps, records_columns, function, columns, rest
):
    first = (FunctionTransformer if records_columns else steps.Step)(getattr(steps, function))
    model = make_pipeline(first, *rest()).fit(table := TABLE[columns], TARGET)
    loaded, expected = load(model), model.predict(table[:5])
    assert {field.name for field in loaded.signature.inputs} == set(columns)
    shuffled = table[:5].iloc[:, ::-1].assign(customer_id="c-1")
    assert_same(loaded.json(records(shuffled)), expected)
    assert_same(loaded.csv(shuffled.to_csv(index=False)), expected)


def test_a_first_step_that_takes_a_matrix_or_texts_gets_those(load, steps):
    model = make_pipeline(steps.Step(steps.first_column), Ridge()).fit(NUMBERS.to_numpy(), TARGET)
    assert_same(load(model).json(NUMBERS.to_numpy().tolist()), model.predict(NUMBERS.to_numpy()))
    model = make_pipeline(steps.Step(steps.clean), TfidfVectorizer(), Ridge()).fit(TABLE.town, TARGET)
    assert_same(load(model).json(["Köln!", "NA"]), model.predict(["Köln!", "NA"]))


def test_an_object_of_the_users_that_holds_a_pipeline_takes_that_pipelines_columns(load, steps):
    model = steps.Holder(make_pipeline(*towns())).fit(table := TABLE[["town", "a"]], TARGET)
    assert_same(load(model).csv(table.to_csv(index=False)), model.predict(table))


@pytest.mark.parametrize("first", ["Step", "FunctionTransformer"])
def test_a_step_that_uses_polars_gets_a_polars_frame(load, steps, first):
    step = getattr(steps, first, FunctionTransformer)(steps.in_polars)
    table = pl.DataFrame(TABLE[["a", "b", "town"]].to_dict("list"))
    model = make_pipeline(step, *towns()).fit(table, TARGET)
    assert_same(load(model).json(table.to_dicts()), model.predict(table))


@pytest.mark.parametrize(
    "booster", [xgboost.XGBRegressor(enable_categorical=True), lightgbm.LGBMRegressor(verbose=-1, min_data_per_group=1)]
)
def test_categories_reach_a_booster_through_the_users_own_step(load, steps, booster):
    table = NUMBERS.assign(grade=pd.Categorical([7, 2, 3] * 30))
    model = make_pipeline(steps.Step(steps.ratio), booster.set_params(n_estimators=5)).fit(table, TARGET)
    assert_same(load(model).json(records(table[:2])), model.predict(table[:2]))


def test_a_column_that_only_user_code_reads_may_be_declared(load, steps):
    table = pd.DataFrame({"town": pd.Categorical(TABLE.town, ["Zug", "Köln", "Bern"]), "a": TABLE.a})
    model = make_pipeline(FunctionTransformer(steps.codes), Ridge()).fit(table, TARGET)
    with pytest.raises(inferry.LoadError, match=r"\.cat accessor.*types of 'town', 'a' under \[columns\]"):
        load(model)
    loaded = load(model, columns={"town": ("Zug", "Köln", "Bern")})
    assert_same(loaded.json(records(table[:2])), model.predict(table[:2]))
    with pytest.raises(inferry.InvalidInput, match="input 'town': unknown category 'Berne'; did you mean 'Bern'"):
        loaded.json([{"town": "Berne", "a": 1}])


def test_a_code_with_a_leading_zero_is_text_if_the_model_or_the_settings_say_so_and_is_otherwise_refused(load, steps):
    table = pd.DataFrame({"zip": ["01234", "94107", "10001"] * 30})
    text = "zip\n94107\n01234\n"
    told = make_pipeline(FunctionTransformer(steps.as_text), OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(
        table, TARGET
    )
    assert_same(load(told).csv(text), told.predict(table[1::-1]))
    untold = make_pipeline(FunctionTransformer(steps.as_text), OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(
        table[table.zip > "1"], TARGET[:60]
    )
    with pytest.raises(inferry.InvalidInput, match=r"column 'zip', and line 3 has '01234'.*\[columns\]"):
        load(untold).csv(text)
    assert_same(load(untold, columns={"zip": "str"}).csv(text), untold.predict(table[1::-1]))


@pytest.mark.parametrize("file", ["model.json", "model.joblib"])
def test_xgboost_needs_its_categories_outside_ascii_declared(load, file):
    table = TABLE[["a", "town"]].astype({"town": "category"})
    model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True).fit(table, TARGET)
    with pytest.raises(inferry.LoadError, match=r"column 'town' under \[columns\] in inferry.toml are needed"):
        load(model, file)
    with pytest.raises(inferry.LoadError, match="are not those of training"):
        load(model, file, columns={"town": ("Bern", "Kiel", "Zug")})
    for accelerate in (True, False):
        loaded = load(model, file, columns={"town": ("Zug", "Köln", "Bern")}, accelerate=accelerate)
        for row in range(3):
            assert_same(loaded.json(records(table[row : row + 1])), model.predict(table)[row : row + 1])


def test_lightgbm_needs_a_column_declared_that_may_or_may_not_be_an_ordered_category(load):
    table = pd.DataFrame({"rooms": [0, 1, 2, 2, 0] * 18, "grade": pd.Categorical([5, 7, 9] * 30, ordered=True)})
    model = lightgbm.LGBMRegressor(verbose=-1, n_estimators=5).fit(table, TARGET)
    with pytest.raises(inferry.LoadError, match=r"Under \[columns\] .* lists to its column: 5, 7, 9"):
        load(model)
    loaded = load(model, columns={"grade": (5, 7, 9)})
    assert "original" not in loaded.execution
    assert_same(loaded.json(records(table)), model.predict(table))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"twon": "str"}, "no column 'twon'; did you mean 'town'"),
        ({"town": "strr"}, "unknown type 'strr'; did you mean 'str'"),
        ({"town": "int"}, "fitted on values such as 'Bern', not int"),
        ({"town": ("Bern", 1)}, "different categories of one type"),
    ],
)
def test_a_declaration_that_does_not_fit_the_model_fails_the_load(load, columns, message):
    with pytest.raises(inferry.LoadError, match=message):
        load(make_pipeline(*towns()).fit(TABLE[["town", "a"]], TARGET), columns=columns)


def test_declared_columns_name_those_of_a_model_that_was_fitted_on_an_array(load):
    model = Ridge().fit(NUMBERS.to_numpy(), TARGET)
    assert_same(load(model, columns={"a": "float", "b": "int"}).json([{"b": 2, "a": 1.5}]), model.predict([[1.5, 2]]))


@pytest.mark.parametrize("accelerate", [True, False])
def test_an_imputer_of_none_gets_none(load, accelerate):
    table = pd.DataFrame({"town": pd.Series(["Bern", None, "Zug"] * 30, dtype=object)})
    imputer = SimpleImputer(missing_values=None, strategy="constant", fill_value="nowhere")
    model = make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(table, TARGET)
    loaded = load(model, accelerate=accelerate)
    assert_same(loaded.json(records(table[:3])), model.predict(table[:3]))
    assert_same(loaded.csv("town\nBern\nNA\nZug\n"), model.predict(table[:3]))


@pytest.mark.parametrize("kind", ["naive", "zoned", "date"])
def test_an_encoder_that_was_fitted_on_dates_gets_dates(load, kind):
    days = {"naive": TABLE.day, "zoned": TABLE.day.dt.tz_localize("Europe/Zurich"), "date": TABLE.day.dt.date}[kind]
    first = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["day"]), remainder="passthrough")
    model = make_pipeline(first, Ridge()).fit(table := NUMBERS.assign(day=days), TARGET)
    loaded, expected = load(model), model.predict(table[:2])
    assert_same(loaded.json(records(table[:2])), expected)
    assert_same(loaded.call(table[:2]), expected)
    assert_same(loaded.csv(NUMBERS[:2].assign(day=["25.03.2024", "03.04.2024"]).to_csv(index=False)), expected)
    if kind == "naive":
        with pytest.raises(inferry.InvalidInput, match=r"input 'day'.*no time zone"):
            loaded.json([{"a": 1, "b": 1, "day": "2024-03-25T00:00:00+02:00"}])


@pytest.mark.parametrize("first", [DictVectorizer(), FeatureHasher(64)])
def test_a_vectoriser_of_dicts_gets_each_rows_own_keys(load, first):
    rows = records(TABLE[["a", "b", "town"]])
    model = make_pipeline(first, Ridge()).fit(rows, TARGET)
    loaded = load(model)
    assert_same(loaded.json(rows), model.predict(rows))
    assert_same(loaded.csv(TABLE[["a", "b", "town"]].to_csv(index=False)), model.predict(rows))
    sparse = [{"a": 2.5, "town": "Zug"}, {"b": 3}, {"town": "Wien", "b": 1}]
    assert_same(loaded.json(sparse), model.predict(sparse))


@pytest.mark.parametrize("function", ["adults", "known_towns"])
def test_a_model_that_rejects_made_up_values_is_served(load, steps, function):
    table = TABLE[["a", "town"] if function == "known_towns" else ["a"]]
    model = make_pipeline(FunctionTransformer(getattr(steps, function)), Ridge()).fit(table, TARGET)
    assert_same(load(model).json(records(table)), model.predict(table))


def test_a_model_that_can_never_answer_fails_its_load(load, steps):
    model = make_pipeline(FunctionTransformer(steps.broken), Ridge()).fit(NUMBERS, TARGET)
    del steps.FACTOR
    with pytest.raises(inferry.LoadError, match="cannot answer a made-up row: NameError: name 'FACTOR'"):
        load(model)
    model.steps[0] = ("month", FunctionTransformer(steps.month).fit(NUMBERS))
    with pytest.raises(inferry.LoadError, match="KeyError: 'day'"):
        load(model)
    mismatched = Pipeline([("first", PCA(1).fit(NUMBERS)), ("last", Ridge().fit(NUMBERS.to_numpy(), TARGET))])
    with pytest.raises(inferry.LoadError, match="X has 1 features, but Ridge is expecting 2"):
        load(mismatched)


def test_a_model_that_was_never_fitted_fails_its_load(load):
    for model in (
        Ridge(),
        PCA(),
        make_pipeline(StandardScaler(), Ridge()),
        xgboost.XGBRegressor(),
        lightgbm.LGBMRegressor(),
    ):
        with pytest.raises(Exception, match="not fitted"):
            load(model)


@pytest.mark.parametrize(
    ("model", "default", "others"),
    [
        (IsolationForest(n_estimators=5), "predict", ["decision_function", "score_samples"]),
        (SVC(), "predict", ["decision_function"]),
        (PCA(1), "transform", ["score_samples"]),
        (OneHotEncoder(), "transform", []),
        (StandardScaler().set_output(transform="pandas"), "transform", []),
    ],
)
def test_each_method_is_an_output(load, model, default, others):
    loaded = load(model.fit(NUMBERS, TABLE.town))
    assert [(field.name, field.optional) for field in loaded.signature.outputs] == [
        (default, False),
        *((name, True) for name in others),
    ]
    for name in (default, *others):
        expected = getattr(model, name)(NUMBERS)
        assert_same(loaded.call(NUMBERS, name), expected.toarray() if hasattr(expected, "toarray") else expected)


def test_a_transformer_that_leaves_text_beside_numbers_gives_a_list_for_each_row(load):
    model = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough").fit(
        table := TABLE[["a", "town"]]
    )
    assert load(model).call(table[:2]).tolist() == model.transform(table[:2]).tolist()


@pytest.mark.parametrize("model", [RandomForestClassifier(3), MultiOutputClassifier(LogisticRegression())])
def test_probabilities_of_several_targets_are_rows_by_targets_by_classes(load, model):
    model.fit(NUMBERS, np.column_stack([TARGET > 30, np.arange(90) % 3]))
    got, (first, second) = load(model).call(NUMBERS, "predict_proba"), model.predict_proba(NUMBERS)
    np.testing.assert_array_equal(got, np.stack([np.column_stack([first, np.full(90, np.nan)]), second], axis=1))
    assert_same(load(model).call(NUMBERS), model.predict(NUMBERS))


def test_the_settings_choose_the_default_outputs_and_declare_columns(tmp_path):
    model = LogisticRegression().fit(NUMBERS, TARGET > 30)
    files = {
        "both.toml": 'outputs = ["predict_proba", "predict"]\n[columns]\nb = "int"',
        "wrong.toml": 'outputs = ["predict_probs"]',
        "plain.py": "def predict(x: int) -> int:\n    return x",
        "plain.toml": '[columns]\nx = "int"',
        "weights.h5": "",
        "nested/1/saved_model.pb": "",
        "forest.joblib.gz": "",
        "notes.txt": "",
    }
    for name in ("both", "wrong"):
        save(model, tmp_path / f"{name}.joblib")
    with serve(write_files(tmp_path, files)) as server:
        [answer] = server.predict("both", records(NUMBERS[:1])).json["predictions"]
        assert list(answer) == ["predict_proba", "predict"]
        assert answer["predict_proba"] == pytest.approx(model.predict_proba(NUMBERS[:1])[0])
        assert server.predict("both", [{"a": 1, "b": 1.5}]).status == 400
        assert (
            "wrong FAILED: outputs: the model has no output 'predict_probs'; did you mean 'predict_proba'?"
            in server.output
        )
        assert "plain FAILED: [columns] is for sklearn" in server.output
        for file in ("weights.h5", "nested/1/saved_model.pb", "forest.joblib.gz"):
            assert f"{file} is not served" in server.output
        assert "notes.txt" not in server.output


TRAINING = """
    import sys, importlib, numpy as np, pandas as pd
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    def doubled(X):
        return X * np.float64(2)

    def train(library, path):
        model = make_pipeline(FunctionTransformer(doubled), LinearRegression()).fit(pd.DataFrame({"a": [0, 1]}), [1, 8])
        with open(path, "wb") as file:
            library.dump(model, file, **({"recurse": True} if library.__name__ == "dill" else {}))

    if __name__ == "__main__":
        train(importlib.import_module(sys.argv[1]), sys.argv[2])
"""


@pytest.mark.parametrize(
    ("library", "script"), [("joblib", "m/train.py"), ("cloudpickle", "train.py"), ("dill", "train.py")]
)
def test_code_of_the_training_script_is_found_beside_the_file_or_in_it(tmp_path, library, script):
    write_files(tmp_path, {script: TRAINING, "m/inferry.toml": ""})
    subprocess.run([sys.executable, tmp_path / script, library, tmp_path / "m/model.pkl"], check=True)
    checked = run_inferry("check", tmp_path / "m", "a=2")
    assert checked.returncode == 0, checked.stderr
    assert pd.read_json(io.StringIO(checked.stdout.rpartition("input:")[2]))["predict"][0] == pytest.approx(15)


def test_a_training_script_is_never_run_to_find_its_code(load, tmp_path):
    script = "def doubled(X): return X\nopen(__file__ + '.ran', 'w')"
    write_files(tmp_path, {"train.py": script, "model.pkl": b"c__main__\ndoubled\n."})
    with pytest.raises(inferry.LoadError, match=r"refers to 'doubled' .* module beside the file"):
        load(tmp_path / "model.pkl")
    assert not (tmp_path / "train.py.ran").exists()


def test_a_module_that_a_pickle_needs_is_named(load, tmp_path):
    with pytest.raises(inferry.LoadError, match=r"run: pip install features\. .* put features\.py beside model\.pkl"):
        load(write_files(tmp_path, {"model.pkl": b"cfeatures\nStep\n."}) / "model.pkl")


def one_hot(table):
    return make_pipeline(make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["k"])), Ridge()).fit(
        table, TARGET
    )


@pytest.mark.parametrize(
    "values",
    [
        TABLE.day.dt.to_period("M"),
        pd.to_timedelta(TABLE.b, "D"),
        (TABLE.day + pd.to_timedelta(TABLE.b, "h")).dt.time,
        pd.cut(TABLE.a, [0, 4, 5, 10]),
    ],
    ids=["period", "duration", "time", "interval"],
)
def test_categories_that_are_objects_are_sent_as_their_text(load, values):
    model = one_hot(table := pd.DataFrame({"k": values}))
    loaded, texts = load(model), pd.DataFrame({"k": list(map(str, values))})
    assert_same(loaded.json(records(texts)), model.predict(table))
    assert_same(loaded.csv(texts.assign(id=1).to_csv(index=False)), model.predict(table))
    with pytest.raises(inferry.InvalidInput, match=r"input 'k': .*unknown category 'another spelling'"):
        loaded.json([{"k": "another spelling"}])


@pytest.mark.parametrize("accelerate", [True, False])
def test_categories_that_were_float32_match_the_numbers_as_written(load, accelerate):
    written = pd.DataFrame({"k": TABLE.b / 10})
    model = one_hot(table := written.astype("float32"))
    loaded = load(model, accelerate=accelerate)
    for got in (loaded.json(records(written)), loaded.json(written.to_numpy().tolist()), loaded.csv(written.to_csv())):
        assert_same(got, model.predict(table))


def test_dates_that_a_model_reads_as_numbers_need_their_unit(load):
    table = TABLE[["day"]].astype("datetime64[ns]")
    model = make_pipeline(StandardScaler(), Ridge()).fit(table, TARGET)
    with pytest.raises(inferry.LoadError, match=r"give the dtype .*datetime64\[ns\]"):
        load(model, columns={"day": "datetime"})
    assert_same(load(model, columns={"day": "datetime64[ns]"}).csv(table.to_csv()), model.predict(table))


def test_a_column_may_be_both_free_text_and_a_category(load):
    columns = make_column_transformer((TfidfVectorizer(), "town"), (OneHotEncoder(), ["town"]))
    model = make_pipeline(columns, Ridge()).fit(TABLE, TARGET)
    loaded = load(model)
    assert_same(loaded.json(records(TABLE[["town"]])), model.predict(TABLE))
    assert_same(loaded.json(list(TABLE.town)), model.predict(TABLE))


def test_an_imputers_own_marker_stays_text(load):
    table = TABLE[["town"]].replace("Zug", "NA")
    imputer = SimpleImputer(missing_values="NA", strategy="most_frequent")
    model = make_pipeline(imputer, OneHotEncoder(), Ridge()).fit(table, TARGET)
    assert_same(load(model).csv(table.to_csv()), model.predict(table))


OWN_STEPS = """
    import pandas as pd
    from sklearn.base import BaseEstimator, TransformerMixin

    class Unrecorded(TransformerMixin, BaseEstimator):
        def __init__(self, function):
            self.function = function

        def fit(self, table, targets=None):
            self.is_fitted_ = True
            return self

        def transform(self, table):
            return self.function(table)

    def dummies(table):
        return pd.get_dummies(table).reindex(columns=["a", "town_Bern", "town_Zug"], fill_value=0)

    def town(table):
        return table["town"]

    def numbers(table):
        return table[["a", "b"]]

    def prefix(table):
        return pd.DataFrame({"prefix": table["zip"].str[:2]})

    def centred(table):
        return table - table.mean()
"""


@pytest.fixture
def own(tmp_path, load):
    write_files(tmp_path, {"own_steps.py": OWN_STEPS})
    yield importlib.import_module("own_steps")
    del sys.modules["own_steps"]


def test_own_steps_that_record_no_columns_get_the_table_as_it_is(load, own):
    table = TABLE[["a", "b", "town"]]
    text = make_pipeline(own.Unrecorded(own.town), TfidfVectorizer())
    for first in (
        own.Unrecorded(own.dummies),
        make_union(text, make_pipeline(own.Unrecorded(own.numbers), StandardScaler())),
    ):
        model = make_pipeline(first, Ridge()).fit(table, TARGET)
        assert_same(load(model).csv(table.to_csv(index=False)), model.predict(table))


def test_a_column_of_the_wrong_type_for_own_code_is_refused_with_the_remedy(load, own):
    table = pd.DataFrame({"zip": ["10115", "20095", "80331"] * 30})
    model = make_pipeline(FunctionTransformer(own.prefix), OneHotEncoder(), Ridge()).fit(table, TARGET)
    with pytest.raises(inferry.InvalidInput, match=r"declare them under \[columns\]"):
        load(model).csv(table.to_csv(index=False))


def test_inferry_batch_gives_the_whole_files_answers_or_none_where_a_step_looks_across_rows(tmp_path, own):
    model = make_pipeline(FunctionTransformer(own.centred), Ridge()).fit(NUMBERS, TARGET)
    path, output = save(model, tmp_path / "model.joblib"), tmp_path / "scores.csv"
    NUMBERS.to_csv(tmp_path / "small.csv", index=False)
    assert run_inferry("batch", path, tmp_path / "small.csv", "-o", output).returncode == 0
    assert_same(pd.read_csv(output)["predict"].to_numpy(), model.predict(NUMBERS))

    pd.DataFrame(RANDOM.random((70_000, 2)), columns=["a", "b"]).to_csv(tmp_path / "large.csv", index=False)
    done = run_inferry("batch", path, tmp_path / "large.csv", "-o", tmp_path / "none.csv")
    assert (done.returncode, "depends on the other rows" in done.stderr) == (1, True)

    model = make_pipeline(FunctionTransformer(own.numbers), Ridge()).fit(NUMBERS, TARGET)
    assert run_inferry("batch", save(model, path), tmp_path / "large.csv", "-o", output).returncode == 0
    assert_same(pd.read_csv(output)["predict"].to_numpy(), model.predict(pd.read_csv(tmp_path / "large.csv")))
