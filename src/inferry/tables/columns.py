"""Converts the columns of an Arrow table, whether of text or typed, to the values of a model's inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inferry.core.errors import InvalidInput, show
from inferry.core.signature import Field
from inferry.core.tensors import FLOATS, Array, elements
from inferry.tables import cells
from inferry.tables.cells import Faults, Numbers
from inferry.tables.layout import Source
from inferry.wire.forms import literal

#: An array or a list, with one entry a row.
Values = Array | list[Any]


class Converter:
    """For one file. What its first rows show, a decimal mark or an undeclared column's type, holds for the rest."""

    def __init__(self, sources: Sequence[Source], names: Sequence[str], numbers: Numbers, *, typed: bool) -> None:
        """In a `typed` file, text is text wherever the model does not ask for numbers."""
        self._sources = sources
        self._names = names
        self._numbers = numbers
        self._typed = typed
        self._inferred: dict[int, str] = {}

    def convert(self, table: Any, lines: Array) -> tuple[dict[str, Values], Faults]:
        """The rows that have a fault are left out of the values."""
        fields = [(source.field, index) for source in self._sources for index in source.columns]
        columns = {index: _plain(table.column(index).combine_chunks()) for _, index in fields}
        if not self._typed:
            self._numbers.learn([columns[index] for field, index in fields if field.datatype != "BYTES"], lines)
        faults: Faults = {}
        read = {}
        for field, index in fields:
            read[field.name, index], own = self._read(columns[index], field, index)
            for row, cause in own.items():
                faults.setdefault(row, f"column {show(self._names[index])}: {cause}")
        good = np.delete(np.arange(len(table)), list(faults)) if faults else None
        inputs = {}
        for field, indices in self._sources:
            parts = [_values(read[field.name, index], good) for index in indices]
            inputs[field.name] = parts[0] if len(parts) == 1 else _side_by_side(parts)
        return inputs, faults

    def _read(self, column: Any, field: Field, index: int) -> tuple[Any, Faults]:
        faults: Faults = {}
        if pa.types.is_string(column.type):
            datatype = field.datatype or self._infer(column, field, index)
            holds_lists = not field.one_a_row and datatype != "BYTES" and _has_lists(column)
            if field.kind == "json" or holds_lists:
                return _literals(column, field.name)
            if datatype == "BYTES":
                gaps = field.nullable and not self._typed
                if gaps and pc.any(pc.is_in(column, pa.array(["NA", "N/A", "#N/A", "NULL"]))).as_py():
                    name = show(self._names[index])
                    self._numbers.dialect.note(name, f"In column {name}, NA is text; only an empty cell is missing.")
                return pc.if_else(pc.equal(column, ""), None, column) if gaps else column, {}
            if datatype == "BOOL":
                column, faults = cells.truths(column)
            else:
                lenient = field.nullable or field.kind == "features"
                column, faults = self._numbers.read(column, whole=datatype not in FLOATS, truths=lenient)
        if field.kind == "features" and pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        if column.null_count and not (field.nullable or field.kind in ("features", "json")):
            gaps = pc.indices_nonzero(pc.is_null(column)).to_pylist()
            faults = dict.fromkeys(gaps, "expected a value, got none") | faults
        return column, faults

    def _infer(self, column: Any, field: Field, index: int) -> str:
        """Much as pandas typed the column in training. But a stray word does not turn a column of numbers into text."""
        if self._typed:
            return "BYTES"
        if index not in self._inferred:
            values, faults = self._numbers.read(column.filter(pc.not_equal(column, ""))[:1000])
            numbers = len(values) - values.null_count
            if not (numbers or faults):
                return "FP64"
            if len(faults) <= min(numbers - 1, max(1, numbers // 10)) or (not field.one_a_row and _has_lists(column)):
                self._inferred[index] = "FP64"
            else:
                self._inferred[index] = "BOOL" if _all_match(column, "(?i)^(true|false|)$") else "BYTES"
        is_whole = self._inferred[index] == "FP64" and _all_match(column, r"^\s*[-+]?\d{1,18}\s*$")
        return "INT64" if is_whole else self._inferred[index]


def _all_match(column: Any, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() is not False for part in (column[:10], column))


def _plain(column: Any) -> Any:
    """As one of the types that a tensor has. Dates are ISO text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type) or pa.types.is_time(column.type):
        return pa.array([each and each.isoformat() for each in column.to_pylist()], pa.string())
    return column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column


def _has_lists(column: Any) -> bool:
    return bool(pc.any(pc.starts_with(column[:1000], "[")).as_py())


def _literals(column: Any, name: str) -> tuple[list[Any], Faults]:
    values, faults = [], {}
    for row, text in enumerate(column.to_pylist()):
        try:
            values.append(literal(name, text.encode()) if text else None)
        except InvalidInput as error:
            values.append(None)
            faults[row] = str(error).removeprefix(f"{show(name)}: ")
    return values, faults


def _values(column: Any, good: Array | None) -> Values:
    if isinstance(column, list):
        return column if good is None else [column[row] for row in good]
    column = column if good is None else column.take(good)
    kind = column.type
    if pa.types.is_floating(kind) or (_is_number(kind) and not column.null_count):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if hasattr(kind, "value_type") and _is_number(kind.value_type) and not column.null_count and len(column):
        lengths, flat = pc.min_max(pc.list_value_length(column)).as_py(), column.flatten()
        if lengths["min"] == lengths["max"] and not flat.null_count:
            return np.asarray(flat.to_numpy(zero_copy_only=False)).reshape(len(column), lengths["max"])
    return list(column.to_pylist())


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _side_by_side(parts: list[Values]) -> Array:
    return np.column_stack([elements(part, (len(part),)) if isinstance(part, list) else part for part in parts])


def join(blocks: Sequence[Values]) -> Values:
    """One input's values from several blocks."""
    if all(isinstance(block, np.ndarray) and block.shape[1:] == np.shape(blocks[0])[1:] for block in blocks):
        return np.concatenate(blocks)
    return functools.reduce(list.__iadd__, (each if isinstance(each, list) else each.tolist() for each in blocks), [])
