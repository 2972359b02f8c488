"""Load from wrk and h2load. A run in which any request fails is an error, not a figure."""

import re
import subprocess

from bench.servers import pinned


def answers_a_second(workload, protocol, port, core, seconds, scratch):
    answer_size = workload.check(protocol, port)
    if protocol == "http":
        rate = _wrk(workload, port, core, seconds, scratch)
    else:
        rate = _h2load(workload, port, core, seconds, scratch, answer_size)
    workload.check(protocol, port)
    return rate * workload.answers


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


def _h2load(workload, port, core, seconds, scratch, answer_size):
    (scratch / "body").write_bytes(workload.grpc_request())
    command = ["h2load", "-t1", f"-c{workload.callers}", "-m1", f"-D{seconds}", "-d", scratch / "body"]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    report = _run(core, [*command, f"http://127.0.0.1:{port}/inference.GRPCInferenceService/{workload.grpc_method}"])
    done, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load does not read grpc-status. A failed call has no message, so the count of bytes tells.
    answers = int(re.search(r"\((\d+)\) data", report)[1]) // answer_size
    if failed or answers < done:
        raise RuntimeError(f"only {answers} of {done + failed} calls were answered:\n{report}")
    return done / seconds


def _run(core, command):
    return subprocess.run(pinned(core, command), capture_output=True, text=True, check=True, timeout=600).stdout
