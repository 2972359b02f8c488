"""Makes obstore's blocking calls cancellable, so that a stalled store cannot keep a process from ending."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from inferry.storage.objects import RequestCancelled

_T = TypeVar("_T")
_POLL_S = 0.05


def run_cancellable(call: Callable[[], _T], is_cancelled: Callable[[], bool]) -> _T:
    """Return `call()`, or raise `RequestCancelled`. A cancelled call runs on until its timeout, in a daemon thread."""
    result = concurrent.futures.Future[_T]()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    if not is_cancelled():
        threading.Thread(target=run, name="inferry-storage", daemon=True).start()
    while not is_cancelled():
        if concurrent.futures.wait([result], _POLL_S).done:
            return result.result()
    raise RequestCancelled("a request to the store was cancelled")
