"""The `ModelBackend` for a model of this process's own engine. The embedded server and nested calls use it."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from inferry.core.backend import ModelInfo
from inferry.core.request import Request, Response
from inferry.engine.models.on_demand import NotLoaded
from inferry.engine.requests.pending import PendingResponse
from inferry.engine.requests.streams import ResponseStream, SingleResponse


class InferenceEngine(Protocol):
    """The methods of `Engine` that a backend calls."""

    def describe(self, name: str, version: str) -> ModelInfo: ...

    async def acquire(self, name: str, version: str) -> ModelInfo: ...

    def infer(self, name: str, version: str, request: Request) -> PendingResponse: ...

    async def stream(self, name: str, version: str, request: Request) -> ResponseStream | SingleResponse: ...


class EngineBackend:
    """Calls one model of an engine. Only `cached_info` may be used from a thread other than the engine's."""

    def __init__(self, get_engine: Callable[[], InferenceEngine], name: str, version: str) -> None:
        self._get_engine = get_engine
        self._name, self._version = name, version

    @property
    def cached_info(self) -> ModelInfo | None:
        with contextlib.suppress(NotLoaded):
            return self._get_engine().describe(self._name, self._version)
        return None

    async def describe(self) -> ModelInfo:
        return await self._get_engine().acquire(self._name, self._version)

    async def call(self, request: Request) -> Response:
        pending = self._get_engine().infer(self._name, self._version, request)
        response = await (pending if request.deadline is None else SingleResponse(pending, request.deadline).receive())
        assert response is not None
        return response

    async def open(self, request: Request) -> ResponseStream | SingleResponse:
        if (self.cached_info or await self.describe()).description.kind_of(request.parameters) == "predict":
            return SingleResponse(self._get_engine().infer(self._name, self._version, request), request.deadline)
        return await self._get_engine().stream(self._name, self._version, request)
