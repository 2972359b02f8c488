"""Turns of load. An answer is checked before and after each, and a request that fails is counted, but not as work."""

import contextlib
import itertools
import math
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench import traffic
from bench.calls import connect, post
from bench.servers import pinned

_SUMMARY = """
function done(summary, latency)
    local e = summary.errors
    io.write(string.format("figures %d %d %d %d %d\\n", summary.requests, e.status,
        e.connect + e.read + e.write + e.timeout, summary.duration, latency:percentile(99)))
end
"""
#: The number of different rows whose answers are checked before a turn of real traffic, and again after it.
_CHECKED_ROWS = 4


def turn(run, server, callers, protocol="http"):
    """A function that loads `server` for about so many seconds, and returns the figures."""
    call, port = server.call, server.ports[protocol]
    if call.real_traffic:
        if protocol != "http":
            raise ValueError("real traffic is sent over HTTP only")
        return _real_traffic_turn(run, call, port, callers)
    pace = None

    def take(seconds):
        nonlocal pace
        size = call.check(protocol, port)
        if len(call.samples) > 1:
            figures = _cycle(call, port, callers, seconds)
        elif protocol == "http" and call.answers > 1:  # By time, since some of Triton's event streams never end.
            figures = _h2load(run, call, protocol, port, callers, size, seconds=seconds)
        elif protocol == "http" and callers > 1:
            figures = _repeat(run, call, port, callers, seconds)
        else:
            # By count, since Triton may crash when the clock cuts gRPC calls short. The last turn says how many.
            pace = pace or _h2load(run, call, protocol, port, callers, size, count=max(callers, 20))["rate"]
            count = max(int(pace * seconds / call.answers), callers)
            figures = _h2load(run, call, protocol, port, callers, size, count=count)
            pace = figures["rate"]
        call.check(protocol, port)  # This also waits for what the turn left in the queue.
        return figures

    return take


def _real_traffic_turn(run, call, port, callers):
    """Each turn and each check continues where the last one stopped, so that a slow server sees no row twice."""
    requests, log = traffic.request_file(call, run.scratch), run.scratch / "latencies"
    position = 0

    def check():
        nonlocal position
        for _ in range(_CHECKED_ROWS):
            call.check_sample(port, position)
            position = (position + 1) % len(call.samples)

    def take(seconds):
        nonlocal position
        check()
        arguments = [requests, position, log] if callers == 1 else [requests, position]
        figures = _wrk(run, call, port, callers, seconds, traffic.SCRIPT.read_text(), arguments)
        if callers == 1:
            # If no request was answered, the length of the turn is a lower bound on the latency.
            figures["latency_us"] = median(map(float, log.read_text().split() or [seconds * 1e6]))
        position = (position + figures["requests"] + callers) % len(call.samples)
        check()  # This also waits for the requests that the turn left in the queue.
        return figures

    return take


def _repeat(run, call, port, callers, seconds):
    """Send the same request again and again."""
    body, headers = call.http_request()
    (run.scratch / "body").write_bytes(body)
    lines = ['wrk.method = "POST"', f'wrk.body = io.open("{run.scratch / "body"}", "rb"):read("*a")']
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    return _wrk(run, call, port, callers, seconds, "\n".join(lines))


def _wrk(run, call, port, callers, seconds, script, arguments=()):
    (run.scratch / "post.lua").write_text(script + _SUMMARY)
    command = ["stdbuf", "--output=L", "wrk", "-t1", f"-c{callers}", f"-d{math.ceil(seconds)}s", "--timeout=60s"]
    command += ["-s", run.scratch / "post.lua", f"http://127.0.0.1:{port}{call.path}", "--", *arguments]
    with subprocess.Popen(pinned(run.load_core, command), stdout=subprocess.PIPE, text=True) as process:
        try:
            if seconds % 1:  # wrk counts only whole seconds, but reports when it is interrupted.
                process.stdout.readline()  # It prints its first line when the script is ready and the load begins.
                time.sleep(seconds)
                process.send_signal(signal.SIGINT)
            report, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    if process.returncode:
        raise RuntimeError(f"wrk failed with status {process.returncode}:\n{report}")
    answered, refused, broken, microseconds, p99 = map(int, re.search(r"figures (.*)", report)[1].split())
    rate = (answered - refused) / microseconds * 1e6
    return {"rate": rate, "p99_ms": p99 / 1e3, "errors": refused + broken, "requests": answered}


def _h2load(run, call, protocol, port, callers, answer_size, *, count=0, seconds=0):
    if protocol == "http":
        (body, headers), path, flags = call.http_request(), call.path, ["--h1"]
    else:
        body, path, flags = call.grpc_request(), call.grpc_path, []
        headers = {"content-type": "application/grpc", "te": "trailers"}
    (run.scratch / "body").write_bytes(body)
    log = run.scratch / "latencies"
    log.write_text("")  # h2load appends.
    flags += [f"--header={name}: {value}" for name, value in headers.items()]
    flags += [f"-n{count}" if count else f"-D{int(seconds * 1000)}ms", *[f"--log-file={log}"] * (callers == 1)]
    command = ["h2load", "-t1", f"-c{callers}", "-m1", "-d", run.scratch / "body", *flags]
    report = _output(run, [*command, f"http://127.0.0.1:{port}{path}"])
    done, errors = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    # h2load does not read grpc-status. A failed call has no message, so the count of bytes tells.
    answered = int(re.search(r"\((\d+)\) data", report)[1]) / answer_size
    if protocol == "grpc":
        errors += max(done - int(answered), 0)
    if protocol == "grpc" or call.answers > 1:
        done = answered  # The chunks of a stream that was cut short count too.
    amount, unit = re.search(r"finished in ([\d.]+)([mu]?s)", report).groups()
    elapsed = seconds or float(amount) / {"s": 1, "ms": 1e3, "us": 1e6}[unit]
    figures = {"rate": done * call.answers / elapsed, "errors": errors}
    if callers == 1:  # Not from wrk, which adds made-up samples after each slow answer.
        figures["latency_us"] = median(int(line.split()[2]) for line in log.read_text().splitlines())
    return figures


def share_of(samples, seconds):
    """The indexes of a turn that goes by count: once through all the samples for each of its seconds."""
    return list(itertools.islice(itertools.cycle(range(len(samples))), math.ceil(len(samples) * seconds)))


def _cycle(call, port, callers, seconds):
    """For a slow model with unequal requests. A clock would give each server other work, and cut off whole batches."""
    work = [(index, call.http_request(index)) for index in share_of(call.samples, seconds)]
    waiting = iter(work)

    def caller(_):
        with contextlib.closing(connect(port)) as connection:
            return [(index, post(connection, call.path, *request)) for index, request in waiting]

    with ThreadPoolExecutor(callers) as pool:
        started = time.perf_counter()
        replies = list(itertools.chain.from_iterable(pool.map(caller, range(callers))))
        elapsed = time.perf_counter() - started
    answered = [(index, reply) for index, reply in replies if reply.status == 200]
    for index, reply in answered:
        call.verify(call.read(reply), index)
    return {"rate": len(answered) / elapsed, "errors": len(work) - len(answered)}


def _output(run, command):
    command = pinned(run.load_core, command)
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
