"""The models of one server, by name."""

import asyncio
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from inferry.core.errors import LoadError, NotFound, Unavailable, show, suggest
from inferry.core.settings import ModelSpec
from inferry.engine.media import Fetcher
from inferry.engine.relay import Peers
from inferry.engine.version import ModelVersion
from inferry.workers.arena import Arena
from inferry.workers.cpus import usable_cpus
from inferry.workers.process import ProcessWorker

logger = logging.getLogger("inferry")


class Engine:
    """Made and used on one event loop. A request holds the version it was given until it ends."""

    def __init__(self, found: Mapping[str, ModelSpec | LoadError], fetcher: Fetcher) -> None:
        self.arena = Arena()
        #: Cleared first in a shutdown, while requests are still served, so that balancers look elsewhere.
        self.in_service = True
        self._unreadable = {name: str(error) for name, error in found.items() if isinstance(error, LoadError)}
        specs = [spec for spec in found.values() if isinstance(spec, ModelSpec)]
        peers = Peers(self.model)
        self._versions = {
            spec.name: ModelVersion(spec, lambda spec: ProcessWorker(spec, self.arena), peers, fetcher)
            for spec in share_cpus(specs, usable_cpus())
        }

    @property
    def ready(self) -> bool:
        """One model that failed does not take the others out of service."""
        return self.in_service and any(version.is_ready for version in self._versions.values())

    @property
    def names(self) -> list[str]:
        return sorted([*self._versions, *self._unreadable])

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that is not ready is not."""
        reasons = {name: version.not_ready for name, version in self._versions.items() if version.not_ready}
        return self._unreadable | reasons

    def model(self, name: str, version: str = "") -> ModelVersion:
        found = self._versions.get(name)
        if found is None:
            if name in self._unreadable:
                raise Unavailable(f"model {show(name)} is not ready: {self._unreadable[name]}")
            advice = suggest(name, self.names)
            advice = f"; {advice}" if advice.endswith("?") else ""
            raise NotFound(f"Request for unknown model: {show(name)} is not found{advice}")
        if version and version != found.spec.version:
            shown = version if version.isdecimal() and len(version) < 20 else show(version)
            raise NotFound(f"Request for unknown model: {show(name)} version {shown} is not found")
        return found

    def is_ready(self, name: str, version: str = "") -> bool:
        found = self._versions.get(name)
        return self.in_service and found is not None and version in ("", found.spec.version) and found.is_ready

    async def start(self) -> None:
        """Load every model. Raises `LoadError` only if none can serve."""
        for name, reason in self._unreadable.items():
            logger.error("model %s failed: %s", show(name), reason)
        await asyncio.gather(*(version.start() for version in self._versions.values()))
        if len(self.failures) == len(self.names):
            causes = "".join(f"\n  {name}: {reason}" for name, reason in self.failures.items())
            raise LoadError(f"no model could be loaded{causes}")

    async def drain(self) -> None:
        """Finish the accepted requests, and let every model close. Its callers must have stopped sending."""
        # No model closes while an accepted request may still call it.
        await asyncio.gather(*[version.finish_accepted() for version in self._versions.values()])
        await asyncio.gather(*(version.drain() for version in self._versions.values()))

    async def kill(self) -> None:
        """End whatever is left. The engine cannot be used again."""
        await asyncio.gather(*(version.kill() for version in self._versions.values()))
        self.arena.close()


def share_cpus(specs: list[ModelSpec], cpus: int) -> list[ModelSpec]:
    """Give each worker with no `threads` of its own an equal share of the CPUs that the others leave."""
    claimed = sum(spec.settings.workers * (spec.settings.threads or 0) for spec in specs)
    sharing = sum(spec.settings.workers for spec in specs if spec.settings.threads is None)
    share = max(1, (cpus - claimed) // max(sharing, 1))
    return [replace(spec, settings=replace(spec.settings, threads=spec.settings.threads or share)) for spec in specs]
