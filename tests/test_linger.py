"""When a free worker waits for the callers that it has just answered. The clock is made up."""

from inferry.engine.call import Call
from inferry.engine.checks import Form
from inferry.engine.linger import Linger
from inferry.engine.queue import BatchQueue


def arrive(queue, count, max_rows=64):
    for _ in range(count):
        queue.add(Call(None, 0, "", {}, Form("predict", "predict", {}, (), 1, 0, max_rows, ()), 0.0))
    return queue


def holds(linger, queue, now):
    return bool(linger.until) and linger.holds(queue, now)


def test_it_waits_until_the_answered_callers_are_back():
    linger, queue = Linger(), arrive(BatchQueue(), 30)
    linger.answered(20, 0.01, queue, 1.0)
    assert holds(linger, arrive(queue, 19), 1.001)
    assert not holds(linger, arrive(queue, 1), 1.002)


def test_a_lone_caller_is_never_held():
    linger, queue = Linger(), BatchQueue()
    linger.answered(1, 0.01, queue, 1.0)
    assert not holds(linger, arrive(queue, 1), 1.0001)


def test_it_waits_for_less_than_the_quickest_call_has_taken():
    linger, queue = Linger(), arrive(BatchQueue(), 5)
    linger.answered(5, 0.004, queue, 0.0)
    linger.answered(5, 3.0, queue, 1.0)
    assert holds(linger, queue, 1.002)
    assert not holds(linger, queue, 1.004)


def test_nothing_is_held_for_a_quick_model_a_full_batch_or_a_model_that_does_not_batch():
    for seconds, queue in ((0.001, (5, 64)), (0.01, (64, 64)), (0.01, (5, 0))):
        linger = Linger()
        linger.answered(5, seconds, waiting := arrive(BatchQueue(), *queue), 1.0)
        assert not holds(linger, waiting, 1.0)


def test_it_all_but_stops_waiting_for_callers_who_do_not_come_back():
    linger, queue, waits = Linger(), arrive(BatchQueue(), 5), 0
    for now in range(1000):
        linger.answered(5, 0.01, queue, now)
        waits += holds(linger, queue, now)
        assert not holds(linger, queue, now + 0.5)
    assert 1 < waits < 10
