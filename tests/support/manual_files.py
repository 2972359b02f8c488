"""The models and files that the manual's examples name, by file name.

`distilgpt2`, `resnet-50` and `embed` are stand-ins with the real ones' inputs and options. The real ones are served in
test_hugging_face.py and test_examples.py.
"""

import functools
import io

import joblib
import numpy as np
import pandas as pd
import PIL.Image
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from support.manual import blocks

CUSTOMERS = pd.DataFrame(
    {"id": [7, 8, 9, 10], "age": [41, 23, 35, 60], "plan": ["pro", "free"] * 2, "spend": [9.5, None, 30, 0]}
)

CLASSIFIER = """
    import inferry

    def predict(image: inferry.Image, top_k: int = 5) -> list[inferry.Concept]:
        return [inferry.Concept(f"class {index}", 1 / (index + 2)) for index in range(top_k)]
"""
GENERATOR = """
    from collections.abc import Iterator

    def generate(prompt: str, max_tokens: int = 64) -> Iterator[str]:
        yield from [" The", " New", " York"][:max_tokens]
"""
EMBEDDER = """
    import numpy as np
    import inferry

    @inferry.batched
    def predict(text: list[str]) -> np.ndarray:
        return np.ones((len(text), 384), np.float32)
"""
PETS = """
    import inferry

    class Pets(inferry.Model):
        def predict(self, text: str) -> list[inferry.Concept]:
            scores = {"cat": 0.6, "dog": 0.1, self.settings.get("greeting", "hello"): 0.3}
            return [inferry.Concept(*each) for each in scores.items()]
"""
EVERY_METHOD = """
    from collections.abc import Iterator

    def predict(text: str, lower: bool = False) -> dict[str, float]:
        return {"score": 0.5}

    def generate(prompt: str) -> Iterator[str]:
        yield from [prompt, " more\\n"]

    def stream(chunk: Iterator[str]) -> Iterator[str]:
        yield from map(str.upper, chunk)
"""
TRITON_MODEL = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            arrays = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", array * 2)]) for array in arrays]
"""
TRITON_CONFIG = """
    backend: "python"
    max_batch_size: 8
    input { name: "x" data_type: TYPE_FP32 dims: 1 }
    output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""


def written(write):
    """The bytes that `write(file)` writes."""
    write(file := io.BytesIO())
    return file.getvalue()


def fitted(estimator, rows, targets):
    return written(lambda file: joblib.dump(estimator.fit(rows, targets), file))


@functools.cache
def _all():
    columns = make_column_transformer((OneHotEncoder(), ["plan"]), (SimpleImputer(), ["age", "spend"]))
    [shout] = [block.text for block in blocks("README") if "def predict" in block.text]
    return {
        "shout.py": shout,
        "classify.py": CLASSIFIER,
        "resnet-50.py": CLASSIFIER,
        "distilgpt2.py": GENERATOR,
        "embed.py": EMBEDDER,
        "forest.joblib": fitted(RandomForestClassifier(5, random_state=0), *load_iris(return_X_y=True)),
        "diabetes.joblib": fitted(LinearRegression(), *load_diabetes(return_X_y=True)),
        "churn.joblib": fitted(make_pipeline(columns, LogisticRegression()), CUSTOMERS.drop(columns="id"), [0, 1] * 2),
        "customers.csv": CUSTOMERS.to_csv(index=False),
        "customers.parquet": CUSTOMERS.to_parquet(),
        "cat.jpg": written(lambda file: PIL.Image.new("RGB", (8, 8), "white").save(file, "JPEG")),
        "weights.npy": written(lambda file: np.save(file, np.array([1.0, 2.0]))),
    }


def files(*paths):
    """For `write_files`: each path, with the content that goes with its file name."""
    return {path: _all()[path.rpartition("/")[2]] for path in paths}
