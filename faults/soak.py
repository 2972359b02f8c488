"""A long run of every kind of request, after which the server must be no larger than it was near the start."""

import asyncio

from faults.clients import Grpc, Http, JsonHttp
from faults.harness import CALLERS, Result, descriptors, make_row, memory, run_callers, serving, until
from faults.models.invert import RAISE

_ROUNDS = 10
#: Rounds that fill the caches and the allocators' pools before the first measurement.
_WARM_UP = 2
_AT_ONCE = 16
#: Twenty bytes a request would pass it.
_MAX_GROWTH_MB = 16


async def soak(random, requests=1_000_000):
    result, refused, sizes = Result("soak"), [], []
    kinds = [Http, Grpc, Grpc, Http, Grpc, Http, Grpc, JsonHttp] * (CALLERS // 8)

    def send(client):
        """Start one request. Returns the way to judge its reply, what that needs, and the reply to come."""
        draw = random.random()
        if draw < 0.02:
            path = "ModelInfer" if isinstance(client, Grpc) else "/v2/models/invert/infer"
            refused.append(400)
            return result.judge_refusal, 400, client.send(path, [b"\xff" + random.randbytes(40)])
        if draw < 0.03:
            refused.append(404)
            return result.judge_refusal, 404, client.infer("absent", make_row(random, 16))
        if draw < 0.032:
            refused.append(500)
            row = make_row(random, 16, RAISE)
        else:
            large = draw < 0.037 and not isinstance(client, JsonHttp)
            row = make_row(random, random.randrange(1, 60) * 10_000 if large else 16)
        return result.judge, row, client.infer("invert", row, 600 if draw > 0.9 else None)

    async def caller(client):
        for _ in bursts:
            for judge, expected, reply in [send(client) for _ in range(_AT_ONCE)]:
                judge(expected, await reply)
            if random.random() < 0.2:
                client.close()
                client = await client.connect(server)
        client.close()

    with serving(invert="") as server:
        before = descriptors(server)
        for _ in range(_ROUNDS):
            bursts = iter(range(requests // _ROUNDS // _AT_ONCE))
            await run_callers(await asyncio.gather(*(kind.connect(server) for kind in kinds)), caller)
            await until(lambda: descriptors(server) <= before, "the server to close every connection")
            sizes.append(memory(server))
        result.notes.append(f"{len(refused):,} meant to fail; descriptors {before}, then {descriptors(server)}")
    first, last = sizes[_WARM_UP - 1], sizes[-1]
    figure = f"memory {first:.0f} MB after {_WARM_UP * requests // _ROUNDS:,}, then {last:.0f} MB"
    result.measure(figure, last - first < _MAX_GROWTH_MB, f"growth under {_MAX_GROWTH_MB} MB")
    result.expect_failures({status: refused.count(status) for status in set(refused)})
    return [result]
