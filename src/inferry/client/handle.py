"""The model handle: what `server.model(name)` returns."""

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from inferry.client.arguments import name_inputs, to_arrays, to_option, to_tensors
from inferry.core.errors import InvalidInput, show
from inferry.core.request import Request, Response
from inferry.core.signature import Signature
from inferry.core.tensors import Array

_Pending = TypeVar("_Pending", concurrent.futures.Future[Response], asyncio.Future[Response])
_NOTHING: Any = object()


@dataclasses.dataclass(frozen=True)
class InferResponse:
    model_name: str
    model_version: str
    id: str
    #: Text comes as `str` and a structured value as what its JSON reads as, both in object arrays.
    outputs: dict[str, Array]


class _Responses(Generic[_Pending]):
    def __init__(self, pending: _Pending) -> None:
        self._pending: _Pending | None = pending

    def close(self) -> None:
        """Withdraw the request, if it has not been answered."""
        if self._pending is not None:
            self._pending.cancel()
            self._pending = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Responses(_Responses[concurrent.futures.Future[Response]]):
    """The responses to one request."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferResponse:
        if self._pending is None:
            raise StopIteration
        with self:
            return _convert(self._pending.result())


class AsyncResponses(_Responses[asyncio.Future[Response]]):
    """The responses to one request."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> InferResponse:
        if self._pending is None:
            raise StopAsyncIteration
        with self:
            return _convert(await self._pending)


class _Handle(Generic[_Pending]):
    """Knows a model only through two functions: one that describes it, and one that sends it a request."""

    def __init__(
        self, name: str, signature: Callable[[dict[str, Any]], Signature], send: Callable[[Request], _Pending]
    ) -> None:
        self.name = name
        self._signature = signature
        self._send: Callable[[Request], _Pending] = send

    def __repr__(self) -> str:
        return f"<inferry model {self.name!r}>"

    def _infer(self, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str) -> _Pending:
        values = {name: to_option(value) for name, value in (parameters or {}).items()}
        signature = self._signature(values)
        named = inputs if isinstance(inputs, Mapping) else name_inputs(signature, inputs)
        wanted = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        return self._send(Request(to_tensors(signature, named), values, wanted, id))

    def _predict(self, value: Any, keywords: dict[str, Any]) -> _Pending:
        signature = self._signature({})
        options = {option.name: keywords.pop(option.name) for option in signature.options if option.name in keywords}
        unnamed = {} if value is _NOTHING else name_inputs(signature, value)
        if twice := unnamed.keys() & keywords.keys():
            raise InvalidInput(f"input {show(min(twice))}: expected it once, got it twice")
        return self._infer(unnamed | keywords, options, (), "")


class ModelHandle(_Handle[concurrent.futures.Future[Response]]):
    """Calls one model. It may be shared by threads, whose requests then share batches."""

    def predict(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> dict[str, Array]:
        """Run the model and return its outputs by name.

        Inputs are arrays, lists or single values. A DataFrame, or a model's only input, needs no name.
        """
        return next(Responses(self._predict(value, inputs_and_options))).outputs

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> Responses:
        """Send a request at once, and return an iterator of its responses."""
        return Responses(self._infer(inputs, parameters, outputs, id))


class AsyncModelHandle(_Handle[asyncio.Future[Response]]):
    """`ModelHandle` for asyncio."""

    async def predict(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> dict[str, Array]:
        return (await anext(AsyncResponses(self._predict(value, inputs_and_options)))).outputs

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> AsyncResponses:
        """A plain call, not awaited. Read its result with `async for`."""
        return AsyncResponses(self._infer(inputs, parameters, outputs, id))


def _convert(response: Response) -> InferResponse:
    return InferResponse(response.model, response.version, response.id, to_arrays(response.outputs))
