"""Five times the requests that a model can answer, sent whether or not the earlier ones have been."""

import asyncio
import itertools
import time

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
    with serving(slow=_SLOW.format(max_queue), other="") as server:
        peak = await _peak(server, random, seconds / 3)
        return [await _flood(server, random, peak, seconds, deadlines) for deadlines in (True, False)]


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

    async def watch(kind, ask):
        """The longest that a bystander waited. Each of its requests must succeed."""
        client, longest = await kind.connect(server), 0
        while not longest or time.monotonic() < start + seconds:
            began = time.monotonic()
            status = (await ask(client)).status
            longest = max(longest, time.monotonic() - began)
            result.expect(status == 200, f"no {status} for a probe or the other model")
            await asyncio.sleep(0.02)
        client.close()
        return longest * 1000

    start, count = time.monotonic(), round(5 * peak * seconds)
    bystanders = asyncio.gather(
        watch(Http, lambda client: client.send("/v2/health/ready")),
        watch(Grpc, lambda client: client.send("ServerReady")),
        watch(Http, lambda client: client.infer("other", make_row(random, 16))),
    )
    async with asyncio.TaskGroup() as calls:
        for index, client in zip(range(count), itertools.cycle(clients)):
            due = start + seconds * index / count
            if (early := due - time.monotonic()) > 0 or index % 8 == 0:
                await asyncio.sleep(max(early, 0))
            calls.create_task(call(client, due))
            if index % 1000 == 999:
                memories.append(memory(server))
        offered = count / (time.monotonic() - start) / peak
    *probes, other = await bystanders
    for client in clients + spare:
        client.close()

    share, growth = len(in_time) / seconds / peak, max(memories) - memories[0]
    result.expect(result.answered and result.failed[503], "some answered and some refused")
    result.expect(result.failed.keys() <= ({503, 504} if deadlines else {503}), "no failure but a refusal")
    result.measure(f"{offered:.1f} times {peak:.0f} a second offered", offered >= 4.9, "five times the peak")
    result.measure(f"{share:.0%} of peak answered{' in time' * deadlines}", share >= 0.8, "at least 80%")
    result.measure(f"memory +{growth:.0f} MB", growth < _MAX_GROWTH_MB, f"under {_MAX_GROWTH_MB} MB")
    result.measure(f"slowest probe {max(probes):.0f} ms", max(probes) < 100, "under 100 ms")
    result.measure(f"slowest call of another model {other:.0f} ms", other < 100, "under 100 ms")
    return result
