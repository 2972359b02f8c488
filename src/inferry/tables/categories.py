"""Reads a CSV file's columns for a tabular model as `pandas.read_csv` read them in training."""

import functools
import re
import unicodedata
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from inferry.core.errors import show
from inferry.core.signature import Field
from inferry.core.tensors import Array, BadValue
from inferry.tables.cells import MISSING_MARKERS, Faults, all_match, map_distinct
from inferry.tables.csv import Dialect

#: Digits that a number would not keep: a leading zero, as in a postcode, or more than 64 bits hold.
CODE = r"^\s*(0\d+|\d{19,})\s*$"
WHOLE_NUMBER = r"^\s*[-+]?\d{1,18}\s*$"
_NUMBER = r"(?i)^\s*[-+]?(\d+[{mark}]?\d*(e[-+]?\d+)?|[{mark}]\d+(e[-+]?\d+)?|inf(inity)?)\s*$"


class Categories:
    """Matches the cells of one column to the texts that the model knows."""

    def __init__(self, field: Field, dialect: Dialect, *, trims: bool) -> None:
        """With `trims`, the space after each delimiter is no part of a cell that the model does not know."""
        self._name = field.name
        self._dialect = dialect
        self._known = frozenset(field.categories)
        self._trims = trims
        self._by_stripped: dict[str, list[str]] = {}
        for category in field.categories:
            self._by_stripped.setdefault(category.strip(), []).append(category)

    def read(self, column: Any) -> tuple[Array, Faults]:
        """Text, or `None` where a cell is missing or has a fault."""
        return map_distinct(column, self._category)

    def _category(self, cell: str) -> str | None:
        if cell in self._known:
            return cell
        alike = self._by_stripped.get(cell.strip(), []) if cell else []
        if len(alike) > 1:
            raise BadValue(f"{show(cell)} may be the category {show(alike[0])} or {show(alike[1])}; write one exactly")
        if alike:
            return alike[0]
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
    """The text without the differences that a reader would overlook."""
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def datatype_as_pandas(column: Any, field: Field, mark: str) -> str | None:
    """The datatype that pandas gives a column whose type the model does not tell. `None` if every cell is missing."""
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
