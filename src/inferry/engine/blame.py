"""Decides, when a worker has died, which of its calls fail and which run again."""

from collections.abc import Iterator

from inferry.core.settings import Settings
from inferry.core.worker import Failure
from inferry.engine.call import Call
from inferry.engine.seat import Seat

#: A request that was alone in this many dying workers is the cause.
_DEATHS_TO_BLAME = 2


def condemned(seat: Seat, ending: str, settings: Settings) -> Iterator[tuple[Call, Failure]]:
    """The calls that must fail, each with its reason. The suspects among the rest are marked to run alone."""
    running = seat.running()
    # If what hung was answered just before the kill, what ran next is innocent.
    hung = seat.hung is not None and set(seat.hung) <= set(running)
    suspects = set(seat.hung or ()) if hung else set(running)
    # Sync and async work overlap, so under steady traffic a suspect that runs again is never quite alone.
    prime = {call.id for call in seat.held() if call.alone and call.id in suspects} or suspects
    for call in seat.held():
        call.alone |= call.id in suspects
        call.deaths += prime == {call.id}
        guilty = (hung and suspects == {call.id}) or (prime == {call.id} and call.deaths >= _DEATHS_TO_BLAME)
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
