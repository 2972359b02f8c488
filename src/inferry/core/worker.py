"""What the engine asks of a worker, whatever and wherever that worker is, and what the two tell each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import msgspec

from inferry.core.errors import ERRORS_BY_NAME, BadRow, Error, ModelError, name_of
from inferry.core.link import Served
from inferry.core.metrics import MetricChange
from inferry.core.request import Request, Response
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor, byte_size

#: Either side of a stream waits once this much of what it sent is unread: 64 small pieces, or one large one.
WINDOW = 256 * 1024
_LEAST_COST = 4096
#: What a model writes with no line break is logged once it is this long.
MAX_LOG_LINE = 16 * 1024


def cost(tensors: Mapping[str, RawTensor]) -> int:
    """What one piece of a stream takes from the window."""
    return max(_LEAST_COST, sum(map(byte_size, tensors.values())))


class Work(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A checked request, as a worker gets it."""

    id: int
    inputs: dict[str, RawTensor]
    #: Empty where the model's outputs are open and the caller named none.
    outputs: tuple[str, ...]
    rows: int
    #: For a model that gets requests separately: the caller's id, and the request's options and controls.
    label: str = ""
    parameters: dict[str, Any] | None = None


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Requests that may be joined into one call of the model. A stream is a batch of one."""

    #: Its name.
    method: str
    options: dict[str, Any]
    work: list[Work]


class Failure(msgspec.Struct, array_like=True, gc=False):
    #: The name of a class in `core.errors`.
    error: str
    message: str
    #: For the log, never for the caller.
    traceback: str = ""
    #: The arguments of a `BadRow`, if the error is one.
    bad_row: tuple[str, int, int] | None = None
    #: Set if the worker cannot go on after this error, to the reason for its `Quit`.
    fatal_cause: str | None = None

    @classmethod
    def of(cls, error: Error) -> "Failure":
        bad_row = (error.cause, error.row, error.rows) if isinstance(error, BadRow) else None
        return cls(name_of(error), str(error), bad_row=bad_row)

    def exception(self) -> Error:
        if self.bad_row is not None:
            return BadRow(*self.bad_row)
        return ERRORS_BY_NAME.get(self.error, ModelError)(self.message)


#: The answer to work whose caller has left.
CANCELLED = Failure("Unavailable", "the request was cancelled")


class Answer(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The end of one piece of work: its outputs, or why there are none. A stream's has neither if all went well."""

    id: int
    outputs: dict[str, RawTensor] | None = None
    failure: Failure | None = None
    parameters: dict[str, Any] | None = None


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Chunk(Message):
    """One of a stream's responses."""

    id: int
    outputs: dict[str, RawTensor]
    parameters: dict[str, Any] | None = None
    last: bool = False


class Input(Message):
    """More for a `stream` method to read. With no inputs it is the end: a good one, or else `failure`."""

    id: int
    inputs: dict[str, RawTensor] | None = None
    failure: Failure | None = None


class Credit(Message):
    """The reader of a stream's chunks, or of its input, has got through this much more."""

    id: int
    amount: int


class Turn(Message):
    """The sync code that runs from now on is this stream's. `None`: it is the batches', in their order."""

    id: int | None


class Beat(Message):
    """The event loop of the model's async methods is still turning."""


class Returned(Message):
    """The call that was given a batch of streams has returned, though they may go on. The next batch can come."""

    #: Or it was given plain requests, and will answer these later.
    late: list[int] = []


class Quit(Message):
    """The worker cannot go on, and exits without answering the work that it holds."""

    #: Words that follow "the worker".
    reason: str
    #: Whether the work that was running may be the cause, is not the cause, or had not begun.
    running: Literal["suspect", "innocent", "unstarted"]


class Health(Message):
    """What the model says of its own readiness has changed."""

    ready: bool


class Log(Message):
    level: int
    text: str
    #: The work that was running, if the worker can tell.
    during: tuple[int, ...] = ()


class Measured(Message):
    change: MetricChange


class Ask(Message):
    """A step of a model's call to another: the method of `Link` or `Flow` that `verb` names.

    Or a question to the server: whether a model is `ready`, to `load` or `unload` it, a `metric`'s value, or how many
    seconds ago a model that this one calls was last `restarting`.
    """

    id: int
    verb: Literal[
        "describe", "call", "open", "send", "receive", "close", "ready", "load", "unload", "metric", "restarting"
    ]
    model: str = ""
    version: str = ""
    request: Request | None = None
    #: The work that the call is made for, if the worker can tell.
    parents: tuple[int, ...] = ()
    #: The id of the `open` that a later step belongs to.
    flow: int = -1
    metric: MetricChange | None = None


class Reply(Message):
    id: int
    served: Served | None = None
    response: Response | None = None
    failure: Failure | None = None
    value: float = 0


Event: TypeAlias = Chunk | Credit | Turn | Beat | Returned | Quit | Health | Log | Measured | Ask

#: Takes the answers that one call of the model gave. No answers: the call failed, and its batch is
#: being tried again in parts.
OnAnswers = Callable[[Sequence[Answer]], None]
OnEvent = Callable[[Event], None]


class Worker(Protocol):
    """Runs one model version. Every method is called on the engine's event loop.

    A worker runs a sync `predict`'s batches in the order given, and reports each one's answers before it starts
    the next. So when it dies, what was running is the stream of its last `Turn`, or else the first batch with
    unanswered work; and any async work, which all overlaps.
    """

    @property
    def pid(self) -> int | None:
        """Of its process, while it has one on this machine."""

    async def start(self, on_answers: OnAnswers, on_event: OnEvent) -> Description:
        """Load the model. Raises `LoadError` if the model refuses, and `WorkerDied` if the worker ends."""

    def run(self, batches: list[Batch]) -> None:
        """Hand over work. Each piece gets exactly one answer unless the worker ends first."""

    def tell(self, message: Input | Credit | Reply) -> None: ...

    def cancel(self, work_id: int) -> None:
        """Ask that a piece of work be dropped: a stream, or what has not started. It is answered either way."""

    async def ended(self) -> str:
        """Wait for the worker's end, after its last answer, and say how: "was killed by SIGSEGV"."""

    def stop(self) -> None:
        """Ask the worker to close its model and end."""

    def kill(self, *, is_hung: bool = False) -> None:
        """End the worker now, whatever it is doing. A hung one first logs its Python stacks, if it can."""


class WorkerDied(Exception):
    """The worker ended before its model had loaded."""
