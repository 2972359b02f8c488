"""Finds, in the first lines of a CSV file, what parts its cells, where its table begins and whether it has a header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from inferry.core.errors import InvalidInput, show
from inferry.tables.layout import Expected, Header, fold

#: Decimal commas also give each row as many parts, so of two that fit as well, the comma comes last.
_DELIMITERS = ";\t|,"
#: For a table of one column, whose cells may hold any of the others.
_NO_DELIMITER = "\x1f"
#: A number, a date, a list of numbers or a truth value: what no column is named.
_VALUE = re.compile(
    r"[\[\s]*[-+\u2212]?[$€£]?[.,]?\d[-+\d.,e'\s\[\]/:%€]*|nan|true|false|(?-i:NA|#?N/A|NULL|-?inf)", re.IGNORECASE
)
#: A single name below more rows than this, each as full as its own, is a word in the data.
_MAX_NOTES = 5


class Start(NamedTuple):
    delimiter: str
    header: Header
    #: One for each cell of a row. Without a header they count from 1. A margin's are empty.
    names: list[str]
    #: The number of lines above the table, and above its first row.
    title: int
    skipped: int
    #: Whether each delimiter has a space after it.
    spaced: bool
    #: The names with the space around them, as `pandas.read_csv` gives them.
    written_names: Sequence[str] = ()


class _Row(NamedTuple):
    #: Its first line and the one after its last, from 0.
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
    readings = {each: rows for each in tried if (rows := list(_rows(sample, each)))}
    if not readings:
        raise InvalidInput("there is no header and no row")
    header: Header
    if named := _by_names(readings, expected.names):
        header, (delimiter, index) = "named", named
    else:
        delimiter = max(readings, key=lambda each: _agreement(readings[each]))
        header, index = _by_shape(readings[delimiter], expected)
    first, *below = rows = readings[delimiter][index:]
    unquoted = re.sub('"[^"]*"', "", "".join(sample[first.start : first.end]))
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
    if header == "none":
        return Start(delimiter, header, _numbered(rows, expected), first.start, first.start, spaced)
    written = next(csv.reader((line + "\n" for line in sample[first.start : first.end]), delimiter=delimiter))
    written = written if len(written) == len(first.cells) else []
    return Start(delimiter, header, _padded(first, below), first.start, first.end, spaced, written)


def _rows(sample: Sequence[str], delimiter: str) -> Iterator[_Row]:
    reader, start = csv.reader((line + "\n" for line in sample), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            if filled := [cell.strip() for cell in cells if cell.strip()]:
                yield _Row(start, reader.line_num, cells, filled)
            start = reader.line_num
    except csv.Error:  # A cell beyond that module's limit.
        return


def _by_names(readings: dict[str, list[_Row]], expected: Collection[str]) -> tuple[str, int] | None:
    """The delimiter and the row that name the most of what is expected. Of equals, the one that heads a table."""
    ranks = {}
    for delimiter, rows in readings.items():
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
        return True  # It follows straight on a row of its own shape.
    as_full = sum(len(other.filled) >= len(row.filled) for other in above)
    return as_full > (0 if row.has_values else _MAX_NOTES)


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _agreement(rows: list[_Row]) -> int:
    """How many rows a delimiter parts alike. Text may hold one, but seldom as often in most of its rows."""
    width = _usual_width(rows)
    alike = [len(row.cells) == width for row in rows]
    return sum(alike) if width > 1 and sum(alike) >= 0.6 * (len(rows) - alike.index(True)) else 0


def _by_shape(rows: list[_Row], expected: Expected) -> tuple[Header, int]:
    """The first row that is over half full is the header, if it holds no values. A title is less full, or shorter."""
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
    if not row.has_values or _counts_columns(row, rows[index + 1 :]):
        return "guessed", index
    return "none", next(index for index, row in enumerate(rows) if row.has_values)


def _counts_columns(row: _Row, below: list[_Row]) -> bool:
    """As the header does that pandas writes for columns with no names."""
    if row.filled != list(map(str, range(len(row.filled)))):
        return False
    if row.cells[0] and all(cell.lstrip("-").isdigit() for other in below for cell in other.filled):
        raise InvalidInput(
            f"line {row.start + 1}: {show(','.join(row.filled))} may be a header or a row; "
            "begin the file with a header of words"
        )
    return True


def _numbered(rows: list[_Row], expected: Expected) -> list[str]:
    """Empty columns at either side are a margin, unless the model has just as many columns as the rows have cells."""
    width = _usual_width(rows)
    if width in expected.widths:
        return [str(index + 1) for index in range(width)]
    used = [index for row in rows if len(row.cells) == width for index, cell in enumerate(row.cells) if cell.strip()]
    first, last = min(used), max(used)
    return [str(index + 1) if first <= index <= last else "" for index in range(width)]


def _padded(header: _Row, below: list[_Row]) -> list[str]:
    """Where every row ends in a delimiter, and the header does not. In some rows only, that may be a cell too many."""
    names = [cell.strip() for cell in header.cells]
    extra = min((len(row.cells) for row in below), default=0) - len(names)
    is_margin = not any(cell.strip() for row in below for cell in row.cells[len(names) :])
    return names + [""] * (extra if is_margin else 0)
