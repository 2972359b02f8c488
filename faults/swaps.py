"""Versions that take one another's place under load, and a model that is loaded and unloaded without end."""

import asyncio
import time

from faults.clients import Http
from faults.harness import (
    CALLERS,
    MODELS,
    Result,
    connect_all,
    descriptors,
    make_row,
    manage,
    memory,
    run_callers,
    serving,
    until,
)

_MAX_PAUSE_S = 0.25
_MAX_GROWTH_MB, _BALLAST_MB = 10, 100
_WARM_ROUNDS = 2


async def swaps(random, count=50, load_s=2):
    """Every third version is broken: it raises or exits at the end of its load, or does not compile."""
    result, good, seen = Result("swaps"), [1], set()
    serving_now, slowest = 1, 0

    async def caller(client):
        nonlocal slowest
        while not swapper.done():
            row, oldest, start = make_row(random), serving_now, time.monotonic()
            result.judge(row, reply := await client.infer("stamp", row))
            slowest = max(slowest, time.monotonic() - start)
            if reply.status == 200:
                number, *others = reply.body[-len(row) - 3 : -len(row)]
                result.wrong += others != [number] * 2 or number not in good or number < oldest
                seen.add(number)

    async def swap():
        nonlocal serving_now
        await until(lambda: result.sent > CALLERS, "answers")
        for index in range(count):
            number, fate = index + 2, ("raise", "exit", "syntax")[index // 3 % 3] if index % 3 == 1 else ""
            good.extend([] if fate else [number])
            reply = await manage(server, "models", _version(number, load_s=load_s, fate=fate))
            result.expect((reply.status == 200) == (not fate), "only the broken versions to be refused")
            serving_now = good[-1]
            await until(lambda: good[-1] in seen, "an answer from the version that serves")

    with serving() as server:
        await manage(server, "models", _version(1))
        swapper = asyncio.create_task(swap())
        await run_callers(await connect_all(server), caller)
        await swapper
        await until(lambda: len(server.workers()) == 1, "the old versions' workers to end")
    result.notes.append(f"{count} swaps, {count + 1 - len(good)} to broken versions; each load takes {load_s} s")
    result.measure(f"slowest answer {slowest * 1000:.0f} ms", slowest < _MAX_PAUSE_S, "no pause over 250 ms")
    result.expect_failures({})
    return [result]


async def loads(random, count=100):
    """The first rounds are left out of the figures: they import and allocate what the front then keeps."""
    result = Result("loads and unloads")
    with serving() as server:
        await manage(server, "models", _version(1, ballast_mb=_BALLAST_MB) | {"load": False})
        client = await Http.connect(server)
        for number in range(-_WARM_ROUNDS, count):
            if number == 0:
                before, held = memory(server), descriptors(server)
            await manage(server, "models/stamp/load")
            row = make_row(random, 100_000)
            result.judge(row, await client.infer("stamp", row))
            loaded = memory(server)
            await manage(server, "models/stamp/unload")
            result.expect(not server.workers(), "no worker after an unload")
        await until(lambda: descriptors(server) <= held + 1, "the descriptors to be closed")
        after = memory(server)
        client.close()
    figure = f"{before:.0f} MB before {count} rounds, {loaded:.0f} while loaded, {after:.0f} after"
    result.measure(figure, after - before < _MAX_GROWTH_MB, f"growth under {_MAX_GROWTH_MB} MB")
    result.expect_failures({})
    return [result]


def _version(number, **settings):
    code = (MODELS / "stamp.py").read_text().replace("NUMBER = 0", f"NUMBER = {number}")
    table = "".join(f"{key} = {value!r}\n" for key, value in {"number": number, **settings}.items())
    files = {
        "model.py": code + "(" * (settings.get("fate") == "syntax"),
        "inferry.toml": f"[settings]\n{table}",
        "number.txt": str(number),
    }
    return {"name": "stamp", "version": number, "files": files, "load": True}
