"""The base class of a model that has state."""

from collections.abc import Awaitable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any


class Model:
    """A model with state. Subclass it once in `model.py` and give it a `predict` method.

    The server makes one instance in each worker, with no arguments, sets the attributes below, and
    calls `load`. It then calls the model from one thread. Any method may be `async`.
    """

    #: The folder of this version's files.
    directory: Path = Path()
    #: The `[settings]` table of `inferry.toml`.
    settings: Mapping[str, Any] = MappingProxyType({})
    #: Where this worker should compute.
    device: str = "cpu"

    def load(self) -> Awaitable[None] | None:
        """Read weights and do other costly set-up. The model is not ready until this returns."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Release what `load` took. Called after the last request, unless the worker is killed."""
        return None
