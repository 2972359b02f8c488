"""One request never changes another's answer: results are copied in time, and dtypes are as if it ran alone."""

import asyncio
import dataclasses
import json
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from support.server import serve, write_files

import inferry
from inferry.authoring.method import Method
from inferry.core.request import Response
from inferry.core.signature import Description
from inferry.core.values import to_flat
from inferry.engine.requests.validation import RequestValidator
from inferry.ipc.messages import Batch, WorkItem
from inferry.runtimes.base import Runtime
from inferry.wire import instances
from inferry.workers.executors.batched import BatchExecutor


class Served(Runtime):
    """A function behind the front's check and the worker's batch runner."""

    def __init__(self, function):
        self._method = Method("predict", function, None)
        self.description = Description("python", {"predict": self._method.signature})

    def run(self, method, inputs, options, outputs, rows):
        return self._method.call(inputs, options, rows)

    def together(self, *requests):
        """The output tensors of each request, all of which are queued at once."""
        signature, batches, answers = self.description.main, {}, []
        checker = RequestValidator(signature)
        for number, rows in enumerate(requests):
            inputs, form = checker.validate(instances.to_request(instances.Instances(rows), signature))
            key = form.batch_key if form.max_rows else number
            batches.setdefault(key, Batch("predict", {}, [])).work.append(
                WorkItem(number, inputs, form.outputs, form.rows)
            )
        self.batches = len(batches)
        for batch in batches.values():
            asyncio.run(BatchExecutor(self, answers.extend, repeatable=False).run(batch))
        assert [answer.failure for answer in answers] == [None] * len(requests)
        return [answer.outputs for answer in sorted(answers, key=lambda answer: answer.id)]


def described(outputs):
    return {name: (each.datatype, each.shape, repr(to_flat(each))) for name, each in outputs.items()}


def predictions(outputs):
    return json.loads(instances.encode_response(Response("", "", "", outputs)))["predictions"]


@dataclasses.dataclass
class Record:
    value: Any = 0


class Pair(NamedTuple):
    value: Any


BUFFER, MAPPING, RECORD, ITEMS, DATA = np.zeros(1, int), {}, Record(), [0], bytearray(1)


def fill(buffer, x):
    buffer[0] = x
    return buffer


REUSED = {
    "array": (lambda x: fill(BUFFER, x), lambda x: [x]),
    "list": (lambda x: fill(ITEMS, x), lambda x: [x]),
    "bytearray": (lambda x: fill(DATA, x), chr),
    "dict": (lambda x: MAPPING.update(value=x) or MAPPING, int),
    "dataclass": (lambda x: setattr(RECORD, "value", x) or RECORD, int),
    "array in a new dict": (lambda x: {"value": fill(BUFFER, x)}, lambda x: [x]),
    "array in a named tuple": (lambda x: Pair(fill(BUFFER, x)), lambda x: [x]),
    "list in a list": (lambda x: [fill(ITEMS, x)], lambda x: [[x]]),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", REUSED)
def test_each_row_keeps_its_result_when_the_model_reuses_the_object(kind, is_async):
    compute, expected = REUSED[kind]

    def predict(x: int):
        return compute(x)

    async def predict_later(x: int):
        return compute(x)

    [outputs] = Served(predict_later if is_async else predict).together([65, 66, 67])
    assert predictions(outputs) == list(map(expected, [65, 66, 67]))


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize("batching", [{"cost": len}, {"max_size": 2}])
def test_each_call_of_one_batch_keeps_its_result_when_the_model_reuses_the_buffer(batching, as_rows):
    buffer = np.zeros((64, 1), int)

    @inferry.batched(**batching)
    def predict(text: list[str]):
        buffer[: len(text), 0] = list(map(len, text))
        return list(buffer[: len(text)]) if as_rows else buffer[: len(text)]

    [outputs] = Served(predict).together(["x" * size for size in (50, 1, 20, 5, 90)])
    assert predictions(outputs) == [[50], [1], [20], [5], [90]]


def test_a_clarifai_model_may_reuse_its_result(tmp_path):
    code = """
        from typing import List
        from clarifai.runners.models.model_class import ModelClass

        class Reusing(ModelClass):
            result = [0]

            @ModelClass.method
            def predict(self, x: int) -> List[int]:
                self.result[0] = x
                return self.result
    """
    with serve(write_files(tmp_path, {"reusing.py": code})) as server:
        assert server.predict("reusing", [1, 2, 3]).json == {"predictions": [[1], [2], [3]]}


@pytest.mark.parametrize(
    ("declared", "cells"),
    [
        (int, [2**53 + 1, None, 3]),
        (bool, [True, None, False]),
        ("int8", [1, None, 1]),
        (str, ["a", None, "b"]),
        ("category", ["b", "a", None, "b"]),
        ("category", [2, 1, None, 2]),
        (None, [2**53 + 1, None, 1.5, "a", True, 4]),
    ],
)
def test_a_column_has_the_dtype_that_it_would_have_alone(declared, cells):
    @inferry.batched
    def predict(table: pd.DataFrame if declared is None else Annotated[pd.DataFrame, inferry.Columns(id=declared)]):
        return {"dtype": [repr(table["id"].dtype)] * len(table), "text": table["id"].astype(str).fillna("").tolist()}

    served, requests = Served(predict), [[{"id": cell}] for cell in cells]
    alone = [described(*served.together(request)) for request in requests]
    assert list(map(described, served.together(*requests))) == alone
    assert served.batches < len(requests)


@pytest.mark.parametrize("wrap", [list, lambda rows: {"value": rows}, lambda rows: pd.Series(rows, dtype=object)])
@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 0.5, None, 7],
        [True, 1, "a", b"b"],
        [3, [1, 2], 0.5],
        [np.array([2**53 + 1]), np.array([0.5]), np.array([1], np.float32)],
    ],
)
def test_an_undeclared_output_has_the_datatype_that_it_would_have_alone(values, wrap):
    @inferry.batched
    def predict(index: list[int]):
        return wrap([values[each] for each in index])

    served = Served(predict)
    requests = [[index] for index, value in enumerate(values) if value is not None or wrap is not list]
    alone = [described(*served.together(request)) for request in requests]
    assert list(map(described, served.together(*requests))) == alone
    assert served.batches == 1


def test_the_parts_of_one_request_agree_on_an_undeclared_datatype():
    @inferry.batched(max_size=2)
    def predict(x: list[int]):
        return [each if each < 3 else each / 2 for each in x]

    [outputs] = Served(predict).together([1, 2, 3])
    assert (outputs["output"].datatype, predictions(outputs)) == ("FP64", [1, 2, 1.5])
