"""Load from wrk and h2load. A run in which any request fails is an error, not a figure."""

import functools
import re
import subprocess
from statistics import mean, median

from bench.servers import pinned


def in_turns(running, measure):
    """Each server's mean figure, after a turn to warm up. The machine's speed drifts, so the turns go A B C C B A."""
    for server in running.values():
        measure(server, True)
    figures = {name: [] for name in running}
    for name in [*running, *reversed(running)]:
        figures[name].append(measure(running[name], False))
    return {name: mean(each) for name, each in figures.items()}


def spread(ratios):
    return f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def rates(running, workload, protocol, core, seconds, scratch):
    def measure(server, warming):
        return answers_a_second(workload, protocol, server.ports[protocol], core, 1 if warming else seconds, scratch)

    return in_turns(running, measure)


def answers_a_second(workload, protocol, port, core, seconds, scratch):
    answer_size = workload.check(protocol, port)
    h2load = functools.partial(_h2load, workload, protocol, port, core, scratch=scratch, answer_size=answer_size)
    if protocol == "grpc":
        # By count, since Triton may crash when the clock cuts gRPC calls short. A trial says how many fill the time.
        trial = h2load(f"-n{max(400 // workload.answers, workload.callers)}") / workload.answers
        rate = h2load(f"-n{max(int(trial * seconds), workload.callers)}")
    elif workload.answers > 1:
        rate = h2load(f"-D{seconds}")  # By time, since under load some of Triton's event streams never end.
    else:
        rate = _wrk(workload, port, core, seconds, scratch)
    workload.check(protocol, port)
    return rate


def _wrk(workload, port, core, seconds, scratch):
    body, headers = workload.http_request()
    (scratch / "body").write_bytes(body)
    lines = ['wrk.method = "POST"', f'wrk.body = io.open("{scratch / "body"}", "rb"):read("*a")']
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    (scratch / "post.lua").write_text("\n".join(lines))
    url = f"http://127.0.0.1:{port}{workload.path}"
    report = _run(
        core, ["wrk", "-t1", f"-c{workload.callers}", f"-d{seconds}s", "--timeout=60s", "-s", scratch / "post.lua", url]
    )
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def _h2load(workload, protocol, port, core, extent, scratch, answer_size):
    if protocol == "http":
        body, path, flags = workload.http_request()[0], workload.path, ["--h1"]
    else:
        body, path = workload.grpc_request(), workload.grpc_path
        flags = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    (scratch / "body").write_bytes(body)
    command = ["h2load", "-t1", f"-c{workload.callers}", "-m1", extent, "-d", scratch / "body", *flags]
    report = _run(core, [*command, f"http://127.0.0.1:{port}{path}"])
    done, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load does not read grpc-status. A failed call has no message, so the count of bytes tells.
    answers = int(re.search(r"\((\d+)\) data", report)[1]) / answer_size
    # Event streams are rated by the chunks that came, since under load Triton drops a few.
    if failed or (protocol == "grpc" and answers < done):
        raise RuntimeError(f"only {answers:.2f} of {done + failed} calls were answered:\n{report}")
    amount, unit = re.search(r"finished in ([\d.]+)(m?s)", report).groups()
    seconds = int(extent[2:]) if extent.startswith("-D") else float(amount) / (1000 if unit == "ms" else 1)
    return answers * workload.answers / seconds  # The chunks of a stream that was cut short count too.


def _run(core, command):
    return subprocess.run(pinned(core, command), capture_output=True, text=True, check=True, timeout=120).stdout
