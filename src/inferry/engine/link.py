"""The `core.link.Link` to a model of this engine, for the embedded server and for other models."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from inferry.core.link import Served
from inferry.core.request import Request, Response
from inferry.engine.stream import Single, Stream

if TYPE_CHECKING:
    from inferry.engine.version import ModelVersion


class EngineLink:
    """`find` gives the version that serves the model now. `served` alone may be read from any thread."""

    def __init__(self, find: Callable[[], "ModelVersion"], version: str) -> None:
        self._find = find
        self._version = version

    @property
    def served(self) -> Served:
        return self._find().served

    async def describe(self) -> Served:
        await self._find().wait_until_tried()
        return self.served

    async def call(self, request: Request) -> Response:
        request.version = self._version
        if request.deadline is None:
            return await self._find().submit(request)
        response = await Single(self._find().submit(request), request.deadline).receive()
        assert response is not None
        return response

    async def open(self, request: Request) -> Stream | Single:
        request.version = self._version
        if self._find().description.kind_of(request.parameters) == "predict":
            return Single(self._find().submit(request), request.deadline)
        return await self._find().open(request)
