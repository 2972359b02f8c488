"""What the engine asks of a worker, whatever and wherever that worker is."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from inferry.core.signature import Description
from inferry.core.tensors import RawTensor


class Work(msgspec.Struct, array_like=True, gc=False):
    """A checked request, as a worker gets it."""

    id: int
    inputs: dict[str, RawTensor]
    #: Empty where the model's outputs are open and the caller named none.
    outputs: tuple[str, ...]
    rows: int


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Requests that may be joined into one call of the model."""

    method: str
    options: dict[str, Any]
    work: list[Work]


class Failure(msgspec.Struct, array_like=True, gc=False):
    #: The name of a class in `core.errors`.
    error: str
    message: str
    #: For the log, never for the caller.
    traceback: str = ""


class Answer(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The end of one piece of work: its outputs, or why there are none."""

    id: int
    outputs: dict[str, RawTensor] | None = None
    failure: Failure | None = None


#: Takes the answers that one call of the model gave. No answers: the call failed, and its batch is
#: being tried again in parts.
OnAnswers = Callable[[Sequence[Answer]], None]


class Worker(Protocol):
    """Runs one model version. Every method is called on the engine's event loop.

    A worker runs batches in the order given, and reports each one's answers before it starts the next.
    So when it dies, the first batch with unanswered work is the one that was running.
    """

    async def start(self, on_answers: OnAnswers) -> Description:
        """Load the model. Raises `LoadError` if the model refuses, and `WorkerDied` if the worker ends."""

    def run(self, batches: list[Batch]) -> None:
        """Hand over work. Each piece gets exactly one answer unless the worker ends first."""

    def cancel(self, work_id: int) -> None:
        """Ask that a piece of work be skipped if it has not started. It is answered either way."""

    async def ended(self) -> str:
        """Wait for the worker's end, after its last answer, and say how: "was killed by SIGSEGV"."""

    def stop(self) -> None:
        """Ask the worker to close its model and end."""

    def kill(self) -> None:
        """End the worker now, whatever it is doing."""


class WorkerDied(Exception):
    """The worker ended before its model had loaded."""
