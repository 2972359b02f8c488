"""Kills a worker that has run past `timeout_s`. It has one timer, moved on when it fires, and not one a batch."""

import asyncio
import time

from inferry.core.errors import DeadlineExceeded
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.seat import Seat

_LAST_LOOK_S = 0.05
#: How long a worker has to give up its request, once its calls to other models have been failed.
_GIVE_UP_S = 1.0


def watch(seat: Seat, spec: ModelSpec, overdue: bool = False) -> None:
    seat.watchdog = None
    timeout, now, loop = spec.settings.timeout_s, time.monotonic(), asyncio.get_running_loop()
    if (due := seat.due(timeout)) is None or seat.hung is not None:
        return
    if seat.relay is not None:  # The time counts from when a model that this one calls has finished restarting.
        due = max(due, seat.relay.delayed_at + timeout)
    if due > now:
        seat.watchdog = loop.call_later(min(due - now + 0.001, timeout, 3600), watch, seat, spec)
    elif not overdue:  # If it was the front that was held up, the answer is waiting to be read.
        seat.watchdog = loop.call_later(_LAST_LOOK_S, watch, seat, spec, True)
    elif _interrupt_waits(seat, now, timeout):
        seat.watchdog = loop.call_later(_GIVE_UP_S, watch, seat, spec, True)
    else:
        logger.error("model %s ran past timeout_s (%g s)", Named(spec.name), timeout)
        seat.hung = seat.stuck(now, timeout)
        seat.worker.kill(is_hung=True)


def _interrupt_waits(seat: Seat, now: float, timeout: float) -> bool:
    """A worker that only waits for another model is sound, so the wait is ended in place of the worker, once."""
    if seat.relay is None or seat.interrupted_since == seat.heard_at:
        return False
    seat.interrupted_since = seat.heard_at
    error = DeadlineExceeded(f"the model ran past {timeout:g} s (timeout_s) while it waited for another model")
    return seat.relay.time_out(seat.stuck(now, timeout), error)
