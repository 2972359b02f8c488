"""Decides, when a worker has died, which of its calls fail and which run again; and words a call's failure."""

import re
from collections.abc import Callable, Iterator

from inferry.core.errors import Error, Interrupted, ModelError, Unavailable, show
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec, Settings
from inferry.core.worker import Failure
from inferry.engine import journal
from inferry.engine.call import Call
from inferry.engine.seat import Seat

#: A request that was alone in this many dying workers is the cause.
_DEATHS_TO_BLAME = 2


def condemned(
    seat: Seat, ending: str, settings: Settings, has_fallback: Callable[[Call], bool]
) -> Iterator[tuple[Call, Failure]]:
    """The calls that must fail, each with its reason. The suspects among the rest are marked to run alone.

    A call that `has_fallback` gets its next attempt on the previous version, and so fails here at its first death.
    """
    running = [] if seat.quit is not None and seat.quit.running == "unstarted" else seat.running()
    # If what hung was answered just before the kill, what ran next is innocent.
    hung = seat.hung is not None and set(seat.hung) <= set(running)
    suspects = set(seat.hung or ()) if hung else set(() if seat.is_blameless else running)
    # Sync and async work overlap, so under steady traffic a suspect that runs again is never quite alone.
    prime = {call.id for call in seat.held() if call.alone and call.id in suspects} or suspects
    for call in seat.held():
        call.alone |= call.id in suspects
        call.deaths += prime == {call.id}
        is_cause = prime == {call.id} and (call.deaths >= _DEATHS_TO_BLAME or has_fallback(call))
        guilty = is_cause or (hung and suspects == {call.id})
        started = call.id in suspects or call.id in running or call.id in seat.overlapping
        committed = call.stream is not None and call.stream.committed
        if not guilty and not (started and (committed or not settings.repeatable)):
            continue
        if call.id not in suspects:
            cause = "was killed because another request hung" if hung else ending
            yield call, Failure("Unavailable", f"this request's worker {cause}, and it cannot be run again")
        elif not guilty and len(suspects) > 1 and call.id in seat.overlapping:
            cause = "was killed because one of them hung" if hung else ending
            message = f"this request ran beside others in a worker that {cause}, and it cannot be run again"
            yield call, Failure("Unavailable", message)
        elif hung:
            yield call, Failure("DeadlineExceeded", f"the model ran past {settings.timeout_s:g} s (timeout_s)")
        else:
            yield call, Failure("ModelError", f"the worker {ending} while running this request")


def explain(call: Call, failure: Failure, spec: ModelSpec, *, debug: bool) -> Error:
    """The error for the caller. A model's fault is logged too, under an id that both have."""
    error = failure.exception()
    if not isinstance(error, ModelError):
        return Interrupted(failure.message) if isinstance(error, Unavailable) else error
    if spec.config is not None and not failure.traceback:  # A Triton model's own words, which callers match.
        return error
    request_id = show(call.name)
    detail, extra = (failure.traceback or failure.message).rstrip(), journal.fields(spec, [call])
    logger.error("model %s failed request %s:\n%s", Named(spec.name), request_id, detail, extra=extra)
    # A runner's own id for the request leads from our log to the runner's, and is of no use to the caller.
    message = re.sub(r" \(request '[^()]*'\)$", "", failure.message) if spec.runtime == "remote" else failure.message
    traceback = f"\n{failure.traceback.rstrip()}" if debug and failure.traceback else ""
    return ModelError(f"{message} (request {request_id}){traceback}")


def is_models_fault(call: Call, failure: Failure, spec: ModelSpec) -> bool:
    """Whether a failure that a worker has reported may show that its version is broken."""
    if failure.error == "DeadlineExceeded":
        return call.deadline is None
    # A Triton model answers a request that it refuses with an error of its own making, which has no traceback.
    return failure.error == "ModelError" and (spec.runtime != "triton" or bool(failure.traceback))
