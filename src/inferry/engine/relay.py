"""Makes the calls that one worker's model asks of other models. They queue and batch like any others."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from inferry.core.errors import DeadlineExceeded, Error, Forbidden, ModelError, Unavailable, show
from inferry.core.link import Flow
from inferry.core.metrics import Metrics
from inferry.core.worker import Ask, Failure, Reply
from inferry.engine.call import Call
from inferry.engine.link import EngineLink
from inferry.engine.seat import Seat

if TYPE_CHECKING:
    from inferry.engine.version import ModelVersion

_ORPHANED = Failure.of(Unavailable("the request that this call was made for has ended"))
#: A wrong name is in the calling model's code, whatever its own caller sent.
_WRONG_NAME = (
    "Request for unknown model",
    "unexpected inference",
    "missing input",
    "unknown parameter",
    "unknown method",
)


class Neighbourhood(Protocol):
    """What a model may ask of its engine."""

    metrics: Metrics
    loads_callees: bool
    #: Loads or unloads a model by name, with Triton's parameters. `None` where models may not.
    control: Callable[[str, str, Mapping[str, Any]], Awaitable[None]] | None

    def model(self, name: str, version: str = "") -> "ModelVersion": ...

    def is_ready(self, name: str, version: str = "") -> bool: ...

    async def require(self, name: str, version: str) -> "ModelVersion": ...


class Peers:
    """The models of one engine, and who is calling whom just now."""

    def __init__(self, engine: Neighbourhood) -> None:
        self.engine = engine
        self._calls: Counter[tuple[str, str]] = Counter()
        #: By model, the last moment at which one of its finished calls may have waited for a restart.
        self._delayed_at: dict[str, float] = {}

    @contextlib.contextmanager
    def calling(self, caller: str, callee: str) -> Iterator[None]:
        """Refuses to close a cycle, even one made of different requests: each would wait for the other's worker."""
        if way_back := self._way(callee, caller):
            raise ModelError(f"models may not call one another in a cycle: {' -> '.join([caller, *way_back])}")
        self._calls[caller, callee] += 1
        try:
            yield
        finally:
            self._delayed_at[caller] = max(self._delayed_at.get(caller, 0), self._unavailable_at(callee))
            self._calls -= Counter([(caller, callee)])

    def delayed_at(self, name: str) -> float:
        """The last moment at which a model that this one calls, directly or through others, was restarting."""
        open_calls = (self._unavailable_at(callee) for caller, callee in self._calls if caller == name)
        return max([self._delayed_at.get(name, 0), *open_calls])

    def _unavailable_at(self, name: str) -> float:
        try:
            return max(self.engine.model(name).restarting_at, self.delayed_at(name))
        except Error:
            return 0

    def _way(self, start: str, goal: str) -> list[str]:
        if start == goal:
            return [goal]
        onward = (self._way(callee, goal) for caller, callee in self._calls if caller == start)
        return next(([start, *way] for way in onward if way), [])


@dataclasses.dataclass
class _Errand:
    """One call to another model, from its first step to its end."""

    callee: str
    parents: list[Call]
    exits: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    flow: Flow | None = None
    steps: dict[int, asyncio.Task[None]] = dataclasses.field(default_factory=dict)


class Relay:
    def __init__(self, name: str, seat: Seat, peers: Peers) -> None:
        self._name = name
        self._seat = seat
        self._peers = peers
        self._errands: dict[int, _Errand] = {}

    def asked(self, ask: Ask) -> None:
        """Each ask but `close` gets exactly one reply."""
        if ask.verb == "close":
            self._finish(ask.flow)
            return
        if ask.flow < 0:
            self._errands[ask.id] = _Errand(ask.model, self._seat.find(ask.parents))
        errand = self._errands.get(ask.id if ask.flow < 0 else ask.flow)
        if errand is None:
            self._seat.worker.tell(Reply(ask.id, failure=_ORPHANED))
            return
        errand.steps[ask.id] = asyncio.create_task(self._step(ask, errand))
        if ask.flow < 0 and errand.parents and all(call.ended for call in errand.parents):
            self._finish(ask.id)

    def drop_orphans(self) -> None:
        """Withdraw the calls that were made only for requests that have ended."""
        for key, errand in list(self._errands.items()):
            if errand.parents and all(call.ended for call in errand.parents):
                self._finish(key)

    def close(self) -> None:
        for key in list(self._errands):
            self._finish(key)

    @property
    def delayed_at(self) -> float:
        return self._peers.delayed_at(self._name)

    def time_out(self, parents: Collection[int], error: DeadlineExceeded) -> bool:
        """Fail the calls that those requests may be waiting for. Says whether there were any."""
        keys = [
            key
            for key, errand in self._errands.items()
            if errand.steps and (not errand.parents or any(call.id in parents for call in errand.parents))
        ]
        for key in keys:
            self._finish(key, Failure.of(error))
        return bool(keys)

    async def _step(self, ask: Ask, errand: _Errand) -> None:
        reply = Reply(ask.id)
        try:
            if ask.verb in ("ready", "load", "unload", "metric", "restarting"):
                reply.value = await self._of_server(ask)
            elif errand.flow is None:
                await self._begin(ask, errand, reply)
            elif ask.verb == "send":
                await errand.flow.send(ask.request)
            else:
                reply.response = await errand.flow.receive()
        except Error as error:
            reply.failure = _failure(error, self._name, errand.callee) if errand.callee else Failure.of(error)
        del errand.steps[ask.id]
        self._seat.worker.tell(reply)
        if errand.flow is None:
            self._finish(ask.id)

    async def _of_server(self, ask: Ask) -> float:
        engine = self._peers.engine
        if ask.verb == "ready":
            return float(engine.is_ready(ask.model, ask.version))
        if ask.verb == "restarting":
            return time.monotonic() - self.delayed_at
        if ask.metric is not None:
            try:
                return engine.metrics.apply(ask.metric)
            except ValueError as error:
                raise ModelError(str(error)) from None
        if engine.control is None:
            raise Forbidden("explicit model load / unload is not allowed without --model-control-mode=explicit")
        with self._peers.calling(self._name, ask.model):
            await engine.control(ask.verb, ask.model, (ask.request and ask.request.parameters) or {})
        return 0

    async def _begin(self, ask: Ask, errand: _Errand, reply: Reply) -> None:
        errand.exits.enter_context(self._peers.calling(self._name, ask.model))
        if self._peers.engine.loads_callees:
            await self._peers.engine.require(ask.model, ask.version)
        link = EngineLink(lambda: self._peers.engine.model(ask.model, ask.version), ask.version)
        if (request := ask.request) is None:
            reply.served = await link.describe()
            return
        request.caller = errand.parents[0].caller if len(errand.parents) == 1 else None
        # A batch goes on for as long as any of its callers waits.
        inherited = [call.deadline for call in errand.parents if call.deadline is not None]
        if inherited and len(inherited) == len(errand.parents):
            request.deadline = min(max(inherited), request.deadline or max(inherited))
        if ask.verb == "call":
            reply.response = await link.call(request)
        else:
            errand.flow = await link.open(request)
            errand.exits.callback(errand.flow.close)

    def _finish(self, key: int, failure: Failure = _ORPHANED) -> None:
        if (errand := self._errands.pop(key, None)) is not None:
            errand.exits.close()
            for ask_id, step in errand.steps.items():
                step.cancel()
                self._seat.worker.tell(Reply(ask_id, failure=failure))


def _failure(error: Error, caller: str, callee: str) -> Failure:
    kind = ModelError if str(error).startswith(_WRONG_NAME) else type(error)
    return Failure.of(kind(f"{show(caller)} called {show(callee)}: {error}"))
