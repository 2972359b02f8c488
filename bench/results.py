"""The raw figures, a file a workload, so that runs of single workloads add up to one report."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import median

from bench import peers, servers
from bench.targets import is_met

_PACKAGES = ("inferry", *peers.LIBRARIES, "llvmlite", "pyarrow", "apache-beam", "mlflow-skinny")


@dataclasses.dataclass
class Ratio:
    """Inferry's figure over another's, round by round, or with `times_better`, how many times better Inferry did."""

    other: str
    each: list[float]
    quantity: str
    target: str = ""
    times_better: bool = False

    @property
    def gains(self):
        """How many times better Inferry did."""
        return [self.as_gain(ratio) for ratio in self.each]

    @property
    def missed(self):
        return bool(self.target) and not is_met(self.target, median(self.each))

    def as_gain(self, ratio):
        return ratio if self.times_better or self.quantity == "rate" else 1 / ratio


class Results:
    """All that was saved under `folder`."""

    def __init__(self, folder):
        self.runs = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("figures/*.json"))}
        self.figures, self.heats = (
            {contest: each for run in self.runs.values() for contest, each in run[part].items()}
            for part in ("figures", "heats")
        )

    def measured(self, rows):
        """Return the rows for which Inferry has figures."""
        return [row for row in rows if row.ours in self.figures.get(row.contest, ())]

    def best(self, contest, names, quantity):
        """`None` if none of them took part."""
        figures = self.figures[contest]
        pick = max if quantity == "rate" else min
        taking_part = [name for name in names if name in figures]
        return pick(taking_part, key=lambda name: median(figures[name][quantity]), default=None)

    def ratio(self, row, other, target=""):
        ours, theirs = (self.figures[row.contest][name][row.quantity] for name in (row.ours, other))
        if row.times_better and row.quantity != "rate":
            ours, theirs = theirs, ours
        each = [one / max(another, 1e-9) for one, another in zip(ours, theirs, strict=True)]
        return Ratio(other, each, row.quantity, target, row.times_better)

    def serving_ratios(self, row, others):
        """To Triton, and to the best of `others` and the one that the target names."""
        best = self.best(row.contest, others, row.quantity)
        targets = {best: ""} | {row.rival or best: row.other}
        rest = [self.ratio(row, name, target) for name, target in targets.items() if name]
        return self.ratio(row, "Triton", row.triton), rest


def save(folder, name, run):
    about = {"date": datetime.date.today().isoformat(), "rounds": run.rounds, "seconds": run.seconds}
    about |= {"hardware": _hardware(), "versions": _versions(), "commit": _commit()}
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    text = json.dumps({**about, "figures": run.figures, "heats": run.heats}, indent=1)
    (folder / f"figures/{name}.json").write_text(text + "\n")


def _hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, Linux {platform.release()}"
    )


def _versions():
    ours = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            ours.append(f"{name} {importlib.metadata.version(name)}")
    pins = {"Triton": [servers.TRITON_PACKAGE, *peers.TRITON_LIBRARIES.values()], **peers.PACKAGES}
    theirs = {peer: [pin.replace("==", " ") for pin in each if "telemetry" not in pin] for peer, each in pins.items()}
    return "; ".join([", ".join(ours), *(f"for {peer}, {', '.join(each)}" for peer, each in theirs.items())])


def _commit():
    with contextlib.suppress(OSError):
        command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
