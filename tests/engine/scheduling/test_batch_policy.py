"""The queue, the scheduler and the keeping of workers, under generated schedules and on a fake clock."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_workers import CRASHES, FINE, HANGS, RAISES, Adder, rows_of, simulate

from inferry.core.backend import run_sync
from inferry.core.errors import DeadlineExceeded, LoadError, ModelError, Unavailable
from inferry.core.tensors import RawTensor, to_array
from inferry.core.values import from_array
from inferry.ipc.messages import Batch, WorkItem
from inferry.workers.executors.batched import BatchExecutor

pytestmark = pytest.mark.in_process

ARRIVAL = st.fixed_dictionaries(
    {
        "rows": st.sampled_from([1, 1, 1, 2, 3, 9]),
        "width": st.sampled_from([3, 3, 4]),
        "fate": st.sampled_from([FINE] * 7 + [RAISES, CRASHES, HANGS]),
        "add": st.sampled_from([0, 0, 7]),
        "timeout": st.sampled_from([0, 0, 0, 2000]),
    }
)
EVENT = st.one_of(
    st.tuples(st.just("arrive"), st.lists(ARRIVAL, min_size=1, max_size=6)),
    st.tuples(st.sampled_from(["answer"] * 4 + ["leave", "leave", "die"]), st.integers(0, 7)),
    st.tuples(st.just("wait"), st.sampled_from([0.0001, 0.003, 11])),
)
SETTINGS = st.fixed_dictionaries(
    {
        "limit": st.sampled_from([0, 1, 4]),
        "workers": st.integers(1, 3),
        "repeatable": st.sampled_from([True, True, False]),
        "max_wait_ms": st.sampled_from([0, 0, 2]),
        "max_queue": st.sampled_from([5, 1024, 1024]),
    }
)


class Schedule:
    """Plays events, and remembers what each request may rightly end with."""

    def __init__(self, world):
        self.world = world
        self.requests, self.tasks = {}, {}
        #: For each request whose caller left, how many times it had been handed to a worker by then.
        self.left = {}
        #: How many times each request was in the running batch of a worker that ended, for whatever cause.
        self.bereaved = Counter()
        self.was_unready = False
        self._numbers = itertools.count(1)
        self._watched = set()

    async def play(self, kind, value):
        getattr(self, kind)(value)
        await self.world.settle()
        self.was_unready |= not self.world.version.status.is_ready
        for worker in self._watched - set(self.world.workers):
            for work in worker.batches[0].work if worker.batches else ():
                self.bereaved[int(to_array(work.inputs["x"])[0, 1])] += 1
        self._watched = set(self.world.workers)

    def arrive(self, arrivals):
        for each in arrivals:
            number = next(self._numbers)
            x = rows_of(number, each["rows"], each["width"], each["fate"])
            try:
                self.tasks[number] = self.world.submit(x, add=each["add"], timeout=each["timeout"])
            except Unavailable:
                continue
            self.requests[number] = x, each

    def answer(self, index):
        if workers := self.world.workers:
            workers[index % len(workers)].step()

    def die(self, index):
        if workers := self.world.workers:
            workers[index % len(workers)].kill()

    def leave(self, index):
        if waiting := [number for number, task in self.tasks.items() if not task.done()]:
            number = waiting[index % len(waiting)]
            self.tasks[number].cancel()
            self.left[number] = self.world.given.count(number)

    def wait(self, seconds):
        self.world.now += seconds

    def check(self, number):
        (x, request), task, world = self.requests[number], self.tasks[number], self.world
        repeatable, times_given = world.spec.settings.repeatable, world.given.count(number)
        assert times_given <= 1 or repeatable
        assert task.cancelled() == (number in self.left)
        if task.cancelled():
            assert times_given == self.left[number]
        elif (error := task.exception()) is None:
            assert (request["fate"], task.result()) == (FINE, (x + 100 + request["add"]).tolist())
        elif isinstance(error, Unavailable):
            assert self.was_unready
            assert repeatable or not times_given
        elif "in the queue" in str(error):
            assert request["timeout"]
            assert not any(number in call[:, 1] for call in world.runtime.calls)
        elif isinstance(error, DeadlineExceeded):
            assert self.bereaved[number]
        elif "worker was killed" in str(error):
            assert self.bereaved[number] >= (2 if repeatable else 1)
        else:
            assert isinstance(error, ModelError)
            assert request["fate"] == RAISES or (not repeatable and "shared" in str(error))


@settings(max_examples=300)
@given(SETTINGS, st.lists(EVENT, min_size=5, max_size=30), st.booleans())
def test_every_request_gets_exactly_one_ending_and_its_own_rows(chosen, events, drain):
    async def scenario(world):
        schedule = Schedule(world)
        # A quick first call, after which a worker is handed many batches at once.
        warm_up = [("arrive", [{"rows": 4, "width": 3, "fate": FINE, "add": 0, "timeout": 0}]), ("wait", 0.0001)]
        for event in [*warm_up, *[("answer", index) for index in range(3)], *events]:
            await schedule.play(*event)
        drained = [asyncio.create_task(world.version.drain())] if drain else []
        for _ in range(1000):
            if all(task.done() for task in [*schedule.tasks.values(), *drained]):
                break
            for event in [("answer", 0), ("answer", 1), ("answer", 2), ("wait", 4)]:
                await schedule.play(*event)
        assert all(task.done() for task in [*schedule.tasks.values(), *drained])
        for number in schedule.tasks:
            schedule.check(number)
        for call in world.runtime.calls:
            assert len(call) <= chosen["limit"] if chosen["limit"] else len(set(call[:, 1])) == 1
        assert set(world.given) <= schedule.tasks.keys()

    simulate(scenario, timeout_s=10, **chosen)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=9), st.integers(1, 40), st.booleans())
def test_a_batch_is_joined_and_split_so_that_each_request_is_answered_once_with_its_own_rows(shapes, limit, repeatable):
    arrays = [rows_of(number, rows, fate=RAISES * raises) for number, (rows, raises) in enumerate(shapes)]
    work = [WorkItem(number, {"x": from_array(x)}, ("y",), len(x)) for number, x in enumerate(arrays)]
    runtime, answers = Adder(limit), []
    run_sync(BatchExecutor(runtime, answers.extend, repeatable=repeatable).run(Batch("predict", {}, work)))
    assert [answer.id for answer in answers] == list(range(len(arrays)))
    for answer, x, (_, raises) in zip(answers, arrays, shapes, strict=True):
        assert bool(answer.failure) == (raises if repeatable else any(raises for _, raises in shapes))
        assert answer.failure or to_array(answer.outputs["y"]).tolist() == (x + 100).tolist()
    assert max(map(len, runtime.calls)) <= limit
    rows_run = Counter(tuple(row) for row in np.concatenate(runtime.calls))
    assert repeatable or set(rows_run.values()) == {1}


@given(st.lists(st.lists(st.tuples(st.binary(max_size=3), st.booleans()), min_size=1, max_size=6), min_size=1))
def test_text_and_missing_cells_stay_with_their_rows(requests):
    class Echo(Adder):
        def run(self, method, inputs, options, outputs, rows):
            return {"y": inputs["x"]}

    def tensor(cells):
        missing = [index for index, (_, is_missing) in enumerate(cells) if is_missing]
        return RawTensor("BYTES", (len(cells),), [value for value, _ in cells], missing=missing or ())

    work, answers = [WorkItem(0, {"x": tensor(cells)}, ("y",), len(cells)) for cells in requests], []
    run_sync(BatchExecutor(Echo(4), answers.extend, repeatable=True).run(Batch("predict", {}, work)))
    assert [answer.outputs["y"] for answer in answers] == [*map(tensor, requests)]


async def warm_up(world):
    """After one quick call, a worker is handed many batches at once."""
    world.submit(rows_of(0))
    await world.settle()
    await world.step(0.0001)


def test_the_timeout_parameter_ends_a_request_that_waits_inside_a_worker_but_not_one_that_has_started():
    async def scenario(world):
        await warm_up(world)
        running, waiting = [world.submit(rows_of(number), timeout=1_000_000) for number in (1, 2)]
        await world.settle()
        assert world.given == [0, 1, 2]
        await world.settle(2)
        assert (running.done(), type(waiting.exception())) == (False, DeadlineExceeded)
        for _ in range(2):
            await world.step()
        assert running.result() == [[100, 101, 100]]
        assert [call[0, 1] for call in world.runtime.calls] == [0, 1]

    simulate(scenario, limit=0)


def test_timeout_s_starts_anew_for_each_batch_that_a_worker_was_handed():
    async def scenario(world):
        await warm_up(world)
        tasks = [world.submit(rows_of(number)) for number in (1, 2, 3)]
        await world.settle()
        for _ in tasks:
            await world.step(9)
        assert ([task.result()[0][1] for task in tasks], len(world.loads)) == ([101, 102, 103], 1)

    simulate(scenario, limit=0, timeout_s=10)


def test_a_worker_that_answered_while_the_front_was_held_up_is_not_taken_for_hung():
    async def scenario(world):
        task = world.submit(rows_of(1))
        await world.settle()
        await world.step(11)  # The timer fires first, and the answer is read after it.
        await world.settle(1)
        assert (task.result(), len(world.loads)) == ([[100, 101, 100]], 1)

    simulate(scenario, timeout_s=10)


async def refuse():
    raise LoadError("no weights")


def test_failed_loads_are_tried_again_after_pauses_that_double_up_to_half_a_minute():
    async def scenario(world):
        world.load_faults = [refuse] * 8
        world.workers[0].kill()
        await world.settle()
        while not world.workers:
            assert world.version.status.reason == "no weights"
            await world.settle(0.5)
        assert np.diff(world.loads).tolist() == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
        assert world.version.status.is_ready

    simulate(scenario)


def test_a_load_that_runs_past_load_timeout_s_makes_the_model_unready_the_first_time():
    async def scenario(world):
        world.load_faults = [asyncio.Event().wait] * 2
        world.workers[0].kill()
        task = world.submit(rows_of(1))
        await world.settle()
        await world.settle(601)
        assert "load_timeout_s" in world.version.status.reason
        assert isinstance(task.exception(), Unavailable)

    simulate(scenario)


def test_a_model_whose_replacement_is_slow_to_load_reports_unready_and_still_takes_requests():
    async def scenario(world):
        loaded = asyncio.Event()
        world.load_faults = [loaded.wait]
        world.workers[0].kill()
        await world.settle()
        assert world.version.passes_probe
        await world.settle(6)
        assert not world.version.passes_probe
        task = world.submit(rows_of(1))
        loaded.set()
        await world.step()
        assert (task.result(), world.version.passes_probe) == ([[100, 101, 100]], True)

    simulate(scenario)


def test_a_model_is_ready_while_any_of_its_workers_can_load():
    async def scenario(world):
        world.load_faults = [refuse] * 100
        world.workers[0].kill()
        task = world.submit(rows_of(1))
        await world.step()
        assert (task.result(), world.version.status.is_ready) == ([[100, 101, 100]], True)
        world.workers[0].kill()
        await world.settle()
        with pytest.raises(Unavailable, match="no weights"):
            world.submit(rows_of(2))

    simulate(scenario, workers=2)


def test_a_drain_ends_though_one_worker_is_gone_for_good_and_the_other_cannot_be_replaced():
    async def scenario(world):
        task = world.submit(rows_of(1))
        drain = asyncio.create_task(world.version.drain())
        await world.settle()
        world.load_faults = [refuse] * 100
        for worker in sorted(world.workers, key=lambda worker: len(worker.batches)):
            worker.kill()
            await world.settle()
        assert (type(task.exception()), drain.done()) == (Unavailable, True)

    simulate(scenario, workers=2)
