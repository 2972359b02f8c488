"""The real perf_analyzer profiles each kind of model, and what it reports agrees with the server's statistics."""

import csv
import json
import re
import shutil
import subprocess

import pytest
from support import perf_analyzer
from support.beside_triton import MODELS
from support.server import environment, serve, wait_for, write_files

pytestmark = pytest.mark.timeout(900)  # The first run installs it.

NATIVE = """
    from typing import Annotated
    import numpy as np, inferry

    Rows = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 4))]

    @inferry.batched(max_size=8)
    def predict(x: Rows) -> Rows:
        return 2 * x
"""
REQUESTS = 40
#: Windows that end by count and are always stable enough, so that a busy machine changes only the figures.
WINDOWS = ["--measurement-mode=count_windows", f"--measurement-request-count={REQUESTS}", "--stability-percentage=999"]


@pytest.fixture(scope="module")
def command():
    return perf_analyzer.install()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("profiled"), {"native/model.py": NATIVE})
    for name in ("add", "completed", "counter", "diamond", "direct"):
        shutil.copytree(MODELS / name, folder / name)
    with serve(f"--model-repository={folder}", "--metrics-port=0", "--allow-client-shm=true") as running:
        yield running


def totals(server, model):
    [found] = server.get(f"/v2/models/{model}/stats").json["model_stats"]
    counts = {key: each["count"] for key, each in found["inference_stats"].items()}
    return counts | {"rows": found["inference_count"], "executions": found["execution_count"]}


@pytest.fixture
def profile(command, server, tmp_path):
    def run(model, protocol, *flags, rows=1, responses=1):
        """Checks what holds for every model, and gives the report."""
        before, table, export = totals(server, model), tmp_path / "table.csv", tmp_path / "export.json"
        arguments = ["-m", model, "-i", protocol, "-u", getattr(server, protocol), "-b", str(rows), *WINDOWS, *flags]
        arguments += ["--concurrency-range=2", "-f", table, "--profile-export-file", export]
        done = subprocess.run(
            [*command, *arguments], capture_output=True, text=True, env=environment(), timeout=170, check=False
        )
        report = done.stdout + done.stderr
        print(report)
        assert done.returncode == 0
        assert not re.search("(?i)error|failed", report)

        [experiment] = json.loads(export.read_text())["experiments"]
        timed = experiment["requests"]
        assert {len(request["response_timestamps"]) for request in timed} == {responses}
        wait_for(lambda: totals(server, model)["success"] - before["success"] >= len(timed), "the server's count")
        grown = {key: count - before[key] for key, count in totals(server, model).items()}
        assert grown["rows"] == rows * grown["success"]

        # It reads the statistics at the edges of its windows, so it sees a part of all that the server counted.
        assert 3 * REQUESTS <= figure(report, "Request count") <= grown["success"]
        assert 0 < figure(report, "Successful request count") <= grown["success"]
        assert figure(report, "Inference count") == rows * figure(report, "Successful request count")
        assert 0 < figure(report, "Execution count") <= grown["executions"]
        [line] = csv.DictReader(table.read_text().splitlines())
        assert float(line["Inferences/Second"]) > 0
        assert int(line["Server Compute Infer"]) > 0
        assert grown["fail"] == 0
        return report

    return run


def figure(report, name):
    return int(re.search(rf"{name}: (\d+)", report)[1])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", ["add", "native"])
def test_a_model_that_batches(profile, model, protocol):
    profile(model, protocol, "--input-data=zero", rows=2)


def test_tensors_in_shared_memory(profile, server):
    profile("add", "grpc", "--input-data=zero", "--shared-memory=system")
    assert server.get("/v2/systemsharedmemory/status").json == []


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_ensemble_is_reported_with_its_steps(profile, protocol):
    report = profile("diamond", protocol, "--input-data=zero")
    steps = dict(re.findall(r"(\w+), version: ?\d*\s+Inference count: (\d+)", report))
    assert steps.keys() == {"add", "completed"}
    assert int(steps["add"]) > int(steps["completed"]) > 0  # It is two of the three steps.


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_sequences(profile, protocol):
    assert figure(profile("direct", protocol, "--sequence-length=5"), "Sequence count") > 0


def test_a_decoupled_model(profile, tmp_path):
    (data := tmp_path / "data.json").write_text(json.dumps({"data": [{"count": [3]}]}))
    profile(
        "counter", "grpc", "--streaming", "--async", f"--input-data={data}", responses=3 + 1
    )  # The last one is empty.
