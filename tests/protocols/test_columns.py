"""A request that is read, validated and answered as part of a columnar batch gets what it would get by itself."""

import json
import struct
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.net import infer_message

import inferry
from inferry.core.batch_response import BatchResponse
from inferry.core.columns import Columns
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import DATATYPES, ITEM_SIZES, concatenate, join_strings
from inferry.core.values import from_flat
from inferry.engine.requests.validation import RequestValidator
from inferry.protocols.v1 import columns as v1_columns
from inferry.protocols.v2 import http_codec
from inferry.wire import inference_grpc, instances

pytestmark = pytest.mark.in_process

ODD_CELLS = [
    None,
    True,
    "7",
    "",
    "é",
    [],
    {},
    1.0,
    256,
    65504,
    65520,
    -0.0,
    1e39,
    2**53 + 1,
    2**63,
    2**64,
    float("nan"),
]
CELLS = st.one_of(st.integers(0, 100), st.floats(-1e3, 1e3), st.sampled_from(ODD_CELLS))
USUAL_CELLS = {
    "FP32": st.floats(-1e3, 1e3) | st.integers(-5, 5),
    "FP64": st.floats(-1e3, 1e3) | st.none(),
    "INT64": st.integers(-(2**63), 2**63 - 1),
    "BOOL": st.booleans(),
    "BYTES": st.sampled_from(["a", "b", "é", "", None]),
}


def column(name, kind, datatype, **more):
    return Field(name, kind, datatype, (-1,), **more)


def signature_of(*inputs, **more):
    return Signature("predict", inputs, (Field("y"),), max_batch_size=8, **more)


NUMBER, COUNT = column("a", "scalar", "FP64", nullable=True), column("b c", "scalar", "INT64", nullable=True)
CATEGORY = column("b c", "category", "BYTES", nullable=True)
MATRIX = Field("input", "features", "FP64", (-1, 2))
SIGNATURES = [
    signature_of(NUMBER, CATEGORY, tabular=True),
    signature_of(NUMBER, COUNT, tabular=True, features=MATRIX),
    signature_of(NUMBER, Field("b c", "scalar", None, (-1,), True, nullable=True, unused=True), tabular=True),
    signature_of(NUMBER, column("b_c", "scalar", "FP64", nullable=True), tabular=True, underscored=True),
    signature_of(MATRIX, tabular=True, features=MATRIX),
    signature_of(NUMBER, CATEGORY),
    signature_of(column("a", "scalar", "FP32"), column("b c", "text", "BYTES")),
    signature_of(column("a", "scalar", "BOOL"), options=(Option("b c", "int", 0),)),
    signature_of(column("a", "text", "BYTES")),
    signature_of(Field("a", "tensor", "FP32", (-1, 2))),
    signature_of(Field("a", "tensor", "FP32", (-1, 1)), Field("b c", "tensor", "INT64", (-1, 2))),
    signature_of(Field("a", "tensor", "FP32", (-1, 1))),
    signature_of(Field("a")),
    signature_of(open_inputs=True),
]


def cells(datatype, count):
    usual = USUAL_CELLS.get(datatype, st.integers(0, 100))
    return st.lists(st.one_of(*[usual] * 12, CELLS), min_size=count, max_size=count)


def described(inputs):
    def values(tensor):
        return tensor.data if tensor.datatype == "BYTES" else bytes(tensor.data)

    return [(name, it.datatype, it.shape, values(it), it.content, list(it.missing)) for name, it in inputs.items()]


def check(signature, bodies, decode, decode_generally):
    """Validate the bodies in turn with one validator, and each with a new validator after the general decoder."""

    def outcome(validator, decode, body):
        try:
            request = decode(body)
            inputs, info = validator.validate(request)
        except inferry.Error as error:
            return None, str(error)
        facts = request.id, request.parameters or None, info.rows, info.batch_key, info.options, info.outputs
        return inputs, (facts, described(inputs))

    shared, joinable = RequestValidator(signature), {}
    for body in bodies:
        inputs, actual = outcome(shared, decode, body)
        assert actual == outcome(RequestValidator(signature), decode_generally, body)[1]
        if isinstance(inputs, Columns):
            joinable.setdefault(inputs.schema, []).append(inputs)
    for schema, requests in joinable.items():
        joined = schema.join([each.values_by_source for each in requests], sum(each.rows for each in requests))
        assert described(joined) == described({name: concatenate([each[name] for each in requests]) for name in joined})


def without_columns(module, decode):
    def decode_generally(body):
        with mock.patch.object(module, "MAX_COLUMNS_BYTES", -1):
            return decode(body)

    return decode_generally


@st.composite
def tensor_requests(draw, signature):
    """Return requests with the same tensors but for their rows, each as a list of (name, datatype, shape, cells)."""
    fields = draw(st.permutations(signature.inputs or [NUMBER, CATEGORY]))
    forms = [(each.name.replace("_", " "), each.datatype or "FP32", (each.shape or ())[1:]) for each in fields]
    if draw(st.integers(0, 2)) == 0:
        name = draw(st.sampled_from([forms[0][0], "b c", "x"]))
        changed = name, draw(st.sampled_from(DATATYPES)), draw(st.sampled_from([(), (1,), (2,)]))
        forms[: draw(st.integers(0, 2))] = [changed]
    return [
        [
            (name, datatype, [rows, *row_shape], draw(cells(datatype, rows * (row_shape or [1])[0])))
            for name, datatype, row_shape in forms
        ]
        for rows in draw(st.lists(st.sampled_from([1, 1, 1, 2, 0]), min_size=3, max_size=3))
    ]


def raw_form(datatype, values):
    if datatype == "BYTES":
        return join_strings([value.encode() if isinstance(value, str) else b"\xff" for value in values])
    return b"".join(struct.pack("<q", hash(str(value)) % 3)[: ITEM_SIZES[datatype]] for value in values)


@settings(max_examples=400)
@given(st.sampled_from(SIGNATURES), st.sampled_from([{}, {"id": "7"}, {"parameters": {"b c": 1}}]), st.data())
def test_json_tensors(signature, more, data):
    def decode(tensors):
        inputs = [dict(zip(("name", "datatype", "shape", "data"), each, strict=True)) for each in tensors]
        return http_codec.decode_request(json.dumps({"inputs": inputs, **more}).encode(), None)[0]

    check(signature, data.draw(tensor_requests(signature)), decode, without_columns(http_codec, decode))


@settings(max_examples=300)
@given(st.sampled_from(SIGNATURES), st.sampled_from([b"", b"", b"", b"\0"]), st.booleans(), st.data())
def test_raw_tensors(signature, excess, is_grpc, data):
    def decode(tensors):
        inputs = [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape, _ in tensors]
        raws = [raw_form(datatype, values) + excess for _, datatype, _, values in tensors]
        if is_grpc:
            return inference_grpc.decode_request(infer_message("m", *inputs, raws=raws))[2]
        sized = [each | {"parameters": {"binary_data_size": len(raw)}} for each, raw in zip(inputs, raws, strict=True)]
        head = json.dumps({"inputs": sized}).encode()
        return http_codec.decode_request(b"".join([head, *raws]), len(head))[0]

    module = inference_grpc if is_grpc else http_codec
    check(signature, data.draw(tensor_requests(signature)), decode, without_columns(module, decode))


@settings(max_examples=400)
@given(st.sampled_from(SIGNATURES), st.sampled_from(["object", "list", "value"]), st.data())
def test_instances(signature, form, data):
    description, fields = Description("python", {"predict": signature}), signature.inputs or [NUMBER]

    def value(field):
        values = data.draw(cells(field.datatype, (field.shape or ())[-1] if len(field.shape or ()) == 2 else 1))
        return values if len(values) > 1 else values[0]

    def row():
        values = {field.name: value(field) for field in fields}
        return {"object": values, "list": list(values.values()), "value": values[fields[0].name]}[form]

    def decode_generally(body):
        return instances.to_request(instances.decode(body), signature)

    bodies = [json.dumps({"instances": [row() for _ in range(rows)], "id": "7"}).encode() for rows in (1, 2, 1)]
    check(
        signature, bodies, lambda body: v1_columns.decode(body, description) or decode_generally(body), decode_generally
    )


def test_usual_requests_are_still_columns_after_validation():
    signature = SIGNATURES[0]
    number, text = (
        {"name": "a", "datatype": "INT64", "shape": [1, 1]},
        {"name": "b c", "datatype": "BYTES", "shape": [1]},
    )
    body = json.dumps({"id": "1", "inputs": [number | {"data": [1]}, text | {"data": [None]}]}).encode()
    requests = [
        http_codec.decode_request(body, None)[0],
        inference_grpc.decode_request(infer_message("m", number, text, raws=[bytes(8), join_strings([b"x"])]))[2],
        v1_columns.decode(b'{"instances": [{"b c": "x", "a": 1}]}', Description("python", {"predict": signature})),
    ]
    assert [type(RequestValidator(signature).validate(request)[0]) for request in requests] == [Columns] * 3


ENCODERS = [
    (http_codec.encode_batch, lambda response: b"".join(http_codec.encode_response(response, False))),
    (inference_grpc.encode_batch, lambda response: b"".join(inference_grpc.encode_response(response))),
    (instances.encode_batch, instances.encode_response),
]
OUTPUT_CELLS = USUAL_CELLS | {"INT64": st.integers(0, 9) | st.none(), "FP16": st.sampled_from([0.1, float("inf")])}


@settings(max_examples=200)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.sampled_from(ENCODERS), st.data())
def test_a_batch_is_encoded_as_its_responses_would_be(rows, encoders, data):
    outputs = {}
    for name in "yz"[: data.draw(st.integers(1, 2))]:
        datatype, width = data.draw(st.sampled_from(list(OUTPUT_CELLS))), data.draw(st.sampled_from([(), (2,), (0,)]))
        count = sum(rows) * (width or [1])[0]
        values = data.draw(st.lists(OUTPUT_CELLS[datatype], min_size=count, max_size=count))
        outputs[name] = from_flat(values, datatype, (sum(rows), *width))
    ids = ["", 'nu"ll', "é" * 100][: len(rows)]
    batch, (encode_batch, encode) = BatchResponse("m", "1", outputs, ids, rows), encoders
    for position, id in enumerate(ids):
        response = batch.response_to(position)
        assert response.id == id
        assert batch.encode(encode_batch, position) in (None, encode(response))


@pytest.mark.parametrize("encoder", [encoder for encoder, _ in ENCODERS])
def test_a_batch_of_numbers_is_encoded_in_one_step(encoder):
    batch = BatchResponse("m", "1", {"y": from_flat([1, 2], "INT64", (2,))}, ["first", "second"], [1, 1])
    counted = mock.Mock(wraps=encoder)
    assert all(batch.encode(counted, position) for position in (0, 1))
    assert counted.call_count == 1
