"""The interface of a worker, as the engine uses it."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from inferry.core.signature import Description
from inferry.ipc.messages import AnyBatch, Credit, Event, JoinedResults, NestedCallReply, StreamInput, WorkResult

#: Receives the results of one call of the model. An empty list means that the call failed, and that the worker is
#: retrying its batch in halves.
OnResults: TypeAlias = Callable[[Sequence[WorkResult] | JoinedResults], None]
OnEvent: TypeAlias = Callable[[Event], None]


class Worker(Protocol):
    """Runs one model version, in a child process or elsewhere. Every method is called on the engine's event loop.

    A worker runs the batches of a synchronous `predict` in the order given, and reports the results of each before it
    starts the next. So when a worker dies, the engine knows what was running: the stream named by the last
    `LockHolder` message, or else the first batch without results, and in either case all async work.
    """

    @property
    def pid(self) -> int | None:
        """The id of the worker's process, while it has one on this machine."""

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        """Load the model. Raises `LoadError` if the model does not load, and `WorkerDied` if the worker ends."""

    def run(self, batches: list[AnyBatch]) -> None:
        """Start work. Each work item gets exactly one result, unless the worker ends first."""

    def send(self, message: StreamInput | Credit | NestedCallReply) -> None: ...

    def cancel(self, work_id: int) -> None:
        """Ask the worker to drop a stream, or a work item that has not started. It gets a result either way."""

    async def ended(self) -> str:
        """Wait until the worker has ended and its last result is in. Return a phrase like "was killed by SIGSEGV"."""

    def stop(self) -> None:
        """Ask the worker to close its model and exit."""

    def kill(self, *, is_hung: bool = False) -> None:
        """End the worker now. A hung worker first logs its Python stacks, if it can."""


class WorkerDied(Exception):
    """The worker ended before its model had loaded."""
