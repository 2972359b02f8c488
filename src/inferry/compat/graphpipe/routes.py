"""GraphPipe's routes. A POST carries FlatBuffers messages, and a GET returns the metadata as JSON."""

from collections.abc import Iterable
from typing import Any

from inferry.compat.graphpipe import codec
from inferry.core.about import __version__
from inferry.core.backend import ModelInfo
from inferry.core.binding import sole_input
from inferry.core.errors import Error, InvalidInput, ModelError, NotFound, RateLimited, show
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import BadValue, Buffer, RawTensor, byte_size, from_bytes
from inferry.core.values import cast
from inferry.engine.engine import Engine
from inferry.net.exchange import PLAIN_TEXT, Exchange, Headers
from inferry.net.status import http_status
from inferry.protocols import costs
from inferry.protocols.plugin import Plugin
from inferry.routing.access import Level
from inferry.routing.routes import Routes, respond_json, with_version
from inferry.wire import forms, metadata
from inferry.wire.json import decode_any

_MAX_INLINE_CONVERTED_BYTES = 512 * 1024
_BINARY: Headers = ((b"content-type", b"application/octet-stream"),)


class GraphPipePlugin(Plugin):
    """Serves `/graphpipe/NAME`, and `POST /` for a server that has one model."""

    def add_routes(self, routes: Routes) -> None:
        _register(routes, self.server.engine)


def _register(routes: Routes, engine: Engine) -> None:
    def resolve(exchange: Exchange, name: str) -> str:
        if name:
            return name
        if len(names := exchange.team.visible(engine.names)) != 1:
            raise NotFound(f"this server has {len(names)} models, so name one: /graphpipe/NAME")
        exchange.team.admit(names[0])
        return names[0]

    async def describe(name: str, version: str) -> codec.Metadata:
        await engine.ensure_loaded(name)
        return _metadata(name, engine.describe(name, version))

    async def post(exchange: Exchange, name: str = "", version: str = "") -> None:
        try:
            body = routes.small_body(exchange) or await routes.read_body(exchange)
            is_costly = len(body) > costs.SMALL_BYTES and codec.has_strings(body)
            message = await engine.offload.decode_if(is_costly, _decode, body)
            del body
            if message is not None:
                name = resolve(exchange, name)
                await engine.ensure_loaded(name)
                try:
                    signature, request = _to_request(message, engine.describe(name, version).description)
                except Error as error:
                    engine.record_rejection(name, version, error, exchange.context)
                    raise
                del message
                request.context = exchange.context
                response = await engine.infer(name, version, request)
                exchange.respond(
                    200, with_version(_BINARY, response.version), await encode(response, request.outputs, signature)
                )
                return
        except RateLimited:  # This gets its HTTP status, as it does when the path names the model.
            raise
        except Error as error:
            _respond_with_error(exchange, error)
            return
        # Clients would read an error in a metadata response as a model without inputs, so errors get an HTTP status.
        exchange.respond(200, _BINARY, codec.encode_metadata(await describe(resolve(exchange, name), version)))

    async def encode(response: Response, requested: tuple[str, ...], signature: Signature) -> list[Buffer]:
        converted = (each for each in response.outputs.values() if each.datatype in ("BYTES", "BF16") or each.missing)
        if (size := sum(map(byte_size, converted))) > _MAX_INLINE_CONVERTED_BYTES:
            return await engine.offload.encode(size, _encode, response, requested, signature)
        return _encode(response, requested, signature)

    async def get(exchange: Exchange, name: str, version: str = "") -> None:
        found = await describe(name, version)
        tensors = {"Inputs": _as_json(found.inputs), "Outputs": _as_json(found.outputs)}
        respond_json(exchange, dict(zip(("Name", "Version", "Server", "Description"), found, strict=False)) | tensors)

    routes.add("POST", "/", post, Level.TEAM)
    for path in ("/graphpipe/{name}", "/graphpipe/{name}/{version}"):
        routes.add("POST", path, post, Level.TEAM)
        routes.add("GET", path, get, Level.TEAM)


def _respond_with_error(exchange: Exchange, error: Error) -> None:
    """The Python client shows only the errors in a response, and the Go client only the body of an HTTP error."""
    exchange.failure = type(error)
    if exchange.headers.get(b"user-agent", b"").startswith(b"Go-http-client"):
        exchange.respond(http_status(error), PLAIN_TEXT, [str(error).encode(errors="replace")])
    else:
        exchange.respond(200, _BINARY, codec.encode_response((), [codec.ErrorInfo(str(error), http_status(error))]))


def _decode(body: Buffer) -> tuple[codec.InferRequest, int] | None:
    try:
        request = codec.decode_request(body)
    except BadValue as error:
        advice = "; JSON goes to /v1/models/NAME:predict" * forms.is_json(body)
        raise InvalidInput(f"the body is not a valid GraphPipe request: {error}{advice}") from None
    return request and (request, len(body))


def _to_request(decoded: tuple[codec.InferRequest, int], description: Description) -> tuple[Signature, Request]:
    message, size = decoded
    parameters = _parameters(message.config, description.main)
    signature = description.choose(parameters, streamed=False)
    if message.input_names and len(message.input_names) != len(message.tensors):
        raise InvalidInput(
            f"expected a name for each of the {len(message.tensors)} tensors, got {len(message.input_names)}"
        )
    sole = sole_input(signature) if len(message.tensors) == 1 else None
    positional, fields = [sole] if sole else signature.inputs, {field.name: field for field in signature.inputs}
    inputs: dict[str, RawTensor] = {}
    for index, tensor in enumerate(message.tensors):
        if not (name := message.input_names[index] if message.input_names else "") and index >= len(positional):
            raise InvalidInput(f"tensor {index} needs a name; the model is {signature}")
        if (name := name or positional[index].name) in inputs:
            raise InvalidInput(f"input {show(name)}: expected it once, got it twice")
        inputs[name] = _restore_datatype(name, tensor, fields.get(name))
    return signature, Request(inputs, parameters, tuple(message.output_names), size=size)


def _parameters(config: str, signature: Signature) -> dict[str, Any] | None:
    if config.lstrip().startswith("{"):
        try:
            options: dict[str, Any] = decode_any(config.encode())
            return options
        except InvalidInput as error:
            if not _takes_config(signature):
                raise InvalidInput(f"config: {error}") from None
    return {"config": config} if config and _takes_config(signature) else None


def _takes_config(signature: Signature) -> bool:
    return signature.open_options or any(option.name == "config" for option in signature.options)


def _restore_datatype(name: str, tensor: RawTensor, field: Field | None) -> RawTensor:
    """Convert a tensor that was sent in a substitute type back to the BOOL or BF16 that the model declares."""
    if field is None or codec.SUBSTITUTE_TYPES.get(field.datatype or "") != tensor.datatype:
        return tensor
    try:
        return from_bytes("BOOL", tensor.shape, tensor.data) if field.datatype == "BOOL" else cast(tensor, "BF16")
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None


def _encode(response: Response, requested: tuple[str, ...], signature: Signature) -> list[Buffer]:
    """Outputs have no names on the wire, so if one were omitted, the client would mistake the next for it."""
    names = requested or [field.name for field in signature.outputs if not field.optional] or response.outputs
    try:
        return codec.encode_response([response.outputs[name] for name in names])
    except KeyError as error:
        raise ModelError(f"the model gave no output {show(error.args[0])}") from None
    except BadValue as error:
        raise ModelError(f"the answer cannot be written: {error}") from None


def _metadata(name: str, model: ModelInfo) -> codec.Metadata:
    signature = model.description.main
    inputs = list(map(_tensor_info, signature.inputs))
    # The default outputs come first, so that their positions are the same as in a response.
    outputs = list(map(_tensor_info, sorted(signature.outputs, key=lambda each: each.optional)))
    return codec.Metadata(name, model.version, f"inferry {__version__}", signature.description, inputs, outputs)


def _tensor_info(field: Field) -> codec.TensorInfo:
    tensor = metadata.of_tensor(field)
    datatype = codec.SUBSTITUTE_TYPES.get(tensor["datatype"], tensor["datatype"])
    return codec.TensorInfo(field.name, field.description, tuple(tensor["shape"]), datatype)


def _as_json(infos: Iterable[codec.TensorInfo]) -> list[dict[str, Any]]:
    return [
        {"Name": name, "Description": description, "Shape": shape, "Type": codec.DATATYPES.index(datatype)}
        for name, description, shape, datatype in infos
    ]
