"""Sends copies of answered requests to a shadow version, and compares its responses with those that clients got.

A copy is sent only after its client has been answered. When the shadow cannot keep up, copies are skipped.
"""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.tensors import RawTensor, byte_size, to_array
from inferry.engine.models.version import ModelVersion
from inferry.engine.requests.pending import PendingRequest, PendingResponse

#: The type of `Engine.infer`.
Infer: TypeAlias = Callable[[str, str, Request], PendingResponse]

_MAX_WAITING, _MAX_WAITING_BYTES = 512, 64 << 20
#: This many copies are with the shadow at one time.
_GROUP_SIZE = 16
#: The share of the event loop's time that sending and comparing copies may take.
_TIME_SHARE = 0.05
#: Larger responses are compared on a thread.
_INLINE_BYTES = 256 * 1024
#: Numbers that differ by less than this count as equal, since rounding may depend on the batch.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-8


@dataclasses.dataclass
class OutputReport:
    """How one output of the shadow differs from the live one. The differences are absolute, and only for numbers."""

    #: The number of requests in which the output differed.
    disagreed: int = 0
    max_difference: float = 0.0
    difference_sum: float = 0.0
    value_count: int = 0

    @property
    def mean_difference(self) -> float:
        return self.difference_sum / (self.value_count or 1)


@dataclasses.dataclass
class ShadowReport:
    """The numbers of copies, by what became of them. Those that `disagreed` are among those `compared`."""

    compared: int = 0
    disagreed: int = 0
    failed: int = 0
    skipped: int = 0
    outputs: dict[str, OutputReport] = dataclasses.field(default_factory=dict)

    def add(self, outputs: Mapping[str, OutputReport]) -> None:
        """Add the comparison of one request."""
        self.compared += 1
        self.disagreed += any(each.disagreed for each in outputs.values())
        for name, new in outputs.items():
            total = self.outputs.setdefault(name, OutputReport())
            total.disagreed += new.disagreed
            total.max_difference = max(total.max_difference, new.max_difference)
            total.difference_sum += new.difference_sum
            total.value_count += new.value_count


class Shadow:
    """The copies that wait for one shadow version."""

    def __init__(self, version: ModelVersion, report: ShadowReport, infer: Infer) -> None:
        self.version = version
        self._report, self._infer = report, infer
        self._waiting: deque[PendingRequest] = deque()
        self._waiting_bytes = 0
        self._task: asyncio.Task[None] | None = None

    def offer(self, answered: Sequence[PendingRequest]) -> None:
        """Streams and the steps of sequences are not copied, since skipping a part of one would change the rest."""
        for pending in answered:
            is_full = len(self._waiting) >= _MAX_WAITING or self._waiting_bytes >= _MAX_WAITING_BYTES
            if is_full or pending.info.method != "predict" or pending.worker_id is not None:
                self._report.skipped += 1
            else:
                self._waiting.append(pending)
                self._waiting_bytes += pending.info.size
        if self._waiting and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._send_waiting())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _send_waiting(self) -> None:
        while self._waiting:
            began_at = time.monotonic()
            group = [self._waiting.popleft() for _ in range(min(len(self._waiting), _GROUP_SIZE))]
            copies = [(live, copy) for live in group if (copy := self._send(live)) is not None]
            spent = time.monotonic() - began_at
            try:
                for live, copy in copies:
                    spent += await self._compare(live, copy)
            finally:
                for _, copy in copies:
                    copy.cancel()
            self._waiting_bytes -= sum(live.info.size for live in group)
            await asyncio.sleep(spent / _TIME_SHARE - spent)

    def _send(self, live: PendingRequest) -> PendingResponse | None:
        request = live.as_request()
        request.parameters = {**live.info.options, "method": live.info.name}
        request.outputs = live.info.outputs
        try:
            return self._infer(self.version.spec.name, self.version.spec.version, request)
        except Error:
            self._report.failed += 1
            return None

    async def _compare(self, live: PendingRequest, copy: PendingResponse) -> float:
        """Return the seconds that the comparison has taken on the event loop."""
        try:
            response = await copy
        except Error:
            self._report.failed += 1
            return 0
        began_at, expected = time.monotonic(), live.result()
        if sum(map(byte_size, expected.outputs.values())) > _INLINE_BYTES:
            self._report.add(await asyncio.to_thread(compare, expected, response))
        else:
            self._report.add(compare(expected, response))
        return time.monotonic() - began_at


def compare(live: Response, shadow: Response) -> dict[str, OutputReport]:
    return {name: _compare_tensors(tensor, shadow.outputs.get(name)) for name, tensor in live.outputs.items()}


def _compare_tensors(live: RawTensor, shadow: RawTensor | None) -> OutputReport:
    if shadow is None or shadow.shape != live.shape or (shadow.datatype == "BYTES") != (live.datatype == "BYTES"):
        return OutputReport(disagreed=1)
    if live.datatype == "BYTES":
        return OutputReport(disagreed=int(list(live.data) != list(shadow.data)))
    expected, found = to_array(live).ravel(), to_array(shadow).ravel()
    with np.errstate(all="ignore"):
        differences = np.abs(expected.astype(np.float64) - found.astype(np.float64))
        if live.datatype.startswith(("FP", "BF")):
            is_equal = np.allclose(found, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
        else:
            is_equal = np.array_equal(found, expected)
        finite = differences[np.isfinite(differences)]
        return OutputReport(int(not is_equal), float(finite.max(initial=0)), float(finite.sum()), len(finite))
