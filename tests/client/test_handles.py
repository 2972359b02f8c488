"""One suite for every model handle: embedded, over HTTP and over gRPC, each ordinary and async."""

import asyncio
import contextlib
import enum
import gc
import itertools
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from support.handle_models import MODELS, Gate, only
from support.handles import Awaited, Pieces, client_of, lists, running_loop, sockets_to, values
from support.server import under_uvicorn, wait_for, write_files

import inferry

pytestmark = pytest.mark.filterwarnings("error::ResourceWarning", "error::pytest.PytestUnhandledThreadExceptionWarning")
IMAGE = inferry.Image.from_pil(PIL.Image.new("RGB", (2, 3)))


@pytest.fixture(scope="module")
def loop():
    with running_loop() as loop:
        yield loop


@pytest.fixture(scope="module")
def servers(tmp_path_factory, loop):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    with (
        inferry.Server(folder) as server,
        Awaited(inferry.AsyncServer(folder), loop) as async_server,
        under_uvicorn(server.asgi()) as hosted,
    ):
        addresses = server.listen("127.0.0.1", 0, 0)._asdict()
        yield {"embedded": server, "async-embedded": async_server, "asgi": f"http://{hosted.http}", **addresses}


@pytest.fixture(
    scope="module", params=["embedded", "http", "grpc", "asgi", "async-embedded", "async-http", "async-grpc"]
)
def kind(request):
    return request.param


def opened(kind, servers, loop):
    if "embedded" in kind:
        return contextlib.nullcontext(servers[kind])
    return client_of(servers[kind[-4:]], loop if "async" in kind else None)


@pytest.fixture(scope="module")
def way(kind, servers, loop):
    """Whatever gives out handles."""
    with opened(kind, servers, loop) as way:
        yield way


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


@pytest.fixture
def pieces():
    yield (pieces := Pieces())
    pieces.put(None)


class Word(enum.Enum):
    A = "a"


@pytest.mark.parametrize("text", ["a", ["a"], ("a",), np.array(["a"]), pd.Series(["a"]), Word.A, [Word.A]], ids=type)
def test_an_input_may_be_a_single_value_a_list_or_an_array(way, text):
    model = way.model("repeat")
    assert lists(model.predict(text=text, repeat=np.int64(2))) == {"output": ["aa"]}
    assert lists(model.predict(text)) == {"output": ["a"]}


def test_an_array_of_any_datatype_and_size_comes_back_from_each_method_as_the_callers_own(way):
    dtypes = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]
    arrays = [np.arange(-3, 3).astype(dtype).reshape(2, 3).T for dtype in dtypes]
    arrays += [np.zeros((2, 0), "u1"), np.array([math.nan, -math.inf]), np.array([b"\xff\0", b""], object)]
    arrays += [np.arange(1_000_000.0)]
    model = way.model("whole")
    for x, streamed in zip(arrays, model.stream(arrays), strict=True):
        for got in (model.predict(x=x, mask=None), *model.generate(x), streamed):
            np.testing.assert_array_equal(got["x"], x, strict=True)
            assert got["x"].flags.writeable


@pytest.mark.parametrize("method", ["predict", "generate"])
def test_each_kind_of_input_option_and_output_keeps_its_type(way, method, tmp_path):
    def call(image, **options):
        got = getattr(way.model("kinds"), method)(image=image, x=[1, 2.0], **options)
        return got if method == "predict" else next(got)

    got = call(IMAGE, limit=None, salt=b"\xff", scale=math.nan, flag=np.True_)
    assert got["x"].dtype == np.uint8
    assert lists(got) == {
        "image": [IMAGE],
        "text": [r"(None, b'\xff', nan, True)"],
        "data": [b"\xff"],
        "concepts": [[{"name": "cat", "value": 0.5}]],
        "x": [[1, 2]],
    }
    for image in (IMAGE.data, IMAGE.to_pil(), write_files(tmp_path, {"cat": IMAGE.data}) / "cat"):
        assert lists(call(image)).items() >= {"image": [IMAGE], "text": ["(1, b'', inf, False)"]}.items()


@pytest.mark.parametrize(
    ("name", "value", "rows"),
    [
        ("messages", [{"text": "a"}, {"text": "b"}], [[{"text": "a"}, {"text": "b"}]]),
        ("messages", [[{"text": "a"}], []], [[{"text": "a"}], []]),
        ("messages", [[], [{"text": "a"}]], [[], [{"text": "a"}]]),
        ("messages", pd.Series([[{"text": "a"}], []]), [[{"text": "a"}], []]),
        ("messages", [None, [{"text": "a"}]], [[], [{"text": "a"}]]),
        ("span", (1, 2), [[1, 2]]),
        ("span", [(1, 2), (3, 4)], [[1, 2], [3, 4]]),
        ("span", np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        ("spans", [(1, 2), (3, 4)], [[[1, 2], [3, 4]]]),
        ("bag", [[1], [2]], [[[1], [2]]]),
        ("nulls", [None, 1], [[None, 1]]),
    ],
)
def test_a_structured_value_is_one_row_and_a_list_of_them_is_many(way, name, value, rows):
    assert way.model("nested").predict(**{name: value})["output"].tolist() == rows


def test_an_optional_structured_input_given_as_none_is_left_out(way):
    assert way.model("nested").predict(span=[(1, 2), (3, 4)], bag=None)["output"].tolist() == [[1, 2], [3, 4]]


def test_a_data_frame_is_sent_as_its_columns(way):
    table = pd.DataFrame({"n": pd.array([1, None]), "word": pd.Categorical([None, "é"]), "x": [0.5, 1]})
    expected = {"n": [1, None], "word": [None, "é"], "x": [0.5, 1]}
    model = way.model("table")
    assert lists(model.predict(table)) == lists(model.predict(table=table)) == expected
    assert lists(model.predict(**table)) == expected
    assert way.model("repeat").predict(pd.DataFrame({"text": ["a"]}))["output"].tolist() == ["a"]
    assert way.model("whole").predict(pd.DataFrame({"a": [0.5, 1]}))["x"].tolist() == [[0.5], [1]]


def test_config_describes_each_method(way):
    config = way.model("kinds").config
    assert (config.name, config.version, config.decoupled) == ("kinds", "1", False)
    assert [(each.name, each.kind, each.datatype) for each in config.inputs] == [
        ("image", "image", "BYTES"),
        ("x", "tensor", "UINT8"),
    ]
    assert config.options == {"limit": 1, "salt": b"", "scale": math.inf, "flag": False}
    assert way.model("among").config.max_batch_size == 4
    config = way.model("script").config
    assert (config.decoupled, list(config.methods)) == (True, ["generate", "stream"])


def test_infer_takes_parameters_outputs_and_an_id_for_any_model(way):
    [response] = way.model("whole", version=1).infer(inputs={"x": [[1]]}, outputs=["rank"], id="mine")
    assert (response.model_name, response.model_version, response.id) == ("whole", "1", "mine")
    assert lists(response.outputs) == {"rank": [2]}
    [response] = way.model("repeat", priority=1).infer({"text": "a"}, parameters={"repeat": 3})
    assert lists(response.outputs) == {"output": ["aaa"]}
    for parameters in ({}, {"method": "stream"}):
        responses = way.model("script").infer("a b", parameters=parameters, id="mine")
        assert [(each.id, each.outputs["output"].item()) for each in responses] == [("mine", "a"), ("mine", "b")]


def test_infer_sends_at_once(way, gate):
    sent = [way.model("among").infer({"n": n}) for n in range(4)]
    assert [next(responses).outputs["output"][0] for responses in sent] == [[n, 4] for n in range(4)]
    with way.model("script").infer("wait", parameters={"gate": gate.path}):
        wait_for(gate.reached)


def test_generate_gives_each_chunk_as_it_is_made(way, gate):
    chunks = way.model("script").generate("a wait b", gate=gate.path)
    assert values([next(chunks)]) == ["a"]
    gate.open()
    assert values(chunks) == ["b"]
    assert values(way.model("script").generate("")) == []
    assert values(way.model("repeat").generate("a", repeat=2)) == ["aa"]


def test_stream_answers_before_its_input_ends(way, pieces):
    chunks = way.model("nested").stream(pieces, prefix=">", salt=b"\xff")
    for piece in ({"text": "a"}, {"message": {"text": "a"}}):
        pieces.put(piece)
        assert values([next(chunks)]) == [">aff"]
    pieces.put(None)
    assert list(chunks) == list(way.model("script").stream([])) == []


def test_a_stream_ends_when_its_model_does_even_if_its_input_has_not(way, pieces):
    pieces.put("a")
    pieces.put("return")
    for inputs in (pieces, itertools.cycle(["a", "return"])):
        assert values(way.model("script").stream(inputs)) == ["a"]


def test_threads_share_a_handle_and_its_batches(way):
    script, scripts = way.model("script"), [f"{n} " * 10 for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(way.model("among").predict, range(4)))
        streams = pool.map(lambda text: values(script.generate(text)) + values(script.stream(text.split())), scripts)
        assert list(streams) == [text.split() * 2 for text in scripts]
    assert [answer["output"][0] for answer in answers] == [[n, 4] for n in range(4)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model("absent"), inferry.NotFound, "'absent'"),
        (lambda model: model("repeat", version=2), inferry.NotFound, "version 2"),
        (lambda model: model("repeat").predict(text="InvalidInput"), inferry.InvalidInput, "^as asked$"),
        (lambda model: model("repeat").predict(text=""), inferry.ModelError, "ZeroDivisionError"),
        (lambda model: model("repeat").predict(text=1), inferry.InvalidInput, "'text': expected a string"),
        (lambda model: model("repeat").predict("a", text="a"), inferry.InvalidInput, "got it twice"),
        (lambda model: model("repeat").predict("a", timeout=1), inferry.InvalidInput, "input 'timeout'"),
        (lambda model: model("repeat").predict("a", repeat=[1]), inferry.InvalidInput, "option 'repeat'"),
        (lambda model: model("repeat").predict("a", repeat="\ud800"), inferry.InvalidInput, "option 'repeat'"),
        (lambda model: model("whole").predict([[1], []]), inferry.InvalidInput, "'x': .* equal length"),
        (lambda model: model("whole").predict(np.ones(1, "c8")), inferry.InvalidInput, "'x': .*complex64"),
        (lambda model: model("whole").predict([np.array(1), object()]), inferry.InvalidInput, "'x'"),
        (lambda model: model("nested").predict(bag=[object()]), inferry.InvalidInput, "'bag': .* JSON"),
        (lambda model: model("nested").predict([1]), inferry.InvalidInput, "give the inputs by name"),
        (lambda model: model("kinds").predict(image=b"no", x=[1]), inferry.InvalidInput, "expected an image"),
        (lambda model: model("script").predict("a"), inferry.Unsupported, "answers with a stream"),
        (lambda model: list(model("repeat").infer("")), inferry.ModelError, "ZeroDivisionError"),
        (lambda model: list(model("script").generate(["a", "b"])), inferry.InvalidInput, "one row"),
        (lambda model: list(model("script").stream([1])), inferry.InvalidInput, "expected a string"),
        (lambda model: list(model("script").stream([{}])), inferry.InvalidInput, "'script'"),
        (lambda model: list(model("nested").stream([{"text": 1}], prefix="")), inferry.InvalidInput, "str"),
        (lambda model: list(model("nested").stream(itertools.repeat({}))), inferry.InvalidInput, "'prefix'"),
        (lambda model: model("repeat").stream([]), inferry.Unsupported, "no stream method"),
        (lambda model: model("script").stream("ab"), TypeError, "not one str"),
    ],
)
def test_a_mistake_raises_the_error_that_says_whose_it_is(way, call, error, message):
    with pytest.raises(error, match=message):
        call(way.model)


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("error", [inferry.InvalidInput, inferry.ModelError, inferry.Unavailable])
def test_an_error_in_mid_stream_comes_after_the_chunks_before_it(way, gate, method, error):
    script = f"a b c {error.__name__}"
    endless = itertools.chain([script], itertools.repeat("more " * 1000))
    chunks = getattr(way.model("script"), method)(script if method == "generate" else endless, gate=gate.path)
    wait_for(gate.closed)
    way.model("repeat").predict("a")  # By now the error has come too.
    assert values(itertools.islice(chunks, 3)) == ["a", "b", "c"]
    with pytest.raises(error, match="as asked"):
        next(chunks)
    assert list(chunks) == []


@pytest.mark.parametrize("kind", ["embedded", "grpc", "async-embedded", "async-grpc"], indirect=True)
def test_a_stream_that_has_failed_lets_go_of_its_input_before_it_is_read(way):
    endless = ("InvalidInput" for _ in itertools.count())
    held, chunks = weakref.ref(endless), way.model("script").stream(endless)
    del endless
    wait_for(lambda: held() is None)
    with pytest.raises(inferry.InvalidInput):
        next(chunks)


def test_what_the_callers_iterator_raises_reaches_the_reader_and_closes_the_generator(way, gate, pieces):
    chunks = way.model("script").stream(pieces, gate=gate.path)
    pieces.put("a")
    next(chunks)
    pieces.put(KeyError("mine"))
    with pytest.raises(KeyError, match="mine"):
        next(chunks)
    wait_for(gate.closed)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, gate: model("gated", timeout=0.05).predict(gate),
        lambda model, gate: list(model("gated", timeout=0.05).infer(gate)),
        lambda model, gate: list(model("script", timeout=0.05).generate("a wait", gate=gate)),
        lambda model, gate: list(model("script", timeout=0.1).stream(["wait", *["x" * 2**20] * 40], gate=gate)),
    ],
    ids=["predict", "infer", "generate", "stream"],
)
def test_a_call_that_outlasts_its_timeout_raises_and_the_model_serves_on(way, gate, call):
    with pytest.raises(inferry.DeadlineExceeded):
        call(way.model, gate.path)
    gate.open()
    assert way.model("gated", timeout=math.inf).predict(gate.path)["output"].shape == (1,)
    assert values(way.model("script", timeout=math.inf).generate("a")) == ["a"]


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("leaving", ["close", "with", "drop"])
def test_leaving_an_iterator_closes_the_generator(way, gate, method, leaving):
    inputs = "forever" if method == "generate" else itertools.repeat("a")
    chunks = getattr(way.model("script"), method)(inputs, gate=gate.path)
    next(chunks)
    if leaving == "drop":
        del chunks
    else:
        with chunks if leaving == "with" else contextlib.closing(chunks):
            next(chunks)
        assert list(chunks) == []
    wait_for(gate.closed)


@pytest.mark.parametrize("name", ["gated", "script"])
def test_closing_an_iterator_releases_the_thread_that_reads_it(way, gate, name):
    arguments = (gate.path, {}) if name == "gated" else ("wait", {"gate": gate.path})
    responses = way.model(name).infer(arguments[0], parameters=arguments[1])
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, responses)
        wait_for(gate.reached)
        responses.close()
        assert reading.result(60) == []


@pytest.mark.parametrize("kind", ["async-embedded", "async-http", "async-grpc"], indirect=True)
def test_cancelling_a_task_cancels_its_call(way, loop, gate):
    script, gated = way.model("script").inner, way.model("gated").inner

    async def main():
        chunks = script.generate("wait", gate=gate.path + "2")
        tasks = [asyncio.create_task(each) for each in (anext(chunks), gated.predict(gate.path))]
        await asyncio.to_thread(wait_for, lambda: gate.reached() and second.reached())
        assert all(task.cancel() for task in tasks)
        await asyncio.wait(tasks)
        await asyncio.to_thread(wait_for, second.closed)
        return [task.cancelled() for task in tasks]

    second = Gate(gate.log.with_name("gate2"))
    assert asyncio.run_coroutine_threadsafe(main(), loop).result(90) == [True, True]


@pytest.mark.parametrize("kind", ["embedded", "async-embedded"], indirect=True)
def test_a_withdrawn_request_is_never_run(way, gate, tmp_path):
    model, second = way.model("gated"), Gate(tmp_path / "second")
    running = model.infer(gate.path)
    wait_for(gate.reached)
    model.infer(second.path).close()
    way.model("repeat").predict("a")  # The server takes what it is given in order, so it has seen the withdrawal.
    write_files(tmp_path, {"second": "", "gate": ""})
    assert lists(next(running).outputs) == lists(model.predict(gate.path))
    assert not second.reached()


@pytest.mark.parametrize("kind", ["http", "grpc", "async-http", "async-grpc"], indirect=True)
def test_closing_a_client_ends_its_calls_and_leaves_no_socket_or_thread(kind, servers, loop, gate, tmp_path):
    def held():
        threads = {thread for thread in threading.enumerate() if not thread.name.startswith("loop")}
        return sockets_to(servers[kind[-4:]]) | threads

    with opened(kind, servers, loop) as first:  # grpcio keeps one thread for all its async channels.
        first.model("script")
        before, second = held(), Gate(tmp_path / "second")
        with ThreadPoolExecutor(2) as pool, opened(kind, servers, loop) as client:
            script, gated = client.model("script"), client.model("gated")
            unread = [script.generate("forever"), script.stream(itertools.repeat("a"))]
            calls = [
                pool.submit(gated.predict, gate.path),
                pool.submit(list, script.stream(["wait"], gate=second.path)),
            ]
            wait_for(lambda: gate.reached() and second.reached())
        later = [lambda: gated.predict("a"), lambda: list(script.generate("a")), lambda: client.model("gated")]
        for call in [*(each.result for each in calls), *(lambda each=each: list(each) for each in unread), *later]:
            with pytest.raises(inferry.Unavailable, match="the client is closed"):
                call()
        del call, calls  # An error's traceback holds its call, and grpc.aio keeps a connection while a call is held.
        gc.collect()
        wait_for(lambda: second.closed() and held() <= before)


def test_closing_a_server_answers_plain_calls_and_ends_streams_after_their_chunks(kind, loop, gate, tmp_path):
    folder, second = write_files(tmp_path / "models", only("gated", "script")), Gate(tmp_path / "second")
    server = Awaited(inferry.AsyncServer(folder), loop) if kind == "async-embedded" else inferry.Server(folder)
    with server, ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        place = f"http://{stack.enter_context(under_uvicorn(server.asgi())).http}" if kind == "asgi" else server
        with opened(kind, {kind: place, **server.listen("127.0.0.1", 0, 0)._asdict()}, loop) as way:
            plain, script = way.model("gated").infer(gate.path), way.model("script")
            chunks = script.generate("a wait b", gate=second.path)
            wait_for(lambda: gate.reached() and second.reached())
            way.model("script")
            closing = pool.submit(server.close)
            wait_for(second.closed if "embedded" in kind else lambda: not way.is_ready())
            reading = pool.submit(next, plain)
            assert values([next(chunks)]) == ["a"]
            write_files(tmp_path, {"second": "", "gate": ""})
            assert reading.result(60).outputs["output"].shape == (1,)
            if "embedded" in kind:
                with pytest.raises(inferry.Unavailable):
                    next(chunks)
            else:  # A remote reader is another program, and is waited for.
                assert values(chunks) == ["b"]
        closing.result(60)
