"""Inferry, a model inference server.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from typing import TYPE_CHECKING

from inferry.authoring.markers import Columns, Tensor, batched
from inferry.authoring.model import Model
from inferry.core.about import __version__
from inferry.core.errors import (
    Conflict,
    DeadlineExceeded,
    Error,
    Forbidden,
    InvalidInput,
    LoadError,
    ModelError,
    NotFound,
    TooLarge,
    Unauthenticated,
    Unavailable,
    Unsupported,
)

if TYPE_CHECKING:
    from inferry.server import AsyncServer, Server

__all__ = [
    "AsyncServer",
    "Columns",
    "Conflict",
    "DeadlineExceeded",
    "Error",
    "Forbidden",
    "InvalidInput",
    "LoadError",
    "Model",
    "ModelError",
    "NotFound",
    "Server",
    "Tensor",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "__version__",
    "batched",
]


def __getattr__(name: str) -> object:
    # Every worker imports this package, and none of them needs the server.
    if name in ("Server", "AsyncServer"):
        from inferry import server

        return getattr(server, name)
    raise AttributeError(f"module 'inferry' has no attribute {name!r}")
