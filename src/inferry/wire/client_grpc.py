"""A client's side of the Open Inference Protocol over gRPC: writes requests, and reads responses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from inferry.core.errors import Error, InvalidInput, TooLarge
from inferry.core.request import EXACT, Request, Response
from inferry.core.tensors import BadValue, Buffer, Shape, from_bytes
from inferry.wire import raw
from inferry.wire.inference_grpc import from_contents, parameter_values, to_parameters
from inferry.wire.protobuf import extract_field, field_header, message_class, parse

_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")
_ID, _RAW_OUTPUTS, _RAW_INPUTS = 3, 6, 7
_MAX_CACHED_BYTES = 2048


def encode_request(model: str, version: str, request: Request, *, exact: bool) -> bytes:
    """With `exact`, the request carries Inferry's own tensor parameters, and asks for them in the response."""
    parameters = dict(request.parameters or ())
    inputs = raw.with_byte_options(request.inputs, parameters)
    if exact:
        parameters[EXACT] = True
        if parameters.get("method") == "stream":  # Otherwise nothing would show that a model has ended early.
            parameters["triton_enable_empty_final_response"] = True
    typed: Any = tuple((name, type(value), value) for name, value in parameters.items())
    parts: list[Buffer] = [_encode_prefix(model, version, typed, request.outputs)]
    if request.id:
        encoded_id = request.id.encode()
        parts += (field_header(_ID, len(encoded_id)), encoded_id)
    for name, tensor in inputs.items():
        datatype, data, notes = raw.encode_with_notes(name, tensor, exact=exact)
        encode = _encode_input.__wrapped__ if raw.MISSING in notes else _encode_input
        parts += (encode(name, datatype, tensor.shape, len(data), tuple(notes.items())), data)
    return b"".join(parts)


def decode_response(data: Buffer) -> Response:
    try:
        # Reading a message's fields from Python is slow, and servers repeat everything but the tensors.
        rest, raws = extract_field(data, _RAW_OUTPUTS)
        if raws and len(rest) <= _MAX_CACHED_BYTES:
            metadata = _parse_metadata_cached(bytes(rest))
            if len(raws) == len(metadata.outputs):
                return _assemble(metadata, raws)
        return _response(parse(_Response, data))
    except (BadValue, InvalidInput, TooLarge) as error:
        raise raw.malformed_response(error) from None


def decode_stream_response(data: Buffer, to_error: Callable[[str], Error]) -> Response | None:
    """Return `None` for a message that only marks the end of a stream. For an error, raise `to_error` of its text."""
    try:
        message = parse(_StreamResponse, data)
        if not message.error_message:
            inner = message.infer_response
            final = not inner.outputs and parameter_values(inner.parameters).get("triton_final_response")
            return None if final else _response(inner)
    except (BadValue, InvalidInput) as error:
        raise raw.malformed_response(error) from None
    raise to_error(message.error_message)


class _Metadata(NamedTuple):
    """A response without the values of its tensors."""

    model: str
    version: str
    id: str
    outputs: list[tuple[str, str, Shape, dict[str, Any]]]


@functools.lru_cache(maxsize=256)
def _parse_metadata_cached(data: bytes) -> _Metadata:
    return _read_metadata(parse(_Response, data))


def _read_metadata(message: Any) -> _Metadata:
    outputs = [
        (each.name, each.datatype, tuple(each.shape), parameter_values(each.parameters)) for each in message.outputs
    ]
    return _Metadata(message.model_name, message.model_version, message.id, outputs)


def _response(message: Any) -> Response:
    return _assemble(_read_metadata(message), message.raw_output_contents, message.outputs)


def _assemble(metadata: _Metadata, raws: Sequence[Buffer], entries: Sequence[Any] = ()) -> Response:
    """Build a response. An output beyond the last of `raws` has typed contents in its element of `entries`."""
    outputs = {}
    for index, (name, datatype, shape, notes) in enumerate(metadata.outputs):
        if index < len(raws):
            tensor = from_bytes(datatype, shape, raws[index])
        else:
            tensor = from_contents(datatype, shape, entries[index].contents)
        outputs[name] = raw.read_notes(tensor, notes) if notes else tensor
    return Response(metadata.model, metadata.version, metadata.id, outputs)


@functools.lru_cache(maxsize=64)
def _encode_prefix(model: str, version: str, parameters: tuple[tuple[str, type, Any], ...], outputs: Any) -> bytes:
    """The types are part of the key, since 1, 1.0 and True are equal."""
    message = _Request(
        model_name=model,
        model_version=version,
        parameters=to_parameters({name: value for name, _, value in parameters}),
        outputs=[{"name": name} for name in outputs],
    )
    return bytes(message.SerializeToString())


@functools.lru_cache(maxsize=256)
def _encode_input(name: str, datatype: str, shape: Shape, size: int, notes: tuple[tuple[str, str], ...]) -> bytes:
    entry = {"name": name, "datatype": datatype, "shape": shape, "parameters": to_parameters(dict(notes))}
    return bytes(_Request(inputs=[entry]).SerializeToString()) + field_header(_RAW_INPUTS, size)
