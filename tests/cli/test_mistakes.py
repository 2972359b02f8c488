"""What new users get wrong is either understood or named, and never passed over."""

import io

import numpy as np
import PIL.Image
import pytest
from support.discovery import discover
from support.server import run_inferry, serve, write_files

import inferry

SHOUT = "def predict(text: str, repeat: int = 1) -> str:\n    return text.upper() * repeat"
ONCE = "repeatable = false"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"shout.py": SHOUT, "bare.py": "def predict(text):\n    return text.upper()"}
    files["size.py"] = "import inferry\ndef predict(image: inferry.Image) -> int:\n    return image.to_pil().width"
    with serve(write_files(tmp_path_factory.mktemp("models"), files)) as server:
        yield server


def test_options_in_the_query_count_beside_json(server):
    assert server.post("/v1/models/shout:predict?repeat=2&trace=x", {"instances": ["a"]}).json == {
        "predictions": ["AA"]
    }
    assert server.post("/v2/models/shout/generate?repeat=2", {"text": "a"}).json["output"] == "AA"
    assert "in the query and in the body" in server.post("/v2/models/shout/generate?repeat=2", {"repeat": 3}).error


@pytest.mark.parametrize("body", [{"instances": ["a"], "paramters": {"repeat": 2}}, ["a"], {"text": "a"}])
def test_a_body_of_another_form_is_shown_the_right_one(server, body):
    reply = server.post("/v1/models/shout:predict", body)
    assert reply.status == 400
    assert 'send {"instances": [...]}, with "parameters"' in reply.error


def test_what_kserve_and_tensorflow_serving_clients_add_is_taken(server):
    assert server.get("/").json == {"status": "alive"}
    assert server.predict("shout", ["a"], signature_name="serving_default").status == 200


def test_a_files_name_is_corrected_to_its_models(server):
    assert server.predict("shout.py", ["a"]).error.endswith("did you mean 'shout'?")


def test_a_missing_hint_is_named_when_the_model_trips_over_it(server):
    assert "with no hint, text is an array: try `text: str`" in server.predict("bare", ["a"]).error


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"one/net.onnx": "", "one/net.toml": ONCE}, "."),
        ({"one/net.onnx": "", "one/inferry.toml": ONCE}, "one/net.onnx"),
        ({"one/1/model.py": SHOUT, "one/1/inferry.toml": ONCE}, "one"),
    ],
)
def test_settings_are_read_wherever_they_are_put(tmp_path, files, path):
    [spec] = discover([write_files(tmp_path, files) / path]).values()
    assert not spec.settings.repeatable


def test_two_settings_files_are_an_error(tmp_path):
    write_files(tmp_path, {"one/net.onnx": "", "one/net.toml": ONCE, "one/inferry.toml": ""})
    assert "expected one settings file" in str(discover([tmp_path])["one"])


@pytest.mark.parametrize("stray", ["2024/svc.onnx", "model.onnx"])
def test_models_that_a_stray_entry_hides_are_named(tmp_path, caplog, stray):
    assert len(discover([write_files(tmp_path, {stray: "", "shout.py": SHOUT, "other/model.py": SHOUT})])) == 1
    assert caplog.messages == [
        f"{name} is not served: {stray} makes {tmp_path.name}/ one model" for name in ("other", "shout.py")
    ]


def test_an_image_may_be_an_open_file_but_not_its_name_or_its_pixels(server, tmp_path):
    PIL.Image.new("RGB", (3, 2)).save(path := tmp_path / "cat.png")
    with inferry.Client(server.http) as client:
        assert client.model("size").predict(io.BytesIO(path.read_bytes()))["output"] == [3]
        for value, advice in ((str(path), r"give Path\("), (np.zeros((2, 3, 3), np.uint8), "fromarray")):
            with pytest.raises(inferry.InvalidInput, match=advice):
                client.model("size").predict(value)
    assert f"write image=@{path}" in run_inferry("infer", server.http, "size", f"image={path}").stderr


def test_a_plugin_that_would_do_nothing_is_refused(server):
    async def plugin(request): ...

    with inferry.Client(server.http) as client:
        for wrong in (plugin, inferry.BearerAuth, None):
            for use in (client.register_plugin, inferry.BearerAuth):
                with pytest.raises(TypeError, match="a plain function"):
                    use(wrong)


def test_a_wait_for_readiness_ends_with_the_reason(server):
    with inferry.Client(server.http) as client, pytest.raises(inferry.DeadlineExceeded, match="did you mean 'shout'"):
        client.wait_until_ready("shuot", timeout=0)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ('def predict(word: str) -> str: return shout.predict(text=word)["output"][0]', 0, "HI"),
        ("def predict(word: str) -> str: return shout.predict(txt=word)", 1, "'pipe' called 'shout': unexpected"),
        ('async def predict(word: str) -> str: return shout.predict(word)["output"][0]', 0, "use inferry.async_model"),
        ("async def stream(word: Iterator[str]): yield word", 1, "gets an AsyncIterator"),
    ],
)
def test_check_tries_a_pipeline_beside_the_models_that_it_calls(tmp_path, body, status, said):
    head = 'from collections.abc import Iterator\nimport inferry\nshout = inferry.model("shout")\n'
    write_files(tmp_path, {"shout.py": SHOUT, "pipe.py": head + body})
    ended = run_inferry("check", tmp_path / "pipe.py", tmp_path / "shout.py", "word=hi", "--model", "pipe")
    assert (ended.returncode, said in ended.stdout + ended.stderr) == (status, True), ended


def test_a_name_from_the_hub_is_shown_its_scheme():
    with pytest.raises(inferry.LoadError, match="is hf://distilbert/distilgpt2"):
        discover(["distilbert/distilgpt2"])
