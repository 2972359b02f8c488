"""Keeps the versions that a swap has replaced loaded, or loadable, while their successors are on probation."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.engine.models.loaded_files import LoadedFiles
from inferry.engine.models.probation import Probation
from inferry.engine.models.version import ModelVersion

_T = TypeVar("_T")

#: Under traffic a probation ends much sooner. On an idle server, this limits how long two versions use memory.
_LOADED_FOR_S = 5.0


class StandbyOwner(Protocol):
    """What a standby needs from its `Model`, which documents the methods."""

    name: str
    should_serve: bool

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]: ...

    def recreate(self, files: LoadedFiles) -> ModelVersion: ...

    async def start_as_before(self, version: ModelVersion) -> None: ...

    def retire(self, version: ModelVersion) -> None: ...

    def end_probation(self) -> None: ...

    def restore(self, versions: list[ModelVersion], cause: str, *, is_saved: bool) -> None: ...


class Standby:
    """The previous versions of one model, highest first. `loaded` is empty while only their `files` are kept."""

    def __init__(self, owner: StandbyOwner, files: list[LoadedFiles], loaded: list[ModelVersion]) -> None:
        self.files = files
        self.loaded = loaded
        self._owner = owner
        self._probation: Probation | None = None
        self._loading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_saved = self._is_closed = False

    @property
    def is_in_use(self) -> bool:
        """Whether requests are waiting for the previous version, or running on it."""
        return self._probation is not None and self._probation.needs_previous

    def begin_probation(self, versions: list[ModelVersion], *, is_saved: bool) -> None:
        """Put these versions on probation, replacing any others. `is_saved` means that the site file has the swap."""
        if self._probation is not None:
            self._probation.end()
        self._probation = Probation(self, versions, self.files[0].source.spec.version)
        self._is_saved |= is_saved
        self._unload_later()

    def close(self) -> None:
        self._is_closed = True
        if self._probation is not None:
            self._probation.end()
        self._unload()

    # These four methods implement `Swap`.

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._owner.spawn(work)

    async def load_previous(self) -> ModelVersion:
        """Return the previous version once it is ready. If it does not load, this ends the probation and raises."""
        if not (self.loaded or self._is_closed):
            self.loaded = list(map(self._owner.recreate, self.files))
            self._loading = self.spawn(self._load(self.loaded))
        if self._loading is not None:
            await asyncio.shield(self._loading)
        if self._is_closed or not self.loaded:
            raise LoadError("the previous version is no longer kept")
        return self.loaded[0]

    def keep_new(self) -> None:
        self._owner.end_probation()

    def roll_back(self, cause: str) -> None:
        self._is_closed, self._probation = True, None
        self._cancel_timer()
        self._owner.restore(self.loaded, cause, is_saved=self._is_saved)

    async def _load(self, versions: list[ModelVersion]) -> None:
        self._cancel_timer()
        try:
            for version in versions:
                await self._owner.start_as_before(version)
        except LoadError as error:
            if not self._is_closed:
                logger.error("model %s cannot go back to its previous version: %s", Named(self._owner.name), error)
                self.keep_new()
            raise
        finally:
            self._loading = None
        self._unload_later()

    def _unload_later(self) -> None:
        self._cancel_timer()
        if not self._is_closed and self._loading is None:
            self._timer = asyncio.get_running_loop().call_later(_LOADED_FOR_S, self._unload_if_idle)

    def _unload_if_idle(self) -> None:
        if self.is_in_use:
            self._unload_later()
        elif self._owner.should_serve:
            self._unload()
        else:
            self.keep_new()

    def _unload(self) -> None:
        self._cancel_timer()
        versions, self.loaded = self.loaded, []
        for version in versions:
            self._owner.retire(version)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
