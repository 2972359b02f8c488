"""An index of a folder of models, with which finding one model takes the same time however many there are.

The index records only which entries a name may refer to. Whether an entry is a model is decided at each look-up, since
files can change inside an entry without any change to the folder.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError
from inferry.repository import discovery

#: File systems round timestamps, so a folder that changed this recently may change again and keep its timestamp.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class _Listing(NamedTuple):
    """The names of a folder's entries, by the name that each would have as a model."""

    #: The folder's identity and timestamp, or `None` if a later change might not show in them.
    stamp: tuple[int, int, int] | None
    entries: dict[str, list[str]]


class FolderIndex:
    """The models in one folder. Its methods may be called from any thread."""

    def __init__(self, folder: Path, *, only_folders: bool = False) -> None:
        self.folder = folder
        #: Whether a model must be a folder, and cannot be a single file.
        self.only_folders = only_folders
        self._listing = _Listing(None, {})
        #: As of the last scan, the models whose names do not follow from the names of the folder's entries.
        self._declared: dict[str, list[Path]] = {}

    def scan(self, on_skip: Callable[[str], None] = lambda _: None) -> list[Path]:
        """Return all the models. `on_skip` is told why an entry that looks like a model is not one."""
        try:
            models = list(discovery.models_in(self.folder, on_skip, only_folders=self.only_folders))
        except OSError as error:
            raise self._unreadable(error) from None
        declared = defaultdict(list)
        for path in models:
            if (identity := discovery.declared_identity(path)) and path != self.folder / identity.name:
                declared[identity.name].append(path)
        self._declared = dict(declared)
        return models

    def find(self, name: str) -> list[Path]:
        """Return the models that have this name. The name is only looked up, and is never made into a path."""
        try:
            entries = [self.folder / each for each in self._current_listing().entries.get(name, ())]
            entries += filter(os.path.isdir, self._declared.get(name, ()))
            models = discovery.models_among(entries, lambda _: None, only_folders=self.only_folders)
            return [path for path in models if discovery.name_of(path) == name]
        except OSError as error:
            raise self._unreadable(error) from None

    def possible_names(self) -> list[str]:
        """Return the names of the models, and perhaps others, without reading any entry."""
        return [*self._listing.entries, *self._declared]

    def _current_listing(self) -> _Listing:
        status, listing = self.folder.stat(), self._listing
        if (stamp := (status.st_dev, status.st_ino, status.st_ctime_ns)) == listing.stamp:
            return listing
        is_settled = time.time_ns() - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS
        entries = defaultdict(list)
        for entry in discovery.entry_names(self.folder):
            for name in {entry, os.path.splitext(entry)[0]}:  # noqa: PTH122
                entries[name].append(entry)
        self._listing = listing = _Listing(stamp if is_settled else None, dict(entries))
        return listing

    def _unreadable(self, error: OSError) -> LoadError:
        return LoadError(f"cannot read {self.folder}: {error.strerror}")
