"""Converts a table, which has one tensor for each column, to a DataFrame of pandas or polars."""

import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from inferry.core.errors import InvalidInput, show
from inferry.core.signature import Field
from inferry.core.tensors import Array, RawTensor, elements, numbers
from inferry.core.values import to_flat, to_texts

if TYPE_CHECKING:
    import pandas as pd


def to_column(tensor: RawTensor, field: Field) -> Array:
    """Return a column's values, with NaN for the missing ones, as `pandas.read_csv` would."""
    if tensor.datatype != "BYTES":
        column = numbers(tensor)
        if tensor.missing:
            column = column.astype(np.float64)
            column[list(tensor.missing)] = np.nan
        return column
    values = to_flat(tensor) if field.kind == "bytes" else to_texts(tensor)
    return elements([np.nan if value is None else value for value in values], (len(values),))


def to_frame(tensors: Mapping[str, RawTensor], fields: Sequence[Field]) -> "pd.DataFrame":
    import pandas as pd

    columns: dict[str, Any] = {}
    for field in fields:
        tensor = tensors[field.name]
        if field.kind == "category":
            columns[field.name] = pd.Categorical(to_column(tensor, field))
        elif field.holds_dates:
            columns[field.name] = _dates(to_texts(tensor), field.name)
        elif tensor.missing and tensor.datatype != "BYTES":  # Integers and booleans keep their type.
            column = pd.array(numbers(tensor))
            column[list(tensor.missing)] = pd.NA
            columns[field.name] = column
        else:
            columns[field.name] = to_column(tensor, field)
    return pd.DataFrame(columns)


def to_polars(tensors: Mapping[str, RawTensor], fields: Sequence[Field]) -> Any:
    """A missing cell is null in a column of any type. That includes NaN, which is how a missing float travels."""
    polars, columns = sys.modules["polars"], []
    for field in fields:
        tensor = tensors[field.name]
        if field.holds_dates:
            column = polars.Series(field.name, _dates(to_texts(tensor), field.name))
        elif tensor.datatype != "BYTES":
            column = polars.Series(field.name, numbers(tensor), nan_to_null=True)
            column = column.scatter(list(tensor.missing), None) if tensor.missing else column
        elif field.kind == "bytes":
            column = polars.Series(field.name, to_flat(tensor), polars.Binary)
        else:
            column = polars.Series(field.name, to_texts(tensor), polars.String)
        is_category = field.kind == "category" and tensor.datatype == "BYTES"
        columns.append(column.cast(polars.Categorical) if is_category else column)
    return polars.DataFrame(columns)


def _dates(texts: list[str | None], name: str) -> Array:
    """Parse dates with no time zone, so that a column's dtype does not depend on its batch. Offsets become UTC."""
    dates = []
    for text in texts:
        try:
            date = datetime.fromisoformat(text) if text else None
            dates.append(date.astimezone(UTC).replace(tzinfo=None) if date and date.tzinfo else date)
        except (ValueError, OverflowError):
            message = f"input {show(name)}: expected an ISO date such as 2025-01-31, got {show(text)}"
            raise InvalidInput(message) from None
    return np.array(dates, "datetime64[us]")
