"""Kills a worker that has run past `timeout_s`.

Each worker has one timer, which is rescheduled when it fires. That is cheaper than a timer for each batch.
"""

import asyncio
import time

from inferry.core.errors import DeadlineExceeded
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.engine.pool.worker_state import WorkerState

#: If the front process itself was stalled, a result may be waiting unread. The watchdog checks again after this long.
_RECHECK_S = 0.05
#: How long a worker has to fail its request after its nested calls have been timed out.
_NESTED_CALL_GRACE_S = 1.0


def watch(state: WorkerState, spec: ModelSpec, is_recheck: bool = False) -> None:
    """Check the worker for a hang, and schedule the next check while it has work."""
    state.watchdog = None
    timeout, now, loop = spec.settings.timeout_s, time.monotonic(), asyncio.get_running_loop()
    if (deadline := state.hang_deadline(timeout)) is None or state.hung_ids is not None:
        return
    if state.nested_calls is not None:  # The timeout counts from when a called model finished restarting.
        deadline = max(deadline, state.nested_calls.delayed_at + timeout)
    if state.shared is not None:
        deadline = max(deadline, state.shared.delayed_until + timeout)
    if deadline > now:
        state.watchdog = loop.call_later(min(deadline - now + 0.001, timeout, 3600), watch, state, spec)
    elif not is_recheck:
        state.watchdog = loop.call_later(_RECHECK_S, watch, state, spec, True)
    elif _time_out_nested_calls(state, now, timeout):
        state.watchdog = loop.call_later(_NESTED_CALL_GRACE_S, watch, state, spec, True)
    else:
        logger.error("model %s ran past timeout_s (%g s)", Named(spec.name), timeout)
        state.hung_ids = state.stuck_ids(now, timeout)
        state.worker.kill(is_hung=True)


def _time_out_nested_calls(state: WorkerState, now: float, timeout: float) -> bool:
    """A worker that only waits for another model is healthy, so its nested calls are failed first, once."""
    if state.nested_calls is None or state.interrupted_at_progress == state.last_progress_at:
        return False
    state.interrupted_at_progress = state.last_progress_at
    error = DeadlineExceeded(f"the model ran past {timeout:g} s (timeout_s) while it waited for another model")
    return state.nested_calls.time_out(state.stuck_ids(now, timeout), error)
