"""Reads columns of text as dates. A file has one order of day and month, which is never guessed."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from inferry.core import spelling
from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import Array
from inferry.tables.cells import MISSING_MARKERS, RowErrors, map_distinct
from inferry.tables.csv import Dialect


class Dates:
    """Parses the date columns of one file, and detects whether the day or the month comes first."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._order = dialect.dates

    def learn(self, columns: Iterable[Any], lines: Array) -> None:
        """Detect the order from the first block of rows that has a date with its year last."""
        if self._order is not None:
            return
        distinct = [(column, pc.unique(column).drop_null().to_pylist()) for column in columns]
        orders = spelling.infer_date_orders(text for _, texts in distinct for text in texts)
        if len(orders) == 1:
            [self._order] = orders
            return
        for column, texts in distinct:
            if (text := next(filter(spelling.needs_date_order, texts), None)) is not None:
                dmy, mdy = (self._dialect.spell("dates", order) for order in spelling.DATE_ORDERS)
                line = lines[pc.index(column, pa.scalar(text)).as_py()]
                raise InvalidInput(
                    f"line {line}: {show(text)} may begin with the day or with the month; give {dmy} or {mdy}"
                )

    def read(self, column: Any) -> tuple[Array, RowErrors]:
        """Return each cell as ISO text, or `None` where the cell is missing or invalid."""
        return map_distinct(column, self._date)

    def _date(self, text: str) -> str | None:
        return None if text.strip() in MISSING_MARKERS or text == "NaT" else spelling.read_date(text, self._order)
