"""Five times the requests that a model can answer, sent whether or not the earlier ones have been."""

import asyncio
import itertools
import time

import msgspec

from faults.clients import Grpc, Http
from faults.harness import Result, connect_all, make_row, memory, run_callers, serving

#: At most 400 requests a second, so that the load generator and the front have time to spare at five times that.
_SLOW = "max_batch_size = 8\nmax_queue = {}\n[settings]\npause_s = 0.02"
_ROW = 16 * 1024
_IN_TIME_S = 0.5
#: HTTP has no deadline. Its callers limit the time in the queue, and leave the rest for the model and the way back.
_QUEUE_TIMEOUT_S = 0.4
#: A full queue holds 16 MB. One without a bound would grow by 25 MB a second.
_MAX_GROWTH_MB = 64


async def overload(random, seconds=10, max_queue=1024):
    """Once with deadlines, which decide who is refused, and once without, where the queue's bound does."""
    with serving(slow=_SLOW.format(max_queue), flooded="", other="") as server:
        peak = await _peak(server, random, seconds / 3)
        floods = [await _flood(server, random, peak, seconds, deadlines) for deadlines in (True, False)]
        return [*floods, await _json_flood(server, random, seconds)]


async def _peak(server, random, seconds):
    result, start = Result("peak"), time.monotonic()

    async def caller(client):
        while time.monotonic() < start + seconds:
            row = make_row(random, _ROW)
            result.judge(row, await client.infer("slow", row))

    await run_callers(await connect_all(server), caller)
    assert result.answered == result.sent > result.wrong == 0, result
    return result.answered / (time.monotonic() - start)


async def _flood(server, random, peak, seconds, deadlines):
    result = Result(f"five times the peak rate, {'with' if deadlines else 'no'} deadlines")
    clients = await connect_all(server)
    spare = [client for client in clients if isinstance(client, Http)]
    in_time, memories = [], [memory(server)]

    async def call(client, due):
        row = make_row(random, _ROW)
        if isinstance(client, Grpc):
            reply = await client.infer("slow", row, _IN_TIME_S if deadlines else None)
        else:  # A caller that does not wait for its answers needs a connection for each.
            client = spare.pop() if spare else await Http.connect(server)
            reply = await client.infer("slow", row, _QUEUE_TIMEOUT_S if deadlines else None)
            spare.append(client) if client.usable else client.close()
        result.judge(row, reply)
        now = time.monotonic()
        if reply.status == 200 and now < start + seconds and (not deadlines or now - due <= _IN_TIME_S):
            in_time.append(now - due)

    start, count = time.monotonic(), round(5 * peak * seconds)
    bystanders = asyncio.create_task(_bystand(server, random, result, start + seconds))
    async with asyncio.TaskGroup() as calls:
        for index, client in zip(range(count), itertools.cycle(clients)):
            due = start + seconds * index / count
            if (early := due - time.monotonic()) > 0 or index % 8 == 0:
                await asyncio.sleep(max(early, 0))
            calls.create_task(call(client, due))
            if index % 1000 == 999:
                memories.append(memory(server))
        offered = count / (time.monotonic() - start) / peak
    probe, other = await bystanders
    for client in clients + spare:
        client.close()

    share, growth = len(in_time) / seconds / peak, max(memories) - memories[0]
    result.expect(result.answered and result.failed[503], "some answered and some refused")
    result.expect(result.failed.keys() <= ({503, 504} if deadlines else {503}), "no failure but a refusal")
    result.measure(f"{offered:.1f} times {peak:.0f} a second offered", offered >= 4.9, "five times the peak")
    result.measure(f"{share:.0%} of peak answered{' in time' * deadlines}", share >= 0.8, "at least 80%")
    result.measure(f"memory +{growth:.0f} MB", growth < _MAX_GROWTH_MB, f"under {_MAX_GROWTH_MB} MB")
    result.measure(f"slowest probe {probe:.0f} ms", probe < 100, "under 100 ms")
    result.measure(f"slowest call of another model {other:.0f} ms", other < 100, "under 100 ms")
    return result


async def _json_flood(server, random, seconds):
    """Here it is the front that cannot keep up: each request is as many numbers in JSON as an image has."""
    result = Result("a flood of large JSON")
    row = make_row(random, 3 * 224 * 224)
    tensor = {"name": "x", "datatype": "UINT8", "shape": [1, len(row)], "data": list(row)}
    body = msgspec.json.encode({"inputs": [tensor], "parameters": {"binary_data_output": True}})

    async def caller(client):
        while time.monotonic() < end:
            result.judge(row, await client.send("/v2/models/flooded/infer", [body]))

    clients = [await Http.connect(server) for _ in range(32)]
    # The loop accepts one connection a turn, so one that comes behind a burst of these waits for much of that burst.
    burst = [client.send("/v2/models/flooded/infer", [body]) for client in clients]
    began, late = time.monotonic(), await Http.connect(server)
    result.expect((await late.send("/v2/health/ready")).status == 200, "an answer for a probe on a new connection")
    result.notes.append(f"a new connection behind the first 32 waited {(time.monotonic() - began) * 1000:.0f} ms")
    late.close()
    for reply in await asyncio.gather(*burst):
        result.judge(row, reply)
    end = time.monotonic() + seconds
    _, (probe, other) = await asyncio.gather(run_callers(clients, caller), _bystand(server, random, result, end))
    result.measure(f"slowest probe {probe:.0f} ms", probe < 250, "under 250 ms")
    result.measure(f"slowest call of another model {other:.0f} ms", other < 250, "under 250 ms")
    result.expect(result.answered == result.sent, "all answered")
    return result


async def _bystand(server, random, result, end):
    """The longest wait of a probe, and of another model's caller, in ms. Each of their requests must succeed."""

    async def watch(kind, ask):
        client, longest = await kind.connect(server), 0
        while not longest or time.monotonic() < end:
            began = time.monotonic()
            status = (await ask(client)).status
            longest = max(longest, time.monotonic() - began)
            result.expect(status == 200, f"no {status} for a probe or the other model")
            await asyncio.sleep(0.02)
        client.close()
        return longest * 1000

    *probes, other = await asyncio.gather(
        watch(Http, lambda client: client.send("/v2/health/ready")),
        watch(Grpc, lambda client: client.send("ServerReady")),
        watch(Http, lambda client: client.infer("other", make_row(random, 16))),
    )
    return max(probes), other
