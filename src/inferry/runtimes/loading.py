"""Prepares a worker for a model's files, and loads them with the right runtime."""

import importlib
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.text import decode
from inferry.runtimes.base import Runtime
from inferry.runtimes.sources import ignore_bytecode_under


def load(spec: ModelSpec) -> Runtime:
    if spec.runtime != "hf":  # None of its files is code to be run.
        _open_folders(spec)
    name = spec.runtime if spec.config is None or spec.runtime == "triton" else "triton_graphs"
    module = importlib.import_module(f"inferry.runtimes.{name}")
    runtime: Runtime = module.load(spec)
    return runtime


def _open_folders(spec: ModelSpec) -> None:
    directory = str(spec.directory)
    ignore_bytecode_under(Path(spec.folder or directory))
    if spec.folder is None:
        # A lone file's neighbours are other models, and one called json.py must not shadow a library.
        sys.path.append(directory)
    else:
        folders = list(dict.fromkeys([directory, spec.folder]))
        sys.path[:0] = folders
        for folder in folders:
            _check_requirements(Path(folder, "requirements.txt"))


def _check_requirements(path: Path) -> None:
    if not path.is_file():
        return
    from importlib import metadata

    from packaging.requirements import InvalidRequirement, Requirement

    unmet = []
    for line in _requirement_lines(path, set()):
        try:
            wanted = Requirement(re.split(r"\s--", line)[0].strip())
        except InvalidRequirement:
            continue  # A pip option, a path or a URL: nothing names a package to look for.
        if wanted.marker is not None and not wanted.marker.evaluate():
            continue
        installed = None
        for name in (wanted.name, f"{wanted.name}-cpu", f"{wanted.name}-gpu"):  # Builds of one library.
            installed = installed or next((found.version for found in metadata.distributions(name=name)), None)
        if installed is None:
            unmet.append(f"{wanted} (not installed)")
        elif not wanted.specifier.contains(installed, prereleases=True):
            unmet.append(f"{wanted} ({installed} is installed)")
    if unmet:
        raise LoadError(f"it needs {', '.join(unmet)}; run: pip install -r {shlex.quote(str(path))}")


def _requirement_lines(path: Path, seen: set[Path]) -> Iterator[str]:
    """The lines as pip reads them: without comments, joined after a backslash, and with those of each `-r` file."""
    if path.resolve() in seen or not path.is_file():
        return
    seen.add(path.resolve())
    for line in re.sub(r"(?<!\S)#.*", "", decode(path.read_bytes())).replace("\\\n", "").splitlines():
        if included := re.fullmatch(r"(?:-r|--requirement=?)\s*(.+)", line.strip()):
            yield from _requirement_lines(path.parent / included[1], seen)
        else:
            yield line
