"""Makes the calls that a worker's model directs at other models. `workers.nested_calls` is the worker's side."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any

from inferry.core.backend import CallStream, ModelBackend
from inferry.core.errors import DeadlineExceeded, Error, ErrorTag, Forbidden, ModelError, Unavailable, show
from inferry.core.failure import Failure
from inferry.core.metrics import Metrics
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.pending import PendingRequest
from inferry.ipc.messages import NestedCall, NestedCallReply

_ORPHANED = Failure.of(Unavailable("the request that this call was made for has ended"))


class CallGraph:
    """Records which models are calling which at the moment, to refuse cycles and to allow for restarts."""

    def __init__(self, restarting_at: Callable[[str], float]) -> None:
        """`restarting_at` returns the last time that a model's requests had to wait for a worker to load."""
        self._restarting_at = restarting_at
        self._edges: Counter[tuple[str, str]] = Counter()
        #: By model, the last time that one of its finished calls may have waited for a restart.
        self._delayed_at: dict[str, float] = {}

    @contextlib.contextmanager
    def calling(self, caller: str, callee: str) -> Iterator[None]:
        """Record a call. A cycle is refused even across different requests, since the workers would deadlock."""
        if path_back := self._find_path(callee, caller):
            raise ModelError(f"models may not call one another in a cycle: {' -> '.join([caller, *path_back])}")
        self._edges[caller, callee] += 1
        try:
            yield
        finally:
            self._delayed_at[caller] = max(self._delayed_at.get(caller, 0), self._unavailable_at(callee))
            self._edges -= Counter([(caller, callee)])

    def delayed_at(self, name: str) -> float:
        """Return the last time that a model which `name` calls, directly or indirectly, was restarting."""
        open_calls = (self._unavailable_at(callee) for caller, callee in self._edges if caller == name)
        return max([self._delayed_at.get(name, 0), *open_calls])

    def _unavailable_at(self, name: str) -> float:
        try:
            return max(self._restarting_at(name), self.delayed_at(name))
        except Error:
            return 0

    def _find_path(self, start: str, goal: str) -> list[str]:
        if start == goal:
            return [goal]
        paths = (self._find_path(callee, goal) for caller, callee in self._edges if caller == start)
        return next(([start, *path] for path in paths if path), [])


@dataclasses.dataclass
class NestedCallServices:
    """What a model's code may use of the engine."""

    call_graph: CallGraph
    metrics: Metrics
    connect: Callable[[str, str], Awaitable[ModelBackend]]
    is_ready: Callable[[str, str], bool]
    #: Loads or unloads a model, given the verb, the name and parameters. It is `None` unless a plug-in allows that.
    control: Callable[[str, str, Mapping[str, Any]], Awaitable[None]] | None = None


@dataclasses.dataclass
class _OpenCall:
    """One nested call, from its first step to its end."""

    callee: str
    parents: list[PendingRequest]
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    stream: CallStream | None = None
    steps: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)

    @property
    def is_orphan(self) -> bool:
        return bool(self.parents) and all(parent.ended for parent in self.parents)


class NestedCallHandler:
    """Handles the nested calls of one worker. They are queued and batched like any client's requests."""

    def __init__(self, model_name: str, state: WorkerState, services: NestedCallServices) -> None:
        self._name = model_name
        self._state = state
        self._services = services
        self._calls: dict[int, _OpenCall] = {}

    @property
    def delayed_at(self) -> float:
        """The last time that a model which this one calls was restarting."""
        return self._services.call_graph.delayed_at(self._name)

    def handle(self, step: NestedCall) -> None:
        """Start one step. Each step except `close` gets exactly one reply."""
        if step.verb == "close":
            self._finish(step.stream_id)
            return
        is_first = step.stream_id < 0
        if is_first:
            self._calls[step.id] = _OpenCall(step.model, self._state.find(step.parents))
        if (call := self._calls.get(step.id if is_first else step.stream_id)) is None:
            self._state.worker.send(NestedCallReply(step.id, failure=_ORPHANED))
            return
        call.steps[step.id] = asyncio.create_task(self._run_step(step, call))
        if is_first and call.is_orphan:
            self._finish(step.id)

    def cancel_orphans(self) -> None:
        """Cancel the calls whose parent requests have all ended."""
        for id in [id for id, call in self._calls.items() if call.is_orphan]:
            self._finish(id)

    def time_out(self, parent_ids: Collection[int], error: DeadlineExceeded) -> bool:
        """Fail the calls that those requests may be waiting for. Return whether there were any."""
        ids = [
            id
            for id, call in self._calls.items()
            if call.steps and (not call.parents or any(parent.id in parent_ids for parent in call.parents))
        ]
        for id in ids:
            self._finish(id, Failure.of(error))
        return bool(ids)

    def close(self) -> None:
        for id in list(self._calls):
            self._finish(id)

    async def _run_step(self, step: NestedCall, call: _OpenCall) -> None:
        reply = NestedCallReply(step.id)
        try:
            if step.verb in ("ready", "load", "unload", "metric", "restarting"):
                reply.value = await self._query_server(step)
            elif call.stream is None:
                await self._begin(step, call, reply)
            elif step.verb == "send":
                await call.stream.send(step.request)
            else:
                reply.response = await call.stream.receive()
        except Error as error:
            reply.failure = Failure.of(self._as_callers_error(error, call.callee) if call.callee else error)
        del call.steps[step.id]
        self._state.worker.send(reply)
        if call.stream is None:
            self._finish(step.id)

    async def _query_server(self, step: NestedCall) -> float:
        services = self._services
        if step.verb == "ready":
            return float(services.is_ready(step.model, step.version))
        if step.verb == "restarting":
            return time.monotonic() - self.delayed_at
        if step.metric is not None:
            try:
                return services.metrics.apply(step.metric)
            except ValueError as error:
                raise ModelError(str(error)) from None
        if services.control is None:
            raise Forbidden("explicit model load / unload is not allowed without --model-control-mode=explicit")
        with services.call_graph.calling(self._name, step.model):
            await services.control(step.verb, step.model, (step.request and step.request.parameters) or {})
        return 0

    async def _begin(self, step: NestedCall, call: _OpenCall, reply: NestedCallReply) -> None:
        call.cleanup.enter_context(self._services.call_graph.calling(self._name, step.model))
        backend = await self._services.connect(step.model, step.version)
        if (request := step.request) is None:
            reply.info = await backend.describe()
            return
        request.context = call.parents[0].context if len(call.parents) == 1 else None
        # A call that is made for a batch continues for as long as any client of that batch waits.
        deadlines = [parent.deadline for parent in call.parents if parent.deadline is not None]
        if deadlines and len(deadlines) == len(call.parents):
            request.deadline = min(max(deadlines), request.deadline or max(deadlines))
        if step.verb == "call":
            reply.response = await backend.call(request)
        else:
            call.stream = await backend.open(request)
            call.cleanup.callback(call.stream.close)

    def _as_callers_error(self, error: Error, callee: str) -> Error:
        """A wrong name is a bug in the calling model's code, and not a mistake of that model's client."""
        kind = ModelError if ErrorTag.WRONG_NAME in error.tags else type(error)
        return kind(f"{show(self._name)} called {show(callee)}: {error}")

    def _finish(self, id: int, failure: Failure = _ORPHANED) -> None:
        if (call := self._calls.pop(id, None)) is not None:
            call.cleanup.close()
            for step_id, task in call.steps.items():
                task.cancel()
                self._state.worker.send(NestedCallReply(step_id, failure=failure))
