"""Fits named values, such as rows of JSON, to the columns of a tabular model, as pandas and the model would."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from inferry.core import spelling
from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.signature import Field, Signature
from inferry.core.tensors import FLOATS, BadValue


def column_names(signature: Signature, keys: Iterable[str]) -> dict[str, str]:
    """For each key that stands for a column of the model, that column's name.

    A key matches exactly, or else ignoring the space around it, if only one column and one key match in that way.
    """
    columns = {field.name for field in signature.inputs}
    keys = list(keys)
    names = {key: key for key in keys if key in columns}
    if len(names) == len(keys):
        return names

    def loosely(name: str) -> str:
        return name.strip().replace(" ", "_").strip("_") if signature.underscored else name.strip()

    alike: dict[str, tuple[list[str], list[str]]] = {}
    for side, unmatched in enumerate(([key for key in keys if key not in columns], columns - names.keys())):
        for name in unmatched:
            alike.setdefault(loosely(name), ([], []))[side].append(name)
    return names | {keys[0]: found[0] for keys, found in alike.values() if len(keys) == len(found) == 1}


def refuse_misspelling(signature: Signature, unknown: Collection[str], given: Collection[str]) -> None:
    """An extra key is ignored. But beside an absent column, it is likely to be that column's name, misspelt."""
    if unknown and (absent := [each.name for each in signature.inputs if not each.unused and each.name not in given]):
        keys = [key for key in unknown if suggest(key, absent).startswith("did you mean")] or list(unknown)
        raise InvalidInput(
            f"unexpected inference input {show(keys[0])}, while the model's column {show(absent[0])} is absent; "
            f"{suggest(keys[0], absent)}"
        )


def with_model_columns(signature: Signature, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """The columns under the model's names, without those that the model does not read."""
    names = column_names(signature, columns)
    if signature.features and not names and len(columns) == 1 and _has_rows(next(iter(columns.values()))):
        return columns  # Whole rows may come under any name.
    if signature.open_inputs:
        return {names.get(key, key): values for key, values in columns.items()}
    refuse_misspelling(signature, [key for key in columns if key not in names], set(names.values()))
    unused = {field.name for field in signature.inputs if field.unused}
    return {name: columns[key] for key, name in names.items() if name not in unused}


def absent_value(field: Field) -> Any:
    """What a row that leaves the column out means: as a rule a missing value, but 0 to a `DictVectorizer`."""
    return (field.schema or {}).get("default")


def read_texts(values: Any, field: Field) -> Any:
    """Nested values with each text read as the number or the truth value that the field declares."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "OU":
        values = values.tolist()
    if isinstance(values, list | tuple):
        return [read_texts(each, field) for each in values]
    if field.datatype == "BOOL":
        return {"true": True, "false": False}.get(values.strip().lower(), values) if isinstance(values, str) else values
    if isinstance(values, str):
        return spelling.read_number(values, whole=field.datatype not in FLOATS)
    return float(values) if isinstance(values, bool) and field.datatype in FLOATS else values


def read_dates(values: Any) -> Any:
    """A column with its dates as ISO text. All of them have one order of day and month."""
    if isinstance(values, np.ndarray):
        values = (values.astype("datetime64[us]") if values.dtype.kind == "M" else values).tolist()
    cells = [
        each.isoformat() if hasattr(each, "isoformat") else each
        for each in (values if isinstance(values, list) else [values])
    ]
    texts = {cell for cell in cells if isinstance(cell, str)}
    orders = spelling.date_orders_shown(texts)
    if len(orders) > 1:
        raise BadValue("some dates begin with the day and others with the month; write them as ISO dates, year first")
    dates = {text: spelling.read_date(text, next(iter(orders), None)) for text in sorted(texts)}
    return [dates[cell] if isinstance(cell, str) else cell for cell in cells]


def _has_rows(values: Any) -> bool:
    """Whether the value is a matrix, and not one column."""
    if isinstance(values, list | tuple):
        return any(isinstance(first, list | tuple | np.ndarray) for first in values[:1])
    return getattr(values, "ndim", 0) > 1
