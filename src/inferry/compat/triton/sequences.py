"""Triton's sequences: requests that run in order on one worker, which may keep state for them.

A sequence takes a slot in a worker when it starts, and waits in the backlog while no slot is free. It releases the slot
when it ends, when it has been idle for too long, when one of its requests is cancelled, or when the worker dies.
"""

import asyncio
import dataclasses
import functools
from collections import deque
from typing import Any

from msgspec.structs import replace

from inferry.compat.triton import configuration
from inferry.compat.triton.configuration import SLOT, Config, datatype_of, read_file, zeros
from inferry.core.errors import Cancelled, Conflict, Error, Interrupted, InvalidInput, LoadError, ModelError, show
from inferry.core.request import Request, Response
from inferry.core.request_context import team_of
from inferry.core.settings import ModelSpec
from inferry.core.tensors import BadValue, RawTensor, from_bytes
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling.scheduler import Scheduler

_SHORT_IDLE_TIMEOUT_S = 1.0


@dataclasses.dataclass(eq=False)
class _Sequence:
    """The requests, slot and implicit state of one sequence."""

    id: int | str
    #: The name of the team that has started the sequence, if any.
    team: str
    #: The requests that have not been dispatched, each with its START flag.
    waiting: deque[tuple[PendingRequest, bool]] = dataclasses.field(default_factory=deque)
    running: PendingRequest | None = None
    worker: WorkerState | None = None
    slot: int = 0
    state: dict[str, RawTensor] = dataclasses.field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None


class SequenceScheduler:
    """Assigns sequences to worker slots, and passes each sequence's requests to the scheduler in order."""

    def __init__(self, spec: ModelSpec, config: Config, scheduler: Scheduler) -> None:
        settings, batch = config["sequence_batching"], max(config["max_batch_size"], 1)
        self._name, self._config, self._scheduler = spec.name, config, scheduler
        self._slots_per_worker = settings.get("oldest", {}).get("max_candidate_sequences") or batch
        self._idle_timeout_s = min(settings["max_sequence_idle_microseconds"] / 1e6, 1e9)
        #: For each state output, the input that receives it in the next request.
        self._state_inputs = {state["output_name"]: state["input_name"] for state in settings["state"]}
        self._initial_state = {state["input_name"]: _initial_tensor(state, spec, config) for state in settings["state"]}
        #: The sequences that accept more requests, by id.
        self._open: dict[int | str, _Sequence] = {}
        self._backlog: deque[_Sequence] = deque()
        #: Every sequence that holds a slot or waits for one.
        self.live: set[_Sequence] = set()
        self._removed_worker_count = scheduler.removed_worker_count

    def is_open(self, id: object) -> bool:
        return isinstance(id, int | str) and id in self._open

    def submit(
        self, request: Request, inputs: dict[str, RawTensor], info: RequestInfo, controls: dict[str, Any]
    ) -> PendingRequest:
        id, start, end = controls.get("sequence_id", 0), "sequence_start" in controls, "sequence_end" in controls
        model = f"model {show(self._name)}"
        if not id:
            raise InvalidInput(f"inference request to {model} must specify a non-zero or non-empty correlation ID")
        if info.rows != 1:
            raise InvalidInput(
                f"inference request to {model} must specify batch-size 1 due to requirements of sequence batcher"
            )
        self.update_workers()
        team = team_of(request.context).name
        # A model keeps its own state by id, so an id cannot be open for two teams at once.
        if any(each.team != team for each in self._with_id(id)):
            raise Conflict(f"sequence {show(id)} of {model} is in use with another key; choose another id")
        if id not in self._open and not start:
            raise InvalidInput(
                f"inference request for sequence {show(id)} to {model} must specify the START flag on the first "
                "request of the sequence"
            )
        inputs = inputs | configuration.controls(self._config, id, start=start, end=end, ready=True)
        pending = self._scheduler.hold(request, inputs, info)
        if (sequence := self._open.get(id)) is None:
            sequence = self._open[id] = _Sequence(id, team)
            self.live.add(sequence)
            self._backlog.append(sequence)
        if end:
            del self._open[id]
        pending.on_end = functools.partial(self._on_request_ended, sequence, info.outputs)
        sequence.waiting.append((pending, start))
        if sequence.timer is not None:
            sequence.timer.cancel()
        asyncio.get_running_loop().call_soon(self._advance, sequence)
        return pending

    def update_workers(self) -> None:
        """End the sequences whose workers have died, and give free slots to the sequences in the backlog."""
        if self._removed_worker_count != self._scheduler.removed_worker_count:
            self._removed_worker_count = self._scheduler.removed_worker_count
            workers = self._scheduler.workers
            for sequence in [each for each in self.live if each.worker and each.worker.id not in workers]:
                self._release(sequence, Interrupted(f"the worker of sequence {show(sequence.id)} has ended"))
        self._assign_backlog()

    def shorten_idle_timeout(self) -> None:
        """From now on only a model that is still running a request can continue a sequence, and it will do so soon."""
        self._idle_timeout_s = min(self._idle_timeout_s, _SHORT_IDLE_TIMEOUT_S)
        for sequence in list(self.live):
            self._advance(sequence)

    def close(self) -> None:
        """Stop waiting for further requests, since no more can arrive."""
        self._open.clear()
        for sequence in list(self.live):
            self._advance(sequence)

    def _with_id(self, id: int | str) -> list[_Sequence]:
        """Return the open sequence of this id, or else those that have been ended and are still running."""
        return [self._open[id]] if id in self._open else [each for each in self.live if each.id == id]

    def _assign_backlog(self) -> None:
        while self._backlog:
            workers = self._scheduler.workers.values()
            available = [worker for worker in workers if worker.is_open and len(worker.slots) < self._slots_per_worker]
            if not available:
                return
            sequence = self._backlog.popleft()
            worker = sequence.worker = min(available, key=lambda worker: len(worker.slots))
            sequence.slot = next(slot for slot in range(self._slots_per_worker) if slot not in worker.slots)
            worker.slots.add(sequence.slot)
            asyncio.get_running_loop().call_soon(self._advance, sequence)

    def _advance(self, sequence: _Sequence) -> None:
        self.update_workers()
        if sequence not in self.live or sequence.worker is None:
            return
        while sequence.waiting and sequence.running is None:
            self._run(sequence, *sequence.waiting.popleft())
        if sequence.running is not None:
            return
        if self._open.get(sequence.id) is not sequence:
            self._release(sequence)
            return
        if sequence.timer is not None:
            sequence.timer.cancel()
        sequence.timer = asyncio.get_running_loop().call_later(self._idle_timeout_s, self._release, sequence)

    def _run(self, sequence: _Sequence, pending: PendingRequest, start: bool) -> None:
        assert sequence.worker is not None
        info = pending.info
        if start:
            sequence.state = dict(self._initial_state)
        pending.inputs = dict(pending.inputs) | sequence.state
        if info.separate:
            pending.parameters = {**(pending.parameters or {}), SLOT: sequence.slot}
        key = (info.batch_key, *(tensor.shape for tensor in sequence.state.values()))
        outputs = tuple(dict.fromkeys([*info.outputs, *self._state_inputs]))
        # A stream may stay open until a later request of its sequence arrives, so that request must not wait for it.
        is_unary = info.method == "predict"
        pending.info = replace(info, batch_key=key, outputs=outputs, max_rows=info.max_rows if is_unary else 0)
        sequence.running = pending if is_unary else None
        self._scheduler.assign(pending, sequence.worker)

    def _on_request_ended(self, sequence: _Sequence, requested: tuple[str, ...], pending: PendingRequest) -> None:
        if isinstance(response := pending.outcome, Response) and self._state_inputs and pending is sequence.running:
            if missing := self._state_inputs.keys() - response.outputs.keys():
                pending.outcome = ModelError(f"the model returned no {show(min(missing))}, which is its state")
            else:
                sequence.state = {self._state_inputs[name]: response.outputs[name] for name in self._state_inputs}
                response.outputs = {name: tensor for name, tensor in response.outputs.items() if name in requested}
        was_dispatched = pending.started_at or pending.worker_id is not None
        if isinstance(pending.outcome, asyncio.CancelledError) or not was_dispatched:
            # Later requests would depend on a request that may never have run.
            self._release(sequence, Cancelled(f"sequence {show(sequence.id)} has lost an earlier request"))
        elif pending is sequence.running:
            sequence.running = None
            asyncio.get_running_loop().call_soon(self._advance, sequence)

    def _release(self, sequence: _Sequence, error: Error | None = None) -> None:
        if sequence not in self.live:
            return
        self.live.remove(sequence)
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
        if sequence.timer is not None:
            sequence.timer.cancel()
        if sequence.worker is None:
            self._backlog.remove(sequence)
        else:
            sequence.worker.slots.discard(sequence.slot)
        while error is not None and sequence.waiting:
            sequence.waiting.popleft()[0].abort(error)
        self._assign_backlog()
        self._scheduler.dispatcher.dispatch_soon()


def _initial_tensor(state: Config, spec: ModelSpec, config: Config) -> RawTensor:
    """Return a state's first value. Without an `initial_state` it is zeros, with size 1 on each variable axis."""
    initial: Config = next(iter(state["initial_state"]), {})
    shape = (*[1] * bool(config["max_batch_size"]), *map(abs, (initial or state)["dims"]))
    datatype = datatype_of(state["data_type"])
    try:
        if "data_file" in initial:
            return from_bytes(datatype, shape, read_file(spec.folder, f"initial_state/{initial['data_file']}"))
        return zeros(datatype, shape)
    except BadValue as error:
        raise LoadError(f"the state {show(state['input_name'])}: {error}") from None
