"""Runs each target in a process of its own, and prints a table of the runs."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from fuzz.registry import Target, load

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def main() -> int:
    targets = load()
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("names", metavar="TARGET", nargs="*", help=f"by default, all: {', '.join(targets)}")
    parser.add_argument("--seconds", type=int, default=15, help="for each target (15)")
    parser.add_argument("--folder", type=Path, default=_CACHE / "inferry-fuzz", help="keeps corpora and findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run the targets once, on a saved finding")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(targets):
        parser.error(f"there is no target {min(unknown)!r}; expected {', '.join(targets)}")
    if arguments.seconds < 1:  # To libFuzzer, 0 is for ever.
        parser.error("--seconds must be at least 1")
    names = arguments.names or list(targets)
    if arguments.replay:
        for name in names:
            targets[name].run(arguments.replay.read_bytes())
        return 0
    rows = [_fuzz(name, targets[name], arguments.seconds, arguments.folder.resolve() / name) for name in names]
    print()
    for row in [("target", "runs", "edges", "result"), *rows]:
        print("{:<24}{:>10}{:>8}  {}".format(*row))
    return int(any(row[-1] != "ok" for row in rows))


def _fuzz(name: str, target: Target, seconds: int, folder: Path) -> tuple[str, str, str, str]:
    print(f"fuzzing {name} for {seconds} s", flush=True)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds):
        target.parse(seed)  # A seed that has gone stale would leave the fuzzer at the door.
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={folder}/", "-timeout=20", "-print_final_stats=1"]
    command = [sys.executable, "-m", "fuzz.child", name, *flags, str(corpus)]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    log = run.stdout.decode(errors="replace")
    (folder / "log").write_text(log)
    runs, edges, saved = (
        ["-", *re.findall(pattern, log)][-1]
        for pattern in (r"executed_units: (\d+)", r" cov: (\d+)", r"Test unit written to (.+)")
    )
    if run.returncode == 0:
        return name, runs, edges, "ok"
    print(log[-4000:])
    return name, runs, edges, f"FAILED: see {folder / 'log'}" if saved == "-" else f"FOUND: --replay {saved}"


if __name__ == "__main__":
    sys.exit(main())
