"""What is known about one input column of a tabular model, and the `[columns]` setting that adds to it."""

import dataclasses
import datetime
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from inferry.core.errors import LoadError, show, suggest
from inferry.core.settings import DeclaredColumn
from inferry.core.signature import DATETIME, Field, Kind

#: `str` holds labels, and a CSV file's `NA` is then a missing value. `text` is free text, in which `NA` is a word.
ColumnType: TypeAlias = Literal["float", "int", "bool", "str", "text", "datetime"]

_WIRE_FORMS: dict[ColumnType | None, tuple[Kind, str | None]] = {
    "float": ("scalar", "FP64"),
    "int": ("scalar", "INT64"),
    "bool": ("scalar", "BOOL"),
    "str": ("category", "BYTES"),
    "text": ("text", "BYTES"),
    "datetime": ("text", "BYTES"),
    None: ("scalar", None),
}
_DECLARABLE: dict[str, ColumnType] = {name: name for name in _WIRE_FORMS if name} | {
    "category": "str",
    "float32": "float",
}
_DATETIME_UNITS = {f"datetime64[{unit}]": unit for unit in ("s", "ms", "us", "ns")}
_DECLARABLE |= dict.fromkeys(_DATETIME_UNITS, "datetime")
_TYPES_OF_VALUES: dict[type, ColumnType] = {str: "str", bool: "bool", int: "int", float: "float"}
NUMERIC_TYPES = ("float", "int", "bool")


@dataclasses.dataclass
class Column:
    """One input column of a tabular model."""

    name: str
    #: The type is `None` if the model does not record it. Such a column is passed on as pandas would read it.
    type: ColumnType | None = None
    #: The values that the model knows, without missing ones. For a `category` dtype, in the order of their codes.
    categories: tuple[Any, ...] = ()
    #: Whether the model gets the column with pandas' `category` dtype.
    as_category: bool = False
    #: Whether `as_category` is only a guess, which the probe may reverse.
    dtype_is_guess: bool = False
    #: Whether a value outside `categories` must be rejected, because the model would mistake it for another category.
    closed: bool = False
    #: The value that represents a missing cell in the table that the model gets.
    missing: Any = math.nan
    #: Whether any step reads the column. Clients need not send an unused column.
    used: bool = False
    #: Whether a row may leave the column out, as the rows of a `DictVectorizer` may.
    optional: bool = False
    #: A typical value from training, for made-up rows.
    example: Any = None
    #: The unit of a column of datetimes, where the model reads them as numbers.
    unit: str | None = None
    #: Whether the model gets float32. A client's numbers equal float32 categories only after the same rounding.
    is_float32: bool = False

    @property
    def objects(self) -> dict[str, Any]:
        """The categories that a client can send only as text, such as periods, durations and intervals, by text."""
        is_plain = self.type is not None or any(isinstance(each, str | int | float) for each in self.categories)
        return {} if is_plain else {str(each): each for each in self.categories}

    def learn_categories(self, values: Iterable[Any]) -> None:
        if getattr(values, "dtype", None) == np.float32:
            self.is_float32 |= any(float(str(value)) != float(value) for value in values if not is_missing(value))
        known = (_as_python(value) for value in values if not is_missing(value))
        self.categories = tuple(dict.fromkeys((*self.categories, *known)))

    def declare(self, declared: DeclaredColumn) -> None:
        """Apply the column's entry in `[columns]`, after the model has been inspected."""
        where = f"[columns], column {show(self.name)}"
        if isinstance(declared, str):
            if (wanted := _DECLARABLE.get(declared)) is None:
                raise LoadError(f"{where}: unknown type {show(declared)}; {suggest(declared, _DECLARABLE)}")
        elif (wanted := type_of(declared)) is None or len(set(declared)) < len(declared):
            raise LoadError(f"{where}: expected different categories of one type")
        if self.type and self.categories and (wanted in NUMERIC_TYPES) != (self.type in NUMERIC_TYPES):
            raise LoadError(f"{where}: the model was fitted on values such as {show(self.categories[0])}, not {wanted}")
        if declared == "datetime" and self.type == "float":
            raise LoadError(
                f"{where}: the model reads its dates as numbers, so give the dtype that they had in training, such as "
                '"datetime64[ns]" or "datetime64[us]"'
            )
        self.is_float32 |= declared == "float32"
        self.unit = _DATETIME_UNITS.get(declared) if isinstance(declared, str) else None
        if self.type != "datetime" and not self.objects:
            self.type = wanted
        if self.as_category:
            return
        self.dtype_is_guess = declared == "category" or not isinstance(declared, str)
        if not isinstance(declared, str):
            self.categories = tuple(dict.fromkeys((*declared, *self.categories)))

    @property
    def field(self) -> Field:
        if not self.used:
            return Field(self.name, "scalar", None, (-1,), optional=True, nullable=True, unused=True)
        if objects := tuple(self.objects):
            return Field(self.name, "category", "BYTES", (-1,), self.optional, nullable=True, categories=objects)
        kind, datatype = ("scalar", "FP32") if self.is_float32 else _WIRE_FORMS[self.type]
        schema: dict[str, Any] = {}
        if self.type == "datetime":
            schema = DATETIME | {"examples": [each.isoformat() for each in self.categories[:8]] or DATETIME["examples"]}
        elif examples := [each for each in self.categories[:8] if isinstance(each, str | int | float)]:
            schema = {"examples": examples}
        if self.optional and self.type == "float":
            schema["default"] = 0
        texts = tuple(value for value in self.categories if isinstance(value, str))
        return Field(
            self.name, kind, datatype, (-1,), self.optional, nullable=True, schema=schema or None, categories=texts
        )


def type_of(values: Sequence[Any]) -> ColumnType | None:
    """Return the type of a column that holds these values, or `None` if they have no type in common."""
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, datetime.date) for kind in kinds):
        return "datetime"
    if kinds == {int, float}:
        return "float"
    return _TYPES_OF_VALUES.get(kinds.pop()) if len(kinds) == 1 else None


def is_missing(value: Any) -> bool:
    """Return whether the value is `None`, NaN, NaT or pandas' `NA`."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _as_python(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.timedelta64):
        return sys.modules["pandas"].Timedelta(value) if "pandas" in sys.modules else value
    return value.item() if isinstance(value, np.generic) else value
