"""Reads a CSV file's columns for a tabular model in the way that `pandas.read_csv` read them in training."""

import functools
import re
import unicodedata
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from inferry.core.errors import show
from inferry.core.signature import Field
from inferry.core.tensors import Array, BadValue
from inferry.tables.cells import MISSING_MARKERS, RowErrors, all_match, map_distinct
from inferry.tables.csv import Dialect

#: A number would not preserve these digits: they have a leading zero, as a postcode may, or do not fit in 64 bits.
CODE = r"^\s*(0\d+|\d{19,})\s*$"
WHOLE_NUMBER = r"^\s*[-+]?\d{1,18}\s*$"
_NUMBER = r"(?i)^\s*[-+]?(\d+[{mark}]?\d*(e[-+]?\d+)?|[{mark}]\d+(e[-+]?\d+)?|inf(inity)?)\s*$"


class Categories:
    """Matches the cells of one column to the categories that the model knows."""

    def __init__(self, field: Field, dialect: Dialect, *, trims: bool) -> None:
        """If `trims` is true, leading spaces are removed from a cell that is not a known category."""
        self._name = field.name
        self._dialect = dialect
        self._known = frozenset(field.categories)
        self._trims = trims
        self._by_stripped: dict[str, list[str]] = {}
        for category in field.categories:
            self._by_stripped.setdefault(category.strip(), []).append(category)

    def read(self, column: Any) -> tuple[Array, RowErrors]:
        """Return each cell's category, or `None` where the cell is missing or invalid."""
        return map_distinct(column, self._category)

    def _category(self, cell: str) -> str | None:
        if cell in self._known:
            return cell
        matches = self._by_stripped.get(cell.strip(), []) if cell else []
        if len(matches) > 1:
            raise BadValue(
                f"{show(cell)} may be the category {show(matches[0])} or {show(matches[1])}; write one exactly"
            )
        if matches:
            return matches[0]
        cell = cell.lstrip(" ") if self._trims else cell
        if cell in MISSING_MARKERS:
            return None
        if (similar := self._by_folded.get(_folded(cell))) is not None:
            name = show(self._name)
            note = f"In column {name}, the model knows {show(similar)}, and takes {show(cell)} for an unknown category."
            self._dialect.note(f"category of {name}", note)
        return cell

    @functools.cached_property
    def _by_folded(self) -> dict[str, str]:
        return {_folded(category): category for category in sorted(self._known)}


def _folded(text: str) -> str:
    """Return the text without the differences that a reader would overlook."""
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def datatype_as_pandas(column: Any, field: Field, mark: str) -> str | None:
    """Return the datatype that pandas infers for an undeclared column, or `None` if every cell is missing."""
    cells = present_cells(column)
    if any(re.match(CODE, category) for category in field.categories):
        return "BYTES"
    if not len(cells):
        return None
    if all_match(cells, WHOLE_NUMBER) and len(cells) == len(column):
        return "INT64"
    if all_match(cells, _NUMBER.format(mark=mark)):
        return "FP64"
    return "BOOL" if all_match(cells, "(?i)^(true|false)$") else "BYTES"


def present_cells(column: Any) -> Any:
    return column.filter(pc.invert(pc.is_in(pc.utf8_trim_whitespace(column), pa.array(MISSING_MARKERS))))
