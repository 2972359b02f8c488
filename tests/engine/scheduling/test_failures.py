"""Crashes, hangs, deadlines and overload, against a real server process."""

import select

import psutil
import pytest
from support.scripted import MODEL, is_gone, scripted
from support.server import wait_for

#: A batch leaves as soon as it has three rows, and no sooner.
THREE_TOGETHER = "max_batch_size = 3\nmax_wait_ms = 60000\n"


def test_a_dead_worker_is_replaced_with_no_request_to_show_it_and_the_signal_is_logged():
    with scripted() as model:
        model.worker.kill()
        wait_for(lambda: len(model.noted("loads")) == 2, "another worker")
        assert model.ask("a") == (200, ["A"])
        assert "model 'm': its worker was killed by SIGKILL; starting another" in model.server.output


def test_requests_outlive_their_worker_and_the_model_stays_ready_while_it_is_replaced():
    with scripted() as model:
        running, queued = model.hold(), model.send_grpc("a")
        model.touch("hold-load")
        model.worker.kill()
        wait_for(lambda: len(model.noted("loads")) == 2, "another worker")
        later = model.send("b")
        assert model.ready
        model.touch("wait")
        model.remove("hold-load")
        assert [call.result() for call in (running, queued, later)] == [(200, ["WAIT"]), ("OK", "A"), (200, ["B"])]
        assert model.calls == [["wait"], ["wait"], ["a", "b"]]


def test_a_crashed_batch_runs_again_one_by_one_and_only_the_request_that_kills_two_workers_alone_fails():
    with scripted(THREE_TOGETHER) as model:
        before, guilty, after = model.send("a"), model.send_grpc("segfault"), model.send("b")
        assert (before.result(), after.result()) == ((200, ["A"]), (200, ["B"]))
        status, message = guilty.result()
        assert status == "INTERNAL"
        assert "the worker was killed by SIGSEGV while running this request" in message
        assert model.calls == [["a", "segfault", "b"], ["a"], ["segfault"], ["segfault"], ["b"]]


def test_the_500_says_how_the_worker_ended_and_deaths_that_requests_explain_leave_the_model_ready():
    with scripted() as model:
        for word, ending in {"oom": "was killed by SIGKILL", "exit": "exited with status 3"}.items():
            status, message = model.ask(word)
            assert (status, ending in message, model.ready) == (500, True, True), message
        assert model.ask("a") == (200, ["A"])
        assert "failed: its worker" not in model.server.output


def test_a_death_is_noticed_though_the_model_forked_and_its_children_end_with_it():
    with scripted() as model:
        assert model.ask("fork") == (200, ["FORK"])
        child = psutil.Process(*wait_for(lambda: model.noted("forks"), "the child"))
        model.worker.kill()
        assert model.ask("a") == (200, ["A"])
        wait_for(lambda: is_gone(child), "the child to end")


def test_a_process_that_the_model_forked_can_be_terminated_as_a_pool_does_with_its_own():
    with scripted() as model:
        assert model.ask("fork") == (200, ["FORK"])
        child = psutil.Process(*wait_for(lambda: model.noted("forks"), "the child"))
        child.terminate()
        wait_for(lambda: is_gone(child), "the child to end", 20)


def test_where_nothing_may_run_twice_the_started_requests_fail_and_the_queued_ones_are_served():
    with scripted(THREE_TOGETHER + "repeatable = false") as model:
        started = [model.send(word) for word in ("a", "wait", "segfault")]
        queued = model.send("b", "c", "d")
        model.touch("wait")
        for status, message in (call.result() for call in started):
            assert (status, "SIGSEGV" in message) == (500, True)
        assert queued.result() == (200, ["B", "C", "D"])
        assert model.calls == [["a", "wait", "segfault"], ["b", "c", "d"]]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise-in-load", "OSError: the weights are missing"), ("crash-in-load", "killed by SIGABRT while loading")],
)
def test_a_model_that_cannot_be_loaded_again_is_unready_and_refuses_until_it_recovers_by_itself(fault, cause):
    with scripted() as model:
        running = model.hold()
        model.touch(fault)
        model.worker.kill()
        for call in (running, model.begin("a")):
            status, message = call.result()
            assert (status, cause in message, call.headers["Retry-After"]) == (503, True, "1"), message
        assert not model.ready
        assert [model.server.get(f"/v2/health/{probe}").status for probe in ("ready", "live")] == [400, 200]
        model.remove(fault)
        wait_for(lambda: model.ready, "the model to recover")
        assert model.ask("a") == (200, ["A"])
        assert "model 'm' has recovered" in model.server.output


def test_three_deaths_that_no_request_explains_make_the_model_unready_until_it_recovers():
    with scripted() as model:
        for loads in (1, 2, 3):
            wait_for(lambda loads=loads: len(model.noted("loads")) == loads, "another worker")
            assert model.ready
            if loads == 3:
                model.touch("hold-load")
            model.worker.kill()
        wait_for(lambda: not model.ready, "the model to be unready")
        status, message = model.ask("a")
        assert (status, "its worker was killed by SIGKILL" in message) == (503, True)
        model.remove("hold-load")
        wait_for(lambda: model.ready, "the model to recover")
        assert model.ask("a") == (200, ["A"])


def test_a_worker_that_dies_in_its_first_load_fails_only_its_own_model_which_later_recovers():
    with scripted(files={"m/crash-in-load.tmp": "", "other/model.py": MODEL}) as model:
        assert "model 'm' failed: its worker was killed by SIGABRT while loading" in model.server.output
        assert (model.ready, model.server.get("/v2/health/ready").status) == (False, 400)
        assert model.server.predict("other", ["a"]).json == {"predictions": ["A"]}
        model.remove("crash-in-load")
        wait_for(lambda: model.ready, "the model to recover")
        assert model.server.get("/v2/health/ready").status == 200
        assert model.ask("a") == (200, ["A"])


def test_the_command_fails_when_its_only_model_dies_or_hangs_while_loading():
    for fault, settings, cause in [("crash-in", "", "SIGABRT"), ("hold", "load_timeout_s = 0.2", "(load_timeout_s)")]:
        with scripted(settings, files={f"m/{fault}-load.tmp": ""}, wait=False) as model:
            assert model.server.process.wait() == 1
            assert cause in model.server.output.partition("no model could be loaded")[2]


def test_a_hang_in_native_code_kills_the_worker_and_only_the_request_that_hangs_alone_gets_the_504():
    """The others wait for twice `timeout_s`, which shows that it does not count their time in the queue."""
    with scripted(THREE_TOGETHER + "timeout_s = 1.5") as model:
        worker = model.worker
        guilty, beside, behind = model.send("hang"), model.send("a", "b"), model.send("c", "d", "e")
        assert guilty.result() == (504, "the model ran past 1.5 s (timeout_s)")
        assert (beside.result(), behind.result()) == ((200, ["A", "B"]), (200, ["C", "D", "E"]))
        assert model.calls == [["hang", "a", "b"], ["hang"], ["a", "b"], ["c", "d", "e"]]
        assert is_gone(worker)


def test_a_hang_is_ended_though_its_caller_has_left():
    with scripted("timeout_s = 1") as model:
        model.hold("hang").leave()
        assert model.ask("a") == (200, ["A"])
        assert model.calls == [["hang"], ["a"]]


def test_deadlines_end_queued_requests_behind_a_long_call_which_goes_on_in_the_same_worker():
    with scripted() as model:
        running = model.hold()
        assert model.send_grpc("a", deadline=0.2).result()[0] == "DEADLINE_EXCEEDED"
        assert model.ask("b", timeout=50_000) == (504, "Request timeout expired after 0.05 s in the queue")
        model.settle_grpc()
        model.touch("wait")
        assert (running.result(), model.ask("c")) == ((200, ["WAIT"]), (200, ["C"]))
        assert (model.calls, len(model.noted("loads"))) == ([["wait"], ["c"]], 1)


def test_a_grpc_deadline_ends_a_running_call_but_not_its_worker_and_the_timeout_parameter_ends_neither():
    with scripted("workers = 2") as model:
        limited = model.send("wait-1", timeout=1_000_000)
        assert model.send_grpc("wait-2", deadline=1.2).result()[0] == "DEADLINE_EXCEEDED"
        model.touch("wait-1")
        model.touch("wait-2")
        assert (limited.result(), model.ask("a")) == ((200, ["WAIT-1"]), (200, ["A"]))
        assert sorted(model.calls) == [["a"], ["wait-1"], ["wait-2"]]
        assert sorted(worker.pid for worker in model.server.workers()) == sorted(model.noted("loads"))


def test_a_request_whose_caller_left_is_not_run_frees_its_place_and_is_not_run_again():
    with scripted("max_queue = 3") as model:
        running = model.hold()
        leavers, stays = [running, model.send("a"), model.send_grpc("b")], model.send("c")
        for call in leavers:
            call.leave()
        model.settle_grpc()
        later = [model.send("d"), model.send("e")]
        model.worker.kill()
        assert [call.result() for call in (stays, *later)] == [(200, ["C"]), (200, ["D"]), (200, ["E"])]
        assert model.calls == [["wait"], ["c", "d", "e"]]


def test_a_full_queue_refuses_at_once_and_starves_neither_other_models_nor_the_probes():
    with scripted("max_queue = 2", files={"other/model.py": MODEL}) as model:
        accepted, refused = [model.hold(), model.send("a"), model.send("b")], model.begin("c")
        full = "Exceeds maximum queue size: model 'm' holds at most 2 requests (max_queue)"
        assert (refused.result(), refused.headers["Retry-After"]) == ((503, full), "1")
        assert model.send_grpc("c").result() == ("UNAVAILABLE", full)
        assert model.ready
        assert model.server.predict("other", ["a"]).json == {"predictions": ["A"]}
        model.touch("wait")
        assert [call.result()[0] for call in accepted] == [200] * 3
        assert model.ask("d") == (200, ["D"])
        assert model.calls == [["wait"], ["a", "b"], ["d"]]


@pytest.mark.parametrize("place", ["input", "option"])
def test_the_queue_is_bounded_in_bytes_but_takes_a_larger_request_when_empty(place):
    def begin(size):
        return model.begin("x" * size) if place == "input" else model.begin("x", suffix="x" * size)

    with scripted("max_queue_mb = 1") as model:
        model.hold()
        calls = [begin(400_000) for _ in range(3)]
        refused = first_answered(calls)
        status, message = refused.result()
        assert (status, refused.headers["Retry-After"], "1 MB (max_queue_mb)" in message) == (503, "1", True)
        model.touch("wait")
        assert [call.result()[0] for call in calls if call is not refused] == [200, 200]
        assert begin(2_000_000).result()[0] == 200


def test_the_total_of_bodies_being_read_is_bounded_and_small_requests_still_pass():
    with scripted("", "--max-request-mb=16") as model:
        calls = [model.begin("a") for _ in range(5)]
        for call in calls:
            assert call.result()[0] == 200
            call.connection.putrequest("POST", "/v1/models/m:predict")
            call.connection.putheader("Content-Length", 16 << 20)
            call.connection.endheaders(bytes(15 << 20))
        refused = first_answered(calls)
        assert refused.result() == (503, "the server is reading too many large requests at once")
        assert (refused.headers["Retry-After"], model.ask("b")) == ("1", (200, ["B"]))
        for call in calls:
            call.leave()
        wait_for(lambda: model.ask("x" * (8 << 20))[0] == 200, "room for a large request")


def test_a_request_that_cannot_meet_its_deadline_is_refused_at_once():
    with scripted("max_batch_size = 1") as model:
        model.hold("wait-1")
        assert model.ask("a", timeout=300_000)[0] == 504  # So the model has been seen to take at least this long.
        model.touch("wait-1")
        model.hold("wait-2")
        queued = [model.send("b") for _ in range(8)]
        status, message = model.ask("c", timeout=2_000_000)
        assert (status, "cannot meet this request's deadline: the 8 requests ahead" in message) == (503, True)
        assert model.send_grpc("c", deadline=2).result()[0] == "UNAVAILABLE"
        queued.append(model.send("b", timeout=10**10))
        model.touch("wait-2")
        assert [call.result() for call in queued] == [(200, ["B"])] * 9


def first_answered(calls):
    by_socket = {call.connection.sock: call for call in calls}
    readable = select.select(by_socket, [], [], 20)[0]
    assert readable, "none was answered"
    return by_socket[readable[0]]
