"""When an idle worker waits for the clients that it has just answered. The clock is made up."""

import pytest

from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo
from inferry.engine.scheduling.batch_delay import AdaptiveBatchDelay
from inferry.engine.scheduling.batch_queue import BatchQueue

pytestmark = pytest.mark.in_process


def arrive(queue, count, max_rows=64):
    for _ in range(count):
        queue.add(PendingRequest(None, 0, "", {}, RequestInfo("predict", "predict", {}, (), 1, 0, max_rows, ()), 0.0))
    return queue


def waits_now(delay, queue, now):
    return bool(delay.until) and delay.should_wait(queue, now)


def test_it_waits_until_the_answered_callers_are_back():
    delay, queue = AdaptiveBatchDelay(), arrive(BatchQueue(), 30)
    delay.on_batch_done(20, 0.01, queue, 1.0)
    assert waits_now(delay, arrive(queue, 19), 1.001)
    assert not waits_now(delay, arrive(queue, 1), 1.002)


def test_a_lone_caller_is_never_held():
    delay, queue = AdaptiveBatchDelay(), BatchQueue()
    delay.on_batch_done(1, 0.01, queue, 1.0)
    assert not waits_now(delay, arrive(queue, 1), 1.0001)


def test_it_waits_for_less_than_the_quickest_call_has_taken():
    delay, queue = AdaptiveBatchDelay(), arrive(BatchQueue(), 5)
    delay.on_batch_done(5, 0.004, queue, 0.0)
    delay.on_batch_done(5, 3.0, queue, 1.0)
    assert waits_now(delay, queue, 1.002)
    assert not waits_now(delay, queue, 1.004)


def test_nothing_is_held_for_a_quick_model_a_full_batch_or_a_model_that_does_not_batch():
    for seconds, queue in ((0.001, (5, 64)), (0.01, (64, 64)), (0.01, (5, 0))):
        delay = AdaptiveBatchDelay()
        delay.on_batch_done(5, seconds, waiting := arrive(BatchQueue(), *queue), 1.0)
        assert not waits_now(delay, waiting, 1.0)


def test_it_all_but_stops_waiting_for_callers_who_do_not_come_back():
    delay, queue, waits = AdaptiveBatchDelay(), arrive(BatchQueue(), 5), 0
    for now in range(1000):
        delay.on_batch_done(5, 0.01, queue, now)
        waits += waits_now(delay, queue, now)
        assert not waits_now(delay, queue, now + 0.5)
    assert 1 < waits < 10


def test_on_a_shared_cpu_a_fast_model_waits_only_while_requests_keep_arriving():
    delay, queue = AdaptiveBatchDelay(shares_cpu=True), arrive(BatchQueue(), 5)
    delay.on_batch_done(20, 0.0001, queue, 1.0)
    assert all(waits_now(delay, arrive(queue, 1), 1.0) and delay.counts_turns for _ in range(10))
    assert [waits_now(delay, queue, 1.0) for _ in range(4)] == [True, True, False, False]


@pytest.mark.parametrize(("answered", "queued"), [(1, 0), (20, 5)])
def test_on_a_shared_cpu_a_fast_model_does_not_wait_once_its_clients_are_back(answered, queued):
    delay, queue = AdaptiveBatchDelay(shares_cpu=True), arrive(BatchQueue(), queued)
    delay.on_batch_done(answered, 0.0001, queue, 1.0)
    assert not waits_now(delay, arrive(queue, answered), 1.0)
