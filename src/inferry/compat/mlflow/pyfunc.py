"""Serves any MLflow model through `mlflow.pyfunc`.

`predict` takes tensors, as every runtime's does. The method `invocations` passes a body to MLflow's own parser, since
such a model may take and return any JSON.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferry.authoring.frames import to_column
from inferry.authoring.results import Results
from inferry.compat.mlflow.metadata import INVOCATIONS, metadata_in
from inferry.compat.mlflow.options import options_of, params_of
from inferry.compat.mlflow.schema import fields_of
from inferry.core.errors import ErrorTag, InvalidInput, show
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Option, Signature, open_column
from inferry.core.tensors import RawTensor, elements, to_array
from inferry.core.values import to_texts
from inferry.runtimes.base import Outputs, Runtime, require

_INVOCATIONS = Signature(
    "predict",
    (Field("body", "bytes", "BYTES", (1,)),),
    (Field("response", "json", "BYTES", (1,)),),
    (Option("body_type", "str", "application/json"),),
    description="Answers a body of MLflow's /invocations route.",
    alias=INVOCATIONS,
)
#: Without a signature, the model gets this tensor as an array, or else any columns as a DataFrame.
_ANY_ARRAY = Field("input", optional=True)
_MAX_MESSAGE_LENGTH = 1000


def load(spec: ModelSpec) -> "PyfuncRuntime":
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return PyfuncRuntime(spec)


class PyfuncRuntime(Runtime):
    """Serves the model that `mlflow.pyfunc.load_model` returns."""

    def __init__(self, spec: ModelSpec) -> None:
        self._pandas = require("pandas", "mlflow")
        self._scoring_server = require("mlflow.pyfunc.scoring_server", "mlflow")
        self._mlflow_error = require("mlflow.exceptions", "mlflow").MlflowException
        self._model = require("mlflow.pyfunc", "mlflow").load_model(spec.file)
        self._metadata = metadata = metadata_in(spec.metadata)
        self._fields = fields_of(metadata.inputs)
        self._whole_results = Results(None, batched=False, by_row=False)
        self._row_results = Results(None, batched=True, by_row=True)
        predict = Signature(
            "predict",
            self._fields or (_ANY_ARRAY,),
            (),
            options_of(metadata.params),
            spec.settings.max_batch_size or 0,
            open_inputs=not self._fields,
            open_outputs=True,
        )
        self.description = Description(spec.runtime, {"predict": predict, INVOCATIONS: _INVOCATIONS})

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        if method == INVOCATIONS:
            text = self._invoke(inputs["body"].data[0], options.get("body_type", "application/json"))
            return {"response": RawTensor("BYTES", (1,), [text.encode()], "json")}
        try:
            result = self._model.predict(self._data(inputs), params=params_of(options, self._metadata.params) or None)
        except self._mlflow_error as error:
            raise _translated(error) from None
        has_rows = isinstance(result, list) or (isinstance(result, np.ndarray | self._pandas.Series) and result.ndim)
        return self._row_results.of_batch(result) if has_rows else self._whole_results.of_call(result)

    def _invoke(self, body: bytes, content_type: str) -> str:
        model = _RecordingModel(self._model, self._mlflow_error)
        try:
            schema = self._model.metadata.get_input_schema()
            response, status, _ = self._scoring_server.invocations(body, content_type, model, schema)
        except self._mlflow_error as error:
            raise (model.error or _translated(error)) from None
        if status != 200:
            raise InvalidInput(response)
        return str(response)

    def _data(self, inputs: Mapping[str, RawTensor]) -> Any:
        """Return the inputs in the form that the signature asks for."""
        metadata = self._metadata
        if not metadata.inputs and inputs.keys() == {_ANY_ARRAY.name}:
            return _array(inputs[_ANY_ARRAY.name])
        if metadata.inputs and not metadata.has_columns:
            arrays = {name: _array(tensor) for name, tensor in inputs.items()}
            return arrays if metadata.has_names else next(iter(arrays.values()))
        fields = {field.name: field for field in self._fields}
        columns = {name: self._column(each, fields.get(name) or open_column(name)) for name, each in inputs.items()}
        if metadata.is_from_type_hint:
            return next(iter(columns.values())).tolist()
        is_positional = bool(metadata.inputs) and not metadata.has_names
        return self._pandas.DataFrame(dict(enumerate(columns.values())) if is_positional else columns)

    def _column(self, tensor: RawTensor, field: Field) -> Any:
        try:
            if field.kind == "json":
                return elements([text and json.loads(text) for text in to_texts(tensor)], tensor.shape)
            return self._pandas.to_datetime(to_texts(tensor)) if field.holds_dates else to_column(tensor, field)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"input {show(field.name)}: {str(error)[:200]}") from None


class _RecordingModel:
    """Keeps the exception that a model raises, which the scoring server replaces with one of its own."""

    def __init__(self, model: Any, mlflow_error: type[Exception]) -> None:
        self.metadata = model.metadata
        self.error: Exception | None = None
        self._model, self._mlflow_error = model, mlflow_error

    def predict(self, data: Any, params: Any = None) -> Any:
        try:
            return self._model.predict(data, params=params)
        except self._mlflow_error:
            raise
        except Exception as error:
            self.error = error
            raise self._mlflow_error("the model has failed") from None


def _array(tensor: RawTensor) -> Any:
    if tensor.datatype != "BYTES":
        return to_array(tensor)
    return np.array(to_texts(tensor), object if tensor.missing else str).reshape(tensor.shape)


def _translated(error: Any) -> Exception:
    """MLflow's own errors with a 4xx status are the client's. They may quote all of its data, before the cause."""
    if error.get_http_status_code() >= 500:
        return error  # type: ignore[no-any-return]
    message = str(error.message)
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = f"{message[: _MAX_MESSAGE_LENGTH // 4]} ... {message[-_MAX_MESSAGE_LENGTH * 3 // 4 :]}"
    is_mismatch = error.error_code == "INVALID_PARAMETER_VALUE"
    return InvalidInput(message).tagged(ErrorTag.SIGNATURE if is_mismatch else ErrorTag.NONE)
