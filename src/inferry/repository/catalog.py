"""The models under the paths that a user gives. It keeps nothing: each question is put to the disk."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Forbidden, LoadError, NotFound, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.repository import discovery, disk
from inferry.repository.files import Fingerprint, fingerprint
from inferry.repository.hub import SCHEME, hub_spec
from inferry.repository.settings_file import SETTINGS_FILE
from inferry.repository.site import Pin, Site, read_site, site_file, write_site
from inferry.repository.triton import Reading

if TYPE_CHECKING:
    from inferry.repository.override import Override


#: A model's file or folder, or the hub model that has neither.
Place: TypeAlias = Path | ModelSpec


class Source(msgspec.Struct, frozen=True):
    """One version as it was found on disk."""

    #: With the model's own settings alone.
    spec: ModelSpec
    site: Site
    files: Fingerprint
    override: "Override | None" = None

    @property
    def tuned(self) -> ModelSpec:
        return replace(self.spec, settings=self.site.over(self.spec.settings))


#: The versions of one model that are to be served, highest first.
Plan: TypeAlias = tuple[Source, ...]


class Catalog:
    """Every method reads the disk, and may be called from any thread."""

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        *,
        device: str | None = None,
        state_dir: Path | None = None,
        reading: Reading | None = None,
    ) -> None:
        """`device` is for the models whose settings name none."""
        self._device = device
        self._state_dir = state_dir
        self._reading = reading or Reading()
        #: By name. Each holds until its model is next loaded by a Triton client.
        self.overrides: dict[str, Override] = {}
        self._given: list[Place] = []
        #: Decided once, so that a stray file cannot turn a repository into one model while it is served.
        self.repositories: list[Path] = []
        #: Those that were given as Triton's. Only their folders are models, whatever lies beside those.
        self._of_folders: set[Path] = set()
        for given in paths:
            if isinstance(given, str) and given.startswith(SCHEME):
                self._given.append(hub_spec(given))
                continue
            # Links are not resolved: a model goes by the name that the user sees.
            path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
            if not discovery.is_text(str(path)):
                raise LoadError(f"the path {str(path)!a} is not UTF-8; rename it")
            try:
                path.stat()
                if given in self._reading.repositories and path.is_dir():
                    self._of_folders.add(path)
                is_repository = path in self._of_folders or discovery.is_repository(path)
                (self.repositories if is_repository else self._given).append(path)
            except OSError as error:
                like_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(given)) and not path.parent.exists()
                advice = f"; a Hugging Face model is {SCHEME}{given}" if like_hub else ""
                if re.match(r"\w+://", str(given)):
                    advice = "; a repository in the cloud must be copied or mounted first"
                raise LoadError(f"cannot read {given}: {error.strerror}{advice}") from None

    def survey(self, names: Collection[str] | None = None, *, may_be_empty: bool = False) -> dict[str, Plan | str]:
        """The plans to start with: of `names`, or of all. It logs what is passed over, and raises a likely mistake."""
        for repository in self.repositories:
            disk.sweep(repository)
            if not self._models_in(repository, logger.info) and not may_be_empty:
                if repository in self._of_folders:
                    raise LoadError(f"no model in {repository}; --model-repository takes a folder of models' folders")
                raise LoadError(
                    f"no model in {repository}; expected a model.py, or files that end in {discovery.SUFFIXES}"
                )
        found = {name: _one(name, places) for name, places in self.scan().items()}
        for name in {*(names or ())} - {*found, "*"}:
            raise LoadError(f"failed to load {show(name)}: there is no such model on disk; {suggest(name, found)}")
        plans = {name: self.attempt(name, [found[name]]) for name in found if names is None or {name, "*"} & {*names}}
        for plan in plans.values():
            if not isinstance(plan, str):
                discovery.name_those_passed_over(plan[0].spec)
        return plans

    def single(self, name: str, version: str, *, renamed: bool = False) -> dict[str, Plan]:
        """The plan of that model; or of the only one, if no name is given or it may have been `renamed`."""
        found = self.scan()
        if len(found) == 1 and (not name or renamed):
            name = next(iter(found))
        if not found:
            raise LoadError(f"there is no model{f' {show(name)}' * bool(name)} in {self.repositories[0]}")
        if not name:
            raise LoadError(f"there are {len(found)} models, so choose one with --model; {suggest('', found)}")
        try:
            return {name: self.plan(name, self.place(name), version)}
        except NotFound as error:
            raise LoadError(str(error)) from None

    def scan(self) -> dict[str, list[Place]]:
        """Where each name is found, which should be one place."""
        found: dict[str, list[Place]] = {}
        given = [place for place in self._given if isinstance(place, ModelSpec) or os.path.lexists(place)]
        for place in [*given, *(place for repository in self.repositories for place in self._models_in(repository))]:
            places = found.setdefault(place.name if isinstance(place, ModelSpec) else discovery.name_of(place), [])
            if place not in places:
                places.append(place)
        found |= {name: [each.place] for name, each in dict(self.overrides).items() if each.place is not None}
        return dict(sorted(found.items()))

    def place(self, name: str) -> Place:
        """A name is looked up, and never made into a path."""
        if name not in (found := self.scan()):
            raise NotFound(f"there is no model {show(name)} on disk; {suggest(name, found)}")
        return _one(name, found[name])

    def plan(self, name: str, place: Place, version: str = "", site: Site | None = None) -> Plan:
        """That version, or else the site's choice. Raises `LoadError` if it cannot be read."""
        site, override = self.site(name, place) if site is None else site, self.overrides.get(name)
        if isinstance(place, ModelSpec):
            if version not in ("", place.version):
                raise NotFound(f"model {show(name)} has no version {show(version)}")
            specs = [place]
        else:
            reading = dataclasses.replace(self._reading, override=override.config if override else None)
            specs = discovery.read_versions(name, place, version or _pinned(site, place), reading)
        specs = [
            replace(spec, settings=replace(spec.settings, device=spec.settings.device or self._device))
            for spec in specs
        ]
        return tuple(Source(spec, site, fingerprint(spec), override) for spec in specs)

    def attempt(self, name: str, places: list[Place]) -> Plan | str:
        """The plan, or why there is none."""
        try:
            return self.plan(name, _one(name, places))
        except (LoadError, NotFound) as error:
            return str(error)

    def site(self, name: str, place: Place) -> Site:
        path = next((path for path in reversed(self._site_files(name, place)) if os.path.exists(path)), None)  # noqa: PTH110
        return Site() if path is None else read_site(path)

    def save_site(self, name: str, place: Place, site: Site) -> None:
        """Beside the model; or under the state folder, if it is there already or the repository is read-only."""
        spare = self._spare_site_file(name)
        if isinstance(place, Path) and not (spare and spare.exists()):
            with contextlib.suppress(*[Forbidden] * (spare is not None)):
                write_site(site_file(place), site)
                return
        if spare is None:
            raise Unsupported(f"model {show(name)} has no folder, so its site settings need a state folder")
        with disk.writing(spare):
            spare.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_site(spare, site)

    def prefer(self, source: Source) -> None:
        """Save that version and its site's `[settings]` as the ones that a restart serves."""
        name, number = source.spec.name, int(source.spec.version)
        place = self.place(name)
        stored, highest = self.site(name, place), int(versions_at(place)[0])
        site = replace(stored, settings=source.site.settings, pin=Pin(number, highest) if number < highest else None)
        if repr(site) != repr(stored):
            self.save_site(name, place, site)

    def forget_site(self, name: str, place: Place) -> None:
        for path in self._site_files(name, place):
            with disk.writing(path):
                path.unlink(missing_ok=True)

    def _models_in(self, repository: Path, passed_over: Callable[[str], None] = lambda _: None) -> list[Path]:
        try:
            return list(discovery.models_in(repository, passed_over, only_folders=repository in self._of_folders))
        except OSError as error:
            raise LoadError(f"cannot read {repository}: {error.strerror}") from None

    def _site_files(self, name: str, place: Place) -> list[Path]:
        """The last that exists is read. A lone file that has been moved into a folder keeps its own."""
        beside = [place.parent / f"{name}.site.toml", site_file(place)] if isinstance(place, Path) else []
        return list(filter(None, [*beside, self._spare_site_file(name)]))

    def _spare_site_file(self, name: str) -> Path | None:
        return self._state_dir and self._state_dir / "sites" / f"{quote(os.fsencode(name), '')}.toml"


def versions_at(place: Place) -> list[str]:
    """Highest first."""
    return (discovery.numbered_versions(place) if isinstance(place, Path) else []) or ["1"]


def _pinned(site: Site, place: Path) -> str:
    if site.pin is None:
        return ""
    versions = versions_at(place)
    return str(site.pin.version) if str(site.pin.version) in versions and int(versions[0]) <= site.pin.over else ""


def _one(name: str, places: list[Place]) -> Place:
    if len(places) == 1:
        return places[0]
    if all(isinstance(place, Path) for place in places):
        raise LoadError(f"two models are named {name!r}: {places[0]} and {places[1]}")
    raise LoadError(f"two models are named {name!r}; give one of them a folder with an {SETTINGS_FILE}")
