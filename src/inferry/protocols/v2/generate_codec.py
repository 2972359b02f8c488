"""The flat JSON of `/generate` and `/generate_stream`, in which each key is an input, an option or an output."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from inferry.core.binding import bind, reshape_flat
from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.request import Request, Response, check_name_count, is_control
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer, RawTensor
from inferry.wire.instances import json_values, unwrap_bytes
from inferry.wire.json import decode as decode_json

EVENT_START, EVENT_END = b"data: ", b"\n\n"
_DECODER = msgspec.json.Decoder(dict[str, Any])
_encode = msgspec.json.Encoder().encode


class _Key:
    """A key that equals only itself, so that a dict keeps every repeated key of a JSON object."""

    def __init__(self, _: type, name: str) -> None:
        self.name = name


_MEMBERS = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=_Key)


def _names(body: Buffer, *, nested: bool) -> list[str]:
    """Return every key of a valid body, with repeats. With `nested`, include the keys of its `parameters` object."""
    try:
        members = _MEMBERS.decode(body)
        inner = [_MEMBERS.decode(value) for key, value in members.items() if nested and key.name == "parameters"]
        return [key.name for each in (members, *inner) for key in each]
    except msgspec.DecodeError:  # The body has NaN or is UTF-16, which only the standard library reads.
        pairs = json.loads(bytes(body), object_pairs_hook=tuple)
        objects = [value for name, value in pairs if nested and name == "parameters" and isinstance(value, tuple)]
        return [name for each in (pairs, *objects) for name, _ in each]


def decode(body: Buffer) -> dict[str, Any]:
    """Decode a body. The keys of a `parameters` object are treated as top-level keys."""
    keys = decode_json(_DECODER, body)
    nested = isinstance(keys.get("parameters"), dict)
    check_name_count(max(len(keys), len(keys["parameters"]) if nested else 0))
    for name, count in Counter(_names(body, nested=nested)).items():
        if count > 1:
            raise InvalidInput(f"{show(name)}: expected it once, got it {'twice' if count == 2 else f'{count} times'}")
    if nested:
        keys |= keys.pop("parameters")
    return keys


def to_request(keys: dict[str, Any], signature: Signature) -> Request:
    fields = {field.name: field for field in signature.all_inputs}
    options = {option.name for option in signature.options}
    columns: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    request_id = ""
    for key, value in keys.items():
        field = fields.get(key)
        if field is not None and field.kind == "json":
            columns[key] = [value]
        elif field is None and (key in options or is_control(key)):
            parameters[key] = value
        elif field is None and key == "parameters":
            raise InvalidInput(f"'parameters': expected an object, got {show(value)}")
        elif field is None and key == "id" and isinstance(value, str):
            request_id = value
        elif field is None and signature.open_options:
            parameters[key] = value
        elif value is not None or field is None or not field.optional:
            columns[key] = [unwrap_bytes(key, each) for each in (value if type(value) is list else [value])]
    inputs = {name: reshape_flat(tensor, fields.get(name)) for name, tensor in bind(signature, columns).items()}
    return Request(inputs, parameters, (), request_id)


def encode(response: Response) -> bytes:
    """Encode a response. An output of one element becomes a single value, and any other becomes a flat list."""
    message: dict[str, Any] = {"model_name": response.model, "model_version": response.version}
    if response.id:
        message["id"] = response.id
    message |= response.parameters or {}
    for name, tensor in response.outputs.items():
        values = json_values(tensor)
        message[name] = values[0] if len(values) == 1 else values
    return _encode(message)


def event(data: bytes) -> bytes:
    """Wrap JSON in a server-sent event. The JSON that this module writes has no line breaks."""
    return EVENT_START + data + EVENT_END


def join(chunks: Sequence[Response]) -> dict[str, RawTensor]:
    """Join a stream's chunks into one response. Text is concatenated, and an output that came once is unchanged."""
    tensors: dict[str, list[RawTensor]] = {}
    for chunk in chunks:
        for name, tensor in chunk.outputs.items():
            tensors.setdefault(name, []).append(tensor)
    outputs = {}
    for name, parts in tensors.items():
        if len(parts) == 1:
            outputs[name] = parts[0]
        elif all(part.content == "text" and len(part.data) == 1 for part in parts):
            outputs[name] = RawTensor("BYTES", (1,), [b"".join(part.data[0] for part in parts)], "text")
        else:
            raise Unsupported(
                f"output {show(name)} came in {len(parts)} chunks that are not text; use /generate_stream"
            )
    return outputs
