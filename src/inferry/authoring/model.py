"""The base class of a model that has state."""

from collections.abc import Awaitable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any


class Model:
    """A model with state. Subclass it once in `model.py` and give it `predict`, `generate` or `stream`.

    The server creates one instance in each worker, with no arguments, sets the attributes below, and calls `load`.
    No two calls of synchronous methods run at the same time. Calls of async methods overlap, on one event loop.
    """

    #: The folder of this version's files.
    directory: Path = Path()
    #: The `[settings]` table of `inferry.toml`.
    settings: Mapping[str, Any] = MappingProxyType({})
    #: Where this worker should compute: "cpu", "mps" or "cuda:0" and the like.
    device: str = "cpu"

    def load(self) -> Awaitable[None] | None:
        """Read weights and do other costly set-up. The model is not ready until this returns."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Release what `load` acquired. The server calls this after the last request, unless the worker is killed."""
        return None
