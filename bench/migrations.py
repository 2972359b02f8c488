"""The environment of the real MLflow and the real MLServer, which the benchmark and the tests serve models from."""

import importlib.metadata
import subprocess

from bench import peers, servers

#: The models are saved with Inferry's versions of these, so the peers get the same ones.
_LIBRARIES = ("mlflow-skinny", "numpy", "scipy", "scikit-learn", "joblib", "pandas", "pyarrow", "skops", "cloudpickle")
_LIBRARIES += ("xgboost-cpu", "lightgbm", "catboost", "onnx", "onnxruntime", "flask")
#: These ask for other builds and older releases of the libraries, so they are installed without their dependencies.
_MLSERVER_RUNTIMES = [f"mlserver-{name}==1.7.1" for name in ("sklearn", "xgboost", "lightgbm", "catboost", "mlflow")]


def install():
    """Returns the environment."""
    same = [f"{name}=={importlib.metadata.version(name)}" for name in _LIBRARIES]
    return servers.install("mlflow", [*peers.PACKAGES["MLServer"], *same], alone=False, finish=_add_runtimes)


def _add_runtimes(environment):
    subprocess.run([environment / "bin/pip", "install", "--quiet", "--no-deps", *_MLSERVER_RUNTIMES], check=True)
