"""Workers that die, requests that break the model, callers that leave, and a server that is told to stop."""

import asyncio

from faults.clients import DROPPED, Grpc
from faults.harness import CALLERS, Result, connect_all, descriptors, make_row, run_callers, serving, until
from faults.models.invert import CRASH, HANG, RAISE


async def kills(random, count=20):
    """SIGKILL the only worker, each time once it has answered a few hundred requests."""
    result, killed = Result("worker kills"), set()

    async def caller(client):
        while not killer.done():
            row = make_row(random)
            result.judge(row, await client.infer("invert", row))

    async def answers():
        goal = result.sent + random.randrange(4 * CALLERS, 30 * CALLERS)
        await until(lambda: result.sent > goal, "answers")

    async def kill():
        for _ in range(count):
            await answers()
            [worker] = server.workers()
            worker.kill()
            killed.add(worker.pid)
            await until(lambda: {worker.pid for worker in server.workers()} - killed, "another worker")
        await answers()

    with serving(invert="[settings]\npause_s = 0.001") as server:
        killer = asyncio.create_task(kill())
        await run_callers(await connect_all(server), caller)
        await killer
        noticed = server.output.count("was killed by SIGKILL; starting another")
    result.notes.append(f"{noticed} workers killed and replaced")
    result.expect(noticed == count, f"{count} workers replaced")
    result.expect_failures({})
    return [result]


async def poison(random, requests=50_000, crashes=10, hangs=3):
    """One request in 50 makes the model raise, and a few make it crash or hang."""
    result, raises = Result("raising, crashing and hanging"), requests // 50
    fates = [RAISE] * raises + [CRASH] * crashes + [HANG] * hangs
    fates += [0] * (requests - len(fates))
    random.shuffle(fates)

    async def caller(client):
        while fates:
            row = make_row(random, fate=fates.pop())
            result.judge(row, await client.infer("invert", row))

    with serving(invert="timeout_s = 2") as server:
        await run_callers(await connect_all(server), caller)
    result.notes.append(f"{raises:,} asked to raise, {crashes} to crash and {hangs} to hang")
    result.expect_failures({500: raises + crashes, 504: hangs})
    return [result]


async def disconnects(random, requests=30_000):
    """One request in five is abandoned: half sent, queued, running, or while its answer is on the way."""
    result, left = Result("callers disconnecting"), []
    numbers = iter(range(requests))

    async def leave(client, row):
        if random.random() < 0.25:
            path = "ModelInfer" if isinstance(client, Grpc) else "/v2/models/invert/infer"
            client.send(path, [row], length=2 * len(row))
        else:
            client.infer("invert", row)
        await asyncio.sleep(random.choice([0, 0.001, 0.002, 0.004]))
        left.append(len(row))
        if isinstance(client, Grpc) and random.random() < 0.5:
            return client.cancel()
        return client.close()

    async def caller(client):
        for _ in numbers:
            row = make_row(random)
            if random.random() < 0.2:
                await leave(client, row)
                client = client if client.usable else await client.connect(server)
            else:
                result.judge(row, await client.infer("invert", row))
        client.close()

    with serving(invert="[settings]\npause_s = 0.001") as server:
        workers, before = server.workers(), descriptors(server)
        await run_callers(await connect_all(server), caller)
        await until(lambda: descriptors(server) <= before, "the server to close every connection")
        result.expect(server.workers() == workers, "the same worker throughout")
    result.notes.append(f"{len(left):,} more were abandoned")
    result.expect(left, "some callers to leave")
    result.expect_failures({})
    return [result]


async def sigterm(random, rounds=10):
    """Stop a busy server. Callers send without a pause until it tells them to go elsewhere."""
    result, statuses, late = Result("SIGTERM"), [], 0
    for _ in range(rounds):
        before = result.sent
        status, at_signal = await _stop_under_load(random, result)
        statuses.append(status)
        late += result.sent - at_signal
        result.expect(before < at_signal < result.sent, "answers both before and after the signal")
    result.notes.append(f"{late:,} answered after the signal in {rounds} stops; exit status {max(statuses, key=abs)}")
    result.expect(not any(statuses), "exit status 0")
    result.expect_failures({})
    return [result]


async def _stop_under_load(random, result):
    signalled, unanswered = False, []

    async def caller(client):
        while client.usable:
            row, late = make_row(random), signalled
            reply = await client.infer("invert", row)
            if late and reply.status == DROPPED:
                unanswered.append((row, reply))
            else:
                result.judge(row, reply)

    with serving(invert="[settings]\npause_s = 0.005\njournal = true") as server:
        goal = result.sent + random.randrange(4 * CALLERS, 30 * CALLERS)
        callers = asyncio.create_task(run_callers(await connect_all(server), caller))
        await until(lambda: result.sent > goal, "answers")
        signalled = True
        await asyncio.sleep(0)  # The gRPC client writes on the next turn of the loop.
        at_signal = result.sent
        server.process.terminate()
        await asyncio.wait_for(callers, 60)
        await until(lambda: server.process.poll() is not None, "the server to exit")
        journal = (server.models / "invert/journal").read_bytes()
    # A request may cross the close of an idle connection, as in any HTTP. It is lost only if it was taken.
    ran = {journal[start : start + 8] for start in range(0, len(journal), 8)}
    for row, reply in unanswered:
        if row[1:9] in ran:
            result.judge(row, reply)
    return server.process.returncode, at_signal
