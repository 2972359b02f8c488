"""Parses the addresses of Hugging Face models: `hf://ORG/NAME[@REVISION][?task=TASK&dtype=DTYPE]`."""

import re
from urllib.parse import parse_qsl

from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec, Settings

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<model>(?:\w[\w.-]*/)?(?P<name>\w[\w.-]*))(?:@(?P<revision>[\w./-]+))?(?:\?(?P<query>.*))?")
#: The timeout is long because loading includes the download.
_LOAD_TIMEOUT_S = 24 * 3600


def hub_spec(address: str) -> ModelSpec:
    if not (match := _ADDRESS.fullmatch(address.removeprefix(SCHEME).rstrip("/"))):
        raise LoadError(f"expected hf://ORG/NAME, or hf://ORG/NAME@REVISION, got {show(address)}")
    options = {**dict(parse_qsl(match["query"] or "")), "model": match["model"]}
    if match["revision"]:
        options["revision"] = match["revision"]
    settings = Settings(load_timeout_s=_LOAD_TIMEOUT_S, settings=options)
    return ModelSpec(match["name"], "1", "hf", "", None, settings, is_folder=True)
