"""Skewed traffic over many more models than fit in memory, while the worker that they share is killed."""

import asyncio
import contextlib
import itertools
import re
import tempfile
from pathlib import Path

import msgspec
import psutil
from support.server import serve

from bench import fleet_models
from faults.clients import Http
from faults.harness import CALLERS, MB, Result, run_callers

_ROWS = 16


async def fleet(random, models=1000, requests=10_000, kills=4, room_mb=30):
    """The budget is what the server takes with one model, plus `room_mb`, plus the tenth that loads leave free."""
    result, rows = Result("fleet"), fleet_models.rows(_ROWS)
    # Every model is called at least once. The other requests follow Zipf's law.
    weights = list(itertools.accumulate(1 / rank for rank in range(1, models + 1)))
    numbers = [*range(models), *random.choices(range(models), cum_weights=weights, k=requests - models)]
    random.shuffle(numbers)
    left, kill_at = iter(enumerate(numbers)), {requests * (each + 1) // (kills + 1) for each in range(kills)}

    async def caller(client):
        for position, number in left:
            if position in kill_at:
                for worker in server.workers():
                    worker.kill()
            row = random.randrange(_ROWS)
            body = msgspec.json.encode({"instances": [rows[row].tolist()]})
            reply = await client.send(f"/v1/models/{fleet_models.name_of(number)}:predict", [body])
            result.sent += 1
            if reply.status == 200:
                result.answered += 1
                result.wrong += abs(msgspec.json.decode(reply.body)["predictions"][0] - expected[number][row]) > 1e-9
            else:
                result.failed[reply.status] += 1

    async def watch_memory():
        while True:
            readings.append(_memory_mb(server))
            await asyncio.sleep(0.02)

    with tempfile.TemporaryDirectory() as scratch:
        expected = [forest.predict(rows) for forest in fleet_models.train(Path(scratch), models)]
        flags = (scratch, "--model-control-mode=on-demand", "--shared-workers=1")
        with serve(*flags) as server:
            server.predict(fleet_models.name_of(0), rows.tolist())
            budget, readings = round((_memory_mb(server) + room_mb) / 0.9), []
        with serve(*flags, f"--max-memory-mb={budget}") as server:
            watcher = asyncio.create_task(watch_memory())
            await run_callers([await Http.connect(server) for _ in range(CALLERS)], caller)
            watcher.cancel()
            metrics, log = server.get("/metrics").body.decode(), server.output
    loads, evictions = (
        int(re.search(rf"\ninferry_model_{each}_total (\d+)", metrics)[1]) for each in ("loads", "evictions")
    )
    lost = len(re.findall("the shared worker of .* was killed", log))
    result.notes.append(f"{models:,} models, {loads:,} loads, {loads - evictions:,} loaded at the end; {lost} kills")
    result.measure(f"at most {max(readings):.0f} of {budget} MB", max(readings) <= budget, "memory within the budget")
    result.expect(evictions and lost, "evictions and kills")
    result.expect_failures({})
    return [result]


def _memory_mb(server):
    """Return the resident memory of the server and of all its child processes."""
    front, total = psutil.Process(server.process.pid), 0
    for process in (front, *front.children()):
        with contextlib.suppress(psutil.Error):
            # A child that has been forked, and has not yet started its program, shows its parent's memory.
            if process is front or process.cmdline() != front.cmdline():
                total += process.memory_info().rss
    return total / MB
