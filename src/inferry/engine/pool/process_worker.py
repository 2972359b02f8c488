"""The front's end of a worker process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

from msgspec.structs import replace

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec, inheritable_environment
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.engine.pool.cpus import thread_variables
from inferry.engine.pool.orphan_reaper import OrphanReaper, new_mark
from inferry.engine.pool.process_output import ProcessOutput
from inferry.engine.pool.worker import OnEvent, OnResults, WorkerDied
from inferry.ipc import channel
from inferry.ipc.messages import AnyBatch, Batch, FatalExit, JoinedResults
from inferry.ipc.shared_memory import SHARE_FROM, Arena

#: How long a hung worker has to log its stacks.
_DUMP_TIMEOUT_S = 0.5
#: Copying a larger request into shared memory would hold up the event loop.
_MAX_COPIED_BYTES = 16 << 20


class ProcessWorker(asyncio.Protocol):
    """A `Worker` that is a child process. It is started by exec, so that it inherits no state."""

    def __init__(self, spec: ModelSpec, arena: Arena, reaper: OrphanReaper) -> None:
        self._reaper = reaper
        self._spec = spec
        self._arena = arena
        self._loop = asyncio.get_running_loop()
        self._reader: channel.Reader[channel.ToFront] = channel.Reader(channel.ToFront)
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._output: ProcessOutput | None = None
        self._load_reply: asyncio.Future[channel.Loaded | channel.LoadFailed | None] = self._loop.create_future()
        self._exited = asyncio.Event()
        self._channel_closed = asyncio.Event()
        #: Why the worker has ended, if its exit status would not tell.
        self._exit_reason: str | None = None
        self._is_dumping_stacks = False
        #: The shared memory that the child may be reading, by work id.
        self._shared_blocks: dict[int, list[memoryview]] = {}

    @property
    def pid(self) -> int | None:
        return None if self._process is None or self._exited.is_set() else self._process.pid

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self._on_results, self._on_event = on_results, on_event
        parent_end, child_end = socket.socketpair()
        try:
            with child_end:
                self._spawn(child_end.fileno())
            self._socket = parent_end
            self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=parent_end)
        except BaseException as error:
            parent_end.close()
            self._channel_closed.set()
            if self._process is None:
                self._exited.set()
            if isinstance(error, OSError):
                raise WorkerDied(f"could not be started: {error}") from None
            raise
        self.send(channel.Load(self._spec, captures=self._output is not None and self._output.is_logged))
        reply = await self._load_reply
        if reply is None:
            raise WorkerDied(f"{await self.ended()} while loading")
        if isinstance(reply, channel.LoadFailed):
            load_error = LoadError(reply.failure.message)
            if reply.failure.traceback:
                load_error.add_note(reply.failure.traceback)
            raise load_error
        return reply.description

    def run(self, batches: list[AnyBatch]) -> None:
        for batch in batches:
            if type(batch) is not Batch:
                continue
            for index, work in enumerate(batch.work):
                for tensor in work.inputs.values():
                    if len(tensor.data) >= SHARE_FROM:
                        may_copy = sum(len(each.data) for each in work.inputs.values()) <= _MAX_COPIED_BYTES
                        inputs = {name: self._share(work.id, each, may_copy) for name, each in work.inputs.items()}
                        batch.work[index] = replace(work, inputs=inputs)
                        break
        self.send(channel.Run(batches))

    def send(self, message: channel.ToWorker) -> None:
        if self._transport is not None and not self._transport.is_closing():
            for part in channel.frames(message):
                self._transport.write(part)

    def cancel(self, work_id: int) -> None:
        self.send(channel.Cancel(work_id))

    async def ended(self) -> str:
        await self._exited.wait()
        await self._channel_closed.wait()
        self._shared_blocks.clear()
        if self._exit_reason is not None:
            return self._exit_reason
        status = self._process.returncode if self._process else 1
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def stop(self) -> None:
        self.send(channel.Stop())

    def kill(self, *, is_hung: bool = False) -> None:
        if self._process is None or self._exited.is_set() or (self._is_dumping_stacks and not is_hung):
            return
        if is_hung:
            self._exit_reason, self._is_dumping_stacks = "was killed after it hung", True
            self._process.send_signal(channel.HUNG_SIGNAL)
            self._loop.call_later(_DUMP_TIMEOUT_S, self._kill_group)
        else:
            self._kill_group()

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, JoinedResults):
                for work_id in message.ids if self._shared_blocks else ():
                    self._shared_blocks.pop(work_id, None)
                self._on_results(message)
            elif isinstance(message, channel.WorkResults):
                for result in message.results if self._shared_blocks else ():
                    self._shared_blocks.pop(result.id, None)
                self._on_results(message.results)
            elif not isinstance(message, channel.Loaded | channel.LoadFailed):
                if isinstance(message, FatalExit):
                    self._exit_reason = message.reason
                self._on_event(message)
            elif not self._load_reply.done():
                self._load_reply.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._channel_closed.set()
        if not self._load_reply.done():
            self._load_reply.set_result(None)
        # A worker without a channel is useless. It gets a moment to exit by itself, so that its status tells why.
        self._loop.call_later(2, self.kill)

    def _spawn(self, channel_fd: int) -> None:
        descriptors = (channel_fd, self._arena.descriptor)
        arguments = [*descriptors, os.getpid(), self._spec.name]  # The name is only there to show in `ps`.
        mark = new_mark()
        output = self._output = ProcessOutput(self._on_event)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "inferry.workers.child", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output.stdout,
                stderr=output.stderr,
                pass_fds=descriptors,
                env=inheritable_environment() | mark | thread_variables(self._spec.settings.threads or 1),
                start_new_session=True,  # Ctrl-C reaches the front alone.
            )
        finally:
            output.close_child_ends()
            if self._process is None:
                output.close()
        threading.Thread(target=self._reap, args=(self._process,), name="inferry-reaper", daemon=True).start()
        self._reaper.watch(self._process.pid, mark)

    def _reap(self, process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit)

    def _kill_group(self) -> None:
        if self._process is not None and not self._exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # This also kills the processes that the model started.

    def _on_exit(self) -> None:
        assert self._process is not None
        self._kill_group()
        self._reaper.clean_up_after(self._process.pid)
        if self._output is not None:
            self._output.close()
        self._exited.set()
        # A process that the model forked may hold the channel open. What was written is still read.
        if not self._channel_closed.is_set():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    def _share(self, work_id: int, tensor: RawTensor, may_copy: bool) -> RawTensor:
        """Replace a large tensor's bytes with a reference to shared memory, or else with an attachment."""
        if tensor.datatype == "BYTES" or len(tensor.data) < SHARE_FROM:
            return tensor
        data = memoryview(tensor.data)
        if (offset := self._arena.offset_of(data)) is None:
            if not may_copy or (offset := self._arena.offset_of(data := self._arena.allocate(len(data)))) is None:
                return replace(tensor, data=channel.Attachment(tensor.data))
            data[:] = tensor.data
        self._shared_blocks.setdefault(work_id, []).append(data)
        return replace(tensor, data=channel.reference(offset, len(data)))
