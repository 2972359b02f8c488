"""Reads the inputs of a small `/v2` request as columns. One typed decode checks the type and range of every value.

Only flat data, or only binary data, is accepted. `http_codec` reads every other request, and explains a bad one.
"""

import functools
import operator
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal

import msgspec

from inferry.core.columns import VALUE_TYPES, Columns, plan_tensors
from inferry.core.tensors import Buffer
from inferry.wire.json import Scalar


class _Strict(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The base of the parts of a request. An unknown field leaves the request to the general decoder."""


class _JsonInput(_Strict, tag_field="datatype", kw_only=True):
    """An input with flat JSON data. Each datatype has a subclass, which adds `data` with the type of its values."""

    datatype: ClassVar[str]
    name: str
    shape: tuple[int, ...]
    #: MLServer's clients give a tensor a content type.
    parameters: dict[Literal["content_type", "headers"], str | None] | None = None


class _BinarySize(_Strict):
    """The parameters of a binary input."""

    binary_data_size: int


class _BinaryInput(_Strict):
    """An input whose bytes follow the JSON."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: _BinarySize


class _RequestedOutput(_Strict):
    """An output that a request asks for."""

    name: str
    parameters: dict[str, Scalar] | None = None


class ColumnRequest(_Strict):
    """The JSON of a request. Each decoder has a subclass, which gives the type of the inputs."""

    inputs: list[Any]
    id: str | None = None
    parameters: dict[str, Scalar] | None = None
    outputs: list[_RequestedOutput] | None = None


def _json_input_type(datatype: str, value_type: Any) -> Any:
    data = ("data", list[value_type])
    return msgspec.defstruct(datatype, [data], bases=(_JsonInput,), namespace={"datatype": datatype}, tag=datatype)


def _decoder(input_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Request", [("inputs", list[input_type])], bases=(ColumnRequest,)))


_JSON_DECODER = _decoder(functools.reduce(operator.or_, map(_json_input_type, VALUE_TYPES, VALUE_TYPES.values())))
_BINARY_DECODER = _decoder(_BinaryInput)
_DESCRIPTION, _DATA = operator.attrgetter("name", "datatype", "shape"), operator.attrgetter("data")
_SIZE = operator.attrgetter("parameters.binary_data_size")


def decode(body: Buffer, json_size: int | None) -> tuple[ColumnRequest, Columns] | None:
    try:
        message = _JSON_DECODER.decode(body) if json_size is None else _BINARY_DECODER.decode(body[:json_size])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if (plan := plan_tensors(tuple(map(_DESCRIPTION, message.inputs)), json_size is not None)) is None:
        return None
    if json_size is None:
        values = list(map(_DATA, message.inputs))
        return (message, Columns(plan.schema, plan.rows, values)) if list(map(len, values)) == plan.lengths else None
    offsets = list(accumulate(map(_SIZE, message.inputs), initial=json_size))
    if offsets[-1] != len(body) or offsets != sorted(offsets):
        return None
    columns = plan.read_raw([bytes(body[start:stop]) for start, stop in pairwise(offsets)])
    return None if columns is None else (message, columns)
