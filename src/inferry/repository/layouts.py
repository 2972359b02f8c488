"""The extension point for model folders that follow another server's layout."""

import abc
import dataclasses
import functools
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path

from inferry.core.settings import ModelSpec

#: The layouts that are tried, in this order, before Inferry's own.
LAYOUTS = ("inferry.compat.triton.layout:TritonLayout",)


@dataclasses.dataclass(eq=False)
class Override:
    """A configuration that a client has supplied in place of a model's own, perhaps with a folder of files."""

    config: str
    folder: Path | None = None


class Layout(abc.ABC):
    """Recognises and reads one kind of model folder. Its methods may be called from any thread."""

    #: A folder that has a file of this name is a model.
    config_file: str
    #: A numbered folder that has a file with one of these names is a version, even without `config_file`.
    model_files: Collection[str] = ()

    @abc.abstractmethod
    def allows_empty_versions(self, folder: Path) -> bool:
        """Return whether the model in `folder`, which has `config_file`, needs no files in its version folders."""

    @abc.abstractmethod
    def served_versions(self, folder: Path, versions: list[str], override: Override | None) -> list[str] | None:
        """Return which of `versions` `read` would choose, or `None` if no configuration in `folder` decides that.

        This is for a model in object storage. `folder` has only the files with the suffix of `config_file`.
        """

    @abc.abstractmethod
    def read(
        self, name: str, folder: Path, directories: Mapping[str, Path], version: str, override: Override | None
    ) -> list[ModelSpec] | None:
        """Return the specs to serve, highest version first, or `None` if the folder does not have this layout.

        `directories` are the versions on disk, highest first. An empty `version` leaves the choice to the layout.
        """


@functools.cache
def default_layouts() -> tuple[Layout, ...]:
    return tuple(pkgutil.resolve_name(name)() for name in LAYOUTS)
