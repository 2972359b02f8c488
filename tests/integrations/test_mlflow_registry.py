"""MLflow's URIs, against a real registry on SQLite, and a model's pins with `--install-requirements`."""

import importlib.metadata
import types

import psutil
import pytest
from sklearn.dummy import DummyRegressor
from support.mlflow_models import mlflow
from support.server import run_inferry, serve, wait_for

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Each version of the model `price` answers with its own number."""
    folder = tmp_path_factory.mktemp("registry")
    mlflow.set_tracking_uri(uri := f"sqlite:///{folder}/mlflow.db")
    experiment = mlflow.create_experiment("prices", str(folder / "artifacts"))
    logged = []
    for number in (1, 2):
        with mlflow.start_run(experiment_id=experiment):
            model, options = DummyRegressor().fit([[0]], [number]), {"pip_requirements": ["scikit-learn"]}
            logged.append(mlflow.sklearn.log_model(model, name="regressor", registered_model_name="price", **options))
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("price", "champion", "2")
    variables = {"MLFLOW_TRACKING_URI": uri, "INFERRY_CACHE_DIR": str(folder / "cache")}
    yield types.SimpleNamespace(client=client, logged=logged, variables=variables)
    mlflow.set_tracking_uri(None)


def answer(server, model="price"):
    reply = server.predict(model, [[0]])
    return reply.json["predictions"][0], reply.headers["inferry-model-version"]


def test_each_kind_of_uri_names_its_model(registry):
    first, second = registry.logged
    with serve("models:/price/1", f"runs:/{second.run_id}/regressor", env=registry.variables) as server:
        assert (answer(server), answer(server, "regressor")) == ((1, "1"), (2, "1"))
    with serve("models:/price/latest", first.model_uri, env=registry.variables) as server:
        assert (answer(server), answer(server, "regressor")) == ((2, "2"), (1, "1"))


def test_watch_follows_an_alias_and_serves_on_without_it(registry):
    with serve("models:/price@champion", "--watch", "--repository-poll-secs=1", env=registry.variables) as server:
        assert answer(server) == (2, "2")
        registry.client.set_registered_model_alias("price", "champion", "1")
        wait_for(lambda: answer(server) == (1, "1"), "the alias's new version")
        registry.client.delete_registered_model_alias("price", "champion")
        wait_for(lambda: "cannot read models:/price@champion" in server.output, "the error")
        assert answer(server) == (1, "1")
        front = psutil.Process(server.process.pid)
        assert not any("pandas" in each.path or "sqlalchemy" in each.path for each in front.memory_maps())
        children = front.children()
    assert not psutil.wait_procs(children, 10)[1]


@pytest.mark.parametrize(
    ("uri", "is_configured", "message"),
    [
        ("models:/price/9", True, "cannot read models:/price/9: Model Version (name=price, version=9) not found"),
        ("models://price", True, "expected models:/NAME/VERSION"),
        ("models:/price/1", False, "set MLFLOW_TRACKING_URI"),
    ],
)
def test_a_uri_that_names_nothing_is_explained(registry, monkeypatch, uri, is_configured, message):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    variables = {name: value for name, value in registry.variables.items() if is_configured or "MLFLOW" not in name}
    ended = run_inferry("serve", uri, env=variables)
    assert (ended.returncode, message in ended.stderr) == (1, True), ended.stderr


def test_the_pins_build_an_environment(tmp_path):
    pins = [
        f"mlflow=={mlflow.__version__}",
        f"scikit-learn=={importlib.metadata.version('scikit-learn')}",
        "six==1.16.0",
    ]
    mlflow.sklearn.save_model(DummyRegressor().fit([[0]], [5]), str(tmp_path / "price"), pip_requirements=pins)
    with serve(tmp_path / "price", "--install-requirements", env={"XDG_CACHE_HOME": str(tmp_path / "cache")}) as server:
        assert "+ six==1.16.0" in server.output
        assert answer(server) == (5, "1")
