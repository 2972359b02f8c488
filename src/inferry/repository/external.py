"""The extension point for models that are not one file or folder on disk, and not a prefix in object storage."""

import abc
import pkgutil
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

from inferry.core.settings import ModelSpec
from inferry.repository.layouts import Layout, Override
from inferry.storage.cache import Cache, Lease

#: By the prefix of an address, the function that takes the address and a `CacheFactory`, and returns its model.
_OPENERS = {
    "hf://": "inferry.repository.hub:open_address",
    **dict.fromkeys(("models:/", "runs:/"), "inferry.compat.mlflow.registry:open_address"),
}
CacheFactory = Callable[[], Cache]


class ExternalModel(abc.ABC):
    """A model as it was last found. Two objects are equal if they have the same versions with the same content.

    `str` gives the model's address. The methods block, and may be called from any thread.
    """

    name: str
    #: Whether looking for changes takes a request to another server, so that `--watch` does it less often.
    is_remote: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def versions(self) -> list[str]:
        """The version numbers, highest first."""

    @abc.abstractmethod
    def read(
        self, version: str, layouts: Sequence[Layout], override: Override | None
    ) -> Sequence[tuple[ModelSpec, Lease | None]]:
        """Read one of `versions` or, if `version` is empty, all that are to be served, highest first."""

    def refreshed(self) -> Self:
        """Return the model that the address names now. If that cannot be found out, log why and return this one."""
        return self

    def close(self) -> None:  # noqa: B027
        """Cancel the requests that are under way."""


def is_address(path: object) -> bool:
    return isinstance(path, str) and path.startswith(tuple(_OPENERS))


def open_address(address: str, cache: CacheFactory) -> ExternalModel:
    """Raises `LoadError` if the address is malformed or names no model."""
    [opener] = (name for prefix, name in _OPENERS.items() if address.startswith(prefix))
    model: ExternalModel = pkgutil.resolve_name(opener)(address, cache)
    return model
