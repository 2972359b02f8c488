"""Models that call other models through `inferry.model`, against a real server process."""

import asyncio
import json
import os
import re
import signal

import pytest
from support.scripted import MODEL
from support.server import wait_for, write_files
from support.streaming import models_of, serve_files, streaming, unique
from support.watched import metric

import inferry

SYNC = """
    import os
    from collections.abc import Iterator
    from concurrent.futures import ThreadPoolExecutor
    import inferry

    def call(name, word, timeout=None, **options):
        return inferry.model(name, timeout=timeout).predict(word=word, **options)["output"][0]

    class Caller(inferry.Model):
        def load(self):
            self.greeting = call("sync", "hello")

        def predict(self, word: str, to: str = "sync", how: str = "", limit: float | None = None) -> str:
            match how:
                case "load":
                    return self.greeting
                case "pid":
                    return str(os.getpid())
                case "threads":
                    with ThreadPoolExecutor(8) as pool:
                        return " ".join(pool.map(lambda each: call(to, each), word.split()))
                case "catch":
                    try:
                        return call(to, word, limit)
                    except inferry.Error as error:
                        return type(error).__name__
                case "first":
                    return next(inferry.model(to).generate(word=word, tag=word))["output"][0]
                case "back":
                    return call(to, word, to="caller")
            return call(to, word)

        def generate(self, word: str, to: str = "sync", tag: str = "") -> Iterator[str]:
            for chunk in inferry.model(to).generate(word=word, tag=tag):
                yield chunk["output"][0]

        def stream(self, word: Iterator[str], to: str = "sync", tag: str = "") -> Iterator[str]:
            for chunk in inferry.model(to).stream(word, tag=tag):
                yield chunk["output"][0]
"""
ASYNC = """
    import asyncio
    from collections.abc import AsyncIterator
    import inferry

    class Caller(inferry.Model):
        async def load(self):
            self.greeting = (await inferry.async_model("sync").predict(word="hello"))["output"][0]

        async def predict(self, word: str, to: str = "sync", how: str = "") -> str:
            if how == "load":
                return self.greeting
            answers = await asyncio.gather(*(inferry.async_model(to).predict(word=each) for each in word.split()))
            return " ".join(answer["output"][0] for answer in answers)

        async def generate(self, word: str, to: str = "sync", tag: str = "") -> AsyncIterator[str]:
            async for chunk in inferry.async_model(to).generate(word=word, tag=tag):
                yield chunk["output"][0]

        async def stream(self, word: AsyncIterator[str], to: str = "sync", tag: str = "") -> AsyncIterator[str]:
            async for chunk in inferry.async_model(to).stream(word, tag=tag):
                yield chunk["output"][0]
"""
#: With only a sync `predict`, a worker has no thread that reads the channel until the model first calls out.
PLAIN = """
    import inferry

    other = inferry.model("sync")

    def predict(word: str) -> str:
        return other.predict(word=word)["output"][0]
"""
BUSY = """
    import contextlib
    import threading
    import inferry

    def keep_calling():
        with contextlib.suppress(inferry.Error):
            while True:
                inferry.model("sync").predict(word="slow-0.01")

    class Busy(inferry.Model):
        def load(self):
            self.unread = inferry.model("sync").generate(word="until-never")
            for _ in range(3):
                threading.Thread(target=keep_calling, daemon=True).start()

        def predict(self, word: str) -> str:
            return word
"""
FILES = {"caller/model.py": SYNC, "async-caller/model.py": ASYNC, "plain/model.py": PLAIN, **streaming("sync", "Sync")}


@pytest.fixture(scope="module")
def server():
    with serve_files(FILES | streaming("async", "Async") | {"batched/model.py": MODEL}) as server:
        yield server


@pytest.fixture
def named(server):
    with models_of(server) as named:
        yield named


@pytest.fixture(params=["caller", "async-caller"])
def caller(request, named):
    return named(request.param)


def batches(model):
    path = model.folder / "calls.tmp"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_predict_and_load_call_another_model(caller):
    assert caller.predict("a").result() == (200, "A")
    assert caller.predict("", how="load").result() == (200, "HELLO")


def test_calls_pass_down_a_chain(named):
    calls = [named("caller").predict(f"w{number}", to="plain") for number in range(20)]
    assert [call.result() for call in calls] == [(200, f"W{number}") for number in range(20)]


def test_a_large_value_goes_there_and_back(caller):
    assert caller.predict("a" * 2_000_000).result() == (200, "A" * 2_000_000)


@pytest.mark.parametrize("to", ["sync", "async"])
def test_generate_and_stream_pass_chunks_on_as_they_come(caller, named, to):
    wait = unique("wait")
    call = caller.generate(f"a {wait} b", to=to)
    assert call.read() == "A"
    named(to).touch(wait)
    assert call.rest() == ["B"]
    call = caller.stream("a", to=to)
    assert call.read() == "A"
    call.feed(*"b" * 300)
    assert call.end().rest() == ["B"] * 300


def test_a_stream_that_waits_for_another_model_lets_its_own_serve(caller, named):
    wait = unique("wait")
    call = caller.generate(f"{wait} a", to="async")
    named("async").wait_for(wait)
    assert (caller.predict("b").result(), caller.generate("c").rest()) == ((200, "B"), ["C"])
    named("async").touch(wait)
    assert call.rest() == ["A"]


def test_calls_from_threads_and_tasks_share_the_callees_batches_with_outside_requests(caller, named):
    callee, wait, outside = named("batched"), unique("wait"), unique("outside")
    held = callee.predict(wait)
    wait_for(lambda: [wait] in batches(callee))
    direct = callee.predict(outside)
    words = [letter * 260_000 for letter in "abc"]
    call = caller.predict(" ".join(words), to="batched", how="threads")
    wait_for(lambda: metric(callee.server, "inferry_queue_depth", model="batched") == 4, "the calls to be queued")
    callee.touch(f"{wait}.tmp")
    assert [each.result() for each in (held, direct, call)] == [
        (200, wait.upper()),
        (200, outside.upper()),
        (200, " ".join(words).upper()),
    ]
    assert sorted(batches(callee)[-1]) == [*words, outside]


@pytest.mark.parametrize(
    ("word", "to", "status", "kind", "text"),
    [
        ("refuse", "sync", 400, "InvalidInput", "will not take refuse"),
        ("raise", "sync", 500, "ModelError", "ValueError: cannot take raise"),
        ("a", "absent", 500, "ModelError", "caller' called 'absent': Request for unknown model"),
    ],
)
def test_errors_keep_their_class_unless_they_are_the_pipelines_own_mistake(named, word, to, status, kind, text):
    for name in ("caller", "async-caller"):
        for call in (named(name).predict(word, to=to), named(name).generate(word, to=to)):
            got, said = call.result()
            assert (got, text in said) == (status, True), said
    assert named("caller").predict(word, to=to, how="catch").result() == (200, kind)


def test_a_callees_own_refusal_stays_a_400_whatever_its_words_and_a_wrong_name_does_not():
    callee = """
        import inferry
        def predict(word: str) -> str:
            raise inferry.InvalidInput(f"missing input {word!r} in the catalogue")
    """
    caller = """
        import inferry
        def predict(key: str) -> str:
            return inferry.model("callee").predict(**{key: "a"})["output"][0]
    """
    with serve_files({"callee.py": callee, "caller.py": caller}) as server:
        refused, misspelt = (server.predict("caller", [key]) for key in ("word", "wrod"))
    assert (refused.status, "missing input 'a' in the catalogue" in refused.error) == (400, True)
    assert (misspelt.status, "did you mean 'word'" in misspelt.error) == (500, True)


def test_an_error_in_mid_stream_comes_after_the_chunks_before_it(caller):
    for call in (caller.generate("a b refuse"), caller.stream("a", "b", "refuse")):
        assert [call.read() for _ in range(2)] == ["A", "B"]
    assert re.fullmatch("error: '.*caller' called 'sync': will not take refuse", call.read())


def test_a_handles_timeout_raises_in_the_model_that_set_it(named):
    call = named("caller").predict("wait-never", to="async", how="catch", limit=0.05)
    assert call.result() == (200, "DeadlineExceeded")


@pytest.mark.parametrize(
    ("method", "ending"), [("predict", "leaves"), ("generate", "leaves"), ("stream", "leaves"), ("predict", "deadline")]
)
def test_a_caller_that_leaves_or_runs_out_of_time_ends_the_calls_made_for_it(caller, named, method, ending):
    callee, wait = named("async"), unique("wait")
    closed = callee.notes.count("finally ")
    call = caller.converse(*[("grpc-timeout", "1S")] * (ending == "deadline"))
    call.send(wait, method=method, to="async")
    callee.wait_for(wait)
    if ending == "leaves":
        call.close()
    else:
        assert (call.rest(), call.status) == ([], 4)
    callee.wait_for("finally ", closed + 1)
    assert caller.predict("a").result() == (200, "A")


def test_a_stream_that_its_reader_drops_is_closed(named):
    until = unique("until")
    assert named("caller").predict(until, how="first").result() == (200, ".")
    named("sync").wait_for(f"finally {until}")


@pytest.mark.parametrize(
    ("keys", "cycle"),
    [
        ({"to": "caller"}, "caller -> caller"),
        ({"to": "async-caller", "how": "back"}, "async-caller -> caller -> async"),
    ],
)
def test_a_cycle_is_refused_by_name_and_leaves_nothing_behind(named, keys, cycle):
    status, said = named("caller").predict("a", **keys).result()
    assert (status, f"in a cycle: {cycle}" in said) == (500, True), said
    assert named("async-caller").predict("a", to="caller").result() == (200, "A")


def test_a_callee_that_is_killed_is_replaced_unseen(caller, named):
    callee, wait = named("sync"), unique("wait")
    pid, call = callee.pid, caller.generate(f"{wait} a")
    callee.wait_for(wait)
    os.kill(int(pid), signal.SIGKILL)
    callee.wait_for(wait, 2)
    callee.touch(wait)
    assert call.rest() == ["A"]


def test_a_request_that_crashes_the_callee_fails_and_the_caller_lives(named):
    caller = named("caller")
    before = caller.predict("", how="pid").result()
    status, said = caller.predict("segfault").result()
    assert (status, "SIGSEGV" in said, caller.predict("", how="pid").result()) == (500, True, before)


def test_a_caller_that_is_killed_has_its_calls_withdrawn_and_its_request_run_again(caller, named):
    callee, tag, wait = named("async"), unique(), unique("wait")
    call = caller.generate(f"{wait} a", to="async", tag=tag)
    callee.wait_for(wait)
    [worker] = caller.server.workers(caller.name)
    worker.kill()
    callee.wait_for(f"finally {tag}")
    callee.wait_for(wait, 2)
    callee.touch(wait)
    assert (call.rest(), callee.notes.count(f"end {tag}")) == (["A"], 1)


def test_a_shutdown_finishes_accepted_requests_that_have_yet_to_call_another_model():
    files = {"plain/model.py": PLAIN, **streaming("sync", "Sync")}
    with serve_files(files) as server, models_of(server) as named:
        idle, running = named("plain").converse(), named("plain").predict("wait a")
        named("sync").wait_for("wait")
        queued = named("plain").predict("b")
        idle.client.sync()
        named("plain").settle()
        server.process.terminate()
        assert (idle.rest(), idle.status) == ([], 14)
        named("sync").touch("wait")
        assert (running.result(), queued.result()) == ((200, "A"), (200, "B"))
        assert (server.process.wait(), "Traceback" in server.output) == (0, False)


def test_calls_that_a_model_makes_for_no_request_do_not_hold_up_a_shutdown():
    with serve_files({"busy/model.py": BUSY, **streaming("sync", "Sync")}) as server, models_of(server) as named:
        named("sync").wait_for("end ", 3)
        assert (server.stop(), "Traceback" in server.output) == (0, False)


def test_closing_an_embedded_server_finishes_requests_that_have_yet_to_call_another_model(tmp_path):
    async def run():
        files = {"plain/model.py": PLAIN, **streaming("sync", "Sync")}
        async with inferry.AsyncServer(write_files(tmp_path, files)) as server:
            calls = [asyncio.create_task(server.model("plain").predict(word=word)) for word in "abc"]
        return [(await call)["output"][0] for call in calls]

    assert asyncio.run(run()) == ["A", "B", "C"]


def test_outside_a_server_a_handle_can_be_made_and_says_why_it_cannot_call():
    with pytest.raises(inferry.Unsupported, match="only from inside a served model"):
        inferry.model("any").predict(word="a")
