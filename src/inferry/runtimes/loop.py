"""The event loop of a worker's model. All its async code shares it, so `load` can open what `predict` uses."""

import asyncio
import functools
import threading
import traceback
from collections.abc import Coroutine
from typing import Any


@functools.cache
def model_loop() -> asyncio.AbstractEventLoop:
    """It runs on a thread of its own, from the first call of this."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run, args=(loop,), name="inferry-loop", daemon=True).start()
    return loop


def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine on that loop, from another thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, model_loop()).result()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # From one of the model's tasks, and no reason to stop the others.
            traceback.print_exc()
