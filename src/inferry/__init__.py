"""Inferry, a model inference server.

The names in `__all__` are the public interface. Every module below this one is private.
"""

import importlib
from typing import TYPE_CHECKING

from inferry.authoring.markers import Columns, Tensor, batched
from inferry.authoring.model import Model
from inferry.core.about import __version__
from inferry.core.concepts import Concept, Region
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
from inferry.core.media import Audio, Image, Video

if TYPE_CHECKING:
    from inferry.client.client import AsyncClient, Client
    from inferry.client.handle import AsyncModelHandle, ModelHandle
    from inferry.client.jobs import AsyncJob, Job
    from inferry.client.plugins import BasicAuth, BearerAuth
    from inferry.pipelines import async_model, model
    from inferry.server import AsyncServer, Server

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncModelHandle",
    "AsyncServer",
    "Audio",
    "BasicAuth",
    "BearerAuth",
    "Client",
    "Columns",
    "Concept",
    "Conflict",
    "DeadlineExceeded",
    "Error",
    "Forbidden",
    "Image",
    "InvalidInput",
    "Job",
    "LoadError",
    "Model",
    "ModelError",
    "ModelHandle",
    "NotFound",
    "Region",
    "Server",
    "Tensor",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "Video",
    "__version__",
    "async_model",
    "batched",
    "model",
]
#: These names are imported on first use, because every worker imports this package and few workers need them.
_LAZY_IMPORTS = {
    **dict.fromkeys(("Server", "AsyncServer"), "server"),
    **dict.fromkeys(("Client", "AsyncClient"), "client.client"),
    **dict.fromkeys(("ModelHandle", "AsyncModelHandle"), "client.handle"),
    **dict.fromkeys(("Job", "AsyncJob"), "client.jobs"),
    **dict.fromkeys(("BasicAuth", "BearerAuth"), "client.plugins"),
    **dict.fromkeys(("model", "async_model"), "pipelines"),
}


def __getattr__(name: str) -> object:
    if name in _LAZY_IMPORTS:
        return getattr(importlib.import_module(f"inferry.{_LAZY_IMPORTS[name]}"), name)
    raise AttributeError(f"module 'inferry' has no attribute {name!r}")
