"""The manifest lists the files of one version. It is a bundle's first member, and decides if two versions are equal."""

import hashlib
import re
import stat
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import msgspec

from inferry.core.errors import InvalidInput, LoadError, TooLarge, Unsupported, show
from inferry.core.settings import ModelSpec
from inferry.repository.discovery import VERSION
from inferry.repository.files import OWN, SHARED, files_of, is_ignored
from inferry.repository.repository import ModelRepository
from inferry.repository.settings_file import SETTINGS_FILE
from inferry.repository.single_file import files_to_export
from inferry.repository.site import SITE_FILE

FORMAT = 1
MAX_FILES = 100_000
_NAME = re.compile(r"(?!__|lost\+found)\w[\w .+@-]{0,99}(?<![ .])")


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The size, checksum and mode of one file."""

    size: Annotated[int, msgspec.Meta(ge=0)]
    sha256: str
    executable: bool = False


class _FormatOnly(msgspec.Struct):
    """The only field that the manifests of all bundle formats share."""

    format: int


class Manifest(msgspec.Struct, frozen=True):
    """The name, number and files of one version of a model."""

    format: int
    name: str
    version: str
    #: Each key is a path that starts with `version/` or `shared/`.
    files: dict[str, Entry]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    def renamed(self, name: str, version: str) -> "Manifest":
        return Manifest(self.format, name or self.name, version or self.version, self.files)

    def check(self) -> None:
        """Validate the name, version and paths. They become paths on disk, so call this before using any of them."""
        check_name(self.name)
        if not VERSION.fullmatch(self.version):
            raise InvalidInput(f"a version is a whole number from 1, with no leading zero, got {show(self.version)}")
        if len(self.files) > MAX_FILES:
            raise TooLarge(f"a model may have at most {MAX_FILES} files, got {len(self.files)}")
        check_paths(self.files)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidInput(f"a model's name is up to 100 letters, digits and . _ - + @, got {show(name)}")


def check_paths(paths: Collection[str]) -> None:
    for path in paths:
        top, *parts = path.split("/")
        shown = show(path.removeprefix(OWN), 200)
        if not parts or f"{top}/" not in (OWN, SHARED) or {"", ".", ".."} & {*parts} or "\\" in path:
            raise InvalidInput(f"the path {shown} does not stay inside the model's folder")
        if not path.isprintable() or len(parts) > 32 or any(len(part.encode()) > 255 for part in parts):
            raise InvalidInput(f"the path {shown} is too long, too deep or not printable")
        if any(map(is_ignored, parts)) or parts == [SITE_FILE] or (f"{top}/" == SHARED and VERSION.fullmatch(parts[0])):
            raise InvalidInput(f"the path {shown} is not part of a model: it is hidden, a log, or not this version's")
        if any("/".join([top, *parts[:count]]) in paths for count in range(1, len(parts))):
            raise InvalidInput(f"the path {shown} goes through another file")


def decode(data: bytes) -> Manifest:
    try:
        if (found := msgspec.json.decode(data, type=_FormatOnly).format) != FORMAT:
            raise Unsupported(f"the bundle has format {show(found)}, and this Inferry reads {FORMAT}; upgrade it")
        return msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InvalidInput(f"the bundle's manifest cannot be read: {str(error)[:200]}") from None


def paths_of(spec: ModelSpec) -> dict[str, Path]:
    """Return a version's files, sorted. Shared settings become the version's own, so later versions can differ."""
    if not spec.file:
        raise Unsupported(f"model {show(spec.name)} is on the hub, and has no files here")
    if spec.folder is None:
        return files_to_export(spec)
    paths = dict(files_of(spec))
    own_settings = {OWN + SETTINGS_FILE, f"{OWN}{Path(spec.file).stem}.toml"}
    if SHARED + SETTINGS_FILE in paths and not paths.keys() & own_settings:
        paths[OWN + SETTINGS_FILE] = paths.pop(SHARED + SETTINGS_FILE)
    return dict(sorted(paths.items()))


class _LeasedPaths(dict[str, Path]):
    """The paths of a version's files. Downloaded files stay in the cache for as long as this object is kept."""

    lease: object


def of_version(repository: ModelRepository, name: str, version: str) -> tuple[Manifest, dict[str, Path]]:
    """Return the manifest and file paths of `version`, or by default of the version that the site would serve."""
    source = repository.plan(name, repository.locate(name), version)[0]
    paths = _LeasedPaths(paths_of(source.spec))
    paths.lease = source.lease
    check_paths(paths)
    return describe(source.spec, paths), paths


def describe(spec: ModelSpec, paths: dict[str, Path]) -> Manifest:
    return Manifest(FORMAT, spec.name, spec.version, {name: entry_of(path) for name, path in paths.items()})


def entry_of(path: Path) -> Entry:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return Entry(file.tell(), digest, bool(path.stat().st_mode & stat.S_IXUSR))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
