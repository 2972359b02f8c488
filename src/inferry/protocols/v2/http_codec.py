"""Inference requests and responses of the Open Inference Protocol over HTTP: JSON, with binary tensors after it."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec

from inferry.core.batch_response import BatchResponse
from inferry.core.binding import sole_input
from inferry.core.columns import MAX_COLUMNS_BYTES
from inferry.core.errors import InvalidInput, show
from inferry.core.request import NO_TENSOR_PARAMETERS, Request, Response, check_name_count
from inferry.core.signature import Signature
from inferry.core.tensors import FLOATS, ITEM_SIZES, BadValue, Buffer, RawTensor, count_elements, from_bytes
from inferry.core.values import flatten, from_flat, to_flat, to_texts
from inferry.protocols.v2 import http_columns
from inferry.wire import json_arrays, raw
from inferry.wire.json import decode as decode_json


class _Input(msgspec.Struct, gc=False):
    """An input tensor in a request's JSON."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = msgspec.UNSET
    parameters: dict[str, Any] | None = None


class _RequestedOutput(msgspec.Struct, gc=False):
    """An output that a request asks for."""

    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct, gc=False):
    """The JSON of an inference request."""

    inputs: list[_Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_RequestedOutput] | None = None


class _Output(msgspec.Struct, omit_defaults=True, gc=False):
    """An output tensor in a response's JSON."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, Any] | None = None


class _Response(msgspec.Struct, omit_defaults=True, gc=False):
    """The JSON of an inference response."""

    model_name: str
    model_version: str
    outputs: Sequence[_Output]
    id: str = ""
    parameters: dict[str, Any] | None = None


#: Which outputs are sent as binary: all, none, or the named ones.
Binary = bool | set[str]

_DECODER = msgspec.json.Decoder(_Request)
_encode = msgspec.json.Encoder().encode
_PARAMETERS = attrgetter("parameters")


def decode_request(body: Buffer, json_size: int | None) -> tuple[Request, Binary]:
    """`json_size` is the `Inference-Header-Content-Length`, if the request has one."""
    message: _Request | http_columns.ColumnRequest
    shared: dict[str, Any] = {}
    inputs: Mapping[str, RawTensor]
    if len(body) <= MAX_COLUMNS_BYTES and (found := http_columns.decode(body, json_size)) is not None:
        message, inputs = found
    else:
        message, inputs, shared = _decode_tensors(body, json_size)
    request = Request(inputs, message.parameters, (), message.id or "", None, len(body))
    binary = _flag(message.parameters, "binary_data_output", False) if message.parameters else False
    # The binary inputs of a request that was read as columns have no parameters but their sizes.
    has_parameters = (json_size is None or type(message) is _Request) and any(map(_PARAMETERS, message.inputs))
    if has_parameters or message.outputs:
        requested = [(each.name, each.parameters) for each in message.outputs or () if each.parameters]
        given = [(each.name, each.parameters) for each in message.inputs if each.parameters] if has_parameters else []
        request.tensor_extensions = raw.tensor_extensions(shared, requested)
        request.tensor_parameters = raw.tensor_parameters(given, requested) if given or requested else None
    if message.parameters and "content_type" in message.parameters:
        request.tensor_parameters = request.tensor_parameters or NO_TENSOR_PARAMETERS
    if not message.outputs:
        return request, binary
    request.outputs = tuple(output.name for output in message.outputs)
    return request, {entry.name for entry in message.outputs if _flag(entry.parameters or {}, "binary_data", binary)}


def _decode_tensors(body: Buffer, json_size: int | None) -> tuple[_Request, dict[str, RawTensor], dict[str, Any]]:
    """Return the message, its inputs, and the descriptions of those inputs that are in shared memory."""
    tail: Buffer = b""
    if json_size is not None:
        if json_size > len(body):
            raise InvalidInput(f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes")
        body, tail = memoryview(body)[:json_size], memoryview(body)[json_size:]
    message = (len(body) > json_arrays.LARGE and _decode_large(body)) or decode_json(_DECODER, body)
    if len(body) > json_arrays.LARGE:
        check_name_count(max(len(message.inputs), len(message.outputs or ()), len(message.parameters or ())))
    inputs: dict[str, RawTensor] = {}
    shared: dict[str, Any] = {}
    for entry in message.inputs:
        try:
            if entry.name in inputs or entry.name in shared:
                raise BadValue("expected it once, got it twice")
            size = None
            if entry.parameters:
                size = entry.parameters.get("binary_data_size")
                if (location := raw.shared_memory_range("input", entry.name, entry.parameters)) is not None:
                    if size is not None or entry.data is not msgspec.UNSET:
                        raise BadValue("expected it in shared memory or in the request, got both")
                    shared[entry.name] = (entry.datatype, entry.shape, location)
                    continue
            if (size is None) == (entry.data is msgspec.UNSET):
                raise BadValue(f"expected data or binary_data_size, got {'neither' if size is None else 'both'}")
            if size is None:
                inputs[entry.name] = _from_json(entry)
                continue
            if type(size) is not int or not 0 <= size <= len(tail):
                raise BadValue(f"binary_data_size is {show(size)}, but {len(tail)} bytes are left after the JSON")
            inputs[entry.name] = from_bytes(entry.datatype, entry.shape, tail[:size])
            if entry.parameters and raw.MISSING in entry.parameters:
                inputs[entry.name] = raw.with_missing(inputs[entry.name], entry.parameters[raw.MISSING])
            tail = tail[size:]
        except BadValue as error:
            raise InvalidInput(f"input {show(entry.name)}: {error}") from None
    if tail:
        raise InvalidInput(f"the body has {len(tail)} bytes after its last binary input")
    return message, inputs, shared


def decode_bare_request(body: Buffer, signature: Signature) -> Request:
    """Decode a body that is only the bytes of the model's one input. The shape is inferred from the size."""
    field = sole_input(signature)
    if field is None or field.datatype is None or field.shape is None:
        raise InvalidInput("a body of bare tensor bytes needs a model with one input, of a declared datatype and shape")
    if field.datatype == "BYTES":
        return Request({field.name: RawTensor("BYTES", (1,) * len(field.shape), [bytes(body)])}, size=len(body))
    shape = list(field.shape)
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise InvalidInput(f"input {show(field.name)}: the shape {shape} does not follow from a count of bytes")
    if -1 in shape:
        shape[shape.index(-1)] = len(body) // max(-math.prod(shape) * ITEM_SIZES[field.datatype], 1)
    try:
        return Request({field.name: from_bytes(field.datatype, tuple(shape), body)}, size=len(body))
    except BadValue as error:
        raise InvalidInput(f"input {show(field.name)}: {error}") from None


def encode_response(response: Response, binary: Binary, exact: bool = False) -> list[Buffer]:
    """Return the JSON, followed by one part for each binary output."""
    outputs = []
    tails = []
    for name, tensor in response.outputs.items():
        if response.placed and name in response.placed:
            outputs.append(_Output(name, tensor.datatype, tensor.shape))
        elif binary is True or (binary and name in binary):
            datatype, data, notes = raw.encode_with_notes(name, tensor, exact=exact)
            outputs.append(_Output(name, datatype, tensor.shape, None, {"binary_data_size": len(data), **notes}))
            tails.append(data)
        else:
            values = _texts(name, tensor) if tensor.datatype == "BYTES" else to_flat(tensor)
            outputs.append(_Output(name, tensor.datatype, tensor.shape, values))
    for output in outputs if response.output_parameters else ():
        output.parameters = {
            **(response.output_parameters or {}).get(output.name, {}),
            **(output.parameters or {}),
        } or None
    message = _Response(response.model, response.version, outputs, response.id, response.parameters)
    text = _encode(message)
    if text.find(b"null") >= 0:  # msgspec writes NaN and infinity as null, but clients expect the literals.
        for output in outputs:
            if output.datatype in FLOATS and output.data:
                output.data = msgspec.Raw(json.dumps(output.data, separators=(",", ":")).encode())
        text = _encode(message)
    return [text, *tails]


def encode_batch(batch: BatchResponse) -> list[bytes] | None:
    """Encode responses whose outputs are all JSON. Return `None` if an output has NaN, infinity or bad UTF-8."""
    outputs = []
    for name, tensor in batch.outputs.items():
        try:
            values = to_texts(tensor) if tensor.datatype == "BYTES" else to_flat(tensor)
        except BadValue:
            return None
        if tensor.datatype in FLOATS and not math.isfinite(sum(values)):
            return None
        outputs.append(map(_Output, repeat(name), repeat(tensor.datatype), batch.shapes(tensor), batch.cut(values)))
    by_request = zip(*outputs, strict=True)
    return list(map(_encode, map(_Response, repeat(batch.model), repeat(batch.version), by_request, batch.request_ids)))


def _decode_large(body: Buffer) -> _Request | None:
    """Decode a body, reading its large numeric arrays straight into tensors. `None` means: use the general decoder."""
    rest, arrays = json_arrays.extract(body, b"data")
    if not arrays:
        return None
    with contextlib.suppress(InvalidInput, BadValue):
        message = decode_json(_DECODER, rest)
        for entry in message.inputs:
            if type(entry.data) is str and (text := arrays.pop(entry.data, None)):
                shapes = entry.shape, (count_elements(entry.datatype, entry.shape),)
                if (tensor := json_arrays.read(text, entry.datatype)) is None or tensor.shape not in shapes:
                    return None
                entry.data = RawTensor(entry.datatype, entry.shape, tensor.data, missing=tensor.missing)
        return None if arrays else message
    return None


def _from_json(entry: _Input) -> RawTensor:
    if type(values := entry.data) is RawTensor:
        return values
    count = count_elements(entry.datatype, entry.shape)
    if type(values) is not list or (values and type(values[0]) is list):
        values, nesting = flatten(values)
        if len(nesting) == len(entry.shape) > 1 and nesting != entry.shape and len(values) == count:
            raise BadValue(f"expected data of shape {list(entry.shape)}, got lists nested as {list(nesting)}")
    if entry.datatype == "BYTES" and raw.is_length_of_only_value(entry.shape, values):
        return from_flat(values, "BYTES", (1,))
    if len(values) != count:
        raise BadValue(f"expected {count} values for shape {list(entry.shape)}, got {len(values)}")
    return from_flat(values, entry.datatype, entry.shape)


def _texts(name: str, tensor: RawTensor) -> list[Any]:
    try:
        return to_texts(tensor)
    except BadValue:
        raise InvalidInput(f"output {show(name)} is not UTF-8 text; ask for it with binary_data: true") from None


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidInput(f"parameter {name!r}: expected true or false, got {show(value)}")
    return value
