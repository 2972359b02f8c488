"""Reads CSV as people save it, a block at a time, into columns of text. Each row keeps its line's number."""

import codecs
import csv
import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from inferry.core.errors import InvalidInput, show
from inferry.core.spelling import DateOrder
from inferry.core.tensors import Array
from inferry.tables.header import find_start
from inferry.tables.layout import Expected
from inferry.tables.records import Block, Misfit, is_blank, without_trailing_empty_rows

_BLOCK = 2 << 20
#: A row that goes on for longer is taken for a quote that was never closed.
_MAX_ROW = 64 << 20
#: The header is looked for in this many lines.
_SAMPLE = 100
_MAX_COLUMNS = 2**16
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_BY_MARK = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_LINE_ENDS = "\n+"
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
    dates: DateOrder | None = None
    #: For a workbook.
    sheet: str | None = None
    #: By subject, what its reader has made of the file that its user might not expect.
    notes: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def note(self, subject: str, text: str) -> None:
        self.notes.setdefault(subject, text)


def open_text(file: IO[bytes], dialect: Dialect) -> io.TextIOWrapper:
    """With every kind of line end as a line feed, for `read_lines`. A byte-order mark outranks the dialect."""
    start = cast(Any, file).peek(3)
    marked = next((encoding for mark, encoding in _BY_MARK.items() if start.startswith(mark)), None)
    try:
        return io.TextIOWrapper(file, marked or dialect.encoding or "utf-8", "surrogateescape")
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
        number, is_nul = line + text.count("\n", 0, found.start()), found[0] == "\0"
        cause = "holds a NUL, as no text does" if is_nul else f"is not {file.encoding.removesuffix('-sig')} text"
        other = dialect.spell("encoding", "utf-16-le" if is_nul else "cp1252")
        raise InvalidInput(f"line {number} {cause}; if the file is text from Windows, give {other}")
    if len(text) >= _BLOCK + _MAX_ROW:
        raise InvalidInput(f"line {line + text.count(chr(10))} is longer than {_MAX_ROW >> 20} MB")
    return text if not text or text.endswith("\n") else text + "\n"


class CsvFile:
    def __init__(self, file: IO[bytes], dialect: Dialect, expected: Expected) -> None:
        self._dialect = dialect
        self._file = open_text(file, dialect)
        text = read_lines(self._file, 1, dialect)
        self.start = start = find_start(text.split("\n", _SAMPLE)[:_SAMPLE], dialect.delimiter, expected)
        if len(start.names) > _MAX_COLUMNS:
            raise InvalidInput(f"expected at most {_MAX_COLUMNS} columns, got {len(start.names)}")
        #: Up to the last column that has one.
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
            more = read_lines(self._file, line + rest.count("\n"), self._dialect)
            if rest and (not more or len(rest) > _MAX_ROW):
                raise _never_closed(line, rest)
            if not (text := rest + more):
                return

    def _parse(self, text: str, first: int) -> tuple[Block, int, str]:
        """Also gives the number of lines read, and the text of a last row that is not whole yet."""
        delimiter, width = self.start.delimiter, len(self.start.names)
        if self.start.spaced:
            text = _close_up_quotes(text, delimiter)
        data = f"\n{text}{_MARK}{delimiter * width}\n".encode()
        table, odd = _read(data, delimiter, width)
        fits = np.ones(len(table) + len(odd), bool)
        fits[list(odd)] = False
        # A row's height is in lines that are not empty, since Arrow passes over the others.
        heights = np.ones(len(fits), np.int64)
        lines = np.flatnonzero(np.diff(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))) > 1)
        if len(lines) > len(fits):
            heights[fits] += sum(pc.count_substring_regex(column, _LINE_ENDS).to_numpy() for column in table.columns)
            heights[list(odd)] += np.array([len(re.findall(_LINE_ENDS, each)) for each in odd.values()], np.int64)
        ends = np.cumsum(heights)
        starts = lines[ends - heights]
        if (tall := np.flatnonzero(heights[:-1] > 1)).size:
            _check_quotes(text.split("\n"), zip(starts[tall], lines[ends[tall] - 1], strict=True), delimiter, first)
        if (last := odd.pop(len(fits) - 1, None)) is None:  # The last row is the mark, or else has swallowed it.
            table = table[:-1]
        count = int(starts[-1])
        rest = "" if (last or "").startswith(_MARK) else text.split("\n", count)[count]
        misfits = [(first + int(starts[index]), row) for index, row in odd.items()]
        return self._tidied(table, first + starts[fits][: len(table)], misfits), count, rest

    def _tidied(self, table: Any, lines: Array, odd: list[tuple[int, str]]) -> Block:
        """Rows that lack only the empty cells at the header's end are taken in, as are empty rows of any width."""
        named, width, misfits, taken = len(self.names), len(self.start.names), [], {}
        table = table.select(range(named))
        for line, text in odd:
            cells = _cells(text, self.start.delimiter)
            if named <= len(cells) < width and not "".join(cells[named:]).strip():
                taken[line] = cells[:named]
            elif "".join(cells).strip():
                misfits.append(Misfit(line, f"expected {width} cells, got {len(cells)}", text))
            elif len(cells) > 1 and named > 1:
                taken[line] = [""] * named
        if taken:
            columns = [pa.array(cells, pa.string()) for cells in zip(*taken.values(), strict=True)]
            lines = np.concatenate([lines, list(taken)])
            table = pa.concat_tables([table, pa.table(columns, table.schema.names)]).take(order := lines.argsort())
            lines = lines[order]
        if named > 1:
            return Block(table, lines, misfits)
        # With one column, a line of spaces or of a margin's delimiters is a blank line. An empty cell is written "".
        blank = is_blank(table) & ((width > 1) | (pc.binary_length(table.column(0)).to_numpy() > 0))
        return Block(table.filter(~blank), lines[~blank], misfits) if blank.any() else Block(table, lines, misfits)


def _read(data: bytes, delimiter: str, width: int) -> tuple[Any, dict[int, str]]:
    """The rows of that width, and the text of the others by their place among all."""
    keys, odd = list(map(str, range(width))), {}

    def note(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in data, invalid_row_handler=note),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    return table.combine_chunks(), odd


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter), [])
    except csv.Error:  # A cell beyond that module's limit.
        return text.split(delimiter)


def _close_up_quotes(text: str, delimiter: str) -> str:
    """After a space, Arrow takes a quote for text. Each quoted cell is matched whole, so nothing in it is changed."""
    return re.sub(rf'(?<![^{re.escape(delimiter)}\n]) *+("(?:[^"]++|"")*+"?)', r"\1", text) if '"' in text else text


def _check_quotes(lines: list[str], rows: Iterable[tuple[int, int]], delimiter: str, first: int) -> None:
    """Of rows of several lines. A stray quote runs on to the next one, in the midst of some later row's cell."""
    cell = rf'(?:"(?:[^"]++|"")*+" *|(?!")[^{delimiter}]*+)'
    whole = re.compile(f"{cell}(?:[{delimiter}]{cell})*+")
    for start, last in rows:
        if not whole.fullmatch("\n".join(lines[start : last + 1])):
            raise _never_closed(first + start, lines[start])


def _never_closed(line: int, text: str) -> InvalidInput:
    shown = show(text.partition("\n")[0])
    return InvalidInput(f"line {line} opens a quote that is never closed: {shown}; close it, or take it out")
