"""The corners of hints and results, through the server's own steps but with no worker process."""

import dataclasses
import enum
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict

import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.typing import NDArray

import inferry
from inferry.authoring.method import Method
from inferry.authoring.results import join_rows
from inferry.core.request import Response
from inferry.engine.requests.validation import RequestValidator
from inferry.wire import instances

pytestmark = pytest.mark.in_process


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Scored(TypedDict):
    label: str
    score: float


class Noted(TypedDict):
    label: str
    note: NotRequired[str]


class Pair(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass
class Tree:
    value: int
    children: list["Tree"] = dataclasses.field(default_factory=list)


class Opaque:
    pass


Name = NewType("Name", str)
ABSENT = object()


def function(body=None, *, takes=ABSENT, gives=ABSENT, default=ABSENT, batched=False):
    def predict(x):
        return body(x)

    predict.__annotations__ = {key: hint for key, hint in (("x", takes), ("return", gives)) if hint is not ABSENT}
    predict.__defaults__ = None if default is ABSENT else (default,)
    return inferry.batched(predict) if batched else predict


def describe(predict):
    return Method("predict", predict, lambda result: result)


def call(predict, rows, **parameters):
    method = describe(predict)
    request = instances.to_request(instances.Instances(rows, parameters), method.signature)
    inputs, form = RequestValidator(method.signature).validate(request)
    outputs = method.call(inputs, form.options, form.rows)
    assert set(form.outputs) <= outputs.keys()
    outputs = {name: join_rows(name, each) if isinstance(each, list) else each for name, each in outputs.items()}
    return json.loads(instances.encode_response(Response("", "", "", outputs)))["predictions"]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("hint", "sent", "seen"),
    [
        (str | None, None, None),
        (int | None, None, None),
        (Name, "a", "a"),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 1),
        (Annotated[str, "a note"], "a", "a"),
        (Literal["a", "b"], "b", "b"),
        (Literal[1, 2], 2, 2),
        (Color, "blue", Color.BLUE),
        (list[float], [1, 2.5], [1.0, 2.5]),
        (list[list[str]], [["a"], []], [["a"], []]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (dict[str, int], {"a": 1}, {"a": 1}),
        (Scored, {"label": "a", "score": 1}, {"label": "a", "score": 1.0}),
        (Pair, [1, 2], Pair(1, 2)),
        (Tree, {"value": 1, "children": [{"value": 2}]}, Tree(1, [Tree(2)])),
        (int | str, "7", "7"),
        (Any, {"a": [1]}, {"a": [1]}),
    ],
    ids=str,
)
def test_a_row_arrives_as_its_hint_says(hint, sent, seen, batched):
    body = (lambda rows: list(map(repr, rows))) if batched else repr
    predict = function(body, takes=list[hint] if batched else hint, batched=batched)
    assert call(predict, [sent, sent]) == [repr(seen)] * 2


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("hint", "result", "expected"),
    [
        (str, np.str_("a"), "a"),
        (str | None, None, None),
        (int | None, None, None),
        (int, np.int32(3), 3),
        (bool, np.True_, True),
        (float, np.float32(0.5), 0.5),
        (float, np.array(0.5), 0.5),
        (float, float("nan"), None),
        (bytes, b"a\0", {"b64": "YQA="}),
        (Color, Color.RED, "red"),
        (Color | None, None, None),
        (Literal["a", "b"], "a", "a"),
        (np.ndarray, np.array([[1, 2]]), [[1, 2]]),
        (np.ndarray, np.array(["a", "bc"]), ["a", "bc"]),
        (NDArray[np.float32], [1, 2], [1.0, 2.0]),
        (list[float], np.array([0.5]), [0.5]),
        (list[Scored], [{"label": "a", "score": np.float32(1)}], [{"label": "a", "score": 1.0}]),
        (tuple[str, float], ("a", 1.0), ["a", 1.0]),
        (Scored, {"score": 1, "label": "a"}, {"label": "a", "score": 1.0}),
        (Noted, {"label": "a", "note": "b"}, {"label": "a", "note": "b"}),
        (Noted, {"label": "a"}, {"label": "a", "note": None}),
        (Pair, Pair(1, 2), {"low": 1, "high": 2}),
        (Tree, Tree(1, [Tree(2)]), {"value": 1, "children": [{"value": 2, "children": []}]}),
        (Scored | None, None, None),
        (Scored | None, {"label": "a", "score": 1.0}, {"label": "a", "score": 1.0}),
        (dict[str, Any], {"a": 1, "b": {"c": [2]}}, {"a": 1, "b": {"c": [2]}}),
        (dict, {"a": None, "b": Color.RED}, {"a": None, "b": "red"}),
        (ABSENT, "a", "a"),
        (ABSENT, [1, "a"], [1, "a"]),
        (ABSENT, np.float32(0.5), 0.5),
        (ABSENT, Pair(1, 2), {"low": 1, "high": 2}),
        (dict | None, None, None),
    ],
    ids=lambda value: "unhinted" if value is ABSENT else str(value),
)
def test_a_rows_result_comes_back_whole(hint, result, expected, batched):
    if batched:
        gives = hint if hint is ABSENT else list[hint]
        predict = function(lambda rows: [result] * len(rows), takes=list[int], gives=gives, batched=True)
    else:
        predict = function(lambda _: result, takes=int, gives=hint)
    assert call(predict, [1, 2]) == [expected] * 2


@pytest.mark.parametrize(
    ("hint", "result", "expected"),
    [
        (float, np.float64(1.5), [1.5]),
        (float, np.array(1.5), [1.5]),
        (np.ndarray, np.array(1.5), [1.5]),
        (Annotated[np.ndarray, inferry.Tensor(float, (-1,))], [1, 2], [1, 2]),
        (list[str], ["a", "b"], [["a", "b"]]),
        (pd.Series, pd.Series(["a", None]), ["a", None]),
        (pd.Series, pd.Series(["a", None], dtype="string"), ["a", None]),
        (pd.Series, pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.DataFrame, pd.DataFrame({"a": [1, 2], 0: ["x", None]}), [{"a": 1, "0": "x"}, {"a": 2, "0": None}]),
        (Annotated[pd.DataFrame, inferry.Columns(a=int)], pd.DataFrame({"a": [1, None], "b": 0}), [1, None]),
        (dict, {"rows": np.array([1, 2]), "mean": 1.5}, [{"rows": [1, 2], "mean": [1.5]}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_result_for_a_whole_array_comes_back_whole(hint, result, expected):
    assert call(function(lambda _: result, takes=np.ndarray, gives=hint), [1, 2]) == expected


@pytest.mark.parametrize(
    ("hint", "result"),
    [
        (list[int], np.array([1, 2])),
        (Sequence[int], (1, 2)),
        (np.ndarray, np.array([1, 2])),
        (pd.DataFrame, pd.DataFrame({"a": [1, 2]})),
        (dict[str, list[int]], {"a": [1, 2]}),
        (ABSENT, pd.Series([1, 2])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_batched_result_may_be_rows_or_columns(hint, result):
    assert call(function(lambda _: result, takes=list[str], gives=hint, batched=True), ["a", "b"]) == [1, 2]


def test_a_forgotten_return_is_an_error():
    with pytest.raises(inferry.ModelError, match="returned None"):
        call(function(lambda _: None, takes=int), [1])


def test_a_constraint_on_a_row_or_an_option_is_checked():
    def predict(x: Annotated[int, msgspec.Meta(ge=1)], top: Annotated[int, msgspec.Meta(le=5)] = 1) -> int:
        return x + top

    assert call(predict, [1], top=5) == [6]
    with pytest.raises(inferry.InvalidInput, match=r"row 1 \(counting from 0\): input 'x': .* >= 1"):
        call(predict, [1, 0])
    with pytest.raises(inferry.InvalidInput, match=r"option 'top': .* <= 5, got 6"):
        call(predict, [1], top=6)


def repeat(text: str, times: int = 1) -> str:
    """Says it again.

    Args:
        text: What to say.
        times (int): How often.
    """
    return text * times


class Repeater:
    def __call__(self, text: str, times: int = 1) -> str:
        return text * times


@pytest.mark.parametrize("predict", [functools.cache(repeat), functools.partial(repeat, times=1), Repeater()], ids=type)
def test_a_wrapped_function_keeps_its_signature(predict):
    assert str(describe(predict).signature) == "predict(text: text, times: int = 1) -> output: text"


def test_descriptions_come_from_the_docstring_and_from_tensor():
    signature = describe(repeat).signature
    found = [signature.description, signature.inputs[0].description, signature.options[0].description]
    assert found == ["Says it again.", "What to say.", "How often."]
    pixels = Annotated[NDArray[np.uint8], inferry.Tensor(shape=(-1, 3), description="Colours.")]
    [field] = describe(function(takes=pixels)).signature.inputs
    assert (str(field), field.description) == ("x: UINT8[-1, 3]", "Colours.")


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"takes": Opaque}, "parameter 'x': .*Opaque cannot be served"),
        ({"takes": np.array}, "parameter 'x': .*array.* cannot be served"),
        ({"takes": Callable[[], int]}, "parameter 'x': .* cannot be served"),
        ({"takes": list[np.ndarray]}, "parameter 'x': .* cannot be served"),
        ({"takes": [int]}, "parameter 'x'"),
        ({"takes": NDArray[np.complex64]}, "parameter 'x': no tensor datatype holds complex64"),
        ({"takes": "Missing"}, "name 'Missing' is not defined"),
        ({"takes": "np.missing"}, "its type hints: .*missing"),
        ({"takes": Annotated[list[float], inferry.Tensor("float32")]}, "parameter 'x': Tensor.* np.ndarray"),
        ({"takes": Annotated[np.ndarray, inferry.Columns(a=int)]}, "parameter 'x': Columns.* pd.DataFrame"),
        ({"takes": Literal[1, "a"], "default": 1}, "parameter 'x': .* must all be of one type"),
        ({"takes": int, "default": [1]}, "parameter 'x': its default"),
        ({"takes": str, "batched": True}, r"parameter 'x': .* write list\[str\]"),
        ({"takes": Annotated[np.ndarray, inferry.Tensor(None, (3,))], "batched": True}, "'x': .* must be -1"),
        ({"takes": int, "default": 1, "batched": True}, "needs a required input"),
        ({"takes": list[inferry.Image]}, "parameter 'x': media cannot be inside"),
        ({"takes": dict[str, list[inferry.Audio | None]]}, "parameter 'x': media cannot be inside"),
        ({"takes": str, "gives": Opaque}, "its result: .*Opaque cannot be served"),
        ({"takes": str, "gives": Iterator[str]}, "name a method that streams generate"),
    ],
)
def test_a_hint_that_cannot_be_served_fails_the_load_by_name(hints, message):
    with pytest.raises(inferry.LoadError, match=message):
        describe(function(**hints))


def yields(text: str):
    yield text


def two_tables(left: pd.DataFrame, right: pd.DataFrame): ...
def clash(table: Annotated[pd.DataFrame, inferry.Columns(a=int)], a: int): ...


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda x, timeout=1: x, "parameter 'timeout': that name belongs to"),
        (lambda x, method="a": x, "parameter 'method': that name belongs to"),
        (lambda x, priority=1: x, "parameter 'priority': that name belongs to"),
        (lambda x, sequence_id=1: x, "parameter 'sequence_id': that name belongs to"),
        (lambda *rows: rows, "parameter 'rows': it cannot be passed by name"),
        (yields, "must return its result"),
        (two_tables, "declare their columns"),
        (clash, "two inputs or columns named 'a'"),
    ],
)
def test_parameters_that_a_request_could_not_fill_fail_the_load(predict, message):
    with pytest.raises(inferry.LoadError, match=message):
        describe(predict)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: inferry.batched(8), r"batched\(max_size=8\)"),
        (lambda: inferry.batched(max_size=0), "at least 1"),
        (lambda: inferry.Tensor("float32", (None, 3)), "-1 for any size"),
        (lambda: inferry.Columns(when="datetime64[s]"), "no tensor datatype"),
    ],
)
def test_a_misused_marker_says_so_where_it_is_written(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
