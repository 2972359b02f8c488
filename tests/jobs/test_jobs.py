"""Jobs: over each protocol and handle, beside live requests, and across restarts."""

import asyncio
import contextlib
import http.client
import json
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.handles import Awaited, client_of, lists, running_loop
from support.scripted import MODEL, Scripted
from support.server import FRONTS, serve, wait_for, write_files

import inferry
from inferry.core.failure import Failure
from inferry.core.request import Request
from inferry.jobs.store import JobStore
from inferry.wire.protobuf import message_class

ADMIN = {"authorization": "Bearer admin-key"}
only_listener = pytest.mark.parametrize("model", ["listener"], indirect=True)


class Desk(Scripted):
    """A scripted model, with its jobs over HTTP."""

    def job(self, method, id, body=None):
        return self.server.request(method, f"/v1/models/{self.name}/jobs/{id}", body)

    def put(self, *words, id=None):
        reply = self.job("PUT", id or uuid.uuid4().hex, {"instances": words})
        assert reply.status == 202, reply.body
        return reply.json["id"]

    def state(self, id):
        return self.job("GET", id).json["state"]

    def outcome(self, id):
        return self.job("GET", f"{id}?wait=60").json

    def result(self, id):
        return self.outcome(id)["result"]["predictions"]

    def begin_waiting(self, id):
        connection = self._stack.enter_context(contextlib.closing(http.client.HTTPConnection(self.server.http)))
        connection.request("GET", f"/v1/models/{self.name}/jobs/{id}?wait=300")
        self.settle()
        return lambda: json.load(connection.getresponse())

    def runs(self, word):
        return sum(call.count(word) for call in self.calls)

    def manage(self, action):
        assert self.server.post(f"/admin/v1/models/{self.name}/{action}", {}, ADMIN).status == 200


@contextlib.contextmanager
def desk(folder, *flags, settings="", front="listener"):
    """The models and the state stay in `folder`, for the next server."""
    write_files(folder, {"models/m/model.py": MODEL, "models/m/inferry.toml": settings})
    flags = (folder / "models", f"--state-dir={folder}/state", *flags)
    with serve(*flags, env={"INFERRY_ADMIN_KEY": "admin-key"}, front=front) as server, contextlib.ExitStack() as stack:
        yield Desk(server, folder / "models/m", stack)


def gate():
    """A word that holds the model until it is touched."""
    return f"wait-{uuid.uuid4().hex}"


def kill(model):
    model.server.process.kill()
    model.server.process.wait()


def stored_states(folder):
    with contextlib.closing(sqlite3.connect(folder / "state/jobs.sqlite")) as database:
        return dict(database.execute("SELECT id, state FROM jobs"))


@pytest.fixture(scope="module", params=FRONTS)
def model(request, tmp_path_factory):
    with desk(
        tmp_path_factory.mktemp("jobs"), "--max-jobs-mb=1", settings="max_queue = 4", front=request.param
    ) as model:
        yield model


# Over HTTP.


def test_a_job_is_acknowledged_with_its_place_and_collected_later(model):
    reply = model.job("PUT", "a%2Fb%20%C3%A9", {"instances": ["a", "b"], "parameters": {"suffix": "!"}})
    assert (reply.status, reply.headers["location"]) == (202, "/v1/models/m/jobs/a%2Fb%20%C3%A9")
    job = model.server.get(reply.headers["location"] + "?wait=60").json
    assert (job["id"], job["model"], job["state"], job["result"]["predictions"]) == ("a/b é", "m", "done", ["A!", "B!"])


def test_post_makes_a_new_id_each_time(model):
    ids = {model.server.post("/v1/models/m/jobs", {"instances": ["twice"]}).json["id"] for _ in range(2)}
    assert [model.result(id) for id in ids] == [["TWICE"]] * 2


def test_a_request_with_tensors_gets_the_answer_that_infer_gives(model):
    body = {"id": "mine", "inputs": [{"name": "word", "datatype": "BYTES", "shape": [2], "data": ["é", "b"]}]}
    assert model.server.request("PUT", "/v1/models/m/versions/1/jobs/tensors", body).status == 202
    assert model.outcome("tensors")["result"] == model.server.post("/v2/models/m/infer", body).json


def test_the_same_request_is_one_job_and_another_is_a_conflict(model):
    body = {"instances": ["once"], "parameters": {"suffix": "."}}
    with ThreadPoolExecutor(8) as pool:
        assert {*pool.map(lambda _: model.job("PUT", "once", body).status, range(8))} == {202}
    assert model.result("once") == ["ONCE."]
    again = model.job("PUT", "once", {"parameters": {"priority": 1, "suffix": "."}, "instances": ["once"]})
    assert (again.status, again.json["state"]) == (202, "done")
    for other in ({**body, "instances": ["other"]}, {**body, "parameters": {"suffix": "!"}}):
        reply = model.job("PUT", "once", other)
        assert (reply.status, reply.error) == (409, "job 'once' exists, with another request")
    assert (model.runs("once"), model.result("once")) == (1, ["ONCE."])


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("m/jobs/bad", {"instances": [{"wrod": "a"}]}, 400, "word"),
        ("m/jobs/bad", {"instances": ["a"], "parameters": {"suffix": 1}}, 400, "suffix"),
        ("m/jobs/bad", {"instances": ["a"], "outputs": ["nothing"]}, 400, "nothing"),
        ("m/jobs/bad", b'{"instances": [', 400, "JSON"),
        ("m/jobs/bad", {"instances": ["a" * (2 << 20)]}, 413, "--max-jobs-mb"),
        ("m/versions/7/jobs/bad", {"instances": ["a"]}, 404, "version 7"),
        ("other/jobs/bad", {"instances": ["a"]}, 404, "other"),
        ("m/jobs/" + "x" * 201, {"instances": ["a"]}, 400, "1 to 200 printable"),
        ("m/jobs/a%0Ab", {"instances": ["a"]}, 400, "1 to 200 printable"),
    ],
    ids=range(9),
)
def test_a_mistake_is_refused_at_once_and_makes_no_job(model, path, body, status, cause):
    reply = model.server.request("PUT", f"/v1/models/{path}", body)
    assert (reply.status, cause in reply.error) == (status, True), reply.body
    assert model.job("GET", "bad").status == 404


@pytest.mark.parametrize(
    "more",
    [
        b'"parameters": {"unknown": 100000000000000000000000}',
        b'"parameters": {"unknown": NaN, "other": "\\ud800"}',
        b'"parameters": {"unknown": [{"a": null}]}',
        b'"parameters": {"priority": NaN}, "id": "\\ud800"',
    ],
)
def test_odd_parameters_are_taken_or_refused_as_a_mistake(model, more):
    reply = model.server.post("/v1/models/m/jobs", b'{"instances": ["a"], %b}' % more)
    assert reply.status == 400 or model.result(reply.json["id"]) == ["A"]


@pytest.mark.parametrize("wait", ["soon", "-1", "nan"])
def test_a_wait_must_be_seconds(model, wait):
    assert model.job("GET", f"any?wait={wait}").error == f"wait: expected seconds, got {wait!r}"


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_an_unknown_job_is_not_found(model, method):
    reply = model.job(method, "unknown")
    assert (reply.status, "has no job 'unknown'" in reply.error) == (404, True)


def test_a_job_fails_alone_with_the_error_that_a_call_would_get(model):
    held = model.hold(word := gate())
    ids = [model.put(word) for word in ("raise-1", "fine", "refuse-1")]
    model.touch(word)
    held.result()
    raised, fine, refused = map(model.outcome, ids)
    assert (raised["state"], raised["error_type"], "result" in raised) == ("failed", "ModelError", False)
    assert "ValueError: cannot take raise-1" in raised["error"]
    assert (refused["error_type"], refused["error"]) == ("InvalidInput", "will not take refuse-1")
    assert fine["result"]["predictions"] == ["FINE"]


def test_a_job_outlives_its_worker(model):
    id = model.put(word := gate())
    wait_for(lambda: model.runs(word))
    model.worker.kill()
    wait_for(lambda: model.runs(word) == 2)
    model.touch(word)
    assert model.result(id) == [word.upper()]


def test_a_look_waits_for_the_end_or_for_its_time(model):
    running = model.put(word := gate())
    wait_for(lambda: model.runs(word))
    queued = model.put("behind")
    assert [model.job("GET", f"{id}?wait=0.01").json["state"] for id in (running, queued)] == ["running", "queued"]
    waiters = [model.begin_waiting(queued) for _ in range(2)]
    model.touch(word)
    assert [waiter()["result"]["predictions"] for waiter in waiters] == [["BEHIND"]] * 2


def test_a_cancelled_job_stays_so_whether_it_was_queued_or_running(model):
    running = model.put(word := gate())
    wait_for(lambda: model.runs(word))
    waiter = model.begin_waiting(queued := model.put("never"))
    assert [model.job("DELETE", id).json["state"] for id in (queued, running, queued)] == ["cancelled"] * 3
    assert waiter()["state"] == "cancelled"
    model.put("never", id=queued)
    model.touch(word)
    assert model.result(done := model.put("after")) == ["AFTER"]
    assert (model.state(running), model.state(queued), model.runs("never")) == ("cancelled", "cancelled", 0)
    assert model.job("DELETE", done).json["result"]["predictions"] == ["AFTER"]


def test_jobs_share_batches_behind_live_requests_and_take_none_of_their_room(model):
    held = model.hold(word := gate())
    ids = [model.put(f"job{number}") for number in range(12)]
    live = [model.send(f"live{number}") for number in range(4)]
    model.touch(word)
    assert [call.result()[0] for call in (held, *live)] == [200] * 5
    assert [model.result(id) for id in ids] == [[f"JOB{number}"] for number in range(12)]
    first, *rest = model.calls[model.calls.index([word]) + 1 :]
    assert first == ["live0", "live1", "live2", "live3", "job0", "job1", "job2", "job3"]
    assert [each for call in rest for each in call] == [f"job{number}" for number in range(4, 12)]


def test_jobs_wait_while_their_model_is_unloaded(model):
    held = model.hold(word := gate())
    ids = [model.put(f"w{number}") for number in range(40)]
    with ThreadPoolExecutor() as pool:
        unloading = pool.submit(model.manage, "unload")
        wait_for(lambda: not model.ready)
        model.touch(word)
        unloading.result()
    assert (held.result()[0], model.state(ids[-1])) == (200, "queued")
    model.manage("load")
    assert [model.result(id) for id in ids] == [[f"W{number}"] for number in range(40)]
    assert {model.runs(f"w{number}") for number in range(40)} == {1}


# Over gRPC, and from the handles.


def over_grpc(model, method, **fields):
    request = message_class(f"inferry.jobs.v1.{method}Request")(**fields).SerializeToString()
    answer = model.channel.unary_unary(f"/inferry.jobs.v1.Jobs/{method}")(request, timeout=90)
    return message_class("inferry.jobs.v1.Job").FromString(answer)


@only_listener
def test_a_job_is_the_same_one_over_grpc(model):
    def request(word):
        tensor = {"name": "word", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [word]}}
        return {"model_name": "m", "inputs": [tensor]}

    id = over_grpc(model, "PutJob", request=request(b"both")).id
    job = over_grpc(model, "GetJob", model_name="m", id=id, wait_seconds=60)
    assert (job.state, job.result.raw_output_contents) == ("done", [b"\4\0\0\0BOTH"])
    model.put("both", id=id)
    assert (over_grpc(model, "CancelJob", model_name="m", id=id), model.runs("both")) == (job, 1)
    for code, method, fields in [
        ("ALREADY_EXISTS", "PutJob", {"id": id, "request": request(b"other")}),
        ("INVALID_ARGUMENT", "PutJob", {"id": id}),
        ("INVALID_ARGUMENT", "GetJob", {"model_name": "m", "id": id, "wait_seconds": -1}),
        ("NOT_FOUND", "CancelJob", {"model_name": "other", "id": id}),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            over_grpc(model, method, **fields)
        assert refusal.value.code().name == code


@pytest.fixture(params=["http", "grpc", "async http", "async grpc", "embedded", "async embedded"])
def handle(request, model, tmp_path):
    """And the folder of its model."""
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(running_loop()) if "async" in request.param else None
        if (kind := request.param.split()[-1]) == "embedded":
            folder = write_files(tmp_path / "m", {"model.py": MODEL})
            host = (inferry.AsyncServer if loop else inferry.Server)(folder, state_dir=tmp_path / "state")
            host = Awaited(host, loop) if loop else host
        else:
            folder, host = model.folder, client_of(f"{kind}://{getattr(model.server, kind)}", loop)
        yield stack.enter_context(host).model("m"), folder


@only_listener
def test_a_handle_submits_finds_waits_for_and_cancels_jobs(handle):
    model, folder = handle
    job = model.submit({"word": ["a", "é"]}, parameters={"suffix": "!"})
    assert lists(job.result()) == lists(model.predict(word=["a", "é"], suffix="!")) == {"output": ["A!", "É!"]}
    assert model.submit(["a", "é"], parameters={"suffix": "!"}, id=job.id).state() == job.cancel() == "done"
    assert lists(model.job(job.id).result(0)) == {"output": ["A!", "É!"]}
    with pytest.raises(inferry.Conflict, match="another request"):
        model.submit(["b"], id=job.id)
    with pytest.raises(inferry.NotFound, match="has no job 'unknown'"):
        model.job("unknown").state()
    with pytest.raises(inferry.InvalidInput, match="will not take refuse-1"):
        model.submit(["refuse-1"]).result()

    held = model.submit([word := gate()])
    wait_for(lambda: held.state() == "running")
    with pytest.raises(inferry.DeadlineExceeded, match="is still running after"):
        held.result(timeout=0.01)
    assert held.cancel() == "cancelled"
    Scripted(None, folder, None).touch(word)
    with pytest.raises(inferry.Conflict, match="was cancelled"):
        held.result()


@only_listener
def test_a_handle_purges_a_job_in_any_state(handle):
    model, folder = handle
    done, failed = model.submit(["a"]), model.submit(["refuse-1"])
    wait_for(lambda: (done.state(), failed.state()) == ("done", "failed"))
    held = model.submit([word := gate()])
    wait_for(lambda: held.state() == "running")
    assert [job.purge() for job in (done, failed, held)] == ["done", "failed", "cancelled"]
    Scripted(None, folder, None).touch(word)
    assert lists(model.submit(["b"], id=done.id).result()) == {"output": ["B"]}
    for call in (failed.state, held.state, held.purge):
        with pytest.raises(inferry.NotFound):
            call()


def test_purging_a_job_ends_the_wait_for_it_and_a_plain_delete_keeps_it(model):
    id = model.put(word := gate())
    answer = model.begin_waiting(id)
    assert model.job("DELETE", f"{id}?purge=maybe").status == 400
    assert model.job("DELETE", f"{id}?purge=true").json == {"id": id, "model": "m", "state": "cancelled"}
    assert "has no job" in answer()["error"]
    model.touch(word)
    assert model.result(kept := model.put("kept")) == ["KEPT"]
    assert model.job("DELETE", f"{kept}?purge=false").json["state"] == model.state(kept) == "done"


def test_an_embedded_server_takes_no_jobs_without_a_state_folder(tmp_path):
    folder = write_files(tmp_path / "m", {"model.py": MODEL})
    with inferry.Server(folder) as server, pytest.raises(inferry.Unsupported, match="state_dir"):
        server.model("m").submit(["a"])


def test_closing_an_embedded_server_answers_those_who_are_handing_in_jobs(tmp_path):
    async def close_meanwhile():
        async with inferry.AsyncServer(tmp_path / "m.py", state_dir=tmp_path / "state") as server:
            model = server.model("m")
            first = await model.submit(["a"], id="first")
            calls = [asyncio.create_task(model.submit(["a"], id=str(number))) for number in range(1000)]
        return [first, *await asyncio.gather(*calls, return_exceptions=True)]

    write_files(tmp_path, {"m.py": "def predict(word: str) -> str:\n    return word"})
    outcomes = asyncio.run(close_meanwhile())
    accepted = {each.id for each in outcomes if not isinstance(each, BaseException)}
    assert {type(each) for each in outcomes if isinstance(each, BaseException)} <= {inferry.Unavailable}
    assert stored_states(tmp_path).keys() == accepted


def test_a_job_that_a_shutdown_takes_out_of_the_queue_is_never_said_to_run(tmp_path):
    async def state_just_after_the_stop():
        async with inferry.AsyncServer(folder, state_dir=tmp_path / "state") as server:
            model, service = server.model("m"), server._running()
            await model.submit(["wait"])
            await asyncio.to_thread(wait_for, (folder / "calls.tmp").exists)
            await model.submit(["a"], id="behind")
            await asyncio.to_thread(wait_for, lambda: service.engine.models["m"].latest.scheduler.queued_count)
            service.jobs.stop()
            state = (await service.jobs.get("m", "behind")).state
            (folder / "wait.tmp").touch()
        return state

    folder = write_files(tmp_path / "m", {"model.py": MODEL})
    assert asyncio.run(state_just_after_the_stop()) == "queued"


# Across restarts.


def test_sigterm_finishes_the_running_job_and_leaves_the_others_for_the_next_server(tmp_path):
    settings = "repeatable = false"
    with desk(tmp_path, settings=settings) as model:
        assert model.ask("live") == (200, ["LIVE"])
        assert [model.job(method, "any").status for method in ("GET", "DELETE")] == [404, 404]
        assert model.job("PUT", "any", {"instances": [{"wrod": "a"}]}).status == 400
        assert not (tmp_path / "state").exists()

        running = model.put("wait")
        wait_for(lambda: model.runs("wait"))
        queued = [model.put(f"q{number}") for number in range(12)]
        waiter = model.begin_waiting(queued[0])
        model.server.process.terminate()
        assert waiter()["state"] == "queued"
        model.touch("wait")
        assert model.server.process.wait(60) == 0
    assert stored_states(tmp_path) == {running: "done"} | dict.fromkeys(queued, "queued")
    assert [(tmp_path / path).stat().st_mode & 0o777 for path in ("state", "state/jobs.sqlite")] == [0o700, 0o600]
    with desk(tmp_path, settings=settings) as model:
        wait_for(lambda: model.runs("q11"), "the jobs to run with nobody asking")
        assert [model.result(id) for id in queued] == [[f"Q{number}"] for number in range(12)]
        assert model.result(running) == ["WAIT"]
        assert [word for call in model.calls for word in call] == ["live", "wait", *(f"q{each}" for each in range(12))]


@pytest.mark.parametrize("repeatable", [True, False])
def test_after_sigkill_a_job_that_was_running_is_run_again_only_if_it_may_be(tmp_path, repeatable):
    settings = f"repeatable = {str(repeatable).lower()}\nmax_batch_size = 1"
    with desk(tmp_path, settings=settings) as model:
        model.result(done := model.put("before"))
        running = model.put("wait")
        wait_for(lambda: model.runs("wait"))
        queued, cancelled = model.put("after"), model.put("never")
        model.job("DELETE", cancelled)
        kill(model)
    model.touch("wait")
    with desk(tmp_path, settings=settings) as model:
        assert (model.result(done), model.result(queued), model.state(cancelled)) == (
            ["BEFORE"],
            ["AFTER"],
            "cancelled",
        )
        job = model.outcome(running)
    assert job["state"] == "done" if repeatable else "its model is not repeatable" in job["error"]
    assert [model.runs(word) for word in ("before", "wait", "after", "never")] == [1, 1 + repeatable, 1, 0]


def test_a_state_folder_has_one_server_at_a_time_and_the_next_takes_over(tmp_path):
    with desk(tmp_path) as first, desk(tmp_path) as second:
        id = first.put("wait")
        for reply in (second.job("GET", id), second.job("PUT", "more", {"instances": ["a"]})):
            assert (reply.status, "another server is using it" in reply.error) == (503, True)
        assert second.ask("live") == (200, ["LIVE"])
        wait_for(lambda: first.runs("wait"))
        kill(first)
        second.touch("wait")
        assert second.job("GET", f"{id}?wait=20").json["state"] == "done"


def test_a_newer_schema_is_left_alone_and_the_models_still_serve(tmp_path):
    (tmp_path / "state").mkdir()
    with contextlib.closing(sqlite3.connect(path := tmp_path / "state/jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with desk(tmp_path) as model:
        reply = model.job("PUT", "a", {"instances": ["a"]})
        assert (reply.status, "has schema 2, and this Inferry reads up to 1" in reply.error) == (501, True)
        assert model.ask("live") == (200, ["LIVE"])
        assert model.server.stop() == 0
        assert model.server.output.count("has schema 2") == 1
    assert ([*path.parent.iterdir()], path.read_bytes()) == ([path], before)


# Expiry, and the limit.


def test_only_jobs_that_have_ended_expire_and_their_room_comes_back(tmp_path):
    with desk(tmp_path, "--job-ttl-s=0.1", "--max-jobs-mb=1") as model:
        running = model.put("wait")
        large, body = model.put("a" * 600_000), {"instances": ["b" * 600_000]}
        full = model.job("PUT", "second", body)
        assert (full.status, "--max-jobs-mb" in full.error) == (503, True)
        model.job("DELETE", large)
        assert "is kept for 0.1 s" in wait_for(lambda: model.job("GET", large).json.get("error"))
        assert model.state(running) == "running"
        model.touch("wait")
        for id in ("second", "third"):
            wait_for(lambda id=id: model.job("PUT", id, body).status == 202)
            wait_for(lambda id=id: model.job("GET", id).status == 404)


def test_results_and_errors_count_against_the_limit_and_a_purge_makes_room(tmp_path):
    source = """
        import pathlib, time

        def predict(size: int) -> str:
            while not pathlib.Path(__file__).with_name("go").exists():
                time.sleep(0.01)
            if size < 0:
                raise ValueError("e" * -size)
            return "r" * size
    """
    folder, state = write_files(tmp_path / "m", {"model.py": source}), tmp_path / "state"
    with serve(folder, f"--state-dir={state}", "--max-jobs-mb=1") as server:
        model = Desk(server, folder, None)
        ids = [model.put(size) for size in [300_000] * 10 + [-300_000] * 10 + [1]]
        (folder / "go").touch()
        jobs = [model.outcome(id) for id in ids]
        assert [job["state"] for job in jobs] == ["done"] * 3 + ["failed"] * 17 + ["done"]
        assert {(job["error_type"], "--max-jobs-mb" in job["error"]) for job in jobs[3:10]} == {("TooLarge", True)}
        assert all("ValueError: eee" in job["error"] for job in jobs[10:20])
        assert (state / "jobs.sqlite").stat().st_size <= 1 << 20
        assert (state / "jobs.sqlite-wal").stat().st_size <= (1 << 20) // 16

        assert model.job("DELETE", f"{ids[0]}?purge=true").json["state"] == "done"
        assert model.result(model.put(300_000)) == ["r" * 300_000]


def test_a_store_that_is_full_of_small_jobs_has_room_for_all_their_errors(tmp_path):
    limit, count = 1 << 17, 0
    with contextlib.closing(JobStore(tmp_path / "jobs.sqlite", limit)) as store:
        with contextlib.suppress(inferry.Unavailable):
            for count in range(10_000):
                store.put("m", str(count), "", "rows", Request({}))
        store.finish({number + 1: Failure("ModelError", "e" * 5000) for number in range(count)})
        assert {store.get("m", str(id), 0)[1].failure.error for id in range(count)} == {"ModelError"}
    assert limit / 2 < (tmp_path / "jobs.sqlite").stat().st_size <= limit


def test_a_limit_of_zero_turns_jobs_off(tmp_path):
    with desk(tmp_path, "--max-jobs-mb=0") as model:
        reply = model.job("PUT", "a", {"instances": ["a"]})
    assert (reply.status, reply.error) == (501, "this server keeps no jobs; its --max-jobs-mb is 0")
    assert not (tmp_path / "state").exists()


def test_the_id_of_an_expired_job_is_free_before_it_has_been_swept(tmp_path):
    with contextlib.closing(JobStore(tmp_path / "state/jobs.sqlite", 1 << 20)) as store:
        store.put("m", "old", "", "rows", Request({}))
        store.cancel(1)
    with contextlib.closing(sqlite3.connect(tmp_path / "state/jobs.sqlite")) as database, database:
        database.execute("UPDATE jobs SET ended = 1")
    with desk(tmp_path) as model:
        assert model.job("GET", "old").status == 404
        assert model.result(model.put("new", id="old")) == ["NEW"]


def test_a_job_expires_unrun_only_if_its_model_is_not_loaded(tmp_path):
    with contextlib.closing(JobStore(tmp_path / "jobs.sqlite", 1 << 20)) as store:
        for name in ("loaded", "gone"):
            store.put(name, "a", "", "rows", Request({}))
        store.expire(float("inf"), {"loaded"})
        assert store.get("loaded", "a", 0)[1].state == "queued"
        assert store.get("gone", "a", 0)[1].failure.error == "DeadlineExceeded"
