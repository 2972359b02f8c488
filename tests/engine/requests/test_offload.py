"""Costly requests and responses are converted away from the event loop, and come out as small ones do."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.scripted import is_gone
from support.server import children_running, serve, wait_for, write_files

from inferry.core.request import MAX_NAMES
from inferry.engine.requests import offload_process

MODELS = {
    "shout.py": "import inferry\n@inferry.batched(max_size=4096)\ndef predict(x: list[str]) -> list[str]: return x",
    "shout.toml": '[rename]\nsame = "other"',
    "scores.py": "import numpy as np\ndef predict(x: np.ndarray) -> np.ndarray:\n    return np.arange(x[0]) / 2",
}
WORDS = ["same", *(f"wort {index} ü" for index in range(100_000))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), MODELS)) as server:
        yield server


def helpers(server):
    return children_running(server.process.pid, offload_process.__name__)


def test_many_strings_are_renamed_and_come_back_whole_as_an_answer_and_as_a_job(server):
    expected = {"predictions": ["other", *WORDS[1:]]}
    with ThreadPoolExecutor(6) as pool:
        assert [reply.json for reply in pool.map(lambda _: server.predict("shout", WORDS), range(6))] == [expected] * 6
    assert 0 < len(helpers(server)) <= 4
    assert server.request("PUT", "/v1/models/shout/jobs/one", {"instances": WORDS}).status == 202
    assert server.get("/v1/models/shout/jobs/one?wait=60").json["result"] == expected


def test_a_mistake_in_a_large_body_is_named_and_a_dead_helper_is_replaced(server):
    reply = server.predict("shout", [*WORDS, 5])
    assert (reply.status, f"at element {len(WORDS)}" in reply.error) == (400, True)
    killed = helpers(server)
    assert killed
    for helper in killed:
        helper.kill()
    wait_for(lambda: all(map(is_gone, killed)))
    assert server.predict("shout", WORDS).status == 200


def test_the_highest_classes_of_a_large_output(server):
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [100_000]}
    body = {"inputs": [tensor], "outputs": [{"name": "output", "parameters": {"classification": 50_000}}]}
    classes = server.post("/v2/models/scores/infer", body).json["outputs"][0]["data"]
    assert (len(classes), classes[0]) == (50_000, "49999.500000:99999")


@pytest.mark.parametrize(
    ("route", "form"),
    [
        ("/v1/models/shout:predict", '{"instances": [KEYS]}'),
        ("/v1/models/shout:predict", '{"instances": ["a"], "parameters": KEYS}'),
        ("/v2/models/shout/generate", "KEYS"),
        ("/v2/models/shout/infer", '{"inputs": [], "parameters": KEYS}'),
    ],
)
def test_a_request_with_too_many_names_is_refused(server, route, form):
    keys = json.dumps(dict.fromkeys(map(str, range(MAX_NAMES + 1)), 1))
    reply = server.post(route, form.replace("KEYS", keys).encode())
    assert (reply.status, f"at most {MAX_NAMES}" in reply.error) == (413, True)
