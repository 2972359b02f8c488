"""Parses type hints and docstrings."""

import collections.abc
import dataclasses
import datetime
import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypeVar, Union

import msgspec
import numpy as np

from inferry.authoring.markers import Columns, Tensor
from inferry.core.concepts import Concept, Region
from inferry.core.media import MEDIA, Media, MediaKind
from inferry.core.signature import DATE, DATETIME, Field, Kind
from inferry.core.tensors import datatype_of

_M = TypeVar("_M")

SCALARS: dict[Any, tuple[Kind, str]] = {
    str: ("text", "BYTES"),
    bytes: ("bytes", "BYTES"),
    bool: ("scalar", "BOOL"),
    int: ("scalar", "INT64"),
    float: ("scalar", "FP64"),
}
#: Dates travel as ISO text. These are their schemas.
DATES: dict[Any, dict[str, Any]] = {datetime.datetime: DATETIME, datetime.date: DATE}
#: A result of one of these dataclasses is a single output. Other dataclasses give an output for each field.
WHOLE_VALUES = (Media, Concept, Region)
_ITERATORS = (collections.abc.Iterator, collections.abc.Iterable, collections.abc.Generator)
_ASYNC_ITERATORS = (collections.abc.AsyncIterator, collections.abc.AsyncIterable, collections.abc.AsyncGenerator)


class HintError(Exception):
    """A hint cannot be served."""


class Hint(NamedTuple):
    """A type hint without its `Annotated` and `| None` wrappers."""

    type: Any
    markers: tuple[Any, ...] = ()
    allows_none: bool = False

    @property
    def origin(self) -> Any:
        return typing.get_origin(self.type) or self.type

    @property
    def is_array(self) -> bool:
        return self.origin is np.ndarray or self.is_class("torch", "Tensor")

    @property
    def is_frame(self) -> bool:
        return self.is_class("pandas", "DataFrame") or self.is_class("polars", "DataFrame")

    def is_class(self, module: str, name: str) -> bool:
        """Return whether the type is that class or a subclass, without importing the class's module."""
        kind = getattr(sys.modules.get(module), name, None)
        return kind is not None and isinstance(self.type, type) and issubclass(self.type, kind)

    @property
    def is_mapping(self) -> bool:
        return self.origin in (dict, Mapping)

    @property
    def item(self) -> "Hint | None":
        """The hint of a list's entries, or `None` if this hint is not a list."""
        if self.origin not in (list, Sequence):
            return None
        return unwrap(next(iter(typing.get_args(self.type)), Any))

    @property
    def yielded(self) -> "Hint | None":
        """The hint of an iterator's items, or `None` if this hint is not an iterator."""
        if self.origin not in _ITERATORS and not self.is_async_iterator:
            return None
        return unwrap(next(iter(typing.get_args(self.type)), Any))

    @property
    def is_async_iterator(self) -> bool:
        return self.origin in _ASYNC_ITERATORS

    @property
    def media(self) -> MediaKind | None:
        return self.type.kind if self.type in MEDIA.values() else None

    @property
    def holds(self) -> Literal["", "concept", "region"]:
        kind = (self.item or self).type
        return "concept" if kind is Concept else "region" if kind is Region else ""

    @property
    def choices(self) -> tuple[Any, ...]:
        """The values of a Literal or an Enum."""
        if isinstance(self.type, enum.EnumMeta):
            return tuple(member.value for member in typing.cast(Any, self.type))
        return typing.get_args(self.type) if self.origin is Literal else ()

    @property
    def members(self) -> "dict[str, Hint] | None":
        """The fields of a TypedDict, dataclass or NamedTuple."""
        kind = self.type
        if not isinstance(kind, type) or issubclass(kind, WHOLE_VALUES):
            return None
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(kind)]
        elif issubclass(kind, tuple | dict) and hasattr(kind, "__annotations__"):
            names = list(getattr(kind, "_fields", kind.__annotations__))
        else:
            return None
        hints = typing.get_type_hints(kind, include_extras=True)
        members = {name: unwrap(hints.get(name, Any)) for name in names}
        for name in names:
            # A TypedDict does not see a NotRequired that is written as text, as postponed annotations are.
            if name in getattr(kind, "__optional_keys__", ()) or typing.get_origin(hints.get(name)) is NotRequired:
                members[name] = members[name]._replace(allows_none=True)
        return members or None

    def walk(self, outer: tuple[Any, ...] = ()) -> "Iterator[Hint]":
        """Yield this hint and all the hints inside it, other than those inside a pydantic model."""
        yield self
        if self.type not in outer and self.origin is not Literal:
            for hint in (*map(unwrap, typing.get_args(self.type)), *(self.members or {}).values()):
                yield from hint.walk((*outer, self.type))

    def marker(self, kind: "typing.Type[_M]") -> _M | None:  # noqa: UP006 (`type` is a field here)
        return next((marker for marker in self.markers if isinstance(marker, kind)), None)

    def __str__(self) -> str:
        return inspect.formatannotation(self.type)


def unwrap(hint: Any) -> Hint:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(hint).__name__ == "TypeAliasType":
        return unwrap(hint.__value__)
    if type(origin).__name__ == "TypeAliasType" and origin.__name__ == "NDArray":
        return unwrap(origin.__value__[arguments])
    if origin in (Annotated, typing.Required, NotRequired, typing.Final):
        inner = unwrap(arguments[0])
        inner = inner._replace(markers=(*inner.markers, *arguments[1:]))
        if inner.marker(Tensor) and not inner.is_array:
            raise HintError(f"Tensor() describes an np.ndarray or a torch.Tensor, and this is {inner}")
        if inner.marker(Columns) and not inner.is_frame:
            raise HintError(f"Columns() describes a pd.DataFrame or a pl.DataFrame, and this is {inner}")
        return inner
    if origin in (Union, types.UnionType) and type(None) in arguments:
        others = tuple(argument for argument in arguments if argument is not type(None))
        return unwrap(Union[others])._replace(allows_none=True)  # noqa: UP007
    return Hint(hint)


def is_instance_of(value: object, module: str, *names: str) -> bool:
    """Return whether the value is an instance of one of a module's classes, without importing the module."""
    return any(Hint(type(value)).is_class(module, name) for name in names)


def array_field(name: str, hint: Hint, *, is_row: bool) -> Field:
    """Return the field of an array hint. With `is_row`, the hint describes one row, so the field has one more axis."""
    field = msgspec.structs.replace((hint.marker(Tensor) or Tensor())._field, name=name)
    if field.datatype is None and len(arguments := typing.get_args(hint.type)) == 2:  # NDArray[np.float32]
        scalar = next(iter(typing.get_args(arguments[1])), None)
        if scalar in np.sctypeDict.values():
            field = msgspec.structs.replace(field, datatype=datatype_of(np.dtype(scalar)))
    if is_row and field.shape is not None:
        field = msgspec.structs.replace(field, shape=(-1, *field.shape))
    return field


def json_schema(hint: Hint) -> dict[str, Any]:
    try:
        return msgspec.json.schema(hint.type)
    except TypeError:
        raise HintError(
            f"{hint} cannot be served; use an array, a DataFrame, str, bytes, int, float, bool, a date, media, a "
            "pydantic model, or a list, dict, TypedDict, dataclass, Literal or Enum of JSON values"
        ) from None


def read_docstring(function: object) -> tuple[str, dict[str, str]]:
    """Return the first paragraph of a function's docstring, and its `name: text` or `:param name: text` lines."""
    doc = inspect.getdoc(function) or ""
    lines = re.findall(r"^[ \t]*(?::param )?(\w+)(?: \(.*?\))?:[ \t]+(\S.*)$", doc, re.MULTILINE)
    return " ".join(doc.split("\n\n")[0].split()), dict(lines)
