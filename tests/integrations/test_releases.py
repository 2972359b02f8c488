"""Files that older releases of the model libraries really wrote are served with those releases' answers, or refused."""

import json
import subprocess
import sys

import joblib
import numpy as np
import pytest
import sklearn
import xgboost
from sklearn.linear_model import Ridge
from support.old_releases import floors, oldest_environment, write_models
from support.server import REPOSITORY, environment
from support.tables import assert_same

import inferry
from inferry.runtimes.tabular import estimators, releases

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore")]

#: Their ColumnTransformer holds a class that has been removed since, so such a file cannot be read at all.
UNREADABLE = {"1.5.2": {"ColumnTransformer"}, "1.6.1": {"ColumnTransformer"}}


def assert_answers_as_saved(load, file):
    saved = json.loads(file.with_suffix(".answers").read_text())
    loaded = load(file, columns={name: tuple(values) for name, values in saved["columns"].items()})
    for method, expected in saved["answers"].items():
        got = loaded.json(saved["rows"], method)
        assert_same(got.round(9) if got.dtype == np.float64 else got, expected)


def release_of(version):
    return tuple(map(int, version.split(".")[:2]))


def test_the_table_of_releases_is_for_the_installed_ones():
    assert releases.TESTED["sklearn"].newest == release_of(sklearn.__version__)
    assert releases.TESTED["xgboost"].newest == release_of(xgboost.__version__)


@pytest.mark.parametrize("version", ["1.3.2", "1.4.2", "1.5.2", "1.6.1", "1.7.2", "1.8.0", "1.9.0"])
def test_each_listed_kind_of_an_older_scikit_learn_answers_alike_and_every_other_file_is_refused(
    load, tmp_path, version
):
    served, refusals = set(), []
    beside = ["joblib==1.4.2", "numpy==1.26.4", *["narwhals==2.31.0"] * (version == "1.9.0")]
    for file in write_models("sklearn", [f"scikit-learn=={version}", *beside], tmp_path):
        try:
            assert_answers_as_saved(load, file)
        except inferry.LoadError as error:
            refusals.append(str(error))
        else:
            served |= {estimators.sklearn_class(part) for part in estimators.parts(joblib.load(file))}
    listed = {kind for kind, oldest in releases.TESTED["sklearn"].oldest.items() if oldest <= release_of(version)}
    assert listed - served == UNREADABLE.get(version, set())
    assert bool(refusals) == (release_of(version) != release_of(sklearn.__version__))
    for message in refusals:
        assert f"saved by scikit-learn {version}, and the installed {sklearn.__version__}" in message
        assert f"pip install 'scikit-learn=={version}'" in message


@pytest.mark.parametrize(
    "package", ["xgboost==1.7.1", "xgboost==2.0.3", "xgboost-cpu==2.1.4", "xgboost-cpu==3.0.5", "xgboost-cpu==3.1.3"]
)
def test_an_older_xgboosts_files_answer_alike_once_their_categories_are_declared(load, tmp_path, package):
    files = write_models("xgboost", [package] * (package not in floors()), tmp_path)
    for file in files:
        assert_answers_as_saved(load, file)
    categorical = [file for file in files if json.loads(file.with_suffix(".answers").read_text())["columns"]]
    assert len(categorical) == 6
    for file in categorical if "3.1" not in package else ():
        for columns in ({}, {"town": "category"}):
            with pytest.raises(inferry.LoadError, match=r"does not hold the categories of column 'town'.*\[columns\]"):
                load(file, columns=columns)


@pytest.mark.parametrize("version", ["3.3.5", "4.0.0", "4.3.0", "4.6.0"])
def test_an_older_lightgbms_files_answer_alike(load, tmp_path, version):
    for file in write_models("lightgbm", [f"lightgbm=={version}"], tmp_path):
        if version == "3.3.5" and file.name.endswith("Regressor.joblib"):
            with pytest.raises(inferry.LoadError, match=r"saved by lightgbm 3\.\*, and the installed 4"):
                load(file)
        else:
            assert_answers_as_saved(load, file)


def test_an_older_catboosts_files_answer_alike(load, tmp_path):
    files = write_models("catboost", [], tmp_path)
    assert [file.suffix for file in files] == [".cbm", ".joblib"]
    for file in files:
        assert_answers_as_saved(load, file)


@pytest.mark.parametrize("file", ["model.joblib", "model.skops", "model.json", "model.pkl"])
def test_a_file_from_a_release_that_no_test_has_seen_is_refused(load, tmp_path, monkeypatch, file):
    library, model = (xgboost, xgboost.XGBRegressor(n_estimators=1)) if file[-1] in "nl" else (sklearn, Ridge())
    load(model.fit([[0], [1]], [0, 1]), file)
    saved_by = library.__version__
    for module in {library, sys.modules["sklearn.base"]}:
        monkeypatch.setattr(
            module, "__version__", "1.0.0" if module is library or library is sklearn else module.__version__
        )
    with pytest.raises(inferry.LoadError, match=f"saved by .* {saved_by}, and the installed 1.0.0 may give other"):
        load(tmp_path / file)


AT_THE_FLOORS = """
    import json, sys, numpy, inferry
    from pathlib import Path

    for file in map(Path, sys.argv[1:]):
        saved = json.loads(file.with_suffix(".answers").read_text())
        declared = [f"{name} = {json.dumps(values)}" for name, values in saved["columns"].items()]
        file.with_suffix(".toml").write_text("\\n".join(["[columns]", *declared]))
        with inferry.Server(file) as server:
            columns = {name: [row[name] for row in saved["rows"]] for name in saved["rows"][0]}
            [response] = server.model(file.stem).infer(columns, outputs=list(saved["answers"]))
            print(file.name, inferry.server.engine_of(server).describe(file.stem, "").description.execution.summary)
        for name, expected in saved["answers"].items():
            numpy.testing.assert_allclose(response.outputs[name], expected, rtol=1e-5, atol=1e-7)
"""


def test_installing_into_the_oldest_environment_changes_none_of_its_libraries_and_serves_its_models(tmp_path):
    python = oldest_environment() / "bin/python"
    pip = [python, "-m", "pip", "install", "--quiet"]
    plan = subprocess.run(
        [*pip, "--dry-run", "--report=-", f"{REPOSITORY}[tabular,catboost,batch]"], capture_output=True, check=True
    )
    added = {
        each["metadata"]["name"].lower(): each["metadata"]["version"] for each in json.loads(plan.stdout)["install"]
    }
    assert not added.keys() & {pin.partition("==")[0] for pin in floors()}
    assert "xgboost-cpu" not in added
    del added["inferry"]
    layer = tmp_path / "layer"
    subprocess.run(
        [*pip, "--no-deps", "--target", layer, *(f"{name}=={version}" for name, version in added.items())], check=True
    )
    files = []
    for library, wanted in {
        "sklearn": ("*-LogisticRegression.joblib", "*-RandomForestRegressor.joblib", "106-Pipeline.joblib"),
        "xgboost": ("007-*.joblib", "009-*.json"),
        "lightgbm": ("000-*.joblib", "002-*.txt"),
        "catboost": ("*.cbm",),
    }.items():
        (folder := tmp_path / library).mkdir()
        write_models(library, [], folder)
        files += [min(folder.glob(pattern)) for pattern in wanted]
    variables = environment(PYTHONPATH=f"{REPOSITORY / 'src'}:{layer}")
    script = "\n".join(line.removeprefix("    ") for line in AT_THE_FLOORS.splitlines())
    ran = subprocess.run([python, "-c", script, *files], env=variables, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    slow = [line for line in ran.stdout.splitlines() if "the fast path runs" not in line or "original" in line]
    assert [line.split()[0] for line in slow] == ["000-CatBoostClassifier.cbm"]
