"""Converts a client's plain Python values to a signature's tensors, for protocols that have no tensors."""

import contextlib
import datetime
import decimal
import enum
import math
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferry.core import tabular
from inferry.core.errors import InvalidInput, show
from inferry.core.signature import Field, Signature
from inferry.core.tensors import BadValue, RawTensor
from inferry.core.values import frame_columns, from_json_values, from_nested

_WRAPPERS = (enum.Enum, datetime.date, decimal.Decimal, uuid.UUID)


def bind(signature: Signature, columns: Mapping[str, Any]) -> dict[str, RawTensor]:
    """Convert arrays and lists, by input name, to the declared datatypes.

    A structured input is given as a list with one value per row. Names that the signature lacks are
    converted too, and left for `RequestValidator` to accept or reject.
    """
    fields = {field.name: field for field in signature.all_inputs}
    columns = tabular.with_model_columns(signature, columns) if signature.tabular else columns
    tensors = {}
    for name, value in columns.items():
        field = fields.get(name) or (signature.features if len(columns) == 1 else None)
        try:
            tensors[name] = _convert_cells(value, field) if signature.tabular and field else _convert(value, field)
        except BadValue as error:
            raise InvalidInput(f"input {show(name)}: {error}") from None
    return tensors


def sole_input(signature: Signature) -> Field | None:
    """Return the input that an unnamed value is meant for, or `None` if that is ambiguous."""
    if signature.features or signature.streamed:
        return signature.features or signature.streamed
    candidates = [field for field in signature.inputs if not field.optional] or signature.inputs
    return candidates[0] if len(candidates) == 1 else None


def reshape_flat(tensor: RawTensor, field: Field | None) -> RawTensor:
    """Give a flat tensor its declared shape. As in Triton, the last variable axis takes the remaining elements."""
    if field is None or field.one_per_row or not field.shape or len(tensor.shape) > 1:
        return tensor
    shape, count = [abs(size) for size in field.shape], math.prod(tensor.shape)
    fixed: int = math.prod(shape)
    if -1 in field.shape and fixed:
        shape[len(shape) - 1 - field.shape[::-1].index(-1)] = count // fixed
    return replace(tensor, shape=tuple(shape)) if math.prod(shape) == count else tensor


def reshape_rows(rows: Any, field: Field) -> Any:
    """Reshape scalar or flat rows to the declared shape of a row. Rows with several axes are left unchanged."""
    if field.one_per_row or field.shape is None or len(field.shape) < 2 or not len(rows):
        return rows
    if isinstance(rows, list) and len(field.shape) == 2 and hasattr(rows[0], "__iter__") and field.datatype != "BYTES":
        return rows
    with contextlib.suppress(ValueError):
        array = rows if isinstance(rows, np.ndarray) else np.array(rows, object)
        if array.ndim <= 2:
            return array.reshape(len(array), *field.shape[1:])
    return rows


def plain(value: Any, *, keep_decimals: bool = False) -> Any:
    """Unwrap `_WRAPPERS`, a 0-d array or a Series (whose missing values NumPy would lose) to plain values.

    A `Decimal` becomes the nearest float, unless `keep_decimals` is set.
    """
    if isinstance(value, list):
        wrapped = any(issubclass(kind, _WRAPPERS) or hasattr(kind, "ndim") for kind in set(map(type, value)))
        return [_plain_element(element, keep_decimals) for element in value] if wrapped else value
    if hasattr(value, "to_frame") and len(value.shape) == 1:
        return plain(*frame_columns(value.to_frame()).values(), keep_decimals=keep_decimals)
    return _plain_element(value, keep_decimals) if isinstance(value, _WRAPPERS) else value


def _plain_element(value: Any, keep_decimals: bool) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, decimal.Decimal):
        return value if keep_decimals else float(value)
    if isinstance(value, datetime.date):
        return value.isoformat() if value == value else None  # pandas' NaT is a datetime.
    return value.item() if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic) else value


def _convert_cells(value: Any, field: Field) -> RawTensor:
    """Convert a tabular model's column. Numbers and dates may be text, which the column's type says how to parse."""
    if field.holds_dates:
        return _convert(tabular.read_dates(value), field)
    try:
        return _convert(value, field)
    except BadValue:
        if field.datatype in (None, "BYTES"):
            raise
    return _convert(tabular.read_texts(value, field), field)


def _convert(value: Any, field: Field | None) -> RawTensor:
    if field is None:
        return from_nested(value)
    if field.kind == "json":
        return from_json_values(value)
    if field.kind == "features" and hasattr(value, "dtype") and value.dtype.kind in "biuf":
        return from_nested(value)  # Keep the client's dtype, since an estimator may round differently in float32.
    try:
        tensor = from_nested(value, field.datatype)
    except BadValue:
        if field.nullable:  # A table's column of numbers also takes booleans. The engine validates them.
            with contextlib.suppress(BadValue):
                return from_nested(value, "BOOL")
        raise
    if field.shape == (-1, 1) and len(tensor.shape) == 1:  # An exported pipeline declares a column as [-1, 1].
        return replace(tensor, shape=(*tensor.shape, 1))
    return tensor
