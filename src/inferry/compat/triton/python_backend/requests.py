"""Requests and responses as Triton's Python models see them: those that they answer, and those that they make."""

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
_NONE: Mapping[str, Any] = {}
_NO_SNAPSHOTS: Mapping[Tensor, buffer_reuse.Snapshot] = {}


class PreferredMemory:
    """Taken, and of no effect: every tensor is in the CPU's memory."""

    def __init__(self, preferred_memory_type: int = TRITONSERVER_MEMORY_CPU, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type, self.preferred_device_id = preferred_memory_type, preferred_device_id


class InferenceTrace:
    def get_context(self, mode: str = "opentelemetry") -> None:
        """There is none to hand on."""


class InferenceResponse:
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
        """As JSON."""
        return json.dumps(self._parameters) if self._parameters else ""


class Serving:
    """What all the requests to one loaded model share."""

    def __init__(self, executor: TritonExecutor, reshapes: Reshapes, *, decoupled: bool) -> None:
        self.executor, self.reshapes, self.decoupled = executor, reshapes, decoupled

    def request(self, work: WorkItem) -> "InferenceRequest":
        request = InferenceRequest.__new__(InferenceRequest)
        inputs = self.reshapes.of_inputs(work.inputs) if self.reshapes.inputs else work.inputs
        request._inputs = [from_raw(name, tensor) for name, tensor in inputs.items()]
        work.inputs = {}  # They may lie in shared memory, and the model may keep the request for long.
        request._work, request._serving = work, self
        request._model, request._snapshots = ("", ""), _NO_SNAPSHOTS
        request._sender = InferenceResponseSender(work, self) if self.decoupled else None
        return request

    def answer(self, work: WorkItem, response: InferenceResponse) -> WorkResult:
        """Outputs that were not asked for are dropped."""
        if response._error is not None:
            return WorkResult(work.id, failure=to_failure(response._error))
        outputs = {}
        for tensor in response._tensors:
            if type(tensor) is not Tensor and not isinstance(tensor, Tensor):
                raise TritonModelException(f"output_tensors must hold Tensor objects, not a {type(tensor).__name__}")
            if tensor._name in work.outputs:
                outputs[tensor._name] = values_to_send(tensor, response._snapshots.get(tensor))
        return WorkResult(
            work.id, self.reshapes.of_outputs(outputs) if self.reshapes.outputs else outputs, None, response._parameters
        )


class InferenceResponseSender:
    """Any thread may use it. With no server, what is sent collects in `responses`, and `closed` tells the end."""

    def __init__(self, work: WorkItem, serving: Serving | None) -> None:
        self.responses: list[InferenceResponse] = []
        self.closed = False
        self._work, self._serving = work, serving
        #: Whether the caller's answer can only come through it.
        self._is_awaited = serving is not None and serving.decoupled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        last, serving = bool(integer("flags", flags, UINT32) & TRITONSERVER_RESPONSE_COMPLETE_FINAL), self._serving
        if self.closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not last:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        if not isinstance(response, InferenceResponse | None):
            raise TypeError(f"send takes an InferenceResponse, not a {type(response).__name__}")
        if serving is None:
            self.responses += [response] if response else []
        elif response is None:
            serving.executor.end([WorkResult(self._work.id)])
        elif (answer := serving.answer(self._work, response)).failure is not None or not serving.decoupled:
            serving.executor.end([answer])
        else:
            serving.executor.send(Chunk(answer.id, answer.outputs or {}, answer.parameters, last))
        self.closed = last

    def is_cancelled(self) -> bool:
        return self._serving is not None and not self.closed and self._serving.executor.is_cancelled(self._work.id)

    def __del__(self) -> None:
        """Nothing more can come, and the caller must neither wait for it nor take a part for the whole."""
        if not self.closed and self._serving is not None and self._is_awaited:
            failure = Failure("ModelError", "the model dropped its response sender without sending the FINAL flag")
            with contextlib.suppress(OSError):
                self._serving.executor.end([WorkResult(self._work.id, failure=failure)])


class InferenceRequest:
    """One that a model is given; or one that it makes, to `exec` on another model; or one for a unit test."""

    __slots__ = ("_inputs", "_model", "_sender", "_serving", "_snapshots", "_work")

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
        is_named = isinstance(correlation_id, str | bytes)
        controls = {
            "sequence_id": (
                text("correlation_id", correlation_id)
                if is_named
                else integer("correlation_id", correlation_id, UINT64)
            ),
            "sequence_start": bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            "sequence_end": bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            "timeout": integer("timeout", timeout, UINT64),
        }
        given = {} if parameters is None else parameter_map(parameters)
        given |= {key: value for key, value in controls.items() if value}
        outputs = tuple(
            text("an output's name", name, "backslashreplace")
            for name in items("requested_output_names", requested_output_names)
        )
        self._work = WorkItem(-1, {}, outputs, 0, text("request_id", request_id, "backslashreplace"), given)
        # A name that is not UTF-8 names no model, so the call fails as one to any unknown model does.
        self._model = (text("model_name", model_name, "backslashreplace"), "" if version < 0 else str(version))
        self._snapshots = take_snapshots(InferenceRequest, self._inputs) if buffer_reuse.enabled else _NO_SNAPSHOTS
        self._serving: Serving | None = None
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
        """As JSON."""
        given = self._work.parameters or _NONE
        own = {key.removeprefix(FORWARDED): value for key, value in given.items() if key not in _CONTROLS}
        return json.dumps(own, separators=(",", ":"), ensure_ascii=False)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._serving is not None and self._serving.executor.is_cancelled(self._work.id)

    def set_flags(self, flags: int) -> None:
        flags = integer("flags", flags, UINT32)
        marks = {"sequence_start": bool(flags & 1), "sequence_end": bool(flags & 2)}
        self._work.parameters = {**(self._work.parameters or _NONE), **marks}

    def set_release_flags(self, flags: int) -> None:
        if integer("flags", flags, UINT32) == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            raise TritonModelException("a request cannot be rescheduled: iterative sequences are not supported")

    def get_response_sender(self) -> InferenceResponseSender:
        self._sender = self._sender or InferenceResponseSender(self._work, self._serving)
        return self._sender

    def exec(self, decoupled: bool = False) -> Any:
        """A response, or with `decoupled` an iterator of them. A failure comes in a response, and is not raised."""
        return run_sync(self._exec(decoupled, blocking=True))

    async def async_exec(self, decoupled: bool = False) -> Any:
        return await self._exec(decoupled, blocking=decoupled)  # Its iterator is a plain one.

    async def _exec(self, decoupled: bool, *, blocking: bool) -> "InferenceResponse | ResponseIterator":
        if NestedCallClient.current is None:
            raise TritonModelException("exec needs a server; in a unit test, patch it")
        backend, work = NestedCallBackend(*self._model, blocking=blocking), self._work
        inputs = {tensor._name: values_to_send(tensor, self._snapshots.get(tensor)) for tensor in self._inputs}
        request = Request(inputs, work.parameters, work.outputs, work.request_id)
        try:
            if not decoupled:
                return _received(await backend.call(request))
            method = (await backend.describe()).description.choose(None, streamed=True).name
            request.parameters = {"method": method, **(work.parameters or _NONE)}
            return ResponseIterator(await backend.open(request), None if method == "predict" else InferenceResponse())
        except Error as error:
            failed = InferenceResponse(error=from_error(error))
            return ResponseIterator(None, failed) if decoupled else failed

    def _control(self, name: str) -> Any:
        return (self._work.parameters or _NONE).get(name, 0)


class ResponseIterator(Iterator[InferenceResponse]):
    """`ending` comes last: an error, or the empty response of a stream that did not mark another as its last."""

    def __init__(self, flow: CallStream | None, ending: InferenceResponse | None = None) -> None:
        self._flow, self._ending = flow, ending
        self._has_last = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        try:
            if (flow := self._flow) is not None and (response := run_sync(flow.receive())) is not None:
                if response.last:
                    self._ending, self._has_last = None, True
                return _received(response)
        except Error as error:
            if self._flow is not None:  # Otherwise another thread has cancelled the call, and set the ending.
                self._ending = InferenceResponse(error=from_error(error))
        self._close()
        ending, self._ending = self._ending, None
        if ending is None:
            raise StopIteration
        return ending

    def cancel(self) -> None:
        """Stop the call. Unless its last response has been read, the next one is a CANCELLED error."""
        if self._flow is not None and not self._has_last:
            self._ending = InferenceResponse(error=TritonError("the call was cancelled", TritonError.CANCELLED))
        self._close()

    def _close(self) -> None:
        flow, self._flow = self._flow, None
        if flow is not None:
            flow.close()

    __del__ = _close


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def _received(response: Response) -> InferenceResponse:
    return InferenceResponse(
        [from_raw(name, tensor) for name, tensor in response.outputs.items()], None, response.parameters
    )
