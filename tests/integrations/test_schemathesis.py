"""schemathesis makes requests from `/openapi.json`, within it and against it, and holds each answer to it."""

import subprocess
import sys
from pathlib import Path

import joblib
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from support.server import REPOSITORY, environment, serve, write_files
from support.signatures import FILES

pytestmark = pytest.mark.timeout(900)

KEY = "test-key"
FLAGS = [
    "--checks=all",
    "--phases=examples,coverage,fuzzing",
    "--max-examples=10",
    "--generation-deterministic",
    "--no-shrink",
    "--suppress-health-check=all",
    "--request-timeout=120",
    f"--header=Authorization: Bearer {KEY}",
]


def test_no_request_meets_a_fault_and_no_answer_differs_from_the_document(tmp_path):
    folder, table = write_files(tmp_path / "models", FILES), pd.DataFrame({"width": [1.0, 2.0], "height": [3.0, 4.0]})
    for name, rows in (("named", table), ("unnamed", table.to_numpy())):
        joblib.dump(HistGradientBoostingClassifier(max_iter=1).fit(rows, ["a", "b"]), folder / f"{name}.joblib")
    with serve(folder, env={"INFERRY_API_KEY": KEY}) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"http://{server.http}/openapi.json", *FLAGS]
        variables = environment(SCHEMATHESIS_HOOKS=str(REPOSITORY / "tests/support/schemathesis_hooks.py"))
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        paths = server.get("/openapi.json", {"Authorization": f"Bearer {KEY}"}).json["paths"]
        assert f"Tested: {len(paths)}" in done.stdout
        assert " ERROR " not in server.output
