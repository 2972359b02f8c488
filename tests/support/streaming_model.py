"""Models that do as each word says, and write down what they did. A test appends the choice of one class."""

import asyncio
import ctypes
import json
import os
import resource
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import inferry

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
HERE = Path(__file__).parent
local = threading.local()
running = threading.Lock()


def note(entry):
    with (HERE / "notes.log").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def waiting(word):
    """`wait-X` awaits the file of that name where it can, and `block-X` never lets go."""
    return word.startswith(("wait", "block")) and not (HERE / word).exists()


def obey(word):
    """The chunks that a word gives."""
    kind, _, rest = word.partition("-")
    if word.startswith(("wait", "block", "segfault", "hang")):
        note(word)
    while waiting(word):
        time.sleep(0.005)
    match kind:
        case "raise":
            raise ValueError(f"cannot take {word}")
        case "refuse":
            raise inferry.InvalidInput(f"will not take {word}")
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            ctypes.PyDLL(None).sleep(170)  # In native code, holding the GIL.
        case "wait" | "block" | "skip":
            pass
        case "slow":
            time.sleep(float(rest))
        case "pid":
            yield str(os.getpid())
        case "until":
            while not (HERE / word).exists():
                time.sleep(0.002)
                yield "."
        case "flood":
            for number in range(int(rest.partition("-")[0])):
                note(word)
                yield f"{number:<65536}"
        case "set":
            local.value = rest
        case "get":
            yield local.value
        case "alone":
            assert running.acquire(blocking=False), "other code is running"
            time.sleep(0.002)
            running.release()
            yield "ALONE"
        case _:
            yield word.upper()


async def obey_async(word):
    if word.startswith("wait"):
        note(word)
        while waiting(word):
            await asyncio.sleep(0.005)
    else:
        for chunk in obey(word):
            yield chunk


class Sync:
    def predict(self, word: str) -> str:
        return "".join(self.stream(word.split()))

    def generate(self, word: str, tag: str = "") -> Iterator[str]:
        yield from self.stream(word.split(), tag)

    def stream(self, word: Iterator[str], tag: str = "") -> Iterator[str]:
        note(f"open {tag}")
        try:
            for each in word:
                yield from obey(each)
            note(f"end {tag}")
        finally:
            note(f"finally {tag}")


class Async:
    async def predict(self, word: str, tag: str = "") -> str:
        return "".join([chunk async for chunk in Async.generate(self, word, tag)])

    async def generate(self, word: str, tag: str = "") -> AsyncIterator[str]:
        note(f"open {tag}")
        try:
            for each in word.split():
                async for chunk in obey_async(each):
                    yield chunk
            note(f"end {tag}")
        finally:
            await asyncio.sleep(0)
            note(f"finally {tag}")

    async def stream(self, word: AsyncIterator[str], tag: str = "") -> AsyncIterator[str]:
        note(f"open {tag}")
        try:
            async for each in word:
                async for chunk in obey_async(each):
                    yield chunk
            note(f"end {tag}")
        finally:
            await asyncio.sleep(0)
            note(f"finally {tag}")


class Mixed(Async):
    def predict(self, word: str) -> str:
        return "".join(chunk for each in word.split() for chunk in obey(each))


class Relayed(Async):
    async def stream(self, word: AsyncIterator[str], tag: str = "") -> AsyncIterator[str]:
        """Reads its input in another task, as a model that listens while it speaks does."""
        heard = asyncio.Queue()

        async def listen():
            try:
                async for each in word:
                    heard.put_nowait(each)
            finally:
                heard.put_nowait(None)
                note(f"finally {tag}")

        self.listener = asyncio.create_task(listen())
        while (each := await heard.get()) not in (None, "stop"):
            async for chunk in obey_async(each):
                yield chunk
