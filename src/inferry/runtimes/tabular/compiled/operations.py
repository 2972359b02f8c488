"""The operations that lowered steps are made of. Each maps a matrix of floats to a matrix of floats, row by row.

NaN is a missing value. A column of text holds each text's index in that column's vocabulary. No operation changes the
matrix that it is given.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from inferry.core.tensors import Array

Operation: TypeAlias = Callable[[Array], Array]


class NotLowerable(Exception):
    """A step must run on the original. The message says why."""


class Declined(Exception):
    """Some rows of a batch must run on the original."""

    def __init__(self, cells: Array | None = None) -> None:
        """`cells` is a matrix that is true somewhere in each declined row. `None` declines all rows."""
        self.rows: Array | None = None if cells is None else np.asarray(cells.any(axis=1))


def decline_where(cells: Array) -> None:
    """Decline each row in which any cell is true."""
    if np.count_nonzero(cells):
        raise Declined(cells)


def decline_infinite(matrix: Array) -> Array:
    decline_where(np.isinf(matrix))
    return matrix


def decline_non_finite(matrix: Array) -> Array:
    decline_where(~np.isfinite(matrix))
    return matrix


def apply(operations: Sequence[Operation], matrix: Array) -> Array:
    for operation in operations:
        matrix = operation(matrix)
    return matrix


def select(columns: Sequence[int]) -> Operation:
    if columns and list(columns) == list(range(columns[0], columns[-1] + 1)):
        adjacent = slice(columns[0], columns[-1] + 1)
        return lambda matrix: matrix[:, adjacent]
    indices = np.array(columns, np.intp)
    return lambda matrix: matrix.take(indices, axis=1)


def side_by_side(branches: Sequence[Sequence[Operation]]) -> Operation:
    return lambda matrix: np.concatenate([apply(branch, matrix) for branch in branches], axis=1)


def equals(marker: float) -> Operation:
    """Return an operation that is true for each cell that holds the marker, which may be NaN."""
    return np.isnan if marker != marker else lambda matrix: matrix == marker


def replace(marker: float, values: Array | float) -> Operation:
    """Replace each cell that holds the marker with the value for its column."""
    is_marker = equals(marker)

    def fill(matrix: Array) -> Array:
        filled = matrix.copy()
        np.copyto(filled, values, "same_kind", is_marker(filled))
        return filled

    return fill


def arithmetic(function: np.ufunc, operand: Array, *, in_input_precision: bool = False) -> Operation:
    """Compute as scikit-learn's in-place `X -= operand` does, whose result keeps the precision of X."""
    double = np.asarray(operand, np.float64)
    single = np.asarray(operand, np.float32) if in_input_precision else np.asarray(operand)

    def operate(matrix: Array) -> Any:
        if matrix.itemsize == 8:
            return function(matrix, double)
        return function(matrix, single).astype(np.float32)

    return operate


def project(weights: Array, offsets: Array) -> Operation:
    """Compute `matrix @ weights + offsets` row by row, since BLAS rounds a row differently in different batches."""
    weights = np.ascontiguousarray(weights, np.float64)
    return lambda matrix: np.matmul(np.ascontiguousarray(matrix, np.float64)[:, None, :], weights)[:, 0, :] + offsets


def number_codes(vocabularies: Sequence[Array | None]) -> Operation:
    """Turn numbers that are categories into indices, as the reader does for text. `None` leaves a column as it is.

    Each vocabulary is sorted. An unknown number gets the index after the last.
    """
    padded = [(index, np.append(each, np.inf)) for index, each in enumerate(vocabularies) if each is not None]

    def encode(matrix: Array) -> Array:
        codes = matrix.astype(np.float64)
        for index, values in padded:
            cells, unknown = codes[:, index], len(values) - 1
            found = np.minimum(values.searchsorted(cells), unknown)
            codes[:, index] = np.where(np.isnan(cells), np.nan, np.where(values[found] == cells, found, unknown))
        return codes

    return encode


@dataclasses.dataclass(frozen=True)
class CodeTable:
    """What each code of each column stands for. A column's entries are: missing, each known value, unknown."""

    #: The entries of all columns, end to end.
    entries: Array
    #: For each column, where the entry of its code 0 is.
    starts: Array
    #: Whether each entry makes the original refuse the row, or `None` if no entry does.
    refused: Array | None

    @classmethod
    def of(cls, entries: Sequence[Array], refused: Sequence[Array]) -> "CodeTable":
        starts = np.cumsum([1, *map(len, entries[:-1])], dtype=np.float64)
        any_refused = np.concatenate(refused)
        return cls(np.concatenate(entries), starts, any_refused if any_refused.any() else None)

    def look_up(self, codes: Array) -> Array:
        indices = (np.fmax(codes, -1.0) + self.starts).astype(np.intp)  # `fmax` turns NaN into -1.
        if self.refused is not None:
            decline_where(self.refused.take(indices))
        return self.entries.take(indices, axis=0)


def look_up_values(table: CodeTable) -> Operation:
    """Replace each code with the one or more values of its entry in the table."""
    return lambda codes: table.look_up(codes).reshape(len(codes), -1)


def one_hot(table: CodeTable, width: int) -> Operation:
    """One-hot encode codes. Each entry of the table is the column that gets a 1, or `width` if no column does."""

    def encode(codes: Array) -> Array:
        encoded = np.zeros((len(codes), width + 1))
        encoded.put(table.look_up(codes) + np.arange(0, encoded.size, width + 1)[:, None], 1.0)
        return encoded[:, :width]

    return encode
