"""Models that between them use each part of the console's form and of its results."""

import joblib
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from support.server import write_files

MARKUP = """<img src=x onerror="document.title='run'"><b>bold</b>"""
HOSTILE_NAME = '<i>it\'s "a" #1 & 100%'

_TRITON = {
    "uneven/config.pbtxt": """
        backend: "python"
        version_policy: { all: {} }
        input [{ name: "a", data_type: TYPE_INT32, dims: [2] }, { name: "b", data_type: TYPE_FP32, dims: [3, 40, 40] }]
        output [{ name: "total", data_type: TYPE_FP32, dims: [1] }]
    """,
    **{
        f"uneven/{version}/model.py": f"""
            import numpy as np
            import triton_python_backend_utils as pb

            class TritonPythonModel:
                def execute(self, requests):
                    totals = [sum(each.as_numpy().sum() for each in request.inputs()) for request in requests]
                    tensors = [pb.Tensor("total", np.float32([total * {version}])) for total in totals]
                    return [pb.InferenceResponse([tensor]) for tensor in tensors]
        """
        for version in (1, 2)
    },
}

_PLAIN = {
    "broken.py": """
        raise RuntimeError("<b>no</b> weights")

        def predict(text: str) -> str: ...
    """,
    f"{HOSTILE_NAME}.py": """
        def predict(text: str) -> str:
            if text.startswith("fail"):
                raise ValueError(text)
            return text
    """,
    "kinds.py": '''
        from typing import Literal

        import numpy as np

        def predict(
            text: str, count: int, flag: bool, size: Literal["s", "m"], tags: list[str], x: np.ndarray,
            repeat: int = 2, loud: bool = False, mode: Literal["a", "b"] = "a", limit: float | None = 0.5,
        ) -> str:
            """Tells what it was given."""
            return f"{text}|{count}|{flag}|{size}|{tags}|{x.dtype}{x.tolist()}|{repeat}|{loud}|{mode}|{limit}"
    ''',
    "strict.py": """
        from typing import Annotated

        import inferry
        import msgspec

        def predict(name: str, size: Annotated[int, msgspec.Meta(ge=1)], k: int = 1) -> int:
            if k % 2 == 0:
                raise inferry.InvalidInput("k must be odd")
            return size * k
    """,
    "talk.py": """
        import asyncio
        from collections.abc import AsyncIterator

        async def generate(messages: list[dict[str, str]], mark: str = ";") -> AsyncIterator[str]:
            if messages[-1]["content"] == "fail":
                raise ValueError("no answer")
            for each in messages:
                yield f"{each['role'][0]}={each['content']}{mark}"
            while messages[-1]["content"] == "wait":
                await asyncio.sleep(0.01)
    """,
    "table.py": """
        import pandas as pd

        def predict(table: pd.DataFrame) -> dict[str, str]:
            return {"__proto__": ",".join(table.columns), "<b>": str(table.iloc[0].tolist())}
    """,
    "story.py": """
        import asyncio
        from collections.abc import AsyncIterator
        from pathlib import Path

        async def generate(prompt: str, gate: str = "", fail: bool = False) -> AsyncIterator[str]:
            try:
                yield f"{prompt}, "
                while gate and not Path(gate).exists():
                    await asyncio.sleep(0.01)
                if fail:
                    raise ValueError("lost the plot")
                yield "the end"
            finally:
                if gate:
                    Path(f"{gate}.closed").touch()

        async def stream(chunk: AsyncIterator[str]) -> AsyncIterator[str]:
            async for text in chunk:
                yield f"[{text}]"
    """,
    "vision.py": """
        import dataclasses

        import inferry

        SCORES = {"spot": 0.5, "middle": 0.999999, "centre": 0.9996, "edge": 0.0004}

        @dataclasses.dataclass
        class Seen:
            about: str
            colours: list[inferry.Concept]
            found: list[inferry.Region]
            copy: inferry.Image

        def predict(image: inferry.Image, note: str = "", margin: int | None = 0) -> Seen:
            picture = image.to_pil()
            shares = image.to_numpy().mean(axis=(0, 1)) / 255
            colours = [inferry.Concept(*pair) for pair in zip(("red", "green", "blue"), shares)]
            found = [inferry.Region((0.25, 0.25, 0.75, 0.5), [inferry.Concept(*each) for each in SCORES.items()])]
            return Seen(f"{picture.width}x{picture.height}{note}", colours, found, image)
    """,
}


def churn_pipeline():
    table = pd.DataFrame({"age": [20, 30, 40, 50.0], "plan": ["=basic", "plus"] * 2})
    encode = make_column_transformer((StandardScaler(), ["age"]), (OneHotEncoder(), ["plan"]))
    return make_pipeline(encode, LogisticRegression()).fit(table, ["stays", "stays", "leaves", "leaves"])


def write_models(folder):
    write_files(folder, _PLAIN | _TRITON)
    joblib.dump(churn_pipeline(), folder / "churn.joblib")
    iris = datasets.load_iris(as_frame=True)
    joblib.dump(LogisticRegression(max_iter=500).fit(iris.data, iris.target_names[iris.target]), folder / "iris.joblib")
    digits = datasets.load_digits(as_frame=True)
    joblib.dump(GaussianNB().fit(digits.data, digits.target), folder / "digits.joblib")
    joblib.dump(GaussianNB().fit(iris.data.to_numpy(), iris.target), folder / "unnamed.joblib")
    return folder
