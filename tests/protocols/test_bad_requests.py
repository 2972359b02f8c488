"""A caller's mistake is a 4xx that names the input, what was expected and what came. And the forms of `/v1`."""

import gzip
import json
import struct

import pytest
from support.net import INFER, MODELS, channel, failure, infer_message, tensor
from support.server import FRONTS, serve, write_files

MORE_MODELS = {
    "flip.py": """
        def predict(blob: bytes) -> bytes:
            return blob[::-1]
    """,
    "half.py": """
        def predict(x: float) -> float:
            return x / 2
    """,
    "chat.py": """
        from typing import TypedDict

        class Message(TypedDict):
            role: str
            text: str

        def predict(message: Message) -> list[Message]:
            return [message, {"role": "model", "text": "hi"}]
    """,
}
GOOD = tensor(data=[1, 2])
JSON_SIZE = "Inference-Header-Content-Length"
only_listener = pytest.mark.parametrize("server", ["listener"], indirect=True)


@pytest.fixture(scope="module", params=FRONTS)
def server(request, tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), MODELS | MORE_MODELS), front=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def infer(server):
    with channel(server.grpc) as calls:
        yield calls.unary_unary(INFER)


def assert_refused(reply, words, status=400):
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json"), reply.body
    assert words in reply.error


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "why"),
    [
        ("UINT8", [2], [1, 300], "expected a value in the range of UINT8, got 300 at element 1"),
        ("UINT64", [1], [-1], "expected a value in the range of UINT64, got -1 at element 0"),
        ("INT64", [1], [2**63], f"expected a value in the range of INT64, got {2**63} at element 0"),
        ("FP16", [1], [70000], "expected a value in the range of FP16, got 70000 at element 0"),
        ("FP32", [1], [1e39], "expected a value in the range of FP32, got 1e+39 at element 0"),
        ("FP64", [1], [10**400], "expected a value in the range of FP64, got a huge integer at element 0"),
        ("BF16", [1], [1e39], "expected a value in the range of BF16, got 1e+39 at element 0"),
        ("INT32", [1], [1.5], "expected a whole number (INT32), got 1.5 at element 0"),
        ("INT32", [1], [float("nan")], "expected a whole number (INT32), got nan at element 0"),
        ("INT32", [1], [True], "expected a whole number (INT32), got True at element 0"),
        ("INT32", [2], [1, None], "expected a value, got null at element 1"),
        ("FP32", [1], ["7"], "expected a number (FP32), got '7' at element 0"),
        ("FP32", [2], [1, [2]], "expected a number (FP32), got a list at element 1"),
        ("FP32", [1], {"a": 1}, "expected a number (FP32), got an object at element 0"),
        ("BOOL", [1], [1], "expected true or false, got 1 at element 0"),
        ("BYTES", [1], [7], "expected a string, got 7 at element 0"),
        ("FP32", [2, 2], [1, 2, 3], "expected 4 values for shape [2, 2], got 3"),
        ("FP32", [2, 2], [[1, 2], [3]], "expected lists of equal length, got a list of 2 and then a list of 1"),
        ("FP32", [1, 2], [[1], [2]], "expected data of shape [1, 2], got lists nested as [2, 1]"),
        ("FP32", [-1], [1], "expected no negative dimension, got shape [-1]"),
        ("fp32", [1], [1], "unknown datatype 'fp32'; did you mean 'FP32'?"),
    ],
)
def test_a_json_value_is_never_wrapped_truncated_or_guessed(server, datatype, shape, data, why):
    reply = server.post("/v2/models/echo/infer", {"inputs": [tensor("x", datatype, shape, data=data)]})
    assert (reply.status, reply.error) == (400, f"input 'x': {why}")


@pytest.fixture(params=["http", "grpc"])
def refusal(request, server, infer):
    """Why a request of (tensor, bytes) pairs is invalid."""

    def over_http(name, pairs, outputs=()):
        inputs = [{**entry, "parameters": {"binary_data_size": len(data)}} for entry, data in pairs]
        text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
        body = text + b"".join(data for _, data in pairs)
        reply = server.post(f"/v2/models/{name}/infer", body, {JSON_SIZE: len(text)})
        assert reply.status == 400
        return reply.error

    def over_grpc(name, pairs, outputs=()):
        message = infer_message(name, *(entry for entry, _ in pairs), raws=[data for _, data in pairs])
        status, why = failure(infer, message + infer_message("", outputs=outputs))
        assert status == "INVALID_ARGUMENT"
        return why

    return over_http if request.param == "http" else over_grpc


TEXT = (tensor("text", "BYTES", [1]), b"\1\0\0\0a")
COUNT = (tensor("count", "INT64", [1]), bytes(8))


@pytest.mark.parametrize(
    ("name", "pairs", "why"),
    [
        ("echo", [(tensor(), bytes(7))], "'x': input byte size mismatch: expected 8 bytes for FP32[1, 2], got 7"),
        ("echo", [(tensor(), bytes(50_000))], "expected 8 bytes for FP32[1, 2], got 50000"),
        ("echo", [(tensor("x", "BOOL"), b"\1\2")], "input 'x': expected each BOOL as the byte 0 or 1, got 2"),
        ("echo", [(tensor("x", "BYTES"), b"\xff" * 9)], "expected 2 strings, but the bytes end in string 0"),
        ("echo", [(tensor("x", "BYTES"), bytes(9))], "expected 2 strings, got 1 more bytes"),
        ("echo", [(tensor(), bytes(8))] * 2, "input 'x': expected it once, got it twice"),
        ("scale", [], "missing input 'x' (x: FP32[-1, 2]); got none"),
        ("scale", [(tensor("X"), bytes(8))], "unexpected inference input 'X'; did you mean 'x'?"),
        ("scale", [(tensor("x", "FP64"), bytes(16))], "input 'x': expected datatype FP32, got FP64"),
        ("scale", [(tensor(shape=[2]), bytes(8))], "unexpected shape for input 'x': expected [-1, 2], got [2]"),
        ("words", [(TEXT[0], b"\1\0\0\0\xff"), COUNT], "input 'text': expected UTF-8 text, got b'\\xff' at element 0"),
        ("words", [TEXT, (tensor("count", "INT8", [2]), b"12")], "input 'count': expected 1 rows, as in 'text', got 2"),
        ("words", [TEXT, (tensor("count", "FP32", [1]), struct.pack("<f", 1.5))], "'count': expected a whole number"),
        ("chat", [(tensor("message", "BYTES", [1]), b"\2\0\0\0{}")], "input 'message': Object missing required field"),
    ],
)
def test_a_raw_tensor_must_fit_its_shape_and_the_signature(refusal, name, pairs, why):
    assert why in refusal(name, pairs)


def test_an_unknown_output_is_named(refusal):
    assert refusal("words", [TEXT, COUNT], [{"name": "lout"}]).endswith("output 'lout'; did you mean 'loud'?")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (b"", "not valid JSON: Expecting value: line 1 column 1 (char 0), got its end"),
        (b"```json\n{}", "line 1 column 1 (char 0), got '```json"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"inputs": []} x', "not valid JSON"),
        (b'{"id": "\xff", "inputs": []}', "not valid JSON"),
        (b'{"id": "\\ud800", "inputs": []}', "not valid JSON"),
        (b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1e999, NaN]}]}', "out of range"),
        (b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [NaN, 1e999]}]}', "out of range"),
        ([], "Expected `object`, got `array`"),
        ({"instances": [[1, 2]]}, "missing required field `inputs`"),
        ({"inputs": [tensor(shape=["1"])]}, "Expected `int`, got `str` - at `$.inputs[0].shape[0]`"),
        ({"inputs": [tensor()]}, "input 'x': expected data or binary_data_size, got neither"),
        ({"inputs": [{**GOOD, "parameters": {"binary_data_size": 8}}]}, "got both"),
        ({"inputs": [tensor(parameters={"binary_data_size": 8})]}, "'x': binary_data_size is 8, but 0 bytes are left"),
        ({"inputs": [tensor(parameters={"binary_data_size": "8"})]}, "'x': binary_data_size is '8'"),
        ({"inputs": [GOOD], "parameters": {"binary_data_output": 1}}, "expected true or false, got 1"),
        ({"inputs": [GOOD], "parameters": {"factr": 1}}, "unknown parameter 'factr'; did you mean 'factor'?"),
        ({"inputs": [GOOD], "parameters": {"factor": [1]}}, "option 'factor': expected float, got a list"),
        ({"inputs": [GOOD], "parameters": {"timeout": "soon"}}, "'timeout'"),
        ({"inputs": [GOOD], "parameters": {"method": []}}, "expected 'predict'"),
    ],
)
def test_a_malformed_v2_body_is_told_where(server, body, why):
    assert_refused(server.post("/v2/models/scale/infer", body), why)


@pytest.mark.parametrize(
    ("body", "headers", "status", "why"),
    [
        (b"{}", {JSON_SIZE: "two"}, 400, "expected a number, got 'two'"),
        (b"{}", {JSON_SIZE: "3"}, 400, "is 3, but the body has 2 bytes"),
        (b'{"inputs":[]}abc', {JSON_SIZE: "13"}, 400, "3 bytes after its last binary input"),
        (bytes(9), {JSON_SIZE: "0"}, 400, "input 'x': input byte size mismatch"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(b"{}", mtime=0)[:-1], {"Content-Encoding": "gzip"}, 400, "is cut short"),
        (gzip.compress(b"{}", mtime=0) + b"x", {"Content-Encoding": "gzip"}, 400, "has bytes after its end"),
        (b"{}", {"Content-Encoding": "br"}, 501, "'br' is not supported; use gzip or deflate"),
    ],
)
def test_a_body_must_be_what_its_headers_say(server, body, headers, status, why):
    assert_refused(server.post("/v2/models/scale/infer", body, headers), why, status)


def test_a_mistake_in_an_extension_is_not_ignored(server, infer):
    outputs = [{"name": "output", "parameters": {"classification": -2}}]
    assert_refused(server.post("/v2/models/scale/infer", {"inputs": [GOOD], "outputs": outputs}), "classification", 400)
    shared = tensor(parameters={"shared_memory_region": {"string_param": "a"}})
    code, message = failure(infer, infer_message("scale", shared))
    assert (code, "with a byte size" in message) == ("INVALID_ARGUMENT", True)


def test_bytes_that_json_cannot_carry_are_refused_with_the_way_out(server):
    text = json.dumps({"inputs": [tensor("x", "BYTES", [1], parameters={"binary_data_size": 5})]}).encode()
    reply = server.post("/v2/models/echo/infer", text + b"\1\0\0\0\xff", {JSON_SIZE: len(text)})
    assert_refused(reply, "output 'output' is not UTF-8 text; ask for it with binary_data: true")


@pytest.mark.parametrize(
    ("entry", "raws", "why"),
    [
        (
            tensor(contents={"fp32_contents": [1]}),
            [],
            "'x': expected 2 values in fp32_contents for shape [1, 2], got 1",
        ),
        (tensor(contents={"fp64_contents": [1, 2]}), [], "got 0 and 2 in fp64_contents"),
        (tensor("x", "INT8", contents={"int_contents": [1, 300]}), [], "range of INT8, got 300 at element 1"),
        (tensor("x", "FP16"), [], "input 'x': expected FP16 in raw_input_contents"),
        (tensor(contents={"fp32_contents": [1, 2]}), [bytes(8)], "contents or raw_input_contents, got both"),
        (tensor(), [bytes(8)] * 2, "expected 1 raw_input_contents, one an input, got 2"),
    ],
)
@only_listener
def test_grpc_contents_must_fit_their_tensor(infer, entry, raws, why):
    status, message = failure(infer, infer_message("echo", entry, raws=raws))
    assert status == "INVALID_ARGUMENT"
    assert why in message


@pytest.mark.parametrize("data", [b"\xff", b"\x0a\x01\xff", b"\x3a\xff\xff\x7f" + bytes(20_000)], ids=len)
@only_listener
def test_bytes_that_are_no_message_are_invalid(infer, data):
    assert failure(infer, data) == ("INVALID_ARGUMENT", "the message is not a valid inference.ModelInferRequest")


@pytest.mark.parametrize(
    ("method", "path", "status", "why"),
    [
        ("POST", "/v1/models/absent:predict", 404, "Request for unknown model: 'absent' is not found"),
        ("POST", "/v2/models/scale/versions/2/infer", 404, "'scale' version 2 is not found"),
        ("GET", "/v2/models/..%2F..%2Fscale", 404, "'../../scale' is not found"),
        ("GET", "/v2/models/%ff%00", 404, "is not found"),
        ("GET", "/v3", 404, "there is no route '/v3'"),
        ("GET", "/v2/models/scale/infer", 405, "this route takes POST, not 'GET'"),
        ("GET", "/v1/models/scale:predict", 405, "this route takes POST, not 'GET'"),
    ],
)
def test_what_is_not_there_is_named(server, method, path, status, why):
    assert_refused(server.request(method, path), why, status)


@pytest.mark.parametrize(
    ("name", "body", "predictions"),
    [
        ("scale", {"instances": [[1, 2], [3, 4.5]]}, [[2, 4], [6, 9]]),
        ("scale", {"instances": [{"x": [1, 2]}], "parameters": {"factor": 3}}, [[3, 6]]),
        ("scale", {"instances": [{"x": [1, 2], "factor": 3}], "signature_name": "serving_default"}, [[3, 6]]),
        ("scale", {"instances": [[None, float("inf")], [float("nan"), 1]]}, [[None, None], [None, 2]]),
        ("scale", {"instances": [[1, 2]], "parameters": None, "outputs": None, "id": None}, [[2, 4]]),
        ("echo", {"instances": [1, 2**62]}, [1, 2**62]),
        ("echo", {"instances": [[], []]}, [[], []]),
        ("echo", {"instances": [["é\0"], ["null"]]}, [["é\0"], ["null"]]),
        ("words", {"instances": [{"count": 2, "text": "é"}]}, [{"loud": "ÉÉ", "size": 1}]),
        ("words", {"instances": [{"count": 2.0, "text": "é"}], "outputs": ["loud"]}, ["ÉÉ"]),
        ("flip", {"instances": [{"b64": "/wA="}, "ab"]}, [{"b64": "AP8="}, {"b64": "YmE="}]),
        ("flip", {"instances": [{"blob": {"b64": "/w\r\nA=\n"}}, {"blob": {"b64": "_wA"}}]}, [{"b64": "AP8="}] * 2),
        *(
            ("chat", {"instances": [row]}, [[{"role": "user", "text": "?"}, {"role": "model", "text": "hi"}]])
            for row in ({"role": "user", "text": "?"}, {"message": {"role": "user", "text": "?"}})
        ),
    ],
)
def test_v1_takes_rows_in_each_form_and_writes_strict_json(server, name, body, predictions):
    reply = server.post(f"/v1/models/{name}:predict", body)
    assert json.loads(reply.body, parse_constant=pytest.fail) == {"predictions": predictions}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_v1_reads_json_however_it_was_saved_and_labelled(server, encoding):
    texts = ["é", "≛≛" * 300]  # In UTF-16, the second is made of the bytes of `["`.
    body = json.dumps({"instances": texts}, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.post("/v1/models/echo/versions/1%3Apredict?a=b", body, headers).json == {"predictions": texts}


@pytest.mark.parametrize(
    ("name", "instances", "why"),
    [
        ("scale", [], "expected at least one instance, got none"),
        ("scale", {"x": [1, 2]}, "Expected `array`, got `object` - at `$.instances`"),
        ("scale", [1, 2], "unexpected shape for input 'x': expected [-1, 2], got [2]"),
        ("scale", [[1, 2], [3]], "input 'x': expected lists of equal length, got a list of 2 and then a list of 1"),
        ("scale", [[1, "2"]], "input 'x': expected a number (FP32), got '2' at element 1"),
        ("scale", [{"x": [1, 2]}, [3, 4]], "instance 1: expected an object, like instance 0, got a list"),
        ("scale", [{"x": [1, 2], "factor": n} for n in (1, 2)], "option 'factor': expected one value"),
        ("words", ["a"], "expected each instance to be an object with the keys 'text', 'count', got 'a'"),
        ("words", [{"text": "a"}], "missing input 'count'"),
        ("words", [{"text": "a", "count": 1}, {"text": "b"}], "instance 1: missing input 'count' (count: INT64)"),
        ("words", [{"text": "a", "count": None}], "input 'count': expected a value, got null at element 0"),
        ("half", [{"x": 1}, {}], "instance 1: missing input 'x' (x: FP64)"),
        ("flip", [{"b64": "*"}], "input 'blob': expected base64, got '*'"),
        ("flip", [{"b64": 1}], "input 'blob': expected base64, got 1"),
        ("chat", [{"role": 1, "text": ""}], "instance 0: input 'message': Expected `str`, got `int` - at `$.role`"),
    ],
)
def test_v1_names_the_row_or_the_input_at_fault(server, name, instances, why):
    assert_refused(server.predict(name, instances), why)


def test_v1_lists_the_models_and_tells_if_one_is_ready(server):
    assert server.get("/v1/models").json["models"] == ["chat", "echo", "flip", "half", "scale", "words"]
    assert server.get("/v1/models/echo").json.items() >= {"name": "echo", "ready": True}.items()
