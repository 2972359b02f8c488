"""ModelStreamInfer under Triton's rules, `/generate`, `/generate_stream` and gRPC-Web, with unmodified clients."""

import asyncio
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
from support.net import INFER, PATIENCE_S, Http1, Http2, channel, failure, framed, head
from support.server import FRONTS, serve, write_files
from support.streaming import STREAM_INFER, StreamResponse, message, models_of, streaming, unique

FILES = {
    "plain/model.py": """
        def predict(word: str) -> str:
            return word.upper()
    """,
    "counts/model.py": """
        from collections.abc import Iterator

        def generate(word: str, count: int = 2) -> Iterator[dict]:
            for number in range(count):
                yield {"number": number}
    """,
    **streaming("sync", "Sync"),
    **streaming("async", "Async", "max_streams = 2000\nmax_queue = 2000"),
    **streaming("narrow", "Sync", "max_streams = 1"),
}
each_front = pytest.mark.parametrize("server", FRONTS, indirect=True)


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), FILES)
    with serve(folder, front=getattr(request, "param", "listener")) as server:
        server.models = folder
        yield server


@pytest.fixture
def named(server):
    with models_of(server) as named:
        yield named


def inputs(word):
    return [tritonclient.grpc.InferInput("word", [1], "BYTES").set_data_from_numpy(np.array([word], object))]


def seen(result, error):
    """An answer's id, its text and whether it is final; or an error's status and message."""
    if error is not None:
        return error.status(), error.message()
    response, output = result.get_response(), result.as_numpy("output")
    assert "triton_final_response" in response.parameters
    final = response.parameters["triton_final_response"].bool_param
    return response.id, None if output is None else output[0].decode(), final


class Triton:
    def __init__(self, client):
        self.client, self._answers = client, queue.Queue()

    def start(self, **keywords):
        self.client.start_stream(lambda result, error: self._answers.put((result, error)), **keywords)
        return self

    def send(self, model, word, id="", **keywords):
        self.client.async_stream_infer(model, inputs(word), request_id=id, **keywords)

    def read(self):
        return seen(*self._answers.get(timeout=PATIENCE_S))

    def rest(self):
        self.client.stop_stream()
        return [self.read() for _ in range(self._answers.qsize())]


@pytest.fixture
def triton(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        yield Triton(client)
        client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize("name", ["sync", "async"])
def test_tritonclient_reads_chunks_as_they_come_and_a_final_response_only_on_request(triton, named, name):
    wait = unique("wait")
    triton.start().send(name, f"a {wait} b", "1", enable_empty_final_response=True)
    assert triton.read() == ("1", "A", False)
    named(name).touch(wait)
    assert [triton.read(), triton.read()] == [("1", "B", False), ("1", None, True)]
    triton.send(name, "skip", "2", enable_empty_final_response=True)
    assert triton.read() == ("2", None, True)
    triton.send(name, "c", "3")
    assert triton.rest() == [("3", "C", False)]


def test_the_asyncio_client_streams_both_ways(server):
    async def converse():
        answers = asyncio.Queue()

        async def requests():
            for word in "abc":
                sequence = {"sequence_id": 7, "sequence_start": word == "a", "sequence_end": word == "c"}
                more = {"parameters": {"method": "stream"}, "request_id": word}
                yield {"model_name": "sync", "inputs": inputs(word), **sequence, **more}
                await answers.get()
            yield {"model_name": "plain", "inputs": inputs("d")}

        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc) as client:
            async for answer in client.stream_infer(requests()):
                answers.put_nowait(None)
                yield seen(*answer)

    async def collect():
        return [answer async for answer in converse()]

    assert asyncio.run(collect()) == [("a", "A", False), ("a", "B", False), ("a", "C", False), ("", "D", True)]


def test_plain_answers_keep_their_order_while_chunks_pass_them(triton, named):
    wait = unique("wait")
    triton.start().send("async", f"{wait} a", "1", parameters={"method": "predict"})
    triton.send("plain", "b", "2")
    triton.send("absent", "c", "3")
    triton.send("plain", "d", "4")
    triton.send("sync", "e", "5")
    assert triton.read() == ("5", "E", False)
    named("async").touch(wait)
    unknown = (None, "Request for unknown model: 'absent' is not found")
    assert triton.rest() == [("1", "A", True), ("2", "B", True), unknown, ("4", "D", True)]


def test_an_error_is_a_message_and_the_call_stays_open(triton):
    triton.start().send("sync", "a refuse", "1")
    assert [triton.read(), triton.read()] == [("1", "A", False), (None, "will not take refuse")]
    triton.send("plain", "b", "2")
    assert triton.rest() == [("2", "B", True)]


def test_an_errors_message_has_its_requests_id_and_the_call_ends_well(server):
    requests = [message("plain", None, "1"), message("absent", "a", "2"), framed(b"\xff"), message("plain", "a", "4")]
    with channel(server.grpc) as connection:
        call = connection.stream_stream(STREAM_INFER, None, StreamResponse.FromString)(each[5:] for each in requests)
        answers = [(answer.infer_response.id, bool(answer.error_message)) for answer in call]
    assert (answers, call.code().name) == ([("1", True), ("2", True), ("", True), ("4", False)], "OK")


@pytest.mark.parametrize(("word", "code"), [("refuse", "INVALID_ARGUMENT"), ("raise", "INTERNAL")])
def test_with_triton_grpc_error_the_first_error_ends_the_call_with_its_code(triton, named, word, code):
    tag, wait = unique(), unique("wait")
    triton.start(headers={"triton_grpc_error": "true"}).send("async", wait, parameters={"tag": tag})
    named("async").wait_for(wait)
    triton.send("sync", f"a {word}")
    assert triton.read() == ("", "A", False)
    status, text = triton.read()
    assert (status, f"take {word}" in text) == (f"StatusCode.{code}", True)
    named("async").wait_for(f"finally {tag}")


def test_after_a_half_close_all_that_is_in_flight_is_answered(named):
    model, wait = named("async"), unique("wait")
    call = model.converse()
    call.send(f"{wait} a")
    call.send(f"{wait} b", method="predict")
    call.end().client.sync()
    model.touch(wait)
    assert (sorted(call.rest()), call.status) == (["A", "B"], 0)


def test_cancelling_the_call_cancels_all_its_requests(triton, named):
    model, tags = named("narrow"), [unique(), unique()]
    triton.start()
    for tag in tags:
        triton.send("narrow", unique("until"), parameters={"tag": tag})
    triton.send("plain", "a")
    while triton.read() != ("", "A", True):
        pass
    model.wait_for(f"open {tags[0]}")
    triton.client.stop_stream(cancel_requests=True)
    assert model.generate("b").rest() == ["B"]
    assert (f"finally {tags[0]}" in model.notes, f"open {tags[1]}" in model.notes) == (True, False)


@pytest.mark.parametrize("ids", [(1, 2), ("one", "two")])
def test_each_sequence_id_feeds_a_stream_of_its_own(triton, ids):
    triton.start()
    for id in ids:
        start = {"sequence_start": True, "enable_empty_final_response": True, "parameters": {"method": "stream"}}
        triton.send("sync", f"set-{id}", str(id), sequence_id=id, **start)
    for id in reversed(ids):
        triton.send("sync", "get", sequence_id=id, sequence_end=True)
        assert [triton.read(), triton.read()] == [(str(id), str(id), False), (str(id), None, True)]
    assert triton.rest() == []


def test_sequence_start_ends_the_stream_that_had_its_id(named):
    model, tag = named("narrow"), unique()
    call = model.stream("a", tag=tag)
    call.send("b", method="stream", sequence_id=1, sequence_start=True)
    assert ([call.read(), call.read()], f"end {tag}" in model.notes) == (["A", "B"], True)


def test_a_bad_piece_fails_its_stream_after_the_earlier_answers_and_later_pieces_are_dropped(named):
    call = named("sync").stream("a")
    wrong = message("sync", "b", sequence_id=1).replace(b"word", b"ward")
    call.client.send(call.call, wrong)
    call.feed("c")
    assert call.end().rest() == ["A", "error: unexpected inference input 'ward'; did you mean 'word'?"]


def test_a_queued_sequence_does_not_block_the_one_that_it_waits_for(named):
    call = named("narrow").stream("a")
    call.send(None, method="stream", sequence_id=2)
    call.feed(*"b" * 100, sequence_id=2)
    call.feed("c")
    assert sorted(call.end().rest()) == [
        "A",
        "C",
        "error: model 'narrow' has no room for another stream of this call (max_streams)",
    ]


def test_a_call_full_of_open_sequences_refuses_one_more_and_still_reads_their_pieces(named):
    call = named("async").converse()
    for number in range(1, 1026):
        call.send(None, method="stream", sequence_id=number)
    call.feed("a")
    assert [call.read(), call.read()] == ["error: this call has 1024 streams with no sequence_end", "A"]
    call.send("b")
    assert call.end().rest() == ["error: this call has its limit of 1024 open streams"]


def test_more_plain_requests_than_a_call_holds_at_once_are_all_answered_in_order(named):
    call, words = named("async").stream(), [f"w{number}" for number in range(1500)]
    call.client.send(call.call, b"".join(message("async", word, method="predict") for word in words))
    assert call.end().rest() == [word.upper() for word in words]


@pytest.mark.parametrize(
    ("path", "body", "outputs"),
    [
        ("plain", {"word": "a"}, {"output": "A"}),
        ("plain/versions/1", {"word": ["a", "b"], "id": "mine"}, {"id": "mine", "output": ["A", "B"]}),
        ("sync", {"word": "a b", "method": "generate"}, {"output": "AB"}),
        ("sync", {"word": ["a", "b"], "parameters": {"method": "stream"}}, {"output": "AB"}),
        ("counts", {"word": "a", "parameters": {"count": 1}}, {"number": 0}),
        ("counts", {"word": "a", "count": 0}, {}),
    ],
)
@each_front
def test_generate_gives_one_flat_object(server, path, body, outputs):
    reply = server.post(f"/v2/models/{path}/generate", body)
    assert reply.json == {"model_name": path.partition("/")[0], "model_version": "1", **outputs}


@pytest.mark.parametrize(
    ("name", "body", "outputs"),
    [
        ("plain", {"word": "a\nb"}, [{"output": "A\nB"}]),
        ("sync", {"word": "é b", "id": "x"}, [{"id": "x", "output": "É"}, {"id": "x", "output": "B"}]),
        ("counts", {"word": "a", "count": 3}, [{"number": 0}, {"number": 1}, {"number": 2}]),
        ("counts", {"word": "a", "count": 0}, []),
    ],
)
@each_front
def test_generate_stream_gives_an_event_a_chunk_over_both_versions_of_http(server, name, body, outputs):
    path = f"/v2/models/{name}/generate_stream"
    reply = server.post(path, body)
    assert (reply.status, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
    *events, last = reply.body.split(b"\n\n")
    expected = [{"model_name": name, "model_version": "1", **each} for each in outputs]
    assert ([json.loads(event.removeprefix(b"data: ")) for event in events], last) == (expected, b"")
    with Http2(server.http2_port) as client:
        assert client.request(path, json.dumps(body).encode()).body == reply.body


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("name", "body", "status", "text"),
    [
        ("absent", {"word": "a"}, 404, "unknown model"),
        ("counts", {}, 400, "missing input 'word'"),
        ("counts", [], 400, "object"),
        ("counts", {"word": ["a", "b"]}, 400, "generate takes one row"),
        ("counts", {"word": "a", "count": "x"}, 400, "option 'count'"),
        ("counts", {"word": "a", "count": 1, "parameters": {"count": 1}}, 400, "got it twice"),
        ("counts", {"word": "a", "method": "generat"}, 400, "did you mean 'generate'"),
        ("sync", {"word": "refuse", "method": "generate"}, 400, "will not take"),
        ("sync", {"word": "raise", "method": "generate"}, 500, "ValueError"),
    ],
)
@each_front
def test_an_error_before_the_first_chunk_has_its_own_status(server, route, name, body, status, text):
    reply = server.post(f"/v2/models/{name}/{route}", body)
    assert (reply.status, text in reply.error) == (status, True), reply.error


@each_front
def test_a_plain_call_to_a_model_that_only_streams_is_unsupported(server):
    body = {"inputs": [{"name": "word", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}
    joined = server.post("/v2/models/counts/generate", {"word": "a"})
    for reply in (server.post("/v2/models/counts/infer", body), server.predict("counts", ["a"]), joined):
        assert (reply.status, "/generate_stream" in reply.error) == (501, True)
    with channel(server.grpc) as connection:
        assert failure(connection.unary_unary(INFER), message("counts", "a")[5:])[0] == "UNIMPLEMENTED"


def frames(body):
    while body:
        end = 5 + int.from_bytes(body[1:5])
        yield body[0], body[5:end]
        body = body[end:]


@each_front
def test_grpc_web_gets_each_chunk_as_it_is_made_and_then_its_trailers(server, named):
    wait = unique("wait")
    request = message("sync", f"a {wait} b")
    with Http1(server.port) as client:
        client.send(head("POST", STREAM_INFER, "Content-Type: application/grpc-web", f"Content-Length: {len(request)}"))
        client.send(request)
        assert client.reply(has_body=False).headers["content-type"] == "application/grpc-web+proto"
        body = b""
        while size := int(client.file.readline(), 16):
            body += client.file.read(size + 2)[:-2]
            named("sync").touch(wait)
    *chunks, trailers = frames(body)
    texts = [StreamResponse.FromString(data).infer_response.raw_output_contents[0][4:] for _, data in chunks]
    assert (texts, trailers) == ([b"A", b"B"], (0x80, b"grpc-status:0\r\n"))


@pytest.mark.parametrize("path", [INFER, STREAM_INFER])
@each_front
def test_grpc_web_gets_an_errors_code_in_its_last_frame(server, path):
    headers = {"Content-Type": "application/grpc-web+proto", "triton_grpc_error": "true"}
    [(flag, trailers)] = frames(server.post(path, message("absent", "a"), headers).body)
    assert (flag, trailers.startswith(b"grpc-status:5\r\n")) == (0x80, True)
