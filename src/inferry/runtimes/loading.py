"""Prepares a worker for a model's files, and loads them with the right runtime."""

import importlib
import sys
from pathlib import Path

from msgspec.structs import replace

from inferry.core.errors import LoadError
from inferry.core.install_advice import environment_kind, pip_install
from inferry.core.settings import ModelSpec
from inferry.runtimes.base import Runtime, require, with_default_outputs
from inferry.runtimes.registry import RUNTIMES, TABULAR_RUNTIMES
from inferry.runtimes.sources import ignore_bytecode_under


def load(spec: ModelSpec) -> Runtime:
    entry = RUNTIMES[spec.runtime]
    assert entry.module is not None
    if entry.imports_code:
        _prepare_imports(spec)
    if spec.settings.columns and spec.runtime not in TABULAR_RUNTIMES:
        raise LoadError(f"[columns] is for {', '.join(TABULAR_RUNTIMES)} models; a Python model has inferry.Columns")
    name = spec.loader or entry.module
    runtime: Runtime = (require(name, entry.extra) if entry.extra else importlib.import_module(name)).load(spec)
    if spec.metadata:
        runtime.description = replace(runtime.description, metadata=spec.metadata)
    if spec.settings.outputs is not None:
        if spec.config is not None or runtime.description.main.open_outputs:
            raise LoadError("the setting outputs is for a model that declares its outputs, and has no config.pbtxt")
        runtime.description = with_default_outputs(runtime.description, spec.settings.outputs)
    return runtime


def _prepare_imports(spec: ModelSpec) -> None:
    directory = str(spec.directory)
    folders = [] if spec.folder is None else list(dict.fromkeys([directory, spec.folder]))
    if not spec.is_shared:  # The models of a shared worker import nothing from their folders.
        ignore_bytecode_under(Path(spec.folder or directory))
        if folders:
            sys.path[:0] = folders
        else:  # The files beside a single-file model are other models, and a json.py must not shadow a library.
            sys.path.append(directory)
    for folder in folders if spec.enforces_requirements else ():
        _check_requirements(Path(folder, "requirements.txt"))


def _check_requirements(path: Path) -> None:
    if not path.is_file():
        return
    from inferry.core import requirements  # This import is slow, and most models have no such file.

    unmet = []
    for wanted in requirements.read(path).packages:
        if (installed := requirements.installed_version(wanted.name)) is None:
            unmet.append(f"{wanted} (not installed)")
        elif not wanted.specifier.contains(installed, prereleases=True):
            unmet.append(f"{wanted} ({installed} is installed)")
    if unmet:
        build = "" if environment_kind() else "give --install-requirements, or "
        needs = requirements.mask_credentials(", ".join(unmet))
        raise LoadError(f"it needs {needs}; {build}run: {pip_install('-r', str(path))}")
