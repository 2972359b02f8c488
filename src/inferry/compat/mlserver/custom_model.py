"""Runs a subclass of `mlserver.MLModel`, with MLServer's own types and codecs."""

import importlib
import json
import math
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from inferry.compat.mlserver.metadata import (
    IMPORT_PATHS,
    REQUEST_DETAILS,
    RESPONSE_DETAILS,
    RequestDetails,
    ResponseDetails,
)
from inferry.compat.mlserver.settings import MODEL_FILE
from inferry.core.errors import InvalidInput, LoadError, ModelError, show
from inferry.core.install_advice import how_to_install
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import BadValue, RawTensor
from inferry.core.text import to_text
from inferry.core.values import from_json_values, from_nested, to_flat, to_texts
from inferry.runtimes.base import Outputs, Runtime
from inferry.runtimes.loop import wait_for


def load(spec: ModelSpec) -> "CustomModelRuntime":
    try:
        importlib.import_module("mlserver")
    except ModuleNotFoundError as error:
        advice = how_to_install(error.name or "mlserver")
        raise LoadError(f"{MODEL_FILE}: implementation: a custom class needs the package mlserver; {advice}") from None
    sys.path += spec.settings.settings.get(IMPORT_PATHS, ())
    return CustomModelRuntime(spec)


class CustomModelRuntime(Runtime):
    """Calls the class's `load`, `predict` and `unload` on the model's event loop. Calls of `predict` overlap."""

    def __init__(self, spec: ModelSpec) -> None:
        self._types = importlib.import_module("mlserver.types")
        self._mlserver_error = importlib.import_module("mlserver.errors").MLServerError
        self._model_context = importlib.import_module("mlserver.context").model_context
        self._settings = _read_settings(spec)
        self._is_batched = bool(spec.settings.max_batch_size)
        self._model = wait_for(self._load(_import_class(self._settings)))
        signature = Signature(
            "predict",
            (),
            (),
            max_batch_size=spec.settings.max_batch_size or 0,
            open_inputs=True,
            open_tensors=True,
            open_outputs=True,
            open_options=True,
            is_async=True,
        )
        self.description = Description(spec.runtime, {"predict": signature})

    async def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        if REQUEST_DETAILS in options:
            details = msgspec.json.decode(options[REQUEST_DETAILS], type=RequestDetails)
        else:
            details = RequestDetails(parameters=options, outputs={name: {} for name in outputs})
        try:
            with self._model_context(self._settings):
                response = await self._model.predict(self._to_request(inputs, details))
        except self._mlserver_error as error:
            raise (InvalidInput if error.status_code < 500 else ModelError)(str(error)) from None
        if not isinstance(response, self._types.InferenceResponse):
            raise ModelError(f"predict returned {type(response).__name__}, and not an InferenceResponse")
        tensors = {output.name: _to_tensor(output) for output in response.outputs}
        if REQUEST_DETAILS in options:
            found = ResponseDetails(_parameters(response), {each.name: _parameters(each) for each in response.outputs})
            tensors[RESPONSE_DETAILS] = from_json_values([found] * (rows if self._is_batched else 1))
        return tensors

    def close(self) -> None:
        wait_for(self._model.unload())

    async def _load(self, kind: Any) -> Any:
        with self._model_context(self._settings):
            model = kind(self._settings)
            if await model.load() is False:
                raise LoadError(f"{kind.__name__}.load() returned False")
        model.ready = True
        return model

    def _to_request(self, inputs: Mapping[str, RawTensor], details: RequestDetails) -> Any:
        """Text that came as JSON is `str`, and any other string is `bytes`, as in MLServer."""
        fields: dict[str, Any] = {"id": details.id or str(uuid.uuid4()), "inputs": []}
        for name, tensor in inputs.items():
            data = to_texts(tensor) if tensor.content == "text" else to_flat(tensor)
            described = {"name": name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            fields["inputs"].append({**described, "data": data, "parameters": details.inputs.get(name)})
        outputs = [{"name": name, "parameters": each or None} for name, each in details.outputs.items()]
        try:
            parameters = {"headers": {}, **details.parameters}
            return self._types.InferenceRequest(**fields, parameters=parameters, outputs=outputs or None)
        except ValueError as error:
            raise InvalidInput(" ".join(str(error).split())[:300]) from None


def _read_settings(spec: ModelSpec) -> Any:
    """Build MLServer's settings as its repository does, which takes the folder as the default of `uri`."""
    path = spec.directory / MODEL_FILE
    content = json.loads(to_text(path.read_bytes()))
    parameters = content.get("parameters") or {}
    parameters["uri"] = parameters.get("uri") or str(spec.directory)
    content |= {"name": spec.name, "parameters": parameters, "_source": str(path)}
    return importlib.import_module("mlserver.settings").ModelSettings.model_validate(content)


def _import_class(settings: Any) -> Any:
    module_name, _, class_name = settings.implementation_.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module_name), class_name, None)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise LoadError(f"{MODEL_FILE}: implementation: there is no module {show(module_name)}") from None
    base = importlib.import_module("mlserver").MLModel
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise LoadError(f"{MODEL_FILE}: implementation: {module_name} has no subclass of MLModel named {class_name}")
    for name in dir(kind):
        member = getattr(kind, name, None)
        if hasattr(member, "__custom_handler__") or (name == "predict_stream" and member is not base.predict_stream):
            logger.warning("%s.%s is not served; only predict is", class_name, name)
    return kind


def _to_tensor(output: Any) -> RawTensor:
    """MLServer does not check a shape against its data. One that does not fit is replaced by the data's own."""
    data, datatype = getattr(output.data, "root", output.data), getattr(output.datatype, "value", output.datatype)
    try:
        values = data if isinstance(data, list | tuple) or hasattr(data, "ndim") else [data]
        has_objects = datatype == "BYTES" and any(isinstance(each, dict) for each in values)
        tensor = from_json_values(values) if has_objects else from_nested(values, datatype)
    except BadValue as error:
        raise ModelError(f"output {show(output.name)}: {error}") from None
    if math.prod(output.shape) == math.prod(tensor.shape) and min(output.shape, default=0) >= 0:
        tensor.shape = tuple(output.shape)
    return tensor


def _parameters(message: Any) -> dict[str, Any]:
    values = {} if message.parameters is None else message.parameters.model_dump(mode="json", exclude_none=True)
    return {name: value for name, value in values.items() if name != "headers" and not name.startswith("_")}
