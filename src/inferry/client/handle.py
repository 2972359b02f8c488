"""The model handle, which is the same for an embedded model, a remote model and a nested call."""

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
from inferry.core.binding import reshape_flat
from inferry.core.errors import InvalidInput, Unavailable, Unsupported, show
from inferry.core.jobs import check_job_id
from inferry.core.request import Request, Response
from inferry.core.signature import Signature
from inferry.core.tensors import Array

_MISSING: Any = object()
#: A timeout of three years or more counts as none. Much larger values overflow timers and the wire format.
_MAX_TIMEOUT_S = 10**8 - 1
#: A function that chooses a method of the model and builds the request for that method.
_Build: TypeAlias = Callable[[ModelInfo], tuple[Signature, Request]]


@dataclasses.dataclass(frozen=True)
class InferResponse:
    """One response of `infer`."""

    model_name: str
    model_version: str
    id: str
    #: Text is returned as `str` and a structured value as its decoded JSON, both in object arrays.
    outputs: dict[str, Array]


class _Handle:
    """The request building that `ModelHandle` and `AsyncModelHandle` share."""

    def __init__(self, name: str, backend: ModelBackend, timeout: float | None, priority: int) -> None:
        self.name = name
        self._backend = backend
        self._timeout = None if timeout is not None and timeout >= _MAX_TIMEOUT_S else timeout
        self._controls = {"priority": priority} if priority else {}

    def __repr__(self) -> str:
        return f"<inferry model {self.name!r}>"

    async def _info(self) -> ModelInfo:
        return self._backend.cached_info or await self._backend.describe()

    async def _predict(self, value: Any, keywords: dict[str, Any]) -> dict[str, Array]:
        info = await self._info()
        signature = info.description.choose(None, streamed=False)
        return to_arrays((await self._backend.call(self._from_keywords(info, signature, value, keywords))).outputs)

    def _generate(self, value: Any, keywords: dict[str, Any]) -> Coroutine[Any, Any, Opened]:
        def build(info: ModelInfo) -> tuple[Signature, Request]:
            signature = info.description.choose(None, streamed=True)
            return signature, self._from_keywords(info, signature, value, keywords)

        return self._open(build, streams_input=False)

    def _stream(self, pieces: Any, keywords: dict[str, Any]) -> Coroutine[Any, Any, Opened]:
        if isinstance(pieces, str | bytes | Mapping) or not isinstance(pieces, Iterable | AsyncIterable):
            raise TypeError(f"stream takes an iterable of pieces, not one {type(pieces).__name__}")

        def build(info: ModelInfo) -> tuple[Signature, Request]:
            if (signature := info.description.of_kind("stream")) is None:
                raise Unsupported(f"model {show(self.name)} has no stream method")
            return signature, self._from_keywords(info, signature, _MISSING, keywords)

        return self._open(build, streams_input=True)

    def _infer(
        self, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str
    ) -> Coroutine[Any, Any, Opened]:
        return self._open(lambda info: self._build_infer(info, inputs, parameters, outputs, id), streams_input=False)

    async def _submit(self, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str) -> str:
        _, request = self._build_infer(await self._info(), inputs, parameters, outputs, "")
        return (await self._job_backend().put_job(check_job_id(id or uuid.uuid4().hex), request)).id

    def _job_backend(self) -> JobBackend:
        if not isinstance(self._backend, JobBackend):
            raise Unsupported("a model cannot hand in jobs through inferry.model(); use a Client")
        return self._backend

    def _build_infer(
        self, info: ModelInfo, inputs: Any, parameters: Mapping[str, Any] | None, outputs: Sequence[str], id: str
    ) -> tuple[Signature, Request]:
        named = info.native and parameters and "method" in parameters
        signature = info.description.choose(parameters, streamed=True) if named else info.description.main
        columns = inputs if isinstance(inputs, Mapping) else name_inputs(signature, inputs)
        request = self._request(info, signature, columns, parameters or {})
        request.outputs, request.id = (outputs,) if isinstance(outputs, str) else tuple(outputs), id
        return signature, request

    def _open(self, build: _Build, *, streams_input: bool) -> Coroutine[Any, Any, Opened]:
        # If the description is known, read the inputs now, before the calling code can change them.
        built = None if (cached := self._backend.cached_info) is None else build(cached)

        async def opening() -> Opened:
            signature, request = built or build(await self._info())
            stream = await self._backend.open(request)
            if signature.streamed is not None and not streams_input:
                await stream.send(None)
            return stream, lambda piece: _piece_request(signature, piece)

        return opening()

    def _from_keywords(self, info: ModelInfo, signature: Signature, value: Any, keywords: dict[str, Any]) -> Request:
        options = {option.name: keywords.pop(option.name) for option in signature.options if option.name in keywords}
        may_be_misused = "outputs" in keywords and not signature.open_inputs
        if may_be_misused and all(field.name != "outputs" for field in signature.all_inputs):
            raise InvalidInput("keywords are inputs and options; to choose outputs, call infer(inputs, outputs=[...])")
        if value is not _MISSING:
            unnamed = name_inputs(signature, value)
            if twice := unnamed.keys() & keywords.keys():
                raise InvalidInput(f"input {show(min(twice))}: expected it once, got it twice")
            keywords |= unnamed
        return self._request(info, signature, keywords, options)

    def _request(
        self, info: ModelInfo, signature: Signature, inputs: Mapping[str, Any], parameters: Mapping[str, Any]
    ) -> Request:
        tensors = to_tensors(signature, inputs)
        if not info.native:
            fields = {field.name: field for field in signature.inputs}
            tensors = {name: reshape_flat(tensor, fields.get(name)) for name, tensor in tensors.items()}
        values = self._controls | {name: to_option(name, value) for name, value in parameters.items()}
        if signature.name != "predict" and info.native:
            values["method"] = signature.name
        return Request(tensors, values, deadline=None if self._timeout is None else time.monotonic() + self._timeout)


class ModelHandle(_Handle):
    """Calls one model. Threads may share a handle, and their requests then share batches.

    Inputs are arrays, lists or single values. A DataFrame, or a model's only input, needs no name.
    """

    @property
    def config(self) -> ModelConfig:
        """The model's name, version, inputs and outputs."""
        return model_config(self.name, run_sync(self._info()))

    def predict(self, value: Any = _MISSING, /, **inputs_and_options: Any) -> dict[str, Array]:
        """Run the model and return its outputs by name."""
        return run_sync(self._predict(value, inputs_and_options))

    def generate(self, value: Any = _MISSING, /, **inputs_and_options: Any) -> Responses[dict[str, Array]]:
        """Iterate over the outputs of each chunk as it arrives. A model with only `predict` yields one chunk."""
        return Responses(self._generate(value, inputs_and_options), _outputs, None)

    def stream(self, pieces: Iterable[Any], /, **inputs_and_options: Any) -> Responses[dict[str, Array]]:
        """Feed the model's `stream` method from a thread, and iterate over its chunks. Keywords are sent first."""
        if isinstance(pieces, AsyncIterable) and not isinstance(pieces, Iterable):
            raise TypeError("only an async handle can stream from an async iterable")
        return Responses(self._stream(pieces, inputs_and_options), _outputs, pieces)

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> Responses[InferResponse]:
        """Send a request to any kind of model immediately, and return an iterator of its responses."""
        return Responses(self._infer(inputs, parameters, outputs, id), _response, None)

    def submit(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> Job:
        """Run `infer` as a job, which is on the server's disk when this returns. The same `id` means the same job."""
        return self.job(run_sync(self._submit(inputs, parameters, outputs, id)))

    def job(self, id: str) -> Job:
        """Return a job that was submitted earlier."""
        return Job(self._job_backend(), id)


class AsyncModelHandle(_Handle):
    """`ModelHandle` for asyncio. `predict` and `submit` are awaited; the other calls are read with `async for`."""

    @property
    def config(self) -> ModelConfig:
        """The model's name, version, inputs and outputs."""
        if (info := self._backend.cached_info) is None:
            raise Unavailable(f"the description of model {show(self.name)} has not been read yet; await the handle")
        return model_config(self.name, info)

    def __await__(self) -> Generator[Any, None, Self]:
        """Read the model's description now instead of at the first call."""
        yield from self._info().__await__()
        return self

    async def predict(self, value: Any = _MISSING, /, **inputs_and_options: Any) -> dict[str, Array]:
        """Like `ModelHandle.predict`."""
        return await self._predict(value, inputs_and_options)

    def generate(self, value: Any = _MISSING, /, **inputs_and_options: Any) -> AsyncResponses[dict[str, Array]]:
        """Like `ModelHandle.generate`."""
        return AsyncResponses(self._generate(value, inputs_and_options), _outputs, None)

    def stream(self, pieces: Pieces, /, **inputs_and_options: Any) -> AsyncResponses[dict[str, Array]]:
        """Like `ModelHandle.stream`."""
        return AsyncResponses(self._stream(pieces, inputs_and_options), _outputs, pieces)

    def infer(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> AsyncResponses[InferResponse]:
        """Like `ModelHandle.infer`."""
        return AsyncResponses(self._infer(inputs, parameters, outputs, id), _response, None)

    async def submit(
        self, inputs: Any, *, parameters: Mapping[str, Any] | None = None, outputs: Sequence[str] = (), id: str = ""
    ) -> AsyncJob:
        """Like `ModelHandle.submit`."""
        return self.job(await self._submit(inputs, parameters, outputs, id))

    def job(self, id: str) -> AsyncJob:
        """Like `ModelHandle.job`."""
        return AsyncJob(self._job_backend(), id)


def model_info(handle: ModelHandle) -> ModelInfo:
    """Return the model's full description, of which `config` is a summary."""
    return run_sync(handle._info())


async def async_model_info(handle: AsyncModelHandle) -> ModelInfo:
    return await handle._info()


def _piece_request(signature: Signature, piece: Any) -> Request:
    """Build the request for one piece of a stream's input: a value, or a dict of the value under the input's name."""
    assert signature.streamed is not None
    name, is_json = signature.streamed.name, signature.streamed.kind == "json"
    named = isinstance(piece, Mapping) and (piece.keys() == {name} if is_json else bool(piece))
    return Request(to_tensors(replace(signature, inputs=()), piece if named else {name: piece}))


def _outputs(response: Response) -> dict[str, Array]:
    return to_arrays(response.outputs)


def _response(response: Response) -> InferResponse:
    return InferResponse(response.model, response.version, response.id, to_arrays(response.outputs))
