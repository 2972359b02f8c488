"""Parses the addresses of Hugging Face models: `hf://ORG/NAME[@REVISION][?task=TASK&dtype=DTYPE]`."""

import dataclasses
import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec, Settings
from inferry.repository.external import CacheFactory, ExternalModel
from inferry.repository.layouts import Layout, Override

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<model>(?:\w[\w.-]*/)?(?P<name>\w[\w.-]*))(?:@(?P<revision>[\w./-]+))?(?:\?(?P<query>.*))?")
#: The timeout is long because loading includes the download.
_LOAD_TIMEOUT_S = 24 * 3600


@dataclasses.dataclass(frozen=True)
class HubModel(ExternalModel):
    """A model on the Hugging Face Hub. Its worker downloads it."""

    name: str
    address: str
    spec: ModelSpec

    @property
    def versions(self) -> list[str]:
        return [self.spec.version]

    def read(self, version: str, layouts: Sequence[Layout], override: Override | None) -> list[tuple[ModelSpec, None]]:
        return [(self.spec, None)]

    def __str__(self) -> str:
        return self.address


def open_address(address: str, cache: CacheFactory) -> HubModel:
    if not (match := _ADDRESS.fullmatch(address.removeprefix(SCHEME).rstrip("/"))):
        raise LoadError(f"expected hf://ORG/NAME, or hf://ORG/NAME@REVISION, got {show(address)}")
    options = {**dict(parse_qsl(match["query"] or "")), "model": match["model"]}
    if match["revision"]:
        options["revision"] = match["revision"]
    settings = Settings(load_timeout_s=_LOAD_TIMEOUT_S, settings=options)
    return HubModel(match["name"], address, ModelSpec(match["name"], "1", "hf", "", None, settings, is_folder=True))
