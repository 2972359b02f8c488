"""MLflow's and MLServer's metadata files, and the bodies of `/invocations`."""

import contextlib
import json

import msgspec

from fuzz.registry import target
from inferry.compat.mlflow import columns, mlmodel, requests, responses
from inferry.compat.mlflow.metadata import Metadata, metadata_in
from inferry.compat.mlflow.options import options_of
from inferry.compat.mlflow.schema import Input, Param, TensorSpec, fields_of
from inferry.compat.mlserver import settings
from inferry.core.errors import Error
from inferry.core.signature import Description, Field, Signature
from inferry.core.values import to_flat
from inferry.engine.requests.validation import RequestValidator

_MLMODEL = b"""
flavors:
  python_function: {loader_module: mlflow.sklearn, predict_fn: predict_proba, code: code}
  sklearn: {pickled_model: model.pkl}
signature:
  inputs: '[{"type": "double", "name": "a", "required": false}, {"type": "string", "name": "b"}]'
  params: '[{"name": "k", "type": "long", "default": 1, "shape": null}]'
saved_input_example_info: {serving_input_path: serving_input_example.json}
"""


@target(_MLMODEL, b"flavors: {python_function: {loader_module: mlflow.pyfunc.model, model_code_path: /a/model.py}}")
def mlflow_model_file(data):
    metadata = mlmodel.parse(data).metadata
    fields_of(metadata.inputs), options_of(metadata.params)
    metadata_in(msgspec.msgpack.decode(msgspec.msgpack.encode({"mlflow": metadata})))  # It must reach a worker.


def _description(metadata, *inputs, features=None, tabular=True):
    signature = Signature("predict", inputs, (), max_batch_size=8, features=features, tabular=tabular)
    return Description("sklearn", {"predict": signature}, metadata={"mlflow": msgspec.to_builtins(metadata)})


_A, _B = Field("a", "scalar", "FP64", (-1,), nullable=True), Field("b", "category", "BYTES", (-1,), nullable=True)
_MATRIX = Field("input", "features", "FP64", (-1, 2))
_TENSOR = Input("tensor", tensor=TensorSpec("float32", (-1, 2)))
_DESCRIPTIONS = [
    _description(Metadata((Input("long", "a"), Input("string", "b")), (Param("k", "long"),), flavor="sklearn"), _A, _B),
    _description(Metadata((Input("float"), Input("datetime")), flavor="sklearn"), _A, _B),
    _description(Metadata((_TENSOR,), flavor="sklearn"), _MATRIX, features=_MATRIX),
    _description(Metadata(flavor="sklearn"), _A, _B),
    _description(Metadata(flavor="sklearn"), _MATRIX, features=_MATRIX),
    _description(Metadata(flavor="onnx"), Field("a", "tensor", "FP32", (-1, 2)), tabular=False),
]


def _validated(request, description):
    inputs, _ = RequestValidator(description.main).validate(request)
    return {name: (tensor.shape, repr(to_flat(tensor))) for name, tensor in inputs.items()}


@target(
    b'{"dataframe_split": {"columns": ["a", "b"], "data": [[1, "x"], [2, null]], "index": [0, 1]}}',
    b'{"dataframe_records": [{"a": 1, "b": "x"}], "params": {"k": 2}}',
    b'{"inputs": [[1.5, 2], [null, 4]]}',
    b'{"inputs": {"a": [1], "b": ["2025-01-31"]}}',
    b'{"instances": [{"a": 1, "b": "x"}]}',
    refusals=(),
)
def mlflow_invocations(data):
    """The general decoder must give the same tensors for whatever a compiled decoder accepts."""
    for description in _DESCRIPTIONS:
        general = None
        with contextlib.suppress(Error):
            request, form = requests.decode(data, requests.JSON, description)
            general = _validated(request, description)
            json.loads(responses.encode(request.inputs, form))
        if (compiled := columns.decode(data, description)) is not None:
            assert _validated(compiled, description) == general


@target(
    b'{"implementation": "a.B", "name": "m", "parameters": {"uri": ".", "version": "v1", "extra": {"k": 1}}}',
    b'{"implementation": "a.B", "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}], "http_port": "80"}',
)
def mlserver_settings(data):
    model, _ = settings.parse(data, settings.MODEL_FILE, settings.ModelSettings)
    msgspec.msgpack.encode((model.name, model.platform, model.inputs, model.outputs))  # They must reach a worker.
    settings.parse(data, settings.SERVER_FILE, settings.ServerSettings)
