"""Jobs that were accepted by a server which is then killed, or whose disk fills."""

from collections import Counter

import msgspec
from support.server import serve

from faults.clients import DROPPED, Http, Reply
from faults.harness import CALLERS, MB, Result, make_row, repository, run_callers, small_disk, until


async def jobs(random, count=1000):
    """SIGKILL while callers are still handing in jobs, and the model is far behind them."""
    result, accepted = Result("SIGKILL with jobs"), {}

    async def caller(client):
        while True:
            row = make_row(random, 16)
            if (reply := await _post(client, row)).status != 202:
                result.expect(reply.status == DROPPED, "no job to be refused")
                return
            accepted[msgspec.json.decode(reply.body)["id"]] = row
            if len(accepted) >= count and journal.stat().st_size:
                server.process.kill()

    with repository(invert="max_batch_size = 4\n[settings]\npause_s = 0.02\njournal = true") as models:
        flags, journal = (models, f"--state-dir={models}/.state"), models / "invert/journal"
        with serve(*flags) as server:
            await run_callers([await Http.connect(server) for _ in range(CALLERS)], caller)
        started = _runs(journal)
        with serve(*flags) as server:
            await _collect(result, server, accepted)
        runs = _runs(journal)
    waiting, twice = (sum(each[row[1:9]] == n for row in accepted.values()) for each, n in ((started, 0), (runs, 2)))
    result.notes.append(f"{waiting:,} had not started at the kill; {twice} that had no stored result ran again")
    result.expect(waiting, "jobs to be left at the kill")
    result.expect(max(runs.values()) <= 2, "no job to run more than once in each server")
    result.expect_failures({})
    return [result]


async def full_disk_jobs(random):
    """Jobs are handed in until many have been refused. Then the disk gets room, and the same server goes on."""
    result, accepted, refusals = Result("full disk, jobs"), {}, []

    async def hand_in():
        row = make_row(random, 10_000)
        if (reply := await _post(client, row)).status == 202:
            accepted[msgspec.json.decode(reply.body)["id"]] = row
        else:
            refusals.append(reply)
        return reply.status == 202

    with repository(invert="") as models, small_disk(MB) as disk, serve(models, f"--state-dir={disk.folder}") as server:
        disk.bind(server.process.pid)
        client = await Http.connect(server)
        while len(refusals) < 50 and len(accepted) < 1000:
            await hand_in()
        row = make_row(random, 16)
        result.judge(row, await client.infer("invert", row))
        disk.enlarge()
        result.expect(await hand_in(), "a job to be taken once there is room")
        client.close()
        await _collect(result, server, accepted)
        server.process.terminate()
        await until(lambda: server.process.poll() is not None, "the server to exit")
    for reply in refusals:
        result.judge_refusal(503, reply)
        result.expect(b"cannot keep jobs in" in reply.body, "each refusal to name its cause")
    result.notes.append(f"{disk.kind}; {len(accepted)} accepted and finished, and live requests answered meanwhile")
    result.expect(server.process.returncode == 0, "exit status 0")
    result.expect_failures({503: 50})
    return [result]


def _post(client, row):
    return client.send("/v1/models/invert/jobs", [msgspec.json.encode({"instances": [list(row)]})])


async def _collect(result, server, accepted):
    client = await Http.connect(server)
    for id, row in accepted.items():
        reply = await client.send(f"/v1/models/invert/jobs/{id}?wait=60")
        job = msgspec.json.decode(reply.body)
        if job.get("state") == "done":
            result.judge(row, Reply(200, bytes(job["result"]["predictions"][0])))
        else:
            result.judge(row, Reply(500, reply.body) if reply.status == 200 else reply)
    client.close()


def _runs(journal):
    data = journal.read_bytes()
    return Counter(data[start : start + 8] for start in range(0, len(data), 8))
