"""Made-up rows on which lowered steps are compared with the original ones."""

import numpy as np

from inferry.core.tensors import Array, RawTensor, elements
from inferry.core.values import from_array, from_flat
from inferry.runtimes.tabular.columns import Column, is_missing
from inferry.runtimes.tabular.layout import Layout, Rows, take

#: The number of plain rows. As many again have a missing cell, and as many again an unknown category.
_PLAIN = 64


def made_up_rows(layout: Layout, good_row: Rows) -> list[Rows]:
    """Rows around `good_row`, first with awkward ones among them and then without."""
    random = np.random.default_rng(0)
    if not isinstance(good_row, dict):
        rows: Rows = np.column_stack(
            [_cells(Column("", "float"), value, index, random) for index, value in enumerate(good_row[0])]
        )
    else:
        known = {column.name: column for column in layout.columns}
        rows = {
            name: _cells(known.get(name) or Column(name), cells.tolist()[0], index, random)
            for index, (name, cells) in enumerate(good_row.items())
        }
    return [rows, take(rows, slice(_PLAIN))]


def _cells(column: Column, typical: object, index: int, random: np.random.Generator) -> Array:
    count = 3 * _PLAIN
    unknown: object = typical
    if column.type in ("datetime", None) or not (column.categories or isinstance(typical, float)):
        return np.repeat(elements([typical], (1,)) if isinstance(typical, str) else np.array([typical]), count)
    if column.categories:
        cells = elements(column.categories, (len(column.categories),))[
            random.integers(len(column.categories), size=count)
        ]
        unknown = _unknown_category(column, typical)
    else:
        assert isinstance(typical, float)
        cells = (typical + random.normal(size=count) * (1 + abs(typical) / 2)).astype(object)
        cells[: _PLAIN // 2] = np.abs(cells[: _PLAIN // 2])  # Some steps take no negative number.
        unknown = 0.0
    cells[_PLAIN + index % _PLAIN], cells[2 * _PLAIN + index % _PLAIN] = np.nan, unknown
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
    """The inputs of a checked request that holds these rows."""
    if not isinstance(rows, dict):
        assert layout.matrix_field is not None
        return {layout.matrix_field.name: from_array(rows)}
    return {
        name: from_flat(
            [None if is_missing(cell) else cell for cell in rows[name].tolist()], field.datatype, rows[name].shape
        )
        for name, field in layout.fields.items()
        if field.datatype is not None
    }
