"""Clarifai's API, with its makers' SDK and stubs, and models written on its `ModelClass`."""

import io
import json
import queue
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from clarifai_grpc.channel.clarifai_channel import ClarifaiChannel
from clarifai_grpc.grpc.api import service_pb2, service_pb2_grpc
from clarifai_grpc.grpc.api.status import status_code_pb2 as codes
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier
from support.clarifai_api import request, serve_clarifai, text, typed
from support.clarifai_models import MODELS
from support.origin import origin
from support.server import environment, write_files

import inferry
from inferry import graphpipe

PIL.Image.new("RGB", (3, 2)).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
FLOWERS = pd.DataFrame({"petal width (cm)": [1.0, 2.0], "class": [0.0, 0.0]})
OWNER = {"user_id": "me", "app_id": "app"}
LONG = "/v2/users/me/apps/app/models"


@pytest.fixture(scope="module")
def web():
    with origin({"/cat.png": PNG, "/a.txt": "\ufeffé b".encode(), "/b.txt": b"c", "/latin.txt": b"\xe9"}) as web:
        yield web


@pytest.fixture(scope="module")
def server(tmp_path_factory, web):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    joblib.dump(DecisionTreeClassifier().fit(FLOWERS, ["rose", "iris"]), folder / "tree.joblib")
    joblib.dump(LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 1, 2]), folder / "line.joblib")
    with serve_clarifai(folder, f"--allow-url-host={web.host}") as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    """Gives the SDK's object for a model. It is imported only now that its default base is our server."""
    from clarifai.client import Model

    return lambda name, base=server.base, **more: Model(model_id=name, base_url=base, **OWNER, **more or {"pat": "any"})


@pytest.fixture(scope="module")
def types(server):
    from clarifai.runners.utils import data_types

    return data_types


@pytest.fixture(scope="module")
def stub(server):
    return stub_of(ClarifaiChannel.get_insecure_grpc_channel(*server.grpc.split(":")))


@pytest.fixture(scope="module")
def rest(server):
    return stub_of(ClarifaiChannel.get_json_channel(f"http://{server.http}"))


def stub_of(channel, key="any"):
    """A function of a method's name and its request."""
    made = service_pb2_grpc.V2Stub(channel)
    return lambda name, message: getattr(made, name)(message, metadata=(("authorization", f"Key {key}"),))


def raws(responses):
    return [output.data.text.raw for response in responses for output in response.outputs]


def scores(concepts):
    return [(each.name, round(each.value, 3)) for each in concepts]


def test_a_typed_call_takes_arguments_options_and_batches(sdk):
    model = sdk("words")
    assert [model.predict("é"), model.predict(text="Ab", times=2, lower=True), model.predict("")] == ["É", "abab", ""]
    assert model.predict([{"text": "a"}, {"text": "b", "times": 3}]) == ["A", "BBB"]
    assert list(model.available_methods()) == ["predict", "generate", "stream"]
    assert model.client.predict.__doc__ == "Shouts."
    assert model.method_signature("predict") == "def predict(text: str, times: int = 1, lower: bool = False) -> str:"


@pytest.mark.parametrize(("name", "mark"), [("words", ""), ("theirs", "!")])
def test_a_typed_generate_gives_its_chunks_and_then_any_error(sdk, name, mark):
    assert list(sdk(name).generate("a b", end=".")) == [f"A{mark}.", f"B{mark}."]
    assert list(sdk(name).generate("")) == [""]
    chunks = sdk(name).generate("a raise")
    assert next(chunks) == f"A{mark}"
    with pytest.raises(Exception, match=r"(?s)MODEL_PREDICTION_FAILED.*ValueError: cannot take that"):
        next(chunks)


@pytest.mark.parametrize(("name", "answers"), [("words", ["0 A.", "1 .", "2 B."]), ("theirs", ["0 a.", "1 .", "2 b."])])
def test_a_two_way_stream_answers_as_it_reads(sdk, name, answers):
    pieces = queue.Queue()
    pieces.put("a")
    chunks = sdk(name).stream(text=iter(pieces.get, None), end=".")
    for answer, piece in zip(answers, ["", "b", None], strict=True):
        assert next(chunks) == answer
        pieces.put(piece)
    assert list(chunks) == []


def test_a_stream_that_fails_says_why_at_once(sdk):
    with pytest.raises(Exception, match="will not take that"):
        list(sdk("words").stream(text=iter(["refuse"])))
    with pytest.raises(Exception, match="the stream has no request"):
        list(sdk("words").stream(text=iter([])))


def test_untyped_calls_by_bytes(sdk):
    model = sdk("words")
    answer = model.predict_by_bytes(b"a", inference_params={"times": 2})
    [output] = answer.outputs
    assert (output.data.text.raw, output.data.string_value, output.model.id) == ("AA", "AA", "words")
    assert raws(model.generate_by_bytes(b"a b", "text", {"end": "."})) == ["A.", "B."]
    assert raws(model.stream_by_bytes(iter([b"a", b"b"]), "text", {"end": "."})) == ["0 A.", "1 B."]


def test_a_model_with_only_predict_answers_each_kind_of_call(sdk):
    for responses, lengths in [
        (sdk("embed").generate_by_bytes(b"abc"), [3]),
        (sdk("embed").stream_by_bytes(iter([b"a", b"bc"])), [1, 2]),
    ]:
        assert [each.outputs[0].data.embeddings[0].vector[0] for each in responses] == lengths


def test_untyped_calls_by_url_go_through_our_fetcher_and_take_no_key_along(sdk, web, types):
    model, (a, b, cat) = sdk("words"), (f"{web.url}/{name}" for name in ("a.txt", "b.txt", "cat.png"))
    assert raws([model.predict_by_url(a)]) == ["É B"]
    assert raws(model.generate_by_url(a)) == ["É", "B"]
    assert raws(model.stream_by_url(iter([a, b]))) == ["0 É B", "1 C"]
    assert sdk("vision").predict_by_url(cat).outputs[0].data.int_value == len(PNG)
    assert sdk("vision").predict(types.Image(url=cat)).size == len(PNG)
    assert not any("authorization" in headers for _, headers in web.seen)


def test_each_input_has_its_own_status(server, web):
    urls = [{"text": {"url": f"{web.url}/{name}"}} for name in ("absent", "latin.txt", "b.txt")]
    answer = server.calls.predict(request("words", text("a"), text("raise"), text("refuse"), *urls))
    assert answer.status.code == codes.MIXED_STATUS
    assert [(each.input.id, each.status.code, each.data.text.raw) for each in answer.outputs] == [
        ("input-0", codes.SUCCESS, "A"),
        ("input-1", codes.MODEL_PREDICTION_FAILED, ""),
        ("input-2", codes.INPUT_INVALID_ARGUMENT, ""),
        ("input-3", codes.INPUT_DOWNLOAD_FAILED, ""),
        ("input-4", codes.INPUT_DOWNLOAD_FAILED, ""),
        ("input-5", codes.SUCCESS, "C"),
    ]
    assert "404" in answer.outputs[3].status.details
    assert not any(each.status.stack_trace for each in answer.outputs)
    assert server.calls.predict(request("words", text("a"), text("b"))).status.code == codes.SUCCESS
    failed = server.calls.predict(request("words", text("refuse"), text("raise")))
    assert (failed.status.code, failed.status.details, len(failed.outputs)) == (codes.FAILURE, "will not take that", 2)


def test_the_limits_on_downloads_are_for_a_whole_call(tmp_path):
    with origin({"/": b"a" * 400_000}) as web:
        flags = (f"--allow-url-host={web.host}", "--max-request-mb=1")
        with serve_clarifai(write_files(tmp_path, MODELS) / "words.py", *flags) as small:
            two, three, many = (
                small.calls.predict(request("words", *[{"text": {"url": web.url}}] * count)) for count in (2, 3, 257)
            )
    assert two.status.code == codes.SUCCESS
    assert "the request's downloads are over 1048576 bytes" in three.status.details
    assert many.status.details == "expected at most 256 URLs in a request, got 257"


def test_a_url_that_the_fetcher_forbids_is_not_read(server, tmp_path):
    (path := tmp_path / "private").write_text("secret")
    with origin({"/": b"secret"}) as unlisted:
        answer = server.calls.predict(
            request("words", *({"text": {"url": url}} for url in (unlisted.url, path.as_uri())))
        )
    assert [each.status.code for each in answer.outputs] == [codes.INPUT_DOWNLOAD_FAILED] * 2
    assert unlisted.seen == []


def test_concepts_and_regions_come_typed_and_untyped(sdk, types):
    everything = [("dog", 0.25), ("cat", 0.9), ("owl", 0.5), ("eel", -1)]
    found, data = sdk("vision").predict(types.Image(bytes=PNG)), sdk("vision").predict_by_bytes(PNG).outputs[0].data
    assert scores(found.concepts) == scores(data.concepts) == everything
    assert (found.regions[0].box, scores(found.regions[0].concepts)) == ([0, 0.25, 0.5, 1], everything[:1])
    box = data.regions[0].region_info.bounding_box
    assert [box.left_col, box.top_row, box.right_col, box.bottom_row] == [0, 0.25, 0.5, 1]


@pytest.mark.parametrize(
    ("wishes", "names"),
    [
        ({"max_concepts": 2}, ["cat", "owl"]),
        ({"max_concepts": 9}, ["cat", "owl", "dog", "eel"]),
        ({"min_value": 0.9}, ["cat"]),
        ({"select_concepts": [{"name": "dog"}, {"id": "owl"}]}, ["owl", "dog"]),
    ],
)
def test_an_output_config_selects_concepts(sdk, wishes, names):
    data = sdk("vision").predict_by_bytes(PNG, output_config=wishes).outputs[0].data
    assert [each.name for each in data.concepts] == names


def test_audio_and_video_are_files(sdk, types):
    audio, video = b"fLaC\0\xff", b"\0\0\0\x14ftypisomfLaC\0\xff"
    assert sdk("media").predict(types.Audio(bytes=audio)).bytes == video
    assert sdk("media").predict_by_bytes(audio).outputs[0].data.video.base64 == video
    with pytest.raises(Exception, match="expected an audio file"):
        sdk("media").predict_by_bytes(b"not one")


def test_a_vector_a_row_is_an_embedding(sdk, server):
    np.testing.assert_array_equal(sdk("embed").predict("abc"), np.array([3, 0.5], "f4"), strict=True)
    [embedding] = sdk("embed").predict_by_bytes(b"abc").outputs[0].data.embeddings
    assert (embedding.vector, embedding.num_dimensions) == ([3, 0.5], 2)
    assert server.calls.predict(request("double", {"embeddings": [embedding]})).outputs[0].data.embeddings[
        0
    ].vector == [6, 1]


def test_arrays_keep_their_types_and_shapes(sdk):
    echo, double = sdk("echo"), sdk("double")
    for array in [*(np.arange(6, dtype=dtype).reshape(1, 2, 3) for dtype in "BbHhIiLlefd"), np.eye(3).T[1:]]:
        np.testing.assert_array_equal(echo.predict(x=array), array, strict=True)
    np.testing.assert_array_equal(double.predict(x=np.eye(2)), np.eye(2, dtype="f4") * 2, strict=True)
    assert double.predict(x=np.array([1, 2])).tolist() == [2, 4]
    with pytest.raises(Exception, match=r"expected \[-1, 2\], got \[1, 3\]"):
        double.predict(x=np.ones((1, 3)))


def test_an_array_that_turns_out_to_hold_text_reaches_the_caller(sdk):
    assert sdk("split").predict("é bc").tolist() == ["é", "bc"]
    assert list(sdk("split").predict_by_bytes(b"a bc").outputs[0].data.struct_value["_list"]) == ["a", "bc"]


def test_structures_go_both_ways(sdk, types):
    order, concepts = {"item": "tea", "count": 2}, [types.Concept("a", 0.1), types.Concept("b", 0.9)]
    seen = sdk("shapes").predict(order, ["ab", ""], concepts, b"\0\xff", 1, False)
    assert scores([seen.best]) == [("b", 0.9)]
    expected = {"order": order, "orders": [order], "sizes": [2, 0], "raw": b"\xff\0", "half": 0.5, "flag": True}
    assert ({name: seen[name] for name in expected}, seen.note) == (expected, "")
    seen = sdk("shapes").predict(order, [], concepts, b"", 0, True, more=[7])
    assert (seen.orders, seen.sizes, seen.raw, seen.flag) == ([], [7], b"", False)
    with pytest.raises(Exception, match="count"):
        sdk("shapes").predict({"item": "tea"}, [], concepts, b"", 0, True)


def test_columns_with_awkward_names_become_arguments(sdk):
    model = sdk("table")
    names = ["petal_width_cm", "petal_width_cm_", "class_", "_2nd", "with_proto_", "_gre"]
    assert list(model.client.predict.__signature__.parameters) == names
    assert model.predict(1.5, 2.5, "a", 3, True, 4.5) == "1.5|2.5|a|3|True|4.5"
    assert model.predict(class_="a", _2nd=3, with_proto_=False) == "nan|nan|a|3|False|nan"


def test_an_estimator_takes_its_columns_by_name_or_else_an_array(sdk):
    assert sdk("tree").predict([{"petal_width_cm": width, "class_": 0} for width in (1, 2)]) == ["rose", "iris"]
    np.testing.assert_allclose(sdk("line").client.predict(np.array([[1, 1], [2, 0]])), [3, 2])
    assert sdk("line").client.predict(np.array([1, 1])) == pytest.approx(3)


def test_undeclared_columns_and_outputs_are_objects(sdk):
    assert sdk("open").predict({"a b": 1, "c": 2.5, "name": "é"}) == {"total": 3.5, "name": "É"}


def test_undeclared_outputs_may_hold_what_a_struct_cannot(sdk, server):
    expected = {"gap": None, "raw": {"b64": "/w=="}, "text": "a"}
    assert sdk("loose").predict("a") == expected
    [output] = server.post("/v2/models/loose/outputs", {"inputs": [{"data": text("a")}]}).json["outputs"]
    assert output["data"]["struct_value"] == expected


def test_look_ups(stub):
    def ask(name, **fields):
        return stub(name, getattr(service_pb2, f"{name}Request")(user_app_id=OWNER, **fields))

    model = ask("GetModel", model_id="vision").model
    assert (model.id, model.user_id, model.model_version.id) == ("vision", "me", "")
    assert ask("GetModelType", model_type_id=model.model_type_id).model_type.input_fields == ["image"]
    version = ask("GetModelVersion", model_id="words", version_id="1").model_version
    assert (version.id, [each.method_type for each in version.method_signatures]) == ("1", [1, 2, 4])
    names = [each.id for each in ask("ListModels").models]
    assert {"echo", "theirs", "words"} < {*names}
    assert [each.id for each in ask("ListModels", page=2, per_page=3).models] == names[3:6]
    for name, fields in [
        ("GetModel", {"model_id": "absent"}),
        ("GetModelVersion", {"model_id": "words", "version_id": "7"}),
        ("GetModelType", {"model_type_id": "other"}),
    ]:
        assert ask(name, **fields).status.code == codes.MODEL_DOES_NOT_EXIST


def test_the_sdk_neither_waits_nor_retries_for_a_model_that_is_absent_or_broken(sdk, server):
    with pytest.raises(Exception, match="wordz"):
        sdk("wordz")
    with pytest.raises(Exception, match=r"(?s)MODEL_DEPLOYMENT_FAILED.*no weights"):
        sdk("broken").predict_by_bytes(b"a", "text")
    for answers in (
        server.calls.generate(request("broken", text("a"))),
        server.calls.stream(iter([request("broken", text("a"))])),
    ):
        assert [each.status.code for each in answers] == [codes.MODEL_DEPLOYMENT_FAILED]


def test_any_deployment_or_nodepool_may_be_named(server):
    """The SDK asks its default base about those, which it reads as it is imported."""
    script = f"""if True:
        from clarifai.client import Model
        for place in (dict(deployment_id="d"), dict(compute_cluster_id="c", nodepool_id="n")):
            print(Model(model_id="words", pat="any", **{OWNER}, **place).predict("a"))
    """
    variables = environment(CLARIFAI_API_BASE=server.base)
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split() == ["A", "A"]


def test_a_request_may_name_no_model_if_there_is_one(server, tmp_path):
    from clarifai.client.model_client import ModelClient

    assert "names no model" in server.calls.predict(request("", text("a"))).status.details
    with serve_clarifai(write_files(tmp_path, MODELS) / "words.py") as lone:
        client = ModelClient.from_local_grpc(int(lone.grpc.rpartition(":")[2]))
        assert client.predict("a", times=2) == "AA"
        assert list(client.generate("a b")) == ["A", "B"]
        assert list(client.stream(iter("ab"))) == ["0 A", "1 B"]


def test_a_key_or_a_session_token_is_checked_and_a_refusal_is_a_status(sdk, tmp_path, monkeypatch):
    monkeypatch.delenv("CLARIFAI_PAT", raising=False)
    with serve_clarifai(write_files(tmp_path, MODELS) / "words.py", env={"INFERRY_API_KEY": "test-key"}) as locked:
        assert sdk("words", locked.base, pat="test-key").predict("a") == "A"
        with pytest.raises(Exception, match="the key is wrong"):
            sdk("words", locked.base, pat="wrong")
        calls, asked = locked.calls, request("words", text("a"))
        assert raws([calls.predict(asked, metadata=[("x-clarifai-session-token", "test-key")])]) == ["A"]
        refused = [calls.predict(asked), *calls.generate(asked), *calls.stream(iter([asked]))]
        for key in ("wrong", "test-key"):
            refused.append(
                stub_of(ClarifaiChannel.get_json_channel(f"http://{locked.http}"), key)("PostModelOutputs", asked)
            )
        assert [each.status.code for each in refused] == [codes.CONN_KEY_INVALID] * 4 + [codes.SUCCESS]


def test_rest_with_the_makers_json_channel(rest):
    answer = rest("PostModelOutputs", request("words", text("é"), text("refuse"), version_id="1"))
    assert (answer.status.code, raws([answer])) == (codes.MIXED_STATUS, ["É", ""])
    data = rest("PostModelOutputs", request("vision", {"image": {"base64": PNG}})).outputs[0].data
    assert (data.int_value, scores(data.concepts)[1]) == (len(PNG), ("cat", 0.9))
    answer = rest(
        "PostModelOutputs", request("words", typed("predict", text={"string_value": "a"}, times={"int_value": 2}))
    )
    assert answer.outputs[0].data.parts[0].data.string_value == "AA"
    assert rest("GetModel", service_pb2.GetModelRequest(user_app_id=OWNER, model_id="words")).model.id == "words"
    asked = service_pb2.GetModelVersionRequest(user_app_id=OWNER, model_id="words", version_id="1")
    assert len(rest("GetModelVersion", asked).model_version.method_signatures) == 3
    assert len(rest("ListModels", service_pb2.ListModelsRequest(user_app_id=OWNER, per_page=2)).models) == 2
    assert rest("PostModelOutputs", request("absent", text("a"))).status.code == codes.MODEL_DOES_NOT_EXIST


@pytest.mark.parametrize(
    ("path", "words", "status", "code"),
    [
        ("/v2/models/words", ["a"], 200, codes.SUCCESS),
        ("/v2/models/words/versions/1", ["a"], 200, codes.SUCCESS),
        (f"{LONG}/words/versions/1", ["a", "raise"], 207, codes.MIXED_STATUS),
        (f"{LONG}/words", ["refuse"], 400, codes.FAILURE),
        (f"{LONG}/words", ["raise"], 500, codes.FAILURE),
        (f"{LONG}/words/versions/7", ["a"], 404, codes.MODEL_DOES_NOT_EXIST),
        (f"{LONG}/broken", ["a"], 503, codes.MODEL_DEPLOYMENT_FAILED),
    ],
)
def test_rest_has_an_http_status_to_match(server, path, words, status, code):
    reply = server.post(f"{path}/outputs", {"inputs": [{"data": text(word)} for word in words]})
    assert (reply.status, reply.json["status"]["code"]) == (status, code)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (b"", "at least one input"),
        (b"{", "JSON"),
        (b"[1]", "malformed request"),
        (b"null", "malformed request"),
        (b'{"inputs": 1}', "malformed request"),
        (b'{"inputz": []}', "inputz"),
        (b'{"inputs": [{"data": {"image": {"base64": "a"}}}]}', "malformed request"),
        (b'{"inputs": [{"data": {"metadata": {"a": 1%b}}}]}' % (b"0" * 400), "malformed request"),
        (b'{"inputs": [%b]}' % (b'{"data": {"parts": [' * 200 + b"]}}" * 200), "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_malformed_rest_body_gets_a_status_that_names_the_cause(server, body, why):
    reply = server.post("/v2/models/words/outputs", body)
    assert (reply.status, reply.json["status"]["code"]) == (400, codes.INPUT_INVALID_ARGUMENT)
    assert why in reply.json["status"]["details"]


def array(**fields):
    return typed("predict", x={"ndarray": {"buffer": bytes(8), "shape": [2], "dtype": "float32"} | fields})


def with_params(model, data, **params):
    (made := request(model, data)).model.model_version.output_info.params.update(params)
    return made


@pytest.mark.parametrize(
    ("asked", "why"),
    [
        (b"\xff\xff", "PostModelOutputsRequest"),
        (request("words"), "at least one input"),
        (request("words", *[{}] * 4097), "at most 4096 inputs"),
        (request("words", typed("predikt")), "did you mean 'predict'?"),
        (request("words", typed("_INFERRY_1")), "unknown method"),
        (request("words", typed("predict", txt={})), "did you mean 'text'?"),
        (request("words", typed("predict", text={"int_value": 1})), "argument 'text': expected STR, got int_value"),
        (request("words", {"parts": [{"id": "text"}] * 2}), "it came twice"),
        (request("words", {"image": {"base64": PNG}}), "the input has image, which the model does not take"),
        (request("vision", {}), "image"),
        (with_params("words", text("a"), tines=2), "tines"),
        (request("echo", array(shape=[3])), "expected 12 bytes"),
        (request("echo", array(dtype="object")), "the dtype 'object'"),
        (request("echo", array(shape=[2**31 - 1] * 3)), "expected at most"),
        (request("shapes", {"concepts": [{"metadata": {"a": float("nan")}}]}), "only what JSON can hold"),
        (request("open", typed("predict", columns={})), "expected an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_gets_a_status_that_names_the_cause_in_each_kind_of_call(server, asked, why):
    calls = server.calls
    for answer in (calls.predict(asked), *calls.generate(asked), *calls.stream(iter([asked]))):
        assert answer.status.code != codes.SUCCESS
        assert why in answer.status.details
    assert raws([calls.predict(request("words", text("a")))]) == ["A"]


@pytest.mark.parametrize("piece", [b"\xff\xff", request("words", {"int_value": 1})], ids=["bytes", "type"])
def test_a_malformed_piece_ends_its_stream_after_the_answers_before_it(server, piece):
    pieces = queue.Queue()
    answers = server.calls.stream(iter(pieces.get, None))
    pieces.put(request("words", text("a")))
    assert raws([next(answers)]) == ["0 A"]
    pieces.put(piece)
    assert [each.status.code for each in answers] == [codes.INPUT_INVALID_ARGUMENT]
    pieces.put(None)


def test_a_model_class_keeps_its_own_signatures_and_methods(sdk, types):
    model = sdk("theirs")
    assert [model.predict("a"), model.predict("a", times=2), model.predict(""), model.ping()] == [
        "A!",
        "AA!",
        "!",
        True,
    ]
    assert model.predict([{"text": "a"}, {"text": "b"}]) == ["A!", "B!"]
    assert raws([model.predict_by_bytes(b"a"), *model.generate_by_bytes(b"a b")]) == ["A!", "A!", "B!"]
    assert list(model.spell("ab")) == ["a", "b"]
    assert list(model.totals(iter([types.NamedFields(name="ab", n=1), types.NamedFields(name="c", n=5)]))) == [2, 7]
    np.testing.assert_array_equal(model.scale(np.eye(2, dtype="f4"), 3), np.eye(2, dtype="f4") * 3, strict=True)
    found = model.look(types.Image(bytes=PNG))
    assert (found.concepts[0].id, found.regions[0].box, found.image.bytes) == ("c1", [0, 0.25, 0.5, 1], PNG)
    joined, [got], note, more = model.nested(("a", b"\xff"), [np.eye(2, dtype="i2")], types.Text("é"), {"k": [1, None]})
    assert (joined, got.dtype, got.tolist(), note.text, more) == (
        b"a\xff",
        "i2",
        [[1, 0], [0, 1]],
        "é",
        {"k": [1, None]},
    )


def test_an_untyped_call_may_name_its_method_among_its_parameters(sdk):
    assert raws(sdk("theirs").generate_by_bytes(b"ab", inference_params={"method": "spell"})) == ["a", "b"]
    data = sdk("theirs").predict_by_bytes(PNG, "image", {"method": "look"}).outputs[0].data
    assert scores(data.concepts) == [("cat", 0.5)]
    assert raws(sdk("theirs").stream_by_bytes(iter([b"ab", b"c"]), "text", {"method": "spell"})) == ["a", "b", "c"]


def test_a_typed_call_goes_by_its_own_name_whatever_its_parameters_say(server):
    answer = server.calls.predict(with_params("theirs", typed("predict", text={"string_value": "a"}), method="ping"))
    assert answer.outputs[0].data.parts[0].data.string_value == "A!"


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_model_class_answers_our_client(server, scheme):
    with inferry.Client(f"{scheme}://{getattr(server, scheme)}") as client:
        model = client.model("theirs")
        assert model.predict(text=["a", "b"], times=2)["output"].tolist() == ["AA!", "BB!"]
        assert [each["output"][0] for each in model.generate(text="a b")] == ["A!", "B!"]
        assert [each["output"][0] for each in model.stream([{"text": ["a", "b"]}, {"text": "c"}])] == [
            "0 a",
            "1 b",
            "2 c",
        ]
        assert list(model.stream([])) == []
        assert [
            each.outputs["output"][0] for each in model.infer({"text": ["ab"]}, parameters={"method": "spell"})
        ] == ["a", "b"]
        [scaled] = model.infer({"x": np.eye(2)}, parameters={"method": "scale", "factor": 3})
        assert scaled.outputs["output"].tolist() == [[3, 0], [0, 3]]
        with pytest.raises(inferry.ModelError, match="ValueError: cannot take that"):
            model.predict(text="raise")


def test_a_model_class_answers_json_and_graphpipe(server, web):
    assert server.predict("theirs", ["a", "b"]).json["predictions"] == ["A!", "B!"]
    [found] = server.predict("theirs", [f"{web.url}/cat.png"], parameters={"method": "look"}).json["predictions"]
    assert found["concepts"] == [{"name": "cat", "value": 0.5, "clarifai": {"id": "c1"}}]
    assert found["regions"][0]["box"] == [0, 0.25, 0.5, 1]
    events = server.post("/v2/models/theirs/generate_stream", {"text": "ab", "parameters": {"method": "spell"}}).body
    assert [json.loads(each.removeprefix(b"data: "))["output"] for each in events.split(b"\n\n")[:-1]] == ["a", "b"]
    uri = f"http://{server.http}/graphpipe/theirs"
    assert graphpipe.execute(uri, ["a"]).tolist() == [b"A!"]
    assert graphpipe.execute(uri, [1.5], config={"method": "scale"}).tolist() == [3]
    assert graphpipe.execute_multi(uri, [], config={"method": "ping"})[0].tolist() == [1]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"pair": ["a"]}, "input 'pair': expected 2 items, got 1"),
        ({"arrays": [["a"]]}, "input 'arrays': expected NDARRAY, got a list"),
        (
            {"arrays": [{"dtype": "U500000000", "data": [1] * 10_000}]},
            "input 'arrays': expected NDARRAY, got an object",
        ),
    ],
)
def test_a_value_that_a_model_class_cannot_be_given_is_the_callers_fault(server, change, why):
    row = {"pair": ["a", ""], "arrays": [], "note": "", "more": {}} | change
    reply = server.predict("theirs", [row], parameters={"method": "nested"})
    assert (reply.status, reply.error) == (400, why)


def test_a_model_of_ours_may_use_a_model_class_that_it_imports(server):
    assert server.predict("wrapper", ["a"]).json["predictions"] == ["outer inner"]


def test_none_is_never_read_as_zero_or_false(sdk, tmp_path):
    source = "def predict(text: str) -> {} | None:\n    return None\n"
    folder = write_files(tmp_path, {f"no-{kind}.py": source.format(kind) for kind in ("float", "int", "bool")})
    with serve_clarifai(folder) as own:
        assert np.isnan(sdk("no-float", own.base).predict(text="a"))
        for name in ("no-int", "no-bool"):
            with pytest.raises(Exception, match="got None, for which Clarifai has no value"):
                sdk(name, own.base).predict(text="a")
