"""TensorFlow Serving's REST API, as its documentation describes it."""

import numpy as np
import pytest
from support.server import serve, write_files

MATRIX = """
from typing import Annotated
import inferry, numpy as np

def predict(x: Annotated[np.ndarray, inferry.Tensor("float32", (-1, 2))]) -> np.ndarray:
    return x * 2
"""
MODELS = {
    "double/3/model.py": MATRIX,
    "pair.py": """
        from typing import TypedDict
        import numpy as np

        class Sizes(TypedDict):
            size: int
            copy: bytes

        def predict(tag: str, data: bytes) -> Sizes:
            return {"size": len(tag), "copy": data}
    """,
    "uneven.py": "def predict(a, b):\n    return {'sum': a.sum(), 'b': b}",
    "broken.py": "raise ValueError('no')\ndef predict(x): ...",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), MODELS)) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        ("double", [[1, 2], [3, 4]], [[2, 4], [6, 8]]),
        ("double", {"x": [[1, 2]]}, [[2, 4]]),
        ("double", np.ones((40_000, 2)).tolist(), np.full((40_000, 2), 2).tolist()),
        ("pair", {"tag": ["a", "bc"], "data": [{"b64": "/w=="}] * 2}, {"size": [1, 2], "copy": [{"b64": "/w=="}] * 2}),
        ("pair", {"tag": "a", "data": {"b64": "/w=="}}, {"size": [1], "copy": [{"b64": "/w=="}]}),
        ("uneven", {"a": [1, 2, 3], "b": [[1.5]]}, {"sum": [6], "b": [[1.5]]}),
    ],
    ids=range(6),
)
def test_the_columnar_form_is_answered_by_column(server, model, inputs, outputs):
    body = {"signature_name": "serving_default", "inputs": inputs}
    assert server.post(f"/v1/models/{model}:predict", body).json == {"outputs": outputs}


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("double", {"inputs": [[1, 2]], "instances": [[1, 2]]}, "exactly one of"),
        ("double", {}, "exactly one of"),
        ("double", {"inputs": [[1, 2, 3]]}, "expected [-1, 2]"),
        ("double", {"inputs": {"y": [[1, 2]]}}, "unexpected inference input 'y'"),
        ("double", {"instances": [[1, 2]], "signature_name": "classify"}, "unknown signature_name 'classify'"),
        ("pair", {"inputs": ["a"]}, "a tensor for each input"),
        ("pair", {"inputs": {"tag": ["a"], "data": [{"b64": "!"}]}}, "expected base64"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(server, model, body, message):
    reply = server.post(f"/v1/models/{model}:predict", body)
    assert reply.status == 400
    assert message in reply.error


@pytest.mark.parametrize("path", ["double", "double/versions/3"])
def test_the_status_and_the_metadata(server, path):
    available = {"version": "3", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.get(f"/v1/models/{path}").json == {
        "name": "double",
        "ready": True,
        "model_version_status": [available],
        **{"id": "double", "object": "model", "created": 0, "owned_by": "inferry"},  # These are for OpenAI's clients.
    }
    metadata = server.get(f"/v1/models/{path}/metadata").json
    assert metadata["model_spec"] == {"name": "double", "signature_name": "", "version": "3"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "2", "name": ""}], "unknown_rank": False}
    assert signature["inputs"] == {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "x:0"}}
    assert signature["outputs"]["output"]["tensor_shape"]["unknown_rank"]


def test_a_model_that_has_failed_has_ended_with_an_error(server):
    reply = server.get("/v1/models/broken")
    [status] = reply.json["model_version_status"]
    assert (reply.status, status["state"], status["status"]["error_code"]) == (503, "END", "UNAVAILABLE")
    assert server.get("/v1/models/double/versions/2").status == server.get("/v1/models/other/metadata").status == 404
