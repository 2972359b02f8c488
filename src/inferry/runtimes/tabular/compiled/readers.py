"""Converts tensors or an original step's table to the matrix that a run of lowered steps takes, and back."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from inferry.authoring.frames import to_column
from inferry.core.errors import show
from inferry.core.tensors import Array, RawTensor
from inferry.runtimes.base import require
from inferry.runtimes.tabular.columns import NUMERIC_TYPES, Column, is_missing
from inferry.runtimes.tabular.compiled.lowered import Feature, Lowered, require_narrow
from inferry.runtimes.tabular.compiled.operations import Declined, NotLowerable, decline_where
from inferry.runtimes.tabular.estimators import library_of
from inferry.runtimes.tabular.layout import Layout

#: Every library reads an integer up to this size exactly, even a library that converts it to float32.
_MAX_EXACT_INTEGER = 2**24
#: Codes are kept as the bytes of their floats, so that one join of bytes makes the whole matrix.
_pack = struct.Struct("d").pack


class _Reader:
    """Reads the supported columns into a matrix: first the floats, then the other numbers, then the texts."""

    def __init__(self, columns: Sequence[Column], width: int) -> None:
        require_narrow(width if not columns else 0)
        used = [column for column in columns if column.used]
        self._floats = [column for column in used if column.type == "float" and not column.is_float32]
        # Lowered steps compute in float64, so a float32 column is read only if its values are categories.
        self._others = [each for each in used if each.type in ("int", "bool") or (each.is_float32 and each.categories)]
        self._texts = [column for column in used if column.type == "str"]
        self._vocabularies = [{value: code for code, value in enumerate(each.categories)} for each in self._texts]
        read = [*self._floats, *self._others, *self._texts]
        vocabularies = [*[None] * (len(read) - len(self._texts)), *self._vocabularies]
        known = {each.name: Feature(place, vocabularies[place]) for place, each in enumerate(read)}
        features = [known.get(column.name) or Feature(-1, obstacle=_obstacle(column)) for column in columns]
        #: The table that the first step gets.
        self.table = Lowered(features, len(read)) if columns else Lowered([*map(Feature, range(width))], width)
        # Rows that arrive as a matrix have their columns in the model's order, and `_order` rearranges them.
        places = {column.name: index for index, column in enumerate(columns)}
        order = [places[column.name] for column in read]
        self._order = None if order == list(range(len(columns))) else np.array(order, np.intp)
        self._width = len(columns) or width
        #: Whether the lowered steps have been found to round float32 input as the original steps do.
        self.takes_float32 = False

    def _from_matrix(self, matrix: Array) -> Array:
        if matrix.shape[1] != self._width or self._texts:
            raise Declined
        if self._order is not None:
            matrix = matrix.take(self._order, axis=1)
        if (precision := matrix.dtype.char) == "d" or (precision == "f" and self.takes_float32):
            return matrix
        if matrix.dtype.kind not in "biu":
            raise Declined
        floats = matrix.astype(np.float64)
        decline_where(np.abs(floats) > _MAX_EXACT_INTEGER)
        return floats


class TensorReader(_Reader):
    """Reads a request's tensors, and builds no DataFrame."""

    def __init__(self, layout: Layout) -> None:
        if layout.container in ("texts", "dicts") or layout.is_open or not (layout.columns or layout.width > 0):
            raise NotLowerable("it has no compiled form")
        if layout.precision is not None:
            raise NotLowerable("the model takes only float32")
        super().__init__(layout.columns, layout.width)
        self._layout = layout
        self._float_names = [column.name for column in self._floats]
        self._other_fields = [column.field for column in self._others]
        self._coders: list[tuple[str, Callable[[bytes, bytes], bytes], Iterator[bytes]]] = []
        for column, vocabulary in zip(self._texts, self._vocabularies, strict=True):
            codes = {text.encode(errors="surrogatepass"): _pack(code) for text, code in vocabulary.items()}
            self._coders.append((column.name, codes.get, repeat(_pack(len(vocabulary)))))

    def __call__(self, inputs: Mapping[str, RawTensor]) -> Array:
        if (matrix := self._layout.matrix_in(inputs)) is not None:
            return self._from_matrix(matrix)
        columns = [inputs[name].data for name in self._float_names]
        for field in self._other_fields:
            columns.append(to_column(inputs[field.name], field).astype(np.float64))
        for name, code_of, unknown in self._coders:
            tensor = inputs[name]
            codes = b"".join(map(code_of, tensor.data, unknown))
            if tensor.missing:
                with_missing = np.frombuffer(codes).copy()
                with_missing[list(tensor.missing)] = math.nan
                codes = with_missing.tobytes()
            columns.append(codes)
        values, width = b"".join(columns), self.table.width
        return np.ndarray((len(values) // (8 * width), width), np.float64, values, order="F")


class TableReader(_Reader):
    """Reads the output of an original step. `sample` is such a table, and every later table must be of its kind."""

    def __init__(self, sample: Any, columns: Sequence[Column]) -> None:
        is_frame = library_of(sample) == "pandas" and sample.ndim == 2
        if not (is_frame or type(sample) is np.ndarray or hasattr(sample, "toarray")) or len(sample.shape) != 2:
            raise NotLowerable(f"it gets a {library_of(sample)} {type(sample).__name__}")
        super().__init__(columns if is_frame else (), sample.shape[1])
        self._kind, self._labels = type(sample), list(sample.columns) if is_frame else None
        self._places = {column.name: index for index, column in enumerate(columns)}
        if hasattr(sample, "toarray"):
            self.table = self.table.then(is_sparse=True)

    def __call__(self, table: Any) -> Array:
        if type(table) is not self._kind or (self._labels is not None and list(table.columns) != self._labels):
            raise Declined
        if self._labels is None:
            if self.table.is_sparse and table.count_nonzero() < table.nnz:  # To XGBoost, a stored 0 is not missing.
                raise Declined
            return self._from_matrix(table.toarray() if self.table.is_sparse else table)
        series = [each for _, each in table.items()]
        columns = [self._numbers(series[self._places[each.name]], each) for each in (*self._floats, *self._others)]
        for column, vocabulary in zip(self._texts, self._vocabularies, strict=True):
            columns.append(self._codes(series[self._places[column.name]], column, vocabulary))
        return np.column_stack(columns)

    def _numbers(self, series: Any, column: Column) -> Array:
        if (series.dtype == "category") != column.as_category:
            raise Declined
        values = np.asarray(series)
        if values.dtype != np.float64 and values.dtype.kind not in "biu":
            raise Declined
        return values.astype(np.float64)

    def _codes(self, series: Any, column: Column, vocabulary: Mapping[str, int]) -> Array:
        cells = series.tolist()
        # An imputer or an encoder distinguishes `None` from NaN, so only the marker that the model knows is missing.
        if not all(type(cell) is str or (type(cell) is type(column.missing) and is_missing(cell)) for cell in cells):
            raise Declined
        if column.as_category and series.dtype != "category":
            raise Declined
        codes = [vocabulary.get(cell, len(vocabulary)) if type(cell) is str else math.nan for cell in cells]
        return np.array(codes, float)


def writer_like(sample: Any) -> Callable[[Array], Any]:
    """Return a function that converts a matrix to the form of `sample`, which is the input of an original step."""
    if library_of(sample) == "pandas" and sample.ndim == 2 and all(each == np.float64 for each in sample.dtypes):
        pandas = require("pandas", "sklearn")
        return lambda matrix: pandas.DataFrame(matrix, columns=sample.columns, copy=True)
    if getattr(sample, "dtype", None) == np.float64:
        if type(sample) is np.ndarray:
            return np.array
        if getattr(sample, "format", None) == "csr":
            return type(sample)
    raise NotLowerable("the next step needs more than a table of float64 from it")


def _obstacle(column: Column) -> str:
    if column.type in NUMERIC_TYPES or not column.used:
        return f"column {show(column.name)} is not read"
    return f"column {show(column.name)} " + ("has no known type" if column.type is None else f"holds {column.type}")
