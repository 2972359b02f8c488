"""Finds the row and the column that a model has refused. The libraries' own messages name neither."""

import bisect
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from inferry.core.errors import BadRow, InvalidInput, show, suggest
from inferry.core.tensors import Array
from inferry.runtimes.tabular.columns import Column, is_missing
from inferry.runtimes.tabular.estimators import is_a
from inferry.runtimes.tabular.layout import Layout, Rows, count_of, take


def is_refusal(error: Exception, layout: Layout) -> bool:
    """Return whether the error means that the model refuses a value, rather than that the model has a fault."""
    if is_about_types(error):
        return layout.is_open or any(column.used and column.type is None for column in layout.columns)
    return isinstance(error, ValueError) or is_a(error, "CatBoostError")


def is_about_types(error: Exception) -> bool:
    if isinstance(error, AttributeError):
        return is_a(error.obj, "Series") or isinstance(error.obj, str | int | float | np.generic)
    return isinstance(error, TypeError) or is_a(error, "SchemaError", "InvalidOperationError")


def unexplained(error: Exception) -> InvalidInput:
    return InvalidInput(f"the estimator refused its input: {_explanation(error)}")


class Diagnosis:
    """Calls the model again on parts of a refused table. `good_row` is a row that the model has accepted."""

    def __init__(self, call: Callable[[Rows], object], layout: Layout, good_row: Rows | None) -> None:
        self._call = call
        self._layout = layout
        self._good_row = good_row

    def explain(self, rows: Rows, error: Exception) -> InvalidInput:
        with warnings.catch_warnings(action="ignore"):
            index = self._first_refused(count_of(rows), lambda count: self._first_rows(rows, count))
            row = take(rows, slice(index, index + 1))
            row_error = error if count_of(rows) == 1 else self._error_for(row)
            if row_error is None:  # The rows are refused only together.
                return unexplained(error)
            refusal = self._explain_by_column(row, row_error) or BadRow(str(unexplained(row_error)))
            return refusal.moved_to(index, count_of(rows))

    def _first_rows(self, rows: Rows, count: int) -> Rows:
        """Return the first rows as if sent alone. A later missing cell may have turned their integers into floats."""
        if not isinstance(rows, dict):
            return rows[:count]
        floats = {column.name for column in self._layout.columns if column.type == "float"}
        return {
            name: cells[:count] if name in floats else _without_widening(cells, count) for name, cells in rows.items()
        }

    def _error_for(self, rows: Rows) -> Exception | None:
        try:
            self._call(rows)
        except Exception as error:
            return error
        return None

    def _first_refused(self, count: int, with_first: Callable[[int], Rows]) -> int:
        """Return the index of the part at which the refusal begins, given `count` parts that are refused together."""

        def is_refused(index: int) -> bool:
            return self._error_for(with_first(index + 1)) is not None

        if count == 1 or is_refused(0):
            return 0
        return bisect.bisect_left(range(count - 1), True, lo=1, key=is_refused)

    def _explain_by_column(self, row: Rows, error: Exception) -> BadRow | None:
        """Put the row's cells into the good row, the suspicious ones first, until the model refuses that too."""
        if self._good_row is None:
            return None
        columns = {column.name: column for column in self._layout.columns}
        bad, good = self._cells(row), self._cells(self._good_row)
        if not (columns or self._layout.is_open) and bad.keys() != good.keys():
            return None
        names = sorted(bad, key=lambda name: _cause(columns.get(name), bad[name].tolist()[0]) is None)

        def with_first(count: int) -> Rows:
            mixed = good | {name: bad[name] for name in names[:count]}
            return mixed if columns or self._layout.is_open else np.column_stack(list(mixed.values()))

        name = names[self._first_refused(len(names), with_first)]
        value = bad[name].tolist()[0]
        evident = _cause(columns.get(name), value)
        cause = evident or f"the estimator refused {show(value)}: {_explanation(error)}"
        if not (columns or self._layout.is_open):
            return BadRow(f"{name}: {cause}")
        # User code may accept the same cell in another row, for example by filling it in from a second column.
        is_enough = evident and name == names[0] and not self._layout.has_user_code
        return BadRow(f"input {show(name)}: {cause}", column=name if is_enough else "")

    def _cells(self, row: Rows) -> dict[str, Any]:
        if isinstance(row, dict) or self._layout.columns:
            return self._layout.by_name(row)
        return {f"column {index + 1} of {row.shape[1]}": row[:, index] for index in range(row.shape[1])}


def _without_widening(cells: Array, count: int) -> Array:
    first = cells[:count]
    is_widened = cells.dtype.kind == "f" and np.isnan(cells).any() and (np.abs(first) < 2**53).all()
    return first.astype(np.int64) if is_widened and not (first % 1).any() else first


def _cause(column: Column | None, value: Any) -> str | None:
    """Return what is evidently wrong with a cell, or `None`."""
    if is_missing(value):
        return "the value is missing (NaN), and the model takes no missing value there"
    if isinstance(value, float) and math.isinf(value):
        return "the value is infinite, and the model takes only finite numbers there"
    if column is None or column.type in (None, "datetime") or not column.categories or value in column.categories:
        return None
    return f"unknown category {show(value)}; {suggest(str(value), map(str, column.categories))}"


def _explanation(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if is_about_types(error):
        return f"{first_line}; the model does not tell the types of its columns, so declare them under [columns]"
    return first_line
