"""Decides which requests of a dead worker fail and which are retried, and turns a failure into a client's error.

The requests that were running when the worker died are suspects, and each is retried alone. A request fails if it is
shown to be the cause, or if it had started and must not run twice. All other requests return to the queue.
"""

from collections.abc import Callable, Iterator

from inferry.core.errors import DeadlineExceeded, Error, Interrupted, ModelError, Unavailable, show
from inferry.core.failure import Failure
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests import request_log
from inferry.engine.requests.pending import PendingRequest

#: A request that was the only suspect in this many crashes is their cause.
_CRASHES_TO_FAIL = 2


def requests_to_fail(
    state: WorkerState, ending: str, settings: Settings, has_fallback: Callable[[PendingRequest], bool]
) -> Iterator[tuple[PendingRequest, Failure]]:
    """Yield the requests that must fail, each with its reason, and mark the other suspects to run alone.

    A request that `has_fallback` is retried on the previous version, so it fails on this one at its first crash.
    """
    running = [] if state.fatal_exit is not None and state.fatal_exit.running == "unstarted" else state.running_ids()
    # If the hung request finished just before the kill, the request that ran next is not to blame.
    has_hung = state.hung_ids is not None and set(state.hung_ids) <= set(running)
    suspects = set(state.hung_ids or ()) if has_hung else set(() if state.is_blameless else running)
    # Synchronous and async work overlap, so under steady traffic a retried suspect is never quite alone.
    main_suspects = {each.id for each in state.held() if each.runs_alone and each.id in suspects} or suspects
    for pending in state.held():
        is_only_suspect = main_suspects == {pending.id}
        pending.runs_alone |= pending.id in suspects
        pending.crash_count += is_only_suspect
        has_crashed_it = is_only_suspect and (pending.crash_count >= _CRASHES_TO_FAIL or has_fallback(pending))
        is_cause = has_crashed_it or (has_hung and suspects == {pending.id})
        has_started = pending.id in suspects or pending.id in running or pending.id in state.concurrent
        if not is_cause and not (has_started and (pending.is_committed or not settings.repeatable)):
            continue
        if pending.id not in suspects:
            cause = "was killed because another request hung" if has_hung else ending
            yield pending, Failure("Unavailable", f"this request's worker {cause}, and it cannot be run again")
        elif not is_cause and len(suspects) > 1 and pending.id in state.concurrent:
            cause = "was killed because one of them hung" if has_hung else ending
            message = f"this request ran beside others in a worker that {cause}, and it cannot be run again"
            yield pending, Failure("Unavailable", message)
        elif has_hung:
            yield pending, Failure("DeadlineExceeded", f"the model ran past {settings.timeout_s:g} s (timeout_s)")
        else:
            yield pending, Failure("ModelError", f"the worker {ending} while running this request")


def to_client_error(pending: PendingRequest, failure: Failure, spec: ModelSpec, *, debug: bool) -> Error:
    """Return the error for the client. A model error is also logged, under a request id that the client is told."""
    error = failure.exception()
    if not isinstance(error, ModelError):
        return Interrupted(failure.message) if isinstance(error, Unavailable) else error
    if spec.serving.verbatim_errors and not failure.traceback:
        return error
    request_id = show(pending.log_id)
    detail, extra = (failure.traceback or failure.message).rstrip(), request_log.fields(spec, [pending])
    logger.error("model %s failed request %s:\n%s", Named(spec.name), request_id, detail, extra=extra)
    traceback = f"\n{failure.traceback.rstrip()}" if debug and failure.traceback else ""
    return ModelError(f"{failure.message} (request {request_id}){traceback}").tagged(error.tags)


def is_models_fault(pending: PendingRequest, failure: Failure, spec: ModelSpec) -> bool:
    """Return whether a failure that a worker has reported suggests that its version is broken."""
    error = failure.exception()
    if isinstance(error, DeadlineExceeded):
        return pending.deadline is None
    return isinstance(error, ModelError) and (bool(failure.traceback) or not spec.serving.errors_reject_requests)
