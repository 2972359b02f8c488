"""Recognises the row of totals at the end of a spreadsheet, which a model would otherwise score as a record."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from inferry.core.errors import show
from inferry.core.tensors import Array
from inferry.tables.cells import RowErrors

_WORD = (
    r"(?:(?:grand|overall|sub)[- ]?)?(?:totals?|sums?)|average|avg|mean|count"
    r"|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?|totale?(?: général)?|somme|suma|totaal|razem"
    r"|итого|合計|合计|总计|Σ"
)
_LABEL = re.compile(rf"\W*(?:{_WORD})\W*", re.IGNORECASE)
#: A label such as `Q1 total` may also be a record's own text, so it needs more evidence.
_LOOSE_LABEL = re.compile(rf"(?=.{{0,40}}$).*\b(?:{_WORD})\b", re.IGNORECASE)
#: A table may end with several such rows, and with a note below them.
_CLOSING_ROWS = 5
#: With fewer values than this, a record may equal their sum by chance.
_MIN_TERMS = 3


class Totals:
    """Sums the model's numeric columns as a file is read. `categories` holds each column's known categories."""

    def __init__(self, categories: Mapping[int, Collection[str]]) -> None:
        self._categories = categories
        self._sums: dict[int, float] = defaultdict(float)
        self._terms: dict[int, int] = defaultdict(int)

    def add(self, numbers: Mapping[int, Array]) -> None:
        """Add a block. `numbers` holds its columns by index, with NaN for a cell that holds no number."""
        for index, values in numbers.items():
            present = values[np.isfinite(values)]
            self._sums[index] += float(present.sum())
            self._terms[index] += int(np.count_nonzero(present))

    def find(self, table: Any, numbers: Mapping[int, Array]) -> RowErrors:
        """Return the rows of totals at the end of a file's last block, which must not have been passed to `add`."""
        first = max(0, len(table) - _CLOSING_ROWS)
        self.add({index: values[:first] for index, values in numbers.items()})
        errors = {}
        for row in range(first, len(table)):
            cells = [column[row].as_py().strip() for column in table.columns]
            values = {index: each[row] for index, each in numbers.items() if math.isfinite(each[row])}
            if (evidence := self._evidence_of_totals(cells, values)) is None:
                self.add({index: each[row : row + 1] for index, each in numbers.items()})
            else:
                errors[row] = f"this is a row of totals ({evidence}), and not a record; take it out of the file"
        return errors

    def _evidence_of_totals(self, cells: list[str], values: Mapping[int, float]) -> str | None:
        """Return the evidence that this is a row of totals, or `None`. `values` are the row's numeric inputs."""
        sums = [index for index, value in values.items() if self._terms[index] and self._is_sum(value, index)]
        known = {index for index, texts in self._categories.items() if cells[index] in map(str.strip, texts)}
        words = [cell for index, cell in enumerate(cells) if _has_word(cell) and index not in {*values, *known}]
        has_empty, is_only_text = not all(cells), len(words) <= 1 and not known
        for word in words:
            # A record may be named Total too, as an oil company is. Such a record has other text, and no sums.
            if _LABEL.fullmatch(word) and (sums or (has_empty and not known) or (is_only_text and values)):
                return show(word)
            has_number = any(re.search(r"\d", cell) for cell in cells if cell != word)
            if _LOOSE_LABEL.match(word) and (sums or (has_empty and is_only_text and has_number and cells[0] == word)):
                return show(word)
        certain = [values[index] for index in sums if self._terms[index] >= _MIN_TERMS]
        are_all_sums = len(sums) == len(values) and len(certain) >= (1 if has_empty and not words else 2)
        # A sum with three or more digits is no coincidence.
        digit_counts = (len(f"{abs(value):.15g}".replace(".", "").lstrip("0")) for value in certain)
        has_long_sum = has_empty and any(count >= 3 for count in digit_counts)
        return "its numbers are the sums of the columns" if is_only_text and (are_all_sums or has_long_sum) else None

    def _is_sum(self, value: float, index: int) -> bool:
        return math.isclose(value, self._sums[index], rel_tol=1e-6, abs_tol=0.005 * (abs(value) > 1))


def _has_word(cell: str) -> bool:
    return re.search(r"[^\W\d]{2}|Σ", cell) is not None
