"""Reads a file for the console, and writes its report. These functions run in a helper process."""

import io
import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from inferry.batch import sinks
from inferry.batch.scored_file import InputRows, ParsedFile, Scores
from inferry.core.errors import InvalidInput, TooLarge
from inferry.core.media import MEDIA
from inferry.core.signature import Field, Signature
from inferry.core.spelling import DateOrder
from inferry.core.tensors import Array, Buffer, elements
from inferry.tables import body as table_body
from inferry.tables.columns import Converter
from inferry.tables.csv import Dialect
from inferry.tables.layout import Names
from inferry.tables.record_columns import map_columns_and_keys
from inferry.tables.records import Block

MAX_ROWS, MAX_CELLS = 100_000, 5_000_000
#: The page shows this many rows, and as many bad ones. The download has them all.
_SHOWN_ROWS = 200
_BINS = 10
_OPTION_NAMES = {"encoding": "Encoding", "decimal": "Decimal mark", "dates": "Dates", "sheet": "Sheet"}


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """What the user has said about the file's format."""

    encoding: Annotated[str, msgspec.Meta(max_length=100)] | None = None
    decimal: Literal[".", ","] | None = None
    dates: DateOrder | None = None
    sheet: str | None = None


def read(body: Buffer, query: Mapping[str, str], signature: Signature) -> ParsedFile:
    if signature.method != "predict" or any(field.kind in (*MEDIA, "bytes") for field in signature.inputs):
        raise InvalidInput("this model does not take the rows of a table")
    try:
        options = msgspec.convert(query, _Options)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the file options: {error}") from None
    dialect = Dialect(_spell_option, options.encoding, None, options.decimal, options.dates, options.sheet)
    file = table_body.open_table(body, dialect, signature)
    names = Names(file.names, file.start.written_names)
    sources = map_columns_and_keys(signature, names, None, file.start.header)
    block = table_body.joined(list(_within_limits(file.blocks(), len(file.names))))
    if not len(block.table) and not block.malformed_rows:
        raise InvalidInput("the file has a header and no rows")
    converter = Converter(signature, sources, names, dialect, file.start)
    values, errors = converter.convert(block)
    causes = {int(block.lines[row]): cause for row, cause in errors.items()}
    causes |= {row.line: f"{row.cause}. The row is: {row.text}" for row in block.malformed_rows}
    cells = pa.table([converter.trimmed(each.combine_chunks()) for each in block.table.columns], list(file.names))
    rows = InputRows(np.delete(block.lines, list(errors)), values)
    return ParsedFile(
        rows, causes, list(file.names), pickle.dumps(block._replace(table=cells)), [*dialect.notes.values()]
    )


def report(file: ParsedFile, scores: Scores, signature: Signature) -> bytes:
    """The CSV has every row of the file in its order: its cells, and then its outputs or the cause of its failure."""
    block, causes = pickle.loads(file.block), file.causes | scores.causes
    lines = np.union1d(block.lines, list(causes)).astype(np.int64)
    columns: dict[str, Any] = {}
    for index, name in enumerate(file.names):
        columns[_free_name(name or f"column {index + 1}", columns)] = _at(lines, block.lines, block.table.column(index))
    input_count, distributions = len(columns), []
    if scores.parts:
        scored_lines = np.concatenate([each for each, _ in scores.parts])
        for field, values in _outputs(scores, signature):
            distributions += _distributions(field, values)
            for part, column in sinks.split_column(field.name, values, field):
                name = _free_name(f"{part}_predicted" if part in columns else part, columns)
                columns[name] = _at(lines, scored_lines, sinks.to_cells(column))
    shown = {name: each.slice(0, _SHOWN_ROWS).to_pylist() for name, each in columns.items()}
    if causes:
        columns[_free_name("error", columns)] = pa.array([causes.get(line) for line in lines.tolist()], pa.string())
    sinks.Csv(csv := io.BytesIO(), {}).write(columns)
    rows = zip(lines.tolist(), *shown.values(), strict=False)
    return msgspec.json.encode(
        {
            "row_count": len(lines),
            "bad_count": len(causes),
            "notes": file.notes,
            "columns": list(shown),
            "input_count": input_count,
            "rows": [{"line": line, "cells": cells, "cause": causes.get(line)} for line, *cells in rows],
            "bad_rows": [{"line": line, "cause": causes[line][:1000]} for line in sorted(causes)[:_SHOWN_ROWS]],
            "distributions": distributions,
            "csv": csv.getvalue().decode(),
        }
    )


def _spell_option(setting: str, value: str) -> str:
    return f"the file option {_OPTION_NAMES.get(setting, setting)} = “{value}”"


def _within_limits(blocks: Iterable[Block], width: int) -> Iterable[Block]:
    rows = 0
    for block in blocks:
        rows += len(block.table) + len(block.malformed_rows)
        if rows > MAX_ROWS or rows * width > MAX_CELLS:
            raise TooLarge(f"the console scores at most {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; use inferry batch")
        yield block


def _free_name(name: str, taken: Mapping[str, Any]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


def _at(lines: Array, own_lines: Array, column: Any) -> Any:
    """Return a cell for each of `lines`, which is null where the column has none."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.take(pa.array(np.searchsorted(own_lines, lines), mask=~np.isin(lines, own_lines)))


def _outputs(scores: Scores, signature: Signature) -> Iterable[tuple[Field, Array]]:
    declared = {field.name: field for field in signature.outputs}
    for name in dict.fromkeys(name for _, outputs in scores.parts for name in outputs):
        parts = [outputs.get(name, np.full(len(lines), None)) for lines, outputs in scores.parts]
        if len({(part.shape[1:], part.dtype.kind) for part in parts}) > 1:
            rows = [row for part in parts for row in part.tolist()]
            parts = [elements(rows, (len(rows),))]
        yield declared.get(name) or Field(name), np.concatenate(parts)


def _distributions(field: Field, values: Array) -> list[dict[str, Any]]:
    """Return a histogram of an output's numbers, or the counts of its labels. Other outputs have no distribution."""
    title, span = field.name, None
    if values.ndim == 2 and (field.labels or field.name == "predict_proba") and values.dtype.kind == "f":
        if values.shape[1] == 2:
            title, values = f"{title} of class {(*field.labels, 1, 1)[1]}", values[:, 1]
        else:
            title, values = f"{title} of the likeliest class", values.max(axis=1)
        span = (0, 1) if field.name == "predict_proba" else None
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        return []
    if field.holds == "label" or values.dtype.kind == "b" or field.kind == "text":
        counts = Counter(map(str, values.tolist())).most_common(_BINS)
        if rest := len(values) - sum(count for _, count in counts):
            counts.append(("all others", rest))
        return [{"title": title, "labels": [label for label, _ in counts], "counts": [count for _, count in counts]}]
    if values.dtype.kind not in "iuf" or not len(finite := values[np.isfinite(values)].astype(np.float64)):
        return []
    low, high = span or (finite.min(), finite.max())
    edges = np.linspace(low, high, _BINS + 1)
    edges = edges if len(np.unique(edges)) > _BINS else edges[[0, -1]]
    return [{"title": title, "edges": edges.tolist(), "counts": np.histogram(finite, edges)[0].tolist()}]
