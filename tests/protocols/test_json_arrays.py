"""Large JSON arrays, which are read straight into tensors, give the same results as the general decoder."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferry
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import DATATYPES
from inferry.protocols.v2 import http_codec
from inferry.wire import instances, json_arrays

pytestmark = pytest.mark.in_process

PLAIN = st.one_of(st.integers(0, 100), st.integers(-(2**65), 2**65), st.floats(width=32), st.floats())
LEAVES = st.one_of(PLAIN, PLAIN, PLAIN, st.sampled_from([None, True, "7", [], {}, 255, 256, 1.0, 65504, 65520, -0.0]))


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

    with mock.patch.object(http_codec, "MAX_COLUMNS_BYTES", 0):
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
