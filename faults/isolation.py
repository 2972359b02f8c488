"""Faults that could give a client a wrong answer or another client's error, each under load."""

import asyncio
import contextlib

from support.server import serve

from faults.clients import Http
from faults.harness import (
    CALLERS,
    MODELS,
    Result,
    connect_all,
    make_row,
    manage,
    repository,
    run_callers,
    serving,
    until,
)


async def _under_load(server, random, result, model, disturb, check=lambda reply, row: True):
    """Callers judge their answers for as long as `disturb` runs."""

    async def caller(client):
        while not disturbing.done():
            row = make_row(random)
            result.judge(row, reply := await client.infer(model, row))
            result.wrong += reply.status == 200 and not check(reply, row)

    disturbing = asyncio.create_task(disturb)
    await run_callers(await connect_all(server), caller)
    await disturbing


async def _more_answers(result, count=CALLERS):
    wanted = result.answered + count
    await until(lambda: result.answered >= wanted, "answers")


@contextlib.contextmanager
def _serving_fragile():
    with repository("fragile.py", fragile="") as folder:
        (weights := folder / "fragile/weights.bin").write_bytes(b"\0")
        with serve(folder) as server:
            yield server, weights


async def reused_buffers(random, count=200):
    result = Result("a model that reuses its output buffer")
    with repository("reuse.py", reuse="") as folder, serve(folder) as server:
        await _under_load(server, random, result, "reuse", _more_answers(result, 100 * count))
    result.expect_failures({})
    return [result]


async def poisoned_workers(random, count=10):
    result = Result(f"{count} requests that cause MemoryError or a sticky CUDA error")

    async def poison():
        with contextlib.closing(await Http.connect(server)) as client:
            for number in range(count):
                await _more_answers(result)
                result.judge_refusal(500, await client.infer("fragile", make_row(random, 16, fate=1 + number % 2)))
        await _more_answers(result)

    with _serving_fragile() as (server, _):
        await _under_load(server, random, result, "fragile", poison())
    result.expect_failures({500: count})
    return [result]


async def overwritten_weights(random, count=20):
    result, seen = Result(f"mapped weights overwritten in place, {count} times"), set()

    def is_of_one_version(reply, row):
        at_load, now = reply.body[-len(row) - 2 : -len(row)]
        seen.add(now)
        return at_load == now

    async def overwrite():
        for number in range(1, count + 1):
            await _more_answers(result)
            with weights.open("r+b") as file:
                file.write(bytes([number]))
            await until(lambda number=number: number in seen, "an answer from the new weights")

    with _serving_fragile() as (server, weights):
        await _under_load(server, random, result, "fragile", overwrite(), is_of_one_version)
    result.expect_failures({})
    return [result]


async def broken_swaps(random, count=10):
    """Each new version loads, and then raises or crashes on every request."""
    result = Result(f"{count} swaps to versions that load and cannot answer")
    code = (MODELS / "invert.py").read_text()

    async def swap():
        for number in range(count):
            await _more_answers(result)
            broken = code.replace(f"if {('RAISE', 'CRASH')[number % 2]} in fates:", "if True:")
            reply = await manage(server, "models", {"name": "invert", "files": {"model.py": broken}, "load": True})
            result.expect(reply.status == 200, "each version to load")
            await until(lambda rounds=number + 1: server.output.count("was rolled back") == rounds, "the rollback")
        await _more_answers(result)

    with serving() as server:
        await manage(server, "models", {"name": "invert", "files": {"model.py": code}, "load": True})
        await _under_load(server, random, result, "invert", swap())
    result.expect_failures({})
    return [result]
