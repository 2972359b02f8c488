"""Models of many kinds of signature. Each takes all that its signature allows."""

_HEAD = """
import dataclasses, enum
from collections.abc import Iterator
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec, numpy as np

import inferry
from inferry import Tensor
"""
_BODIES = {
    "scalars": """
class Result(TypedDict):
    loud: str
    size: int
    ratio: NotRequired[float]

def predict(text: str, count: int, ratio: float, flag: bool, note: str | None = None) -> Result:
    return {"loud": text.upper(), "size": count, **({"ratio": ratio} if flag else {})}
""",
    "options": """
def predict(text: str, times: int = 1, heat: float = 0.5, loud: bool = False, mode: Literal["a", "b"] = "a") -> str:
    "Gives the text back."
    return text
""",
    "rows": """
Rows = Annotated[np.ndarray, Tensor("float32", (-1, 2))]

@inferry.batched(max_size=4)
def predict(x: Rows) -> Rows:
    return x
""",
    "fixed": """
def predict(x: Annotated[np.ndarray, Tensor("int8", (2, 3))]) -> Annotated[np.ndarray, Tensor("int64", ())]:
    return np.array(x.sum())
""",
    "anything": """
def predict(x: np.ndarray) -> np.ndarray:
    return x
""",
    "binary": """
def predict(data: bytes) -> bytes:
    return data[:1]
""",
    "picture": """
def predict(image: inferry.Image) -> list[inferry.Concept]:
    return [inferry.Concept("large", float(len(image.data) > 100))]
""",
    "tree": """
class Colour(enum.Enum):
    RED = "red"
    BLACK = "black"

@dataclasses.dataclass
class Node:
    colour: Colour
    weight: Annotated[int, msgspec.Meta(ge=0, le=9)]
    children: list["Node"] = dataclasses.field(default_factory=list)

def predict(node: Node) -> Node | None:
    return node if node.weight else None
""",
    "another tree": """
class Node(TypedDict):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=8)]

def predict(nodes: list[Node], depth: Annotated[int, msgspec.Meta(ge=1)]) -> dict[str, int]:
    return {"count": len(nodes)}
""",
    "table": """
import pandas as pd

def predict(table: Annotated[pd.DataFrame, inferry.Columns(amount=float, country="category")]) -> np.ndarray:
    return np.zeros(len(table))
""",
    "ticks": """
def generate(prompt: str, loud: bool = False) -> Iterator[str]:
    yield from prompt[:2]
""",
    "relay": """
def stream(chunk: Iterator[str], prefix: str) -> Iterator[str]:
    yield from chunk
""",
}
FILES = {f"{name}.py": _HEAD + body for name, body in _BODIES.items()} | {
    "triton/config.pbtxt": """
        backend: "python"
        max_batch_size: 4
        input { name: "A" data_type: TYPE_UINT8 dims: 2 }
        output [{ name: "B" data_type: TYPE_UINT8 dims: 2 }, { name: "C" data_type: TYPE_BOOL dims: 2 }]
    """,
    "triton/1/model.py": """
        import triton_python_backend_utils as pb_utils

        class TritonPythonModel:
            def execute(self, requests):
                given = [pb_utils.get_input_tensor_by_name(each, "A").as_numpy() for each in requests]
                tensors = [[pb_utils.Tensor("B", a), pb_utils.Tensor("C", a > 0)] for a in given]
                return list(map(pb_utils.InferenceResponse, tensors))
    """,
}
