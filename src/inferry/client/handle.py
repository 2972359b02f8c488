"""The model handle. It is the same for a model that is embedded, remote, or beside the one that calls it."""

import dataclasses
import time
import uuid
from collections.abc import AsyncIterable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from msgspec.structs import replace

from inferry.client.arguments import name_inputs, to_arrays, to_option, to_tensors
from inferry.client.config import ModelConfig, model_config
from inferry.client.jobs import AsyncJob, Job
from inferry.client.responses import AsyncResponses, Opened, Pieces, Responses
from inferry.core.backend import JobBackend, ModelBackend, ModelInfo, run_sync
from inferry.core.binding import fit
from inferry.core.errors import InvalidInput, Unavailable, Unsupported, show
from inferry.core.jobs import check_job_id
from inferry.core.request import Request, Response
from inferry.core.signature import Signature
from inferry.core.tensors import Array

_NOTHING: Any = object()
#: Three years. Timers and the wire overflow on much more, infinity above all.
_FOREVER_S = 10**8 - 1
#: Chooses a method of the model, and makes the request for it.
_Build: TypeAlias = Callable[[ModelInfo], tuple[Signature, Request]]


@dataclasses.dataclass(frozen=True)
class InferResponse:
    model_name: str
    model_version: str
    id: str
    #: Text comes as `str` and a structured value as what its JSON reads as, both in object arrays.
    outputs: dict[str, Array]


class _Handle:
    def __init__(self, name: str, link: ModelBackend, timeout: float | None, priority: int) -> None:
        self.name = name
        self._link = link
        self._timeout = None if timeout is not None and timeout >= _FOREVER_S else timeout
        self._controls = {"priority": priority} if priority else {}

    def __repr__(self) -> str:
        return f"<inferry model {self.name!r}>"

    async def _served(self) -> ModelInfo:
        return self._link.cached_info or await self._link.describe()

    async def _predict(self, value: Any, keywords: dict[str, Any]) -> dict[str, Array]:
        served = await self._served()
        signature = served.description.choose(None, streamed=False)
        return to_arrays((await self._link.call(self._from_keywords(served, signature, value, keywords))).outputs)

    def _generate(self, value: Any, keywords: dict[str, Any]) -> Coroutine[Any, Any, Opened]:
        def build(served: ModelInfo) -> tuple[Signature, Request]:
            signature = served.description.choose(None, streamed=True)
            return signature, self._from_keywords(served, signature, value, keywords)

        return self._open(build, fed=False)

    def _stream(self, pieces: Any, keywords: dict[str, Any]) -> Coroutine[Any, Any, Opened]:
        if isinstance(pieces, str | bytes | Mapping) or not isinstance(pieces, Iterable | AsyncIterable):
            raise TypeError(f"stream takes an iterable of pieces, not one {type(pieces).__name__}")

        def build(served: ModelInfo) -> tuple[Signature, Request]:
            if (signature := served.description.of_kind("stream")) is None:
                raise Unsupported(f"model {show(self.name)} has no stream method")
            return signature, self._from_keywords(served, signature, _NOTHING, keywords)

        return self._open(build, fed=True)

    def _infer(
        self, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str
    ) -> Coroutine[Any, Any, Opened]:
        return self._open(lambda served: self._general(served, inputs, parameters, outputs, id), fed=False)

    async def _submit(self, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str) -> str:
        _, request = self._general(await self._served(), inputs, parameters, outputs, "")
        return (await self._job_link().put_job(check_job_id(id or uuid.uuid4().hex), request)).id

    def _job_link(self) -> JobBackend:
        if not isinstance(self._link, JobBackend):
            raise Unsupported("a model cannot hand in jobs through inferry.model(); use a Client")
        return self._link

    def _general(
        self, served: ModelInfo, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str
    ) -> tuple[Signature, Request]:
        named = served.native and parameters and "method" in parameters
        signature = served.description.choose(parameters, streamed=True) if named else served.description.main
        columns = inputs if isinstance(inputs, Mapping) else name_inputs(signature, inputs)
        request = self._request(served, signature, columns, parameters or {})
        request.outputs, request.id = (outputs,) if isinstance(outputs, str) else tuple(outputs), id
        return signature, request

    def _open(self, build: _Build, *, fed: bool) -> Coroutine[Any, Any, Opened]:
        # The inputs are read now if they can be, before the caller has a chance to change them.
        built = None if (known := self._link.cached_info) is None else build(known)

        async def opening() -> Opened:
            signature, request = built or build(await self._served())
            flow = await self._link.open(request)
            if signature.streamed is not None and not fed:
                await flow.send(None)
            return flow, lambda piece: _piece(signature, piece)

        return opening()

    def _from_keywords(self, served: ModelInfo, signature: Signature, value: Any, keywords: dict[str, Any]) -> Request:
        options = {option.name: keywords.pop(option.name) for option in signature.options if option.name in keywords}
        if (
            "outputs" in keywords
            and not signature.open_inputs
            and all(f.name != "outputs" for f in signature.all_inputs)
        ):
            raise InvalidInput("keywords are inputs and options; to choose outputs, call infer(inputs, outputs=[...])")
        if value is not _NOTHING:
            unnamed = name_inputs(signature, value)
            if twice := unnamed.keys() & keywords.keys():
                raise InvalidInput(f"input {show(min(twice))}: expected it once, got it twice")
            keywords |= unnamed
        return self._request(served, signature, keywords, options)

    def _request(
        self, served: ModelInfo, signature: Signature, inputs: Mapping[str, Any], parameters: Mapping[str, Any]
    ) -> Request:
        tensors = to_tensors(signature, inputs)
        if not served.native:
            fields = {field.name: field for field in signature.inputs}
            tensors = {name: fit(tensor, fields.get(name)) for name, tensor in tensors.items()}
        values = self._controls | {name: to_option(name, value) for name, value in parameters.items()}
        if signature.name != "predict" and served.native:
            values["method"] = signature.name
        return Request(tensors, values, deadline=None if self._timeout is None else time.monotonic() + self._timeout)


class ModelHandle(_Handle):
    """Calls one model. Threads may share it, and their requests then share batches.

    Inputs are arrays, lists or single values. A DataFrame, or a model's only input, needs no name.
    """

    @property
    def config(self) -> ModelConfig:
        return model_config(self.name, run_sync(self._served()))

    def predict(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> dict[str, Array]:
        """Run the model and return its outputs by name."""
        return run_sync(self._predict(value, inputs_and_options))

    def generate(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> Responses[dict[str, Array]]:
        """The outputs of each chunk, as it comes. A model with only `predict` gives one."""
        return Responses(self._generate(value, inputs_and_options), _outputs, None)

    def stream(self, pieces: Iterable[Any], /, **inputs_and_options: Any) -> Responses[dict[str, Array]]:
        """Feed the model's `stream` method, from a thread, while reading its chunks. The keywords go once, first."""
        if isinstance(pieces, AsyncIterable) and not isinstance(pieces, Iterable):
            raise TypeError("only an async handle can stream from an async iterable")
        return Responses(self._stream(pieces, inputs_and_options), _outputs, pieces)

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> Responses[InferResponse]:
        """The general form, for any model. It sends the request at once, and returns an iterator of its responses."""
        return Responses(self._infer(inputs, parameters, outputs, id), _response, None)

    def submit(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> Job:
        """`infer` as a job, which is on the server's disk when this returns. With the same `id` it is the same job."""
        return self.job(run_sync(self._submit(inputs, parameters, outputs, id)))

    def job(self, id: str) -> Job:
        """A job that was handed in earlier."""
        return Job(self._job_link(), id)


class AsyncModelHandle(_Handle):
    """`ModelHandle` for asyncio. `predict` and `submit` are awaited; the other calls are read with `async for`."""

    @property
    def config(self) -> ModelConfig:
        if (served := self._link.cached_info) is None:
            raise Unavailable(f"the description of model {show(self.name)} has not been read yet; await the handle")
        return model_config(self.name, served)

    def __await__(self) -> Generator[Any, None, Self]:
        """Read the model's description now, and not at the first call."""
        yield from self._served().__await__()
        return self

    async def predict(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> dict[str, Array]:
        return await self._predict(value, inputs_and_options)

    def generate(self, value: Any = _NOTHING, /, **inputs_and_options: Any) -> AsyncResponses[dict[str, Array]]:
        return AsyncResponses(self._generate(value, inputs_and_options), _outputs, None)

    def stream(self, pieces: Pieces, /, **inputs_and_options: Any) -> AsyncResponses[dict[str, Array]]:
        return AsyncResponses(self._stream(pieces, inputs_and_options), _outputs, pieces)

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> AsyncResponses[InferResponse]:
        return AsyncResponses(self._infer(inputs, parameters, outputs, id), _response, None)

    async def submit(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> AsyncJob:
        return self.job(await self._submit(inputs, parameters, outputs, id))

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(self._job_link(), id)


def served_by(handle: ModelHandle) -> ModelInfo:
    """The whole description, of which `config` is a summary."""
    return run_sync(handle._served())


async def described(handle: AsyncModelHandle) -> ModelInfo:
    return await handle._served()


def _piece(signature: Signature, piece: Any) -> Request:
    """A piece of a stream's input is its value, or a dict of that under the input's name."""
    assert signature.streamed is not None
    name = signature.streamed.name
    named = isinstance(piece, Mapping) and (
        piece.keys() == {name} if signature.streamed.kind == "json" else bool(piece)
    )
    return Request(to_tensors(replace(signature, inputs=()), piece if named else {name: piece}))


def _outputs(response: Response) -> dict[str, Array]:
    return to_arrays(response.outputs)


def _response(response: Response) -> InferResponse:
    return InferResponse(response.model, response.version, response.id, to_arrays(response.outputs))
