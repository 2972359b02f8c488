"""Runs one call of `generate` or `stream` in a worker. The async variant is `asynchronous.AsyncStream`."""

import abc
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias, cast

from inferry.core.errors import ErrorTag, InvalidInput, show, suggest
from inferry.core.tensors import RawTensor, copied
from inferry.ipc.messages import STREAM_WINDOW, Batch, Chunk, Credit, StreamInput, WorkResult, window_cost
from inferry.runtimes.base import Chunks, Runtime, Source, Tensors
from inferry.workers import nested_calls
from inferry.workers.executors.execution_lock import ExecutionLock
from inferry.workers.failures import describe

Send: TypeAlias = Callable[[Chunk | Credit], None]
End: TypeAlias = Callable[[WorkResult], None]

#: A credit also tells the front that a stream is consuming its input, and has not hung.
_CREDIT_EVERY_S = 0.02


class ConcurrentWork(abc.ABC):
    """Work that overlaps with other work. These methods are called on the thread that reads the channel."""

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def cancel(self, work_id: int) -> None: ...

    def receive(self, message: StreamInput | Credit) -> None:  # noqa: B027
        """Accept more input or more credit. Only streams receive these messages."""


class StreamExecutor(ConcurrentWork):
    """The base of sync and async streams, which builds the chunks and does the flow control in both directions."""

    def __init__(self, runtime: Runtime, batch: Batch, send: Send, end: End) -> None:
        self._runtime = runtime
        self._batch = batch
        [self._work] = batch.work
        self._send = send
        self._end = end
        #: Only one thread writes to each of these fields, so they need no lock.
        self._granted, self._spent = STREAM_WINDOW, 0
        self._inputs: deque[StreamInput] = deque()
        self._consumed = 0
        self._credited_at = time.monotonic()
        self._cancelled = False

    def receive(self, message: StreamInput | Credit) -> None:
        if isinstance(message, Credit):
            self._granted += message.amount
        else:
            self._inputs.append(message)
        self._wake()

    def cancel(self, work_id: int) -> None:
        self._cancelled = True
        self._wake()

    @abc.abstractmethod
    def _wake(self) -> None: ...

    def _has_credit(self) -> bool:
        return self._spent < self._granted

    def _has_input(self) -> bool:
        return bool(self._inputs)

    def _open(self, source: Source) -> Chunks:
        nested_calls.CURRENT_WORK.set([self._work.id])
        return self._runtime.stream(self._batch.method, _copy_inputs(self._work.inputs), self._batch.options, source)

    def _emit(self, outputs: Tensors) -> None:
        wanted = self._work.outputs
        signature = self._runtime.description.signatures[self._batch.method]
        if signature.open_outputs and wanted and not outputs.keys() & set(wanted):
            message = f"unexpected inference output {show(wanted[0])}; {suggest(wanted[0], outputs)}"
            raise InvalidInput(message).tagged(ErrorTag.UNKNOWN_OPTION)
        # A chunk need not have every output. For example, the last chunk may hold only the totals.
        chosen = {name: outputs[name] for name in wanted or outputs if name in outputs}
        if outputs and not chosen and not signature.open_outputs:  # It has only outputs that nobody has asked for.
            return
        self._spent += window_cost(chosen)
        self._send(Chunk(self._work.id, chosen))

    def _take_input(self) -> dict[str, RawTensor] | None:
        message = self._inputs[0]
        if message.inputs is None:  # The end marker stays in the queue, for any later read.
            if message.failure is not None:
                raise message.failure.exception()
            return None
        self._inputs.popleft()
        self._consumed += window_cost(message.inputs)
        now = time.monotonic()
        if self._consumed >= STREAM_WINDOW // 2 or now - self._credited_at > _CREDIT_EVERY_S:
            self._send(Credit(self._work.id, self._consumed))
            self._consumed, self._credited_at = 0, now
        return _copy_inputs(message.inputs)


class SyncStream(StreamExecutor):
    """A sync stream. Its own thread lets the generator block for input, and keeps thread-local state like `no_grad`."""

    def __init__(self, runtime: Runtime, batch: Batch, send: Send, end: End, execution_lock: ExecutionLock) -> None:
        super().__init__(runtime, batch, send, end)
        self._execution_lock = execution_lock
        self._changed = threading.Condition()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="inferry-stream", daemon=True).start()
        except RuntimeError as error:  # The system allows no more threads.
            self._end(WorkResult(self._work.id, failure=describe(error)))

    def _run(self) -> None:
        result = WorkResult(self._work.id)
        self._execution_lock.acquire(self._work.id)
        try:
            chunks = cast(Generator[Tensors, None, None], self._open(self._source()))
            try:
                while self._wait_for(self._has_credit) and (outputs := next(chunks, None)) is not None:
                    self._emit(outputs)
                    self._execution_lock.yield_if_due()
            finally:
                chunks.close()
        except BaseException as error:
            result.failure = describe(error)
        finally:
            self._cancelled = True  # This stops any thread of the model that still waits for input.
            self._wake()
            try:
                self._end(result)
            finally:
                self._execution_lock.release()

    def _source(self) -> Iterator[Tensors]:
        while self._wait_for(self._has_input):
            if (inputs := self._take_input()) is None:
                return
            yield inputs
            self._execution_lock.yield_if_due()
        raise GeneratorExit  # The client has disconnected, which must not look like the end of its input.

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        """Wait for the condition without holding the execution lock. Return False if the stream has been cancelled."""
        if not (condition() or self._cancelled):
            with self._execution_lock.released(), self._changed:
                self._changed.wait_for(lambda: condition() or self._cancelled)
        return not self._cancelled

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _copy_inputs(inputs: Tensors) -> dict[str, RawTensor]:
    """Copy the inputs, so that the model may change or keep them."""
    return {name: copied(tensor) for name, tensor in inputs.items()}
