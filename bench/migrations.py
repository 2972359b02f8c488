"""The real MLflow and MLServer: their environment, and the pipeline on `mlflow models serve` beside Inferry."""

import importlib.metadata
import os
import subprocess

from bench import calls, load, peers, servers, tables, workloads
from bench.targets import MLFLOW, OURS, contest_name

#: The models are saved with Inferry's versions of these, so the peers get the same ones.
_LIBRARIES = ("mlflow-skinny", "numpy", "scipy", "scikit-learn", "joblib", "pandas", "pyarrow", "skops", "cloudpickle")
_LIBRARIES += ("xgboost-cpu", "lightgbm", "catboost", "onnx", "onnxruntime", "flask")
#: These ask for other builds and older releases of the libraries, so they are installed without their dependencies.
_MLSERVER_RUNTIMES = [f"mlserver-{name}==1.7.1" for name in ("sklearn", "xgboost", "lightgbm", "catboost", "mlflow")]
_SAVE = """
import joblib, mlflow, pandas
options = dict(input_example=pandas.read_parquet("example.parquet"), serialization_format="cloudpickle")
mlflow.sklearn.save_model(joblib.load("model.joblib"), "pipeline", pip_requirements=["scikit-learn"], **options)
"""


def install():
    """Returns the environment."""
    same = [f"{name}=={importlib.metadata.version(name)}" for name in _LIBRARIES]
    return servers.install("mlflow", [*peers.PACKAGES["MLServer"], *same], alone=False, finish=_add_runtimes)


def mlflow(run):
    """Both servers are at their defaults, and serve the same folder."""
    workload, folder, programs = workloads.pipeline(run.scratch), run.scratch / "pipeline", install() / "bin"
    tables.pipeline_rows(5).to_parquet(run.scratch / "example.parquet")
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}
    subprocess.run([programs / "python", "-c", _SAVE], cwd=run.scratch, env=os.environ | variables, check=True)
    call = calls.Invocations(workload)
    with servers.group() as launch:
        running = {
            OURS: launch(servers.inferry(run, call, folder)),
            MLFLOW: launch(servers.serve(run, [servers.MODELS / "peers/serve_mlflow.sh", folder], call, variables)),
        }
        for clients, quantity in ((1, "latency_us"), (64, "rate")):
            turns = {name: load.turn(run, server, clients) for name, server in running.items()}
            # MLflow takes over a second to answer 64 clients once.
            run.compare(contest_name("mlflow", clients, "http"), turns, quantity, length=1 if clients == 1 else 5)


def _add_runtimes(environment):
    subprocess.run([environment / "bin/pip", "install", "--quiet", "--no-deps", *_MLSERVER_RUNTIMES], check=True)
