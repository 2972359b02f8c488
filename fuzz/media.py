"""Forms, media and URLs, the generate routes, and the answers that a client or a download reads."""

import asyncio
import atexit
import base64
import contextlib
import ipaddress
import json
import re
import socket
from unittest import mock

from fuzz.registry import target
from inferry.client import http_codec, transport
from inferry.client.http_response import ResponseParser
from inferry.core.backend import ModelInfo
from inferry.core.binding import bind
from inferry.core.errors import Error
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import RawTensor, to_array
from inferry.engine.requests import media
from inferry.engine.requests.validation import RequestValidator
from inferry.net import fetch
from inferry.protocols.v2 import generate_codec
from inferry.wire import client_grpc, forms, metadata, protobuf

_loop = asyncio.new_event_loop()
atexit.register(_loop.close)
_OPTIONS = (Option("k", "int", 1), Option("s", "str", ""), Option("b", "bytes", b""), Option("f", "float", 0.0))
_FIELDS = (
    Field("x", "image", "BYTES", (-1,), optional=True, nullable=True),
    Field("x", "text", "BYTES", (-1,)),
    Field("x", "json", "BYTES", (-1,), schema={}),
    Field("x", "scalar", "INT64", (-1,), nullable=True),
    Field("x", "tensor", "FP32", (-1, 2)),
    Field("x"),
)
_SIGNATURES = [
    *(Signature("predict", (field,), (field,), _OPTIONS) for field in _FIELDS),
    Signature("predict", (), (), open_inputs=True),
]


def _json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _form(**parts):
    head = '--e\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    body = b"".join(head.format(name).encode() + value + b"\r\n" for name, value in parts.items())
    return b"multipart/form-data; boundary=e\nk=2\n" + body + b"--e--\r\n"


@target(
    _form(x=b"[[1,2.5]]", s=b"a", b=b"\xff"),
    _form(x=b"\x89PNG", f=b"NaN").replace(b'name="f"', b"name*=utf-8''%66"),
    b"image/png\ns=%C3%A9&timeout=5\n\x89PNG",
)
def upload(data):
    content_type, query, body = [*data.split(b"\n", 2), b"", b""][:3]
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            if (request := forms.upload(body, content_type, query, signature)) is not None:
                RequestValidator(signature).validate(request)


@target(b'x=1&x=&k=2&s="a"', b'x={"a":[1]}&f=1e3&b=\xff', b"x=[1,2]&x=[3,4]&y=True", b'x="\\u00e9"')
def form_values(data):
    pairs = [(name.decode("latin-1"), value) for name, _, value in (pair.partition(b"=") for pair in data.split(b"&"))]
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            inputs, parameters = forms.read_values(pairs, signature)
            RequestValidator(signature).validate(Request(bind(signature, inputs), parameters))


@target(b"iVBO\nRw==", b"data:image/png;base64,iVBORw%3D%3D", b"data:,%89PNG", b" https://a.test/b", b"P5 1 1 255 a")
def media_value(data):
    """Also, whatever the bytes, their base64 decodes to them."""
    encoded = [base64.b64encode(data), b"data:;base64," + base64.urlsafe_b64encode(data)]
    for values in encoded, [data]:
        decoded, urls = media.decode({"x": RawTensor("BYTES", (len(values),), values)}, ["x"])
        assert values is not encoded or (decoded["x"].data, urls) == ([data, data], [])


class _Connected(Exception):
    pass


async def _resolve(host, port):
    """Every name is private, and an address is itself. Neither this nor `_get` touches the network."""
    assert re.fullmatch(r"[\w.:-]+", host, re.ASCII)
    with contextlib.suppress(ValueError):
        return [(socket.AF_INET, (str(ipaddress.ip_address(host)), port))]
    return [(socket.AF_INET, ("10.0.0.1", port))]


def _get(addresses, host, parts):
    [(_, (address, port))] = addresses
    named = (host, port) == ("one.test", 81) or host.endswith(".many.test")
    assert named or ipaddress.ip_address(address).is_global
    raise _Connected


@target(
    b"http://one.test:81/a?b#c", b"http://a.many.test./", b"http://[2606:2800::1]:8/", "http://é.many.test".encode()
)
def url_rules(data):
    text = data.decode(errors="replace")
    with contextlib.suppress(Error):
        fetch.UrlFetcher([text], 1)

    async def download():
        with fetch.UrlFetcher(["*", "one.test:81", "*.many.test"], 1, resolver=_resolve)(1) as get:
            await get(text)

    with mock.patch.object(fetch, "_get", _get), contextlib.suppress(_Connected):
        _loop.run_until_complete(download())


@target(
    _json({"x": [1, 2.5], "id": "1", "parameters": {"k": 2, "s": "a"}}),
    _json({"x": {"b64": "aGk="}, "b": "a", "timeout": 5}),
    _json({"x": None, "y": ["é\n", None]}),
)
def generate_json(data):
    keys = generate_codec.decode(data)
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            request = generate_codec.to_request(keys, signature)
            response = Response("m", "1", request.id, request.inputs)
            encoded = generate_codec.encode(response)
            assert b"\n" not in encoded
            json.loads(encoded)
            RequestValidator(signature).validate(request)
            generate_codec.join([response, response])


def _read_response(pieces):
    parser = ResponseParser()
    for piece in [*pieces, b""]:
        if not parser.complete:
            parser.feed(piece)
    return parser.status, parser.headers, b"".join(parser.chunks)


@target(
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nA: b\r\n\r\n",
    b"HTTP/1.0 302 Found\r\nLocation: /a\r\n\r\nhi",
)
def http_response(data):
    assert _read_response([data]) == _read_response(data[start : start + 7] for start in range(0, len(data), 7))


def _use(response):
    for tensor in response.outputs.values() if response else ():
        assert to_array(tensor).shape == tensor.shape


def _output(datatype, shape, **fields):
    return {"model_name": "m", "id": "1", "outputs": [{"name": "x", "datatype": datatype, "shape": shape, **fields}]}


@target(
    _json(_output("FP32", [1, 2], data=[[1.5, float("nan")]])),
    _json(_output("BYTES", [2], data=["a", None], parameters={"inferry_content": "text"})),
    _json(_output("INT8", [2], parameters={"binary_data_size": 2, "inferry_missing": "1"})) + b"\n\1\0",
)
def client_json(data):
    head, binary, tail = data.partition(b"\n")
    _use(http_codec.decode_response(head + tail, b"%d" % len(head) if binary else None))


@target(_json({"model_name": "m", "model_version": "1", "x": [1, 2]}), _json({"x": "a"}), _json({"error": "a"}))
def client_event(data):
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            _use(http_codec.decode_event(data, Request({}), signature))


def _streamed(datatype, shape, raws=(), **fields):
    response = {**_output(datatype, shape, **fields), "raw_output_contents": raws}
    return protobuf.message_class("inference.ModelStreamInferResponse")(infer_response=response).SerializeToString()


@target(
    _streamed("FP32", [1, 2], [bytes(8)]),
    _streamed("BYTES", [1], [b"\2\0\0\0hi"], parameters={"inferry_missing": {"string_param": "0"}}),
    _streamed("INT8", [2], contents={"int_contents": [1, -2]}),
)
def client_protobuf(data):
    with contextlib.suppress(Error):
        _use(client_grpc.decode_response(data[2:]))  # Without the tag and length of the message that holds it.
    _use(transport.read_stream_message(data))


_SERVED = ModelInfo("1", Description("python", {"predict": _SIGNATURES[0]}))
_CONFIG = {
    "input": [{"name": "x", "optional": True}],
    "max_batch_size": 8,
    "model_transaction_policy": {"decoupled": 1},
}


@target(
    _json({**metadata.of_model("m", _SERVED, ["1"], whole=False), **_CONFIG}),
    _json({"inputs": [{"name": "x", "shape": [1e308, "2"]}], "properties": {"inferry": None}}),
)
def other_metadata(data):
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return
    if isinstance(message, dict):
        str((metadata.read_native(message) or metadata.read_foreign(message, message, "")).description.main)


@target(base64.b64decode(metadata.of_model("m", _SERVED, ["1"], whole=True)["properties"]["inferry"]))
def own_metadata(data):
    str(metadata.read_native({"properties": {"inferry": base64.b64encode(data)}}).description.main)
