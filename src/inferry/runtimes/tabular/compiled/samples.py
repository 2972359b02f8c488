"""Made-up rows on which lowered steps are compared with the original ones."""

import numpy as np

from inferry.core.tensors import Array, RawTensor, elements
from inferry.core.values import from_array, from_flat
from inferry.runtimes.tabular.columns import Column, is_missing
from inferry.runtimes.tabular.layout import Layout, Rows, take

#: The number of ordinary rows. The same number have a missing cell, and the same number an unknown category.
_PLAIN_ROWS = 64


def made_up_rows(layout: Layout, good_row: Rows) -> list[Rows]:
    """Return two sets of rows around `good_row`. Only the first has missing cells and unknown categories."""
    random = np.random.default_rng(0)
    if not isinstance(good_row, dict):
        columns = [_cells(Column("", "float"), value, index, random) for index, value in enumerate(good_row[0])]
        rows: Rows = np.column_stack(columns)
    else:
        known = {column.name: column for column in layout.columns}
        rows = {
            name: _cells(known.get(name) or Column(name), cells.tolist()[0], index, random)
            for index, (name, cells) in enumerate(good_row.items())
        }
    return [rows, take(rows, slice(_PLAIN_ROWS))]


def _cells(column: Column, typical: object, index: int, random: np.random.Generator) -> Array:
    count = 3 * _PLAIN_ROWS
    unknown: object = typical
    if column.type in ("datetime", None) or not (column.categories or isinstance(typical, float)):
        return np.repeat(elements([typical], (1,)) if isinstance(typical, str) else np.array([typical]), count)
    if column.categories:
        choices = random.integers(len(column.categories), size=count)
        cells = elements(column.categories, (len(column.categories),))[choices]
        unknown = _unknown_category(column, typical)
    else:
        assert isinstance(typical, float)
        cells = (typical + random.normal(size=count) * (1 + abs(typical) / 2)).astype(object)
        cells[: _PLAIN_ROWS // 2] = np.abs(cells[: _PLAIN_ROWS // 2])  # Some steps take no negative number.
        unknown = 0.0
    cells[_PLAIN_ROWS + index % _PLAIN_ROWS], cells[2 * _PLAIN_ROWS + index % _PLAIN_ROWS] = np.nan, unknown
    return cells if column.type in ("str", "text", "bool") else cells.astype(np.float64)


def _unknown_category(column: Column, typical: object) -> object:
    if column.type in ("str", "text"):
        return "an unknown category"
    return typical if column.type == "bool" else max(column.categories) + 1


def as_matrix(layout: Layout, rows: Rows) -> Array:
    if not isinstance(rows, dict):
        return rows
    return np.column_stack([rows[column.name] for column in layout.columns]).astype(np.float64)


def as_tensors(layout: Layout, rows: Rows) -> dict[str, RawTensor]:
    """Return the inputs of a validated request that holds these rows."""
    if not isinstance(rows, dict):
        assert layout.matrix_field is not None
        return {layout.matrix_field.name: from_array(rows)}
    tensors = {}
    for name, field in layout.fields.items():
        if field.datatype is not None:
            values = [None if is_missing(cell) else cell for cell in rows[name].tolist()]
            tensors[name] = from_flat(values, field.datatype, rows[name].shape)
    return tensors
