"""Converts the columns of an Arrow table, whether text or typed, to the values of a model's inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, show
from inferry.core.record_inputs import record_keys, takes_decimals
from inferry.core.signature import Field, Signature
from inferry.core.tensors import FLOATS, Array, elements
from inferry.tables import categories, cells
from inferry.tables.categories import Categories
from inferry.tables.cells import Numbers, RowErrors, all_match
from inferry.tables.csv import Dialect
from inferry.tables.dates import Dates
from inferry.tables.header import Start
from inferry.tables.layout import Names, Source
from inferry.tables.records import Block
from inferry.tables.totals import Totals
from inferry.wire.forms import literal

#: The values of one input, with one entry for each row.
Values = Array | list[Any]


class Converter:
    """Converts one file. The decimal mark and the column types that its first rows show apply to all later rows."""

    def __init__(
        self, signature: Signature, sources: Sequence[Source], names: Names, dialect: Dialect, start: Start | None
    ) -> None:
        """`start` is `None` for a file with typed columns, where text stays text unless the model asks for numbers."""
        self._sources = [source for source in sources if not source.field.unused]
        self._fields = [(_cell_field(source), index) for source in self._sources for index in source.columns]
        _note_absent_keys(signature, sources, dialect)
        self._names = names
        self._typed = start is None
        self._spaced = start is not None and start.spaced
        self._reads_as_pandas = signature.tabular and not self._typed
        self._numbers = Numbers(dialect, "," if start is None else start.delimiter)
        self._dates = Dates(dialect)
        self._totals = Totals({index: field.categories for field, index in self._fields})
        self._inferred: dict[int, str] = {}
        was_trained_with_spaces = signature.tabular and any(each.name[:1] == " " for each in signature.inputs)
        self._trims = self._spaced and not was_trained_with_spaces
        self._categories = {
            index: Categories(field, dialect, trims=self._trims)
            for field, index in self._fields
            if self._reads_as_pandas and (field.kind == "category" or field.datatype is None)
        }

    def convert(self, block: Block) -> tuple[dict[str, Values], RowErrors]:
        """Return the inputs for the valid rows, and the errors of the other rows."""
        table = block.table
        columns = {index: _to_tensor_type(table.column(index).combine_chunks(), field) for field, index in self._fields}
        texts = [(field, columns[index]) for field, index in self._fields if pa.types.is_string(columns[index].type)]
        if not self._typed:
            self._numbers.learn([column for field, column in texts if field.datatype != "BYTES"], block.lines)
        self._dates.learn([column for field, column in texts if field.holds_dates], block.lines)
        errors: RowErrors = {}
        read = {}
        for field, index in self._fields:
            read[field.name, index], column_errors = self._read(columns[index], field, index, block.lines)
            for row, cause in column_errors.items():
                errors.setdefault(row, f"column {show(self._names.names[index])}: {cause}")
        if not self._typed:
            errors |= self._rows_of_totals(block, {index: column for (_, index), column in read.items()})
        valid_rows = np.delete(np.arange(len(table)), list(errors)) if errors else None
        inputs: dict[str, Any] = {}
        for field, indices, record in self._sources:
            parts = [_values(read[field.name, index], valid_rows) for index in indices]
            values = parts[0] if len(parts) == 1 else _stack_columns(parts)
            if not record:
                inputs[field.name] = values
                continue
            if record not in inputs:
                inputs[record] = [{} for _ in values]
            _set_key(inputs[record], field, values)
        return inputs, errors

    def trimmed(self, column: Any) -> Any:
        """Return a column without the space that the file has after each delimiter."""
        return pc.utf8_ltrim(column, " ") if self._spaced else column

    def _rows_of_totals(self, block: Block, columns: dict[int, Any]) -> RowErrors:
        decimals = {index for field, index in self._fields if takes_decimals(field)}  # These were read as text.
        numbers = {
            index: column.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
            for index, column in columns.items()
            if index in decimals or (isinstance(column, pa.Array) and column.type in (pa.int64(), pa.float64()))
        }
        if block.is_last:
            return self._totals.find(block.table, numbers)
        self._totals.add(numbers)
        return {}

    def _read(self, column: Any, field: Field, index: int, lines: Array) -> tuple[Any, RowErrors]:
        errors: RowErrors = {}
        if pa.types.is_string(column.type):
            written, column = column, self.trimmed(column)
            datatype = field.datatype or self._infer(column, field, index, lines)
            holds_lists = not field.one_per_row and datatype != "BYTES" and _has_lists(column)
            if field.kind == "json" or holds_lists:
                return _literals(column, field.name)
            if field.holds_dates:
                return self._dates.read(column)
            if datatype == "BYTES" and index in self._categories:
                return self._categories[index].read(written)
            if datatype == "BYTES":
                return self._texts(column if self._trims else written, field, index), {}
            if datatype == "BOOL":
                column, errors = cells.read_booleans(column)
            elif takes_decimals(field):
                column, errors = self._numbers.read_decimals(column, index)
            else:
                lenient = field.nullable or field.kind == "features"
                column, errors = self._numbers.read(column, index, whole=datatype not in FLOATS, truths=lenient)
        if field.kind == "features" and pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        if column.null_count and not (field.nullable or field.kind in ("features", "json")):
            missing = pc.indices_nonzero(pc.is_null(column)).to_pylist()
            errors = dict.fromkeys(missing, "expected a value, got none") | errors
        return column, errors

    def _texts(self, column: Any, field: Field, index: int) -> Any:
        if self._typed or not field.nullable:
            return column
        if not self._reads_as_pandas and pc.any(pc.is_in(column, pa.array(["NA", "N/A", "#N/A", "NULL"]))).as_py():
            name = show(self._names.names[index])
            self._numbers.dialect.note(name, f"In column {name}, NA is text; only an empty cell is missing.")
        return pc.if_else(pc.equal(column, ""), None, column)

    def _infer(self, column: Any, field: Field, index: int, lines: Array) -> str:
        """Infer the datatype of a column for which the model declares none."""
        if self._typed:
            return "BYTES"
        earlier = self._inferred.get(index)
        if earlier == "BYTES":
            return earlier
        code_row = pc.index(pc.match_substring_regex(column, categories.CODE), True).as_py()
        if self._reads_as_pandas:
            datatype = self._infer_as_pandas(column, field, index, lines)
        elif earlier is None and code_row >= 0 and field.one_per_row:
            datatype = self._inferred[index] = "BYTES"
        else:
            datatype = self._infer_leniently(column, field, index)
        if code_row >= 0 and datatype != "BYTES" and field.one_per_row:
            evidence = f"line {lines[code_row]} has {show(column[code_row].as_py())}, a code or a number"
            raise self._unknown_type(index, evidence)
        return datatype

    def _infer_as_pandas(self, column: Any, field: Field, index: int, lines: Array) -> str:
        """Infer the type from all cells, as pandas does. If a later block changes it, earlier rows were misread."""
        found = categories.datatype_as_pandas(column, field, self._numbers.mark)
        earlier = self._inferred.get(index)
        if found is None and earlier != "INT64":
            return earlier or "FP64"
        if earlier is None and found is not None:
            return self._inferred.setdefault(index, found)
        if earlier is None or (found != earlier and (earlier, found) != ("FP64", "INT64")):
            raise self._unknown_type(index, f"its values from line {lines[0]} on are of another type than those above")
        return earlier

    def _infer_leniently(self, column: Any, field: Field, index: int) -> str:
        """Infer the type for a Python model. A stray word does not turn a column of numbers into text."""
        if index not in self._inferred:
            values, errors = self._numbers.read(column.filter(pc.not_equal(column, ""))[:1000], index)
            numbers = len(values) - values.null_count
            if not (numbers or errors):
                return "FP64"
            if len(errors) <= min(numbers - 1, max(1, numbers // 10)) or (not field.one_per_row and _has_lists(column)):
                self._inferred[index] = "FP64"
            else:
                self._inferred[index] = "BOOL" if all_match(column, "(?i)^(true|false|)$") else "BYTES"
        is_whole = self._inferred[index] == "FP64" and all_match(column, categories.WHOLE_NUMBER)
        return "INT64" if is_whole else self._inferred[index]

    def _unknown_type(self, index: int, evidence: str) -> InvalidInput:
        name = show(self._names.names[index])
        in_settings = 'as "str", "int" or "float" under [columns] in inferry.toml'
        remedy = in_settings if self._reads_as_pandas else "with inferry.Columns"
        return InvalidInput(
            f"the model does not tell the type of column {name}, and {evidence}; declare the type {remedy}"
        )


def _cell_field(source: Source) -> Field:
    """Return the field as which a source's cells are read. The cell of a key with a default may be empty."""
    field = source.field
    if field.kind == "json" and takes_decimals(field):
        # The cell holds a number, not JSON. The model's hint decides whether the value may be missing.
        return replace(field, kind="scalar", datatype="FP64", nullable=True)
    return replace(field, nullable=True) if source.record and field.optional else field


def _note_absent_keys(signature: Signature, sources: Sequence[Source], dialect: Dialect) -> None:
    for record in signature.inputs:
        given = {source.field.name for source in sources if source.record == record.name}
        if given and (absent := ", ".join(map(show, sorted({*record_keys(record)} - given)))):
            dialect.note(f"keys of {record.name}", f"These keys have no column, and get their defaults: {absent}.")


def _to_tensor_type(column: Any, field: Field) -> Any:
    """Convert a column to a type that a tensor can have. Dates become ISO text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type) or pa.types.is_time(column.type):
        return pa.array([each and each.isoformat() for each in column.to_pylist()], pa.string())
    if pa.types.is_decimal(column.type) and not takes_decimals(field):
        # Arrow's direct cast of a decimal is not exact: it makes 19.900000000000002 of 19.90.
        return column.cast(pa.string()).cast(pa.float64())
    return column


def _has_lists(column: Any) -> bool:
    return bool(pc.any(pc.starts_with(column[:1000], "[")).as_py())


def _literals(column: Any, name: str) -> tuple[list[Any], RowErrors]:
    values, errors = [], {}
    for row, text in enumerate(column.to_pylist()):
        try:
            values.append(literal(name, text.encode()) if text else None)
        except InvalidInput as error:
            values.append(None)
            errors[row] = str(error).removeprefix(f"{show(name)}: ")
    return values, errors


def _values(column: Any, valid_rows: Array | None) -> Values:
    if isinstance(column, list):
        return column if valid_rows is None else [column[row] for row in valid_rows]
    column = column if valid_rows is None else column.take(valid_rows)
    if isinstance(column, np.ndarray):
        return column
    kind = column.type
    if pa.types.is_floating(kind) or (_is_number(kind) and not column.null_count):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if hasattr(kind, "value_type") and _is_number(kind.value_type) and not column.null_count and len(column):
        lengths, flat = pc.min_max(pc.list_value_length(column)).as_py(), column.flatten()
        if lengths["min"] == lengths["max"] and not flat.null_count:
            return np.asarray(flat.to_numpy(zero_copy_only=False)).reshape(len(column), lengths["max"])
    return list(column.to_pylist())


def _set_key(records: list[dict[str, Any]], key: Field, values: Values) -> None:
    """A missing value is null if the key allows that. Otherwise the key is left out, so that its default applies."""
    for record, value in zip(records, values if isinstance(values, list) else values.tolist(), strict=True):
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        if not is_missing:
            # JSON would have null for an infinity. As text, it is for the record's type to accept or refuse.
            record[key.name] = str(value) if value in (math.inf, -math.inf) else value
        elif key.nullable:
            record[key.name] = None


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _stack_columns(parts: list[Values]) -> Array:
    return np.column_stack([elements(part, (len(part),)) if isinstance(part, list) else part for part in parts])
