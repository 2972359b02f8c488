"""Requests and responses as Triton's Python models see them, both from clients and in calls to other models."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from inferry.compat.triton.configuration import SLOT, Reshapes
from inferry.compat.triton.python_backend import buffer_reuse
from inferry.compat.triton.python_backend.errors import TritonError, from_error, to_failure
from inferry.compat.triton.python_backend.exception import TritonModelException
from inferry.compat.triton.python_backend.executor import TritonExecutor
from inferry.compat.triton.python_backend.tensor import Tensor, from_raw, take_snapshots, values_to_send
from inferry.compat.triton.python_backend.values import INT64, UINT32, UINT64, integer, items, parameter_map, text
from inferry.core.backend import CallStream, run_sync
from inferry.core.errors import Error
from inferry.core.failure import Failure
from inferry.core.request import FORWARDED, Request, Response
from inferry.ipc.messages import Chunk, WorkItem, WorkResult
from inferry.workers.nested_calls import NestedCallBackend, NestedCallClient

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1

_CONTROLS = ("sequence_id", "sequence_start", "sequence_end", "timeout", "priority", SLOT)
_NO_PARAMETERS: Mapping[str, Any] = {}
_NO_SNAPSHOTS: Mapping[Tensor, buffer_reuse.Snapshot] = {}


class PreferredMemory:
    """A memory preference, which has no effect because every tensor is in CPU memory."""

    def __init__(self, preferred_memory_type: int = TRITONSERVER_MEMORY_CPU, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type, self.preferred_device_id = preferred_memory_type, preferred_device_id


class InferenceTrace:
    """A placeholder for the trace of a request."""

    def get_context(self, mode: str = "opentelemetry") -> None:
        """Return `None`, since there is no trace context to propagate."""


class InferenceResponse:
    """The output tensors of a request, or its error."""

    __slots__ = ("_error", "_parameters", "_snapshots", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"output_tensors must hold Tensor objects, not a {type(tensor).__name__}")
        if error is not None and not isinstance(error, TritonError | str):
            raise TypeError(f"error must be a TritonError, not a {type(error).__name__}")
        self._error = TritonError(error) if isinstance(error, str) else error
        self._parameters = None if parameters is None else parameter_map(parameters) or None
        self._snapshots = take_snapshots(InferenceResponse, self._tensors) if buffer_reuse.enabled else _NO_SNAPSHOTS

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """Return the parameters as JSON."""
        return json.dumps(self._parameters) if self._parameters else ""


class ModelContext:
    """The state that all requests to one loaded model share. It converts work items and responses."""

    def __init__(self, executor: TritonExecutor, reshapes: Reshapes, *, decoupled: bool) -> None:
        self.executor, self.reshapes, self.decoupled = executor, reshapes, decoupled

    def to_request(self, work: WorkItem) -> "InferenceRequest":
        request = InferenceRequest.__new__(InferenceRequest)
        inputs = self.reshapes.of_inputs(work.inputs) if self.reshapes.inputs else work.inputs
        request._inputs = [from_raw(name, tensor) for name, tensor in inputs.items()]
        work.inputs = {}  # The inputs may be in shared memory, and the model may keep the request for a long time.
        request._work, request._context = work, self
        request._model, request._snapshots = ("", ""), _NO_SNAPSHOTS
        request._sender = InferenceResponseSender(work, self) if self.decoupled else None
        return request

    def to_result(self, work: WorkItem, response: InferenceResponse) -> WorkResult:
        """Outputs that the client did not request are dropped."""
        if response._error is not None:
            return WorkResult(work.id, failure=to_failure(response._error))
        outputs = {}
        for tensor in response._tensors:
            if type(tensor) is not Tensor and not isinstance(tensor, Tensor):
                raise TritonModelException(f"output_tensors must hold Tensor objects, not a {type(tensor).__name__}")
            if tensor._name in work.outputs:
                outputs[tensor._name] = values_to_send(tensor, response._snapshots.get(tensor))
        outputs = self.reshapes.of_outputs(outputs) if self.reshapes.outputs else outputs
        return WorkResult(work.id, outputs, None, response._parameters)


class InferenceResponseSender:
    """Sends a request's responses, from any thread. Without a server, they collect in `responses` until `closed`."""

    def __init__(self, work: WorkItem, context: ModelContext | None) -> None:
        self.responses: list[InferenceResponse] = []
        self.closed = False
        self._work, self._context = work, context
        #: Whether the client's response can come only through this sender.
        self._is_awaited = context is not None and context.decoupled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        last, context = bool(integer("flags", flags, UINT32) & TRITONSERVER_RESPONSE_COMPLETE_FINAL), self._context
        if self.closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not last:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        if not isinstance(response, InferenceResponse | None):
            raise TypeError(f"send takes an InferenceResponse, not a {type(response).__name__}")
        if context is None:
            self.responses += [response] if response else []
        elif response is None:
            context.executor.end([WorkResult(self._work.id)])
        elif (result := context.to_result(self._work, response)).failure is not None or not context.decoupled:
            context.executor.end([result])
        else:
            context.executor.send(Chunk(result.id, result.outputs or {}, result.parameters, last))
        self.closed = last

    def is_cancelled(self) -> bool:
        return self._context is not None and not self.closed and self._context.executor.is_cancelled(self._work.id)

    def __del__(self) -> None:
        """Fail an unfinished request, so that its client neither waits nor takes a partial stream as complete."""
        if not self.closed and self._context is not None and self._is_awaited:
            failure = Failure("ModelError", "the model dropped its response sender without sending the FINAL flag")
            with contextlib.suppress(OSError):
                self._context.executor.end([WorkResult(self._work.id, failure=failure)])


class InferenceRequest:
    """A request that a model receives, that it builds to `exec` on another model, or that a unit test builds."""

    __slots__ = ("_context", "_inputs", "_model", "_sender", "_snapshots", "_work")

    def __init__(
        self,
        request_id: str | bytes = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str | bytes] = (),
        model_name: str | bytes = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._inputs = items("inputs", inputs)
        if not all(isinstance(tensor, Tensor) for tensor in self._inputs):
            raise TritonModelException("inputs must hold Tensor objects")
        flags, version = integer("flags", flags, UINT32), integer("model_version", model_version, INT64)
        if isinstance(correlation_id, str | bytes):
            sequence_id: int | str = text("correlation_id", correlation_id)
        else:
            sequence_id = integer("correlation_id", correlation_id, UINT64)
        controls = {
            "sequence_id": sequence_id,
            "sequence_start": bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            "sequence_end": bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            "timeout": integer("timeout", timeout, UINT64),
        }
        merged = {} if parameters is None else parameter_map(parameters)
        merged |= {key: value for key, value in controls.items() if value}
        names = items("requested_output_names", requested_output_names)
        outputs = tuple(text("an output's name", name, "backslashreplace") for name in names)
        self._work = WorkItem(-1, {}, outputs, 0, text("request_id", request_id, "backslashreplace"), merged)
        # A name that is not UTF-8 matches no model, so the call fails like a call to any unknown model.
        self._model = (text("model_name", model_name, "backslashreplace"), "" if version < 0 else str(version))
        self._snapshots = take_snapshots(InferenceRequest, self._inputs) if buffer_reuse.enabled else _NO_SNAPSHOTS
        self._context: ModelContext | None = None
        self._sender: InferenceResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._work.request_id

    def correlation_id(self) -> int | str:
        id: int | str = self._control("sequence_id")
        return id

    def flags(self) -> int:
        return bool(self._control("sequence_start")) | bool(self._control("sequence_end")) << 1

    def timeout(self) -> int:
        return int(self._control("timeout"))

    def requested_output_names(self) -> set[str]:
        return set(self._work.outputs)

    def parameters(self) -> str:
        """Return the parameters as JSON, without the scheduling controls."""
        stored = self._work.parameters or _NO_PARAMETERS
        visible = {key.removeprefix(FORWARDED): value for key, value in stored.items() if key not in _CONTROLS}
        return json.dumps(visible, separators=(",", ":"), ensure_ascii=False)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._context is not None and self._context.executor.is_cancelled(self._work.id)

    def set_flags(self, flags: int) -> None:
        flags = integer("flags", flags, UINT32)
        controls = {"sequence_start": bool(flags & 1), "sequence_end": bool(flags & 2)}
        self._work.parameters = {**(self._work.parameters or _NO_PARAMETERS), **controls}

    def set_release_flags(self, flags: int) -> None:
        if integer("flags", flags, UINT32) == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            raise TritonModelException("a request cannot be rescheduled: iterative sequences are not supported")

    def get_response_sender(self) -> InferenceResponseSender:
        self._sender = self._sender or InferenceResponseSender(self._work, self._context)
        return self._sender

    def exec(self, decoupled: bool = False) -> Any:
        """Return a response, or with `decoupled` an iterator of them. A failure is a response, and is not raised."""
        return run_sync(self._exec(decoupled, blocking=True))

    async def async_exec(self, decoupled: bool = False) -> Any:
        return await self._exec(decoupled, blocking=decoupled)  # A decoupled call's iterator is synchronous.

    async def _exec(self, decoupled: bool, *, blocking: bool) -> "InferenceResponse | ResponseIterator":
        if NestedCallClient.current is None:
            raise TritonModelException("exec needs a server; in a unit test, patch it")
        backend, work = NestedCallBackend(*self._model, blocking=blocking), self._work
        inputs = {tensor._name: values_to_send(tensor, self._snapshots.get(tensor)) for tensor in self._inputs}
        request = Request(inputs, work.parameters, work.outputs, work.request_id)
        try:
            if not decoupled:
                return _to_inference_response(await backend.call(request))
            method = (await backend.describe()).description.choose(None, streamed=True).name
            request.parameters = {"method": method, **(work.parameters or _NO_PARAMETERS)}
            return ResponseIterator(await backend.open(request), None if method == "predict" else InferenceResponse())
        except Error as error:
            failure = InferenceResponse(error=from_error(error))
            return ResponseIterator(None, failure) if decoupled else failure

    def _control(self, name: str) -> Any:
        return (self._work.parameters or _NO_PARAMETERS).get(name, 0)


class ResponseIterator(Iterator[InferenceResponse]):
    """The responses of a decoupled call.

    `ending` is yielded last. It is an error, or an empty response if the stream marked no response as its last.
    """

    def __init__(self, stream: CallStream | None, ending: InferenceResponse | None = None) -> None:
        self._stream, self._ending = stream, ending
        self._has_last = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        try:
            if (stream := self._stream) is not None and (response := run_sync(stream.receive())) is not None:
                if response.last:
                    self._ending, self._has_last = None, True
                return _to_inference_response(response)
        except Error as error:
            if self._stream is not None:  # Otherwise another thread has cancelled the call, and set the ending.
                self._ending = InferenceResponse(error=from_error(error))
        self._close()
        ending, self._ending = self._ending, None
        if ending is None:
            raise StopIteration
        return ending

    def cancel(self) -> None:
        """Stop the call. Unless its last response has been read, the next one is a CANCELLED error."""
        if self._stream is not None and not self._has_last:
            self._ending = InferenceResponse(error=TritonError("the call was cancelled", TritonError.CANCELLED))
        self._close()

    def _close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    __del__ = _close


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def _to_inference_response(response: Response) -> InferenceResponse:
    tensors = [from_raw(name, tensor) for name, tensor in response.outputs.items()]
    return InferenceResponse(tensors, None, response.parameters)
