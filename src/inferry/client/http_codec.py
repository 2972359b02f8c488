"""Encodes requests and decodes responses for the client's side of the Open Inference Protocol over HTTP."""

import json
from typing import Any

import msgspec

from inferry.client.transport import stream_error
from inferry.core.binding import reshape_flat
from inferry.core.errors import InvalidInput, show
from inferry.core.request import EXACT, Request, Response
from inferry.core.signature import Field, Signature
from inferry.core.tensors import BadValue, Buffer, RawTensor, from_bytes
from inferry.core.values import flatten, from_flat, from_nested, to_flat, to_texts
from inferry.wire import raw
from inferry.wire.json import decode_trusted


class _Output(msgspec.Struct, gc=False):
    """One output tensor in the JSON of a response."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, Any] | None = None


class _Response(msgspec.Struct, gc=False):
    """The JSON of an inference response."""

    outputs: list[_Output] = []
    model_name: str = ""
    model_version: str | None = None
    id: str | None = None


_DECODER = msgspec.json.Decoder(_Response)
_encode = msgspec.json.Encoder().encode


def encode_request(request: Request, *, binary: bool, exact: bool) -> list[Buffer]:
    """Return the JSON and then each binary tensor. `exact` sends Inferry's own tensor notes, and asks for them back."""
    parameters = dict(request.parameters or ())
    inputs: list[dict[str, Any]] = []
    binary_parts = []
    for name, tensor in raw.with_byte_options(request.inputs, parameters).items():
        entry: dict[str, Any] = {"name": name, "datatype": tensor.datatype, "shape": tensor.shape}
        if binary:
            entry["datatype"], data, notes = raw.encode_with_notes(name, tensor, exact=exact)
            entry["parameters"] = {"binary_data_size": len(data), **notes}
            binary_parts.append(data)
        else:
            entry["data"] = msgspec.Raw(json.dumps(_values(name, tensor)))
        inputs.append(entry)
    if exact:
        parameters[EXACT] = True
    message: dict[str, Any] = {"inputs": inputs}
    if request.outputs:
        encoding = {"parameters": {"binary_data": True}} if binary else {}
        message["outputs"] = [{"name": name, **encoding} for name in request.outputs]
    elif binary:
        parameters["binary_data_output"] = True
    if request.id:
        message["id"] = request.id
    if parameters:  # The standard library writes NaN and infinity as servers read them.
        floats = float in map(type, parameters.values())
        message["parameters"] = msgspec.Raw(json.dumps(parameters)) if floats else parameters
    return [_encode(message), *binary_parts]


def decode_response(body: bytes, json_size: bytes | None) -> Response:
    view = memoryview(body)
    try:
        position = len(body) if json_size is None else int(json_size)
        message = decode_trusted(_DECODER, view[:position])
        outputs = {}
        for entry in message.outputs:
            notes = entry.parameters or {}
            if (size := notes.get("binary_data_size")) is None:
                values = flatten(entry.data or [])[0]
                tensor = from_flat(values, entry.datatype, entry.shape)
                tensor.content = ""
                raw.check_count(tensor, len(values))
            else:
                tensor = from_bytes(entry.datatype, entry.shape, view[position : position + size])
                position += size
            outputs[entry.name] = raw.read_notes(tensor, notes)
    except (ValueError, TypeError, KeyError, InvalidInput) as error:
        raise raw.malformed_response(error) from None
    return Response(message.model_name, message.model_version or "", message.id or "", outputs)


def encode_generate(request: Request) -> bytes:
    """Encode a request for another server's `/generate_stream`, which takes no binary data."""
    body = {name: _values(name, tensor) for name, tensor in request.inputs.items()}
    return json.dumps({**body, **(request.parameters or {})}).encode()


def decode_event(data: bytes, request: Request, signature: Signature) -> Response:
    """Decode a server-sent event. Events have no datatypes or shapes, so those come from the model's metadata."""
    try:
        body = json.loads(data)
        if "error" in body:
            raise stream_error(str(body["error"]))
        wanted = [field for field in signature.outputs if field.name in (request.outputs or body)]
        outputs = {field.name: _event_tensor(body[field.name], field) for field in wanted if field.name in body}
        return Response(body.get("model_name", ""), body.get("model_version", ""), request.id, outputs)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise raw.malformed_response(error) from None


def _event_tensor(value: Any, field: Field) -> RawTensor:
    tensor = from_nested(value if isinstance(value, list) else [value], field.datatype)
    tensor.content = ""
    return reshape_flat(tensor, field)


def _values(name: str, tensor: RawTensor) -> list[Any]:
    try:
        return to_texts(tensor) if tensor.datatype == "BYTES" else to_flat(tensor)
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}; this call takes only JSON, so use gRPC") from None
