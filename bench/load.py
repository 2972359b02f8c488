"""Turns of load. Answers are checked before and after each, and a request that fails is counted, but not as work."""

import contextlib
import functools
import itertools
import math
import re
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import generator, traffic
from bench.calls import connect, post
from bench.servers import pinned

_WRK_SCRIPT = Path(__file__).with_name("traffic.lua")
#: The number of different requests whose answers are checked before a turn, and again after it.
_CHECKED_REQUESTS = 4


def turn(run, server, clients, protocol="http"):
    """Return a function that loads `server` for about so many seconds, and returns the figures.

    Each turn and each check continues where the last one stopped, so that a slow server sees no request twice.
    """
    call, port = server.call, server.ports[protocol]
    position = 0

    def check():
        """Return the size of an answer. The requests go together, so that a peer waits for only one batch."""
        nonlocal position
        count = _CHECKED_REQUESTS if call.answers == 1 else 1
        indexes = [(position + offset) % traffic.REQUESTS for offset in range(count)]
        position += count
        with ThreadPoolExecutor(count) as pool:
            return max(pool.map(functools.partial(call.check, protocol, port), indexes))

    def take(seconds):
        nonlocal position
        answer_size = check()
        if call.by_count:  # Every turn starts with the first sample, but under a new id.
            position += -position % len(call.workload.samples)
            figures = _by_count(call, port, clients, seconds, position)
        elif protocol == "grpc" or call.answers > 1 or call.http_request(0).tensor:
            figures = generator.take_turn(call, protocol, port, clients, seconds, answer_size, position)
        else:
            figures = _wrk(run, call, port, clients, seconds, position)
        position += figures["requests"] + clients
        check()  # This also waits for the requests that the turn left in the queue.
        return figures

    return take


def _wrk(run, call, port, clients, seconds, first):
    log = run.scratch / "latencies"
    command = ["stdbuf", "--output=L", "wrk", "-t1", f"-c{clients}", f"-d{math.ceil(seconds)}s", "--timeout=60s"]
    command += ["-s", _WRK_SCRIPT, f"http://127.0.0.1:{port}{call.path}", "--", _request_file(call, run.scratch), first]
    command += [log] if clients == 1 else []
    with subprocess.Popen(pinned(run.load_core, command), stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline()  # The script prints its processor time when the load begins.
            if seconds % 1:  # wrk counts only whole seconds, but reports when it is interrupted.
                time.sleep(seconds)
                process.send_signal(signal.SIGINT)
            process.wait(seconds + 120)
            report = process.stdout.read()
        finally:
            process.kill()
    if process.returncode:
        raise RuntimeError(f"wrk failed with status {process.returncode}:\n{ready}{report}")
    answered, refused, broken, elapsed_us, median_us, p99_us, cpu_us = map(
        int, re.search(r"figures (.*)", report)[1].split()
    )
    latencies = {"latency_us": median_us, "p99_ms": p99_us / 1e3}
    if clients == 1:  # If no request was answered, the length of the turn is a lower bound.
        latencies = generator.latency_figures([float(line) / 1e6 for line in log.read_text().split()] or [seconds])
    return {
        "rate": (answered - refused) / elapsed_us * 1e6,
        **latencies,
        "errors": refused + broken,
        "requests": answered,
        "generator_cpu": (cpu_us - int(ready)) / elapsed_us,
    }


@functools.cache
def _request_file(call, folder):
    """Write the call's requests to a file, each after a line that holds its size, and return the file's path."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".requests", delete=False) as file:
        for index in range(traffic.REQUESTS):
            request = traffic.http_bytes(call.path_of(index), call.http_request(index))
            file.write(b"%d\n%b" % (len(request), request))
    return file.name


def share_of(samples, seconds):
    """The indexes of a turn that goes by count: once through all the samples for each of its seconds."""
    return list(itertools.islice(itertools.cycle(range(len(samples))), math.ceil(len(samples) * seconds)))


def _by_count(call, port, clients, seconds, first):
    """For a slow model with unequal requests. A clock would give each server other work, and cut off whole batches."""
    count = len(share_of(call.workload.samples, seconds))
    work = [(index, call.http_request(index)) for index in range(first, first + count)]
    waiting = iter(work)

    def timed(connection, request):
        sent = time.perf_counter()
        return post(connection, call.path, request), time.perf_counter() - sent

    def client(_):
        with contextlib.closing(connect(port)) as connection:
            return [(index, *timed(connection, request)) for index, request in waiting]

    with ThreadPoolExecutor(clients) as pool:
        started, cpu_started = time.perf_counter(), time.process_time()
        replies = list(itertools.chain.from_iterable(pool.map(client, range(clients))))
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    latencies = []
    for index, reply, latency in replies:
        if reply.status == 200:
            call.verify(call.read(reply), index)
            latencies.append(latency)
    return {
        "rate": len(latencies) / elapsed,
        **generator.latency_figures(latencies or [elapsed]),
        "errors": len(work) - len(latencies),
        "requests": len(work),
        "generator_cpu": cpu / elapsed,
    }
