"""`--watch`: has what is served follow what is on disk.

It polls, which works alike on network file systems, in containers' mounts and behind links.
"""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.engine import Engine
from inferry.engine.model import Model
from inferry.repository.catalog import Plan

_INTERVAL_S = 0.25
#: How long a model's files must stay as they are. A copy that pauses for longer is loaded again when it goes on.
_SETTLE_S = 1.0


class Watcher:
    def __init__(self, engine: Engine, *, loads_new: bool, interval_s: float | None = None) -> None:
        self._interval_s = interval_s or _INTERVAL_S
        self._engine = engine
        self._loads_new = loads_new
        #: How each model that has changed looks now, and since when.
        self._seen: dict[str, tuple[str, float]] = {}
        self._busy: dict[str, asyncio.Task[None]] = {}
        self._complaint = ""

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            known = {name: self._follows(model) for name, model in self._engine.models.items()}
            try:
                served = [model.plan[0].spec for model in self._engine.models.values() if model.latest is not None]
                found = await asyncio.to_thread(self._look, known, served)
                self._complaint = ""
                self._seen = {name: self._seen[name] for name in found.keys() & self._seen.keys()}
                for name, plan in found.items():
                    self._consider(name, plan)
            except (LoadError, OSError) as error:  # A mount that has gone for a moment is no reason to unload anything.
                if self._complaint != str(error):
                    self._complaint = str(error)
                    logger.error("%s; the models serve on as they are", error)
            await asyncio.sleep(
                max(
                    min(self._interval_s, _INTERVAL_S) if self._seen else self._interval_s,
                    10 * (time.monotonic() - began),
                )
            )

    def _follows(self, model: Model) -> bool:
        return model.wanted or (self._loads_new and not model.dismissed)

    def _look(self, wanted: dict[str, bool], served: list[ModelSpec]) -> dict[str, Plan | str | None]:
        """`None` is a model that has gone. One that someone has unloaded stays so, while it stays on disk."""
        places = self._engine.catalog.scan()
        followed = [name for name in places if wanted.get(name, self._loads_new)]
        gone: dict[str, Plan | str | None] = dict.fromkeys(wanted.keys() - places.keys())
        for spec in served:  # A lone file with a typing mistake is not taken for a model, but it has not gone.
            if spec.name in gone and spec.folder is None and os.path.isfile(spec.file):  # noqa: PTH113
                gone[spec.name] = f"{Path(spec.file).name} no longer holds a model"
        return gone | {name: self._engine.catalog.attempt(name, places[name]) for name in followed}

    def _consider(self, name: str, plan: Plan | str | None) -> None:
        model, now = self._engine.models.get(name), time.monotonic()
        if name in self._busy or (
            model is not None and (model.lock.locked() or (plan and model.is_as_attempted(plan)))
        ):
            self._seen.pop(name, None)
            return
        look = repr(plan)
        if self._seen.get(name, ("", now))[0] != look:
            self._seen[name] = (look, now)
        elif now - self._seen[name][1] >= _SETTLE_S and (model is not None or plan is not None):
            del self._seen[name]
            self._busy[name] = self._engine.spawn(self._follow(self._engine.record(name), plan))
            self._busy[name].add_done_callback(lambda _: self._busy.pop(name))

    async def _follow(self, model: Model, plan: Plan | str | None) -> None:
        async with model.lock:
            if plan is None:
                self._engine.has_lost_a_model |= model.wanted
                model.unload(asked=False)
                self._engine.forget(model)
            elif model.dismissed and not model.wanted:  # Since the look.
                return
            elif model.latest is None:
                model.install(plan)
                await model.start()
            elif isinstance(plan, str):
                model.attempted = model.failure = plan
                logger.error("model %s cannot be read, and serves on as it was: %s", Named(model.name), plan)
            else:
                with contextlib.suppress(LoadError):  # It is logged, and shown with the model.
                    await model.swap(plan, reuse=True)
