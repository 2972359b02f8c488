"""The inputs of a small request as columns, which become tensors once for a whole batch.

A decoder describes the inputs with a `Schema`, and keeps their values as it has parsed them. All requests with the same
names, datatypes and row shapes share one schema. So they are validated once, and joined by transposing their values.

Invariant: a decoder has checked the type, the range and the number of the values, so a join cannot fail.
"""

import functools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from inferry.core.tensors import FLOATS, ITEM_SIZES, STORAGE, BadValue, RawTensor, Shape, count_elements, split_strings
from inferry.core.values import cast, from_flat, packer

#: A larger request gains little from sharing its fixed costs, and is decoded straight into tensors.
MAX_COLUMNS_BYTES = 32 * 1024
#: The memory that a parsed number takes, and the least that a string takes.
_BYTES_PER_OBJECT = 32


def _value_type(datatype: str) -> Any:
    if datatype in FLOATS:
        largest = float(np.finfo(STORAGE[datatype]).max)
        return Annotated[float, msgspec.Meta(ge=-largest, le=largest)] | None
    limits = np.iinfo(STORAGE[datatype])
    return Annotated[int, msgspec.Meta(ge=int(limits.min), le=min(int(limits.max), 2**63 - 1))]


#: By datatype, the type that makes msgspec accept only values that a column of parsed values may hold.
VALUE_TYPES: dict[str, Any] = {"BYTES": str | None, "BOOL": bool} | {
    datatype: _value_type(datatype) for datatype in STORAGE if datatype not in ("BOOL", "BF16")
}


class Column(NamedTuple):
    """One input of a `Schema`."""

    name: str
    datatype: str
    row_shape: Shape
    #: The position of the column's values in `Columns.values_by_source`, and their datatype before any conversion.
    source: int
    source_datatype: str


class Schema:
    """The names, datatypes and row shapes of a request's inputs. Schemas are compared by identity.

    A column's values are a flat sequence of the Python values in `VALUE_TYPES`. In a raw schema, they are a buffer of
    numbers or a sequence of `bytes`.
    """

    def __init__(self, columns: tuple[Column, ...], is_raw: bool) -> None:
        self.columns, self.is_raw = columns, is_raw
        self.text_sources = [column.source for column in columns if column.datatype == "BYTES"]
        sizes = ITEM_SIZES if is_raw else {}
        #: The memory that one row takes, without the characters of its strings.
        self.row_bytes = sum(
            math.prod(column.row_shape) * sizes.get(column.source_datatype, _BYTES_PER_OBJECT) for column in columns
        )

    def join(self, requests: Sequence[Sequence[Any]], rows: int) -> dict[str, RawTensor]:
        """Build a tensor for each column from the `values_by_source` of requests that have `rows` rows in all."""
        by_source = list(zip(*requests, strict=True))
        to_tensor = _join_raw if self.is_raw else _join_values
        tensors = {}
        for name, datatype, row_shape, source, source_datatype in self.columns:
            tensor = to_tensor(by_source[source], source_datatype, (rows, *row_shape))
            tensors[name] = tensor if datatype == source_datatype else cast(tensor, datatype)
        return tensors


class Columns(Mapping[str, RawTensor]):
    """The inputs of one request. Reading them as a mapping builds this request's own tensors, which a batch avoids."""

    __slots__ = ("_tensors", "rows", "schema", "values_by_source")

    def __init__(self, schema: Schema, rows: int, values_by_source: Sequence[Any]) -> None:
        self.schema = schema
        self.rows = rows
        self.values_by_source = values_by_source
        self._tensors: dict[str, RawTensor] | None = None

    def __getitem__(self, name: str) -> RawTensor:
        if self._tensors is None:
            self._tensors = self.schema.join([self.values_by_source], self.rows)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return (column.name for column in self.schema.columns)

    def __len__(self) -> int:
        return len(self.schema.columns)

    def has_plain_text(self) -> bool:
        """Return whether no string is missing. A raw string must also be UTF-8, and not empty, which may mean null."""
        cells = list(chain.from_iterable(map(self.values_by_source.__getitem__, self.schema.text_sources)))
        if not self.schema.is_raw:
            return None not in cells
        try:
            b"\n".join(cells).decode()
        except UnicodeDecodeError:
            return False
        return all(cells)


class TensorPlan(NamedTuple):
    """What a decoder needs in order to read tensors of given names, datatypes and shapes as columns."""

    schema: Schema
    rows: int
    #: The length that each column's values must have.
    lengths: list[int]

    def read_raw(self, buffers: list[Any]) -> Columns | None:
        """Take over the raw form of each tensor. Return `None` if one does not have the planned length."""
        if self.schema.text_sources and len(buffers) == len(self.lengths):
            try:
                for source in self.schema.text_sources:
                    buffers[source] = split_strings(buffers[source], self.lengths[source])
            except BadValue:
                return None
        return Columns(self.schema, self.rows, buffers) if list(map(len, buffers)) == self.lengths else None


@functools.lru_cache(maxsize=256)
def plan_tensors(tensors: tuple[tuple[str, str, Shape], ...], is_raw: bool) -> TensorPlan | None:
    """Return `None` unless the tensors are valid, have different names, and have the same number of rows."""
    try:
        counts = [count_elements(datatype, shape) for _, datatype, shape in tensors]
    except BadValue:
        return None
    first_axes = {shape[:1] for _, _, shape in tensors}
    if len(first_axes) != 1 or () in first_axes or not all(counts) or len({each[0] for each in tensors}) < len(tensors):
        return None
    if is_raw and any(datatype == "BOOL" for _, datatype, _ in tensors):
        return None  # Each of its bytes would have to be checked.
    columns = [Column(name, kind, shape[1:], index, kind) for index, (name, kind, shape) in enumerate(tensors)]
    sizes = [ITEM_SIZES.get(column.datatype, 1) if is_raw else 1 for column in columns]
    lengths = [count * size for count, size in zip(counts, sizes, strict=True)]
    return TensorPlan(schema_of(tuple(columns), is_raw), tensors[0][2][0], lengths)


@functools.lru_cache(maxsize=256)
def schema_of(columns: tuple[Column, ...], is_raw: bool) -> Schema:
    """Return the shared schema of these columns, so that requests with different numbers of rows can be joined."""
    return Schema(columns, is_raw)


def _join_values(pieces: Sequence[Sequence[Any]], datatype: str, shape: Shape) -> RawTensor:
    values = pieces[0] if len(pieces) == 1 else list(chain.from_iterable(pieces))
    if datatype == "BYTES":
        return from_flat(values, datatype, shape)
    pack = packer(datatype, len(values))
    try:
        return RawTensor(datatype, shape, pack(*values))
    except struct.error:
        return RawTensor(datatype, shape, pack(*[math.nan if value is None else value for value in values]))


def _join_raw(pieces: Sequence[Any], datatype: str, shape: Shape) -> RawTensor:
    return RawTensor(datatype, shape, list(chain.from_iterable(pieces)) if datatype == "BYTES" else b"".join(pieces))
