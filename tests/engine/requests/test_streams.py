"""`generate`, `stream` and async methods, against a real server process."""

from collections.abc import AsyncIterator, Iterator

import pytest
from support.server import wait_for
from support.streaming import message, models_of, serve_files, streaming, unique

import inferry
from inferry.authoring.method import Method
from inferry.core.errors import LoadError

ONE = "max_streams = 1"
BATCHED = """
    import asyncio
    from pathlib import Path
    import inferry

    @inferry.batched(max_size=8)
    async def predict(word: list[str]) -> list[str]:
        while not Path(__file__).with_name("go").exists():
            await asyncio.sleep(0.005)
        if "raise" in word:
            raise ValueError("as asked")
        return [f"{each}/{len(word)}" for each in word]
"""


@pytest.fixture(scope="module")
def server():
    files = streaming("sync", "Sync") | streaming("async", "Async") | streaming("relayed", "Relayed")
    files |= streaming("sync-one", "Sync", ONE) | streaming("async-one", "Async", ONE)
    with serve_files(files | {"batched/model.py": BATCHED, "batched/inferry.toml": ONE}) as server:
        yield server


@pytest.fixture
def named(server):
    with models_of(server) as named:
        yield named


@pytest.fixture(params=["sync", "async"])
def model(request, named):
    return named(request.param)


@pytest.fixture(params=["sync-one", "async-one"])
def narrow(request, named):
    """It has room for one stream."""
    return named(request.param)


def settled(model, count):
    """The value of `count()`, once many calls through the model's worker have left it as it was."""

    def is_steady():
        before = count()
        for _ in range(10):
            assert model.predict("a").result() == (200, "A")
        return count() == before

    wait_for(is_steady, "the stream to pause")
    return count()


def test_each_chunk_leaves_as_it_is_made(model):
    first, second = unique("wait"), unique("wait")
    call = model.generate(f"a {first} b {second}")
    assert call.read() == "A"
    model.touch(first)
    assert call.read() == "B"
    model.touch(second)
    assert call.rest() == []


def test_a_stream_answers_before_its_input_ends(model):
    tag = unique()
    call = model.stream(tag=tag)
    for word in "abc":
        call.feed(word)
        assert call.read() == word.upper()
    assert f"end {tag}" not in model.notes
    assert (call.end().rest(), call.status, f"end {tag}" in model.notes) == ([], 0, True)


def test_long_streams_arrive_whole_and_in_order(model):
    words = [f"w{number}" for number in range(1000)]
    expected = [word.upper() for word in words]
    assert model.generate(" ".join(words)).rest() == expected
    assert model.stream(*words).end().rest() == expected


def test_chunks_and_pieces_may_be_larger_than_the_window(model):
    words = [letter * 600_000 for letter in "abc"]
    assert model.generate(" ".join(words)).rest() == [word.upper() for word in words]
    assert model.stream(*words).end().rest() == [word.upper() for word in words]


def test_streams_take_turns_and_predict_gets_in_between(model):
    until = unique("until")
    calls = [model.generate(f"{until} done") for _ in range(4)]
    for _ in range(5):
        assert [call.read() for call in calls] == ["."] * 4
        assert model.predict("a").result() == (200, "A")
    model.touch(until)
    assert [call.rest()[-1] for call in calls] == ["DONE"] * 4


def test_a_stream_that_only_reads_gives_way_between_its_pieces(model):
    first, second = unique("block"), unique("block")
    call = model.stream(first, *["slow-0.005"] * 30, second)
    model.wait_for(first)
    other = model.predict("a")
    call.client.sync()
    model.settle()
    model.touch(first)
    try:
        assert other.result() == (200, "A")
    finally:
        model.touch(second)


def test_sync_code_never_runs_at_the_same_time(named):
    model, words = named("sync"), ["alone"] * 10
    streams = [model.generate(" ".join(words)) for _ in range(4)] + [model.stream(*words).end() for _ in range(4)]
    plain = [model.predict("alone") for _ in range(10)]
    assert [call.result() for call in plain] == [(200, "ALONE")] * 10
    assert [call.rest() for call in streams] == [["ALONE"] * 10] * 8


def test_what_is_thread_local_holds_across_a_streams_chunks(named):
    model = named("sync")
    calls = [model.stream(f"set-{name}", "get") for name in "abc"]
    assert [call.read() for call in calls] == list("abc")
    assert model.predict("set-d get").result() == (200, "d")
    for call in calls:
        call.feed("get")
    assert [call.read() for call in calls] == list("abc")


def test_a_stream_past_max_streams_waits_for_room_with_its_input(narrow):
    tag = unique()
    first = narrow.stream("a")
    assert first.read() == "A"
    second = narrow.stream("b", "c", tag=tag).end()
    second.client.sync()
    assert narrow.predict("d").result() == (200, "D")
    assert f"open {tag}" not in narrow.notes
    assert (first.end().rest(), second.rest()) == ([], ["B", "C"])


def test_the_timeout_parameter_limits_a_streams_wait_for_room_and_not_its_run(narrow):
    first = narrow.stream("a", timeout=300_000)
    assert first.read() == "A"
    assert narrow.generate("b", timeout=300_000).result() == (504, "Request timeout expired after 0.3 s in the queue")
    first.feed("c")
    assert first.end().rest() == ["C"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_slow_reader_pauses_only_its_own_generator(model, protocol):
    flood = unique("flood-400")
    call = model.generate(flood) if protocol == "http" else model.stream(flood).end()
    model.wait_for(flood)
    assert settled(model, lambda: model.notes.count(flood)) < 200
    assert model.generate("a b").rest() == ["A", "B"]
    assert [int(chunk) for chunk in call.rest()] == list(range(400))


def test_a_fast_writer_is_held_back(model):
    wait, sent = unique("wait"), []
    call = model.stream(wait)
    piece = message(model.name, "skip-" + "x" * 16_000, sequence_id=1)
    model.wait_for(wait)
    try:
        while len(sent) < 1000:
            if call.client.window(call.call) < len(piece):
                call.client.sync()
                if call.client.window(call.call) < len(piece):
                    break
            sent.append(call.client.send(call.call, piece))
    finally:
        model.touch(wait)
    assert len(sent) < 600
    call.feed(*["skip-" + "x" * 16_000] * 100, "a")
    assert call.end().rest() == ["A"]


def test_a_stream_whose_caller_left_the_queue_is_not_run(narrow):
    tag = unique()
    first = narrow.stream("a")
    assert first.read() == "A"
    for call in (narrow.generate("b", tag=tag), narrow.stream("b", tag=tag)):
        narrow.settle()
        call.close()
    narrow.settle()
    assert (first.end().rest(), narrow.generate("c").rest()) == ([], ["C"])
    assert f"open {tag}" not in narrow.notes


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("state", ["until", "flood-100000"], ids=["running", "paused"])
def test_a_caller_that_leaves_closes_the_generator_and_frees_its_place(narrow, method, state):
    tag, word = unique(), unique(state)
    call = getattr(narrow, method)(word, tag=tag)
    assert call.read()
    settled(narrow, lambda: narrow.notes.count(word))
    call.close()
    assert narrow.generate("a").rest() == ["A"]
    assert [note for note in narrow.notes if tag in note] == [f"open {tag}", f"finally {tag}"]


def test_a_caller_that_leaves_is_not_taken_for_the_end_of_the_input(narrow):
    tag = unique()
    call = narrow.stream("a", tag=tag)
    assert call.read() == "A"
    call.close()
    assert narrow.generate("b").rest() == ["B"]
    assert [note for note in narrow.notes if tag in note] == [f"open {tag}", f"finally {tag}"]


@pytest.mark.parametrize("method", ["predict", "generate"])
def test_a_caller_that_leaves_cancels_what_an_async_method_awaits(named, method):
    model, tag, wait = named("async"), unique(), unique("wait")
    call = getattr(model, method)(wait, tag=tag)
    model.wait_for(wait)
    call.close()
    model.wait_for(f"finally {tag}")


@pytest.mark.parametrize("ending", ["leaves", "returns"])
def test_a_task_that_reads_the_input_ends_with_its_stream(named, ending):
    model, tag = named("relayed"), unique()
    call = model.stream("a", tag=tag)
    assert call.read() == "A"
    call.close() if ending == "leaves" else call.feed("stop")
    model.wait_for(f"finally {tag}")


@pytest.mark.parametrize(("word", "text"), [("raise", "ValueError: cannot take raise"), ("refuse", "will not take")])
def test_an_error_comes_after_the_chunks_before_it(model, word, text):
    words = ["a"] * 100 + [word, "b"]
    for call in (model.generate(" ".join(words)), model.stream(*words).end()):
        *chunks, error = call.rest()
        assert (chunks, error.startswith(f"error: {text}")) == (["A"] * 100, True)


def test_async_methods_overlap(named):
    model, wait = named("async"), unique("wait")
    plain = [model.predict(f"{wait} p{number}") for number in range(10)]
    streams = [model.generate(f"{wait} g"), model.stream(wait, "s").end()]
    model.wait_for(wait, 12)
    model.touch(wait)
    assert [call.result() for call in plain] == [(200, f"P{number}") for number in range(10)]
    assert [call.rest() for call in streams] == [["G"], ["S"]]


def test_an_async_predict_is_batched_and_a_request_that_raises_fails_alone(named):
    model, calls = named("batched"), []
    for word in ["a", "b", "c", "raise", "d"]:
        calls.append(model.predict(word))
        model.settle()
    model.touch("go")
    results = [call.result() for call in calls]
    assert results.pop(3)[0] == 500
    assert results == [(200, "a/1"), (200, "b/2"), (200, "c/2"), (200, "d/1")]


def yields(word: str) -> Iterator[str]:
    yield word


def returns(word: str) -> str:
    return word


def reads(word: Iterator[str]) -> Iterator[str]:
    yield from word


def reads_two(left: Iterator[str], right: Iterator[str]) -> Iterator[str]:
    yield from (*left, *right)


def claims_async(word: str) -> AsyncIterator[str]:
    yield word


@inferry.batched
def batched(word: list[str]) -> Iterator[list[str]]:
    yield word


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("predict", yields, "predict must return its result, not yield it"),
        ("generate", returns, r"generate .* its result: it streams, so write Iterator\[str\]"),
        ("generate", reads, "generate .* parameter 'word': only a method named stream reads from an iterator"),
        ("generate", claims_async, "generate .* its result: .* write async def"),
        ("generate", batched, "generate cannot be @batched"),
        ("stream", yields, "stream needs one parameter hinted as Iterator.* has 0"),
        ("stream", reads_two, "stream needs one parameter hinted as Iterator.* has 2"),
    ],
)
def test_a_hint_that_cannot_stream_fails_the_load_by_name(name, function, cause):
    with pytest.raises(LoadError, match=cause):
        Method(name, function, None)
