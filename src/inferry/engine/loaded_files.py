"""The files that a version was loaded from: how they were, and the last good copy of them."""

import asyncio
import dataclasses

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.engine.version import ModelVersion
from inferry.repository.catalog import Source
from inferry.repository.last_good import LastGoodCopy


@dataclasses.dataclass
class LoadedFiles:
    source: Source
    copy: LastGoodCopy | None
    #: Whether new workers are started from the copy.
    uses_copy: bool = False

    async def switch_to_copy(self, version: ModelVersion) -> None:
        """Raises `LoadError` if there is none."""
        if self.copy is None:
            raise LoadError("its files have changed since it was loaded")
        version.move_to(await asyncio.to_thread(self.copy.unpack))
        if not self.uses_copy:
            name, number = Named(version.spec.name), version.spec.version
            logger.warning("model %s: version %s runs from its last good copy until its files load again", name, number)
        self.uses_copy = True
