"""Takes the servers in turn, round after round, and prints the median of the per-round ratios."""

import argparse
import functools
import os
import platform
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench import load, servers
from bench.workloads import IMAGE, TINY

PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
TARGETS = {(TINY, "http"): 2.5, (TINY, "grpc"): 1.5, (IMAGE, "http"): 2.0, (IMAGE, "grpc"): 1.2}
MAX_START_SECONDS = 1.0
MAX_IDLE_MB = 90
STARTERS = {
    "inferry": servers.inferry,
    "triton, batching": functools.partial(servers.triton, batching=True),
    "triton, no batching": functools.partial(servers.triton, batching=False),
}


def measure(rounds, seconds, scratch):
    server_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {load_core})
    rates, starts, idle = defaultdict(list), defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for workload in (TINY, IMAGE):
            for name in sorted(STARTERS, reverse=number % 2 == 1):
                with STARTERS[name](workload, server_core, scratch) as server:
                    if workload is TINY:
                        starts[name].append(server.start_seconds)
                        idle[name].append(servers.memory_mb(server.pid))
                    for protocol, port in server.ports.items():
                        load.requests_a_second(workload, protocol, port, load_core, 1, scratch)  # To warm up.
                        rate = load.requests_a_second(workload, protocol, port, load_core, seconds, scratch)
                        rates[workload, protocol, name].append(rate)
                        print(f"round {number + 1}: {workload.name} {protocol} {name}: {rate:,.0f}", file=sys.stderr)
    return rates, starts, idle


def report(rates, starts, idle):
    """Print the tables, and say whether every target was met."""
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, Python {platform.python_version()}, {servers.TRITON_PACKAGE}\n")
    print("| Workload | Inferry | Triton | Triton's better setting | Ratio (range) | Target |")
    print("|---|--:|--:|---|--:|--:|")
    met = True
    for (workload, protocol), target in TARGETS.items():
        ours = rates[workload, protocol, "inferry"]
        best = max(STARTERS.keys() - {"inferry"}, key=lambda name: median(rates[workload, protocol, name]))
        theirs = rates[workload, protocol, best]
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        met &= median(ratios) >= target
        print(
            f"| {workload.name}, {workload.callers} callers, {PROTOCOLS[protocol]} | {median(ours):,.0f} "
            f"| {median(theirs):,.0f} | {best.partition(', ')[2]} "
            f"| **{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f}) | {target} |"
        )
    print("\n| With tiny | Inferry | Triton | Target |\n|---|--:|--:|--:|")
    for label, figures, form, target in (
        ("Start to first answer", starts, "{:.2f} s", MAX_START_SECONDS),
        ("Idle memory (PSS, all processes)", idle, "{:.0f} MB", MAX_IDLE_MB),
    ):
        row = (median(figures["inferry"]), median(figures["triton, batching"]), target)
        met &= row[0] < target
        print(f"| {label} | {' | '.join(map(form.format, row))} |")
    return met


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4, help="of load in each measurement")
    arguments = parser.parse_args()
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("The benchmark needs Linux and two cores.")
    if not all(map(shutil.which, ("wrk", "h2load", "taskset"))):
        sys.exit("The benchmark needs wrk and h2load. On Debian: apt-get install wrk nghttp2-client")
    servers.install_triton()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(arguments.rounds, arguments.seconds, Path(scratch))
    if not report(*figures):
        sys.exit("\nA target was missed.")


if __name__ == "__main__":
    main()
