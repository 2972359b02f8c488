"""Reads a checked request's controls, and so decides how it waits: in the queue, in its sequence, or not at all."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from inferry.core.errors import InvalidInput, show
from inferry.core.request import Request, Response
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.engine.cache import ResponseCache
from inferry.engine.call import Call
from inferry.engine.checks import Form
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequences import Sequences
from inferry.engine.waiting import Terms

_LOWEST_PRIORITY = 2**31
_NO_POLICY = {
    "timeout_action": "REJECT",
    "default_timeout_microseconds": 0,
    "allow_timeout_override": False,
    "max_queue_size": 0,
}


class Admission:
    def __init__(
        self, spec: ModelSpec, description: Description, scheduler: Scheduler, cache: ResponseCache | None
    ) -> None:
        """It reads the files of a model's initial state, and raises `LoadError` if it cannot."""
        config = self._config = description.config
        self._scheduler = scheduler
        self._batching = (config or {}).get("dynamic_batching", {})
        self._cache = cache if config and config.get("response_cache", {}).get("enable") else None
        self.sequences = Sequences(spec, config, scheduler) if config and "sequence_batching" in config else None
        self.forget_answers()
        #: Whether a request with no parameters can go straight to the scheduler.
        self.is_plain = not (self._cache or self.sequences) and self._terms(0, 0) == Terms()

    def forget_answers(self) -> None:
        self._owner = secrets.token_bytes(16)

    def admit(self, request: Request, inputs: dict[str, RawTensor], form: Form) -> Call:
        parameters = request.parameters or {}
        controls = {name: _unsigned(name, parameters[name]) for name in ("priority", "timeout") if name in parameters}
        if self._config is not None and parameters:
            controls |= _sequence_controls(parameters)
        if self.sequences is not None:
            call = self.sequences.submit(request, inputs, form, controls)
        else:
            terms = self._terms(controls.get("priority", 0), controls.get("timeout", 0))
            call = (self._scheduler.submit if self._cache is None else self._through_cache)(
                request, inputs, form, terms
            )
        if form.separate and (controls or form.options):
            call.parameters = form.options | controls
        return call

    def _through_cache(self, request: Request, inputs: dict[str, RawTensor], form: Form, terms: Terms) -> Call:
        assert self._cache is not None
        key = self._cache.key(self._owner, inputs, form)
        if (known := self._cache.get(key)) is None:
            call = self._scheduler.submit(request, inputs, form, terms)
            call.on_end = functools.partial(self._keep, key)
        else:
            call = self._scheduler.new_call(request, inputs, form)
            call.end(replace(known, id=request.id))
        return call

    def _keep(self, key: bytes, call: Call) -> None:
        if self._cache is not None and isinstance(call.outcome, Response):
            self._scheduler.statistics.cache_misses += 1
            self._cache.put(key, call.outcome)

    def _terms(self, priority: int, microseconds: int) -> Terms:
        """Ranks are even, so that a request which is delayed can go behind its own level and before the next."""
        if self._config is None:  # 1 is the most urgent, and a request that names none comes after all that do.
            rank = priority and 2 * (min(priority, _LOWEST_PRIORITY) - _LOWEST_PRIORITY - 1)
            return Terms(rank, _seconds(microseconds))
        usual = self._batching.get("default_priority_level", 0)
        level = priority if 0 < priority <= self._batching.get("priority_levels", 0) else usual
        policy = self._batching.get("priority_queue_policy", {}).get(str(level))
        policy = policy or self._batching.get("default_queue_policy", _NO_POLICY)
        timeout = policy["default_timeout_microseconds"]
        if policy["allow_timeout_override"] and microseconds:
            timeout = min(timeout or microseconds, microseconds)
        rank = 2 * (min(level, _LOWEST_PRIORITY) - min(usual, _LOWEST_PRIORITY))
        return Terms(rank, _seconds(timeout), policy["timeout_action"] == "DELAY", policy["max_queue_size"])


def _seconds(microseconds: int) -> float | None:
    return min(microseconds / 1e6, 1e9) or None


def _unsigned(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        expected = "a whole number of microseconds" if name == "timeout" else "a whole number that is not negative"
        raise InvalidInput(f"parameter {name!r}: expected {expected}, got {show(value)}")
    return value


def _sequence_controls(parameters: Mapping[str, Any]) -> dict[str, Any]:
    controls = {}
    if id := parameters.get("sequence_id"):
        controls["sequence_id"] = id if isinstance(id, str) else _unsigned("sequence_id", id)
    for name in ("sequence_start", "sequence_end"):
        if type(value := parameters.get(name, False)) is not bool:
            raise InvalidInput(f"parameter {name!r}: expected true or false, got {show(value)}")
        if value:
            controls[name] = True
    return controls
