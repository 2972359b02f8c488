"""Tables: one tensor a column, to and from a pandas DataFrame."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inferry.core.signature import Field
from inferry.core.tensors import Array, RawTensor, elements, numbers
from inferry.core.values import to_flat, to_texts

if TYPE_CHECKING:
    import pandas as pd


def to_column(tensor: RawTensor, field: Field) -> Array:
    """A column's values, with NaN for the missing ones, as `pandas.read_csv` would give them."""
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
        elif tensor.missing and tensor.datatype != "BYTES":  # Integers and booleans keep their type.
            column = pd.array(numbers(tensor))
            column[list(tensor.missing)] = pd.NA
            columns[field.name] = column
        else:
            columns[field.name] = to_column(tensor, field)
    return pd.DataFrame(columns)
