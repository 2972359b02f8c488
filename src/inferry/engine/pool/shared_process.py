"""A worker process that several model versions share, and one version's view of it.

Invariants:
- The process runs one load at a time, and loads first the versions that have requests waiting.
- When the process ends, every version in it is *displaced*: its requests return to their queue without blame, and it is
  loaded again. The version that was running is loaded in a worker of its own, where the usual rules find the cause.
"""

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from typing import Protocol

from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.engine.pool.child_process import ChildProcess, WorkerCommand
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.process_worker import load_error
from inferry.engine.pool.worker import OnEvent, OnResults, WorkerDied
from inferry.ipc import channel, progress
from inferry.ipc.messages import AnyBatch, Credit, JoinedResults, Log, NestedCallReply, StreamInput
from inferry.ipc.shared_memory import Arena, create_memory

#: The process's name in `ps`.
TITLE = "(shared)"
#: A version that holds up the others for this long moves to its own worker once its batch has ended.
SLOW_BATCH_S = 1.0
#: After this long the process is killed. A load gets more time, since it may have to import a library.
HUNG_BATCH_S, HUNG_LOAD_S = 5.0, 30.0
_CHECK_INTERVAL_S = 0.25
_slots = itertools.count(progress.IDLE + 1)


class ProcessOwner(Protocol):
    """What a shared process needs from `SharedPool`, which documents the methods."""

    def isolate(self, spec: ModelSpec, reason: str = "") -> None: ...

    def on_process_lost(self, process: "SharedProcess", ending: str, suspect: "SharedWorker | None") -> None: ...


class SharedWorker:
    """The `Worker` of a version that runs in a shared process."""

    def __init__(self, spec: ModelSpec, process: "SharedProcess", has_requests: Callable[[], bool]) -> None:
        self.spec, self.has_requests = spec, has_requests
        self.slot = next(_slots)
        #: Whether the worker has ended through no fault of its version's requests, and is simply to be replaced.
        self.is_displaced = False
        #: Whether no version has been in the process before this one.
        self.is_first = not process.workers
        self.on_results: OnResults = lambda _: None
        self.on_event: OnEvent = lambda _: None
        #: Set when the process is ready to load this version.
        self.turn = asyncio.Event()
        self._process = process
        self._load_reply: channel.Loaded | channel.LoadFailed | None = None
        self._has_replied, self._has_ended = asyncio.Event(), asyncio.Event()
        self._ending = ""
        self._is_in_process = False

    @property
    def pid(self) -> int | None:
        return None if self._ending else self._process.pid

    @property
    def sharer_count(self) -> int:
        """The number of versions in the process, including this one."""
        return max(len(self._process.workers), 1)

    @property
    def delayed_until(self) -> float:
        """The last time that this version's batches may have been waiting behind those of another."""
        running, since = self._process.running()
        return since if running in (self, None) else time.monotonic()

    async def wait_for_turn(self) -> None:
        """Wait for the loads of other versions. Call this before `start`."""
        self._process.queue_load(self)
        await self.turn.wait()

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self.on_results, self.on_event = on_results, on_event
        if not self._ending:
            self._is_in_process = True
            self._process.send_for(self.slot, channel.Load(self.spec, self._process.captures_output))
        await self._has_replied.wait()
        if isinstance(self._load_reply, channel.LoadFailed):
            raise load_error(self._load_reply.failure)
        if self._load_reply is None or self._ending:
            raise WorkerDied(f"{self._ending} while loading")
        return self._load_reply.description

    def run(self, batches: list[AnyBatch]) -> None:
        if self._is_in_process:
            self._process.run(self.slot, batches)

    def send(self, message: StreamInput | Credit | NestedCallReply) -> None:
        raise TypeError("a model in a shared worker has no streams, and makes no calls")

    def cancel(self, work_id: int) -> None:
        """The process has only a few milliseconds of this version's work, so cancelling it would gain nothing."""

    async def ended(self) -> str:
        await self._has_ended.wait()
        return self._ending

    def stop(self) -> None:
        if self._is_in_process:
            self._is_in_process = False
            self._process.send_for(self.slot, channel.Stop())

    def kill(self, *, is_hung: bool = False) -> None:
        if self._ending:
            return
        if is_hung:
            self._process.kill_for_timeout(self)
        else:
            self._process.remove(self, "was stopped")

    def kill_process(self) -> None:
        """Kill the whole process, which is the only way to stop a load or to free a library's memory."""
        self._process.accepts_workers = False
        self._process.kill()
        self.kill()

    def on_load_reply(self, reply: channel.Loaded | channel.LoadFailed) -> None:
        self._load_reply = reply
        self._has_replied.set()

    def end(self, ending: str, after: "asyncio.Task[None] | None" = None) -> None:
        """End this worker. With `after`, `ended` returns only once that task is done."""
        self._ending, self._is_in_process = ending, False
        self.turn.set()
        self._has_replied.set()
        if after is None:
            self._has_ended.set()
        else:
            after.add_done_callback(lambda _: self._has_ended.set())


class SharedProcess(ChildProcess):
    """The front's end of a shared process. The process is killed when its last version leaves."""

    def __init__(self, owner: ProcessOwner, arena: Arena, reaper: OrphanReaper, threads: int, delay_s: float) -> None:
        """The process is started after `delay_s`."""
        super().__init__(arena, reaper)
        self.workers: dict[int, SharedWorker] = {}
        self.threads = threads
        self.accepts_workers = True
        self.created_at = time.monotonic()
        self._owner = owner
        self._reader: channel.Reader[channel.FromSharedWorker] = channel.Reader(channel.FromSharedWorker)
        self._progress: progress.Progress | None = None
        self._waiting_to_load: dict[SharedWorker, None] = {}
        #: The slot whose load the process has been given, or is about to be.
        self._loading = progress.IDLE
        self._sent_slot = self._received_slot = progress.IDLE
        self._unsent: list[Buffer] = []
        self._awaits_reply = self._has_sent_since_check = False
        self._check_timer: asyncio.TimerHandle | None = None
        self._slow: SharedWorker | None = None
        self._hung: SharedWorker | None = None
        self._timed_out: SharedWorker | None = None
        self._task = asyncio.create_task(self._live(delay_s))

    def running(self) -> tuple[SharedWorker | None, float]:
        """Return the worker that the process is working for, and since when."""
        slot, since = (progress.IDLE, 0.0) if self._progress is None else self._progress.read()
        return self.workers.get(slot), since

    def add(self, spec: ModelSpec, has_requests: Callable[[], bool]) -> SharedWorker:
        worker = SharedWorker(spec, self, has_requests)
        self.workers[worker.slot] = worker
        return worker

    def remove(self, worker: SharedWorker, ending: str) -> None:
        """End a worker now. The process finishes any work that it has for the worker, and the results are dropped."""
        if self.workers.pop(worker.slot, None) is None:
            return
        self._waiting_to_load.pop(worker, None)
        if self.workers:
            worker.stop()
            worker.end(ending)
            if self._loading == worker.slot:
                self._begin_next_load()
        else:
            self.accepts_workers = False
            self.kill()
            worker.end(ending, after=self._task)

    def queue_load(self, worker: SharedWorker) -> None:
        if worker.slot in self.workers:
            self._waiting_to_load[worker] = None
            if self._loading == progress.IDLE and self._transport is not None:
                self._begin_next_load()

    def kill_for_timeout(self, worker: SharedWorker) -> None:
        """Kill the process because this worker is past its own time limit. The worker is not merely displaced."""
        self._timed_out = worker
        self._kill_as_hung(worker)

    # Sending and receiving.

    def run(self, slot: int, batches: list[AnyBatch]) -> None:
        self._share_large_inputs(batches)
        self.send_for(slot, channel.Run(batches))

    def send_for(self, slot: int, message: channel.ToWorker) -> None:
        """Write at once to a process that is idle. Otherwise the messages of this loop iteration share one write."""
        is_first = not self._unsent
        if slot != self._sent_slot:
            self._sent_slot = slot
            self._unsent.append(channel.select_frame(slot))
        self._unsent += channel.frames(message)
        if is_first and self._awaits_reply:
            self._loop.call_soon(self._flush)
        elif is_first:
            self._flush()

    def data_received(self, data: bytes) -> None:
        self._awaits_reply = False
        worker = self.workers.get(self._received_slot)
        for message in self._reader.feed(data):
            if type(message) is JoinedResults:
                if self._shared_blocks:
                    self._release_inputs(message.ids)
                if worker is not None:
                    worker.on_results(message)
            elif type(message) is channel.Select:
                self._received_slot = message.slot
                worker = self.workers.get(message.slot)
            else:
                self._on_message(worker, message)
        if self._slow is not None and self.running()[0] is not self._slow:
            slow, self._slow = self._slow, None
            self._move_out(slow, f"it held up other models for more than {SLOW_BATCH_S:g} s")

    def _flush(self) -> None:
        parts, self._unsent = self._unsent, []
        if self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(parts)
            self._awaits_reply = self._has_sent_since_check = True
            if self._check_timer is None:
                self._check_timer = self._loop.call_later(_CHECK_INTERVAL_S, self._check_progress)

    def _on_message(self, worker: SharedWorker | None, message: channel.FromSharedWorker) -> None:
        if isinstance(message, channel.WorkResults):
            self._release_inputs(result.id for result in message.results)
        if worker is None:
            return
        if isinstance(message, channel.WorkResults):
            worker.on_results(message.results)
        elif isinstance(message, Log):
            worker.on_event(message)
        elif isinstance(message, channel.Loaded | channel.LoadFailed):
            worker.on_load_reply(message)
            self._begin_next_load()
        elif isinstance(message, channel.Unloaded) and message.has_user_code:
            self._move_out(worker)
        elif isinstance(message, channel.Unloaded):
            self.remove(worker, "was stopped")

    def _on_output(self, line: Log) -> None:
        """Handle native output, such as the stacks after a crash."""
        if (worker := self.running()[0]) is not None:
            worker.on_event(line)
        else:
            logger.log(line.level, "shared worker: %s", line.text)

    def _begin_next_load(self) -> None:
        waiting = self._waiting_to_load
        worker = next((each for each in waiting if each.has_requests()), None) or next(iter(waiting), None)
        self._loading = progress.IDLE if worker is None else worker.slot
        if worker is not None:
            del waiting[worker]
            worker.turn.set()

    # Keeping one version from harming the others.

    def _move_out(self, worker: SharedWorker, reason: str = "") -> None:
        if worker.slot in self.workers:
            self._owner.isolate(worker.spec, reason)
            worker.is_displaced = True
            self.remove(worker, "was replaced by one of its own")

    def _kill_as_hung(self, worker: SharedWorker | None) -> None:
        self._hung, self.accepts_workers = worker, False
        self.kill(is_hung=True)

    def _check_progress(self) -> None:
        """Look for a version that holds up the others. The checks pause while the process is idle."""
        self._check_timer = None
        if self._progress is None or not self.accepts_workers:
            return
        slot, since = self._progress.read()
        if slot != progress.IDLE or self._has_sent_since_check:
            self._check_timer = self._loop.call_later(_CHECK_INTERVAL_S, self._check_progress)
        self._has_sent_since_check = False
        seconds, running = time.monotonic() - since, self.workers.get(slot)
        if slot == progress.IDLE or seconds < SLOW_BATCH_S:
            return
        is_load_waiting = self._waiting_to_load or self._loading not in (slot, progress.IDLE)
        if not (is_load_waiting or any(each.has_requests() for each in self.workers.values() if each is not running)):
            return
        is_batch = running is not None and slot != self._loading
        if seconds > (HUNG_BATCH_S if is_batch else HUNG_LOAD_S):
            self._kill_as_hung(running)
        elif is_batch:
            self._slow = running

    async def _live(self, delay_s: float) -> None:
        try:
            await asyncio.sleep(delay_s)
            ending = await self._start_and_wait() if self.workers else ""
        except WorkerDied as error:
            self.accepts_workers = False
            self._end_workers(str(error))
            return
        self.accepts_workers = False
        if self.workers:
            # A process that dies before it has begun its first load must not be started again and again.
            has_begun = self.running()[1] > 0
            suspect = self._hung or (self.running()[0] if has_begun else self.workers.get(self._loading))
            for worker in self.workers.values():
                worker.is_displaced = worker is not self._timed_out
            self._owner.on_process_lost(self, ending, suspect)
            self._end_workers(ending)

    async def _start_and_wait(self) -> str:
        try:
            descriptor = create_memory(progress.SIZE)
        except OSError as error:
            raise WorkerDied(f"could not be started: {error}") from None
        try:
            await self.spawn(WorkerCommand(TITLE, self.threads, descriptors=[descriptor]), self._on_output)
            self._progress = progress.Progress(descriptor)
        except OSError as error:
            self.kill()
            raise WorkerDied(f"could not be started: {error}") from None
        finally:
            os.close(descriptor)
        if self.workers:
            self._begin_next_load()
        else:
            self.kill()
        return await self.ended()

    def _end_workers(self, ending: str) -> None:
        workers, self.workers = self.workers, {}
        for worker in workers.values():
            worker.end(ending)
