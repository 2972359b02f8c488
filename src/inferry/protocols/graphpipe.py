"""GraphPipe: FlatBuffers in the body of a POST, and the metadata as JSON on a GET."""

from collections.abc import Iterable
from typing import Any

from inferry.core.about import __version__
from inferry.core.binding import sole_input
from inferry.core.errors import Error, InvalidInput, ModelError, NotFound, show
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import BadValue, Buffer, RawTensor, byte_size, from_bytes
from inferry.core.values import cast
from inferry.engine.engine import Engine
from inferry.engine.version import ModelVersion
from inferry.net.exchange import Exchange, Headers
from inferry.net.status import http_status
from inferry.protocols.inference_http import respond_json
from inferry.protocols.routes import Routes
from inferry.wire import costs, forms, graphpipe, metadata
from inferry.wire.json import decode_any

_MAX_INLINE_CONVERTED_BYTES = 512 * 1024
_BINARY: Headers = ((b"content-type", b"application/octet-stream"),)
_TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))


def register(routes: Routes, engine: Engine) -> None:
    def find(name: str, version: str) -> ModelVersion:
        if not name and len(engine.names) != 1:
            raise NotFound(f"this server has {len(engine.names)} models, so name one: /graphpipe/NAME")
        return engine.model(name or engine.names[0], version)

    async def post(exchange: Exchange, name: str = "", version: str = "") -> None:
        try:
            body = routes.small_body(exchange) or await routes.read_body(exchange)
            is_costly = len(body) > costs.SMALL_BYTES and graphpipe.has_strings(body)
            message = await engine.offload.decode(len(body), _decode, body) if is_costly else _decode(body)
            del body
            if message is not None:
                model = find(name, version)
                try:
                    signature, request = _to_request(message, model.description)
                except Error as error:
                    model.turned_away(error, exchange.caller)
                    raise
                request.caller, request.version = exchange.caller, version
                del message
                exchange.respond(200, _BINARY, await encode(await model.submit(request), request.outputs, signature))
                return
        except Error as error:
            _refuse(exchange, error)
            return
        # An error in a response would pass for a model with no inputs, so these have an HTTP status.
        exchange.respond(200, _BINARY, graphpipe.encode_metadata(_metadata(find(name, version))))

    async def encode(response: Response, asked: tuple[str, ...], signature: Signature) -> list[Buffer]:
        converted = (each for each in response.outputs.values() if each.datatype in ("BYTES", "BF16") or each.missing)
        if (size := sum(map(byte_size, converted))) > _MAX_INLINE_CONVERTED_BYTES:
            return await engine.offload.encode(size, _encode, response, asked, signature)
        return _encode(response, asked, signature)

    async def get(exchange: Exchange, name: str, version: str = "") -> None:
        found = _metadata(find(name, version))
        ports = {"Inputs": _as_json(found.inputs), "Outputs": _as_json(found.outputs)}
        respond_json(exchange, dict(zip(("Name", "Version", "Server", "Description"), found, strict=False)) | ports)

    routes.add("POST", "/", post)
    for path in ("/graphpipe/{name}", "/graphpipe/{name}/{version}"):
        routes.add("POST", path, post)
        routes.add("GET", path, get)


def _refuse(exchange: Exchange, error: Error) -> None:
    """The Python client shows only the errors in a response, and the Go client only the body of an HTTP error."""
    exchange.failure = type(error)
    if exchange.headers.get(b"user-agent", b"").startswith(b"Go-http-client"):
        exchange.respond(http_status(error), _TEXT, [str(error).encode(errors="replace")])
    else:
        exchange.respond(
            200, _BINARY, graphpipe.encode_response((), [graphpipe.ErrorInfo(str(error), http_status(error))])
        )


def _decode(body: Buffer) -> tuple[graphpipe.InferRequest, int] | None:
    try:
        request = graphpipe.decode_request(body)
    except BadValue as error:
        advice = "; JSON goes to /v1/models/NAME:predict" * forms.is_json(body)
        raise InvalidInput(f"the body is not a valid GraphPipe request: {error}{advice}") from None
    return request and (request, len(body))


def _to_request(decoded: tuple[graphpipe.InferRequest, int], description: Description) -> tuple[Signature, Request]:
    message, size = decoded
    parameters = _parameters(message.config, description.main)
    signature = description.choose(parameters, streamed=False)
    if message.input_names and len(message.input_names) != len(message.tensors):
        raise InvalidInput(
            f"expected a name for each of the {len(message.tensors)} tensors, got {len(message.input_names)}"
        )
    sole = sole_input(signature) if len(message.tensors) == 1 else None
    usual, fields = [sole] if sole else signature.inputs, {field.name: field for field in signature.inputs}
    inputs: dict[str, RawTensor] = {}
    for index, tensor in enumerate(message.tensors):
        if not (name := message.input_names[index] if message.input_names else "") and index >= len(usual):
            raise InvalidInput(f"tensor {index} needs a name; the model is {signature}")
        if (name := name or usual[index].name) in inputs:
            raise InvalidInput(f"input {show(name)}: expected it once, got it twice")
        inputs[name] = _restored(name, tensor, fields.get(name))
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


def _restored(name: str, tensor: RawTensor, field: Field | None) -> RawTensor:
    """As the datatype that it stands in for."""
    if field is None or graphpipe.STAND_INS.get(field.datatype or "") != tensor.datatype:
        return tensor
    try:
        return from_bytes("BOOL", tensor.shape, tensor.data) if field.datatype == "BOOL" else cast(tensor, "BF16")
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None


def _encode(response: Response, asked: tuple[str, ...], signature: Signature) -> list[Buffer]:
    """Outputs have no names, so one that is left out would have the next taken for it."""
    names = asked or [field.name for field in signature.outputs if not field.optional] or response.outputs
    try:
        return graphpipe.encode_response([response.outputs[name] for name in names])
    except KeyError as error:
        raise ModelError(f"the model gave no output {show(error.args[0])}") from None
    except BadValue as error:
        raise ModelError(f"the answer cannot be written: {error}") from None


def _metadata(model: ModelVersion) -> graphpipe.Metadata:
    signature = model.description.main
    # The outputs that are given unasked come first, so that their places are the same in a response.
    inputs, outputs = (
        list(map(_port, fields))
        for fields in (signature.inputs, sorted(signature.outputs, key=lambda each: each.optional))
    )
    return graphpipe.Metadata(
        model.spec.name, model.spec.version, f"inferry {__version__}", signature.description, inputs, outputs
    )


def _port(field: Field) -> graphpipe.Port:
    shown = metadata.of_tensor(field)
    datatype = graphpipe.STAND_INS.get(shown["datatype"], shown["datatype"])
    return graphpipe.Port(field.name, field.description, tuple(shown["shape"]), datatype)


def _as_json(ports: Iterable[graphpipe.Port]) -> list[dict[str, Any]]:
    return [
        {
            "Name": port.name,
            "Description": port.description,
            "Shape": port.shape,
            "Type": graphpipe.DATATYPES.index(port.datatype),
        }
        for port in ports
    ]
