"""The event loop that all of a model's async code shares, so that `load` can open what `predict` uses."""

import asyncio
import functools
import threading
import traceback
from collections.abc import Coroutine
from typing import Any


@functools.cache
def model_loop() -> asyncio.AbstractEventLoop:
    """Return the loop. The first call starts it on its own thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run, args=(loop,), name="inferry-loop", daemon=True).start()
    return loop


def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine on the model's loop, from another thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, model_loop()).result()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # One task that raises these must not stop the model's other tasks.
            traceback.print_exc()
