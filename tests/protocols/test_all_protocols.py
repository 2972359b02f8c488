"""What holds across every protocol: one batch for all, and `--debug`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from graphpipe import remote
from support.clarifai_api import request, serve_clarifai, text
from support.scripted import MODEL, Scripted
from support.server import write_files

import inferry

pytestmark = pytest.mark.filterwarnings("ignore:numElems is deprecated")


class Failed(Exception):
    pass


def through_triton(module, address, model, word):
    tensor = module.InferInput("word", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([word], object))
    with module.InferenceServerClient(address) as client:
        return client.infer(model, [tensor]).as_numpy("output")[0].decode()


def v2_http(server, model, word):
    return through_triton(tritonclient.http, server.http, model, word)


def v2_grpc(server, model, word):
    return through_triton(tritonclient.grpc, server.grpc, model, word)


def v1(server, model, word):
    if (reply := server.predict(model, [word])).status != 200:
        raise Failed(reply.error)
    return reply.json["predictions"][0]


def graphpipe(server, model, word):
    return remote.execute(f"http://{server.http}/graphpipe/{model}", np.array([word]))[0].decode()


def clarifai_grpc(server, model, word):
    answer = server.calls.predict(request(model, text(word)))
    if answer.status.details:
        raise Failed(answer.status.details, *answer.status.stack_trace)
    return answer.outputs[0].data.text.raw


def clarifai_rest(server, model, word):
    answer = server.post(f"/v2/models/{model}/outputs", {"inputs": [{"data": text(word)}]}).json
    if "details" in answer["status"]:
        raise Failed(answer["status"]["details"], *answer["status"].get("stack_trace", ()))
    return answer["outputs"][0]["data"]["text"]["raw"]


def job(server, model, word):
    with inferry.Client(f"http://{server.http}") as client:
        return client.model(model).submit({"word": [word]}).result()["output"][0]


def events(server, model, word):
    reply = server.post(f"/v2/models/{model}/generate_stream", {"word": word})
    raise Failed(json.loads(reply.body.removeprefix(b"data: "))["error"])


def v2_stream(server, model, word):
    with inferry.Client(f"grpc://{server.grpc}") as client:
        return list(client.model(model).infer({"word": [word]}))


def clarifai_stream(server, model, word):
    [answer] = server.calls.stream(iter([request(model, text(word))]))
    raise Failed(answer.status.details, *answer.status.stack_trace)


PROTOCOLS = [v2_http, v2_grpc, v1, graphpipe, clarifai_grpc, clarifai_rest, job]
#: A batch leaves as soon as it has one row from each, and no sooner.
WHEN_FULL = f"max_wait_ms = 60000\nmax_batch_size = {len(PROTOCOLS)}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {"m/model.py": MODEL, "full/model.py": MODEL, "full/inferry.toml": WHEN_FULL}
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(folder):
    with serve_clarifai(folder) as server:
        yield server


@pytest.fixture(scope="module")
def debugged(folder):
    with serve_clarifai(folder / "m", "--debug") as server:
        yield server


def test_requests_from_all_protocols_share_one_batch_and_each_has_its_own_answer(server, folder):
    names = [ask.__name__ for ask in PROTOCOLS]
    with ThreadPoolExecutor(len(PROTOCOLS)) as pool:
        answers = list(pool.map(lambda ask: ask(server, "full", ask.__name__), PROTOCOLS))
    assert answers == [name.upper() for name in names]
    assert [sorted(batch) for batch in Scripted(server, folder / "full", None).calls] == [sorted(names)]


@pytest.mark.parametrize("ask", [*PROTOCOLS, events, v2_stream, clarifai_stream])
def test_only_debug_adds_the_traceback(server, debugged, ask):
    def error_from(server):
        with pytest.raises(Exception, match="ValueError: cannot take raise") as raised:
            ask(server, "m", "raise")
        return str(raised.value)

    for sign in ("Traceback (most recent call last):", "model.py", "in obey"):
        assert sign in error_from(debugged)
        assert sign not in error_from(server)
