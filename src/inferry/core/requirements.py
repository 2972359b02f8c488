"""Reads a model's `requirements.txt` files. The worker checks what they ask for, and the front may install it."""

import dataclasses
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from inferry.core.about import __version__
from inferry.core.errors import LoadError
from inferry.core.text import decode

_INCLUDE = re.compile(r"(?P<option>-r|-c|--requirement|--constraint)[=\s]*(?P<quote>['\"]?)(?P<file>.+)(?P=quote)")
#: A line that may name a path: after an option, after a package's name and `@`, or alone.
_LOCATION = re.compile(
    r"(?P<before>(?:-[efi]|--editable|--find-links|--(?:extra-)?index-url)[=\s]*|[\w.-]+(?:\[.*?\])?\s*@\s*)?"
    r"(?P<location>[^-].*?)(?P<after>(?:\[.*?\])?(?:\s*;.*|\s+--.*)?)"
)
_FILE_OR_FOLDER = re.compile(r"\..*|.*/.*|.*\.(whl|zip|tar\.gz)")
_MLFLOW_BUILDS = ("mlflow", "mlflow-skinny")


@dataclasses.dataclass
class Requirements:
    """The content of requirements files and of the files that they include."""

    #: The lines have no comments, and their relative paths have become `file:` URLs.
    lines: list[str] = dataclasses.field(default_factory=list)
    #: The lines of the files that `-c` includes.
    constraints: list[str] = dataclasses.field(default_factory=list)
    #: The wheels, projects and folders of packages on this machine that the lines name.
    local_paths: list[Path] = dataclasses.field(default_factory=list)

    @property
    def packages(self) -> list[Requirement]:
        """The packages that the lines name, without those that are only for another platform or Python version."""
        return [package for package in filter(None, map(parse, self.lines)) if applies(package)]


def read(*files: Path) -> Requirements:
    """Read files as pip does. A relative path is relative to the file that names it."""
    requirements = Requirements()
    seen: set[tuple[Path, bool]] = set()

    def add(file: Path, are_constraints: bool) -> None:
        if (file.resolve(), are_constraints) in seen:
            return
        seen.add((file.resolve(), are_constraints))
        lines = requirements.constraints if are_constraints else requirements.lines
        for line in _logical_lines(file):
            if (include := _INCLUDE.fullmatch(line)) is None:
                lines.append(_with_absolute_path(line, file.parent, requirements.local_paths))
            elif os.path.isfile(included := file.parent / include["file"]):  # noqa: PTH113
                add(included, are_constraints or include["option"] in ("-c", "--constraint"))
            else:  # An installer downloads a URL, and reports a file that is missing.
                lines.append(line if "://" in line else f"{include['option']} {included}")

    for file in files:
        add(file.absolute(), are_constraints=False)
    return requirements


def parse(line: str) -> Requirement | None:
    """Return the package that a line names. An option, a path or a bare URL names none."""
    try:
        return Requirement(re.split(r"\s--", line)[0].strip())
    except InvalidRequirement:
        return None


def applies(package: Requirement) -> bool:
    return package.marker is None or package.marker.evaluate()


def builds_of(name: str) -> tuple[str, ...]:
    """Return the names under which one library is published, such as `onnxruntime` and `onnxruntime-gpu`."""
    if canonicalize_name(name) in _MLFLOW_BUILDS:
        return _MLFLOW_BUILDS
    return tuple(canonicalize_name(name) + suffix for suffix in ("", "-cpu", "-gpu"))


def installed_version(name: str) -> str | None:
    """Return the version of a package, or of another build of it, in this process's environment."""
    if canonicalize_name(name) == "inferry":  # A model's environment borrows Inferry, and so has no record of it.
        return __version__
    return next((found.version for build in builds_of(name) for found in metadata.distributions(name=build)), None)


def mask_credentials(text: str) -> str:
    """Hide the user name, the password and the query of each URL, since any of them may hold a token."""
    return re.sub(r"(://[^\s?]*\?)[^\s`'\")]+", r"\1****", re.sub(r"://([^/\s]*|[^/\s]*:\S*)@", "://****@", text))


def _logical_lines(file: Path) -> Iterator[str]:
    try:
        text = decode(file.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from None
    for line in re.sub(r"(?<!\S)#.*", "", text).replace("\\\n", "").splitlines():
        if line.strip():
            yield line.strip()


def _with_absolute_path(line: str, folder: Path, local_paths: list[Path]) -> str:
    """If the line names a path on this machine, add it to `local_paths`, and return the line with its `file:` URL."""
    if (parts := _LOCATION.fullmatch(line)) is None:
        return line
    location = parts["location"].strip("'\"")
    if location.startswith("file:") and "${" not in location:
        path = folder / unquote(urlsplit(location).path)
    elif "://" not in location and "${" not in location and (parts["before"] or _FILE_OR_FOLDER.fullmatch(location)):
        path = folder / location
    else:
        return line
    local_paths.append(path)
    fragment = "".join(location.partition("#")[1:]) if location.startswith("file:") else ""
    after = re.sub(r"\s*;", " ;", parts["after"], count=1)  # Without the space, the marker is part of the URL.
    return f"{parts['before'] or ''}{path.as_uri()}{fragment}{after}"
