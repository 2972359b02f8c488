"""Reads small `:predict` bodies as columns, with decoders that are compiled from the model's signature.

A compiled decoder accepts only rows that have exactly the declared fields and types. `wire.instances` reads every other
body, and explains what is wrong with a bad one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import astuple

from inferry.core.columns import MAX_COLUMNS_BYTES, VALUE_TYPES, Column, Columns, Schema, schema_of
from inferry.core.memo import per_object
from inferry.core.request import Request
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import Buffer
from inferry.wire.json import Scalar

_Row = TypeVar("_Row")


class _Body(msgspec.Struct, Generic[_Row], gc=False, forbid_unknown_fields=True):
    """The JSON body of a request whose instances have one type."""

    instances: list[_Row]
    parameters: dict[str, Scalar] | None = None
    outputs: tuple[str, ...] = ()
    id: str = ""
    signature_name: Literal["", "serving_default"] = ""


class _RowFormat(NamedTuple):
    """One way to write the rows of a model."""

    decode: Callable[[Buffer], _Body[Any]]
    #: Turns the decoded rows into `Columns.values_by_source`.
    transpose: Callable[[list[Any]], Sequence[Any]]
    schema: Schema


def decode(body: Buffer, description: Description) -> Request | None:
    """Return `None` unless the body is small, and is JSON with rows in one of the model's formats."""
    if len(body) > MAX_COLUMNS_BYTES:
        return None
    for decode_body, transpose, schema in _formats_of(description):
        try:
            message = decode_body(body)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        if (rows := message.instances) and not (message.parameters and "method" in message.parameters):
            return Request(Columns(schema, len(rows), transpose(rows)), message.parameters, message.outputs, message.id)
    return None


@per_object
def _formats_of(description: Description) -> list[_RowFormat]:
    return list(_compile(description.main))


def _compile(signature: Signature) -> Iterator[_RowFormat]:
    if signature.method != "predict" or signature.open_inputs:
        return
    read = [field for field in signature.inputs if not field.unused]
    if (sole := _unnamed_input(signature)) is not None and (row_type := _row_type(sole)) is not None:
        transpose = _flatten_rows if _has_list_rows(sole) else _wrap_rows
        yield _RowFormat(_decoder(row_type), transpose, _schema([sole]))
    types = list(map(_row_type, read))
    if read and None not in types and [field.name for field in read] != ["b64"]:
        members: list[Any] = [(f"_{index}", each) for index, each in enumerate(types)]
        unused = [field for field in signature.inputs if field.unused]
        members += [(f"_{len(read) + index}", Scalar, None) for index in range(len(unused))]
        names = {f"_{index}": field.name for index, field in enumerate([*read, *unused])}
        if all(map(is_valid_key, names.values())):
            row = msgspec.defstruct("Row", members, rename=names, forbid_unknown_fields=True, gc=False)
            lists = [index for index, field in enumerate(read) if _has_list_rows(field)]
            yield _RowFormat(_decoder(row), functools.partial(_transpose_records, lists), _schema(read))


def _unnamed_input(signature: Signature) -> Field | None:
    """Return the input that a bare value or list is one row of. Elsewhere, a list has one value for each column."""
    if signature.features is not None:
        return signature.features if all(field.datatype or field.unused for field in signature.inputs) else None
    if len(signature.inputs) != 1:
        return None
    [field] = signature.inputs
    return None if field.unused or (field.nullable and _has_list_rows(field)) else field


def _has_list_rows(field: Field) -> bool:
    """A column that is declared as [-1, 1] gets bare values, like one that is declared as [-1]."""
    return field.shape is not None and len(field.shape) == 2 and (field.shape[1] != 1 or field.kind == "features")


def _row_type(field: Field) -> Any:
    """Return the type of one row's value, or `None` unless that is one number or text, or a list of a fixed length."""
    is_plain = field.kind in ("tensor", "features", "scalar", "text", "category") and not field.holds_dates
    if not is_plain or field.unbatched or field.datatype not in VALUE_TYPES or not field.shape:
        return None
    row_shape, value_type = field.shape[1:], VALUE_TYPES[field.datatype]
    if len(row_shape) > 1 or min(row_shape, default=1) < 1:
        return None
    if not _has_list_rows(field):
        return value_type
    return Annotated[list[value_type], msgspec.Meta(min_length=row_shape[0], max_length=row_shape[0])]  # type: ignore[valid-type]


def is_valid_key(name: str) -> bool:
    """msgspec cannot give a field a name that JSON would have to escape."""
    return name.isprintable() and '"' not in name and "\\" not in name


def _decoder(row_type: Any) -> Callable[[Buffer], _Body[Any]]:
    return msgspec.json.Decoder(_Body[row_type]).decode


def _schema(fields: Sequence[Field]) -> Schema:
    columns = []
    for index, field in enumerate(fields):
        assert field.datatype is not None
        columns.append(Column(field.name, field.datatype, (field.shape or ())[1:], index, field.datatype))
    return schema_of(tuple(columns), False)


def _wrap_rows(rows: list[Any]) -> Sequence[Any]:
    return (rows,)


def _flatten_rows(rows: list[list[Any]]) -> Sequence[Any]:
    return rows if len(rows) == 1 else (list(chain.from_iterable(rows)),)


def _transpose_records(lists: list[int], rows: list[Any]) -> Sequence[Any]:
    """`lists` has the positions of the fields whose values are lists."""
    columns: list[Sequence[Any]] = list(zip(*map(astuple, rows), strict=True))
    for index in lists:
        columns[index] = list(chain.from_iterable(columns[index]))
    return columns
