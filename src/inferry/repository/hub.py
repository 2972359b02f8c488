"""Models named as `hf://ORG/NAME[@REVISION][?task=TASK&dtype=DTYPE]`."""

import re
from urllib.parse import parse_qsl

from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec, Settings

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<model>(?:\w[\w.-]*/)?(?P<name>\w[\w.-]*))(?:@(?P<revision>[\w./-]+))?(?:\?(?P<query>.*))?")
#: The load includes the download.
_LOAD_TIMEOUT_S = 24 * 3600


def hub_spec(address: str) -> ModelSpec:
    if not (match := _ADDRESS.fullmatch(address.removeprefix(SCHEME).rstrip("/"))):
        raise LoadError(f"expected hf://ORG/NAME, or hf://ORG/NAME@REVISION, got {show(address)}")
    own = {**dict(parse_qsl(match["query"] or "")), "model": match["model"]}
    if match["revision"]:
        own["revision"] = match["revision"]
    return ModelSpec(
        match["name"], "1", "hf", "", None, Settings(load_timeout_s=_LOAD_TIMEOUT_S, settings=own), is_folder=True
    )
