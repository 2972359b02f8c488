"""Inference requests and responses of the Open Inference Protocol over gRPC."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from inferry.core.batch_response import BatchResponse
from inferry.core.columns import MAX_COLUMNS_BYTES, TensorPlan, plan_tensors
from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import (
    NO_TENSOR_PARAMETERS,
    Request,
    Response,
    TensorExtensions,
    TensorParameters,
    check_name_count,
)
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


class _Tensors(NamedTuple):
    """What a request says about its tensors, without their values."""

    outputs: tuple[str, ...]
    #: Each input's name, datatype and shape, whether it has typed contents, and its `raw.MISSING` parameter.
    inputs: list[tuple[str, str, Shape, bool, Any]]
    extensions: TensorExtensions | None
    parameters: TensorParameters | None
    #: This is set if the raw contents can be read as columns.
    plan: TensorPlan | None = None


def decode_request(data: Buffer) -> tuple[str, str, Request]:
    """Return the model's name, its version, and the request."""
    size = len(data)
    fields, raws = extract_field(data, _RAW_INPUTS) if size > MAX_COLUMNS_BYTES else (data, [])
    message = parse(_Request, fields)
    model, version, request_id = message.model_name, message.model_version, message.id
    raws, parameters = raws or message.raw_input_contents[:], None
    if message.parameters:
        check_name_count(len(message.parameters))
        parameters = parameter_values(message.parameters)
        message.ClearField("parameters")
    if raws and len(fields) <= MAX_COLUMNS_BYTES:
        message.ClearField("raw_input_contents")
        message.ClearField("id")
        tensors = _plan_tensors(message.SerializeToString())
    else:
        tensors = _read_tensors(message)
    inputs: Mapping[str, RawTensor] | None = None
    if tensors.plan is not None and size <= MAX_COLUMNS_BYTES:
        inputs = tensors.plan.read_raw(raws[:])
    if inputs is None:
        inputs = _read_inputs(message, tensors, raws)
    request = Request(inputs, parameters, tensors.outputs, request_id, None, size, 0, tensors.extensions)
    if tensors.parameters is not None or (parameters and "content_type" in parameters):
        request.tensor_parameters = tensors.parameters or NO_TENSOR_PARAMETERS
    return model, version, request


def _read_inputs(message: Any, tensors: _Tensors, raws: Sequence[Buffer]) -> dict[str, RawTensor]:
    entries, extensions = tensors.inputs, tensors.extensions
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
    return inputs


def _read_tensors(message: Any) -> _Tensors:
    check_name_count(max(len(message.inputs), len(message.outputs)))
    inputs, shared, given = [], {}, []
    for each in message.inputs:
        given.append((each.name, notes := parameter_values(each.parameters)))
        if (location := raw.shared_memory_range("input", each.name, notes)) is None:
            is_typed = bool(each.contents.ListFields())
            inputs.append((each.name, each.datatype, tuple(each.shape), is_typed, notes.get(raw.MISSING)))
        else:
            shared[each.name] = (each.datatype, tuple(each.shape), location)
    if shared and len({each.name for each in message.inputs}) < len(message.inputs):
        raise InvalidInput("expected each input once, got one twice")
    requested = [(each.name, parameter_values(each.parameters)) for each in message.outputs]
    outputs = tuple(output.name for output in message.outputs)
    return _Tensors(outputs, inputs, raw.tensor_extensions(shared, requested), raw.tensor_parameters(given, requested))


@functools.lru_cache(maxsize=256)
def _plan_tensors(descriptions: bytes) -> _Tensors:
    """Plan a request from the names, datatypes and shapes of its tensors, which are slow to read from Python.

    `descriptions` is the encoded request without its id, its parameters and its values.
    """
    tensors = _read_tensors(parse(_Request, descriptions))
    if tensors.extensions is not None or any(typed or missing is not None for *_, typed, missing in tensors.inputs):
        return tensors
    return tensors._replace(plan=plan_tensors(tuple(each[:3] for each in tensors.inputs), True))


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
    parts: list[Buffer] = [_encode_model(response.model, response.version), _encode_id(response.id)]
    if response.parameters:
        parts.append(_Response(parameters=to_parameters(response.parameters)).SerializeToString())
    # Outputs are always raw, whatever the request used, since tritonclient cannot read typed contents.
    for name, tensor in response.outputs.items():
        added = response.output_parameters and response.output_parameters.get(name)
        if tensor.datatype != "BYTES" and not tensor.missing and not added:
            parts += (_encode_output(name, tensor.datatype, tensor.shape, len(tensor.data)), tensor.data)
            continue
        datatype, data, notes = raw.encode_with_notes(name, tensor, exact=exact)
        encode = _encode_output.__wrapped__ if added or raw.MISSING in notes else _encode_output
        parts += (encode(name, datatype, tensor.shape, len(data), *(added or {}).items(), *notes.items()), data)
    return parts


def encode_batch(batch: BatchResponse) -> list[bytes] | None:
    """Encode responses that have only numbers, none of them missing. Return `None` for any others."""
    parts: list[Iterable[bytes]] = [
        repeat(_encode_model(batch.model, batch.version)),
        map(_encode_id, batch.request_ids),
    ]
    for name, tensor in batch.outputs.items():
        if tensor.datatype == "BYTES" or tensor.missing:
            return None
        pieces = batch.cut(tensor.data)
        parts += (
            map(_encode_output, repeat(name), repeat(tensor.datatype), batch.shapes(tensor), map(len, pieces)),
            pieces,
        )
    return list(map(b"".join, zip(*parts, strict=False)))


def _encode_id(request_id: str) -> bytes:
    encoded = request_id.encode()
    return encoded and field_header(_ID, len(encoded)) + encoded


@functools.lru_cache(maxsize=1024)
def _encode_model(name: str, version: str) -> bytes:
    return bytes(_Response(model_name=name, model_version=version).SerializeToString())


@functools.lru_cache(maxsize=1024)
def _encode_output(name: str, datatype: str, shape: Shape, size: int, *notes: tuple[str, Any]) -> bytes:
    parameters = to_parameters(dict(notes))
    described = _Response(outputs=[{"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}])
    return bytes(described.SerializeToString()) + field_header(_RAW_OUTPUTS, size)


def from_contents(datatype: str, shape: Shape, contents: Any) -> RawTensor:
    count = count_elements(datatype, shape)
    field = _CONTENTS.get(datatype)
    if field is None and count:
        raise BadValue(f"expected {datatype} in raw_input_contents, since it has no typed contents")
    values = getattr(contents, field) if field else []
    if datatype == "BYTES" and raw.is_length_of_only_value(shape, values):
        shape, count = (1,), 1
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
