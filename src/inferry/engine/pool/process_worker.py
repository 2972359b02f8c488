"""A worker that has a process to itself."""

import asyncio

from inferry.core.errors import LoadError
from inferry.core.failure import Failure
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.engine.environments import ModelEnvironment
from inferry.engine.pool.child_process import ChildProcess, WorkerCommand
from inferry.engine.pool.orphan_reaper import OrphanReaper
from inferry.engine.pool.worker import OnEvent, OnResults, WorkerDied
from inferry.ipc import channel
from inferry.ipc.messages import AnyBatch, FatalExit, JoinedResults
from inferry.ipc.shared_memory import Arena


class ProcessWorker(ChildProcess):
    """A `Worker` that is a child process, which runs one model version."""

    def __init__(
        self, spec: ModelSpec, arena: Arena, reaper: OrphanReaper, environment: ModelEnvironment | None = None
    ) -> None:
        """The `environment` must have been prepared. Without one, the worker runs in the server's."""
        super().__init__(arena, reaper)
        self._spec = spec
        self._reader: channel.Reader[channel.ToFront] = channel.Reader(channel.ToFront)
        self._environment = environment or ModelEnvironment()
        self._load_reply: asyncio.Future[channel.Loaded | channel.LoadFailed | None] = self._loop.create_future()

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self._on_results, self._on_event = on_results, on_event
        command = WorkerCommand(self._spec.name, self._spec.settings.threads or 1)
        await self.spawn(self._environment.adapt(command), on_event)
        self.send(channel.Load(self._spec, self.captures_output))
        reply = await self._load_reply
        if reply is None:
            raise WorkerDied(f"{await self.ended()} while loading")
        if isinstance(reply, channel.LoadFailed):
            raise load_error(reply.failure)
        return reply.description

    def run(self, batches: list[AnyBatch]) -> None:
        self._share_large_inputs(batches)
        self.send(channel.Run(batches))

    def cancel(self, work_id: int) -> None:
        self.send(channel.Cancel(work_id))

    def stop(self) -> None:
        self.send(channel.Stop())

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, JoinedResults):
                if self._shared_blocks:
                    self._release_inputs(message.ids)
                self._on_results(message)
            elif isinstance(message, channel.WorkResults):
                if self._shared_blocks:
                    self._release_inputs(result.id for result in message.results)
                self._on_results(message.results)
            elif not isinstance(message, channel.Loaded | channel.LoadFailed):
                if isinstance(message, FatalExit):
                    self._exit_reason = message.reason
                self._on_event(message)
            elif not self._load_reply.done():
                self._load_reply.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self._load_reply.done():
            self._load_reply.set_result(None)


def load_error(failure: Failure) -> LoadError:
    """Return the error for a load that a worker has reported as failed. Its note is the traceback."""
    error = LoadError(failure.message)
    if failure.traceback:
        error.add_note(failure.traceback)
    return error
