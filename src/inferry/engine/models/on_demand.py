"""`--model-control-mode on-demand`: every model on disk is available, and the first request for one loads it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from inferry.core.errors import Error, LoadError, NotFound, Unavailable, show
from inferry.core.logs import Named, logger
from inferry.engine.models.fallback import fall_back_to_lower_version
from inferry.engine.models.memory_budget import DoesNotFit
from inferry.engine.models.model import Model, Spawn
from inferry.repository.repository import LoadPlan, ModelRepository
from inferry.storage.objects import CacheFull

#: This many requests may wait for one model to load.
_MAX_WAITING = 1024
#: A failed load is tried again after ten times its duration, within these bounds.
_MIN_RETRY_S, _MAX_RETRY_S = 1.0, 60.0
#: How often a load is tried when other models' memory may be the reason that it did not fit.
_CROWDED_ATTEMPTS = 3


class NotLoaded(Unavailable):
    """The model is not in memory, and `Engine.ensure_loaded` would load it."""


class ModelTable(Protocol):
    """What the loader needs from the `Engine`, which documents the members."""

    repository: ModelRepository
    models: dict[str, Model]

    @property
    def spawn(self) -> Spawn: ...

    def get_or_add_model(self, name: str) -> Model: ...

    def remove_if_unused(self, model: Model) -> None: ...


class OnDemandLoader:
    """Loads models for requests. All the requests that arrive during a load wait for that one load."""

    def __init__(self, table: ModelTable, evict_one: Callable[[], Awaitable[bool]]) -> None:
        #: The models that were on disk when last seen. A model that has arrived since is found by its first request.
        self.names: set[str] = set()
        self.load_count = 0
        self.has_preloaded = False
        self._table, self._evict_one = table, evict_one
        self._loads: dict[str, asyncio.Task[None]] = {}
        #: A search in object storage may be slow, and those for unknown names must not take every thread.
        self._searching = asyncio.Semaphore(2)
        self._waiting: Counter[str] = Counter()
        #: By model, the reason for its last failed load, and the time until which requests get that reason at once.
        self._failures: dict[str, tuple[str, float]] = {}

    def is_loading(self, name: str) -> bool:
        return name in self._loads

    def recent_failure(self, name: str) -> str:
        reason, until = self._failures.get(name, ("", 0.0))
        return reason if time.monotonic() < until else ""

    async def preload(self, names: Iterable[str]) -> None:
        async def load(name: str) -> None:
            with contextlib.suppress(Error):  # The error has been logged.
                await self.load(name)

        await asyncio.gather(*map(load, names))
        self.has_preloaded = True

    def begin(self, name: str) -> asyncio.Task[None]:
        """Start loading a model, unless a load is running. Raises `Unavailable` if the last load has just failed."""
        if name not in self._loads:
            if reason := self.recent_failure(name):
                raise Unavailable(reason)
            self._loads[name] = self._table.spawn(self._load(name))
        return self._loads[name]

    async def load(self, name: str) -> None:
        """Wait for a model to load. Raises `NotFound` if it is not on disk, and `Unavailable` if it does not load."""
        if self._waiting[name] >= _MAX_WAITING:
            raise Unavailable(f"model {show(name)} is loading, and {_MAX_WAITING} requests are waiting for it")
        self._waiting[name] += 1
        try:
            await asyncio.shield(self.begin(name))
        finally:
            self._waiting[name] -= 1
            if not self._waiting[name]:
                del self._waiting[name]

    async def _load(self, name: str) -> None:
        began_at = time.monotonic()
        try:
            if name not in self.names:  # A client's mistake must leave no model behind.
                async with self._searching:
                    await asyncio.to_thread(self._table.repository.locate, name)
                self.names.add(name)
            await self._load_best_version(self._table.get_or_add_model(name))
            self._failures.pop(name, None)
        except NotFound:
            self.names.discard(name)
            if (model := self._table.models.get(name)) is not None:
                self._table.remove_if_unused(model)
            raise
        except DoesNotFit as error:  # Each attempt evicts every idle model.
            self._failures[name] = str(error), time.monotonic() + _MAX_RETRY_S
            raise Unavailable(str(error)) from None
        except LoadError as error:
            reason, now = f"model {show(name)} is not ready: {error}", time.monotonic()
            if name in self.names:
                self._failures[name] = reason, now + min(max(10 * (now - began_at), _MIN_RETRY_S), _MAX_RETRY_S)
            raise Unavailable(reason) from None
        finally:
            del self._loads[name]

    async def _load_best_version(self, model: Model) -> None:
        async with model.lock:
            if model.should_serve:
                return
            evicted = model.evicted
            with contextlib.suppress(LoadError):  # The error has been logged, and is in the model's report.
                await self._load_plan(model, await self._read(model))
            if not model.should_serve:
                await fall_back_to_lower_version(model, self._table.repository)
            elif evicted is not None and evicted.failure is not None:
                # Without these, `--watch` would try again a version that has been rolled back.
                model.last_attempt, model.failure = evicted.last_attempt, evicted.failure
            if not model.should_serve:
                raise LoadError(model.unready_reason)
            self.load_count += 1

    async def _read(self, model: Model) -> LoadPlan:
        """Loaded models keep their files in the download cache, so they are evicted if that is full."""
        while True:
            try:
                return await _read_as_before(model)
            except LoadError as error:
                if not (isinstance(error, CacheFull) and await self._evict_one()):
                    logger.error("model %s failed: %s", Named(model.name), error)
                    raise

    async def _load_plan(self, model: Model, plan: LoadPlan) -> None:
        """In a split, only the stable version has to load, and requests do not wait for the shadow."""
        live = tuple(source for source in plan if not source.spec.is_shadow)
        try:
            await _swap_until_it_fits(model, live)
        except (LoadError, Unavailable):
            if len(live) == 1 or live[0].site.traffic is None:
                raise
            failure = model.failure
            await _swap_until_it_fits(model, live[:1])
            model.failure = failure
        else:
            if live != plan:
                self._table.spawn(_add_shadow(model, live, plan))
        model.last_attempt = plan


async def _read_as_before(model: Model) -> LoadPlan:
    """An eviction must not change the version that serves, although a higher one may have arrived."""
    if model.evicted is not None and model.evicted.version:
        with contextlib.suppress(NotFound):
            return await model.read(model.evicted.version)
    return await model.read()


async def _swap_until_it_fits(model: Model, plan: LoadPlan) -> None:
    for attempts_left in reversed(range(_CROWDED_ATTEMPTS)):
        try:
            await model.swap(plan)
            return
        except DoesNotFit as error:
            if not (error.was_crowded and attempts_left):
                raise


async def _add_shadow(model: Model, live: LoadPlan, plan: LoadPlan) -> None:
    async with model.lock:
        if model.plan == live:
            await model.swap(plan, reuse=True)
