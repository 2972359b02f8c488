"""MLServer's behaviour on the `/v2` routes and over gRPC: content types, and the form of its models' responses."""

import functools
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.compat.mlserver import content_types
from inferry.compat.mlserver.metadata import (
    REQUEST_DETAILS,
    RESPONSE_DETAILS,
    Metadata,
    RequestDetails,
    ResponseDetails,
    metadata_in,
)
from inferry.core.memo import per_object
from inferry.core.request import EXACT, NO_TENSOR_PARAMETERS, Request, Response, is_control
from inferry.core.signature import Description, Signature
from inferry.core.tensors import FLOATS, RawTensor, numbers
from inferry.protocols.plugin import Plugin
from inferry.routing.access import Access
from inferry.routing.middleware import Middleware, RequestHeaders, ResponseFilter
from inferry.routing.routes import Routes

#: MLServer's name for the only output of an MLflow model.
_ONLY_OUTPUT = "output-1"


class MLServerPlugin(Plugin):
    """Adds the middleware. MLServer has no routes of its own that Inferry lacks."""

    def add_routes(self, routes: Routes) -> None:
        routes.add_middleware(_MLServerMiddleware(routes.access))


@per_object
def _metadata_of(description: Description) -> Metadata | None:
    return metadata_in(description.metadata)


class _MLServerMiddleware(Middleware):
    """Any model takes MLServer's content types. Only a model from an MLServer folder responds as MLServer does."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def prepare(self, request: Request, description: Description, headers: RequestHeaders) -> ResponseFilter | None:
        metadata, signature = _metadata_of(description), description.main
        parameters = request.parameters or {}
        if EXACT in parameters:  # Inferry's own client expects the outputs that the signature declares.
            return None
        if metadata is None:
            if request.tensor_parameters is not None and not signature.open_options:
                _decode(request, signature, Metadata())
            return None
        if not metadata.library:
            self._add_details(request, signature, headers)
            return functools.partial(_apply_details, metadata)
        _decode(request, signature, metadata)
        options = {option.name for option in signature.options}
        request.parameters = {name: value for name, value in parameters.items() if name in options or is_control(name)}
        if metadata.library == "mlflow" and _ONLY_OUTPUT in request.outputs:
            request.outputs = ()
        types = {each.name: each.content_type for each in metadata.outputs if each.content_type}
        types |= _content_types((request.tensor_parameters or NO_TENSOR_PARAMETERS).outputs)
        return functools.partial(_as_built_in, metadata, signature, types, headers.protocol == "http")

    def edit_metadata(self, fields: dict[str, Any], description: Description) -> None:
        if (metadata := _metadata_of(description)) is None:
            return
        fields["platform"] = metadata.platform or fields["platform"]
        for role, declared in (("inputs", metadata.inputs), ("outputs", metadata.outputs)):
            if declared:
                fields[role] = [{"name": it.name, "datatype": it.datatype, "shape": it.shape} for it in declared]

    def _add_details(self, request: Request, signature: Signature, headers: RequestHeaders) -> None:
        """Requests share a batch only if their options are equal, so a batched model gets no ids and no headers."""
        given, tensors = request.parameters or {}, request.tensor_parameters or NO_TENSOR_PARAMETERS
        parameters = {name: value for name, value in given.items() if name not in ("headers", "binary_data_output")}
        outputs = {name: tensors.outputs.get(name, {}) for name in request.outputs}
        details = RequestDetails("", parameters, tensors.inputs, outputs)
        if not signature.max_batch_size:
            details.id = request.id
            parameters["headers"] = {
                name.decode("latin-1"): value.decode("latin-1")
                for name, value in headers.values.items()
                if not self._access.may_hold_key(name) and not name.startswith(b":")
            }
        request.parameters, request.outputs = {REQUEST_DETAILS: msgspec.json.encode(details)}, ()


def _decode(request: Request, signature: Signature, metadata: Metadata) -> None:
    """A content type in the request overrides one in the model's settings."""
    parameters = dict(request.parameters or {})
    has_option = any(option.name == "content_type" for option in signature.options)
    request_type = (None if has_option else parameters.pop("content_type", None)) or metadata.content_type
    types = {each.name: each.content_type for each in metadata.inputs}
    types |= _content_types((request.tensor_parameters or NO_TENSOR_PARAMETERS).inputs)
    request.inputs = content_types.decode(request.inputs, request_type, types, signature)
    request.parameters = parameters


def _content_types(by_tensor: dict[str, dict[str, Any]]) -> dict[str, str]:
    return {name: each["content_type"] for name, each in by_tensor.items() if isinstance(each.get("content_type"), str)}


async def _apply_details(metadata: Metadata, response: Response) -> Response:
    outputs = dict(response.outputs)
    response = replace(response, version=metadata.version or response.version, outputs=outputs)
    for text in list(outputs.pop(RESPONSE_DETAILS).data)[:1] if RESPONSE_DETAILS in outputs else ():
        details = msgspec.json.decode(text, type=ResponseDetails)
        response.parameters, response.output_parameters = details.parameters, details.outputs
    return response


async def _as_built_in(
    metadata: Metadata, signature: Signature, types: dict[str, str], is_json: bool, response: Response
) -> Response:
    """Give a vector a second axis, and label each output with the codec that decodes it."""
    outputs, parameters = response.outputs, response.parameters
    types = {name: types[name] if types.get(name) in ("np", "str") else "np" for name in outputs}
    if metadata.library == "mlflow":
        if len(outputs) == 1 and (signature.tabular or outputs.keys() == {"output"}):
            [tensor] = outputs.values()
            outputs, types = {_ONLY_OUTPUT: tensor}, {_ONLY_OUTPUT: "np" if signature.tabular else _cell_type(tensor)}
            parameters = {"content_type": types[_ONLY_OUTPUT]}
        elif signature.open_outputs and all(len(tensor.shape) == 1 for tensor in outputs.values()):
            parameters = {"content_type": "pd"}
            types = {name: _cell_type(tensor) for name, tensor in outputs.items() if tensor.datatype == "BYTES"}
        else:
            parameters = {"content_type": "dict"}
    return replace(
        response,
        version=metadata.version or response.version,
        outputs={name: _as_encoded(tensor, is_json) for name, tensor in outputs.items()},
        parameters=parameters,
        output_parameters={name: {"content_type": content_type} for name, content_type in types.items()},
    )


def _cell_type(tensor: RawTensor) -> str:
    return "np" if tensor.datatype != "BYTES" else "pd_json" if tensor.content == "json" else "str"


def _as_encoded(tensor: RawTensor, is_json: bool) -> RawTensor:
    """MLServer writes NaN as null in JSON."""
    missing = tensor.missing
    if is_json and tensor.datatype in FLOATS:
        missing = np.flatnonzero(np.isnan(numbers(tensor))).tolist()
    return replace(tensor, shape=tensor.shape if len(tensor.shape) > 1 else (*tensor.shape, 1), missing=missing)
