"""Clarifai's arguments, as protobuf and as JSON, and the packed messages between a hub and a runner."""

import json

import msgspec
from google.protobuf import json_format

from fuzz.registry import target
from inferry.compat.clarifai.api import ClarifaiApi
from inferry.compat.clarifai.codec import packed, resources, service, signatures, values
from inferry.compat.clarifai.codec.calls import MethodCodec
from inferry.core.request import Request
from inferry.core.signature import Field, Option, Signature
from inferry.core.tensors import RawTensor, to_array
from inferry.engine.requests.validation import RequestValidator
from inferry.wire.protobuf import parse

_ARRAY = {"ndarray": {"buffer": bytes(8), "shape": [1, 2], "dtype": "float32"}}
_CONCEPT = {"id": "c", "name": "cat", "value": 0.5, "definition": "more"}
_REGION = {"region_info": {"bounding_box": {"right_col": 1}}, "data": {"concepts": [_CONCEPT], "metadata": {"a": 1}}}
_STRUCT = {"struct_value": {"a": [1, 2.5, None, {"b": "c"}]}}


def _kind(name, code, *inner):
    return {"name": name, "type": code, "required": True, "type_args": inner}


def _data(**arguments):
    return resources.Data(parts=[{"id": name, "data": value} for name, value in arguments.items()])


_THEIR_INPUTS = [
    _kind("array", "NDARRAY"),
    _kind("pair", "TUPLE", _kind("", "BYTES"), _kind("", "NDARRAY")),
    _kind("named", "NAMED_FIELDS", _kind("image", "IMAGE"), _kind("json", "JSON_DATA"), _kind("n", "FLOAT")),
    _kind("regions", "LIST", _kind("", "REGION")),
    _kind("frame", "FRAME"),
]
_THEIRS = {
    "name": "predict",
    "method_type": 1,
    "input_fields": _THEIR_INPUTS,
    "output_fields": [_kind("return", "STR")],
}
_OUR_INPUTS = (
    Field("text", "text", "BYTES", (-1,)),
    Field("x", "tensor", "FP32", (-1, 2), optional=True),
    Field("words", "tensor", "BYTES", (-1,), optional=True),
    Field("n", "scalar", "INT32", (-1,), nullable=True),
    Field("best", "json", "BYTES", (-1,), optional=True, holds="concept"),
)
_SIGNATURES = [
    signatures.from_json(json.dumps({"predict": _THEIRS}), "clarifai").main,
    Signature("predict", _OUR_INPUTS, (), (Option("k", "float", 1.0),)),
    Signature("predict", (), (), open_inputs=True),
]
_METHODS = [(MethodCodec(signature), RequestValidator(signature)) for signature in _SIGNATURES]
_SEEDS = [
    (
        0,
        _data(
            array=_ARRAY,
            pair=_data(a={"bytes_value": b"a"}, b=_ARRAY),
            named=_data(image={"image": {"base64": b"GIF89a"}}, json=_STRUCT, n={"float_value": 1.5}),
            regions={"regions": [_REGION]},
            frame={"frames": [{"frame_info": {"index": 1}, "data": {"metadata": {"a": 1}}}]},
        ),
    ),
    (1, _data(text={"string_value": "a"}, x=_ARRAY, n={"int_value": 1}, best={"concepts": [_CONCEPT]}, k={})),
    (1, _data(text={}, words={"parts": [{"data": {"string_value": "a"}}]})),
    (1, resources.Data(text={"raw": "a"}, embeddings=[{"vector": [1, 2]}])),
    (2, _data(columns={"struct_value": {"a b": 1, "c": "d", "e": None}})),
]


def _call(choice, data):
    """As the server reads and checks it, and then as a worker writes it for a `ModelClass`."""
    calls, checker = _METHODS[sum(choice) % len(_METHODS)]
    list(values.urls_in(data))
    inputs, options, _ = calls.read_arguments(data)
    inputs, form = checker.validate(Request(inputs, options))
    if calls.signature.origin:
        calls.write_arguments(inputs, form.options, form.rows, service.PostModelOutputsRequest())


@target(*(bytes([choice]) + data.SerializeToString() for choice, data in _SEEDS))
def clarifai_arguments(data):
    _call(data[:1], parse(resources.Data, data[1:]))


@target(
    *(
        bytes([choice]) + msgspec.json.encode({"inputs": [{"data": json_format.MessageToDict(data)}]})
        for choice, data in _SEEDS
    )
)
def clarifai_json(data):
    for each in ClarifaiApi.from_json("PostModelOutputs", data[1:], b"").inputs:
        _call(data[:1], each.data)


@target(
    packed.pack(
        {"x": RawTensor("INT32", (1, 2), bytes(8), missing=[1]), "y": RawTensor("BYTES", (1,), [b"{}"], "json")},
        {"k": 2, "method": "a"},
        ("x",),
    )
)
def clarifai_packed(data):
    tensors, parameters, outputs = packed.unpack(data)
    for tensor in tensors.values():
        assert to_array(tensor).shape == tensor.shape
    assert packed.unpack(packed.pack(tensors, parameters, outputs))[0] == tensors
