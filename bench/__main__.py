"""Measures each workload, and reports the median of the per-round ratios. Exits with 1 if a target is missed."""

import argparse
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from bench import (
    chart,
    fleet,
    in_process,
    migrations,
    offline,
    originals,
    peers,
    report,
    results,
    scaling,
    serving,
    text,
)
from bench.run import Run, say

WORKLOADS = {
    measure.__name__: measure
    for measure in (
        *(serving.tiny, serving.image, serving.forest, serving.pipeline, serving.embed, serving.tokens),
        *(scaling.models, scaling.workers, scaling.metrics, fleet.fleet, migrations.mlflow),
        *(text.embeddings, text.generation),
        *(in_process.in_process, offline.batch, offline.beam, originals.graphpipe, originals.clarifai),
    )
}


def measure(names, arguments, out):
    """Returns the names of those that failed. The rest still run."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("The benchmark needs Linux and two cores.")
    if not all(map(shutil.which, ("wrk", "taskset"))):
        sys.exit("The benchmark needs wrk. On Debian: apt-get install wrk")
    peers.install()
    server_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [load_core])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # For 1,000 connections.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    failed = []
    for name in names:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            run = Run(arguments.rounds, arguments.seconds, server_core, load_core, Path(scratch))
            try:
                WORKLOADS[name](run)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                results.save(out, name, run)
                write(out)
        say(f"{name} {'failed after' if name in failed else 'took'} {time.monotonic() - started:.0f} s")
    return failed


def write(out):
    saved = results.Results(out)
    markdown, met = report.markdown(saved)
    (out / "benchmarks.md").write_text(markdown)
    chart.draw(saved, out / "benchmarks.svg")
    return markdown, met


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of load in each turn")
    parser.add_argument(
        "--out", type=Path, help="a folder for the report, which keeps other workloads' earlier figures"
    )
    parser.add_argument("--report", action="store_true", help="measure nothing, and report the figures under --out")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds < 0.5:
        parser.error("it takes at least one round, and turns of half a second")
    if arguments.report and not (arguments.out and any(arguments.out.glob("figures/*.json"))):
        parser.error("--report needs an --out that has figures")
    with tempfile.TemporaryDirectory() as unkept:
        out = arguments.out or Path(unkept)
        out.mkdir(parents=True, exist_ok=True)
        failed = [] if arguments.report else measure(arguments.workload or WORKLOADS, arguments, out)
        markdown, met = write(out)
    print(markdown)
    if failed:
        sys.exit(f"These failed, and have no new figures: {', '.join(failed)}.")
    if not met:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
