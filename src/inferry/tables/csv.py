"""Reads CSV as people save it, one block at a time, into columns of text. Each row keeps its line number."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from inferry.core.errors import InvalidInput, show
from inferry.core.spelling import DateOrder
from inferry.core.tensors import Array
from inferry.core.text import make_decoder
from inferry.tables.header import find_start
from inferry.tables.layout import Expected
from inferry.tables.records import Block, MalformedRow, is_blank, without_trailing_empty_rows

_BLOCK = 2 << 20
#: A longer row is reported as a quote that was never closed.
_MAX_ROW = 64 << 20
#: The header must be within this many lines.
_SAMPLE_LINES = 100
_MAX_COLUMNS = 2**16
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_LINE_ENDS = "\n+"
#: No file has this character. A row of it is appended to each block, to detect a block that ends inside quotes.
_SENTINEL = "\0"


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The format settings that a user gave for a file. The others are detected from the file."""

    #: Formats a setting as the user would give it, for messages: `spell("decimal", ",")`.
    spell: Callable[[str, str], str]
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    dates: DateOrder | None = None
    #: Only a workbook has sheets.
    sheet: str | None = None
    #: Decisions about the file that the user might not expect, by subject.
    notes: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def note(self, subject: str, text: str) -> None:
        self.notes.setdefault(subject, text)


def read_lines(file: IO[bytes], dialect: Dialect) -> Iterator[str]:
    """Yield blocks of whole lines, each ending in a line feed. A byte-order mark overrides the dialect's encoding."""
    try:
        # Bad bytes become surrogates, so that the first bad byte or NUL is reported, with its line.
        decoder = make_decoder(dialect.encoding or "utf-8", "surrogateescape")
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown encoding {show(dialect.encoding)}") from None
    decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
    line, text, at_end = 1, "", False
    while text or not at_end:
        end = text.find("\n", _BLOCK, _BLOCK + _MAX_ROW) + 1
        if end or at_end or len(text) >= _BLOCK + _MAX_ROW:
            block, text = (text[:end], text[end:]) if end else (text, "")
            _check_text(block, line, decoder.encoding.name, dialect)
            yield block if block.endswith("\n") else block + "\n"
            line += block.count("\n")
            continue
        at_end = not (data := file.read(_BLOCK))
        try:
            text += decode(data, at_end)
        except UnicodeError as error:
            raise InvalidInput(f"the text from line {line} on is not {decoder.encoding.name}: {error}") from None


def _check_text(text: str, line: int, encoding: str, dialect: Dialect) -> None:
    """Reject a block that has a bad byte, a NUL or too long a line. `line` is the number of its first line."""
    if ("\0" in text or not text.isascii()) and (found := _UNDECODED.search(text)):
        number, is_nul = line + text.count("\n", 0, found.start()), found[0] == "\0"
        cause = "holds a NUL, as no text does" if is_nul else f"is not {encoding.removesuffix('-sig')} text"
        other = dialect.spell("encoding", "utf-16-le" if is_nul else "cp1252")
        raise InvalidInput(f"line {number} {cause}; if the file is text from Windows, give {other}")
    if len(text) >= _BLOCK + _MAX_ROW:
        raise InvalidInput(f"line {line + text.count(chr(10), 0, _BLOCK)} is longer than {_MAX_ROW >> 20} MB")


class CsvFile:
    """A CSV file whose header has been found. `blocks` reads its rows."""

    def __init__(self, file: IO[bytes], dialect: Dialect, expected: Expected) -> None:
        self._texts = read_lines(file, dialect)
        text = next(self._texts, "")
        self.start = start = find_start(text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES], dialect.delimiter, expected)
        if len(start.names) > _MAX_COLUMNS:
            raise InvalidInput(f"expected at most {_MAX_COLUMNS} columns, got {len(start.names)}")
        if start.title:
            dialect.note("title", f"The table begins on line {start.title + 1}; what is above is taken for a title.")
        #: The column names, up to the last column that has a name.
        self.names = start.names[: max(index for index, name in enumerate(start.names) if name) + 1]
        self._text, self._line = "".join(text.split("\n", start.skipped)[start.skipped :]), start.skipped + 1

    def blocks(self) -> Iterator[Block]:
        return without_trailing_empty_rows(self._blocks())

    def _blocks(self) -> Iterator[Block]:
        text, line = self._text, self._line
        self._text = ""
        while True:
            block, count, rest = self._parse(text, line)
            yield block
            line += count
            more = next(self._texts, "")
            if rest and (not more or len(rest) > _MAX_ROW):
                raise _never_closed(line, rest)
            if not (text := rest + more):
                return

    def _parse(self, text: str, first: int) -> tuple[Block, int, str]:
        """Return the rows, the number of lines read, and the text of a last row that is not complete yet."""
        delimiter, width = self.start.delimiter, len(self.start.names)
        if self.start.spaced:
            text = _strip_before_quotes(text, delimiter)
        data = f"\n{text}{_SENTINEL}{delimiter * width}\n".encode()
        table, ragged = _read(data, delimiter, width)
        fits = np.ones(len(table) + len(ragged), bool)
        fits[list(ragged)] = False
        # A row's height counts only the lines that are not empty, because Arrow skips empty lines.
        heights = np.ones(len(fits), np.int64)
        lines = np.flatnonzero(np.diff(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))) > 1)
        if len(lines) > len(fits):
            heights[fits] += sum(pc.count_substring_regex(column, _LINE_ENDS).to_numpy() for column in table.columns)
            heights[list(ragged)] += np.array([len(re.findall(_LINE_ENDS, each)) for each in ragged.values()], np.int64)
        ends = np.cumsum(heights)
        starts = lines[ends - heights]
        if (multiline := np.flatnonzero(heights[:-1] > 1)).size:
            _check_quotes(
                text.split("\n"), zip(starts[multiline], lines[ends[multiline] - 1], strict=True), delimiter, first
            )
        if (last := ragged.pop(len(fits) - 1, None)) is None:  # The last row is the sentinel or contains it.
            table = table[:-1]
        count = int(starts[-1])
        rest = "" if (last or "").startswith(_SENTINEL) else text.split("\n", count)[count]
        malformed_rows = [(first + int(starts[index]), row) for index, row in ragged.items()]
        return self._to_block(table, first + starts[fits][: len(table)], malformed_rows), count, rest

    def _to_block(self, table: Any, lines: Array, ragged: list[tuple[int, str]]) -> Block:
        """Build a block. Accept empty rows of any width, and rows that lack only the unnamed cells at the end."""
        named, width, malformed_rows, accepted = len(self.names), len(self.start.names), [], {}
        table = table.select(range(named))
        for line, text in ragged:
            cells = _cells(text, self.start.delimiter)
            if named <= len(cells) < width and not "".join(cells[named:]).strip():
                accepted[line] = cells[:named]
            elif "".join(cells).strip():
                malformed_rows.append(MalformedRow(line, f"expected {width} cells, got {len(cells)}", text))
            elif len(cells) > 1 and named > 1:
                accepted[line] = [""] * named
        if accepted:
            columns = [pa.array(cells, pa.string()) for cells in zip(*accepted.values(), strict=True)]
            lines = np.concatenate([lines, list(accepted)])
            table = pa.concat_tables([table, pa.table(columns, table.schema.names)]).take(order := lines.argsort())
            lines = lines[order]
        if named > 1:
            return Block(table, lines, malformed_rows)
        # With one column, a line of only spaces or delimiters is a blank line. An empty cell is written "".
        blank = is_blank(table) & ((width > 1) | (pc.binary_length(table.column(0)).to_numpy() > 0))
        return (
            Block(table.filter(~blank), lines[~blank], malformed_rows)
            if blank.any()
            else Block(table, lines, malformed_rows)
        )


def _read(data: bytes, delimiter: str, width: int) -> tuple[Any, dict[int, str]]:
    """Return a table of the rows that have `width` cells, and the text of the other rows by their index."""
    keys, ragged = list(map(str, range(width))), {}

    def set_aside(row: Any) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in data, invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    return table.combine_chunks(), ragged


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter), [])
    except csv.Error:  # A cell is over the `csv` module's size limit.
        return text.split(delimiter)


def _strip_before_quotes(text: str, delimiter: str) -> str:
    """Remove the spaces before each quoted cell, because Arrow reads a quote after a space as text."""
    # The pattern matches each quoted cell whole, so nothing inside a cell changes.
    return re.sub(rf'(?<![^{re.escape(delimiter)}\n]) *+("(?:[^"]++|"")*+"?)', r"\1", text) if '"' in text else text


def _check_quotes(lines: list[str], rows: Iterable[tuple[int, int]], delimiter: str, first: int) -> None:
    """Validate the quotes of multi-line rows. A stray quote pairs with the next one, inside a later row's cell."""
    cell = rf'(?:"(?:[^"]++|"")*+" *|(?!")[^{delimiter}]*+)'
    whole = re.compile(f"{cell}(?:[{delimiter}]{cell})*+")
    for start, last in rows:
        if not whole.fullmatch("\n".join(lines[start : last + 1])):
            raise _never_closed(first + start, lines[start])


def _never_closed(line: int, text: str) -> InvalidInput:
    shown = show(text.partition("\n")[0])
    return InvalidInput(f"line {line} opens a quote that is never closed: {shown}; close it, or take it out")
