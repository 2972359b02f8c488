"""Properties of the codecs."""

import asyncio
import base64
import contextlib
import json
from unittest import mock

import msgspec
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support.net import Request, infer_message, tensor
from tritonclient.grpc import service_pb2

from fuzz.registry import load
from inferry.core.backend import ModelInfo
from inferry.core.errors import Error, InvalidInput, TooLarge
from inferry.core.request import Response
from inferry.core.signature import Description
from inferry.core.tensors import STORAGE, BadValue, RawTensor, concatenate, split, to_array
from inferry.core.values import cast, from_array, from_flat, from_nested, to_flat
from inferry.net.body import Body
from inferry.net.http1_parsing import ChunkedParser
from inferry.net.limits import BodyMemory
from inferry.protocols.v2 import http_codec
from inferry.wire import inference_grpc, instances, metadata, raw
from inferry.wire import json as wire_json
from inferry.wire.protobuf import extract_field, field_header, message_class

pytestmark = pytest.mark.in_process

NUMERIC = [datatype for datatype in STORAGE if datatype != "BF16"]
shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
numeric = npst.arrays(st.sampled_from([STORAGE[datatype] for datatype in NUMERIC]), shapes)
texts = npst.arrays(object, shapes, elements=st.text().map(str.encode))
blobs = npst.arrays(object, shapes, elements=st.binary())
awkward = st.text('[]{},"\\é\n')
documents = st.recursive(st.none() | st.integers() | awkward, lambda of: st.lists(of) | st.dictionaries(awkward, of))
TARGETS = load()


def as_tensor(array):
    return RawTensor("BYTES", array.shape, list(array.flat)) if array.dtype == object else from_array(array)


def assert_holds(found, array):
    got = to_array(found)
    assert (got.dtype, got.shape, repr(got.tolist())) == (array.dtype, array.shape, repr(array.tolist()))


def cut(data, draw):
    places = sorted(draw(st.lists(st.integers(0, len(data)))))
    return [data[start:stop] for start, stop in zip([0, *places], [*places, len(data)], strict=True)]


@given(st.lists(st.tuples(numeric | texts, st.booleans()), max_size=3), st.text())
def test_an_http_response_reads_back_as_a_request(arrays, label):
    outputs = {str(index): as_tensor(array) for index, (array, _) in enumerate(arrays)}
    binary = {str(index) for index, (_, is_binary) in enumerate(arrays) if is_binary}
    text, *tails = http_codec.encode_response(Response("m", "1", label, outputs), binary)
    text = text.replace(b'"outputs":', b'"inputs":', 1)
    request, _ = http_codec.decode_request(b"".join([text, *tails]), len(text))
    assert (request.id, list(request.inputs)) == (label, list(outputs))
    for found, (array, _) in zip(request.inputs.values(), arrays, strict=True):
        assert_holds(found, array)


@given(st.lists(numeric | blobs, max_size=3), st.text())
@example([np.arange(10_000), np.array([b"a" * 20_000], object)], "large enough to be lifted")
def test_a_grpc_response_reads_back_as_a_request(arrays, label):
    outputs = {str(index): as_tensor(array) for index, array in enumerate(arrays)}
    parts = inference_grpc.encode_response(Response("m", "1", label, outputs))
    parsed = message_class("inference.ModelInferResponse").FromString(b"".join(parts))
    inputs = [tensor(each.name, each.datatype, each.shape) for each in parsed.outputs]
    data = infer_message(parsed.model_name, *inputs, raws=parsed.raw_output_contents, id=parsed.id)
    name, _, request = inference_grpc.decode_request(data)
    assert (name, request.id, list(request.inputs)) == ("m", label, list(outputs))
    for found, array in zip(request.inputs.values(), arrays, strict=True):
        assert_holds(found, array)


@given(numeric.filter(lambda array: array.ndim and np.isfinite(array).all()))
def test_predictions_are_the_nested_lists_of_the_output(array):
    text = instances.encode_response(Response("m", "1", "", {"y": from_array(array)}))
    assert json.loads(text) == {"predictions": array.tolist()}


@given(numeric.filter(np.size))
def test_nested_lists_and_lists_of_arrays_make_the_same_tensor(array):
    datatype = from_array(array).datatype
    assert_holds(from_nested(array.tolist(), datatype), array)
    assert_holds(from_nested([array, array]), np.stack([array, array]))


@given(st.integers(-(2**65), 2**65) | st.floats() | st.booleans(), st.sampled_from(NUMERIC))
def test_a_value_is_kept_rounded_or_refused_but_never_changed(value, datatype):
    dtype = STORAGE[datatype]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            expected = dtype.type(float(value)).item()
        fits = type(value) is not bool and np.isinf(expected) == np.isinf(float(value))
    elif dtype.kind == "b":
        expected, fits = value, type(value) is bool
    else:
        fits = type(value) is not bool and value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        expected = int(value) if fits else None
    with contextlib.nullcontext() if fits else pytest.raises(BadValue, match=r"^expected .*, got .* at element 0$"):
        assert repr(to_flat(from_flat([value], datatype, (1,)))) == repr([expected])


@given(npst.arrays("<f4", 8, elements=st.floats(-(2.0**127), 2.0**127, width=32)))
def test_bf16_rounds_as_ml_dtypes_does(array):
    found = to_array(cast(from_array(array), "BF16"))
    assert found.tobytes() == array.astype(found.dtype).tobytes()


@given(st.lists(st.lists(st.none() | st.integers(-9, 9)), min_size=1))
def test_splitting_undoes_joining_gaps_and_all(columns):
    joined = concatenate([from_flat(column, "INT8", (len(column),)) for column in columns])
    assert [to_flat(part) for part in split(joined, list(map(len, columns)))] == columns


def test_whole_numbers_with_gaps_travel_raw_as_floats_unless_that_would_change_them():
    assert raw.encode("y", from_flat([7, None], "INT64", (2,))) == ("FP64", np.array([7, np.nan]).tobytes())
    with pytest.raises(InvalidInput, match="output 'y' has gaps and large integers"):
        raw.encode("y", from_flat([2**53 + 1, None], "INT64", (2,)))


def measure(value):
    """Its depth, and its values as the scan counts them: one a member, and one for an empty container."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measure(each) for each in (value.values() if isinstance(value, dict) else value)]
    return 1 + max([depth for depth, _ in inner], default=0), max(len(inner), 1) + sum(count for _, count in inner)


@given(documents, st.integers(1, 40), st.sampled_from(["utf-8", "utf-16"]))
@example(["\\", '\\"[', '\\\\"]'], 1, "utf-8")
def test_the_json_scan_agrees_with_a_parse_wherever_its_slices_end(document, size, encoding):
    document = [document]
    depth, count = measure(document)
    data = (json.dumps(document, ensure_ascii=False) + " " * 50).encode(encoding)

    def decode(max_depth, max_values):
        with mock.patch.multiple(wire_json, MAX_DEPTH=max_depth, MAX_VALUES=max_values, _SLICE=size):
            return wire_json.decode(msgspec.json.Decoder(), data)

    assert decode(depth, count) == document
    with pytest.raises(InvalidInput, match="nested too deeply"):
        decode(depth - 1, count)
    with pytest.raises(TooLarge):
        decode(depth, count - 1)


fields = st.one_of(
    st.tuples(st.sampled_from([3, 7, 7, 15]), st.text(max_size=200).map(str.encode)).map(
        lambda field: field_header(field[0], len(field[1])) + field[1]
    ),
    st.sampled_from([b"\x38\x81\x01", b"\x3d1234", b"\x7912345678", b"\xba\x00\x81\x00a"]),
)


@given(st.lists(fields).map(b"".join), st.binary(max_size=3))
def test_lifting_a_field_agrees_with_the_real_parser(data, tail):
    for each in (data, data + tail, data[:-1]):
        try:
            rest, values = extract_field(each, 7)
        except InvalidInput:
            assert each != data  # Only the tail can begin a group.
            continue
        try:
            whole = Request.FromString(each)
        except DecodeError:
            with pytest.raises(DecodeError):
                Request.FromString(rest)
        else:
            joined = Request.FromString(rest)
            assert not (values and joined.raw_input_contents)
            joined.raw_input_contents.extend(map(bytes, values))
            assert joined == whole


def test_a_group_cannot_hide_fields_from_their_count():
    with pytest.raises(InvalidInput, match="holds a group"):
        extract_field(b"\x7b\x3a\x00\x7c" + b"\x2a\x00" * 10, 7)


def test_a_lifted_field_is_not_copied():
    data = infer_message("m", raws=[b"a" * 300, b""])
    rest, values = extract_field(data, 7)
    assert (rest, values, values[0].obj is data) == (infer_message("m"), [b"a" * 300, b""], True)


lines = st.lists(st.sampled_from([b"\r\n", b"\n", b"\r", b"0", b"a"]), max_size=8).map(b"".join)


@given(st.lists(lines.filter(len)), st.sampled_from([b"", b"A: b\r\n"]), lines, st.data())
def test_a_chunked_body_ends_in_the_same_place_however_it_is_cut(chunks, trailers, after, data):
    wire = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n" + trailers + b"\r\n"
    parser, body, rest = ChunkedParser(), b"", b""
    for piece in cut(wire + after, data.draw):
        share, left = (b"", piece) if parser.ended else parser.feed(piece)
        body, rest = body + share, rest + left
    assert (parser.ended, body, rest) == (True, b"".join(chunks), after)


@given(st.lists(st.integers(0, 100_000), max_size=5), st.integers(0, 200_000), st.data())
def test_a_body_reads_the_same_however_it_is_cut_and_gives_its_memory_back(sizes, length, data):
    content = np.random.default_rng(0).bytes(length)
    memory = BodyMemory(lambda size: memoryview(bytearray(size)), 1 << 20)
    body, pieces = Body(memory, None), cut(content, data.draw)

    async def read():
        return [bytes(await body.read(size)) for size in sizes] + [bytes(await body.read_all(length))]

    async def main():
        reader = asyncio.create_task(read())
        for piece in pieces:
            body.feed([piece])
            if data.draw(st.booleans()):
                await asyncio.sleep(0)
        body.end()
        return await reader

    places = np.cumsum([0, *sizes]).tolist()
    assert asyncio.run(main()) == [content[start:stop] for start, stop in zip(places, [*places[1:], None], strict=True)]
    assert memory.used == 0


@pytest.mark.parametrize("name", TARGETS)
def test_each_parser_takes_the_seeds_that_it_is_fuzzed_from(name):
    for seed in TARGETS[name].seeds:
        TARGETS[name].parse(seed)


@pytest.mark.parametrize("name", TARGETS)
@given(st.data())
def test_damaged_input_raises_only_our_own_errors(name, data):
    damaged = bytearray(data.draw(st.sampled_from(TARGETS[name].seeds)))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(damaged)))
        damaged[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    TARGETS[name].run(bytes(damaged))


def test_metadata_that_no_model_could_have_is_refused():
    packed = base64.b64encode(msgspec.msgpack.encode(ModelInfo("1", Description("python", {})))).decode()
    with pytest.raises(Error, match="no method"):
        metadata.read_native({"properties": {"inferry": packed}})
    with pytest.raises(Error, match="breaks the protocol"):
        metadata.read_foreign({"inputs": [{"name": "x", "shape": [float("inf")]}]}, {}, "")


def test_grpc_requests_that_begin_alike_are_each_read_and_checked_for_themselves():
    def read(datatype, values, name="x"):
        tensor = {"name": name, "datatype": datatype, "shape": [2]}
        message = service_pb2.ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=[values])
        inputs = inference_grpc.decode_request(memoryview(message.SerializeToString()))[2].inputs
        return {name: (each.datatype, bytes(each.data)) for name, each in inputs.items()}

    for datatype, values, name in [
        ("INT8", b"ab", "x"),
        ("INT8", b"cd", "x"),
        ("INT8", b"cd", "y"),
        ("BOOL", b"\0\1", "y"),
    ]:
        assert read(datatype, values, name) == {name: (datatype, values)}
    with pytest.raises(InvalidInput, match="each BOOL"):
        read("BOOL", b"\0\2", "y")
