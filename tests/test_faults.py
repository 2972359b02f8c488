"""A short form of each scenario of `make faults`. Only counts are judged here, never time or memory."""

import random

import pytest

from faults import harness
from faults.clients import Reply
from faults.harness import Result, make_row
from faults.models.invert import CRASH, HANG, RAISE
from faults.scenarios import run


def passed(name, **scale):
    results = run(name, seed=1, **scale)
    for result in results:
        assert (result.wrong, result.missed_counts) == (0, []), result
        assert result.answered
    return results


def test_no_request_fails_while_workers_are_killed():
    [result] = passed("kills", count=3)
    assert result.answered == result.sent


def test_only_the_requests_that_raise_crash_or_hang_fail():
    [result] = passed("poison", requests=1000, crashes=1, hangs=1)
    assert (result.sent, result.failed) == (1000, {500: 21, 504: 1})


def test_callers_that_disconnect_harm_nobody_else():
    [result] = passed("disconnects", requests=1500)
    assert result.answered == result.sent < 1500


def test_streams_stay_right_and_are_all_closed_while_callers_leave_and_workers_are_killed():
    [result] = passed("streams", count=1000, kills=2)
    assert result.sent < 1000


def test_sigterm_loses_no_accepted_request():
    [result] = passed("sigterm", rounds=1)
    assert result.answered == result.sent


def test_a_flood_is_answered_or_refused_while_probes_and_other_models_are_served():
    for result in passed("overload", seconds=1, max_queue=32):
        assert result.answered + result.failed[503] + result.failed[504] == result.sent


def test_no_request_fails_while_nobody_reads_the_log():
    [result] = passed("unread_log", requests=1500)
    assert result.answered == result.sent == 1500


def test_workers_start_and_jobs_are_stored_while_connections_take_every_descriptor_they_can():
    [result] = passed("descriptor_limit", workers=3)
    assert result.answered == result.sent


def test_no_request_fails_or_mixes_versions_during_swaps():
    [result] = passed("swaps", count=3, load_s=0)
    assert result.answered == result.sent


@pytest.mark.parametrize("name", ["reused_buffers", "poisoned_workers", "overwritten_weights", "broken_swaps"])
def test_no_client_gets_an_unsound_answer_or_anothers_error(name):
    passed(name, count=2)


def test_large_bodies_and_responses_are_converted_whole_in_every_form():
    passed("large_bodies", megabytes=5)


def test_loads_and_unloads_leave_no_worker_and_no_descriptor():
    passed("loads", count=1)


def test_each_of_many_models_gives_its_own_answers_while_models_are_evicted_and_their_worker_is_killed():
    [result] = passed("fleet", models=60, requests=600, kills=1, room_mb=10)
    assert result.answered == result.sent == 600


def test_every_accepted_job_finishes_after_sigkill():
    [result] = passed("jobs", count=200)
    assert result.answered == result.sent >= 200


def test_no_request_fails_when_one_of_two_runners_is_killed():
    [result] = passed("runner_kills", count=1)
    assert result.answered == result.sent


def test_runners_come_back_by_themselves_when_their_hub_is_restarted():
    [result] = passed("hub_restarts", count=2)
    assert result.answered == result.sent


def test_a_killed_import_leaves_the_repository_whole():
    passed("imports", rounds=2)


@pytest.mark.parametrize("name", ["full_disk_jobs", "full_disk_import"])
def test_a_full_disk_refuses_new_work_and_loses_nothing(name, monkeypatch):
    monkeypatch.setattr(harness, "_succeeds", lambda *_: False)  # A test mounts nothing.
    passed(name)


def test_a_large_bundle_goes_out_and_in_unchanged():
    passed("large_bundle", megabytes=4)


@pytest.mark.parametrize(
    ("fate", "reply"),
    [
        (0, Reply(200, bytes(16))),
        (0, Reply(500, b"request 00 asked for this")),
        (RAISE, Reply(500, b"request ffffffffffffffff asked for this")),
        (CRASH, Reply(500, b"SIGKILL")),
        (HANG, Reply(500, b"timeout_s")),
    ],
)
def test_the_harness_notices_a_wrong_answer(fate, reply):
    result = Result("")
    result.judge(make_row(random.Random(1), 16, fate), reply)
    assert result.missed == ["no wrong answer"]
