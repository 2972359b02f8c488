"""Adds versions to a repository and takes them away. Each change shows in one rename."""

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
from inferry.repository.files import OWN, SHARED, weights_beside
from inferry.repository.manifest import FORMAT, Entry, Manifest, describe, entry_of, paths_of
from inferry.repository.repository import Location, ModelRepository
from inferry.repository.site import SITE_FILE, SiteSettings, write_site

MAX_BYTES = 50 << 30


class Added(NamedTuple):
    """A version's folder, all that was put in place with it, and the model's versions just then."""

    folder: Path
    paths: list[Path]
    versions: list[str]


def from_files(name: str, version: str, files: Mapping[str, bytes]) -> tuple[Manifest, Contents]:
    """A version's own files, by their paths in its folder."""
    entries = {OWN + path: Entry(len(data), hashlib.sha256(data).hexdigest()) for path, data in files.items()}
    return Manifest(FORMAT, name, version, entries), [(OWN + path, [data]) for path, data in files.items()]


def add(
    repository: ModelRepository, manifest: Manifest, contents: Contents, site: SiteSettings, max_bytes: int = MAX_BYTES
) -> Added | None:
    """`None` if the very same version is there already. A new model appears with `site`."""
    manifest.check()
    if manifest.size > max_bytes:
        raise TooLarge(f"its files have {manifest.size} bytes, and the limit is {max_bytes} (--max-bundle-mb)")
    target = _target(repository, manifest.name)
    if _is_there(repository, manifest, target):
        for _, pieces in contents:  # A damaged bundle is refused all the same.
            collections.deque(pieces, 0)
        if not _is_there(repository, manifest, target):  # An upload may take minutes.
            raise _removed(target / manifest.version)
        return None
    parent = target if target.is_dir() else target.parent  # A model's folder may be a link, or a mount of its own.
    with disk.writing(parent), _unless_removed(parent), disk.staging(parent) as scratch:
        if manifest.size > (free := shutil.disk_usage(parent).free):
            raise TooLarge(f"its files have {manifest.size} bytes, and the disk of {parent} has room for {free}")
        staged = scratch / manifest.name
        _unpack(manifest, contents, staged)
        with disk.locked(parent):
            staged.stat()  # Whoever held the lock may have removed it.
            if _is_there(repository, manifest, target):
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
    """A model that is deleted, or taken back, takes along whatever is being unpacked in its folder."""
    try:
        yield
    except FileNotFoundError:
        disk.sweep(parent.parent)  # Its remover's sweep passed over the folder if this one held its lock.
        raise _removed(parent) from None


def _removed(path: Path) -> Conflict:
    return Conflict(f"{path} was removed while this version was on its way; send it again")


@contextlib.contextmanager
def _removing(model: Path) -> Iterator[None]:
    """To `hide` a model, or parts of it. No version is added between a look and what follows from it."""
    with disk.writing(model):
        with disk.locked(model) if model.is_dir() else contextlib.nullcontext():
            yield
        disk.sweep(model if model.exists() else model.parent)


def take_back(added: Added) -> None:
    """A version that has come since lies in the same folder, and may need the same shared files."""
    if not added.folder.exists():  # A deletion came first.
        return
    with _removing(model := added.folder.parent):
        is_last = {*discovery.numbered_versions(model)} <= {*added.versions}
        for path in reversed(added.paths if is_last else [added.folder]):
            disk.hide(path)


def remove_version(repository: ModelRepository, name: str, place: Path, version: str) -> None:
    """A repository's model goes with its last version."""
    with _removing(place):
        if place.parent in repository.roots and discovery.numbered_versions(place) == [version]:
            _hide_model(repository, name, place)
        else:
            disk.hide(place / version)


def remove_model(repository: ModelRepository, name: str, place: Location) -> None:
    with _removing(path := removable(repository, name, place)):
        _hide_model(repository, name, path)


def _hide_model(repository: ModelRepository, name: str, path: Path) -> None:
    # Weights under another name may be those of another model too.
    weights = [each for each in weights_beside(path) if each.name.startswith(path.name)]
    beside = [] if path.is_dir() else [path.with_suffix(".toml"), *weights]
    repository.delete_site(name, path)
    for each in (path, *filter(Path.exists, beside)):
        disk.hide(each)


def removable(repository: ModelRepository, name: str, place: Location) -> Path:
    """A path that was given by itself may be someone's whole project."""
    if not isinstance(place, Path) or place.parent not in repository.roots:
        raise Forbidden(f"model {show(name)} was given by a path of its own; only a repository's models are deleted")
    return place


def _target(repository: ModelRepository, name: str) -> Path:
    with contextlib.suppress(NotFound):
        if isinstance(place := repository.locate(name), Path):
            return place
        raise Conflict(f"model {show(name)} is served from the hub")
    if not repository.roots:
        raise Unsupported("there is no repository to put a new model in; give a folder of models, which may be empty")
    return repository.roots[0] / name


def _is_there(repository: ModelRepository, manifest: Manifest, target: Path) -> bool:
    """Raises `Conflict` if something else is in its way."""
    name, version = manifest.name, manifest.version
    if not os.path.lexists(target):
        return False
    numbered = discovery.numbered_versions(target)
    unnumbered = not numbered and (name in repository.scan() or not target.is_dir())
    if version in numbered or (unnumbered and version == "1"):
        with contextlib.suppress(LoadError, Unsupported):
            spec = discovery.read_model(name, target, version)
            there = describe(spec, paths := paths_of(spec)).files
            # The model's folder may also hold what other versions brought.
            own = [path for path, file in paths.items() if file.is_relative_to(spec.directory)]
            if all(there.get(path) == manifest.files.get(path) for path in [*manifest.files, *own]):
                return True
        raise Conflict(f"version {version} of model {show(name)} exists, with other content")
    if unnumbered:
        raise Conflict(f"model {show(name)} has no numbered versions; first move its files into {name}/1/")
    if (target / version).is_dir() and any((target / version).iterdir()):
        raise Conflict(f"{target / version} exists, with other content")
    for path, entry in manifest.files.items():
        if path.startswith(SHARED) and (file := _in_the_way(_located(path, target, version), entry)):
            raise Conflict(f"{file} is shared by all versions of the model, and this one brings other content for it")
    return False


def _in_the_way(file: Path, entry: Entry) -> Path | None:
    """Something else at its path, or a file where it needs a folder."""
    found = next(filter(os.path.lexists, [file, *file.parents]))
    fits = found.is_file() and entry_of(found) == entry if found == file else found.is_dir()
    return None if fits else found


def _unpack(manifest: Manifest, contents: Contents, folder: Path) -> None:
    places = [_located(path, Path(), manifest.version) for path in manifest.files]
    inner = {Path(), Path(manifest.version), *(parent for place in places for parent in place.parents)}
    directories = [folder / each for each in sorted(inner)]
    for directory in directories:
        directory.mkdir(exist_ok=True)  # Not with its parents, which may have been removed on purpose.
    for path, pieces in contents:
        file = _located(path, folder, manifest.version)
        mode = 0o777 if manifest.files[path].executable else 0o666
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:  # noqa: PTH123
            stream.writelines(pieces)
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
            raise LoadError(
                "; ".join(reasons[:3]) or f"expected a model.py, or a file that ends in {discovery.SUFFIXES}"
            )
        discovery.read_model(manifest.name, folder, manifest.version)
    except LoadError as error:
        folder.stat()  # If it was removed, its files are not at fault.
        raise InvalidInput(f"its files are not a model: {str(error).replace(f'{folder}/', '')}") from None


def _add_version(manifest: Manifest, staged: Path, target: Path) -> list[Path]:
    """Shared files that the model lacks go first, so that the version never shows without them."""
    added: list[Path] = []
    with contextlib.ExitStack() as undo:
        for path in manifest.files:
            if path.startswith(SHARED) and not (file := _located(path, target, manifest.version)).exists():
                outermost = [each for each in (file, *file.parents) if not each.exists()][-1]
                disk.move(source := staged / outermost.relative_to(target), outermost)
                undo.callback(disk.move, outermost, source)
                added.append(outermost)
        disk.move(staged / manifest.version, target / manifest.version)
        undo.pop_all()
    return [*added, target / manifest.version]


def _located(path: str, folder: Path, version: str) -> Path:
    return folder / (version if path.startswith(OWN) else "") / path.partition("/")[2]
