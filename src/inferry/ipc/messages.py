"""The messages that the engine and a worker exchange while a model serves."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, Literal, TypeAlias

import msgspec

from inferry.core.backend import ModelInfo
from inferry.core.failure import Failure
from inferry.core.metrics import MetricChange
from inferry.core.request import Request, Response
from inferry.core.signature import Execution
from inferry.core.tensors import RawTensor, byte_size, split_all

#: The sender of a stream waits once this many of its bytes are unread: 64 small chunks, or one large chunk.
STREAM_WINDOW = 256 * 1024
_MIN_WINDOW_COST = 4096
#: Larger outputs are sent request by request, so that the front can pass them on without a copy.
MAX_JOINED_BYTES = 512 * 1024
#: Output without a line break is logged once it reaches this length.
MAX_LOG_LINE = 16 * 1024
#: The result of a work item whose client has disconnected.
CANCELLED = Failure("Unavailable", "the request was cancelled")


def window_cost(tensors: Mapping[str, RawTensor]) -> int:
    """Return how much of the flow-control window one chunk of a stream uses."""
    return max(_MIN_WINDOW_COST, sum(map(byte_size, tensors.values())))


class WorkItem(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A validated request, as a worker receives it."""

    id: int
    inputs: dict[str, RawTensor]
    #: Empty if the model does not declare its outputs and the client named none.
    outputs: tuple[str, ...]
    rows: int
    #: These two are set only for a model that receives requests separately (`Signature.separate`).
    request_id: str = ""
    parameters: dict[str, Any] | None = None


class Batch(msgspec.Struct, array_like=True, tag=True, gc=False):
    """Work items that may be joined into one call of the model. A stream is a batch of one item."""

    method: str
    options: dict[str, Any]
    work: list[WorkItem]

    @property
    def ids(self) -> list[int]:
        return [item.id for item in self.work]

    def separated(self) -> "Batch":
        return self


class JoinedBatch(msgspec.Struct, array_like=True, tag=True, gc=False):
    """A batch whose inputs the front has joined, and whose requests all ask for the same outputs."""

    method: str
    options: dict[str, Any]
    inputs: dict[str, RawTensor]
    outputs: tuple[str, ...]
    #: By request, the fields of its `WorkItem`. `request_ids` is empty unless the model receives requests separately.
    ids: list[int]
    rows: list[int]
    request_ids: list[str]

    def separated(self) -> Batch:
        """Cut the batch into work items, for code that has to look at single requests."""
        inputs = split_all(self.inputs, self.rows)
        work = map(WorkItem, self.ids, inputs, repeat(self.outputs), self.rows, self.request_ids or repeat(""))
        return Batch(self.method, self.options, list(work))


AnyBatch: TypeAlias = Batch | JoinedBatch


class WorkResult(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The outputs or the failure of one work item. The result of a stream that succeeded has neither."""

    id: int
    outputs: dict[str, RawTensor] | None = None
    failure: Failure | None = None
    parameters: dict[str, Any] | None = None


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """The base of everything that is sent over a worker's channel."""


class JoinedResults(Message):
    """The outputs of one call of the model, in which every request has succeeded and wants every output."""

    ids: list[int]
    rows: list[int]
    outputs: dict[str, RawTensor]

    def separated(self) -> list[WorkResult]:
        return list(map(WorkResult, self.ids, split_all(self.outputs, self.rows)))


class Chunk(Message):
    """One response of a stream."""

    id: int
    outputs: dict[str, RawTensor]
    parameters: dict[str, Any] | None = None
    last: bool = False


class StreamInput(Message):
    """More input for a `stream` method. A message without inputs ends the input, with an error if it has a failure."""

    id: int
    inputs: dict[str, RawTensor] | None = None
    failure: Failure | None = None


class Credit(Message):
    """Flow control: the receiver of a stream's chunks or input has consumed this much more of the window."""

    id: int
    amount: int


class LockHolder(Message):
    """The worker's execution lock has passed to this stream, or with `None` to the batches."""

    id: int | None


class Heartbeat(Message):
    """The event loop that runs the model's async methods is not blocked."""


class ExecuteReturned(Message):
    """The model has returned from a batch whose requests are still open, so the worker can take the next batch."""

    #: The `predict` requests that the model will answer later. It is empty for a batch of streams.
    deferred: list[int] = []


class FatalExit(Message):
    """The worker cannot continue, and exits without results for the work that it holds."""

    #: A phrase that completes "the worker ...".
    reason: str
    #: Whether the work that was running may be the cause, is not the cause, or had not started.
    running: Literal["suspect", "innocent", "unstarted"]


class Health(Message):
    """The model's own readiness check has changed its answer."""

    ready: bool


class ExecutionChanged(Message):
    """`Description.execution` has changed since the load."""

    execution: Execution


class Log(Message):
    """A line that the model has printed or logged."""

    level: int
    text: str
    #: The ids of the work items that were running, if the worker can tell.
    during: tuple[int, ...] = ()


class MetricUpdate(Message):
    """A change to a metric that the model maintains."""

    change: MetricChange


class NestedCall(Message):
    """One step of a model's call to another model, or a query to the server.

    The verbs from `describe` to `close` are the methods of `ModelBackend` and `CallStream`. The others ask whether a
    model is `ready`, `load` or `unload` a model, read a `metric`, or ask how many seconds ago a called model was last
    `restarting`.
    """

    id: int
    verb: Literal[
        "describe", "call", "open", "send", "receive", "close", "ready", "load", "unload", "metric", "restarting"
    ]
    model: str = ""
    version: str = ""
    request: Request | None = None
    #: The ids of the work items that the call is made for, if the worker can tell.
    parents: tuple[int, ...] = ()
    #: For a later step of a streaming call, the id of its `open` step.
    stream_id: int = -1
    metric: MetricChange | None = None


class NestedCallReply(Message):
    """The reply to the `NestedCall` with the same id."""

    id: int
    info: ModelInfo | None = None
    response: Response | None = None
    failure: Failure | None = None
    value: float = 0


#: The messages from a worker that concern the progress of its work.
ProgressEvent: TypeAlias = Chunk | Credit | LockHolder | Heartbeat | ExecuteReturned
Event: TypeAlias = ProgressEvent | ExecutionChanged | FatalExit | Health | Log | MetricUpdate | NestedCall
