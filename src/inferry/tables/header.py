"""Detects a CSV file's delimiter, its header and the start of its table, from the first lines.

`csv.Sniffer` is not used: it knows neither title rows nor the model's column names, and it splits decimal commas.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from inferry.core.errors import InvalidInput, show
from inferry.tables.layout import Expected, Header, fold

#: The comma loses a tie, because decimal commas also split every row into the same number of cells.
_DELIMITERS = ";\t|,"
#: This is the delimiter of a one-column table, whose cells may contain any real delimiter.
_NO_DELIMITER = "\x1f"
#: Matches a number, a date, a list of numbers or a boolean, none of which is a column name.
_VALUE = re.compile(
    r"[\[\s]*[-+\u2212]?[$€£]?[.,]?\d[-+\d.,e'\s\[\]/:%€]*|nan|true|false|(?-i:NA|#?N/A|NULL|-?inf)", re.IGNORECASE
)
#: A row with one expected name is data if more than this many rows above it are at least as full.
_MAX_TITLE_ROWS = 5


class Start(NamedTuple):
    """The layout that the first lines of a CSV file show."""

    delimiter: str
    header: Header
    #: One name for each cell of a row. Without a header, the names count from 1. Margin columns have empty names.
    names: list[str]
    #: The number of lines above the table, and the number above its first data row.
    title: int
    skipped: int
    #: Whether each delimiter has a space after it.
    spaced: bool
    #: The names with the space around them, as `pandas.read_csv` gives them.
    written_names: Sequence[str] = ()


class _Row(NamedTuple):
    """A row of the sample. It spans the lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    cells: list[str]
    #: The cells that are not empty, without the space around them.
    filled: list[str]

    @property
    def has_values(self) -> bool:
        return any(map(_VALUE.fullmatch, self.filled))


def find_start(sample: Sequence[str], delimiter: str | None, expected: Expected) -> Start:
    tried = delimiter or _NO_DELIMITER + _DELIMITERS
    rows_by_delimiter = {each: rows for each in tried if (rows := list(_rows(sample, each)))}
    if not rows_by_delimiter:
        raise InvalidInput("there is no header and no row")
    header: Header
    if named := _find_by_names(rows_by_delimiter, expected.names):
        header, (delimiter, index) = "named", named
    else:
        delimiter = max(rows_by_delimiter, key=lambda each: _consistency(rows_by_delimiter[each]))
        header, index = _find_by_shape(rows_by_delimiter[delimiter], expected)
    first, *below = rows = rows_by_delimiter[delimiter][index:]
    unquoted = re.sub('"[^"]*"', "", "".join(sample[first.start : first.end]))
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
    if header == "none":
        return Start(delimiter, header, _numbered_names(rows, expected), first.start, first.start, spaced)
    written = next(csv.reader((line + "\n" for line in sample[first.start : first.end]), delimiter=delimiter))
    written = written if len(written) == len(first.cells) else []
    return Start(delimiter, header, _padded_names(first, below), first.start, first.end, spaced, written)


def _rows(sample: Sequence[str], delimiter: str) -> Iterator[_Row]:
    reader, start = csv.reader((line + "\n" for line in sample), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            if filled := [cell.strip() for cell in cells if cell.strip()]:
                yield _Row(start, reader.line_num, cells, filled)
            start = reader.line_num
    except csv.Error:  # A cell is over the `csv` module's size limit.
        return


def _find_by_names(rows_by_delimiter: dict[str, list[_Row]], expected: Collection[str]) -> tuple[str, int] | None:
    """Return the delimiter and the row with the most expected names. In a tie, prefer a row that heads a table."""
    ranks = {}
    for delimiter, rows in rows_by_delimiter.items():
        for index, row in enumerate(rows):
            found = {*map(fold, row.filled)}.intersection(expected)
            # A column may be chosen by its number, which any row may hold.
            count = sum(len(found) == len(expected) or not _VALUE.fullmatch(name) for name in found)
            if count > 1 or (count and not _is_among_data(row, rows[:index])):
                fitting = sum(len(other.cells) == len(row.cells) for other in rows[index:])
                heads_columns = len(row.cells) > 1 and 2 * fitting > len(rows) - index
                ranks[delimiter, index] = count, heads_columns, -row.start, len(row.cells)
    return max(ranks, key=ranks.__getitem__, default=None)


def _is_among_data(row: _Row, above: list[_Row]) -> bool:
    if above and above[-1].end == row.start and len(above[-1].filled) == len(above[-1].cells) == len(row.cells):
        return True  # The row directly follows a full row of the same width.
    as_full = sum(len(other.filled) >= len(row.filled) for other in above)
    return as_full > (0 if row.has_values else _MAX_TITLE_ROWS)


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _consistency(rows: list[_Row]) -> int:
    """Count the rows of the usual width. Text may contain a delimiter, but seldom equally often in most rows."""
    width = _usual_width(rows)
    alike = [len(row.cells) == width for row in rows]
    return sum(alike) if width > 1 and sum(alike) >= 0.6 * (len(rows) - alike.index(True)) else 0


def _find_by_shape(rows: list[_Row], expected: Expected) -> tuple[Header, int]:
    """Take the first row that is over half full as the header, unless it has values. A title is emptier or shorter."""
    width = _usual_width(rows)
    fullest = max(len(row.filled) for row in rows if len(row.cells) == width)
    index = next(
        index
        for index, row in enumerate(rows)
        if 2 * len(row.filled) > fullest and not (len(row.cells) < width and row.has_values)
    )
    row = rows[index]
    if len(row.cells) in expected.widths and not expected.categories.isdisjoint(row.filled):
        return "none", index
    if not row.has_values or _is_numbered_header(row, rows[index + 1 :]):
        return "guessed", index
    return "none", next(index for index, row in enumerate(rows) if row.has_values)


def _is_numbered_header(row: _Row, below: list[_Row]) -> bool:
    """Return whether a row is 0, 1, 2 and so on, which is the header that pandas writes for unnamed columns."""
    if row.filled != list(map(str, range(len(row.filled)))):
        return False
    if row.cells[0] and all(cell.lstrip("-").isdigit() for other in below for cell in other.filled):
        raise InvalidInput(
            f"line {row.start + 1}: {show(','.join(row.filled))} may be a header or a row; "
            "begin the file with a header of words"
        )
    return True


def _numbered_names(rows: list[_Row], expected: Expected) -> list[str]:
    """Name the columns from 1. Empty columns at either side are a margin, unless the model needs the full width."""
    width = _usual_width(rows)
    if width in expected.widths:
        return [str(index + 1) for index in range(width)]
    used = [index for row in rows if len(row.cells) == width for index, cell in enumerate(row.cells) if cell.strip()]
    first, last = min(used), max(used)
    return [str(index + 1) if first <= index <= last else "" for index in range(width)]


def _padded_names(header: _Row, below: list[_Row]) -> list[str]:
    """Return the header's names, padded if every row has extra empty cells. In only some rows, they may be errors."""
    names = [cell.strip() for cell in header.cells]
    extra = min((len(row.cells) for row in below), default=0) - len(names)
    is_margin = not any(cell.strip() for row in below for cell in row.cells[len(names) :])
    return names + [""] * (extra if is_margin else 0)
