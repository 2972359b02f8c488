"""`--watch`: keeps the served models in step with the disk and with object storage.

It polls, because polling works the same on network file systems, in containers' mounts and behind symbolic links.
"""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from typing import TypeAlias

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.engine import Engine
from inferry.engine.models.model import Model
from inferry.repository.repository import LoadPlan, Location, Unreadable

_INTERVAL_S = 0.25
#: A store charges for each listing.
_REMOTE_INTERVAL_S = 5.0
#: How long a model's files must stay unchanged before a load. A copy that pauses for longer is loaded again later.
_SETTLE_S = 1.0

#: `None` stands for a model that has been removed from the disk.
_OnDisk: TypeAlias = LoadPlan | Unreadable | None


class Watcher:
    """Loads, swaps and unloads models as their files change. With `loads_new`, it also loads models that appear."""

    def __init__(self, engine: Engine, *, loads_new: bool, interval_s: float | None = None) -> None:
        # A store is polled separately, so that a slow listing or a long download does not hold up the local models.
        self._pollers = [_Poller(engine, loads_new, interval_s or _INTERVAL_S)]
        if engine.repository.has_remote_models:
            self._pollers.append(_RemotePoller(engine, loads_new, interval_s or _REMOTE_INTERVAL_S))

    async def run(self) -> None:
        await asyncio.gather(*(poller.run() for poller in self._pollers))


class _Poller:
    """Follows the models on this machine."""

    _is_remote = False

    def __init__(self, engine: Engine, loads_new: bool, interval_s: float) -> None:
        self._engine = engine
        self._loads_new = loads_new
        self._interval_s = interval_s
        #: For each model that has changed, the `repr` of its plan and the time at which that was first seen.
        self._settling: dict[str, tuple[str, float]] = {}
        self._updates: dict[str, asyncio.Task[None]] = {}
        self._last_error = ""

    async def run(self) -> None:
        while True:
            began_at, models = time.monotonic(), self._engine.models
            followed = {name: self._should_follow(model) for name, model in models.items()}
            served = [model.plan[0].spec for model in models.values() if model.latest is not None]
            try:
                found = await asyncio.to_thread(self._scan, followed, served)
                self._last_error = ""
                self._settling = {name: self._settling[name] for name in found.keys() & self._settling.keys()}
                for name, plan in found.items():
                    self._update_if_settled(name, plan)
            except (LoadError, OSError) as error:  # A mount that is briefly unavailable must not unload anything.
                if self._last_error != str(error):
                    self._last_error = str(error)
                    logger.error("%s; the models serve on as they are", error)
            await asyncio.sleep(self._pause_s(time.monotonic() - began_at))

    def _pause_s(self, scan_s: float) -> float:
        return max(min(self._interval_s, _INTERVAL_S) if self._settling else self._interval_s, 10 * scan_s)

    def _should_follow(self, model: Model) -> bool:
        return model.should_serve or (self._loads_new and not model.was_unloaded_on_request)

    def _scan(self, followed: dict[str, bool], served: list[ModelSpec]) -> dict[str, _OnDisk]:
        repository = self._engine.repository
        locations = repository.scan(relist=self._is_remote)
        self._engine.update_names_on_disk(locations)
        known = followed.keys() | locations.keys()
        own = {name for name in known if repository.is_remote(name, locations.get(name, ())) == self._is_remote}
        wanted = {name: at for name, at in locations.items() if name in own and followed.get(name, self._loads_new)}
        found: dict[str, _OnDisk] = dict.fromkeys(own - locations.keys()) | self._read(wanted)
        for spec in served:  # After a typing mistake a single file may not look like a model, but it is still there.
            if spec.name in found and found[spec.name] is None and spec.folder is None and self._has_file(spec):
                found[spec.name] = Unreadable(f"{Path(spec.file).name} no longer holds a model")
        return found

    def _has_file(self, spec: ModelSpec) -> bool:
        return os.path.isfile(spec.file)  # noqa: PTH113

    def _read(self, locations: dict[str, list[Location]]) -> dict[str, _OnDisk]:
        return {name: self._engine.repository.try_plan(name, at) for name, at in locations.items()}

    def _update_if_settled(self, name: str, plan: _OnDisk) -> None:
        model, now = self._engine.models.get(name), time.monotonic()
        is_busy = name in self._updates or (model is not None and model.lock.locked())
        if is_busy or (model is not None and plan is not None and model.matches_last_attempt(plan)):
            self._settling.pop(name, None)
        elif self._settling.get(name, ("", now))[0] != repr(plan):
            self._settling[name] = (repr(plan), now)
        elif now - self._settling[name][1] >= _SETTLE_S and (model is not None or plan is not None):
            del self._settling[name]
            self._updates[name] = self._engine.spawn(self._update(self._engine.get_or_add_model(name), plan))
            self._updates[name].add_done_callback(lambda _: self._updates.pop(name))

    async def _update(self, model: Model, plan: _OnDisk) -> None:
        async with model.lock:
            if plan is None:
                self._engine.readiness.has_lost_a_model |= model.should_serve
                model.unload(on_request=False)
                self._engine.remove_if_unused(model)
            elif not self._should_follow(model):  # It has been unloaded since the scan.
                return
            elif model.latest is None:
                model.register(plan)
                await model.start()
            elif isinstance(plan, Unreadable):
                model.mark_unreadable(plan)
                logger.error("model %s cannot be read, and serves on as it was: %s", Named(model.name), plan.reason)
            else:
                with contextlib.suppress(LoadError):  # The error has been logged, and shows in the model's report.
                    await model.swap(plan, reuse=True)


class _RemotePoller(_Poller):
    """Follows the models in object storage or a registry. A model is downloaded once two listings in a row agree."""

    _is_remote = True

    def __init__(self, engine: Engine, loads_new: bool, interval_s: float) -> None:
        super().__init__(engine, loads_new, interval_s)
        self._last_listed: dict[str, list[Location]] = {}
        self._is_changing = False

    def _pause_s(self, scan_s: float) -> float:
        """A scan's time is mostly spent waiting for downloads, so it does not lengthen the pause."""
        return min(self._interval_s, _SETTLE_S) if self._settling or self._is_changing else self._interval_s

    def _read(self, locations: dict[str, list[Location]]) -> dict[str, _OnDisk]:
        unchanged = {name: at for name, at in locations.items() if self._last_listed.get(name) == at}
        self._last_listed, self._is_changing = locations, len(unchanged) < len(locations)
        return super()._read(unchanged)

    def _has_file(self, spec: ModelSpec) -> bool:
        return self._engine.repository.is_listed(spec.name)
