"""Files of scikit-learn 1.3 with NumPy 1.x serve beside current ones, each with its own library's answers."""

import functools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import sklearn
from support.environments import REPORTER, ask, failure_of
from support.old_releases import oldest_environment
from support.server import serve, wait_for, write_files

from bench.servers import cached

pytestmark = pytest.mark.timeout(900)

#: A current release refuses both of the old files. It would give the forest's probabilities as counts.
TRAIN = """
    import json, sys
    import joblib, numpy as np, pandas as pd
    from sklearn import compose, ensemble, impute, pipeline, preprocessing

    random = np.random.RandomState(0)
    table = pd.DataFrame({"age": random.uniform(18, 80, 300).round(), "plan": random.choice(["free", "pro"], 300)})
    labels = np.where(table.age + 20 * (table.plan == "pro") + random.normal(0, 15, 300) > 60, "stays", "leaves")
    table.loc[::7, "age"] = np.nan
    columns = compose.make_column_transformer(
        (impute.SimpleImputer(), ["age"]), (preprocessing.OneHotEncoder(), ["plan"])
    )
    kind = {"forest": ensemble.RandomForestClassifier, "boosted": ensemble.GradientBoostingClassifier}[sys.argv[1]]
    model = pipeline.make_pipeline(columns, kind(n_estimators=10, max_depth=4, random_state=0)).fit(table, labels)
    joblib.dump(model, "model.joblib")
    answers = {"predict": model.predict(table).tolist(), "predict_proba": model.predict_proba(table).tolist()}
    print(json.dumps([json.loads(table.to_json(orient="records")), answers]))
"""


def train(python, folder, kind):
    """Save a model in `folder`, and return its rows and its own library's answers."""
    folder.mkdir(parents=True)
    script = write_files(folder.parents[1], {"train.py": TRAIN}) / "train.py"
    return json.loads(subprocess.check_output([python, script, kind], cwd=folder))


def assert_answers(server, model, rows, expected):
    predictions = server.predict(model, rows, outputs=list(expected)).json["predictions"]
    assert [each["predict"] for each in predictions] == expected["predict"]
    np.testing.assert_allclose([each["predict_proba"] for each in predictions], expected["predict_proba"], atol=1e-12)


def fast_path_report(server, model):
    return "".join(re.findall(rf"model '{model}': the fast path runs.*", server.output))


def test_old_and_current_models_serve_side_by_side(tmp_path):
    old, models = oldest_environment(), tmp_path / "models"
    trained = {
        f"{way}-{kind}": train(
            sys.executable if way == "current" else old / "bin/python", models / f"{way}-{kind}", kind
        )
        for way in ("current", "named", "built")
        for kind in ("forest", "boosted")
    }
    train(old / "bin/python", models / "refused", "forest")
    train(old / "bin/python", models / "mispinned", "forest")
    write_files(models, {"named/model.py": REPORTER, "mispinned/requirements.txt": "scikit-learn==1.5.2"})
    for name in ("named", "named-forest", "named-boosted"):
        write_files(models / name, {"inferry.toml": f"python = '{old}'"})
    for name in ("built-forest", "built-boosted"):  # This release does not exclude NumPy 2, and crashes with it.
        write_files(models / name, {"requirements.txt": "scikit-learn==1.3.0"})
    with cached("uv") as downloads:
        variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "UV_CACHE_DIR": str(downloads)}

    with serve(models, "--install-requirements", env=variables) as server:
        assert ask(server, "named", "sklearn", "numpy") == ["1.3.0", "1.23.5"]
        refusal = failure_of(server, "refused")
        assert f"saved by scikit-learn 1.3.0, and the installed {sklearn.__version__}" in refusal
        assert "put scikit-learn==1.3.0 in a requirements.txt beside it and pass --install-requirements" in refusal
        assert "Put scikit-learn==1.3.0 in the model's requirements.txt" in failure_of(server, "mispinned")
        for name in trained:
            assert "original" not in wait_for(functools.partial(fast_path_report, server, name))
            assert_answers(server, name, *trained[name])
