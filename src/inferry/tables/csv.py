"""Reads CSV as people save it, a block at a time, into columns of text. Each row keeps its line's number."""

import codecs
import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import Array
from inferry.tables.layout import fold

_BLOCK = 2 << 20
#: A row that goes on for longer is taken for a quote that was never closed.
_MAX_ROW = 64 << 20
#: The header is looked for in this many lines.
_SAMPLE = 100
_MAX_COLUMNS = 2**16
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*")
_UNDECODED = re.compile("[\udc80-\udcff\0]")
#: No row of a file, and put after a block: if it is not read as a row, the block has ended inside quotes.
_MARK = "\0"


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What a user has said of a file. The rest is read from the file itself."""

    #: How a user says one of these, for messages: `spell("decimal", ",")`.
    spell: Callable[[str, str], str]
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None


class Misfit(NamedTuple):
    """A row that cannot be read."""

    line: int
    cause: str
    text: str


class Block(NamedTuple):
    #: Of text. Blank rows are left out.
    table: Any
    lines: Array
    misfits: list[Misfit]


def open_text(file: IO[bytes], dialect: Dialect) -> io.TextIOWrapper:
    """With every kind of line end as a line feed. Pass what is read through `require_text`."""
    start = file.peek(2)[:2] if hasattr(file, "peek") else b""
    utf16 = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        encoding = "utf-16" if utf16 else codecs.lookup(dialect.encoding or "utf-8").name
        return io.TextIOWrapper(file, encoding.replace("utf-8", "utf-8-sig", encoding == "utf-8"), "surrogateescape")
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown encoding {show(dialect.encoding)}") from None


def read_lines(file: io.TextIOWrapper, line: int, dialect: Dialect) -> str:
    """The next block of whole lines, the first of which is number `line`. It is empty at the end."""
    try:
        text = file.read(_BLOCK)
        text += file.readline(_MAX_ROW)
    except UnicodeError as error:
        raise InvalidInput(f"the text from line {line} on is not {file.encoding}: {error}") from None
    if ("\0" in text or not text.isascii()) and (found := _UNDECODED.search(text)):
        other = dialect.spell("encoding", "utf-16-le" if found[0] == "\0" else "cp1252")
        raise InvalidInput(
            f"line {line + text.count(chr(10), 0, found.start())} is not {file.encoding.removesuffix('-sig')} text; "
            f"if the file is text from Windows, give {other}"
        )
    if len(text) >= _BLOCK + _MAX_ROW:
        raise InvalidInput(f"line {line + text.count(chr(10))} is longer than {_MAX_ROW >> 20} MB")
    return text if not text or text.endswith("\n") else text + "\n"


class CsvFile:
    """`expected` are the folded names that the header is likely to hold."""

    def __init__(self, file: IO[bytes], dialect: Dialect, expected: Collection[str]) -> None:
        self._dialect = dialect
        self._file = open_text(file, dialect)
        text = read_lines(self._file, 1, dialect)
        sample = text.split("\n", _SAMPLE)[:_SAMPLE]
        self.delimiter, start, end, cells = _find_header(sample, dialect.delimiter or _DELIMITERS, expected)
        if len(cells) > _MAX_COLUMNS:
            raise InvalidInput(f"expected at most {_MAX_COLUMNS} columns, got {len(cells)}")
        #: A first row of numbers is data, unless it counts its columns, as pandas does for those with no name.
        self.headed = not _is_data(cells, expected)
        self.names = [cell.strip() for cell in cells] if self.headed else [str(n + 1) for n in range(len(cells))]
        self._spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        skipped = end if self.headed else start
        self._text, self._line = "".join(text.split("\n", skipped)[skipped:]), skipped + 1

    def blocks(self) -> Iterator[Block]:
        text, line = self._text, self._line
        self._text = ""
        while True:
            block, count = self._parse(text, line)
            yield block
            rest = text.split("\n", count)[count] if count < text.count("\n") else ""
            line += count
            more = read_lines(self._file, line + rest.count("\n"), self._dialect)
            if rest and (not more or len(rest) > _MAX_ROW):
                raise InvalidInput(
                    f"line {line} opens a quote that is never closed: {show(rest.partition(chr(10))[0])}"
                )
            if not (text := rest + more):
                return

    def _parse(self, text: str, first: int) -> tuple[Block, int]:
        """Also gives the number of lines read, which leaves out a last row that is not whole yet."""
        width, odd = len(self.names), {}

        def note(row: Any) -> str:
            odd[row.number - 1] = row.text
            return "skip"

        data, keys = (text + _MARK + self.delimiter * width).encode(), list(map(str, range(width)))
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
        ).combine_chunks()
        fits = np.ones(len(table) + len(odd), bool)
        fits[list(odd)] = False
        heights = np.ones(len(fits), np.int64)
        if '"' in text:
            heights[fits] += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
            heights[list(odd)] += np.array([each.count("\n") for each in odd.values()], np.int64)
        lines = first + np.cumsum(heights) - heights
        if odd.pop(len(fits) - 1, None) is None:  # The last row is the mark, or else has swallowed it.
            table = table[:-1]
        misfits = [(int(lines[index]), row) for index, row in odd.items()]
        return self._tidied(table, lines[fits][: len(table)], misfits), int(lines[-1]) - first

    def _tidied(self, table: Any, lines: Array, odd: list[tuple[int, str]]) -> Block:
        """Rows that differ from the header only by empty cells at their end are taken in."""
        width, misfits, taken = len(self.names), [], {}
        for line, text in odd:
            cells = _cells(text, self.delimiter)
            if not "".join(cells).strip():
                continue
            if not "".join([*cells[width:], *self.names[len(cells) :]]).strip():
                taken[line] = (cells + [""] * width)[:width]
            else:
                misfits.append(Misfit(line, f"expected {width} cells, as in the header, got {len(cells)}", text))
        if taken:
            columns = [pa.array(cells, pa.string()) for cells in zip(*taken.values(), strict=True)]
            lines = np.concatenate([lines, list(taken)])
            table = pa.concat_tables([table, pa.table(columns, table.schema.names)]).take(order := lines.argsort())
            lines = lines[order]
        if self._spaced:
            table = pa.table([pc.utf8_ltrim(column, " ") for column in table.columns], table.schema.names)
        blank = np.ones(len(table), bool)
        for column in table.columns:
            if blank.any():
                blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        return Block(table.filter(~blank), lines[~blank], misfits) if blank.any() else Block(table, lines, misfits)


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter), [])
    except csv.Error:  # A cell beyond that module's limit.
        return text.split(delimiter)


class _Row(NamedTuple):
    #: Its first line and the one after its last, from 0.
    start: int
    end: int
    cells: list[str]


def _find_header(sample: list[str], delimiters: str, expected: Collection[str]) -> tuple[str, int, int, list[str]]:
    """The row that names the most of what is expected; or else the first that is as full as the table's rows are."""
    readings = {delimiter: list(_rows(sample, delimiter)) for delimiter in delimiters}
    if not any(readings.values()):
        raise InvalidInput("there is no header and no row")
    named = [
        (len({*map(fold, row.cells)} & {*expected}), -row.start, delimiter, row)
        for delimiter, rows in readings.items()
        for row in rows
    ]
    count, _, delimiter, row = max(named, key=lambda each: each[:2])
    if not count:
        shapes = {each: _usual_width(rows) for each, rows in readings.items() if rows}
        # Decimal commas also give each row as many parts, so of two that fit as well, the comma comes last.
        delimiter = max(
            shapes, key=lambda each: (shapes[each][0] > 1, shapes[each][1], (each != ",") == (shapes[each][0] > 1))
        )
        width = shapes[delimiter][0]
        rows = [row for row in readings[delimiter] if _width(row) >= width - 1] or readings[delimiter]
        fullest = max(map(_filled, rows))
        row = next(row for row in rows if _filled(row) >= min(fullest, 2 if fullest <= 3 else fullest // 2 + 1))
    return delimiter, *row


def _rows(sample: list[str], delimiter: str) -> Iterator[_Row]:
    reader, start = csv.reader((line + "\n" for line in sample), delimiter=delimiter), 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield _Row(start, reader.line_num, cells)
            start = reader.line_num
    except csv.Error:
        return


def _width(row: _Row) -> int:
    return len(row.cells)


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. Text may hold a delimiter, but seldom in every row."""
    width, count = max(Counter(map(_width, rows)).items(), key=lambda each: each[::-1])
    last = list(itertools.dropwhile(lambda row: _width(row) != width, rows))
    return (width, count) if count >= 0.6 * len(last) else (1, 0)


def _is_data(cells: list[str], expected: Collection[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    if filled == list(map(str, range(len(filled)))) or any(fold(cell) in expected for cell in filled):
        return False
    return all(map(_NUMBER.fullmatch, filled))
