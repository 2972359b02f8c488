"""Writes columns as CSV, JSON Lines or Parquet. A column is an Arrow array, a NumPy array or a list."""

import abc
import base64
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from inferry.core.errors import InvalidInput, show
from inferry.core.media import Media
from inferry.core.signature import Field
from inferry.wire.json import jsonable

#: A spreadsheet would run such a cell as a formula, unless the cell is only a number.
_FORMULA = r"^[\s\x{FEFF}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r]"
_NUMBER = r"^[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?$"
_GROUP_BYTES = 8 << 20


class Sink(contextlib.ExitStack, abc.ABC):
    """The base of the output writers. `outputs` maps column names to the model's declared outputs."""

    def __init__(self, file: IO[bytes], outputs: Mapping[str, Field]) -> None:
        super().__init__()
        self._file = file
        self._outputs = outputs

    @abc.abstractmethod
    def write(self, columns: Mapping[str, Any]) -> None: ...

    def finish(self, kept: Sequence[str]) -> None:
        """Complete the file. If it has no rows, its columns are `kept` and the declared outputs."""


class JsonLines(Sink):
    """Writes one JSON object for each row."""

    def write(self, columns: Mapping[str, Any]) -> None:
        values = [_to_list(column) for column in columns.values()]
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        self._file.write(_JSON.encode_lines(rows))


class Csv(Sink):
    """Writes CSV. An output of a declared width takes that many columns, and any other non-scalar is JSON text."""

    _names: list[str] | None = None

    def write(self, columns: Mapping[str, Any]) -> None:
        flat: dict[str, Any] = {}
        for name, column in columns.items():
            for part, values in split_column(name, column, self._outputs.get(name)):
                if flat.setdefault(part, values) is not values:
                    raise InvalidInput(f"two columns would be named {show(part)}; write JSON Lines or Parquet")
        self._write_header(list(flat))
        if extra := flat.keys() - {*(names := self._names or [])}:
            shown = show(min(extra))
            raise InvalidInput(f"only later rows have the output {shown}; write JSON Lines, which allows that")
        count = len(next(iter(flat.values())))
        self._write([_to_csv_cells(flat[name]) if name in flat else pa.nulls(count) for name in names])

    def finish(self, kept: Sequence[str]) -> None:
        self._write_header([*kept, *self._outputs])

    def _write_header(self, names: list[str]) -> None:
        if self._names is None:
            self._names = names
            self._write([_to_csv_cells([name]) for name in names])

    def _write(self, columns: list[Any]) -> None:
        table = pa.table(columns, list(map(str, range(len(columns)))))
        pyarrow.csv.write_csv(table, buffer := pa.BufferOutputStream(), pyarrow.csv.WriteOptions(include_header=False))
        self._file.write(buffer.getvalue())


class Parquet(Sink):
    """Writes Parquet. The first row group fixes the types. A structured output is JSON text, as its fields may vary."""

    def __init__(self, file: IO[bytes], outputs: Mapping[str, Field]) -> None:
        super().__init__(file, outputs)
        self._writer: Any = None
        self._buffered: list[Any] = []
        self._size = 0

    def write(self, columns: Mapping[str, Any]) -> None:
        self._buffered.append(pa.table({name: _to_arrow(column) for name, column in columns.items()}))
        self._size += self._buffered[-1].nbytes + 4096
        if self._size > _GROUP_BYTES:
            self._flush()

    def finish(self, kept: Sequence[str]) -> None:
        if self._writer is None and not self._buffered:
            self.write({name: [] for name in (*kept, *self._outputs)})
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        tables, self._buffered, self._size = self._buffered, [], 0
        try:
            if self._writer is None:
                schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
                fields = [each.with_type(pa.string()) if pa.types.is_null(each.type) else each for each in schema]
                self._writer = self.enter_context(pyarrow.parquet.ParquetWriter(self._file, pa.schema(fields)))
            if tables:
                table = pa.concat_tables([self._writer.schema.empty_table(), *tables], promote_options="permissive")
                self._writer.write_table(table.cast(self._writer.schema))
        except (pa.ArrowException, ValueError) as error:
            raise InvalidInput(f"a column's type changes, which JSON Lines allows and Parquet not: {error}") from None


BY_SUFFIX: dict[str, type[Sink]] = {".csv": Csv, ".jsonl": JsonLines, ".ndjson": JsonLines, ".parquet": Parquet}


def for_file(path: Path, file: IO[bytes], outputs: Mapping[str, Field]) -> Sink:
    return BY_SUFFIX.get(path.suffix.lower(), Csv)(file, outputs)


def split_column(name: str, column: Any, field: Field | None) -> Iterable[tuple[str, Any]]:
    """Return the named columns that an output takes in a table: several if it has a declared width."""
    width = column.shape[1] if isinstance(column, np.ndarray) and column.ndim == 2 else 0
    if not (width and field and field.shape and field.shape[-1] == width):
        return [(name, column)]
    labels = field.labels if len({*field.labels}) == width else range(width)
    return zip([f"{name}_{label}" for label in labels] if width > 1 else [name], column.T, strict=True)


def _json_value(value: Any) -> Any:
    return jsonable(value) if isinstance(value, np.ndarray | np.generic | Media) else str(value)


_JSON = msgspec.json.Encoder(enc_hook=_json_value)


def _to_list(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        if column.dtype == object:
            flat = [jsonable(each) if isinstance(each, bytes) else each for each in column.flat]
            column = np.fromiter(flat, object, len(flat)).reshape(column.shape)
        return list(jsonable(column))
    return column if isinstance(column, list) else list(column.to_pylist())


def _is_numeric(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biuf"


def _to_text(value: Any) -> str | None:
    if isinstance(value, Media):
        return base64.b64encode(value.data).decode()
    if isinstance(value, str | None):
        return value
    text = _JSON.encode(value).decode()
    return text[1:-1] if text.startswith('"') else text  # A decimal, or the base64 of bytes, is text already.


def to_cells(column: Any) -> Any:
    """Return an Arrow array of numbers or text."""
    if _is_numeric(column) and column.ndim == 1:
        return pa.array(column.astype(np.float32) if column.dtype == np.float16 else column, from_pandas=True)
    if isinstance(column, pa.Array) and pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.Array) and pa.types.is_primitive(column.type):
        return column
    if isinstance(column, pa.Array) and pa.types.is_string(column.type):
        return column
    return pa.array(list(map(_to_text, _to_list(column))), pa.string())


def _to_csv_cells(column: Any) -> Any:
    if not pa.types.is_string((column := to_cells(column)).type):
        return column
    if not pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _to_arrow(column: Any) -> Any:
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        inner = _to_arrow(column.reshape(len(column) * column.shape[1], *column.shape[2:]))
        return pa.ListArray.from_arrays(np.arange(len(column) + 1, dtype=np.int32) * column.shape[1], inner)
    if _is_numeric(column):
        return pa.array(column)
    values = [each.data if isinstance(each, Media) else each for each in column]
    if (kinds := {*map(type, values)} - {type(None)}) <= {int, float} or kinds in ({bytes}, {bool}):
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):  # A number beyond 64 bits is written as text.
            return pa.array(values)
    return pa.array(list(map(_to_text, values)), pa.string())
