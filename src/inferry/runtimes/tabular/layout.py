"""Turns a request's tensors into the kind of table that a model was fitted on."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from inferry.authoring.frames import to_column
from inferry.core.errors import show, suggest
from inferry.core.signature import Field, open_column
from inferry.core.tensors import Array, RawTensor, elements, numbers, to_array
from inferry.runtimes.base import require
from inferry.runtimes.tabular.columns import Column, is_missing

#: A request's rows: a matrix of numbers, or an array for each column. NaN is a missing cell, and dates are ISO text.
Rows: TypeAlias = Array | dict[str, Array]
Container: TypeAlias = Literal["array", "pandas", "polars", "texts", "dicts"]

_LARGEST_EXACT_FLOAT = 2**53


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a model takes its input."""

    container: Container
    #: Empty for a model that takes a matrix of numbers and knows no names.
    columns: Sequence[Column] = ()
    #: The number of values in a row of a matrix, or -1 if that is not known.
    width: int = -1
    #: The width of made-up rows if `width` is not known. It is the width that a later step takes.
    likely_width: int = 1
    #: The only precision that the estimator accepts, if it requires the one that it was fitted with, as k-means does.
    precision: type[np.floating[Any]] | None = None
    #: Whether the model may need columns beyond `columns`, because its first step does not record its input.
    is_open: bool = False
    #: The order in which a later step expects the columns of an open layout.
    order: Sequence[str] = ()
    #: Whether the user's own code sees the table, and so may depend on the dtype that pandas gives to text.
    has_user_code: bool = False
    #: Whether the model keeps its column names with `_` for each space, as LightGBM does.
    underscored: bool = False

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        return {column.name: column.field for column in self.columns}

    @functools.cached_property
    def matrix_field(self) -> Field | None:
        """The input that holds whole rows of numbers, if the model's rows can be sent in that way."""
        if self.is_open or self.container == "dicts" or any(each.datatype == "BYTES" for each in self.fields.values()):
            return None
        name = "input"
        while name in self.fields:
            name += "_"
        return Field(name, "features", "FP64", (-1, len(self.columns) or self.width))

    def matrix_in(self, inputs: Mapping[str, RawTensor]) -> Array | None:
        field = self.matrix_field
        if field is None or (tensor := inputs.get(field.name)) is None:
            return None
        matrix = numbers(tensor).reshape(tensor.shape) if tensor.datatype == "BF16" else to_array(tensor)
        if self._float32_columns and matrix.dtype == np.float64:
            matrix = matrix.copy()
            matrix[:, self._float32_columns] = matrix[:, self._float32_columns].astype(np.float32)
        return matrix

    @functools.cached_property
    def _float32_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.is_float32]

    def rows_of(self, inputs: Mapping[str, RawTensor], count: int) -> Rows:
        if (matrix := self.matrix_in(inputs)) is not None:
            return matrix
        absent = {each.name: np.full(count, np.nan) for each in self.columns if not (each.used or each.name in inputs)}
        return absent | {
            name: _cells(tensor, self.fields.get(name) or open_column(name)) for name, tensor in inputs.items()
        }

    def by_name(self, rows: Rows) -> dict[str, Array]:
        if isinstance(rows, dict):
            return rows
        return {column.name: rows[:, index] for index, column in enumerate(self.columns)}

    def table_of(self, rows: Rows) -> Any:
        """Return the table to pass to the model's methods. Raise `ValueError` for a cell that it must not get."""
        if not isinstance(rows, dict) and self.container == "array":
            return np.asarray(rows, self.precision)
        cells = self.by_name(rows)
        if self.container == "dicts":
            return _to_dicts(cells, keeps_missing=not self.is_open)
        known = {column.name: column for column in self.columns}
        names = [name for name in dict.fromkeys((*self.order, *known, *cells)) if name in cells]
        values = {name: self._values(known.get(name) or Column(name), cells[name]) for name in names}
        if self.container == "polars":
            return _to_polars(values)
        if self.container == "array":
            dtype = object if _holds_objects(values) else None
            return np.column_stack([np.asarray(each, dtype) for each in values.values()])
        frame = self._to_pandas(values)
        return frame.iloc[:, 0] if self.container == "texts" else frame

    def _values(self, column: Column, cells: Array) -> Any:
        if column.type == "datetime":
            cells = _to_datetimes(column, cells)
        elif objects := column.objects:
            cells = _to_objects(objects, cells)
            if not column.as_category:
                return cells
        elif cells.dtype.kind == "f" and self.precision is not None:
            cells = cells.astype(self.precision)
        if column.as_category:
            return _to_categorical(column, cells)
        if column.type != "datetime" and (cells.dtype == object or not isinstance(column.missing, float)):
            cells = cells.astype(object)
            cells[cells != cells] = column.missing
        return cells

    def _to_pandas(self, values: dict[str, Any]) -> Any:
        pandas = require("pandas", "sklearn")
        if all(isinstance(each, np.ndarray) and each.dtype == np.float64 for each in values.values()):
            return pandas.DataFrame(np.array([*values.values()]).T, columns=list(values), copy=False)
        columns = dict(values)
        for name, cells in values.items():
            if isinstance(cells, np.ndarray) and cells.dtype == object:
                # Without an explicit dtype, pandas would infer one from the other rows of the batch.
                is_text = self.has_user_code and all(type(cell) is str or _is_nan(cell) for cell in cells)
                columns[name] = pandas.Series(cells, dtype=pandas.Series([""]).dtype if is_text else object)
        return pandas.DataFrame(columns)


def count_of(rows: Rows) -> int:
    return len(next(iter(rows.values()), ())) if isinstance(rows, dict) else len(rows)


def take(rows: Rows, chosen: Array | slice) -> Rows:
    return {name: cells[chosen] for name, cells in rows.items()} if isinstance(rows, dict) else rows[chosen]


def _cells(tensor: RawTensor, field: Field) -> Array:
    """Return a column as `pandas.read_csv` does: with missing cells, integers are floats and booleans are objects."""
    cells = to_column(tensor, field)
    if not tensor.missing or tensor.datatype == "BYTES":
        return cells
    if tensor.datatype == "BOOL" or np.abs(numbers(tensor), dtype=float).max() > _LARGEST_EXACT_FLOAT:
        cells = numbers(tensor).astype(object)
        cells[list(tensor.missing)] = np.nan
    return cells


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and cell != cell


def _holds_objects(values: Mapping[str, Any]) -> bool:
    return any(not isinstance(each, np.ndarray) or each.dtype.kind not in "biuf" for each in values.values())


def _to_dicts(cells: Mapping[str, Array], *, keeps_missing: bool) -> list[dict[str, Any]]:
    rows = zip(*(each.tolist() for each in cells.values()), strict=True)
    return [{key: cell for key, cell in zip(cells, row, strict=True) if keeps_missing or cell == cell} for row in rows]


def _to_polars(values: Mapping[str, Any]) -> Any:
    polars = require("polars", "sklearn")
    columns = []
    for name, cells in values.items():
        if isinstance(cells, np.ndarray) and cells.dtype != object:
            columns.append(polars.Series(name, cells, nan_to_null=True))
        else:
            listed = [None if is_missing(cell) else cell for cell in cells]
            dtype = None if any(each is not None for each in listed) else polars.String
            columns.append(polars.Series(name, listed, dtype))
    return polars.DataFrame(columns)


def _to_categorical(column: Column, cells: Any) -> Any:
    """Values that the model does not know become extra categories, so that the library decides what they mean."""
    codes = {value: code for code, value in enumerate(column.categories)}
    encoded = [-1 if is_missing(cell) else codes.setdefault(cell, len(codes)) for cell in cells.tolist()]
    categories = list(codes)
    if column.closed and len(categories) > len(column.categories):
        raise ValueError(f"unknown category {show(categories[len(column.categories)])}")
    return require("pandas", "sklearn").Categorical.from_codes(encoded, categories)


def _to_objects(objects: Mapping[str, Any], cells: Array) -> Any:
    """Map each text to its category. Reject other text, which may be another spelling that the model would ignore."""
    texts = [None if is_missing(cell) else cell for cell in cells.tolist()]
    for text in {*texts} - {*objects, None}:
        raise ValueError(f"unknown category {show(text)}; {suggest(str(text), objects)}")
    return require("pandas", "sklearn").Series([None if text is None else objects[text] for text in texts])


def _to_datetimes(column: Column, cells: Array) -> Any:
    """Parse dates into the time zone that the model was fitted with, or as `datetime.date` if it was fitted on that."""
    fitted = column.categories[0] if column.categories else datetime.datetime.min
    zone = getattr(fitted, "tzinfo", None)
    moments = [None if is_missing(cell) else _to_datetime(cell, zone) for cell in cells.tolist()]
    if not isinstance(fitted, datetime.datetime):
        return elements([column.missing if each is None else each.date() for each in moments], (len(moments),))
    pandas = require("pandas", "sklearn")
    dates = pandas.to_datetime(moments) if zone is None else pandas.to_datetime(moments, utc=True).tz_convert(zone)
    return dates if column.unit is None or not hasattr(dates, "as_unit") else dates.as_unit(column.unit)


def _to_datetime(text: str, zone: datetime.tzinfo | None) -> datetime.datetime:
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("expected an ISO date such as 2025-01-31") from None
    if zone is not None:
        return moment if moment.tzinfo else require("pandas", "sklearn").Timestamp(moment).tz_localize(zone)
    if moment.utcoffset():
        raise ValueError("the model's dates have no time zone; leave the offset out")
    return moment.replace(tzinfo=None)
