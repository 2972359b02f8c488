"""`--log-predictions`: passes answered requests to a process that writes them to files.

The front only copies tensors into a bounded buffer. When the writer or its disk is too slow, requests go unlogged.
"""

import asyncio
import contextlib
import dataclasses
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from inferry.core.batch_response import BatchResponse
from inferry.core.errors import InvalidInput
from inferry.core.logs import logger
from inferry.core.request import Response
from inferry.core.settings import ModelSpec, inheritable_environment
from inferry.core.tensors import byte_size
from inferry.engine.pool.cpus import thread_variables
from inferry.engine.pool.orphan_reaper import OrphanReaper, new_mark
from inferry.engine.requests.pending import PendingRequest, as_batch
from inferry.ipc import channel
from inferry.telemetry import prediction_writer
from inferry.telemetry.prediction_writer import AnsweredBatch

_MAX_BUFFERED_BYTES = 32 << 20
#: Copying a larger batch would hold up the event loop.
_MAX_BATCH_BYTES = 8 << 20
_RESTART_AFTER_S = 1.0
_CLOSE_TIMEOUT_S = 10.0


@dataclasses.dataclass(frozen=True)
class PredictionLogOptions:
    """Where predictions are logged, the share of requests that is logged, and the limit on all the files together."""

    folder: Path
    sample_rate: float = 1.0
    max_bytes: int = 1 << 30


class PredictionLog(asyncio.Protocol):
    """The front's end of the log. Creating it raises `InvalidInput` if the folder cannot be written."""

    def __init__(self, options: PredictionLogOptions, reaper: OrphanReaper) -> None:
        try:
            options.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"--log-predictions: cannot create {options.folder}: {error.strerror}") from None
        if not os.access(options.folder, os.W_OK | os.X_OK):
            raise InvalidInput(f"--log-predictions: cannot write to {options.folder}")
        #: The number of requests that were sampled, and could not be logged.
        self.dropped_count = 0
        self._options, self._reaper = options, reaper
        self._transport: asyncio.Transport | None = None
        self._reader: channel.Reader[prediction_writer.Dropped] = channel.Reader(prediction_writer.Dropped)
        self._task: asyncio.Task[None] | None = None
        self._disconnected = asyncio.Event()
        self._is_closing = False
        self._last_reason = ""

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep_running(await self._start_writer()))

    async def close(self) -> None:
        """Let the writer finish what it has been given."""
        self._is_closing = True
        if self._transport is not None:
            self._transport.close()
        if self._task is not None:
            await asyncio.wait([self._task], timeout=_CLOSE_TIMEOUT_S)
            self._task.cancel()

    def on_ended(self, spec: ModelSpec, requests: Sequence[PendingRequest], now: float) -> None:
        """Log the successful `predict` requests. This is an `Observer`."""
        rate = self._options.sample_rate
        by_outcome: dict[int, list[PendingRequest]] = {}
        for pending in () if spec.is_shadow else requests:
            is_answered = isinstance(pending.outcome, BatchResponse | Response) and pending.info.method == "predict"
            if is_answered and not pending.is_warmup and (rate == 1 or random.random() < rate):
                by_outcome.setdefault(id(pending.outcome), []).append(pending)
        for batch in by_outcome.values():
            self._send(spec, batch)

    def data_received(self, data: bytes) -> None:
        for dropped in self._reader.feed(data):
            self._drop(dropped.count, dropped.reason)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._disconnected.set()

    def _send(self, spec: ModelSpec, requests: list[PendingRequest]) -> None:
        outcome, transport = requests[0].outcome, self._transport
        assert isinstance(outcome, BatchResponse | Response)
        if transport is None or transport.is_closing() or transport.get_write_buffer_size() > _MAX_BUFFERED_BYTES:
            self._drop(len(requests), "they arrive faster than they can be written; lower --log-predictions-sample")
        elif (
            sum(each.info.size for each in requests) + sum(map(byte_size, outcome.outputs.values())) > _MAX_BATCH_BYTES
        ):
            self._drop(len(requests), f"their batch is over {_MAX_BATCH_BYTES >> 20} MB")
        else:
            message = AnsweredBatch(
                time=time.time(),
                model=spec.name,
                version=spec.version,
                ids=[each.log_id for each in requests],
                options=[each.info.options for each in requests],
                inputs=as_batch(requests),
                outputs=outcome.outputs,
                rows=outcome.rows if isinstance(outcome, BatchResponse) else [],
                positions=[each.position for each in requests],
            )
            transport.write(b"".join(channel.frames(message)))

    def _drop(self, count: int, reason: str) -> None:
        self.dropped_count += count
        if reason != self._last_reason:
            self._last_reason = reason
            logger.warning("some predictions are not logged, since %s", reason)

    async def _start_writer(self) -> "subprocess.Popen[bytes]":
        own_end, child_end = socket.socketpair()
        options, mark = self._options, new_mark()
        with child_end, contextlib.ExitStack() as undo:
            undo.enter_context(own_end)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", prediction_writer.__name__, str(options.folder), str(options.max_bytes)],
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=inheritable_environment() | mark | thread_variables(1),
                start_new_session=True,
            )
            undo.pop_all()
        self._reaper.watch(process.pid, mark)
        self._disconnected.clear()
        self._reader = channel.Reader(prediction_writer.Dropped)
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=own_end)
        return process

    async def _keep_running(self, process: "subprocess.Popen[bytes]") -> None:
        while True:
            try:
                await self._disconnected.wait()
                await asyncio.to_thread(process.wait)
            finally:
                process.kill()
                self._reaper.clean_up_after(process.pid)
            if self._is_closing:
                return
            logger.warning("the process that writes the prediction log has ended; starting another")
            await asyncio.sleep(_RESTART_AFTER_S)
            with contextlib.suppress(OSError):
                process = process if self._is_closing else await self._start_writer()
