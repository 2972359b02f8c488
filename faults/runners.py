"""Runners that are killed under load, and a hub that is restarted under them."""

import asyncio
import contextlib
import time

from support.runners import REMOTE, RUNNER_KEY, runner
from support.server import serve, write_files

from faults.harness import ADMIN_KEY, CALLERS, Result, connect_all, make_row, repository, run_callers, until

_KEYS = ADMIN_KEY | RUNNER_KEY


async def runner_kills(random, count=10):
    """SIGKILL one of two runners, each time once both serve, and start another."""
    result = Result("runner kills")

    async def caller(client):
        while not killer.done():
            row = make_row(random)
            result.judge(row, await client.infer("invert", row))

    async def answers():
        goal = result.sent + random.randrange(4 * CALLERS, 30 * CALLERS)
        await until(lambda: result.sent > goal, "answers")

    async def kill():
        for index in range(count):
            if index:
                runners.append(stack.enter_context(runner(model, hub.grpc, "invert")))
                await _attached(hub, 2)
            await answers()
            runners.pop(random.randrange(2)).process.kill()
            await _attached(hub, 1)
        await answers()

    with _folders() as (models, model), serve(models, env=_KEYS) as hub, contextlib.ExitStack() as stack:
        runners = [stack.enter_context(runner(model, hub.grpc, "invert")) for _ in range(2)]
        await _attached(hub, 2)
        killer = asyncio.create_task(kill())
        await run_callers(await connect_all(hub), caller)
        await killer
        busy = hub.output.count(" was lost")
    result.notes.append(f"{count} runners killed, {busy} of them with work in hand")
    result.expect_failures({})
    return [result]


async def hub_restarts(random, count=10):
    """End the hub, by SIGKILL and SIGTERM in turn, and start it on the same port. Nobody touches its two runners."""
    result, waits = Result("hub restarts"), []

    async def caller(client):
        for _ in range(10):
            row = make_row(random)
            result.judge(row, await client.infer("invert", row))

    with _folders() as (models, model), contextlib.ExitStack() as stack:
        hub = stack.enter_context(serve(models, env=_KEYS))
        runners = [stack.enter_context(runner(model, hub.grpc, "invert")) for _ in range(2)]
        await _attached(hub, 2)
        for index in range(count):
            (hub.process.terminate if index % 2 else hub.process.kill)()
            hub.process.wait(60)
            hub = stack.enter_context(serve(models, f"--grpc-port={hub.grpc.rpartition(':')[2]}", env=_KEYS))
            started = time.monotonic()
            await _attached(hub, 2)
            waits.append(time.monotonic() - started)
            await run_callers(await connect_all(hub), caller)
        result.expect(all(each.process.poll() is None for each in runners), "the same runners throughout")
    result.measure(f"both runners back within {max(waits):.1f} s in {count} restarts", max(waits) < 15, "under 15 s")
    result.expect_failures({})
    return [result]


@contextlib.contextmanager
def _folders():
    """The hub's repository, and the runners' model."""
    with repository() as remote, repository(invert="[settings]\npause_s = 0.001") as local:
        yield write_files(remote, {"invert/inferry.toml": REMOTE}), local / "invert"


async def _attached(hub, count):
    key = {"authorization": f"Bearer {ADMIN_KEY['INFERRY_ADMIN_KEY']}"}
    async with asyncio.timeout(120):
        while True:
            workers = (await asyncio.to_thread(hub.get, "/admin/v1/workers", key)).json["workers"]
            if [worker["state"] for worker in workers] == ["ready"] * count:
                return
            await asyncio.sleep(0.02)
