"""Downloads the files of a model in object storage, one version at a time, and reads them as any model on disk."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from inferry.core.errors import LoadError, NotFound, show
from inferry.core.settings import ModelSpec
from inferry.repository import discovery, remote_names
from inferry.repository.files import is_ignored, weight_locations
from inferry.repository.imports import imported_by, is_library
from inferry.repository.layouts import Layout, Override, default_layouts
from inferry.repository.remote_index import RemoteModel
from inferry.repository.site import SITE_FILE, SiteSettings, read_site
from inferry.storage.cache import Lease
from inferry.storage.objects import Files, ObjectInfo

_FILE_NAME = re.compile(r"[\w ./+-]{1,250}\.[A-Za-z]\w*")


class NotAModel(NotFound):
    """The names of some objects suggested a model, but their contents are not one."""


def read_versions(
    name: str, model: RemoteModel, version: str, layouts: Sequence[Layout], override: Override | None
) -> list[tuple[ModelSpec, Lease]]:
    """Do as `discovery.read_versions` does. Each spec's files stay in the cache for as long as its lease is kept.

    Unless it was asked for, a version that turns out to have no model file is skipped, since its upload may continue.
    """
    stored = model.versions or ["1"]
    if version and version not in stored:
        raise NotFound(f"model {show(name)} has no version {show(version)}; in the store: {', '.join(stored[::-1])}")
    chosen = [version] if version else _served_versions(model, stored, layouts or default_layouts(), override)
    found = []
    for each in chosen:
        lease = model.fetch(_files_of_version(model, each)) if model.is_folder else _fetch_with_neighbours(model)
        path = lease.folder / model.url.name
        if not version and len(stored) > 1 and each not in discovery.numbered_versions(path):
            others = {key: info for key, info in model.files.items() if remote_names.version_of(key) != each}
            return read_versions(name, dataclasses.replace(model, files=others), "", layouts, override)
        if model.index.is_repository and not model.versions:
            _require_model(model, path)
        with _showing_url(model, lease):
            found += [(spec, lease) for spec in discovery.read_versions(name, path, each, layouts, override)]
    return found


def stored_site(model: RemoteModel) -> SiteSettings:
    """Read the site file that was uploaded with a model's folder, if there is one."""
    if SITE_FILE not in model.files:
        return SiteSettings()
    lease = model.fetch({SITE_FILE: model.files[SITE_FILE]})
    return read_site(lease.folder / model.url.name / SITE_FILE)


def _served_versions(
    model: RemoteModel, stored: list[str], layouts: Sequence[Layout], override: Override | None
) -> list[str]:
    """Let a layout choose the versions from its configuration files, so that no other version is downloaded."""
    for layout in (each for each in layouts if each.configures_versions and model.versions):
        suffix = remote_names.suffix_of(layout.config_file)
        configs = {path: info for path, info in _files_of_version(model, "").items() if path.endswith(suffix)}
        if configs or override is not None:
            lease = model.fetch(configs)
            with _showing_url(model, lease):
                if chosen := layout.served_versions(lease.folder / model.url.name, stored, override):
                    return chosen
    return stored[:1]


def _files_of_version(model: RemoteModel, version: str) -> Files:
    """Return the version's own files and the shared ones. The upload of another version does not change them."""
    return {
        path: info
        for path, info in model.files.items()
        if path != SITE_FILE and (not model.versions or remote_names.version_of(path) in ("", version))
    }


def _fetch_with_neighbours(model: RemoteModel) -> Lease:
    """Download a single-file model, and then the files that it refers to, until those refer to no others."""
    files = dict(model.files)
    while True:
        lease = model.fetch(files)
        needed = {path: info for file in files for path, info in _referred_to(model, lease.folder / file, lease.folder)}
        if needed.keys() <= files.keys():
            return lease
        files = needed | files


def _referred_to(model: RemoteModel, file: Path, folder: Path) -> Iterator[tuple[str, ObjectInfo]]:
    """Yield an ONNX file's external weights, or the modules that Python code imports and the files that it names."""
    paths, packages = [path.as_posix() for path in weight_locations(file)], []
    if file.suffix == ".py":
        packages = [name for name in imported_by(file) if not is_library(name, folder)]
        paths = [*(f"{name}.py" for name in packages), *_file_names_in(file)]
    beside = model.index.neighbours(model) if paths else {}
    for path in paths:
        first, slash, rest = path.partition("/")
        if not slash and path in beside:
            yield path, beside[path]
        elif slash and f"{first}/" in beside and rest in (inner := model.index.neighbours(model, first)):
            yield path, inner[rest]
    for name in packages:
        for path, info in model.index.neighbours(model, name).items() if f"{name}/" in beside else ():
            if not any(map(is_ignored, path.split("/"))):
                yield f"{name}/{path}", info


def _file_names_in(source: Path) -> list[str]:
    """Return the string constants that could be file names. Loading the file reports a syntax error."""
    try:
        nodes = ast.walk(ast.parse(source.read_bytes()))
    except (SyntaxError, ValueError, OSError):
        return []
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [text.removeprefix("./") for text in texts if _FILE_NAME.fullmatch(text)]


def _require_model(model: RemoteModel, path: Path) -> None:
    reasons: list[str] = []
    if not any(discovery.models_among([path], reasons.append, only_folders=False)):
        model.index.exclude(model)
        raise NotAModel(reasons[0] if reasons else f"{path.name} is not served: it holds no model")


@contextlib.contextmanager
def _showing_url(model: RemoteModel, lease: Lease) -> Iterator[None]:
    """Name the objects in an error, and not their copies in the cache."""
    try:
        yield
    except LoadError as error:
        raise type(error)(str(error).replace(str(lease.folder / model.url.name), str(model.url))) from None
