"""What a hint declares is enforced, or else the model does not load."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated, Final, Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import annotated_types
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
import typing_extensions
from pydantic import Field
from support.server import serve, write_files

import inferry
from inferry.authoring.method import Method
from inferry.wire import instances

T = TypeVar("T")
Age = Annotated[int, Field(ge=0, description="In years.")]


@dataclasses.dataclass
class Account:
    plan: str = "free"
    age: Age = 0
    parent: "Account | None" = None


Options = TypedDict("Options", {"top-k": NotRequired[pydantic.PositiveInt]})


class Point(NamedTuple):
    x: Annotated[float, annotated_types.Le(1)]
    y: float = 0


class Cat(msgspec.Struct, tag=True, rename="camel"):
    life_count: Annotated[int, Field(le=9)] = 9


class Dog(msgspec.Struct, tag=True):
    name: str = ""


@dataclasses.dataclass
class FieldAsDefault:
    age: int = Field(0, ge=0)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    items: Final[list[T]] = dataclasses.field(default_factory=list)


@pydantic.with_config(pydantic.ConfigDict(str_max_length=2))
class Configured(typing_extensions.TypedDict):
    name: str


def method_for(hint, *, batched=False):
    def predict(x):
        return repr(x)

    predict.__annotations__ = {"x": hint}
    return Method("predict", inferry.batched(predict) if batched else predict, None)


def call(method, value):
    inputs = instances.to_request(instances.Instances([{"x": value}]), method.signature).inputs
    method.check(inputs)
    return method.call(inputs, {}, 1)["output"].data[0].decode()


@pytest.mark.parametrize(
    ("hint", "good", "got", "bad"),
    [
        (Age, 0, 0, [-5]),
        (Age | None, None, None, [-1]),
        (Annotated[int | None, Field(gt=1, lt=5, multiple_of=2)], 4, 4, [0, 3, 6]),
        (Annotated[pydantic.PositiveInt, Field(le=5)], 5, 5, [0, 6]),
        (pydantic.conint(ge=1, le=3), 3, 3, [0, 4]),
        (pydantic.FiniteFloat, 1.5, 1.5, [float("inf"), float("nan")]),
        (Annotated[float, annotated_types.Interval(ge=0, le=1)], 0.5, 0.5, [1.5, float("nan")]),
        (Annotated[str, Field(pattern="^[a-z]+$", max_length=3)], "abc", "abc", ["A", "abcd", "a\n"]),
        (pydantic.constr(min_length=2), "ab", "ab", ["a"]),
        (Annotated[str, msgspec.Meta(min_length=2), "a note"], "ab", "ab", ["a"]),
        (Annotated[list[Age], annotated_types.Len(1, 2)], [1], [1], [[], [-1], [1, 2, 3]]),
        (dict[str, tuple[Age, ...]], {"a": [1]}, {"a": (1,)}, [{"a": [-1]}]),
        (Account, {"age": 3}, Account(age=3), [{"plna": "pro"}, {"age": -1}, {"parent": {"plna": "pro"}}]),
        (list[Account] | None, [{}], [Account()], [[{"plna": "pro"}]]),
        (Box[Age], {"item": 1}, Box(1), [{"item": -1}, {"item": 1, "items": [-1]}]),
        (Annotated[Age, Field(ge=5)], 5, 5, [4]),
        (Annotated[pydantic.PositiveInt, Field(ge=0)], 1, 1, [0]),
        (Options, {}, {}, [{"top_k": 1}, {"top-k": 0}]),
        (Annotated[int, pydantic.AfterValidator(abs), Field(le=5)], -5, 5, [6]),
        (list[Annotated[str, annotated_types.Predicate(str.islower)]], ["a"], ["a"], [["A"]]),
        (pydantic.constr(strip_whitespace=True, min_length=1), " a ", "a", [" "]),
        (Annotated[str, Field(pattern=re.compile("a", re.IGNORECASE))], "A", "A", ["b"]),
        (Annotated[float, Field(multiple_of=0.1)], 0.3, 0.3, [0.35]),
        (FieldAsDefault, {}, FieldAsDefault(0), [{"age": -1}]),
        (Configured, {"name": "ab"}, {"name": "ab"}, [{"name": "abc"}]),
        (Point, [1], Point(1.0), [[2], [1, 2, 3]]),
        (
            Cat | Dog,
            {"type": "Cat", "lifeCount": 1},
            Cat(1),
            [{"type": "Cat", "lifeCount": 10}, {"type": "Dog", "n": 1}],
        ),
    ],
)
def test_a_declared_constraint_is_enforced(hint, good, got, bad):
    method = method_for(hint)
    assert call(method, good) == repr(got)
    for value in bad:
        with pytest.raises(inferry.InvalidInput, match="input 'x': "):
            call(method, value)


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        (Annotated[int, pydantic.AfterValidator(abs), msgspec.Meta(le=1)], "pydantic validates it, and would ignore"),
        (Annotated[np.ndarray, pydantic.AfterValidator(abs)], "AfterValidator.* cannot be enforced"),
        (Annotated[str, Field(ge=0)], "constraints cannot be enforced"),
        (Annotated[int, Field(validation_alias=pydantic.AliasChoices("y", "z"))], "alias must be one name"),
        (Annotated[np.ndarray, Field(ge=0)], "constraints cannot be enforced"),
        (Annotated[pd.DataFrame, msgspec.Meta(max_length=3)], "constraints cannot be enforced"),
        (Annotated[inferry.Image, Field(max_length=3)], "constraints cannot be enforced"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_fails_the_load(hint, message):
    with pytest.raises(inferry.LoadError, match=f"parameter 'x': .*{message}"):
        method_for(hint)


def test_a_constraint_on_a_whole_batch_or_stream_fails_the_load():
    def stream(x: Annotated[Iterator[int], Field(max_length=3)]) -> Iterator[int]:
        yield from x

    with pytest.raises(inferry.LoadError, match="put them on its items"):
        method_for(Annotated[list[int], Field(max_length=3)], batched=True)
    with pytest.raises(inferry.LoadError, match="put them on its items"):
        Method("stream", stream, None)


def test_a_server_refuses_with_a_400_and_shows_the_constraints(tmp_path):
    code = """
        import dataclasses
        from typing import Annotated
        import inferry
        from pydantic import Field

        @dataclasses.dataclass
        class Account:
            plan: str = "free"

        @inferry.batched
        def predict(
            age: list[Annotated[int, Field(ge=0)]], account: list[Account], top: Annotated[int, Field(le=5)] = 1
        ) -> list[str]:
            return [each.plan for each in account]
    """
    with serve(write_files(tmp_path, {"m.py": code})) as server:
        good = {"age": 5, "account": {"plan": "pro"}}
        assert server.predict("m", [good]).json == {"predictions": ["pro"]}
        for reply, cause in [
            (server.predict("m", [good | {"age": -5}]), "instance 0: input 'age': Expected `int` >= 0"),
            (server.predict("m", [good | {"account": {"plna": "pro"}}]), "unknown field `plna`"),
            (server.predict("m", [good], parameters={"top": 6}), "option 'top': Expected `int` <= 5"),
        ]:
            assert (reply.status, cause in reply.error) == (400, True), reply.body
        account = server.get("/openapi.json").json["components"]["schemas"]["Account"]
        assert (account["additionalProperties"], account["properties"]["plan"]["default"]) == (False, "free")
