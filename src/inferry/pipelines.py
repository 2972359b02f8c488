"""Handles for use inside a model, with which it calls the others of its server."""

from inferry.client.handle import AsyncModelHandle, ModelHandle
from inferry.workers.errands import ErrandLink


def model(name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0) -> ModelHandle:
    """A handle to another model. Its calls share that model's batches, and end with the request they are made for."""
    return ModelHandle(name, ErrandLink(name, str(version), blocking=True), timeout, priority)


def async_model(
    name: str, *, version: str | int = "", timeout: float | None = None, priority: int = 0
) -> AsyncModelHandle:
    """`model`, for async methods."""
    return AsyncModelHandle(name, ErrandLink(name, str(version), blocking=False), timeout, priority)
