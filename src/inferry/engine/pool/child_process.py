"""The front's end of a worker process: its start, its channel, its shared memory and its end."""

import abc
import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from inferry.core.descriptors import budget
from inferry.core.settings import inheritable_environment
from inferry.core.tensors import RawTensor
from inferry.engine.pool.cpus import thread_variables
from inferry.engine.pool.orphan_reaper import OrphanReaper, new_mark
from inferry.engine.pool.process_output import ProcessOutput
from inferry.engine.pool.worker import WorkerDied
from inferry.ipc import channel
from inferry.ipc.messages import AnyBatch, Batch, Log
from inferry.ipc.shared_memory import SHARE_FROM, Arena

#: How long a hung worker has to log its stacks.
_DUMP_TIMEOUT_S = 0.5
#: Copying a larger request into shared memory would hold up the event loop.
_MAX_COPIED_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class WorkerCommand:
    """How to start a worker process."""

    #: The name that the process shows in `ps`.
    title: str
    threads: int
    #: The command that runs `inferry.workers.child`.
    program: Sequence[str] = (sys.executable, "-P", "-u", "-m", "inferry.workers.child")
    #: The variables that are added to the server's own.
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: Further descriptors that the process inherits.
    descriptors: Sequence[int] = ()


class ChildProcess(asyncio.Protocol, abc.ABC):
    """A worker process. It is started by exec, so that it inherits no state. A subclass reads its messages."""

    def __init__(self, arena: Arena, reaper: OrphanReaper) -> None:
        self._arena, self._reaper = arena, reaper
        self._loop = asyncio.get_running_loop()
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._output: ProcessOutput | None = None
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

    @property
    def captures_output(self) -> bool:
        """Whether the process should send what its models print and log as messages."""
        return self._output is not None and self._output.is_logged

    async def spawn(self, command: WorkerCommand, on_output: Callable[[Log], None]) -> None:
        """Start the process and connect its channel. Raises `WorkerDied` if it cannot be started."""
        try:
            await budget.make_room_for_worker()
            self._socket, child_end = socket.socketpair()
            with child_end, contextlib.ExitStack() as undo:
                undo.callback(self._socket.close)
                self._execute(command, child_end.fileno(), on_output)
                child_end.close()
                self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=self._socket)
                undo.pop_all()
        except BaseException as error:
            self.mark_unstarted()
            if isinstance(error, OSError):
                raise WorkerDied(f"could not be started: {error}") from None
            raise

    def mark_unstarted(self) -> None:
        """Let `ended` return although the start has failed."""
        self._channel_closed.set()
        if self._process is None:
            self._exited.set()

    def send(self, message: channel.ToWorker) -> None:
        if self._transport is not None and not self._transport.is_closing():
            for part in channel.frames(message):
                self._transport.write(part)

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

    def kill(self, *, is_hung: bool = False) -> None:
        if self._process is None or self._exited.is_set() or (self._is_dumping_stacks and not is_hung):
            return
        if is_hung:
            self._exit_reason, self._is_dumping_stacks = "was killed after it hung", True
            self._process.send_signal(channel.HUNG_SIGNAL)
            self._loop.call_later(_DUMP_TIMEOUT_S, self._kill_group)
        else:
            self._kill_group()

    @abc.abstractmethod
    def data_received(self, data: bytes) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None:
        self._channel_closed.set()
        # A worker without a channel is useless. It gets a moment to exit by itself, so that its status tells why.
        self._loop.call_later(2, self.kill)

    def _share_large_inputs(self, batches: list[AnyBatch]) -> None:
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

    def _release_inputs(self, work_ids: Iterable[int]) -> None:
        for work_id in work_ids:
            self._shared_blocks.pop(work_id, None)

    def _execute(self, command: WorkerCommand, channel_fd: int, on_output: Callable[[Log], None]) -> None:
        descriptors = (channel_fd, self._arena.descriptor)
        arguments = [*descriptors, os.getpid(), *command.descriptors, command.title]
        mark = new_mark()
        output = self._output = ProcessOutput(on_output)
        try:
            self._process = subprocess.Popen(
                [*command.program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output.stdout,
                stderr=output.stderr,
                pass_fds=(*descriptors, *command.descriptors),
                env={**inheritable_environment(), **command.variables, **mark, **thread_variables(command.threads)},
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
