"""Models that an MLflow URI names: `models:/NAME/VERSION`, `models:/NAME@ALIAS`, `models:/ID` and `runs:/ID/PATH`."""

import dataclasses
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Self

from msgspec.structs import replace

from inferry.compat.mlflow.registry_client import Listing, RegistryClient
from inferry.core.errors import LoadError, show
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.repository import discovery
from inferry.repository.external import CacheFactory, ExternalModel
from inferry.repository.layouts import Layout, Override
from inferry.storage.cache import Cache, Lease
from inferry.storage.objects import ObjectInfo

_URI = re.compile(r"models:/[^/@]+(?:/[^/@]+|@[\w-]+)?|runs:/[^/]+/.+")
#: Any other URI of a registered model names an alias or a stage, which may move to another version.
_FIXED_URI = re.compile(r"models:/[^/@]+(/\d+)?|runs:/.*")


class _Registry:
    """One URI and the client that resolves it. This is the store that the cache downloads the model's files from."""

    def __init__(self, uri: str, cache: Cache) -> None:
        self.key, self.cache, self.client = uri, cache, RegistryClient()
        self.identity = "mlflow"
        self.last_error = ""

    def download(self, info: ObjectInfo, file: IO[bytes], is_cancelled: Callable[[], bool]) -> None:
        source, _, path = info.key.partition("\n")
        scratch = tempfile.TemporaryDirectory(dir=Path(file.name).parent)
        with scratch as folder, self.client.download(source, path, folder).open("rb") as downloaded:
            shutil.copyfileobj(downloaded, file)

    def __str__(self) -> str:
        return self.key


@dataclasses.dataclass(frozen=True)
class RegistryModel(ExternalModel):
    """The version that a URI named when it was last resolved. A registered model keeps its name and version number."""

    is_remote = True

    name: str
    listing: Listing
    registry: _Registry

    @property
    def versions(self) -> list[str]:
        return [self.listing.version]

    def read(self, version: str, layouts: Sequence[Layout], override: Override | None) -> list[tuple[ModelSpec, Lease]]:
        listing = self.listing
        # The `MLmodel` file has a unique id, so it tells these files from others that were once at the same source.
        etag = hashlib.sha256(listing.mlmodel.encode()).hexdigest()
        files = {
            f"{self.name}/{path}": ObjectInfo(f"{listing.source}\n{path}", size, etag, 0)
            for path, size in listing.sizes.items()
        }
        lease = self.registry.cache.fetch(self.registry, self.registry, files)
        try:
            [spec, *_] = discovery.read_versions(self.name, lease.folder / self.name, "", layouts, override)
        except LoadError as error:
            raise type(error)(str(error).replace(str(lease.folder / self.name), str(self))) from None
        return [(replace(spec, version=listing.version), lease)]

    def refreshed(self) -> Self:
        registry = self.registry
        if _FIXED_URI.fullmatch(registry.key):
            return self
        try:
            listing = registry.client.resolve(registry.key, self.listing)
        except LoadError as error:
            if registry.last_error != str(error):
                logger.error("%s; the model serves on as it is", error)
            registry.last_error = str(error)
            return self
        registry.last_error = ""
        return dataclasses.replace(self, listing=listing)

    def close(self) -> None:
        self.registry.client.close()

    def __str__(self) -> str:
        return str(self.registry)


def open_address(address: str, cache: CacheFactory) -> RegistryModel:
    if not _URI.fullmatch(uri := address.rstrip("/")):
        raise LoadError(f"expected models:/NAME/VERSION, models:/NAME@ALIAS or runs:/ID/PATH, got {show(address)}")
    registry = _Registry(uri, cache())
    listing = registry.client.resolve(uri, None)
    return RegistryModel(listing.name, listing, registry)
