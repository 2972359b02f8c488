"""Finds and reads the models under the paths and URLs that a user gives."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Forbidden, LoadError, NotFound, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.repository import discovery, disk, remote_files
from inferry.repository.external import ExternalModel, is_address, open_address
from inferry.repository.files import Fingerprint, fingerprint, is_plain_data
from inferry.repository.hub import SCHEME, HubModel
from inferry.repository.index import FolderIndex
from inferry.repository.layouts import Layout, Override
from inferry.repository.remote_files import NotAModel
from inferry.repository.remote_index import RemoteIndex, RemoteModel
from inferry.repository.settings_file import SETTINGS_FILE
from inferry.repository.site import Pin, SiteSettings, read_site, site_file, write_site
from inferry.repository.version_folders import as_versions
from inferry.storage.cache import Cache, Lease
from inferry.storage.urls import StorageUrl, is_url, parse_url

#: A model's file or folder, its objects in a store, or any other place.
Location: TypeAlias = Path | RemoteModel | ExternalModel
#: A name that no index has is looked for with a scan, but only in a repository of at most this many entries.
_MAX_SCANNED_FOR_A_NAME = 200


class VersionSource(msgspec.Struct, frozen=True):
    """One version as it was found on disk."""

    #: This spec has the model's own settings, without the site's.
    spec: ModelSpec
    site: SiteSettings
    files: Fingerprint
    #: This reference keeps an override's temporary folder alive.
    override: Override | None = None
    #: This reference keeps downloaded files in the cache.
    lease: Lease | None = None

    @property
    def effective_spec(self) -> ModelSpec:
        return replace(self.spec, settings=self.site.over(self.spec.settings))


#: The versions of one model that are to be served: the stable one first if its traffic is split, else the highest.
LoadPlan: TypeAlias = tuple[VersionSource, ...]


class Unreadable(msgspec.Struct, frozen=True):
    """Stands in for the plan of a model that cannot be read."""

    reason: str


class ModelRepository:
    """The models on disk and in object storage. Every method reports them as they are now, from any thread.

    For a URL, the constructor, `scan` and `locate` only list objects, and `plan` downloads them. All of these block.
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        *,
        device: str | None = None,
        state_dir: Path | None = None,
        folder_only_paths: Collection[str] = (),
        layouts: Sequence[Layout] = (),
        cache_dir: Path | None = None,
        max_cache_bytes: int | None = None,
    ) -> None:
        """`device` applies to the models whose settings name none. `layouts` replace the default layouts.

        In the paths that are also among `folder_only_paths`, only folders are models. `Cache` has the defaults of
        `cache_dir` and `max_cache_bytes`.
        """
        #: By model name. An override holds until its model is next loaded or unloaded.
        self.overrides: dict[str, Override] = {}
        #: The folders of models. They are decided once, so that a stray file cannot turn one into a single model.
        self._indexes: list[FolderIndex] = []
        self._device, self._state_dir, self._layouts = device, state_dir, layouts
        self._single_models: list[Path | ExternalModel] = []
        self._remote_indexes: list[RemoteIndex] = []
        self._cache: Cache | None = None

        def cache() -> Cache:
            self._cache = self._cache or Cache(cache_dir, max_cache_bytes)
            return self._cache

        for given in paths:
            if isinstance(given, str) and is_address(given):
                self._single_models.append(open_address(given, cache))
                continue
            if isinstance(given, str) and is_url(given):
                url = parse_url(given)
                self._remote_indexes.append(RemoteIndex(url, cache(), only_folders=given in folder_only_paths))
                continue
            # Links are not resolved, so that a model has the name that the user sees.
            path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
            if not discovery.is_utf8(str(path)):
                raise LoadError(f"the path {str(path)!a} is not UTF-8; rename it")
            try:
                path.stat()
                if (only_folders := given in folder_only_paths and path.is_dir()) or discovery.is_repository(path):
                    self._indexes.append(FolderIndex(path, only_folders=only_folders))
                else:
                    self._single_models.append(path)
            except OSError as error:
                looks_like_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(given)) and not path.parent.exists()
                advice = f"; a Hugging Face model is {SCHEME}{given}" if looks_like_hub else ""
                raise LoadError(f"cannot read {given}: {error.strerror}{advice}") from None

    @property
    def roots(self) -> list[Path]:
        return [index.folder for index in self._indexes]

    @property
    def urls(self) -> list[StorageUrl]:
        return [index.url for index in self._remote_indexes]

    @property
    def has_remote_models(self) -> bool:
        return bool(self._remote_indexes) or any(map(_is_remote, self._single_models))

    def close(self) -> None:
        """Cancel the listings and downloads that are under way."""
        if self._cache is not None:
            self._cache.close()
        for model in self._single_models:
            if isinstance(model, ExternalModel):
                model.close()

    def initial_scan(self, *, may_be_empty: bool = False) -> dict[str, Location]:
        """Return the location of each model. This logs what is skipped, and raises for a likely mistake."""
        in_roots: list[Path | RemoteModel] = []
        for index in self._indexes:
            disk.sweep(root := index.folder)
            in_roots += (models := index.scan(logger.info))
            if not models and not may_be_empty:
                raise _no_model_error(root, only_folders=index.only_folders)
        for remote in self._remote_indexes:
            remote.log_skipped(logger.info)
            in_roots += (listed := remote.scan(relist=False))
            if not listed and not may_be_empty:
                raise _no_model_error(remote.url, only_folders=remote.only_folders)
        return {name: _only_location(name, locations) for name, locations in self._by_name(in_roots).items()}

    def initial_plans(
        self, found: Mapping[str, Location], names: Collection[str] | None = None
    ) -> dict[str, LoadPlan | Unreadable]:
        """Return the plans of `names`, or of all the models that `initial_scan` has found."""
        self.require_found(found, names or ())
        tried = {name: self.try_plan(name, [found[name]]) for name in found if names is None or {name, "*"} & {*names}}
        plans = {name: plan for name, plan in tried.items() if plan is not None}
        for plan in plans.values():
            if not isinstance(plan, Unreadable):
                discovery.warn_of_skipped_files(plan[0].spec)
        return plans

    @staticmethod
    def require_found(found: Mapping[str, Location], names: Collection[str]) -> None:
        for name in {*names} - {*found, "*"}:
            raise LoadError(f"failed to load {show(name)}: there is no such model on disk; {suggest(name, found)}")

    def plan_single(self, name: str, version: str, *, renamed: bool = False) -> dict[str, LoadPlan]:
        """Return the plan of that model, or of the only model if no name is given or it may have been `renamed`."""
        found = self.scan(relist=False)
        if len(found) > 1 and (not name or renamed):  # A Python file in a store may be only a module of the model.
            found = {each: at for each, at in found.items() if not _is_remote_script(at[0]) or self.try_plan(each, at)}
        if len(found) == 1 and (not name or renamed):
            name = next(iter(found))
        if not found:
            raise LoadError(f"there is no model{f' {show(name)}' * bool(name)} in {[*self.roots, *self.urls][0]}")
        if not name:
            raise LoadError(f"there are {len(found)} models, so choose one with --model; {suggest('', found)}")
        try:
            plan = self.plan(name, self.locate(name), version)
            return {name: plan[:1] if plan[0].site.traffic else plan}
        except NotFound as error:
            raise LoadError(str(error)) from None

    def scan(self, *, relist: bool = True) -> dict[str, list[Location]]:
        """Return the locations of each model name. More than one location for a name is the user's mistake.

        The last listing of a store is used if a new one fails, and always without `relist`.
        """
        if relist:
            self._single_models = [each if isinstance(each, Path) else each.refreshed() for each in self._single_models]
        remote = [model for index in self._remote_indexes for model in index.scan(relist=relist)]
        return self._by_name([*(path for index in self._indexes for path in index.scan()), *remote])

    def is_remote(self, name: str, locations: Sequence[Location]) -> bool:
        """Return whether the model is on another server or, if it has no location any more, whether it was."""
        if locations:
            return any(map(_is_remote, locations))
        return any(name in index.past_names for index in self._remote_indexes)

    def is_listed(self, name: str) -> bool:
        """Return whether a store's last listing has objects of this name, even if they are not a model."""
        return any(name in index.possible_names() for index in self._remote_indexes)

    def locate(self, name: str) -> Location:
        """Find one model without a scan. The name may come from a client, so it is never made into a path."""
        indexes: list[FolderIndex | RemoteIndex] = [*self._indexes, *self._remote_indexes]
        if name not in (found := self._by_name([each for index in indexes for each in index.find(name)])):
            is_small = sum(len(index.possible_names()) for index in indexes) <= _MAX_SCANNED_FOR_A_NAME
            if name not in (found := self.scan(relist=False) if is_small else {}):  # A new folder may declare the name.
                advice = f"; {suggest(name, found)}" if is_small else ""
                raise NotFound(f"there is no model {show(name)} {'in the store' if self.urls else 'on disk'}{advice}")
        return _only_location(name, found[name])

    def plan(self, name: str, location: Location, version: str = "", site: SiteSettings | None = None) -> LoadPlan:
        """Read that version, or else the site's choice. Raises `LoadError` if it cannot be read."""
        site, override = self.site(name, location) if site is None else site, self.overrides.get(name)
        if not version and site.traffic is not None and (split := site.traffic.among(versions_at(location))):
            return tuple(
                self._source(replace(spec, is_shadow=each == split.shadow), site, override, lease)
                for each in split.versions
                for spec, lease in self._read_versions(name, location, each, override)
            )
        specs = self._read_versions(name, location, version or _pinned_version(site, location), override)
        return tuple(self._source(spec, site, override, lease) for spec, lease in specs)

    def try_plan(self, name: str, locations: list[Location]) -> LoadPlan | Unreadable | None:
        """Return `None` if the download shows that the objects are not a model. Later scans leave them out."""
        try:
            return self.plan(name, _only_location(name, locations))
        except NotAModel as error:
            logger.info("%s", error)
            return None
        except (LoadError, NotFound) as error:
            return Unreadable(str(error))

    def site(self, name: str, location: Location) -> SiteSettings:
        path = next(filter(os.path.exists, reversed(self._site_files(name, location))), None)
        if path is None and isinstance(location, RemoteModel):
            return remote_files.stored_site(location)
        return SiteSettings() if path is None else read_site(path)

    def save_site(self, name: str, location: Location, site: SiteSettings) -> None:
        """Write beside the model, unless the state folder already has the file or the repository is read-only."""
        fallback = self._site_file_in_state_dir(name)
        if isinstance(location, Path) and not (fallback and fallback.exists()):
            with contextlib.suppress(*[Forbidden] * (fallback is not None)):
                write_site(site_file(location), site)
                return
        if fallback is None:
            raise Unsupported(f"model {show(name)} has no local folder, so its site settings need a state folder")
        with disk.writing(fallback):
            fallback.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_site(fallback, site)

    def save_preferred(self, source: VersionSource) -> SiteSettings:
        """Save that version, with its site's `[settings]` and `[traffic]`, as the one to serve after a restart."""
        name, number = source.spec.name, int(source.spec.version)
        location = self.locate(name)
        stored, highest = self.site(name, location), int(versions_at(location)[0])
        pin = Pin(number, highest) if number < highest else None
        site = replace(stored, settings=source.site.settings, traffic=source.site.traffic, pin=pin)
        if repr(site) != repr(stored):
            self.save_site(name, location, site)
        return site

    def delete_site(self, name: str, location: Location) -> None:
        for path in self._site_files(name, location):
            with disk.writing(path):
                path.unlink(missing_ok=True)

    def _by_name(self, in_roots: Sequence[Path | RemoteModel]) -> dict[str, list[Location]]:
        """Group these models by name, together with the single models and the overrides."""
        found: dict[str, list[Location]] = {}
        singles = [each for each in self._single_models if isinstance(each, ExternalModel) or os.path.lexists(each)]
        for location in [*singles, *in_roots]:
            name = discovery.name_of(location) if isinstance(location, Path) else location.name
            if location not in found.setdefault(name, []):
                found[name].append(location)
        for name, locations in found.items():
            folders = [each for each in locations if isinstance(each, Path)]
            if len(folders) == len(locations) > 1 and (model := as_versions(name, folders)) is not None:
                locations[:] = [model]
        found |= {name: [each.folder] for name, each in dict(self.overrides).items() if each.folder is not None}
        return dict(sorted(found.items()))

    def _read_versions(
        self, name: str, location: Location, version: str, override: Override | None
    ) -> Sequence[tuple[ModelSpec, Lease | None]]:
        if isinstance(location, ExternalModel):
            if version not in ("", *location.versions):
                raise NotFound(f"model {show(name)} has no version {show(version)}")
            return location.read(version, self._layouts, override)
        if isinstance(location, RemoteModel):
            return remote_files.read_versions(name, location, version, self._layouts, override)
        return [(spec, None) for spec in discovery.read_versions(name, location, version, self._layouts, override)]

    def _source(
        self, spec: ModelSpec, site: SiteSettings, override: Override | None, lease: Lease | None
    ) -> VersionSource:
        spec = replace(spec, settings=replace(spec.settings, device=spec.settings.device or self._device))
        files = fingerprint(spec)
        spec = replace(spec, is_plain_data=is_plain_data(spec, files))
        return VersionSource(spec, site, files, override, lease)

    def _site_files(self, name: str, location: Location) -> list[Path]:
        """The last of these that exists is read. A single-file model that moves into a folder keeps its site file."""
        beside = [location.parent / f"{name}.site.toml", site_file(location)] if isinstance(location, Path) else []
        return list(filter(None, [*beside, self._site_file_in_state_dir(name)]))

    def _site_file_in_state_dir(self, name: str) -> Path | None:
        return self._state_dir and self._state_dir / "sites" / f"{quote(os.fsencode(name), '')}.toml"


def versions_at(location: Location) -> list[str]:
    """Return the model's versions on disk or in the store, highest first."""
    return list(discovery.numbered_versions(location) if isinstance(location, Path) else location.versions) or ["1"]


def _is_remote(location: Location) -> bool:
    return isinstance(location, RemoteModel) or (isinstance(location, ExternalModel) and location.is_remote)


def _is_remote_script(location: Location) -> bool:
    return isinstance(location, RemoteModel) and not location.is_folder and location.url.name.endswith(".py")


def _no_model_error(root: Path | StorageUrl, *, only_folders: bool) -> LoadError:
    if only_folders:
        return LoadError(f"no model in {root}; --model-repository takes a folder of models' folders")
    return LoadError(f"no model in {root}; expected a model.py, or files that end in {discovery.SUFFIXES}")


def _pinned_version(site: SiteSettings, location: Location) -> str:
    if site.pin is None:
        return ""
    versions = versions_at(location)
    return str(site.pin.version) if str(site.pin.version) in versions and int(versions[0]) <= site.pin.over else ""


def _only_location(name: str, locations: list[Location]) -> Location:
    if len(locations) == 1:
        return locations[0]
    is_on_hub = any(isinstance(location, HubModel) for location in locations)
    advice = f"; give one of them a folder with an {SETTINGS_FILE}" * is_on_hub
    raise LoadError(f"two models are named {name!r}: {locations[0]} and {locations[1]}{advice}")
