"""Models for Clarifai's clients: ours, with each kind of value, and one written on its `ModelClass`."""

MODELS = {
    "words.py": '''
        from collections.abc import Iterator
        import inferry

        def predict(text: str, times: int = 1, lower: bool = False) -> str:
            """Shouts."""
            if text == "raise":
                raise ValueError("cannot take that")
            if text == "refuse":
                raise inferry.InvalidInput("will not take that")
            return (text.lower() if lower else text.upper()) * times

        def generate(text: str, end: str = "") -> Iterator[str]:
            for word in text.split():
                yield predict(word) + end

        def stream(text: Iterator[str], end: str = "") -> Iterator[str]:
            for number, word in enumerate(text):
                yield f"{number} {predict(word)}{end}"
    ''',
    "vision.py": """
        import dataclasses
        import inferry
        from inferry import Concept, Region

        @dataclasses.dataclass
        class Found:
            concepts: list[Concept]
            regions: list[Region]
            size: int

        def predict(image: inferry.Image) -> Found:
            concepts = [Concept("dog", 0.25), Concept("cat", 0.9), Concept("owl", 0.5), Concept("eel", -1)]
            return Found(concepts, [Region((0, 0.25, 0.5, 1), concepts[:1])], len(image.data))
    """,
    "media.py": """
        import inferry

        def predict(audio: inferry.Audio) -> inferry.Video:
            return inferry.Video(b"\\0\\0\\0\\x14ftypisom" + audio.data)
    """,
    "embed.py": """
        from typing import Annotated
        import numpy as np
        import inferry

        @inferry.batched
        def predict(text: list[str]) -> Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]:
            return np.array([[len(each), 0.5] for each in text], "f4")
    """,
    "echo.py": "import numpy as np\ndef predict(x: np.ndarray) -> np.ndarray: return x",
    "split.py": "import numpy as np\ndef predict(text: str) -> np.ndarray: return np.array(text.split())",
    "double.py": """
        from typing import Annotated
        import numpy as np
        import inferry

        Rows = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]

        @inferry.batched
        def predict(x: Rows) -> Rows:
            return x * 2
    """,
    "shapes.py": """
        import dataclasses
        from typing import TypedDict
        from inferry import Concept

        class Order(TypedDict):
            item: str
            count: int

        @dataclasses.dataclass
        class Seen:
            order: Order
            orders: list[Order]
            sizes: list[int]
            best: Concept
            raw: bytes
            half: float
            flag: bool
            note: str | None

        def predict(
            order: Order, tags: list[str], concepts: list[Concept], raw: bytes, n: int, flag: bool,
            more: list[int] | None = None
        ) -> Seen:
            assert type(order["count"]) is int
            best = max(concepts, key=lambda each: each.value)
            return Seen(order, [order] * n, [*map(len, tags), *(more or [])], best, raw[::-1], n / 2, not flag, None)
    """,
    "table.py": """
        from typing import Annotated
        import numpy as np
        import pandas as pd
        import inferry

        COLUMNS = {"petal width (cm)": float, "petal width cm": float, "class": str, "2nd": int}
        COLUMNS |= {"with_proto": bool, "größe²": float}

        def predict(table: Annotated[pd.DataFrame, inferry.Columns(**COLUMNS)]) -> np.ndarray:
            return np.array(["|".join(map(str, row)) for row in table[list(COLUMNS)].values.tolist()])
    """,
    "open.py": """
        import pandas as pd

        def predict(table: pd.DataFrame):
            return {"total": table["a b"] + table["c"], "name": table["name"].str.upper()}
    """,
    "loose.py": "def predict(text: str): return {'gap': float('nan'), 'raw': bytes([255]), 'text': text}",
    "broken.py": "def predict(x): ...\nraise OSError('no weights')",
    "theirs/model.py": '''
        from typing import Iterator, List, Tuple
        import numpy as np
        from clarifai.runners.models.model_class import ModelClass
        from clarifai.runners.utils.data_types import Concept, Image, NamedFields, Region, Text
        from clarifai.runners.utils.data_utils import Param

        class Theirs(ModelClass):
            def load_model(self):
                self.mark = "!"

            @ModelClass.method
            def spell(self, text: str) -> Iterator[str]:
                yield from text

            @ModelClass.method
            def predict(self, text: str, times: int = Param(default=1, description="How often.")) -> str:
                """Shouts."""
                if text == "raise":
                    raise ValueError("cannot take that")
                return text.upper() * times + self.mark

            @ModelClass.method
            def generate(self, text: str, end: str = "") -> Iterator[str]:
                for word in text.split():
                    yield self.predict(word, 1) + end

            @ModelClass.method
            def stream(self, text: Iterator[str], end: str = "") -> Iterator[str]:
                for number, word in enumerate(text):
                    yield f"{number} {word}{end}"

            @ModelClass.method
            def totals(self, items: Iterator[NamedFields(name=str, n=int)]) -> Iterator[int]:
                total = 0
                for item in items:
                    yield (total := total + item.n * len(item.name))

            @ModelClass.method
            def scale(self, x: np.ndarray, factor: float = 2.0) -> np.ndarray:
                return x * factor

            @ModelClass.method
            def look(self, image: Image) -> NamedFields(concepts=List[Concept], regions=List[Region], image=Image):
                concepts = [Concept(name="cat", value=0.5, id="c1")]
                regions = [Region(box=[0, 0.25, 0.5, 1], concepts=concepts)]
                return NamedFields(concepts=concepts, regions=regions, image=image)

            @ModelClass.method
            def nested(
                self, pair: Tuple[str, bytes], arrays: List[np.ndarray], note: Text, more: dict
            ) -> Tuple[bytes, List[np.ndarray], Text, dict]:
                return pair[0].encode() + pair[1], arrays, note, more

            @ModelClass.method
            def ping(self) -> bool:
                return True
    ''',
    "wrapper.py": """
        import inferry
        from clarifai.runners.models.model_class import ModelClass

        class Inner(ModelClass):
            @ModelClass.method
            def predict(self, text: str) -> str:
                return "inner"

        Inner.__module__ = "a_library"

        class Wrapper(inferry.Model):
            def predict(self, text: str) -> str:
                return f"outer {Inner().predict(text)}"
    """,
}
