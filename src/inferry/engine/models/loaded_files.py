"""The record of the files that each version was loaded from, and of what has changed in them since."""

import asyncio
import dataclasses

from inferry.core.errors import LoadError
from inferry.core.logs import Named, logger
from inferry.engine.models.version import ModelVersion
from inferry.repository.files import differences, fingerprint, is_code_or_weights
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


class FilesByVersion(dict[ModelVersion, LoadedFiles]):
    """The files of one model's versions. Files that the model itself writes never count as changed."""

    def __init__(self) -> None:
        super().__init__()
        self._changed_in_last_load: set[str] = set()
        #: A file that changes during two loads in a row is assumed to be written by the model itself.
        self._written_by_model: set[str] = set()

    async def changed(self, version: ModelVersion) -> set[str]:
        source = self[version].source
        return differences(source.files, await asyncio.to_thread(fingerprint, source.spec)) - self._written_by_model

    def would_run_alike(self, one: VersionSource, other: VersionSource) -> bool:
        """Settings are compared by `repr`, since they may hold NaN."""
        has_same_files = differences(one.files, other.files) <= self._written_by_model
        return has_same_files and repr((one.spec, one.site.settings)) == repr((other.spec, other.site.settings))

    async def require_consistent(self, version: ModelVersion) -> None:
        """Raise `LoadError` if a worker that has just loaded may have read a mixture of old and new files."""
        if self[version].uses_copy:
            return
        changed = await self.changed(version)
        if critical := sorted(name for name in changed if is_code_or_weights(name, version.spec)):
            raise LoadError(f"{critical[0].partition('/')[2]} changed while the model was loading")
        # Without this, a model that writes into its own folder while loading would be reloaded forever.
        if not version.supervisors[0].load_attempted.is_set() and not version.scheduler.workers:
            self._written_by_model |= changed & self._changed_in_last_load
            self._changed_in_last_load = changed

    def drop_copies(self) -> None:
        """Release the last good copies, once the server has stopped."""
        for files in self.values():
            files.copy = None
