"""Kills a worker that has run past `timeout_s`. It has one timer, moved on when it fires, and not one a batch."""

import asyncio
import time

from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.seat import Seat

_LAST_LOOK_S = 0.05


def watch(seat: Seat, spec: ModelSpec, overdue: bool = False) -> None:
    seat.watchdog = None
    timeout, now, loop = spec.settings.timeout_s, time.monotonic(), asyncio.get_running_loop()
    if (due := seat.due(timeout)) is None or seat.hung is not None:
        return
    if due > now:
        seat.watchdog = loop.call_later(min(due - now + 0.001, timeout, 3600), watch, seat, spec)
    elif not overdue:  # If it was the front that was held up, the answer is waiting to be read.
        seat.watchdog = loop.call_later(_LAST_LOOK_S, watch, seat, spec, True)
    else:
        logger.error("model %s ran past timeout_s (%g s)", Named(spec.name), timeout)
        seat.hung = seat.stuck(now, timeout)
        seat.worker.kill()
