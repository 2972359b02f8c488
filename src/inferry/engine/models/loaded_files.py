"""The record of the files that a version was loaded from."""

import asyncio
import dataclasses

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.engine.models.version import ModelVersion
from inferry.repository.last_good import LastGoodCopy
from inferry.repository.repository import VersionSource


@dataclasses.dataclass
class LoadedFiles:
    """A version's files as they were at its load, and the last good copy of them."""

    source: VersionSource
    copy: LastGoodCopy | None
    uses_copy: bool = False

    async def switch_to_copy(self, version: ModelVersion) -> None:
        """Have the version start its future workers from the copy. Raises `LoadError` if there is no copy."""
        if self.copy is None:
            raise LoadError("its files have changed since it was loaded")
        version.use_files_of(await asyncio.to_thread(self.copy.unpack))
        if not self.uses_copy:
            name, number = Named(version.spec.name), version.spec.version
            logger.warning("model %s: version %s runs from its last good copy until its files load again", name, number)
        self.uses_copy = True
