"""Creates, loads, configures and deletes models while the server runs. A change continues if its client disconnects."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from inferry.core.errors import Conflict, Error, InvalidInput, LoadError, NotFound, Unavailable, show
from inferry.engine import snapshot
from inferry.engine.engine import Engine
from inferry.engine.models.model import LoadFailure, Model
from inferry.engine.models.traffic import incompatibility
from inferry.engine.models.version import ModelVersion
from inferry.management import reports, traffic
from inferry.management.reports import ModelReport
from inferry.repository import discovery, manifest, store
from inferry.repository.bundle import Contents
from inferry.repository.manifest import Manifest
from inferry.repository.repository import LoadPlan, Location, versions_at
from inferry.repository.site import Change, Pin, SiteSettings, Traffic

_P = ParamSpec("_P")
_T = TypeVar("_T")
_M = TypeVar("_M", bound="Manager")

#: How long a change waits for requests to drain before it responds.
DRAIN_WAIT_S = 30.0
_NO_CHANGE = Change()


class Manager:
    """The base of the services that change the engine's models. Their methods may be `shielded`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._repository = engine.repository


def shielded(
    change: Callable[Concatenate[_M, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[_M, _P], Awaitable[_T]]:
    """Run a method in a task of the engine, which continues if the caller is cancelled."""

    @functools.wraps(change)
    def begin(manager: _M, /, *arguments: _P.args, **keywords: _P.kwargs) -> Awaitable[_T]:
        return asyncio.shield(manager._engine.spawn(change(manager, *arguments, **keywords)))

    return begin


class ModelManager(Manager):
    """The operations on models that the admin API offers."""

    def __init__(self, engine: Engine, max_bundle_bytes: int = store.MAX_BYTES) -> None:
        super().__init__(engine)
        self._max_bytes = max_bundle_bytes

    async def list_all(self) -> list[ModelReport]:
        def versions() -> dict[str, list[str]]:
            return {name: versions_at(locations[0]) for name, locations in self._repository.scan().items()}

        on_disk = await asyncio.to_thread(versions)
        self._engine.update_names_on_disk(on_disk)
        models = {model.name: model for model in self._engine.snapshot().models}
        names = {*on_disk, *(name for name, model in self._engine.models.items() if model.all_versions)}
        return [reports.of_model(name, models.get(name), on_disk.get(name, [])) for name in sorted(names)]

    async def show(self, name: str) -> ModelReport:
        model = self._engine.models.get(name)
        try:
            location = await asyncio.to_thread(self._repository.locate, name)
            on_disk = await asyncio.to_thread(versions_at, location)
        except (NotFound, LoadError):
            if model is None or not model.all_versions:
                raise
            return reports.of_model(name, self._engine.snapshot_model(name), [])
        report = reports.of_model(name, found := self._engine.snapshot_model(name), on_disk)
        if not report.version and self._engine.serves(name):  # The saved split applies from the next request on.
            with contextlib.suppress(LoadError):
                saved = (await asyncio.to_thread(self._repository.site, name, location)).traffic
                reports.add_traffic(report, saved, found)
        return report

    @shielded
    async def create(
        self, name: str, version: str, files: Mapping[str, bytes], change: Change, load: bool
    ) -> ModelReport:
        if not version:
            version = "1"
            with contextlib.suppress(NotFound, IndexError):  # A serving version may no longer be on disk.
                version = str(int((await self.show(name)).versions[-1]) + 1)
        described, contents = await asyncio.to_thread(store.from_files, name, version, files)
        return await self._add(described, contents, change, load=load, may_exist=False)

    @shielded
    async def add(self, described: Manifest, contents: Contents, change: Change, load: bool) -> ModelReport:
        """Like `create`, but from a bundle. Importing the same bundle again is not an error."""
        return await self._add(described, contents, change, load=load, may_exist=True)

    async def export(self, name: str, version: str) -> tuple[Manifest, dict[str, Path]]:
        """Return the manifest and the files on disk of that version, or by default of the serving version."""
        if not version and (model := self._engine.models.get(name)) is not None and model.latest is not None:
            version = model.latest.spec.version
        return await asyncio.to_thread(manifest.of_version, self._repository, name, version)

    @shielded
    async def delete(self, name: str, version: str) -> None:
        model, _ = await self._find(name)
        async with model.lock:
            location = await asyncio.to_thread(self._repository.locate, name)  # An earlier change may have deleted it.
            store.require_writable(name, location)
            if version:
                await self._delete_version(model, location, version)
                return
            store.removable(self._repository, name, location)
            model.unload()
            await self._require_drained(model, "it has been unloaded, but")
            await asyncio.to_thread(store.remove_model, self._repository, name, location)
            self._engine.remove_if_unused(model)
            self._engine.note_on_disk(name, exists=False)

    @shielded
    async def load(self, name: str, version: str) -> ModelReport:
        """Serve that version, or by default the highest, unless it serves already. This ends any split."""
        model, location = await self._find(name)
        async with model.lock:
            await self._serve(model, location, version)
        return await self.show(name)

    @shielded
    async def reload(self, name: str) -> ModelReport:
        """Read the model from disk afresh, and swap to it whether or not it has changed."""
        model, _ = await self._find(name)
        async with model.lock:
            if not model.should_serve:
                raise Conflict(f"model {show(name)} is not loaded; load it")
            await model.swap(await model.read())
        return await self.show(name)

    @shielded
    async def unload(self, name: str) -> ModelReport:
        model = self._engine.models.get(name) or (await self._find(name))[0]
        async with model.lock:
            model.unload()
        if model.retiring:
            await asyncio.wait(model.retiring.values(), timeout=DRAIN_WAIT_S)
        with contextlib.suppress(NotFound):
            return await self.show(name)
        return reports.of_model(name, snapshot.of_model(model), [])

    @shielded
    async def roll_back(self, name: str) -> ModelReport:
        """Serve the stable version of a split, or the lower version that served last, or the next lower one on disk."""
        await self._load_if_on_demand(name)
        model, location = await self._find(name)
        async with model.lock:
            if model.plan and (split := model.plan[0].site.traffic) is not None:
                await self._serve(model, location, split.stable)
                return await self.show(name)
            if model.latest is None:
                raise Conflict(f"model {show(name)} is not loaded; load the version that you want")
            current = model.latest.spec.version
            lower = [each for each in await asyncio.to_thread(versions_at, location) if int(each) < int(current)]
            if not lower:
                raise Conflict(f"model {show(name)} has no numbered version below {current} on disk")
            await self._serve(model, location, next((each for each in model.history[::-1] if each in lower), lower[0]))
        return await self.show(name)

    @shielded
    async def set_traffic(self, name: str, shares: Mapping[str, float], shadow: str | None) -> ModelReport:
        """Split the requests between versions. Empty `shares` and a `shadow` of `None` stay as they are."""
        await self._load_if_on_demand(name)
        model, location = await self._find(name)
        async with model.lock:
            stored = await asyncio.to_thread(self._repository.site, name, location)
            on_disk = await asyncio.to_thread(versions_at, location)
            serving = model.plan or await model.read()
            current = (stored.traffic and stored.traffic.among(on_disk)) or Traffic(serving[0].spec.version)
            wanted = traffic.changed(current, shares, shadow, name, on_disk)
            if len(wanted.versions) == 1:
                await self._serve(model, location, wanted.stable)
            else:
                await self._split(model, location, stored, wanted)
        return await self.show(name)

    @shielded
    async def configure(self, name: str, change: Change) -> ModelReport:
        """Change a model's settings. Thresholds and renames apply at once, but `[settings]` need new workers."""
        model, location = await self._find(name)
        async with model.lock:
            await self._configure(model, location, change)
        report = await self.show(name)
        if not report.version:
            site = await asyncio.to_thread(self._repository.site, name, location)
            report.settings, report.thresholds, report.rename = site.settings, site.thresholds, site.rename
        return report

    async def _load_if_on_demand(self, name: str) -> None:
        """The version that serves is known only once it has been loaded."""
        with contextlib.suppress(NotFound, Unavailable):
            await self._engine.ensure_loaded(name)

    async def _find(self, name: str) -> tuple[Model, Location]:
        location = await asyncio.to_thread(self._repository.locate, name)
        return self._engine.get_or_add_model(name), location

    async def _add(
        self, described: Manifest, contents: Contents, change: Change, *, load: bool, may_exist: bool
    ) -> ModelReport:
        name, version = described.name, described.version
        site = change.applied_to(SiteSettings())
        if not load:  # Otherwise the first request would load the new version.
            await self._load_if_on_demand(name)
        new = await asyncio.to_thread(store.add, self._repository, described, contents, site, self._max_bytes)
        if not (new or may_exist):
            raise Conflict(f"version {version} of model {show(name)} exists")
        self._engine.note_on_disk(name, exists=True)
        if not load and change == _NO_CHANGE:
            return await self.show(name)
        known = name in self._engine.models
        model, location = await self._find(name)
        async with model.lock:
            before = model.last_attempt, model.failure
            try:
                if load:
                    await self._serve(model, location, version, change)
                else:
                    await self._configure(model, location, change)
            except Error:
                if new:  # Adding and loading are one step, so a failure leaves nothing behind.
                    await asyncio.to_thread(store.undo_add, new)
                    model.last_attempt, model.failure = before
                raise
            finally:
                if not known:
                    self._engine.remove_if_unused(model)
        return await self.show(name)

    async def _serve(self, model: Model, location: Location, version: str, change: Change = _NO_CHANGE) -> None:
        def choose() -> tuple[LoadPlan, SiteSettings]:
            stored, highest = self._repository.site(model.name, location), versions_at(location)[0]
            plan = self._repository.plan(model.name, location, version, replace(stored, pin=None, traffic=None))
            pin = Pin(int(version), int(highest)) if version not in ("", highest) else None
            site = change.applied_to(replace(stored, pin=pin, traffic=None))
            return tuple(replace(source, site=site) for source in plan), stored

        try:
            plan, stored = await asyncio.to_thread(choose)
        except LoadError as error:
            model.failure = LoadFailure(str(error))
            raise
        reuse = model.is_ready
        with model.scaled_up_from_zero():
            await model.swap(plan, reuse=reuse, commit=functools.partial(self._commit, location, plan, stored, change))

    async def _split(self, model: Model, location: Location, stored: SiteSettings, wanted: Traffic) -> None:
        site = replace(stored, pin=None, traffic=wanted)
        plan = await asyncio.to_thread(self._repository.plan, model.name, location, "", site)

        async def commit(versions: list[ModelVersion]) -> None:
            for version in versions[1:]:
                if reason := incompatibility(versions[0], version):
                    raise InvalidInput(f"version {version.spec.version} cannot get these requests: {reason}")
            await self._commit(location, plan, stored, _NO_CHANGE, versions)

        with model.scaled_up_from_zero():
            await model.swap(plan, reuse=model.is_ready, commit=commit)

    async def _configure(self, model: Model, location: Location, change: Change) -> None:
        stored = await asyncio.to_thread(self._repository.site, model.name, location)
        site, plan = change.applied_to(stored), model.plan
        if not plan:
            await asyncio.to_thread(self._repository.save_site, model.name, location, site)
            return
        if site.settings != plan[0].site.settings:
            plan = await model.read_serving()
        plan, before = tuple(replace(source, site=site) for source in plan), (model.last_attempt, model.failure)
        try:
            await model.swap(plan, reuse=True, commit=functools.partial(self._commit, location, plan, stored, change))
        except LoadError:
            model.last_attempt, model.failure = before  # Nothing on disk is at fault.
            raise

    async def _commit(
        self, location: Location, plan: LoadPlan, stored: SiteSettings, change: Change, versions: list[ModelVersion]
    ) -> None:
        asked = replace(versions[0].spec.settings, thresholds=change.thresholds, rename=change.rename)
        if (editor := versions[0].processor.label_editor_for(asked)) is not None and editor.no_effect_reason:
            raise InvalidInput(editor.no_effect_reason)
        if repr(plan[0].site) != repr(stored):
            await asyncio.to_thread(self._repository.save_site, plan[0].spec.name, location, plan[0].site)

    async def _delete_version(self, model: Model, location: Location, version: str) -> None:
        if not isinstance(location, Path) or version not in await asyncio.to_thread(
            discovery.numbered_versions, location
        ):
            raise NotFound(f"model {show(model.name)} has no numbered version {show(version)} on disk")
        if version in model.versions:
            raise Conflict(f"version {version} of model {show(model.name)} is loaded; first load another, or unload it")
        model.forbid_rollback_to(version)
        await self._require_drained(model, f"version {version}", version)
        await asyncio.to_thread(store.remove_version, self._repository, model.name, location, version)
        if model.failure is not None and model.failure.version == version:
            model.failure = None
        await asyncio.to_thread(self._lower_pin, model.name, location)

    def _lower_pin(self, name: str, location: Path) -> None:
        """Lower the pin after a deletion, so that a later version that reuses the deleted number counts as new."""
        with contextlib.suppress(LoadError):
            site, highest = self._repository.site(name, location), int(versions_at(location)[0])
            if site.pin is not None and site.pin.over > highest:
                pin = Pin(site.pin.version, highest) if site.pin.version < highest else None
                self._repository.save_site(name, location, replace(site, pin=pin))

    async def _require_drained(self, model: Model, subject: str, version: str = "") -> None:
        tasks = [task for each, task in model.retiring.items() if version in ("", each.spec.version)]
        if tasks and (await asyncio.wait(tasks, timeout=DRAIN_WAIT_S))[1]:
            raise Conflict(f"model {show(model.name)}: {subject} is still answering requests; try again later")
