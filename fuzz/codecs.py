"""The parsers that are functions of bytes. What a request decodes to is also checked and encoded again."""

import asyncio
import atexit
import base64
import contextlib
import gzip
import json
import struct
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np

from fuzz.registry import target
from inferry.core.errors import Error, InvalidInput
from inferry.core.request import Response
from inferry.core.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import DATATYPES, BadValue, PackedStrings, RawTensor, for_msgpack, from_bytes
from inferry.core.values import cast, to_flat
from inferry.engine.requests.validation import RequestValidator
from inferry.ipc import channel
from inferry.ipc.messages import Chunk, JoinedResults, WorkResult
from inferry.net import compression
from inferry.protocols.v1 import columns
from inferry.protocols.v2 import http_codec
from inferry.repository.settings_file import read_settings
from inferry.routing.access import Access, Level
from inferry.wire import inference_grpc, instances, json_arrays, protobuf, raw
from inferry.wire import json as wire_json

_loop = asyncio.new_event_loop()
atexit.register(_loop.close)
_Request = protobuf.message_class("inference.ModelInferRequest")
_Response = protobuf.message_class("inference.ModelInferResponse")
_COLUMNS = (
    Field("x", "scalar", "INT32", (-1,), nullable=True),
    Field("y", "category", None, (-1,), nullable=True),
)
_SIGNATURES = [
    Signature("predict", (Field("x"),), (), (Option("k", "int", 1), Option("f", "float", None, nullable=True))),
    Signature("predict", (Field("x", "tensor", "FP16", (-1, 2)),), (), max_batch_size=8),
    Signature("predict", (Field("x", "text", "BYTES", (-1,)),), (), (Option("k", "bytes", b""),)),
    Signature("predict", (Field("x", "json", "BYTES", (-1,), schema={"properties": {"x": {}}}),), ()),
    Signature("predict", _COLUMNS, (), features=Field("input", "features", "FP64", (-1, 2))),
    Signature("predict", (), (), open_inputs=True),
]


def _answer(request):
    """Check the request against each kind of signature, and send its inputs back by each protocol."""
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            RequestValidator(signature).validate(request)
    response = Response("m", "1", request.id, request.inputs)
    json.loads(instances.encode_response(response))
    for binary in (False, True):
        with contextlib.suppress(InvalidInput):
            json.loads(http_codec.encode_response(response, binary)[0])
    with contextlib.suppress(InvalidInput):
        _Response.FromString(b"".join(inference_grpc.encode_response(response)))


def _json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _v2(datatype, shape, **fields):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape, **fields}]
    outputs = [{"name": "x", "parameters": {"binary_data": True}}]
    return _json({"id": "1", "inputs": inputs, "outputs": outputs, "parameters": {"k": 2}})


@target(gzip.compress(b"a" * 3000, mtime=0), zlib.compress(b"hello"))
def decompression(data):
    encoding = b"gzip" if data.startswith(b"\x1f") else b"deflate"
    assert len(_loop.run_until_complete(compression.decompress(data, encoding, 4096))) <= 4096


@target(
    _v2("FP32", [2, 2], data=[[1.5, None], [float("nan"), -1e30]]),
    _v2("BYTES", [2], data=["é", None]),
    _v2("UINT8", [2, 0], data=[]),
    _v2("INT64", [2], data=[2**62, None]),
    _v2("BF16", [], data=1),
    _v2("BOOL", [1], data=[True]),
)
def v2_json(data):
    _answer(http_codec.decode_request(data, None)[0])


@target(
    _v2("FP16", [1, 2], parameters={"binary_data_size": 4}) + b"\n\0<\0<",
    _v2("BYTES", [1], parameters={"binary_data_size": 6}) + b"\n\2\0\0\0hi",
    b"\n\0<\0<",
)
def v2_binary(data):
    head, _, tail = data.partition(b"\n")
    if head:
        _answer(http_codec.decode_request(head + tail, len(head))[0])
    else:
        _answer(http_codec.decode_bare_request(tail, _SIGNATURES[1]))


def _grpc(datatype, shape, raws=(), **fields):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape, **fields}]
    more = {"parameters": {"k": {"int64_param": 2}}, "outputs": [{"name": "x"}]}
    return _Request(model_name="m", id="1", inputs=inputs, raw_input_contents=raws, **more).SerializeToString()


@target(
    _grpc("FP32", [1, 2], [bytes(8)]),
    _grpc("BYTES", [1], [b"\2\0\0\0hi"]),
    _grpc("INT8", [2], contents={"int_contents": [1, -2]}),
    _grpc("BYTES", [1], contents={"bytes_contents": [b"hi"]}),
)
def grpc_request(data):
    rest, lifted = protobuf.extract_field(data, 7)
    whole, joined = protobuf.parse(_Request, data), _Request.FromString(rest)
    joined.raw_input_contents.extend(map(bytes, lifted))
    assert joined.SerializeToString(deterministic=True) == whole.SerializeToString(deterministic=True)
    _answer(inference_grpc.decode_request(data)[2])


@target(b"\x0a\x04\x01\x02" + bytes(8), b"\x0d\x0d\x01\x01\2\0\0\0hi", b"\0\0\2\1\1\0", refusals=(BadValue,))
def raw_tensor(data):
    source, wanted, *shape = data[:4].ljust(4, b"\0")
    datatype, body = DATATYPES[source % len(DATATYPES)], data[4:]
    tensor = from_bytes(datatype, struct.unpack("2b", bytes(shape)), body)
    assert raw.encode("x", tensor) == (datatype, body)
    cast(tensor, DATATYPES[wanted % len(DATATYPES)])


@target(
    _json({"instances": [[1.5, 2], [None, 4]], "parameters": {"k": 2, "f": 1}, "outputs": ["x"], "id": "1"}),
    _json({"instances": [{"x": 1, "y": "a"}, {"x": None, "k": True}]}),
    _json({"instances": ["é", {"b64": "aGk="}]}),
    _json({"inputs": {"x": [[1.5, 2]], "y": [{"b64": "aGk="}]}, "signature_name": "serving_default"}),
    _json({"instances": [{"x": {"x": [1, {}]}}]}),
    '{"instances":[[1,NaN]]}'.encode("utf-16"),
)
def v1_instances(data):
    message = instances.decode(data)
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            request = instances.to_request(message, signature)
            RequestValidator(signature).validate(request)
            json.loads(instances.encode_response(Response("m", "1", "", request.inputs)))


_DESCRIPTIONS = [Description("python", {"predict": signature}) for signature in _SIGNATURES]


@target(
    _json({"instances": [[1.5, 2], [None, 4]], "parameters": {"k": 2}, "outputs": ["x"], "id": "1"}),
    _json({"instances": [{"x": 1, "y": "a"}, {"x": None, "y": None}]}),
    _json({"instances": ["é", None]}),
    refusals=(),
)
def v1_columns(data):
    """The general decoder must give the same tensors for whatever a compiled decoder accepts."""
    for description in _DESCRIPTIONS:
        if (request := columns.decode(data, description)) is not None:
            assert _values(request) == _values(instances.to_request(instances.decode(data), description.main))


@target(_v2("FP32", [1, 2], data=[1.5, None]), _v2("BYTES", [2], data=["a", None]), _v2("UINT8", [1], data=[7]))
def v2_columns(data):
    request, _ = http_codec.decode_request(data, None)
    with mock.patch.object(http_codec, "MAX_COLUMNS_BYTES", -1):
        assert _values(request) == _values(http_codec.decode_request(data, None)[0])


def _values(request):
    return {name: (each.datatype, each.shape, repr(to_flat(each))) for name, each in request.inputs.items()}


def _depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0) if isinstance(value, dict | list) else 0


@target(b'["\\\\","\\"[",{"a":[NaN]}]', b'{"a":[[[[1]]]],"b":"]]"}')
def json_scan(data):
    """The text is wrapped so that its sixth level is one too many."""
    wrap = wire_json.MAX_DEPTH - 5
    value = wire_json.decode(msgspec.json.Decoder(), b"[" * wrap + data + b"]" * wrap + b" " * 16)
    assert _depth(value) <= wire_json.MAX_DEPTH


@target(b"1, -2.5e3,3,40", b"[1,2],[3,4]", b"[[1],[2]], [[3],[4]]", refusals=())
def json_array(data):
    """Whatever it takes, the standard library reads as the same numbers in the same shape."""
    text = b"[%b]" % data
    if b'"' in text or b"}" in text:  # `lift` ends an array before either.
        return
    with mock.patch.object(json_arrays, "_SLICE", 3):
        tensor = json_arrays.read(text, "FP64")
    if tensor is not None:
        assert np.array_equal(np.frombuffer(tensor.data).reshape(tensor.shape), np.array(json.loads(text), float))


_access = Access("127.0.0.1", ["models.example"], {API_KEY_VARIABLE: "api-key", ADMIN_KEY_VARIABLE: "admin-key"})


@target(
    b"Bearer api-key\nlocalhost:8000\nhttp://localhost:8000\ngzip;q=0.5, deflate",
    b"Basic %b\n[::1]:80\nhttps://models.example" % base64.b64encode(b"me:api-key"),
)
def access_headers(data):
    names = (b"authorization", b"host", b"origin", b"accept-encoding")
    headers = dict(zip(names, data.split(b"\n"), strict=False))
    assert compression.negotiate(headers.get(b"accept-encoding", b"")) in (None, b"gzip", b"deflate")
    _access.check(headers, Level.API)
    offered = headers[b"authorization"].split()[-1]
    assert offered.endswith(b"-key") or base64.b64decode(offered).endswith(b"-key")


@target(
    b'workers = 2\ntimeout_s = 1.5\nruntime = "onnx"\n[settings]\na = [1, {b = 2024-01-01}]\nc = 01:02:03\n',
    "max_batch_size = 0\r\nrepeatable = false".encode("utf-16"),
)
def settings_file(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        msgspec.msgpack.encode(read_settings(Path(file.name)))


def _read_channel(pieces):
    reader, messages = channel.Reader(channel.ToFront), []
    # Any of these ends the worker that sent it. The last four are of an attachment or a place that cannot be.
    with contextlib.suppress(
        msgspec.DecodeError, UnicodeDecodeError, MemoryError, ValueError, IndexError, struct.error
    ):
        for piece in pieces:
            messages.extend(msgspec.msgpack.encode(each, enc_hook=for_msgpack) for each in reader.feed(piece))
    return messages


def _frame(message):
    return b"".join(channel.frames(message))


@target(
    _frame(channel.Loaded(Description("python", {"predict": _SIGNATURES[4]}))) * 2,
    _frame(channel.WorkResults([WorkResult(1, {"x": RawTensor("INT8", (1,), b"a")})])),
    _frame(channel.WorkResults([WorkResult(1, {"x": RawTensor("BYTES", (1,), PackedStrings(b"\x91\xc4\x01a", 1))})])),
    _frame(JoinedResults([1, 2], [1, 1], {"x": RawTensor("INT8", (2,), b"ab")})),
    _frame(Chunk(1, {"x": RawTensor("INT8", (9,), channel.Attachment(b"123456789"))})),
    refusals=(),
)
def worker_channel(data):
    assert _read_channel([data]) == _read_channel(data[start : start + 7] for start in range(0, len(data), 7))
