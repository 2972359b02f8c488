"""Matches named values, such as rows of JSON, to the columns of a tabular model, as pandas and the model would."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from inferry.core import spelling
from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.signature import Field, Signature
from inferry.core.tensors import FLOATS, BadValue


def column_names(signature: Signature, keys: Iterable[str]) -> dict[str, str]:
    """Map each key that matches a column of the model to that column's name.

    A key matches exactly, or else ignoring the space around it, if only one column and one key match in that way.
    """
    columns = {field.name for field in signature.inputs}
    keys = list(keys)
    names = {key: key for key in keys if key in columns}
    if len(names) == len(keys):
        return names

    def normalise(name: str) -> str:
        return name.strip().replace(" ", "_").strip("_") if signature.underscored else name.strip()

    alike: dict[str, tuple[list[str], list[str]]] = {}
    for side, unmatched in enumerate(([key for key in keys if key not in columns], columns - names.keys())):
        for name in unmatched:
            alike.setdefault(normalise(name), ([], []))[side].append(name)
    return names | {keys[0]: found[0] for keys, found in alike.values() if len(keys) == len(found) == 1}


def reject_misspelt_column(signature: Signature, unknown: Collection[str], given: Collection[str]) -> None:
    """Reject an extra key while a column is absent, since it is probably a misspelling. Otherwise it is ignored."""
    if unknown and (absent := [each.name for each in signature.inputs if not each.unused and each.name not in given]):
        keys = [key for key in unknown if suggest(key, absent).startswith("did you mean")] or list(unknown)
        problem = f"unexpected inference input {show(keys[0])}, while the model's column {show(absent[0])} is absent"
        raise InvalidInput(f"{problem}; {suggest(keys[0], absent)}")


def with_model_columns(signature: Signature, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the columns under the model's names, without those that the model does not read."""
    names = column_names(signature, columns)
    if signature.features and not names and len(columns) == 1 and _is_matrix(next(iter(columns.values()))):
        return columns  # Whole rows may come under any name.
    if signature.open_inputs:
        return {names.get(key, key): values for key, values in columns.items()}
    reject_misspelt_column(signature, [key for key in columns if key not in names], set(names.values()))
    unused = {field.name for field in signature.inputs if field.unused}
    return {name: columns[key] for key, name in names.items() if name not in unused}


def has_column_names(signature: Signature) -> bool:
    """Return whether the model knows its columns by name, and not only by position."""
    unnamed = (each.kind == "features" or each.name == f"x{index}" for index, each in enumerate(signature.inputs))
    return signature.open_inputs or not all(unnamed)


def absent_value(field: Field) -> Any:
    """Return the value of a column that a row omits: usually `None` (missing), but 0 for a `DictVectorizer`."""
    return (field.schema or {}).get("default")


def read_texts(values: Any, field: Field) -> Any:
    """Parse each text in nested values as the number or boolean that the field declares."""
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
    """Convert a column's dates to ISO text. All of them must have the same order of day and month."""
    if isinstance(values, np.ndarray):
        values = (values.astype("datetime64[us]") if values.dtype.kind == "M" else values).tolist()
    values = values if isinstance(values, list) else [values]
    cells = [each.isoformat() if hasattr(each, "isoformat") else each for each in values]
    texts = {cell for cell in cells if isinstance(cell, str)}
    orders = spelling.infer_date_orders(texts)
    if len(orders) > 1:
        raise BadValue("some dates begin with the day and others with the month; write them as ISO dates, year first")
    dates = {text: spelling.read_date(text, next(iter(orders), None)) for text in sorted(texts)}
    return [dates[cell] if isinstance(cell, str) else cell for cell in cells]


def _is_matrix(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(isinstance(first, list | tuple | np.ndarray) for first in values[:1])
    return getattr(values, "ndim", 0) > 1
