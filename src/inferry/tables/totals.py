"""Recognises the row of totals with which a spreadsheet closes a table. A model would score it like any record."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from inferry.core.errors import show
from inferry.core.tensors import Array
from inferry.tables.cells import Faults

_LABEL = re.compile(
    r"((grand|overall|sub)[- ]?)?(totals?|sums?)( .{1,20})?:?|(average|mean|count):?"
    r"|(gesamt|zwischen)?summe:?|gesamt(ergebnis)?:?|totale?( général)?:?|somme:?|suma:?|totaal:?"
    r"|итого:?|合計|合计|总计",
    re.IGNORECASE,
)
#: A table may close with several such rows, and with a note below them.
_CLOSING_ROWS = 5
#: With fewer values than this, a record may equal their sum by chance.
_MIN_TERMS = 3


class Totals:
    """Adds up the model's columns of numbers as a file is read. `categories` are the texts that the model knows."""

    def __init__(self, categories: Mapping[int, Collection[str]]) -> None:
        self._categories = categories
        self._sums: dict[int, float] = defaultdict(float)
        self._terms: dict[int, int] = defaultdict(int)

    def add(self, numbers: Mapping[int, Array]) -> None:
        """`numbers` are a block's columns by their place, with NaN for a cell that holds no number."""
        for index, values in numbers.items():
            present = values[np.isfinite(values)]
            self._sums[index] += float(present.sum())
            self._terms[index] += int(np.count_nonzero(present))

    def find(self, table: Any, numbers: Mapping[int, Array]) -> Faults:
        """The rows of totals at the end of a file's last block. That block has not been added."""
        first = max(0, len(table) - _CLOSING_ROWS)
        self.add({index: values[:first] for index, values in numbers.items()})
        faults = {}
        for row in range(first, len(table)):
            cells = [column[row].as_py().strip() for column in table.columns]
            values = {index: each[row] for index, each in numbers.items() if math.isfinite(each[row])}
            if (name := self._name_as_totals(cells, values)) is None:
                self.add({index: each[row : row + 1] for index, each in numbers.items()})
            else:
                faults[row] = f"this is a row of totals ({name}), and not a record; take it out of the file"
        return faults

    def _name_as_totals(self, cells: list[str], values: Mapping[int, float]) -> str | None:
        sums = [index for index, value in values.items() if self._terms[index] and self._is_sum(value, index)]
        words = [index for index, cell in enumerate(cells) if re.search(r"[^\W\d]{2}", cell) and index not in values]
        if not words:
            is_sure = len(sums) == len(values) and sum(self._terms[each] >= _MIN_TERMS for each in sums) > all(cells)
            return "its numbers are the sums of the columns" if is_sure else None
        label = cells[words[0]]
        is_label = _LABEL.fullmatch(label) and label not in map(str.strip, self._categories.get(words[0], ()))
        # A record may be named Total too, as an oil company is. Such a record has other text, and no sums.
        is_first = not any(cells[: words[0]])
        return show(label) if is_label and values and (sums or (is_first and len(words) == 1)) else None

    def _is_sum(self, value: float, index: int) -> bool:
        return math.isclose(value, self._sums[index], rel_tol=1e-6, abs_tol=0.005 * (abs(value) > 1))
