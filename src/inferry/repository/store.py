"""Adds versions to a repository and removes them. Each change becomes visible in one rename."""

import collections
import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import Conflict, Forbidden, InvalidInput, LoadError, NotFound, TooLarge, Unsupported, show
from inferry.repository import discovery, disk
from inferry.repository.bundle import Contents
from inferry.repository.files import OWN, SHARED, external_weights
from inferry.repository.manifest import FORMAT, Entry, Manifest, describe, entry_of, paths_of
from inferry.repository.remote_index import RemoteModel
from inferry.repository.repository import Location, ModelRepository
from inferry.repository.site import SITE_FILE, SiteSettings, write_site

MAX_BYTES = 50 << 30
_READ_ONLY = "and Inferry does not change models in object storage; upload or delete the objects with the store's tools"


class Added(NamedTuple):
    """An added version: its folder, every path that was added with it, and the model's versions at that moment."""

    folder: Path
    paths: list[Path]
    versions: list[str]


def from_files(name: str, version: str, files: Mapping[str, bytes]) -> tuple[Manifest, Contents]:
    """Return the manifest and contents of a version. The keys of `files` are paths in the version's folder."""
    entries = {OWN + path: Entry(len(data), hashlib.sha256(data).hexdigest()) for path, data in files.items()}
    return Manifest(FORMAT, name, version, entries), [(OWN + path, [data]) for path, data in files.items()]


def add(
    repository: ModelRepository, manifest: Manifest, contents: Contents, site: SiteSettings, max_bytes: int = MAX_BYTES
) -> Added | None:
    """Add a version, or return `None` if an identical one exists. A new model is created with the `site` settings."""
    manifest.check()
    if manifest.size > max_bytes:
        raise TooLarge(f"its files have {manifest.size} bytes, and the limit is {max_bytes} (--max-bundle-mb)")
    target = _target(repository, manifest.name)
    if _already_exists(repository, manifest, target):
        for _, chunks in contents:  # Read the whole bundle, so that a damaged one is still refused.
            collections.deque(chunks, 0)
        if not _already_exists(repository, manifest, target):  # The upload may have taken minutes.
            raise _removed_error(target / manifest.version)
        return None
    parent = target if target.is_dir() else target.parent  # A model's folder may be a link, or a mount of its own.
    with disk.writing(parent), _unless_removed(parent), disk.staging(parent) as scratch:
        if manifest.size > (free := shutil.disk_usage(parent).free):
            raise TooLarge(f"its files have {manifest.size} bytes, and the disk of {parent} has room for {free}")
        staged = scratch / manifest.name
        _unpack(manifest, contents, staged)
        if (declared := discovery.name_of(staged)) != manifest.name:
            raise InvalidInput(
                f"its files name the model {show(declared)}, so it cannot be named {show(manifest.name)}"
            )
        with disk.locked(parent):
            staged.stat()  # The previous holder of the lock may have removed the staged folder.
            if _already_exists(repository, manifest, target):
                return None
            if target.exists():
                paths = _add_version(manifest, staged, target)
                return Added(target / manifest.version, paths, discovery.numbered_versions(target))
            if not discovery.is_repository(scratch):
                raise InvalidInput(f"a model named {show(manifest.name)} would pass for a version; give another name")
            if site != SiteSettings():
                write_site(staged / SITE_FILE, site)
            disk.move(staged, target)
    return Added(target / manifest.version, [target], [manifest.version])


@contextlib.contextmanager
def _unless_removed(parent: Path) -> Iterator[None]:
    """Raise `Conflict` if the model is deleted or rolled back, which also removes the staging folders inside it."""
    try:
        yield
    except FileNotFoundError:
        disk.sweep(parent.parent)  # The remover's sweep skipped the folder if this import held its lock.
        raise _removed_error(parent) from None


def _removed_error(path: Path) -> Conflict:
    return Conflict(f"{path} was removed while this version was on its way; send it again")


@contextlib.contextmanager
def _removing(model: Path) -> Iterator[None]:
    """Lock a model while all or part of it is hidden, so that no version is added between a check and the removal."""
    with disk.writing(model):
        with disk.locked(model) if model.is_dir() else contextlib.nullcontext():
            yield
        disk.sweep(model if model.exists() else model.parent)


def undo_add(added: Added) -> None:
    """Undo an addition. If a version has been added since, keep the model's folder and the shared files for it."""
    if not added.folder.exists():  # The version has already been deleted.
        return
    with _removing(model := added.folder.parent):
        is_last = {*discovery.numbered_versions(model)} <= {*added.versions}
        for path in reversed(added.paths if is_last else [added.folder]):
            disk.hide(path)


def remove_version(repository: ModelRepository, name: str, location: Path, version: str) -> None:
    """Remove a version. A model in a repository is removed with its last version."""
    with _removing(location):
        if location.parent in repository.roots and discovery.numbered_versions(location) == [version]:
            _hide_model(repository, name, location)
        else:
            disk.hide(location / version)


def remove_model(repository: ModelRepository, name: str, location: Location) -> None:
    with _removing(path := removable(repository, name, location)):
        _hide_model(repository, name, path)


def _hide_model(repository: ModelRepository, name: str, path: Path) -> None:
    # Weights that are not named after the model may be shared with another model.
    weights = [each for each in external_weights(path) if each.name.startswith(path.name)]
    beside = [] if path.is_dir() else [path.with_suffix(".toml"), *weights]
    repository.delete_site(name, path)
    for each in (path, *filter(Path.exists, beside)):
        disk.hide(each)


def removable(repository: ModelRepository, name: str, location: Location) -> Path:
    """Return the model's path if it is in a repository. A path that was given directly may be a whole project."""
    require_writable(name, location)
    if not isinstance(location, Path) or location.parent not in repository.roots:
        raise Forbidden(f"model {show(name)} was given by a path of its own; only a repository's models are deleted")
    return location


def require_writable(name: str, location: Location) -> None:
    if isinstance(location, RemoteModel):
        raise Forbidden(f"model {show(name)} is at {location}, {_READ_ONLY}")


def _target(repository: ModelRepository, name: str) -> Path:
    with contextlib.suppress(NotFound):
        if isinstance(location := repository.locate(name), Path):
            return location
        require_writable(name, location)
        raise Conflict(f"model {show(name)} is served from {location}, to which no version can be added")
    if not repository.roots and repository.urls:
        raise Forbidden(f"the models are at {repository.urls[0]}, {_READ_ONLY}")
    if not repository.roots:
        raise Unsupported("there is no repository to put a new model in; give a folder of models, which may be empty")
    return repository.roots[0] / name


def _already_exists(repository: ModelRepository, manifest: Manifest, target: Path) -> bool:
    """Return whether an identical version exists. Raise `Conflict` if other content is in the way."""
    name, version = manifest.name, manifest.version
    if not os.path.lexists(target):
        return False
    numbered = discovery.numbered_versions(target)
    unnumbered = not numbered and (name in repository.scan() or not target.is_dir())
    if version in numbered or (unnumbered and version == "1"):
        with contextlib.suppress(LoadError, Unsupported):
            spec = discovery.read_model(name, target, version)
            existing = describe(spec, paths := paths_of(spec)).files
            # The model's folder may also hold shared files that came with other versions.
            own = [path for path, file in paths.items() if file.is_relative_to(spec.directory)]
            if all(existing.get(path) == manifest.files.get(path) for path in [*manifest.files, *own]):
                return True
        raise Conflict(f"version {version} of model {show(name)} exists, with other content")
    if unnumbered:
        raise Conflict(f"model {show(name)} has no numbered versions; first move its files into {name}/1/")
    if (target / version).is_dir() and any((target / version).iterdir()):
        raise Conflict(f"{target / version} exists, with other content")
    for path, entry in manifest.files.items():
        if path.startswith(SHARED) and (file := _conflicting_path(_path_on_disk(path, target, version), entry)):
            raise Conflict(f"{file} is shared by all versions of the model, and this one brings other content for it")
    return False


def _conflicting_path(file: Path, entry: Entry) -> Path | None:
    """Return what blocks the file: other content at its path, or a file where a parent folder must be."""
    found = next(filter(os.path.lexists, [file, *file.parents]))
    fits = found.is_file() and entry_of(found) == entry if found == file else found.is_dir()
    return None if fits else found


def _unpack(manifest: Manifest, contents: Contents, folder: Path) -> None:
    locations = [_path_on_disk(path, Path(), manifest.version) for path in manifest.files]
    inner = {Path(), Path(manifest.version), *(parent for location in locations for parent in location.parents)}
    directories = [folder / each for each in sorted(inner)]
    for directory in directories:
        directory.mkdir(exist_ok=True)  # Do not recreate the parents, which may have been removed on purpose.
    for path, chunks in contents:
        file = _path_on_disk(path, folder, manifest.version)
        mode = 0o777 if manifest.files[path].executable else 0o666
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:  # noqa: PTH123
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
    for directory in directories:
        disk.sync(directory)
    try:
        if manifest.version not in discovery.numbered_versions(folder):
            if discovery.numbered_versions(own := folder / manifest.version):
                raise LoadError("they hold numbered versions; give the folder of one")
            reasons: list[str] = []
            collections.deque(discovery.models_in(own, reasons.append), 0)
            expected = f"expected a model.py, or a file that ends in {discovery.SUFFIXES}"
            raise LoadError("; ".join(reasons[:3]) or expected)
        discovery.read_model(manifest.name, folder, manifest.version)
    except LoadError as error:
        folder.stat()  # If the folder was removed, report that instead of blaming its files.
        raise InvalidInput(f"its files are not a model: {str(error).replace(f'{folder}/', '')}") from None


def _add_version(manifest: Manifest, staged: Path, target: Path) -> list[Path]:
    """Move the missing shared files into place first, so that the version is never visible without them."""
    added: list[Path] = []
    with contextlib.ExitStack() as undo:
        for path in manifest.files:
            if path.startswith(SHARED) and not (file := _path_on_disk(path, target, manifest.version)).exists():
                outermost = [each for each in (file, *file.parents) if not each.exists()][-1]
                disk.move(source := staged / outermost.relative_to(target), outermost)
                undo.callback(disk.move, outermost, source)
                added.append(outermost)
        disk.move(staged / manifest.version, target / manifest.version)
        undo.pop_all()
    return [*added, target / manifest.version]


def _path_on_disk(path: str, folder: Path, version: str) -> Path:
    return folder / (version if path.startswith(OWN) else "") / path.partition("/")[2]
