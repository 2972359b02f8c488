"""Decides what a built environment holds: the model's requirements, and the libraries that its runtime needs."""

import dataclasses
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from inferry.core.errors import LoadError
from inferry.core.requirements import Requirements, applies, builds_of, installed_version, parse
from inferry.core.settings import ModelSpec
from inferry.engine.environments.interpreter import WORKER_PACKAGES
from inferry.runtimes.registry import RUNTIMES

#: By library, its first release that works with NumPy 2. Some older releases crash with it, yet do not exclude it.
_FIRST_FOR_NUMPY_2 = {"scikit-learn": Version("1.4.2"), "pandas": Version("2.2.2"), "onnxruntime": Version("1.19")}
#: The packages that a runtime imports and its extra does not list. The server's installation has protobuf anyway.
_PACKAGES_BY_RUNTIME = {"onnx": ["protobuf>=4.22"]}
_PACKAGES_BY_SUFFIX = {".skops": ["skops"], ".dill": ["dill"]}


def for_model(requirements: Requirements, spec: ModelSpec) -> Requirements:
    """Add the libraries that the worker and the runtime need, unless the requirements name them.

    A line for Inferry is replaced by the packages of its extras, since a worker always runs the server's Inferry.
    """
    named = {canonicalize_name(package.name) for package in requirements.packages}
    extras = {RUNTIMES[spec.runtime].extra}.union(*(each.extras for each in requirements.packages if _is_inferry(each)))
    needed = [
        WORKER_PACKAGES["numpy"],
        *_packages_of(extras),
        *_PACKAGES_BY_RUNTIME.get(spec.runtime, ()),
        *_PACKAGES_BY_SUFFIX.get(Path(spec.file).suffix.lower(), ()),
    ]
    added = sorted({text for text in needed if named.isdisjoint(builds_of(Requirement(text).name))})
    limits_numpy = any(each.name.lower() == "numpy" and each.specifier for each in requirements.packages)
    if not limits_numpy and any(map(_needs_numpy_1, requirements.packages)):
        added.append("numpy<2")
    kept = [line for line in requirements.lines if not _is_inferry(parse(line))]
    return dataclasses.replace(requirements, lines=[*kept, *added])


def server_has_exactly(asked: Requirements, completed: Requirements) -> bool:
    """Return whether every line pins one version, and the server's environment has it and the runtime's libraries."""
    packages = [parse(line) for line in asked.lines]
    if asked.constraints or not all(each and (not applies(each) or _is_exact(each)) for each in packages):
        return False
    return all(
        (version := installed_version(package.name)) and package.specifier.contains(version, prereleases=True)
        for package in completed.packages
    )


def _is_exact(package: Requirement) -> bool:
    """A package with extras needs further packages, which are not checked."""
    is_pinned = any(each.operator in ("==", "===") and "*" not in each.version for each in package.specifier)
    return is_pinned and not package.extras


def _is_inferry(package: Requirement | None) -> bool:
    return package is not None and canonicalize_name(package.name) == "inferry"


def _needs_numpy_1(package: Requirement) -> bool:
    first = _FIRST_FOR_NUMPY_2.get(canonicalize_name(package.name))
    limits = [each.version.removesuffix(".*") for each in package.specifier if each.operator in ("==", "<", "<=")]
    return first is not None and any(Version(limit) < first for limit in limits)


def _packages_of(extras: set[str]) -> list[str]:
    """Return the packages of Inferry's extras, without its base dependencies."""
    if not any(extras):
        return []
    try:
        declared = [Requirement(text) for text in metadata.requires("inferry") or ()]
    except metadata.PackageNotFoundError:
        raise LoadError("building an environment needs an installed Inferry, and not only its source") from None
    return [
        str(package).partition(";")[0]
        for package in declared
        if package.marker is not None
        and not package.marker.evaluate({"extra": ""})
        and any(package.marker.evaluate({"extra": extra}) for extra in extras)
    ]
