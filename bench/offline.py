"""Scoring with no server: a file, and a Beam pipeline. Each contender is a whole process, on one core."""

import contextlib
import functools
import subprocess
import sys
import time

import joblib
import numpy as np
import pyarrow.csv
from sklearn.ensemble import RandomForestClassifier

from bench import servers, tables
from bench.targets import OURS

_SCRIPTS = servers.MODELS / "offline"
_FILE_ROWS, _BEAM_ROWS = 1_000_000, 200_000
_LIMIT_S = 300


def batch(run):
    model, frame = tables.train_pipeline(), tables.pipeline_rows(_FILE_ROWS)
    folder, expected = _model_folder(run, "pipeline", model, ""), model.predict(frame)
    table, target = pyarrow.table({"id": np.arange(len(frame)), **frame}), run.scratch / "out.csv"
    sources = {rows: run.scratch / f"{rows}.csv" for rows in (_FILE_ROWS, _FILE_ROWS // 10)}
    for rows, source in sources.items():  # The cells have no quotes and a missing one is empty, as pandas writes them.
        pyarrow.csv.write_csv(table[:rows], source, pyarrow.csv.WriteOptions(quoting_style="none"))

    def score(command, rows, _):
        figures = _process(run, command, target)
        written = pyarrow.csv.read_csv(target)
        np.testing.assert_array_equal([written["id"], written["predict"]], [np.arange(rows), expected[:rows]])
        return figures

    turns = {}
    for name, (rows, source) in zip((OURS, "100,000 rows"), sources.items(), strict=True):
        command = [servers.INFERRY, "batch", folder, source, "-o", target, "--keep", "id"]
        turns[name] = functools.partial(score, command, rows)
    for library in ("pandas", "pyarrow"):
        script = [sys.executable, _SCRIPTS / "score_file.py", library]
        command = [*script, folder / "model.joblib", sources[_FILE_ROWS], target]
        turns[f"a script with {library}"] = functools.partial(score, command, _FILE_ROWS)
    run.compare_processes("batch", turns)


def beam(run):
    rows = np.random.default_rng(0).normal(size=(_BEAM_ROWS, 16)).round(6)
    source, target, model = run.scratch / "in.npy", run.scratch / "out.npy", _small_forest(rows[:5000])
    folder, expected = _model_folder(run, "forest", model, servers.UNACCELERATED), model.predict(rows)
    np.save(source, rows)

    def score(kind, _):
        command = [sys.executable, _SCRIPTS / "score_in_beam.py", kind, folder / "model.joblib", source, target]
        figures = _process(run, command, target)
        np.testing.assert_array_equal(np.load(target), expected)
        return figures

    run.compare_processes("beam", {kind: functools.partial(score, kind) for kind in (OURS, "Beam's own handler")})


def _small_forest(rows):
    """The forest is small, so that its own time does not hide the handlers' difference.

    It is fitted without column names, or Beam's handler would pay for a warning in each batch.
    """
    labels = np.digitize(rows[:, 0] + rows[:, 1] * rows[:, 2] - rows[:, 3], [-1, 1])
    return RandomForestClassifier(n_estimators=20, max_depth=8, random_state=0).fit(rows, labels)


def _model_folder(run, name, model, settings):
    joblib.dump(model, run.scratch / "model.joblib")
    return servers.model_folder(run, name, run.scratch / "model.joblib", settings)


def _process(run, command, target):
    """Its time, and the most memory that it and its children held at once."""
    target.unlink(missing_ok=True)
    log, peak = run.scratch / "process.log", 0
    with log.open("w") as output:
        started = time.monotonic()
        process = subprocess.Popen(servers.pinned(run.server_core, command), stdout=output, stderr=output)
    try:
        while process.poll() is None and time.monotonic() - started < _LIMIT_S:
            with contextlib.suppress(OSError, StopIteration):  # A process may end while it is read.
                peak = max(peak, servers.memory_mb(process.pid))
            time.sleep(0.03)
        seconds = time.monotonic() - started
    finally:
        servers.stop(process)
    if process.returncode or seconds >= _LIMIT_S:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-4000:]}")
    return {"seconds": seconds, "mb": peak}
