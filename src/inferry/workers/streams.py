"""Runs one call of `generate` or `stream` in a worker. `SyncStream` has a thread; `overlap` holds the async kind."""

import abc
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import cast

from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.tensors import RawTensor, copied
from inferry.core.worker import WINDOW, Answer, Batch, Chunk, Credit, Input, cost
from inferry.runtimes.base import Chunks, Runtime, Source, Tensors
from inferry.workers import errands
from inferry.workers.failures import describe
from inferry.workers.turns import Turns

#: A credit also tells the front that a stream is getting through its input, and has not hung.
_CREDIT_EVERY_S = 0.02


class Job(abc.ABC):
    """Work that overlaps with other work. These methods are called on the thread that reads the channel."""

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def cancel(self, work_id: int) -> None: ...

    def receive(self, message: Input | Credit) -> None:  # noqa: B027
        """Only streams are sent any."""


class Stream(Job):
    """What both kinds share: the window each way, and the making of chunks."""

    def __init__(
        self, runtime: Runtime, batch: Batch, send: Callable[[Chunk | Credit], None], end: Callable[[Answer], None]
    ) -> None:
        self._runtime = runtime
        self._batch = batch
        [self._work] = batch.work
        self._send = send
        self._end = end
        #: Each of these has one writer, so they need no lock.
        self._granted, self._spent = WINDOW, 0
        self._inputs: deque[Input] = deque()
        self._read = 0
        self._credited_at = time.monotonic()
        self._cancelled = False

    def receive(self, message: Input | Credit) -> None:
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
        errands.PARENTS.set([self._work])
        return self._runtime.stream(self._batch.method, _own(self._work.inputs), self._batch.options, source)

    def _emit(self, outputs: Tensors) -> None:
        wanted = self._work.outputs
        signature = self._runtime.description.signatures[self._batch.method]
        if signature.open_outputs and wanted and not outputs.keys() & set(wanted):
            raise InvalidInput(f"unexpected inference output {show(wanted[0])}; {suggest(wanted[0], outputs)}")
        # A chunk need not have every output: a last one may hold only the totals.
        chosen = {name: outputs[name] for name in wanted or outputs if name in outputs}
        self._spent += cost(chosen)
        self._send(Chunk(self._work.id, chosen))

    def _take_input(self) -> dict[str, RawTensor] | None:
        message = self._inputs[0]
        if message.inputs is None:  # It stays, for whoever reads past the end.
            if message.failure is not None:
                raise message.failure.exception()
            return None
        self._inputs.popleft()
        self._read += cost(message.inputs)
        now = time.monotonic()
        if self._read >= WINDOW // 2 or now - self._credited_at > _CREDIT_EVERY_S:
            self._send(Credit(self._work.id, self._read))
            self._read, self._credited_at = 0, now
        return _own(message.inputs)


class SyncStream(Stream):
    """A thread of its own lets the generator block for input, and keeps what is thread-local, as `no_grad` is."""

    def __init__(
        self,
        runtime: Runtime,
        batch: Batch,
        send: Callable[[Chunk | Credit], None],
        end: Callable[[Answer], None],
        turns: Turns,
    ) -> None:
        super().__init__(runtime, batch, send, end)
        self._turns = turns
        self._changed = threading.Condition()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="inferry-stream", daemon=True).start()
        except RuntimeError as error:  # The system allows no more threads.
            self._end(Answer(self._work.id, failure=describe(error)))

    def _run(self) -> None:
        answer = Answer(self._work.id)
        self._turns.take(self._work.id)
        try:
            chunks = cast(Generator[Tensors, None, None], self._open(self._source()))
            try:
                while self._wait_for(self._has_credit) and (outputs := next(chunks, None)) is not None:
                    self._emit(outputs)
                    self._turns.share()
            finally:
                chunks.close()
        except BaseException as error:
            answer.failure = describe(error)
        finally:
            self._cancelled = True  # For any thread of the model's that still waits for input.
            self._wake()
            try:
                self._end(answer)
            finally:
                self._turns.give()

    def _source(self) -> Iterator[Tensors]:
        while self._wait_for(self._has_input):
            if (inputs := self._take_input()) is None:
                return
            yield inputs
            self._turns.share()
        raise GeneratorExit  # The caller has left, and that must not look like the end of its input.

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        """False if the stream has been cancelled."""
        if not (condition() or self._cancelled):
            with self._turns.given_up(), self._changed:
                self._changed.wait_for(lambda: condition() or self._cancelled)
        return not self._cancelled

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _own(inputs: Tensors) -> dict[str, RawTensor]:
    """Copies that the model may change or keep."""
    return {name: copied(tensor) for name, tensor in inputs.items()}
