"""Load from wrk and h2load. A run in which any request fails is an error, not a figure."""

import re
import subprocess

from bench.servers import pinned


def answers_a_second(workload, protocol, port, core, seconds, scratch):
    answer_size = workload.check(protocol, port)
    streams = workload.answers > 1
    if protocol == "http" and not streams:
        rate = _wrk(workload, port, core, seconds, scratch)
    else:
        # Triton's gRPC does not survive a hundred streams cut short, and under load some of its event streams never
        # end. So the first are given a count, and the second a time.
        extent = f"-n{2 * seconds * workload.callers}" if streams and protocol == "grpc" else f"-D{seconds}"
        rate = _h2load(workload, protocol, port, core, extent, scratch, answer_size)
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
        body, path = workload.grpc_request(), f"/inference.GRPCInferenceService/{workload.grpc_method}"
        flags = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    (scratch / "body").write_bytes(body)
    command = ["h2load", "-t1", f"-c{workload.callers}", "-m1", extent, "-d", scratch / "body", *flags]
    report = _run(core, [*command, f"http://127.0.0.1:{port}{path}"])
    done, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load does not read grpc-status. A failed call has no message, so the count of bytes tells.
    answers = int(re.search(r"\((\d+)\) data", report)[1]) / answer_size
    if failed or answers < done:
        raise RuntimeError(f"only {answers:.2f} of {done + failed} calls were answered:\n{report}")
    amount, unit = re.search(r"finished in ([\d.]+)(m?s)", report).groups()
    seconds = int(extent[2:]) if extent.startswith("-D") else float(amount) / (1000 if unit == "ms" else 1)
    return answers * workload.answers / seconds  # The chunks of a stream that was cut short count too.


def _run(core, command):
    return subprocess.run(pinned(core, command), capture_output=True, text=True, check=True, timeout=120).stdout
