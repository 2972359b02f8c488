"""Decides how many threads a worker may use. Libraries count the host's cores, and so ignore a container's quota."""

import os
from collections.abc import Sequence
from pathlib import Path

from inferry.core.settings import ModelSpec
from inferry.engine.pool import cgroups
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
    """Return the tightest CPU limit on this process's cgroup and its ancestors."""
    limits = cgroups.limits(root, "cpu", version_1=("cpu.cfs_quota_us", "cpu.cfs_period_us"), version_2="cpu.max")
    return min((numbers[0] / numbers[1] for numbers in limits if len(numbers) == 2), default=None)


def threads_per_worker(specs: Sequence[ModelSpec], cpus: int, shared_processes: int = 0) -> int:
    """Return an equal share of the CPUs for each worker without a `threads` setting, after the others have had theirs.

    `specs` are the versions that have workers of their own.
    """
    claimed = sum(spec.settings.workers * (spec.settings.threads or 0) for spec in specs)
    local = [spec for spec in specs if RUNTIMES[spec.runtime].module is not None]
    sharing = shared_processes + sum(spec.settings.workers for spec in local if spec.settings.threads is None)
    return max(1, (cpus - claimed) // max(sharing, 1))
