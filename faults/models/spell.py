"""Numbers each word of its input; a copy named `async` does so in async methods. `predict` counts open generators."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import inferry


class Spell(inferry.Model):
    open = 0

    def __init__(self):
        if Path(__file__).parent.name == "async":
            self.generate, self.stream = self._generate, self._stream

    def predict(self, word: str) -> int:
        return self.open

    def generate(self, word: str) -> Iterator[str]:
        yield from self.stream(word.split())

    def stream(self, word: Iterator[str]) -> Iterator[str]:
        with self._counted():
            for number, each in enumerate(word):
                if number % 16 == 15:
                    time.sleep(0.0001)
                yield f"{number}:{each}"

    async def _generate(self, word: str) -> AsyncIterator[str]:
        with self._counted():
            for number, each in enumerate(word.split()):
                await asyncio.sleep(0.001 * (number % 16 == 15))
                yield f"{number}:{each}"

    async def _stream(self, word: AsyncIterator[str]) -> AsyncIterator[str]:
        with self._counted():
            number = 0
            async for each in word:
                await asyncio.sleep(0.001 * (number % 16 == 15))
                yield f"{number}:{each}"
                number += 1

    @contextlib.contextmanager
    def _counted(self):
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1
