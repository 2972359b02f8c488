"""The models that the tests of the handles, the client and the commands call."""

MODELS = {
    "repeat.py": """
        import inferry

        def predict(text: str, repeat: int = 1) -> str:
            if text in inferry.__all__:
                raise getattr(inferry, text)("as asked")
            return text * (repeat // len(text))
    """,
    "whole.py": """
        from collections.abc import Iterator
        import numpy as np

        def predict(x: np.ndarray, mask: np.ndarray | None = None) -> dict:
            return {"x": x if mask is None else x * mask, "rank": x.ndim}

        def generate(x: np.ndarray) -> Iterator[dict]:
            yield {"x": x}

        def stream(x: Iterator[np.ndarray]) -> Iterator[dict]:
            for each in x:
                yield {"x": each}
    """,
    "nested.py": """
        from collections.abc import Iterator
        from typing import NamedTuple, TypedDict

        class Message(TypedDict):
            text: str

        class Span(NamedTuple):
            start: int
            stop: int

        def predict(messages: list[Message] | None = None, spans: list[Span] | None = None, span: Span | None = None,
                    bag: list | None = None, nulls: list[int | None] | None = None) -> list:
            return messages or spans or span or bag or nulls or []

        def stream(message: Iterator[Message], prefix: str, salt: bytes = b"") -> Iterator[str]:
            for each in message:
                yield prefix + each["text"] + salt.hex()
    """,
    "table.py": """
        import pandas as pd

        def predict(table: pd.DataFrame) -> pd.DataFrame:
            return table
    """,
    "kinds.py": """
        from collections.abc import Iterator
        from typing import Annotated, NamedTuple
        import numpy as np
        from inferry import Concept, Image, Tensor

        class Kinds(NamedTuple):
            image: Image
            text: str
            data: bytes
            concepts: list[Concept]
            x: np.ndarray

        def predict(image: Image, x: Annotated[np.ndarray, Tensor("uint8", (-1,))], limit: int | None = 1,
                    salt: bytes = b"", scale: float = float("inf"), flag: bool = False) -> Kinds:
            return Kinds(image, repr((limit, salt, scale, flag)), b"\\xff", [Concept("cat", 0.5)], x)

        def generate(image: Image, x: Annotated[np.ndarray, Tensor("uint8", (-1,))], limit: int | None = 1,
                     salt: bytes = b"", scale: float = float("inf"), flag: bool = False) -> Iterator[Kinds]:
            yield predict(image, x, limit, salt, scale, flag)
    """,
    "among.py": """
        import inferry

        @inferry.batched(max_size=4)
        def predict(n: list[int]) -> list[list[int]]:
            return [[one, len(n)] for one in n]
    """,
    "among.toml": "max_wait_ms = 60000",
    # Each word of a script is yielded, unless it names an error, is "wait" (for the file `gate`) or is "forever".
    "script.py": """
        import asyncio, itertools, pathlib
        from collections.abc import AsyncIterator
        import inferry

        async def generate(script: str, gate: str = "") -> AsyncIterator[str]:
            try:
                for word in itertools.cycle("x") if script == "forever" else script.split():
                    if word in inferry.__all__:
                        raise getattr(inferry, word)("as asked")
                    if word != "wait":
                        yield word
                        continue
                    pathlib.Path(gate + ".reached").touch()
                    while not pathlib.Path(gate).exists():
                        await asyncio.sleep(0.005)
            finally:
                if gate:
                    pathlib.Path(gate + ".closed").touch()

        async def stream(script: AsyncIterator[str], gate: str = "") -> AsyncIterator[str]:
            try:
                async for each in script:
                    if each == "return":
                        return
                    async for word in generate(each, gate if "wait" in each else ""):
                        yield word
            finally:
                if gate:
                    pathlib.Path(gate + ".closed").touch()
    """,
    "gated.py": """
        import os, time, inferry

        def predict(gate: str, refuse: bool = False) -> int:
            with open(gate + ".reached", "a") as file:
                file.write("x")
            while not os.path.exists(gate):
                time.sleep(0.005)
            if refuse:
                raise inferry.Unavailable("as asked")
            return os.getpid()
    """,
}


def only(*names):
    return {file: text for file, text in MODELS.items() if file.partition(".")[0] in names}


class Gate:
    """What `gated` and `script` wait for. `path` is what they are given."""

    def __init__(self, file):
        self.path, self.open = str(file), file.touch
        self.log = file.with_suffix(".reached")
        self.reached, self.closed = self.log.exists, file.with_suffix(".closed").exists
