"""Decides how many threads a worker may use. Libraries count the host's cores, and so ignore a container's quota."""

import os
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from inferry.core.settings import ModelSpec
from inferry.runtimes.registry import RUNTIMES

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def thread_variables(threads: int) -> dict[str, str]:
    """Return the variables that size the common libraries' thread pools. The libraries read them once, at import."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def usable_cpus() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota(Path("/"))
    return cores if quota is None else max(1, min(cores, int(quota)))


def cgroup_quota(root: Path) -> float | None:
    """Return the tightest CPU limit on this process's cgroup and its ancestors, under either cgroup version."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        path = PurePosixPath(group.lstrip("/"))
        for folder in (mount / level for level in (path, *path.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():  # No limit is written as "max" or -1.
                quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def share_cpus(specs: list[ModelSpec], cpus: int) -> list[ModelSpec]:
    """Give each worker without a `threads` setting an equal share of the CPUs that the other workers leave."""
    claimed = sum(spec.settings.workers * (spec.settings.threads or 0) for spec in specs)
    local = [spec for spec in specs if RUNTIMES[spec.runtime].module is not None]
    sharing = sum(spec.settings.workers for spec in local if spec.settings.threads is None)
    share = max(1, (cpus - claimed) // max(sharing, 1))
    return [replace(spec, settings=replace(spec.settings, threads=spec.settings.threads or share)) for spec in specs]
