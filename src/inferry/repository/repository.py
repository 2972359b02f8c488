"""Finds and reads the models under the paths that a user gives."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Forbidden, LoadError, NotFound, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.repository import discovery, disk
from inferry.repository.files import Fingerprint, fingerprint
from inferry.repository.hub import SCHEME, hub_spec
from inferry.repository.layouts import Layout, Override
from inferry.repository.settings_file import SETTINGS_FILE
from inferry.repository.site import Pin, SiteSettings, read_site, site_file, write_site

#: A model's file or folder, or the spec of a hub model, which has neither.
Location: TypeAlias = Path | ModelSpec


class VersionSource(msgspec.Struct, frozen=True):
    """One version as it was found on disk."""

    #: This spec has the model's own settings, without the site's.
    spec: ModelSpec
    site: SiteSettings
    files: Fingerprint
    #: This reference keeps an override's temporary folder alive.
    override: Override | None = None

    @property
    def effective_spec(self) -> ModelSpec:
        return replace(self.spec, settings=self.site.over(self.spec.settings))


#: The versions of one model that are to be served, highest first.
LoadPlan: TypeAlias = tuple[VersionSource, ...]


class Unreadable(msgspec.Struct, frozen=True):
    """Stands in for the plan of a model that cannot be read."""

    reason: str


class ModelRepository:
    """The models on disk. It caches nothing: every method reads the disk, and may be called from any thread."""

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        *,
        device: str | None = None,
        state_dir: Path | None = None,
        folder_only_paths: Collection[str] = (),
        layouts: Sequence[Layout] = (),
    ) -> None:
        """`device` applies to the models whose settings name none. `layouts` replace the default layouts.

        In the paths that are also among `folder_only_paths`, only folders are models.
        """
        #: By model name. An override holds until its model is next loaded or unloaded.
        self.overrides: dict[str, Override] = {}
        #: The folders of models. They are decided once, so that a stray file cannot turn one into a single model.
        self.roots: list[Path] = []
        self._device, self._state_dir, self._layouts = device, state_dir, layouts
        self._single_models: list[Location] = []
        self._folder_only_roots: set[Path] = set()
        for given in paths:
            if isinstance(given, str) and given.startswith(SCHEME):
                self._single_models.append(hub_spec(given))
                continue
            # Links are not resolved, so that a model has the name that the user sees.
            path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
            if not discovery.is_utf8(str(path)):
                raise LoadError(f"the path {str(path)!a} is not UTF-8; rename it")
            try:
                path.stat()
                if given in folder_only_paths and path.is_dir():
                    self._folder_only_roots.add(path)
                is_root = path in self._folder_only_roots or discovery.is_repository(path)
                (self.roots if is_root else self._single_models).append(path)
            except OSError as error:
                looks_like_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(given)) and not path.parent.exists()
                advice = f"; a Hugging Face model is {SCHEME}{given}" if looks_like_hub else ""
                if re.match(r"\w+://", str(given)):
                    advice = "; a repository in the cloud must be copied or mounted first"
                raise LoadError(f"cannot read {given}: {error.strerror}{advice}") from None

    def initial_plans(
        self, names: Collection[str] | None = None, *, may_be_empty: bool = False
    ) -> dict[str, LoadPlan | Unreadable]:
        """Return the plans of `names`, or of all models. This logs what is skipped, and raises for a likely mistake."""
        for root in self.roots:
            disk.sweep(root)
            if not self._models_in(root, logger.info) and not may_be_empty:
                if root in self._folder_only_roots:
                    raise LoadError(f"no model in {root}; --model-repository takes a folder of models' folders")
                raise LoadError(f"no model in {root}; expected a model.py, or files that end in {discovery.SUFFIXES}")
        found = {name: _only_location(name, locations) for name, locations in self.scan().items()}
        for name in {*(names or ())} - {*found, "*"}:
            raise LoadError(f"failed to load {show(name)}: there is no such model on disk; {suggest(name, found)}")
        plans = {name: self.try_plan(name, [found[name]]) for name in found if names is None or {name, "*"} & {*names}}
        for plan in plans.values():
            if not isinstance(plan, Unreadable):
                discovery.warn_of_skipped_files(plan[0].spec)
        return plans

    def plan_single(self, name: str, version: str, *, renamed: bool = False) -> dict[str, LoadPlan]:
        """Return the plan of that model, or of the only model if no name is given or it may have been `renamed`."""
        found = self.scan()
        if len(found) == 1 and (not name or renamed):
            name = next(iter(found))
        if not found:
            raise LoadError(f"there is no model{f' {show(name)}' * bool(name)} in {self.roots[0]}")
        if not name:
            raise LoadError(f"there are {len(found)} models, so choose one with --model; {suggest('', found)}")
        try:
            return {name: self.plan(name, self.locate(name), version)}
        except NotFound as error:
            raise LoadError(str(error)) from None

    def scan(self) -> dict[str, list[Location]]:
        """Return the locations of each model name. More than one location for a name is the user's mistake."""
        found: dict[str, list[Location]] = {}
        singles = [each for each in self._single_models if isinstance(each, ModelSpec) or os.path.lexists(each)]
        for location in [*singles, *(path for root in self.roots for path in self._models_in(root))]:
            name = location.name if isinstance(location, ModelSpec) else discovery.name_of(location)
            if location not in found.setdefault(name, []):
                found[name].append(location)
        found |= {name: [each.folder] for name, each in dict(self.overrides).items() if each.folder is not None}
        return dict(sorted(found.items()))

    def locate(self, name: str) -> Location:
        """The name may come from a client, so it is looked up and never made into a path."""
        if name not in (found := self.scan()):
            raise NotFound(f"there is no model {show(name)} on disk; {suggest(name, found)}")
        return _only_location(name, found[name])

    def plan(self, name: str, location: Location, version: str = "", site: SiteSettings | None = None) -> LoadPlan:
        """Read that version, or else the site's choice. Raises `LoadError` if it cannot be read."""
        site, override = self.site(name, location) if site is None else site, self.overrides.get(name)
        if isinstance(location, ModelSpec):
            if version not in ("", location.version):
                raise NotFound(f"model {show(name)} has no version {show(version)}")
            specs = [location]
        else:
            version = version or _pinned_version(site, location)
            specs = discovery.read_versions(name, location, version, self._layouts, override)
        specs = [
            replace(spec, settings=replace(spec.settings, device=spec.settings.device or self._device))
            for spec in specs
        ]
        return tuple(VersionSource(spec, site, fingerprint(spec), override) for spec in specs)

    def try_plan(self, name: str, locations: list[Location]) -> LoadPlan | Unreadable:
        try:
            return self.plan(name, _only_location(name, locations))
        except (LoadError, NotFound) as error:
            return Unreadable(str(error))

    def site(self, name: str, location: Location) -> SiteSettings:
        path = next(filter(os.path.exists, reversed(self._site_files(name, location))), None)
        return SiteSettings() if path is None else read_site(path)

    def save_site(self, name: str, location: Location, site: SiteSettings) -> None:
        """Write beside the model, unless the state folder already has the file or the repository is read-only."""
        fallback = self._site_file_in_state_dir(name)
        if isinstance(location, Path) and not (fallback and fallback.exists()):
            with contextlib.suppress(*[Forbidden] * (fallback is not None)):
                write_site(site_file(location), site)
                return
        if fallback is None:
            raise Unsupported(f"model {show(name)} has no folder, so its site settings need a state folder")
        with disk.writing(fallback):
            fallback.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_site(fallback, site)

    def save_preferred(self, source: VersionSource) -> None:
        """Save that version and its site's `[settings]` as the ones to serve after a restart."""
        name, number = source.spec.name, int(source.spec.version)
        location = self.locate(name)
        stored, highest = self.site(name, location), int(versions_at(location)[0])
        site = replace(stored, settings=source.site.settings, pin=Pin(number, highest) if number < highest else None)
        if repr(site) != repr(stored):
            self.save_site(name, location, site)

    def delete_site(self, name: str, location: Location) -> None:
        for path in self._site_files(name, location):
            with disk.writing(path):
                path.unlink(missing_ok=True)

    def _models_in(self, root: Path, on_skip: Callable[[str], None] = lambda _: None) -> list[Path]:
        try:
            return list(discovery.models_in(root, on_skip, only_folders=root in self._folder_only_roots))
        except OSError as error:
            raise LoadError(f"cannot read {root}: {error.strerror}") from None

    def _site_files(self, name: str, location: Location) -> list[Path]:
        """The last of these that exists is read. A single-file model that moves into a folder keeps its site file."""
        beside = [location.parent / f"{name}.site.toml", site_file(location)] if isinstance(location, Path) else []
        return list(filter(None, [*beside, self._site_file_in_state_dir(name)]))

    def _site_file_in_state_dir(self, name: str) -> Path | None:
        return self._state_dir and self._state_dir / "sites" / f"{quote(os.fsencode(name), '')}.toml"


def versions_at(location: Location) -> list[str]:
    """Return the model's versions on disk, highest first."""
    return (discovery.numbered_versions(location) if isinstance(location, Path) else []) or ["1"]


def _pinned_version(site: SiteSettings, location: Path) -> str:
    if site.pin is None:
        return ""
    versions = versions_at(location)
    return str(site.pin.version) if str(site.pin.version) in versions and int(versions[0]) <= site.pin.over else ""


def _only_location(name: str, locations: list[Location]) -> Location:
    if len(locations) == 1:
        return locations[0]
    if all(isinstance(location, Path) for location in locations):
        raise LoadError(f"two models are named {name!r}: {locations[0]} and {locations[1]}")
    raise LoadError(f"two models are named {name!r}; give one of them a folder with an {SETTINGS_FILE}")
