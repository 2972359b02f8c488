"""Decides which of a table's rows are records.

A row of empty cells between other rows is a record whose values are all missing, and so keeps its position. Empty rows
after the last filled row are not records: a spreadsheet saves them because they were once formatted.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inferry.core.tensors import Array

#: A long run of empty rows is yielded in blocks of about this many cells.
_MAX_EMPTY_CELLS = 2**20


class MalformedRow(NamedTuple):
    """A row that cannot be read."""

    line: int
    cause: str
    text: str


class Block(NamedTuple):
    """Consecutive rows of a file, with their line numbers and the unreadable rows among them."""

    #: An Arrow table of the cells' text, as it is written in the file.
    table: Any
    lines: Array
    malformed_rows: list[MalformedRow]
    #: Whether the file has no record after this block.
    is_last: bool = False


def without_trailing_empty_rows(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield at least one block. Each block is held back until it is known whether a record follows it."""
    held: Block | None = None
    empty_lines: list[Array] = []
    for block in blocks:
        end = _end_of_records(block)
        if held is None:
            held = Block(block.table[:0], block.lines[:0], [])
        if end or block.malformed_rows:
            if len(held.table) or held.malformed_rows:
                yield held
            yield from _empty_rows(np.concatenate([block.lines[:0], *empty_lines]), block.table.schema.names)
            held, empty_lines = Block(block.table[:end], block.lines[:end], block.malformed_rows), []
        empty_lines.append(block.lines[end:])
    assert held is not None
    yield held._replace(is_last=True)


def is_blank(table: Any) -> Array:
    """Return, for each row, whether its cells hold only whitespace."""
    blank = np.ones(len(table), bool)
    for column in table.columns:
        if blank.any():
            blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
    return blank


def _end_of_records(block: Block) -> int:
    table = block.table
    # With one column, a blank line is no row at all, so an empty cell was written as "" on purpose.
    if table.num_columns == 1 or not is_blank(table[-1:]).any():
        return len(table)
    is_followed = block.lines < max((misfit.line for misfit in block.malformed_rows), default=0)
    return int(np.flatnonzero(~is_blank(table) | is_followed).max(initial=-1)) + 1


def _empty_rows(lines: Array, names: list[str]) -> Iterator[Block]:
    size = max(1, _MAX_EMPTY_CELLS // len(names))
    for start in range(0, len(lines), size):
        part = lines[start : start + size]
        yield Block(pa.table([pa.repeat("", len(part))] * len(names), names), part, [])
