"""Inference requests and responses of the Open Inference Protocol over gRPC."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.memo import remember
from inferry.core.request import Request, Response, TensorExtensions, check_name_count
from inferry.core.tensors import BadValue, Buffer, RawTensor, Shape, count_elements, from_bytes
from inferry.core.values import from_flat
from inferry.wire import raw
from inferry.wire.json import MAX_VALUES
from inferry.wire.protobuf import extract_field, field_header, leading_fields, message_class, parse

_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")
_INFER_RESPONSE = 2
_FINAL = {
    final: _Response(parameters={"triton_final_response": {"bool_param": final}}).SerializeToString()
    for final in (False, True)
}
_ID, _RAW_OUTPUTS, _RAW_INPUTS = 3, 6, 7
#: Below this size, letting the parser copy the tensors is cheaper than scanning for them in Python.
_MIN_SCAN_BYTES = 16 * 1024
_MAX_CACHED_BYTES = 2048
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


class _Metadata(NamedTuple):
    """A request without its id and its raw tensors."""

    model: str
    version: str
    parameters: dict[str, Any]
    outputs: tuple[str, ...]
    #: Each input's name, datatype and shape, whether it has typed contents, and its `raw.MISSING` parameter.
    inputs: list[tuple[str, str, Shape, bool, Any]]
    extensions: TensorExtensions | None


#: By total length, the prefix of the last request with one tensor and no id. A request that matches needs no parsing.
_OPENINGS: dict[int, tuple[bytes, _Metadata]] = {}


def decode_request(data: Buffer) -> tuple[str, str, Request]:
    """Return the model's name, its version, and the request."""
    total_size = len(data)
    if (cached := _OPENINGS.get(total_size)) is not None and data[: len(cached[0])] == cached[0]:
        prefix, (model, version, parameters, outputs, [(name, datatype, shape, _, _)], _) = cached
        values = bytes(data[len(prefix) :]) if total_size < _MIN_SCAN_BYTES else memoryview(data)[len(prefix) :]
        tensor = RawTensor(datatype, shape, values)
        return model, version, Request({name: tensor}, parameters, outputs, "", None, total_size)
    fields, raws = extract_field(data, _RAW_INPUTS) if total_size >= _MIN_SCAN_BYTES else (data, [])
    message = parse(_Request, fields)
    request_id, raws = message.id, raws or message.raw_input_contents[:]
    if raws:
        # Reading a message's fields from Python is slow, and clients repeat everything but the id and the tensors.
        message.ClearField("raw_input_contents")
        if request_id:
            message.ClearField("id")
        rest = message.SerializeToString()
    metadata = _parse_cached(rest) if raws and len(rest) <= _MAX_CACHED_BYTES else _read_metadata(message)
    model, version, parameters, outputs, entries, extensions = metadata
    if raws and len(raws) != len(entries):
        raise InvalidInput(f"expected {len(entries)} raw_input_contents, one an input, got {len(raws)}")
    inputs: dict[str, RawTensor] = {}
    typed_inputs = () if raws else [it for it in message.inputs if not (extensions and it.name in extensions.inputs)]
    for index, (name, datatype, shape, typed, missing) in enumerate(entries):
        try:
            if name in inputs:
                raise BadValue("expected it once, got it twice")
            if not raws:
                inputs[name] = from_contents(datatype, shape, typed_inputs[index].contents)
            elif typed:
                raise BadValue("expected contents or raw_input_contents, got both")
            else:
                inputs[name] = from_bytes(datatype, shape, raws[index])
            if missing is not None:
                inputs[name] = raw.with_missing(inputs[name], missing)
        except BadValue as error:
            raise InvalidInput(f"input {show(name)}: {error}") from None
    if len(raws) == 1 and not request_id:
        _cache_prefix(data, rest, len(raws[0]), metadata)
    return model, version, Request(inputs, parameters, outputs, request_id, None, total_size, 0, extensions)


def _cache_prefix(data: Buffer, rest: bytes, size: int, metadata: _Metadata) -> None:
    """Cache the bytes before the values, but only if any other values of the same length would be valid too."""
    [(_, datatype, _, _, missing)] = metadata.inputs
    if datatype in ("BYTES", "BOOL") or missing is not None or metadata.extensions is not None:
        return
    if len(rest) > _MAX_CACHED_BYTES:
        return
    prefix = rest + field_header(_RAW_INPUTS, size)
    if len(data) == len(prefix) + size and data[: len(prefix)] == prefix:
        remember(_OPENINGS, len(data), (prefix, metadata))


def _read_metadata(message: Any) -> _Metadata:
    check_name_count(max(len(message.inputs), len(message.outputs), len(message.parameters)))
    inputs, shared = [], {}
    for each in message.inputs:
        notes = parameter_values(each.parameters)
        if (location := raw.shared_memory_range("input", each.name, notes)) is None:
            is_typed = bool(each.contents.ListFields())
            inputs.append((each.name, each.datatype, tuple(each.shape), is_typed, notes.get(raw.MISSING)))
        else:
            shared[each.name] = (each.datatype, tuple(each.shape), location)
    if shared and len({each.name for each in message.inputs}) < len(message.inputs):
        raise InvalidInput("expected each input once, got one twice")
    requested = [(each.name, parameter_values(each.parameters)) for each in message.outputs]
    extensions = raw.tensor_extensions(shared, requested)
    outputs = tuple(output.name for output in message.outputs)
    parameters = parameter_values(message.parameters)
    return _Metadata(message.model_name, message.model_version, parameters, outputs, inputs, extensions)


@functools.lru_cache(maxsize=1024)
def _parse_cached(data: bytes) -> _Metadata:
    return _read_metadata(parse(_Request, data))


def identify(data: Buffer) -> tuple[str, str, str]:
    """Return the model, version and id of a request that `decode_request` has rejected, as far as they can be read."""
    try:
        message = parse(_Request, leading_fields(data, _ID))
    except Error:
        return "", "", ""
    return message.model_name, message.model_version, message.id


def encode_stream_response(response: Response, *, final: bool, exact: bool) -> list[Buffer]:
    parts = [*encode_response(response, exact), _FINAL[final]]
    return [field_header(_INFER_RESPONSE, sum(map(len, parts))), *parts]


def encode_stream_error(message: str, request_id: str) -> bytes:
    inner = {"id": request_id, "parameters": {"triton_final_response": {"bool_param": True}}}
    return bytes(_StreamResponse(error_message=message or "failed", infer_response=inner).SerializeToString())


def encode_response(response: Response, exact: bool = False) -> list[Buffer]:
    """Return a `ModelInferResponse` in parts. Protobuf parses concatenated messages as one message."""
    parts: list[Buffer] = [_encode_model(response.model, response.version)]
    if response.id:
        encoded_id = response.id.encode()
        parts += (field_header(_ID, len(encoded_id)), encoded_id)
    if response.parameters:
        parts.append(_Response(parameters=to_parameters(response.parameters)).SerializeToString())
    # Outputs are always raw, whatever the request used, since tritonclient cannot read typed contents.
    for name, tensor in response.outputs.items():
        if tensor.datatype != "BYTES" and not tensor.missing:
            parts += (_encode_output(name, tensor.datatype, tensor.shape, len(tensor.data)), tensor.data)
            continue
        datatype, data, notes = raw.encode_with_notes(name, tensor, exact=exact)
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
    if count > MAX_VALUES:  # As in JSON, each value becomes a Python object many times its size on the wire.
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
