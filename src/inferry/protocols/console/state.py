"""What the console polls: a page of the list of models, and the details of the model that is open."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.signature import Execution
from inferry.core.teams import Team
from inferry.engine.snapshot import ModelSnapshot, ModelState, VersionSnapshot
from inferry.management import reports
from inferry.protocols.plugin import ServerContext
from inferry.telemetry.activity import ActivityRecorder, estimate_percentiles

#: A scan of a large repository is too slow to repeat at each poll.
_SCAN_INTERVAL_S = 5


class Viewer(NamedTuple):
    """Who is looking at the console."""

    team: Team
    is_admin: bool
    #: An error message may quote a request, so most viewers may read only those of their own team's requests.
    reads_all_errors: bool


class ConsoleState:
    """Describes the models that a viewer may see. A model's settings are left out, since they may hold secrets."""

    def __init__(self, server: ServerContext, activity: ActivityRecorder) -> None:
        self._engine, self._models, self._activity = server.engine, server.models, activity
        self._on_disk: set[str] = set()
        self._scanned_at = -float("inf")

    async def describe(self, viewer: Viewer, query: Mapping[str, str]) -> dict[str, Any]:
        """The query may have `search`, `limit` and `model`. By default, the model is the first that is ready."""
        if not (limit := query.get("limit", "100")).isdecimal() or len(limit) > 6:
            raise InvalidInput(f"limit: expected a number of models, got {show(limit)}")
        states = await self._states(viewer)
        words = query.get("search", "").casefold().split()
        found = [name for name in states if all(word in name.casefold() for word in words)]
        listed = [
            {"name": each, "state": states[each], "rate": self._activity.rate(each)} for each in found[: int(limit)]
        ]
        ready = (name for name, state in states.items() if state is ModelState.READY)
        name = query.get("model") or next(ready, next(iter(states), ""))
        model = await self._model(name, viewer) if name in states else None
        return {"model_count": len(states), "match_count": len(found), "models": listed, "model": model}

    async def _states(self, viewer: Viewer) -> dict[str, ModelState]:
        """Only an admin sees the models that are on disk and that no request would load."""
        if viewer.is_admin and time.monotonic() - self._scanned_at > _SCAN_INTERVAL_S:
            self._scanned_at = time.monotonic()
            with contextlib.suppress(Error):
                self._on_disk = set(await asyncio.to_thread(self._engine.repository.scan))
        states = self._engine.model_states()
        names = {*states, *self._engine.names, *(self._on_disk if viewer.is_admin else ())}
        return {name: states.get(name, ModelState.UNLOADED) for name in sorted(viewer.team.visible(names))}

    async def _model(self, name: str, viewer: Viewer) -> dict[str, Any]:
        on_disk = []
        if viewer.is_admin:
            with contextlib.suppress(Error):
                on_disk = (await self._models.show(name)).versions
        model = self._engine.snapshot_model(name)
        report = reports.of_model(name, model, [])
        keys = ("name", "state", "version", "runtime", "error", "signatures", "workers", "traffic", "shadow")
        return {key: getattr(report, key) for key in keys} | {
            "loads_on_demand": self._engine.serves(name) and not self._engine.is_loaded(name),
            "versions": [] if model is None else [_version(each) for each in model.serving],
            "on_disk": on_disk,
            "execution": _execution(model),
            "series": self._activity.series(name),
            "failures": self._failures(name, viewer),
        }

    def _failures(self, name: str, viewer: Viewer) -> list[dict[str, Any]]:
        return [
            {"time": each.time, "id": each.id, "version": version, "outcome": each.outcome}
            | {"message": each.message if viewer.reads_all_errors or viewer.team.name else None}
            for version, each in self._activity.failures(name, viewer.team.name)
        ]


def _execution(model: ModelSnapshot | None) -> Execution | None:
    return model.latest.execution if model is not None and model.latest is not None else None


def _version(version: VersionSnapshot) -> dict[str, Any]:
    counts, description = version.statistics, version.description
    latency = counts.total
    return {
        "version": version.spec.version,
        "ready": version.passes_probe,
        "loaded_at": counts.started_at,
        "outcomes": counts.outcomes,
        "mean_s": latency.sum / count if (count := latency.tally.count) else None,
        "p95_s": estimate_percentiles(latency.bounds, latency.counts, (0.95,))[0] if count else None,
        "signature": "" if description is None else str(description.main),
    }
