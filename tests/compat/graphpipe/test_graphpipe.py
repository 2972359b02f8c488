"""GraphPipe: the unmodified client against the server, and `inferry.graphpipe` against any."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from graphpipe import convert, remote
from hypothesis import given
from hypothesis import strategies as st
from support.other_servers import http_server, reply
from support.server import FRONTS, serve, write_files

import inferry
from inferry import graphpipe
from inferry.compat.graphpipe.flatbuffers import Data, Number, Vector, write
from inferry.graphpipe import ErrorInfo, InferRequest, Metadata, TensorMetadata

NUMBERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)] + ["float16", "float32", "float64"]
MODELS = {
    "echo.py": """
        import numpy as np

        def predict(x: np.ndarray) -> np.ndarray:
            assert x.flags.aligned
            return x
    """,
    "sums.py": '''
        import dataclasses
        from typing import Annotated
        import numpy as np
        import inferry

        Pairs = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]
        Counts = Annotated[np.ndarray, inferry.Tensor("int64", (-1, 2))]
        Flags = Annotated[np.ndarray, inferry.Tensor("bool", (-1, 2))]

        @dataclasses.dataclass
        class Result:
            total: Pairs
            larger: Flags

        def predict(a: Pairs, b: Counts, keep: Flags, factor: float = 1.0) -> Result:
            """Adds what is kept."""
            return Result(((a + b) * keep * factor).astype("f4"), a > b)
    ''',
    "words.py": """
        import inferry

        def predict(word: str, config: str = "none") -> str:
            if word == "raise":
                raise ValueError("naïve of you")
            if word == "refuse":
                raise inferry.InvalidInput("not that word")
            return f"{word.upper()} {config}"
    """,
    "gaps.py": """
        def predict(n: int) -> int | None:
            return n or None
    """,
    "ticks.py": """
        from collections.abc import Iterator

        def generate(count: int) -> Iterator[int]:
            yield from range(count)
    """,
    "broken.py": "def predict(x): ...\nraise OSError('no weights')",
}
A, B, KEEP = np.array([[1, 5]], "f4"), np.array([[2, 3]]), np.array([[1, 0]], "u1")
#: Made by the Python client with flatbuffers 1.9: for the metadata, and with the one float32 tensor [[1, 2]].
OLD_METADATA = bytes.fromhex("0c00000008000c000b000400080000000c000000000000020400040004000000")
OLD_REQUEST = bytes.fromhex(
    "0c00000008000c000b0004000800000014000000000000010c001400100008000c0004000c000000"
    "100000001000000010000000500000000000000000000000010000001000000000000a0010000b00"
    "0c0004000a0000000c0000000000000a10000000080000000000803f000000400200000001000000"
    "0000000002000000000000000000000000000000"
)
pytestmark = pytest.mark.filterwarnings("ignore:numElems is deprecated")
each_client = pytest.mark.parametrize("client", [remote, graphpipe], ids=["theirs", "ours"])


@pytest.fixture(scope="module", params=FRONTS)
def server(request, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    with serve(folder, "--max-request-mb=8", front=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def at(server):
    return lambda name: f"http://{server.http}/graphpipe/{name}"


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def words(*texts):
    return np.array(texts, object)


def message_of(call, *arguments):
    """The Python client raises a bare `Exception`, with bytes."""
    with pytest.raises(Exception, match=r"^b['\"]") as raised:
        call(*arguments)
    return raised.value.args[0].decode()


def built(root):
    return b"".join(write(root))


def tensor(type=10, shape=(1,), data=bytes(4), strings=()):
    return {0: Number("B", type), 1: Data(struct.pack(f"<{len(shape)}q", *shape), 8), 2: Data(data), 3: Vector(strings)}


def request(*tensors, names=()):
    return built({0: Number("B", 1), 1: {1: Vector(names), 2: Vector(tensors)}})


@each_client
@pytest.mark.parametrize("dtype", NUMBERS)
def test_each_type_of_number_goes_round_with_its_extremes(at, client, dtype):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    array = np.array([[limits.min, 0, limits.max], [1, 2, 3]], dtype)
    same(client.execute(at("echo"), array), array)


@each_client
@pytest.mark.parametrize(
    "array",
    [np.zeros((0, 3), "i2"), np.arange(24.0).reshape(2, 3, 4).T[::2], np.arange(700_001.0)],
    ids=["no rows", "not contiguous", "large"],
)
def test_any_shape_goes_round(at, client, array):
    same(client.execute(at("echo"), array), array)


@each_client
def test_a_scalar_comes_back_as_one_row(at, client):
    same(client.execute(at("echo"), np.array(2.5)), np.array([2.5]))


@each_client
def test_strings_hold_any_bytes(at, client):
    got = client.execute(at("echo"), words("naïve", b"\xff\0a", b"", b"x" * 5000).reshape(2, 2))
    assert got.tolist() == [["naïve".encode(), b"\xff\0a"], [b"", b"x" * 5000]]


def test_our_client_takes_what_theirs_cannot(at):
    same(graphpipe.execute(at("echo"), [[1.5, 2]]), np.array([[1.5, 2]]))
    same(graphpipe.execute(at("echo"), np.array([True, False])), np.array([1, 0], "u1"))
    same(graphpipe.execute(at("echo"), np.array([1, 2], ">i4")), np.array([1, 2], "<i4"))
    same(graphpipe.execute(at("echo"), words(b"a\0\0")), words(b"a\0\0"))
    same(graphpipe.execute(at("echo"), words()), words())
    assert graphpipe.execute(at("echo"), A).flags.writeable


@each_client
def test_inputs_and_outputs_go_by_place_or_by_name(at, client):
    total, larger = np.array([[3, 0]], "f4"), np.array([[0, 1]], "u1")
    for inputs, input_names, output_names, expected in [
        ([A, B, KEEP], None, None, [total, larger]),
        ([KEEP, A, B], ["keep", "a", "b"], ["larger", "total"], [larger, total]),
        ([A, KEEP, B], ["", "keep", "b"], ["larger"], [larger]),
    ]:
        for got, wanted in zip(
            client.execute_multi(at("sums"), inputs, input_names, output_names), expected, strict=True
        ):
            same(got, wanted)
    same(client.execute(at("echo/1"), A, "x", "output"), A)


@each_client
def test_config_is_options_or_the_option_of_that_name(at, client):
    assert client.execute_multi(at("sums"), [A, B, KEEP], None, None, ' {"factor": 2}')[0].tolist() == [[6, 0]]
    assert client.execute_multi(at("sums"), [A, B, KEEP], None, None, "unheeded")[0].tolist() == [[3, 0]]
    for config, seen in [(None, "none"), ("é=1", "é=1"), ('{"config": "x"}', "x"), ("{half", "{half"), ("[1]", "[1]")]:
        assert client.execute_multi(at("words"), [words("a")], None, None, config)[0][0].decode() == f"A {seen}"


@each_client
def test_the_six_getters(at, client):
    assert client.get_input_names(at("sums")) == ["a", "b", "keep"]
    assert client.get_input_types(at("sums")) == [np.float32, np.int64, np.uint8]
    assert client.get_input_shapes(at("sums")) == [[None, 2]] * 3
    assert client.get_output_names(at("sums")) == ["total", "larger"]
    assert client.get_output_types(at("sums")) == [np.float32, np.uint8]
    assert client.get_output_shapes(at("sums")) == [[None, 2]] * 2
    assert (client.get_input_types(at("words")), client.get_input_shapes(at("words"))) == ([object], [[None]])


@each_client
def test_a_tensor_of_any_type_is_shown_as_the_likeliest(at, client):
    assert client.get_input_types(at("echo")) == client.get_output_types(at("echo")) == [np.float32]


def test_the_metadata_is_the_same_in_each_form(server, at):
    about = ["sums", "1", f"inferry {inferry.__version__}", "Adds what is kept."]
    theirs, ours, shown = remote.metadata(at("sums")), graphpipe.metadata(at("sums")), server.get("/graphpipe/sums")
    assert [each.decode() for each in (theirs.Name(), theirs.Version(), theirs.Server(), theirs.Description())] == about
    assert [ours.name, ours.version, ours.server, ours.description] == about
    assert [shown.json[key] for key in ("Name", "Version", "Server", "Description")] == about
    assert shown.json["Inputs"][1] == {"Name": "b", "Description": "", "Shape": [-1, 2], "Type": 8}
    assert [each["Type"] for each in shown.json["Outputs"]] == [10, 1]


@pytest.mark.parametrize(
    ("model", "arguments", "kind", "why"),
    [
        ("words", ([words("raise")], None, None), inferry.ModelError, "ValueError: naïve of you"),
        ("words", ([words("refuse")], None, None), inferry.InvalidInput, "not that word"),
        ("wordz", ([A], None, None), inferry.NotFound, "did you mean 'words'?"),
        ("words/7", ([A], None, None), inferry.NotFound, "version 7 is not found"),
        ("broken", ([A], None, None), inferry.Unavailable, "not ready"),
        ("ticks", ([B[0]], None, None), inferry.Unsupported, "answers with a stream"),
        ("sums", ([A, A, KEEP], None, None), inferry.InvalidInput, "input 'b': expected datatype INT64, got FP32"),
        ("sums", ([A, B, KEEP * 2], None, None), inferry.InvalidInput, "input 'keep': expected each BOOL"),
        ("sums", ([A, B], None, None), inferry.InvalidInput, "keep"),
        ("sums", ([A, B, KEEP], ["a"], None), inferry.InvalidInput, "a name for each of the 3 tensors, got 1"),
        ("sums", ([A, B, KEEP], ["a", "a", ""], None), inferry.InvalidInput, "input 'a': expected it once"),
        ("sums", ([A, B, KEEP], None, ["totl"]), inferry.InvalidInput, "did you mean 'total'?"),
        ("sums", ([A, B, KEEP], None, [""]), inferry.InvalidInput, "unexpected inference output ''"),
        ("sums", ([A, B, KEEP], None, None, "{half"), inferry.InvalidInput, "config: "),
        ("sums", ([A, B, KEEP], None, None, '{"facter": 2}'), inferry.InvalidInput, "did you mean 'factor'?"),
        ("echo", ([A, A], None, None), inferry.InvalidInput, "tensor 1 needs a name"),
        ("echo", ([np.zeros(1_100_000)], None, None), inferry.TooLarge, "limit"),
    ],
)
def test_both_clients_show_an_error_and_ours_knows_its_class(at, model, arguments, kind, why):
    with pytest.raises(kind) as raised:
        graphpipe.execute_multi(at(model), *arguments)
    for message in (str(raised.value), message_of(remote.execute_multi, at(model), *arguments)):
        assert why in message
        assert "Traceback" not in message


@pytest.mark.parametrize(
    ("model", "status", "kind"), [("no", 404, inferry.NotFound), ("broken", 503, inferry.Unavailable)]
)
def test_metadata_that_cannot_be_had_does_not_pass_for_a_model_with_no_inputs(server, at, model, status, kind):
    with pytest.raises(requests.HTTPError, match=str(status)):
        remote.get_input_names(at(model))
    with pytest.raises(kind, match=model):
        graphpipe.get_input_names(at(model))
    assert server.get(f"/graphpipe/{model}").status == status


def test_the_go_client_gets_an_error_as_the_text_of_an_http_one(server):
    body = graphpipe.serialize_request(InferRequest([words("refuse")]))
    answer = server.post("/graphpipe/words", body, {"User-Agent": "Go-http-client/1.1"})
    assert (answer.status, answer.body) == (400, b"not that word")


def test_requests_from_the_first_flatbuffers_are_read(server):
    [got], errors = convert.deserialize_infer_response(server.post("/graphpipe/echo", OLD_REQUEST).body)
    assert (got.tolist(), errors) == ([[1, 2]], [])
    assert convert.deserialize_metadata_response(server.post("/graphpipe/echo", OLD_METADATA).body).Name() == b"echo"


def shared_strings():
    """A thousand strings that are all one long one."""
    body = bytearray(request(tensor(12, (1000,), b"", [b""] * 999 + [b"x" * 4000])))
    vector, target = body.index(struct.pack("<II", 1000, 4000)) + 4, body.index(b"x" * 4000) - 4
    for position in range(vector, vector + 4000, 4):
        struct.pack_into("<I", body, position, target - position)
    return bytes(body)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (b"", "outside its 0 bytes"),
        (b"\xff" * 64, "outside its 64 bytes"),
        (json.dumps({"instances": [1]}).encode(), "JSON goes to /v1/models/NAME:predict"),
        (built({}), "got type 0"),
        (built({0: Number("B", 9), 1: {}}), "got type 9"),
        (built({0: Number("B", 1)}), "got none"),
        (request(tensor(type=0)), "tensor 0: expected a type, got Null"),
        (request(tensor(), tensor(type=13)), "tensor 1: expected a type from 1 to 12, got 13"),
        (request(tensor(shape=(2,))), "expected 8 bytes for FP32[2], got 4"),
        (request(tensor(shape=(-1,))), "no negative dimension"),
        (request(tensor(shape=(2**62, 4), data=b"")), "expected at most"),
        (request(tensor(shape=(1,) * 33)), "at most 32 dimensions"),
        (request(tensor(12, (2,), b"", [b"a"])), "expected 2 strings for shape [2], got 1"),
        (request(tensor(), names=[b"\xff"]), "expected UTF-8"),
        (request(tensor(shape=(2000,), data=bytes(8000)))[:-1], "does not fit"),
        (shared_strings(), "the same bytes again and again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_an_error_that_names_the_cause(server, body, why):
    answer = server.post("/graphpipe/echo", body)
    tensors, [error] = convert.deserialize_infer_response(answer.body)
    assert (answer.status, tensors, error["code"]) == (200, [], 400)
    assert why in error["message"].decode()


def test_damaged_requests_disturb_nobody(server, at):
    damaged = [OLD_REQUEST[:size] for size in range(0, 136, 3)]
    damaged += [OLD_REQUEST[:index] + b"\xf0" + OLD_REQUEST[index + 1 :] for index in range(len(OLD_REQUEST))]
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda body: server.post("/graphpipe/echo", body), damaged)
        for number in range(20):
            same(remote.execute(at("echo"), A + number), A + number)
        for answer in answers:
            tensors, errors = graphpipe.deserialize_infer_response(answer.body)
            assert len(tensors) + len(errors) == 1


def test_the_root_serves_a_lone_model_and_a_key_is_needed_there_too(server, tmp_path):
    assert "this server has 6 models, so name one" in message_of(remote.execute, f"http://{server.http}", A)
    with serve(
        write_files(tmp_path, MODELS) / "echo.py", env={"INFERRY_API_KEY": "test-key"}, front=server.front
    ) as lone:
        same(remote.execute(f"http://anyone:test-key@{lone.http}", A), A)
        assert remote.get_input_names(f"http://anyone:test-key@{lone.http}/") == ["x"]
        for uri in (f"http://{lone.http}", f"http://{lone.http}/", lone.http):
            same(graphpipe.execute(uri, A, api_key="test-key"), A)
            assert graphpipe.get_output_names(uri, api_key="test-key") == ["output"]
        with pytest.raises(requests.HTTPError, match="401"):
            remote.execute(f"http://{lone.http}", A)
        with pytest.raises(inferry.Unauthenticated):
            graphpipe.execute(f"http://{lone.http}", A, api_key="wrong")


def their_response(*tensors):
    return bytes(convert.serialize_infer_response(list(tensors)))


ABOUT = {
    "name": "m",
    "version": "2",
    "server": "plain",
    "inputs": [{"name": "x", "description": "rows", "shape": [-1, 2], "type": np.dtype("f4")}],
    "outputs": [{"name": "y", "shape": [], "type": np.dtype(object)}],
}
OUR_ABOUT = Metadata(
    "m", "2", "plain", "", [TensorMetadata("x", np.dtype("f4"), [None, 2], "rows")], [TensorMetadata("y", object, [])]
)


def test_our_client_calls_a_plain_server_that_uses_their_library():
    about = bytes(convert.serialize_metadata_response(ABOUT))
    with http_server(
        *(reply(200, body) for body in (their_response(B, words("é")), their_response(A), about))
    ) as plain:
        numbers, texts = graphpipe.execute_multi(f"{plain.url}/any/path", [A, ["a"]], ["x", "s"], ["y", "t"], {"k": 1})
        same(graphpipe.execute(f"{plain.url}/slash/", B), A)
        assert graphpipe.metadata(plain.url) == OUR_ABOUT
    same(numbers, B)
    same(texts, words("é".encode()))
    assert [post.path for post in plain.posts] == ["/any/path", "/slash/", "/"]
    first, second, third = (convert.deserialize_request(post.body) for post in plain.posts)
    assert (first.input_names, first.output_names, first.config) == ([b"x", b"s"], [b"y", b"t"], b'{"k": 1}')
    assert [each.tolist() for each in first.input_tensors] == [A.tolist(), [b"a"]]
    assert (second.input_names, second.output_names, second.config, third) == ([], [], b"", None)


@pytest.mark.parametrize(
    ("answer", "kind", "why"),
    [
        (reply(400, b"no such node"), inferry.InvalidInput, "no such node"),
        (reply(200, graphpipe.serialize_infer_response([], [ErrorInfo("a"), ErrorInfo("b")])), inferry.Error, "^a; b$"),
        (reply(200, b"<html>a web page</html>"), inferry.Error, "not a GraphPipe response"),
        (b"", inferry.Unavailable, "connection"),
    ],
    ids=["as Go's", "in a response", "not GraphPipe", "hung up"],
)
def test_our_client_reports_a_plain_servers_failure(answer, kind, why):
    with http_server(answer) as plain, pytest.raises(kind, match=why):
        graphpipe.execute(plain.url, A)


@pytest.mark.parametrize(("writer", "reader"), [(convert, graphpipe), (graphpipe, convert)], ids=["theirs", "ours"])
def test_tensors_and_requests_saved_by_one_library_load_in_the_other(tmp_path, writer, reader):
    path = str(tmp_path / "saved.dat")
    for array in [*(np.arange(6, dtype=dtype).reshape(2, 3) for dtype in NUMBERS), np.array(1.5), np.arange(9000)]:
        writer.save_tensor(array, path)
        same(reader.load_tensor(path), array)
    fields = {"input_tensors": [A, words(b"a", b"bc")], "input_names": ["x", "s"], "output_names": ["y"], "config": "c"}
    writer.save_request((InferRequest if writer is graphpipe else convert.InferReq)(**fields), path)
    got = reader.load_request(path)
    texts = [*got.input_names, *got.output_names, got.config]
    assert texts == (["x", "s", "y", "c"] if reader is graphpipe else [b"x", b"s", b"y", b"c"])
    assert [each.tolist() for each in got.input_tensors] == [A.tolist(), [b"a", b"bc"]]
    writer.save_request(None, path)
    assert reader.load_request(path) is None


def test_responses_and_metadata_saved_by_us_load_in_their_library(tmp_path):
    path = str(tmp_path / "saved.dat")
    graphpipe.save_infer_response([A, B], [], path)
    tensors, errors = convert.load_infer_response(path)
    assert ([each.tolist() for each in tensors], errors) == ([A.tolist(), B.tolist()], [])
    graphpipe.save_infer_response([], failures := [ErrorInfo("one", 7), ErrorInfo("two")], path)
    assert convert.load_infer_response(path) == ([], [{"code": 7, "message": b"one"}, {"code": 0, "message": b"two"}])
    assert graphpipe.load_infer_response(path) == ([], failures)
    graphpipe.save_infer_response([A], failures[:1], path)
    assert graphpipe.load_infer_response(path)[1] == failures[:1]
    graphpipe.save_metadata_response(OUR_ABOUT, path)
    got = convert.load_metadata_response(path)
    assert (got.Name(), got.Server(), got.InputsLength(), got.Outputs(0).Type()) == (b"m", b"plain", 1, 12)
    assert (got.Inputs(0).Description(), got.Inputs(0).ShapeAsNumpy().tolist()) == (b"rows", [-1, 2])


@pytest.mark.parametrize("tensors", [[A], [A, B, words(b"a")], [KEEP], [np.zeros(0)]])
def test_a_response_saved_by_their_library_loads_in_ours(tmp_path, tensors):
    convert.save_infer_response(tensors, [], path := str(tmp_path / "saved.dat"))
    got, errors = graphpipe.load_infer_response(path)
    assert errors == []
    for one, other in zip(got, tensors, strict=True):
        same(one, other)


def test_metadata_saved_by_their_library_loads_in_ours(tmp_path):
    convert.save_metadata_response(ABOUT, path := str(tmp_path / "saved.dat"))
    assert graphpipe.load_metadata_response(path) == OUR_ABOUT


@pytest.mark.parametrize("root", ["tensor", "request", "infer_response", "metadata_response"])
def test_what_is_not_a_message_is_refused_as_that(root):
    with pytest.raises(inferry.InvalidInput, match=r"^this is not (a )?GraphPipe"):
        getattr(graphpipe, f"deserialize_{root}")(b"\x10\0\0\0 and so on")


@pytest.mark.parametrize("value", [np.array([1j]), [[1], [2, 3]], np.array([object()])])
def test_what_is_not_a_tensor_is_refused_as_that(value):
    with pytest.raises(inferry.InvalidInput, match="the tensor cannot be written"):
        graphpipe.serialize_tensor(value)


@given(st.lists(st.lists(st.binary(max_size=9), max_size=3)), st.lists(st.integers(0, 5000), max_size=3), st.text())
def test_whatever_we_write_we_read(strings, sizes, config):
    tensors = [*(words(*each) for each in strings), *(np.arange(size, dtype="u2") for size in sizes)]
    got = graphpipe.deserialize_request(graphpipe.serialize_request(InferRequest(tensors, config=config)))
    assert got.config == config
    for one, other in zip(got.input_tensors, tensors, strict=True):
        same(one, other)


def test_an_integer_beside_a_gap_is_exact_or_an_error(at):
    [exact] = graphpipe.execute_multi(at("gaps"), [np.array([2**53, 0])], None, None)
    np.testing.assert_array_equal(exact, [2.0**53, np.nan])
    with pytest.raises(inferry.ModelError, match=f"{2**53 + 1} would change"):
        graphpipe.execute_multi(at("gaps"), [np.array([2**53 + 1, 0])], None, None)
