"""Crashes, hangs, deadlines and shutdown while streams and async calls are open."""

import os
import signal

import pytest
from support.server import wait_for
from support.streaming import models_of, serve_files, streaming, unique

from inferry.ipc.messages import STREAM_WINDOW

SHORT = "timeout_s = 1"
TOO_SLOW = "the model ran past 1 s (timeout_s)"
CRASHED = "the worker was killed by SIGSEGV while running this request"
each_kind = pytest.mark.parametrize("kind", ["sync", "async"])


@pytest.fixture(scope="module")
def server():
    files = streaming("sync", "Sync", SHORT) | streaming("async", "Async", SHORT) | streaming("mixed", "Mixed")
    files |= streaming("relayed", "Relayed", SHORT) | streaming("once", "Sync", "repeatable = false")
    with serve_files(files | streaming("patient", "Async")) as server:
        yield server


@pytest.fixture
def named(server):
    with models_of(server) as named:
        yield named


def failed(call, status, text):
    got, said = call.result()
    assert (got, text in said) == (status, True), said


def interrupted(call):
    """It is told that it was not at fault."""
    assert call.read().endswith("and it cannot be run again")


@pytest.mark.parametrize(
    ("method", "word", "status", "text"),
    [("generate", "segfault", 500, CRASHED), ("generate", "hang", 504, TOO_SLOW), ("predict", "hang", 504, TOO_SLOW)],
)
def test_only_the_sync_call_that_kills_its_worker_is_blamed(named, method, word, status, text):
    model = named("sync")
    answered, silent = model.stream("a"), model.stream(tag=(tag := unique()))
    assert answered.read() == "A"
    model.wait_for(f"open {tag}")
    guilty = getattr(model, method)(word := unique(word))
    model.wait_for(word)
    plain, streamed = model.predict("b"), model.generate("c d")
    failed(guilty, status, text)
    assert (plain.result(), streamed.rest()) == ((200, "B"), ["C", "D"])
    interrupted(answered)
    interrupted(silent)
    assert model.notes.count(f"open {tag}") == 1


@each_kind
def test_a_stream_that_crashes_after_a_chunk_says_so_and_is_not_run_again(named, kind):
    model, word = named(kind), unique("segfault")
    chunk, error = model.generate(f"a {word}").rest()
    assert (chunk, error.startswith(f"error: {CRASHED}"), model.notes.count(word)) == ("A", True, 1)


@pytest.mark.parametrize("name", ["mixed", "once"])
def test_a_generate_with_nothing_sent_runs_again_if_the_model_is_repeatable(named, name):
    model, wait = named(name), unique("wait")
    pid, call = model.pid, model.generate(f"{wait} a b")
    model.wait_for(wait)
    os.kill(int(pid), signal.SIGKILL)
    assert model.pid != pid
    model.touch(wait)
    if name == "once":
        failed(call, 500, "SIGKILL")
    else:
        assert call.rest() == ["A", "B"]
    assert model.notes.count(wait) == (1 if name == "once" else 2)


@pytest.mark.parametrize(
    ("name", "innocent", "guilty"),
    [("patient", "predict", "generate"), ("patient", "generate", "predict"), ("mixed", "generate", "predict")],
)
def test_among_calls_that_overlap_only_the_one_that_crashes_fails(named, name, innocent, guilty):
    model, wait, word = named(name), unique("wait"), unique("segfault")
    waiting = getattr(model, innocent)(f"{wait} a")
    model.wait_for(wait)
    crashing = getattr(model, guilty)(word)
    model.wait_for(wait, 2)
    if name == "patient":  # Suspects on one loop are tried one after another.
        model.touch(wait)
    wait_for(lambda: model.notes.count(word) > 1, "its second run")
    failed(crashing, 500, CRASHED)
    model.touch(wait)
    assert waiting.rest() == ["A"] if innocent == "generate" else waiting.result() == (200, "A")
    assert model.notes.count(word) <= 3


def test_an_async_call_is_blamed_though_new_sync_calls_keep_running_beside_it(named):
    model, wait, beside = named("mixed"), unique("wait"), []
    suspect = model.generate(wait)
    for run in range(1, 4):
        model.wait_for(wait, run)
        beside.append(model.predict(f"{(block := unique('block'))} a"))
        model.wait_for(block)
        [worker] = model.server.workers("mixed")
        worker.kill()
        model.wait_for(block, 2)
        model.touch(block)
    failed(suspect, 500, "SIGKILL")
    assert [call.result() for call in beside] == [(200, "A")] * 3


def test_async_streams_that_cannot_be_told_from_the_one_that_crashed_are_not_blamed(named):
    model = named("patient")
    bystander = model.stream("a")
    assert bystander.read() == "A"
    failed(model.generate(unique("segfault")), 500, CRASHED)
    interrupted(bystander)


def test_an_async_call_that_awaits_for_ever_fails_alone_and_its_worker_lives(named):
    model, tags = named("async"), [unique() for _ in range(3)]
    pid, bystander = model.pid, model.stream("a")
    plain, unstarted = model.predict("wait-never", tag=tags[0]), model.generate("wait-never", tag=tags[1])
    started = model.generate("b wait-never", tag=tags[2])
    assert (plain.result(), unstarted.result()) == ((504, TOO_SLOW), (504, TOO_SLOW))
    assert started.rest() == ["B", f"error: {TOO_SLOW}"]
    for tag in tags:
        model.wait_for(f"finally {tag}")
    bystander.feed("c")
    assert (bystander.end().rest(), model.pid) == (["A", "C"], pid)


def test_an_async_call_that_blocks_the_loop_costs_the_worker_and_fails_alone(named):
    model, block = named("async"), unique("block")
    pid, guilty = model.pid, model.predict(block)
    model.wait_for(block)
    innocent = model.generate("a")
    assert (guilty.result(), innocent.rest()) == ((504, TOO_SLOW), ["A"])
    assert model.pid != pid


def test_timeout_s_is_the_time_to_the_next_chunk_or_piece(named):
    words = ["slow-0.15", "a"] * 10
    yielding = named("sync").generate(" ".join(words)), named("async").generate(" ".join(words))
    assert [call.rest() for call in yielding] == [["A"] * 10] * 2
    reading = [named(kind).stream(*["slow-0.15"] * 10, "a").end() for kind in ("sync", "async")]
    assert [call.rest() for call in reading] == [["A"]] * 2


def test_time_spent_waiting_for_the_caller_is_not_counted(named):
    models, floods = [named(name) for name in ("sync", "async", "relayed")], []
    fed = [model.stream("a") for model in models]
    assert [call.read() for call in fed] == ["A"] * 3
    for model in models:
        floods.append(model.stream(flood := unique("flood-50")))
        model.wait_for(flood, STREAM_WINDOW // 65536)
    for _ in range(2):  # The server's own clock shows that more than timeout_s has passed.
        assert models[1].predict("wait-never").result() == (504, TOO_SLOW)
    for call in fed:
        call.feed("b")
    assert [call.end().rest() for call in fed] == [["B"]] * 3
    assert [[int(chunk) for chunk in call.end().rest()] for call in floods] == [list(range(50))] * 3


@pytest.mark.parametrize("name", ["once", "patient"])
def test_a_deadline_ends_the_call_with_its_own_status_and_closes_the_generator(named, name):
    model, tag = named(name), unique()
    pid = model.pid
    call = model.stream(unique("until"), tag=tag, headers=[("grpc-timeout", "1S")]).end()
    assert (set(call.rest()), call.status) == ({"."}, 4)
    model.wait_for(f"finally {tag}")
    assert model.pid == pid


def test_sigterm_lets_accepted_streams_finish_and_idle_calls_do_not_hold_it_up():
    files = streaming("sync", "Sync", "max_streams = 2") | streaming("async", "Async", "max_streams = 2")
    with serve_files(files) as server, models_of(server) as named:
        models = [named("sync"), named("async")]
        fed = [model.stream("a") for model in models]
        running = [model.generate("a until") for model in models]
        assert [call.read() for call in fed + running] == ["A"] * 4
        queued = [model.generate("q") for model in models]
        # Its sequence has failed and so needs no more pieces, while its other request is still running.
        mixed = models[1].converse()
        mixed.send("a", method="stream", sequence_id=1, unknown=1)
        mixed.send("wait b", method="predict")
        assert mixed.read().startswith("error: unknown parameter")
        models[1].wait_for("wait")
        unused, used = models[0].converse(), models[0].converse()
        used.send("a", method="predict")
        assert used.read() == "A"
        unused.client.sync()
        server.process.terminate()
        assert [(call.rest(), call.status) for call in (unused, used)] == [([], 14)] * 2
        mixed.client.until(lambda: len(mixed.client.goaways) == 2)
        for call in fed:
            call.feed("b")
        assert [(call.end().rest(), call.status) for call in fed] == [(["B"], 0)] * 2
        assert [call.rest() for call in queued] == [["Q"]] * 2
        for model in models:
            model.touch("until")
            model.touch("wait")
        assert [set(call.rest()) for call in running] == [{"."}] * 2
        assert (mixed.rest(), mixed.status) == (["B"], 14)
        assert (server.process.wait(), "Traceback" in server.output) == (0, False)
