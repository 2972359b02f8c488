"""A server whose log has no reader, and one whose clients open more connections than it has file descriptors."""

import asyncio
import re
import resource

import msgspec
import psutil
from support.piped import serve_piped

from faults.clients import DROPPED, Http
from faults.harness import ADMIN_KEY, MB, Result, connect_all, make_row, repository, run_callers, serving, until

_OPEN_FILES = 128


async def unread_log(random, requests=20_000):
    """Every request is logged and makes its model print, while both pipes are full. Then the log is read again."""
    result, left = Result("unread log"), iter(range(requests))

    async def caller(client):
        for _ in left:
            row = make_row(random, 16)
            result.judge(row, await asyncio.wait_for(client.infer("invert", row), 30))

    settings = "[settings]\nprints = true"
    with repository(invert=settings) as models, serve_piped(models, "--log-requests", full=True) as server:
        front = psutil.Process(server.process.pid)
        before = front.memory_info().rss
        await run_callers(await connect_all(server), caller)
        growth = (front.memory_info().rss - before) / MB
        dropped = int(re.search(rb"\ninferry_log_lines_dropped_total (\d+)", server.get("/metrics").body)[1])
        server.process.log.start_reading()
        server.process.terminate()
        await until(lambda: server.process.poll() is not None, "the server to exit")
        server.process.log.wait_for_end()
    log = server.process.log.text
    result.notes.append(f"{dropped:,} lines dropped")
    result.measure(f"the front grew by {growth:.0f} MB", growth < 40, "growth under 40 MB")
    result.expect(dropped and "lines of output were dropped" in log, "the drops to be counted and logged")
    result.expect("stopping once" in log, "the last line to be kept")
    result.expect(server.process.returncode == 0, "exit status 0")
    result.expect_failures({})
    return [result]


async def descriptor_limit(random, workers=24):
    """While idle connections fill the limit, a worker is killed, a job is stored, and more workers are started."""
    result = Result("descriptor limit")
    key = {"authorization": f"Bearer {ADMIN_KEY['INFERRY_ADMIN_KEY']}"}

    async def check():
        row = make_row(random, 16)
        result.judge(row, await client.infer("invert", row))

    async def flood(count):
        """Open that many connections, keep those that are accepted, and return the text of the refusals."""
        refusals = b""
        for _ in range(count):
            other = await Http.connect(server)
            reply = await other.send("/v2/health/live")
            result.expect(reply.status in (200, 503, DROPPED), "each connection to be served or refused")
            if reply.status == 200:
                idle.append(other)
            else:
                refusals += reply.body
                other.close()
        return refusals

    with serving(invert="") as server:
        idle, client = [], await Http.connect(server)
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
        [first] = server.workers()
        first.kill()  # The start of its replacement makes the server count its descriptors at once.
        await check()
        result.expect(b"lowered to fit" in await flood(_OPEN_FILES), "a refusal that names its cause")
        held = len(idle)
        server.workers()[0].kill()
        await check()
        job = await client.send("/v1/models/invert/jobs", [msgspec.json.encode({"instances": [[0] * 16]})])
        result.expect(job.status == 202, "a job to be stored")
        scaled = await client.send("/admin/v1/models/invert/scale", [b'{"count": %d}' % workers], key)
        result.expect(scaled.status == 200 and len(server.workers()) == workers, f"{workers} workers to start")
        await check()
        kept = sum(each.usable for each in idle)
        result.expect(kept, "idle connections to be closed only as far as the workers need")
        for each in (client, *idle):
            each.close()
        result.expect("Too many open files" not in server.output, "no descriptor to be refused")
    result.notes.append(f"ulimit -n {_OPEN_FILES}: {held} idle connections with 1 worker, {kept} with {workers}")
    result.expect_failures({})
    return [result]
