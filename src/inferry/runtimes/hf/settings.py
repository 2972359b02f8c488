"""The `[settings]` of a Hugging Face model, which are also the query of an `hf://` address."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from inferry.core.errors import LoadError, show, suggest


class HubSettings(msgspec.Struct, frozen=True):
    """What to load, and how."""

    model: str | None = None
    revision: str | None = None
    task: str | None = None
    #: `None` chooses a dtype for the device.
    dtype: Literal["auto", "float32", "float16", "bfloat16", "float64"] | None = None
    #: The default of the option `truncate`, for a model that embeds, ranks or generates.
    truncate: bool = False
    #: How to embed with a model that has no list of sentence-transformers modules.
    pooling: Literal["mean", "cls", "lasttoken"] | None = None
    normalize: bool = False
    #: The most tokens whose keys and values a generating model keeps, for all of its requests together.
    cache_tokens: Annotated[int, msgspec.Meta(ge=256, le=2**30)] = 16_384


def read_settings(given: Mapping[str, Any]) -> HubSettings:
    for key in given.keys() - HubSettings.__struct_fields__:
        raise LoadError(f"unknown setting {show(key)}; {suggest(key, HubSettings.__struct_fields__)}")
    try:
        return msgspec.convert(given, HubSettings, strict=False)  # A query has only text.
    except msgspec.ValidationError as error:
        raise LoadError(f"[settings]: {error}") from None
