"""Inference requests and responses of the Open Inference Protocol over gRPC."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.memo import remember
from inferry.core.request import Request, Response, TensorExtensions, require_few_names
from inferry.core.tensors import BadValue, Buffer, RawTensor, Shape, count_elements, from_bytes
from inferry.core.values import from_flat
from inferry.wire import raw
from inferry.wire.json import MAX_VALUES
from inferry.wire.protobuf import field_header, leading_fields, lift_field, message_class, parse

_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")
_INFER_RESPONSE = 2
_FINAL = {
    final: _Response(parameters={"triton_final_response": {"bool_param": final}}).SerializeToString()
    for final in (False, True)
}
_ID, _RAW_OUTPUTS, _RAW_INPUTS = 3, 6, 7
#: Below this size, the parser's copies cost less than scanning in Python.
_LIFT_FROM = 16 * 1024
_MAX_REMEMBERED = 2048
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class _Outline(NamedTuple):
    """A request without its id and its raw tensors."""

    model: str
    version: str
    parameters: dict[str, Any]
    outputs: tuple[str, ...]
    #: Each input's name, datatype and shape, whether it has typed contents, and its note of gaps.
    inputs: list[tuple[str, str, Shape, bool, Any]]
    asides: TensorExtensions | None


#: By its length, all but the values of the last request with one tensor and no id. A like one needs no parsing.
_OPENINGS: dict[int, tuple[bytes, _Outline]] = {}


def decode_request(data: Buffer) -> tuple[str, str, Request]:
    """The model's name, its version, and the request."""
    whole = len(data)
    if (known := _OPENINGS.get(whole)) is not None and data[: len(known[0])] == known[0]:
        opening, (model, version, parameters, outputs, [(name, datatype, shape, _, _)], _) = known
        values = bytes(data[len(opening) :]) if whole < _LIFT_FROM else memoryview(data)[len(opening) :]
        tensor = RawTensor(datatype, shape, values)
        return model, version, Request({name: tensor}, parameters, outputs, "", None, whole)
    fields, raws = lift_field(data, _RAW_INPUTS) if whole >= _LIFT_FROM else (data, [])
    message = parse(_Request, fields)
    label, raws = message.id, raws or message.raw_input_contents[:]
    if raws:
        # Reading a message's fields from Python is slow, and callers repeat all but the id and the tensors.
        message.ClearField("raw_input_contents")
        if label:
            message.ClearField("id")
        rest = message.SerializeToString()
    outline = _remembered_outline(rest) if raws and len(rest) <= _MAX_REMEMBERED else _outline(message)
    model, version, parameters, outputs, entries, asides = outline
    if raws and len(raws) != len(entries):
        raise InvalidInput(f"expected {len(entries)} raw_input_contents, one an input, got {len(raws)}")
    inputs: dict[str, RawTensor] = {}
    typed_inputs = () if raws else [each for each in message.inputs if not (asides and each.name in asides.inputs)]
    for index, (name, datatype, shape, typed, gaps) in enumerate(entries):
        try:
            if name in inputs:
                raise BadValue("expected it once, got it twice")
            if not raws:
                inputs[name] = from_contents(datatype, shape, typed_inputs[index].contents)
            elif typed:
                raise BadValue("expected contents or raw_input_contents, got both")
            else:
                inputs[name] = from_bytes(datatype, shape, raws[index])
            if gaps is not None:
                inputs[name] = raw.with_gaps(inputs[name], gaps)
        except BadValue as error:
            raise InvalidInput(f"input {show(name)}: {error}") from None
    if len(raws) == 1 and not label:
        _remember_opening(data, rest, len(raws[0]), outline)
    return model, version, Request(inputs, parameters, outputs, label, None, whole, 0, asides)


def _remember_opening(data: Buffer, rest: bytes, size: int, outline: _Outline) -> None:
    """Only if any other values of that length, after the same opening, would be as valid."""
    [(_, datatype, _, _, gaps)] = outline.inputs
    if (
        datatype in ("BYTES", "BOOL")
        or gaps is not None
        or outline.tensor_extensions is not None
        or len(rest) > _MAX_REMEMBERED
    ):
        return
    opening = rest + field_header(_RAW_INPUTS, size)
    if len(data) == len(opening) + size and data[: len(opening)] == opening:
        remember(_OPENINGS, len(data), (opening, outline))


def _outline(message: Any) -> _Outline:
    require_few_names(max(len(message.inputs), len(message.outputs), len(message.parameters)))
    inputs, shared = [], {}
    for each in message.inputs:
        notes = parameter_values(each.parameters)
        if (place := raw.window("input", each.name, notes)) is None:
            inputs.append(
                (each.name, each.datatype, tuple(each.shape), bool(each.contents.ListFields()), notes.get(raw.MISSING))
            )
        else:
            shared[each.name] = (each.datatype, tuple(each.shape), place)
    if shared and len({each.name for each in message.inputs}) < len(message.inputs):
        raise InvalidInput("expected each input once, got one twice")
    asides = raw.tensor_extensions(shared, [(each.name, parameter_values(each.parameters)) for each in message.outputs])
    outputs = tuple(output.name for output in message.outputs)
    return _Outline(
        message.model_name, message.model_version, parameter_values(message.parameters), outputs, inputs, asides
    )


@functools.lru_cache(maxsize=1024)
def _remembered_outline(data: bytes) -> _Outline:
    return _outline(parse(_Request, data))


def identify(data: Buffer) -> tuple[str, str, str]:
    """The model, version and id of a request that `decode_request` has refused, as far as they can be read."""
    try:
        message = parse(_Request, leading_fields(data, _ID))
    except Error:
        return "", "", ""
    return message.model_name, message.model_version, message.id


def encode_stream_response(response: Response, *, final: bool, exact: bool) -> list[Buffer]:
    parts = [*encode_response(response, exact), _FINAL[final]]
    return [field_header(_INFER_RESPONSE, sum(map(len, parts))), *parts]


def encode_stream_error(message: str, label: str) -> bytes:
    inner = {"id": label, "parameters": {"triton_final_response": {"bool_param": True}}}
    return bytes(_StreamResponse(error_message=message or "failed", infer_response=inner).SerializeToString())


def encode_response(response: Response, exact: bool = False) -> list[Buffer]:
    """A `ModelInferResponse` in parts. Protobuf reads messages that follow one another as one."""
    parts: list[Buffer] = [_encode_model(response.model, response.version)]
    if response.id:
        label = response.id.encode()
        parts += (field_header(_ID, len(label)), label)
    if response.parameters:
        parts.append(_Response(parameters=to_parameters(response.parameters)).SerializeToString())
    # Always raw, whatever the request used: tritonclient cannot read typed contents.
    for name, tensor in response.outputs.items():
        if tensor.datatype != "BYTES" and not tensor.missing:
            parts += (_encode_output(name, tensor.datatype, tensor.shape, len(tensor.data)), tensor.data)
            continue
        datatype, data, notes = raw.encode_noted(name, tensor, exact=exact)
        encode = _encode_output.__wrapped__ if raw.MISSING in notes else _encode_output
        parts += (encode(name, datatype, tensor.shape, len(data), *notes.items()), data)
    return parts


@functools.lru_cache(maxsize=1024)
def _encode_model(name: str, version: str) -> bytes:
    return bytes(_Response(model_name=name, model_version=version).SerializeToString())


@functools.lru_cache(maxsize=1024)
def _encode_output(name: str, datatype: str, shape: Shape, size: int, *notes: tuple[str, str]) -> bytes:
    parameters = {key: {"string_param": note} for key, note in notes}
    described = _Response(outputs=[{"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}])
    return bytes(described.SerializeToString()) + field_header(_RAW_OUTPUTS, size)


def from_contents(datatype: str, shape: Shape, contents: Any) -> RawTensor:
    count = count_elements(datatype, shape)
    field = _CONTENTS.get(datatype)
    if field is None and count:
        raise BadValue(f"expected {datatype} in raw_input_contents, since it has no typed contents")
    values = getattr(contents, field) if field else []
    others = [f"{len(found)} in {other.name}" for other, found in contents.ListFields() if other.name != field]
    if len(values) != count or others:
        got = " and ".join([str(len(values)), *others])
        raise BadValue(f"expected {count} values in {field} for shape {list(shape)}, got {got}")
    if count > MAX_VALUES:  # As in JSON, each becomes a Python object many times its size on the wire.
        raise BadValue(f"expected at most {MAX_VALUES} values in {field}, got {count}; use raw_input_contents")
    return from_flat(values[:], datatype, shape)


def to_parameters(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    encoded = {}
    for name, value in values.items():
        field = _PARAMETER_FIELDS.get(type(value))
        if field == "int64_param" and not -(2**63) <= value < 2**63:
            field = "uint64_param" if 0 < value < 2**64 else None
        if field is None and value is not None:
            raise InvalidInput(f"option {show(name)}: expected text, a 64-bit number or a bool, got {show(value)}")
        encoded[name] = {} if field is None else {field: value}
    return encoded


def parameter_values(parameters: Any) -> dict[str, Any]:
    return {key: _value(parameter) for key, parameter in parameters.items()}


def _value(parameter: Any) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return None if choice is None else getattr(parameter, choice)
