"""Large bodies take turns with everything else. The clock is the test's own."""

import asyncio
import types

import pytest

from inferry.net import pacing

pytestmark = pytest.mark.in_process


def order_of_work(monkeypatch, seconds_each, leavers=()):
    """Six handlers whose bodies end in one turn, and a dot for each turn of the loop that something else gets."""
    clock, log = types.SimpleNamespace(now=1.0), []
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    async def handle(pacer, name):
        await pacer.wait_for_turn()
        clock.now += seconds_each
        log.append(name)

    async def main():
        pacer = pacing.Pacer()
        tasks = {name: asyncio.create_task(handle(pacer, name)) for name in "abcdef"}
        while not all(task.done() for task in tasks.values()):
            await asyncio.sleep(0)
            log.append(".")
            for name in leavers:
                tasks[name].cancel()
        await asyncio.sleep(0.01)
        await handle(pacer, "z")

    asyncio.run(asyncio.wait_for(main(), 60))
    return "".join(log).replace(".", " ").split()


def test_slow_handlers_run_in_order_with_the_loop_turning_between_them(monkeypatch):
    assert order_of_work(monkeypatch, 0.03) == [*"abcdef", "z"]


def test_quick_handlers_do_not_wait(monkeypatch):
    assert order_of_work(monkeypatch, 0.0001) == ["abcdef", "z"]


@pytest.mark.parametrize("leavers", ["b", "cd", "bcdef"])
def test_a_caller_that_leaves_while_it_waits_holds_up_nobody(monkeypatch, leavers):
    assert order_of_work(monkeypatch, 0.03, leavers) == [name for name in "abcdefz" if name not in leavers]
