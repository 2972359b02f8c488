"""Reads small `/invocations` bodies as columns, with decoders that are compiled from the model's signature.

A compiled decoder accepts only values that have exactly the declared types. `requests` reads every other body, and
explains what is wrong with a bad one.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from types import GenericAlias
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, Raw, UnsetType
from msgspec.structs import astuple

from inferry.compat.mlflow.requests import metadata_of
from inferry.compat.mlflow.schema import fields_of
from inferry.core import tabular
from inferry.core.columns import MAX_COLUMNS_BYTES, VALUE_TYPES, Column, Columns, Schema, schema_of
from inferry.core.memo import per_object, remember
from inferry.core.request import Request
from inferry.core.signature import Description, Field
from inferry.core.tensors import Buffer
from inferry.protocols.v1.columns import is_valid_key
from inferry.wire.json import Scalar

_MAX_COLUMN_ORDERS = 16
_ABSENT = Raw()


class _Split(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The value of `dataframe_split`."""

    columns: tuple[str, ...]
    data: Raw
    index: list[Scalar] | UnsetType = UNSET


class _Body(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A body without params. Its rows are decoded once their form is known."""

    dataframe_split: _Split | UnsetType = UNSET
    dataframe_records: Raw = _ABSENT
    instances: Raw = _ABSENT
    inputs: Raw = _ABSENT


class _RowFormat(NamedTuple):
    """One way to write the rows of a model."""

    decode: Callable[[Raw], list[Any]]
    #: Turns the decoded rows into `Columns.values_by_source`.
    transpose: Callable[[list[Any]], Sequence[Any]]
    schema: Schema


_decode_body = msgspec.json.Decoder(_Body).decode


def decode(body: Buffer, description: Description) -> Request | None:
    """Return `None` unless the model is tabular, and the body is small and has rows in one of the model's formats."""
    if len(body) > MAX_COLUMNS_BYTES or not description.main.tabular:
        return None
    formats = _formats_of(description)
    try:
        message = _decode_body(body)
        texts = [text for text in (message.dataframe_records, message.instances, message.inputs) if text is not _ABSENT]
        if (split := message.dataframe_split) is not UNSET:
            row_format, texts = formats.split(split.columns), [*texts, split.data]
        else:
            row_format = formats.records or (formats.matrix if message.dataframe_records is _ABSENT else None)
        if row_format is None or len(texts) != 1 or not (rows := row_format.decode(texts[0])):
            return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if split is not UNSET and split.index is not UNSET and len(split.index) != len(rows):
        return None
    return Request(Columns(row_format.schema, len(rows), row_format.transpose(rows)))


class _Formats:
    """The row formats of one model. Each is `None` if the model's rows cannot be written in that way."""

    def __init__(self, description: Description) -> None:
        metadata, signature = metadata_of(description), description.main
        self._splits: dict[tuple[str, ...], _RowFormat | None] = {}
        declared = fields_of(metadata.inputs) or tuple(field for field in signature.inputs if not field.unused)
        is_named = metadata.has_names or not metadata.inputs
        #: The columns that a request must have, and for those that the model reads, the model's own names.
        self._fields = {field.name: field for field in declared} if is_named and all(map(_is_cell, declared)) else {}
        read = {field.name for field in signature.inputs if not field.unused}
        names = tabular.column_names(signature, self._fields)
        self._read = {key: name for key, name in names.items() if name in read}
        if signature.open_inputs or len(self._read) < len(read):
            self._fields = {}
        self.records = self._records()
        self.matrix = None
        if signature.features is not None and len(declared) == 1 and not declared[0].one_per_row:
            self.matrix = None if metadata.has_names else _matrix(declared[0], signature.features.name)

    def split(self, columns: tuple[str, ...]) -> _RowFormat | None:
        if columns not in self._splits:
            found = None
            if self._fields and self._fields.keys() <= set(columns) and len(set(columns)) == len(columns):
                row_type = GenericAlias(tuple, tuple(map(self._value_type, columns)))
                found = _RowFormat(_decoder(row_type), _transpose_lists, self._schema(columns))
            remember(self._splits, columns, found, _MAX_COLUMN_ORDERS)
        return self._splits[columns]

    def _records(self) -> _RowFormat | None:
        if not self._fields or not all(map(is_valid_key, self._fields)):
            return None
        keys = {f"_{index}": name for index, name in enumerate(self._fields)}
        members = [(member, self._value_type(name)) for member, name in keys.items()]
        row_type = msgspec.defstruct("Row", members, rename=keys, forbid_unknown_fields=True, gc=False)
        return _RowFormat(_decoder(row_type), _transpose_records, self._schema(tuple(self._fields)))

    def _value_type(self, column: str) -> Any:
        return VALUE_TYPES[self._fields[column].datatype or ""] if column in self._fields else Scalar

    def _schema(self, columns: tuple[str, ...]) -> Schema:
        sources = []
        for key, name in self._read.items():
            datatype = (self._fields[key].datatype or "").replace("INT32", "INT64")  # A model's integers are INT64.
            sources.append(Column(name, datatype, (), columns.index(key), datatype))
        return schema_of(tuple(sources), False)


_formats_of = per_object(_Formats)


def _is_cell(field: Field) -> bool:
    return field.kind in ("scalar", "text", "category") and field.datatype in VALUE_TYPES and not field.holds_dates


def _matrix(field: Field, name: str) -> _RowFormat | None:
    if field.datatype not in ("FP32", "FP64") or not field.shape or len(field.shape) != 2 or field.shape[0] != -1:
        return None
    if (width := field.shape[1]) < 1:
        return None
    row_type = Annotated[list[VALUE_TYPES[field.datatype]], msgspec.Meta(min_length=width, max_length=width)]  # type: ignore[name-defined,valid-type]
    schema = schema_of((Column(name, field.datatype, (width,), 0, field.datatype),), False)
    return _RowFormat(_decoder(row_type), lambda rows: (list(chain.from_iterable(rows)),), schema)


def _decoder(row_type: Any) -> Callable[[Raw], list[Any]]:
    return msgspec.json.Decoder(list[row_type]).decode


def _transpose_lists(rows: list[Any]) -> Sequence[Any]:
    return list(zip(*rows, strict=True))


def _transpose_records(rows: list[Any]) -> Sequence[Any]:
    return list(zip(*map(astuple, rows), strict=True))
