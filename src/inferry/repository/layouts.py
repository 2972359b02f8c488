"""The extension point for model folders that follow another server's layout."""

import abc
import dataclasses
import functools
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from inferry.core.settings import ModelSpec

#: The layouts that are tried, in this order, before Inferry's own.
LAYOUTS = (
    "inferry.compat.mlserver.layout:MLServerLayout",
    "inferry.compat.mlflow.layout:MLflowLayout",
    "inferry.compat.triton.layout:TritonLayout",
)


class Identity(NamedTuple):
    """The name that a folder's configuration gives to its model, and any label that it gives to the version."""

    name: str
    version: str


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
    #: Whether `config_file` describes all the numbered folders beside it, and not one version.
    configures_versions = False
    #: Whether a repository's subfolders are searched for folders that have `config_file`.
    is_nested = False

    def identify(self, folder: Path) -> Identity | None:
        """Return what `config_file` in `folder` declares. With `None`, the model is named after its folder."""
        return None

    def allows_empty_versions(self, folder: Path) -> bool:
        """Return whether the model in `folder`, which has `config_file`, needs no files in its version folders."""
        return False

    def served_versions(self, folder: Path, versions: list[str], override: Override | None) -> list[str] | None:
        """Return which of `versions` `read` would choose, or `None` if no configuration in `folder` decides that.

        This is for a model in object storage. `folder` has only the files with the suffix of `config_file`.
        """
        return None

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
