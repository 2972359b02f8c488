"""The short ways through large JSON arrays and through repeated requests give just what the usual way does."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.net import infer_message

import inferry
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import DATATYPES, ITEM_SIZES
from inferry.engine.requests.validation import RequestValidator
from inferry.protocols.v2 import http_codec
from inferry.wire import inference_grpc, instances, json_arrays

pytestmark = pytest.mark.in_process

PLAIN = st.one_of(st.integers(0, 100), st.integers(-(2**65), 2**65), st.floats(width=32), st.floats())
LEAVES = st.one_of(PLAIN, PLAIN, PLAIN, st.sampled_from([None, True, "7", [], {}, 255, 256, 1.0, 65504, 65520, -0.0]))

TENSOR = '"name": "x", "datatype": "TYPE", "shape": [3]'
DECOYS = [
    '{"inputs": [{' + TENSOR + ', "data": DATA}], "outputs": [{"name": "y"}]}',
    '{"parameters": {"data": DATA}, "inputs": [{' + TENSOR + ', "data": [1, 2, 3]}]}',
    '{"parameters": {"data": DATA}, "inputs": [{' + TENSOR + ', "d\\u0061ta": [1, 2, 3]}]}',
    '{"inputs": [{' + TENSOR + ', "data": [DATA]}]}',
]


@st.composite
def arrays(draw):
    """Its shape, and its text: mostly even and of one kind of number, and now and then not."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    leaves = draw(st.sampled_from([st.integers(0, 100), st.floats(-1e3, 1e3), LEAVES]))

    def nested(sizes):
        size = sizes and sizes[0] + (draw(st.integers(0, 40)) == 20)
        return [nested(sizes[1:]) for _ in range(size)] if sizes else draw(leaves)

    value = nested([int(np.prod(shape))] if draw(st.booleans()) else shape)
    return shape, json.dumps(value, indent=draw(st.sampled_from([None, 1])))


def outcome(read, large):
    with mock.patch.multiple(json_arrays, LARGE=large, _SLICE=3):
        try:
            return repr(read())
        except inferry.Error as error:
            return f"{type(error).__name__}: {error}"


@settings(max_examples=600)
@given(arrays(), st.sampled_from(DATATYPES), st.sampled_from(["", ', "parameters": {"data": [1, 2]}', ', "id": 5']))
def test_a_tensor_reads_the_same_either_way(array, datatype, more):
    shape, text = array
    body = f'{{"inputs": [{{"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {text}}}]{more}}}'.encode()

    def read():
        return http_codec.decode_request(body, None)

    assert outcome(read, 1) == outcome(read, 10**9)


@pytest.mark.parametrize("size", range(6))
def test_an_array_that_is_parsed_in_slices_is_taken_only_if_it_is_json_as_a_whole(size):
    with mock.patch.object(json_arrays, "_SLICE", size):
        assert json_arrays.read(b"[1, 22 ,3,44]", "UINT8").data == bytes([1, 22, 3, 44])
        for text in (b"[1,2,]", b"[1,2, ]", b"[,1,2]", b"[1,,2]", b"[1, ,2]", b"[1],2]", b"[1,2 3]", b"[1,2]]"):
            assert json_arrays.read(text, "UINT8") is None, text


@pytest.mark.parametrize("size", range(8))
def test_a_nested_array_is_taken_only_if_every_number_is_inside_its_brackets(size):
    with mock.patch.object(json_arrays, "_SLICE", size):
        tensor = json_arrays.read(b"[ [1, 22] ,[3,44 ]]", "UINT8")
        assert (tensor.shape, tensor.data) == ((2, 2), bytes([1, 22, 3, 44]))
        for text in (b"[[1,]2,[3,4]]", b"[[1,2],3[,4]]", b"[1[],[2]]", b"[[1]2,[3]]", b"[[],[1]]", b"[[1],[2,3]]"):
            assert json_arrays.read(text, "UINT8") is None, text


@pytest.mark.parametrize("nested", [False, True])
def test_null_nan_and_the_infinities_do_not_cost_a_large_array_its_short_way(nested):
    def read(items, datatype):
        return json_arrays.read(b"[[%b]]" % items if nested else b"[%b]" % items, datatype)

    floats = read(b"null, 1.5,NaN,-Infinity,Infinity", "FP16")
    np.testing.assert_array_equal(np.frombuffer(floats.data, "f2"), [np.nan, 1.5, np.nan, -np.inf, np.inf])
    whole = read(b"7,null,9", "UINT8")
    assert (whole.data, whole.missing) == (bytes([7, 0, 9]), [1])
    for items in (b"1,-null", b"1,null1", b"1,nul", b"1,--Infinity", b"1,null,%d" % json_arrays._RARE):
        assert read(items, "FP64") is None, items


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_a_large_array_takes_integers_up_to_the_limits_of_its_datatype(dtype):
    limits = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
    assert np.frombuffer(json_arrays.read(json.dumps(limits).encode(), dtype.upper()).data, dtype).tolist() == limits
    for value in (limits[0] - 1, limits[1] + 1):
        assert json_arrays.read(b"[%d]" % value, dtype.upper()) is None


@settings(max_examples=400)
@given(st.lists(LEAVES, min_size=2, max_size=4), st.sampled_from(DATATYPES), st.sampled_from(DECOYS))
def test_a_request_that_repeats_another_but_for_its_numbers_reads_as_if_it_came_first(values, datatype, form):
    def read(data):
        body = form.replace("TYPE", datatype).replace("DATA", json.dumps(data)).encode()
        return outcome(lambda: http_codec.decode_request(body, None), json_arrays.LARGE)

    http_codec._FRAMES.clear()
    first = read(values)
    http_codec._FRAMES.clear()
    read([1, 2, 3])
    assert read(values) == first


def after_another(read, memory, usual, values):
    """How `values` read in a first request, and in one that follows a request with the `usual` ones."""

    def described(data):
        try:
            request, *rest = read(data)
        except inferry.Error as error:
            return str(error)
        for tensor in request.inputs.values():
            tensor.data = tensor.data if tensor.datatype == "BYTES" else bytes(tensor.data)
        return request, rest

    memory.clear()
    first = described(values)
    memory.clear()
    described(usual)
    return first, described(values)


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("notes", [{}, {"inferry_missing": "1"}])
@pytest.mark.parametrize("more", [{}, {"id": "7"}, {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}])
@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_a_binary_request_that_repeats_another_reads_as_if_it_came_first(datatype, notes, more, excess):
    size = 2 * ITEM_SIZES.get(datatype, 4)
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "parameters": {"binary_data_size": size, **notes}}
    head = json.dumps({"inputs": [tensor], **more}).encode()

    def read(data):
        return http_codec.decode_request(head + data, len(head))

    first, again = after_another(read, http_codec._FRAMES, bytes(size), b"\2" * (size + excess))
    assert again == first


@pytest.mark.parametrize("datatype", DATATYPES)
@pytest.mark.parametrize("count", [2, 20_000])
@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_a_grpc_request_that_repeats_another_reads_as_if_it_came_first(datatype, count, excess):
    size = count * ITEM_SIZES.get(datatype, 4)

    def read(data):
        message = infer_message("m", {"name": "x", "datatype": datatype, "shape": [count]}, raws=[data])
        return inference_grpc.decode_request(memoryview(message))[::-1]

    first, again = after_another(read, inference_grpc._OPENINGS, bytes(size), b"\2" * (size + excess))
    assert again == first


CELLS = st.one_of(LEAVES, st.sampled_from(["", "é", False, 1e18, 1e39, 2**63]))


@settings(max_examples=400)
@given(CELLS, st.sampled_from(DATATYPES), st.sampled_from([[1], [1, 1]]))
def test_a_tensor_of_one_cell_reads_the_same_either_way(cell, datatype, shape):
    body = json.dumps(
        {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": [cell]} for name in "xy"]}
    )

    def read():
        return outcome(lambda: http_codec.decode_request(body.encode(), None), json_arrays.LARGE)

    with mock.patch.object(http_codec, "_ONE_CELL", ()):
        usual = read()
    assert read() == usual


@settings(max_examples=300)
@given(st.lists(st.tuples(CELLS, st.sampled_from(["a", "", None])), min_size=2, max_size=2), st.sampled_from(DATATYPES))
def test_a_row_of_a_table_is_checked_after_another_as_if_it_came_first(rows, datatype):
    fields = Field("x", "scalar", "FP64", (-1,), nullable=True), Field("y", "category", "BYTES", (-1,), nullable=True)
    signature = Signature("predict", fields, (), max_batch_size=8, tabular=True)

    def check(checker, number, text):
        cells = ("x", datatype, number), ("y", "BYTES", text)
        tensors = [{"name": name, "datatype": kind, "shape": [1, 1], "data": [cell]} for name, kind, cell in cells]
        body = json.dumps({"inputs": tensors}).encode()

        def read():
            request, _ = http_codec.decode_request(body, None)
            request.size = len(body)
            inputs, form = checker.validate(request)
            return form.rows, {name: (each.datatype, each.data, each.missing) for name, each in inputs.items()}

        return outcome(read, json_arrays.LARGE)

    used = RequestValidator(signature)
    check(used, *rows[0])
    assert check(used, *rows[1]) == check(RequestValidator(signature), *rows[1])


def test_an_odd_request_does_not_change_how_the_next_is_read():
    opening = b'{"inputs":[{"name":"x","shape":[1],"datatype":"FP64","data":'
    http_codec.decode_request(opening + b'5,"name":"other","shape":[1]}]}', None)
    assert list(http_codec.decode_request(opening + b"[7]}]}", None)[0].inputs) == ["x"]


@settings(max_examples=400)
@given(arrays(), st.sampled_from([None, *DATATYPES]), st.sampled_from([None, (-1, 1), (-1, 2), (-1, -1, 3)]))
def test_instances_read_the_same_either_way(array, datatype, shape):
    signature = Signature("predict", (Field("x", "tensor", datatype, shape),), ())
    body = f'{{"outputs": ["y"], "instances": {array[1]}, "id": "7"}}'.encode()

    def read():
        large = instances.decode_large(body, Description("python", {"predict": signature}))
        return large or instances.to_request(instances.decode(body), signature)

    assert outcome(read, 1) == outcome(read, 10**9)


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_tensor_is_read_with_no_list_of_its_numbers(nested):
    image = np.random.default_rng(0).random((2, 40, 30), np.float32)
    tensor = {
        "name": "x",
        "datatype": "FP32",
        "shape": image.shape,
        "data": (image if nested else image.ravel()).tolist(),
    }
    description = Description("python", {"predict": Signature("predict", (Field("x", "tensor", "FP32"),), ())})
    with mock.patch.object(http_codec, "from_flat", side_effect=AssertionError):
        request, _ = http_codec.decode_request(json.dumps({"inputs": [tensor]}).encode(), None)
    rows = instances.decode_large(json.dumps({"instances": image.tolist()}).encode(), description)
    for read in (request.inputs["x"], rows.inputs["x"]):
        assert (read.shape, read.data) == (image.shape, image.tobytes())
