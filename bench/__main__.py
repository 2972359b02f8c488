"""Takes the servers in turn, round after round, and prints the median of the per-round ratios."""

import argparse
import contextlib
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

from bench import clients, load, originals, servers, streams
from bench.workloads import IMAGE, TINY, TOKENS

PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
TARGETS = {TINY: {"http": 2.5, "grpc": 1.5}, IMAGE: {"http": 2.0, "grpc": 1.2}, TOKENS: {"http": 2.0, "grpc": 2.0}}
OURS, UNCHANGED = "inferry", "inferry on Triton's files"
UNCHANGED_TARGET = 2.0


def measure(workload, number, seconds, cores, scratch, figures):
    """One round of one workload."""
    server_core, load_core = cores
    if workload is TINY:  # Each alone, since servers that run together share the cost of their libraries.
        for name, start in (
            (OURS, servers.inferry),
            ("batching", functools.partial(servers.triton, setting="batching")),
        ):
            with start(workload, server_core, scratch) as server:
                figures["start", workload, name].append(server.start_seconds)
                figures["idle", workload, name].append(servers.memory_mb(server.pid))
    with contextlib.ExitStack() as stack:
        running = {OURS: stack.enter_context(servers.inferry(workload, server_core, scratch))}
        for setting in workload.triton_settings:
            running[setting] = stack.enter_context(servers.triton(workload, server_core, scratch, setting))
        if workload is TINY:
            running[UNCHANGED] = stack.enter_context(servers.inferry_as_triton(TINY, server_core, scratch, "batching"))
        for protocol in PROTOCOLS:
            for name, rate in load.rates(running, workload, protocol, load_core, seconds, scratch).items():
                figures[protocol, workload, name].append(rate)
                print(f"round {number}: {workload.name} {protocol} {name}: {rate:,.0f}", file=sys.stderr)
            if workload is TINY:
                figures["client", protocol].append(clients.microseconds_a_call(protocol, running[OURS].ports[protocol]))
        if workload is TOKENS:
            figures["stopped"].append(streams.growth_with_a_stopped_reader(running[OURS], 2 * seconds))
            figures["share"].append(streams.least_share(running[OURS], 2 * seconds))


def report_rates(workloads, figures):
    """Print a table, and say whether every target in it was met."""
    print("| Workload | Inferry | Triton | Triton's better setting | Ratio (range) | Target |")
    print("|---|--:|--:|---|--:|--:|")
    met = True
    for workload in workloads:
        rows = [(OURS, "", protocol, target) for protocol, target in TARGETS[workload].items()]
        if workload is TINY:
            rows += [(UNCHANGED, " as Triton's `model.py`", protocol, UNCHANGED_TARGET) for protocol in PROTOCOLS]
        for server, note, protocol, target in rows:
            ours = figures[protocol, workload, server]
            best = max(workload.triton_settings, key=lambda name: median(figures[protocol, workload, name]))
            theirs = figures[protocol, workload, best]
            ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
            met &= median(ratios) >= target
            print(
                f"| {workload.name}{note}, {workload.callers} callers, {PROTOCOLS[protocol]} | {median(ours):,.0f} "
                f"| {median(theirs):,.0f} | {best} | {load.spread(ratios)} | {target} |"
            )
    return met


def report_others(workloads, figures):
    rows = []
    if TINY in workloads:
        start, idle = ([median(figures[kind, TINY, name]) for name in (OURS, "batching")] for kind in ("start", "idle"))
        rows.append(("Start to first answer", *map("{:.2f} s".format, start), "under 1 s", start[0] < 1))
        rows.append(("Idle memory", *map("{:.0f} MB".format, idle), "under 90 MB", idle[0] < 90))
        for protocol, shown in PROTOCOLS.items():
            costs = figures["client", protocol]
            ratio = median(ours / theirs for ours, theirs in costs)
            cells = [f"{median(each):.0f} µs" for each in zip(*costs, strict=True)]
            rows.append((f"The client's processor time a call, {shown}", *cells, "no more", ratio <= 1))
    if TOKENS in workloads:
        share, growth = min(figures["share"]), max(figures["stopped"])
        rows.append(("The slowest of 100 streams, against their mean", f"{share:.0%}", "", "over 50%", share > 0.5))
        rows.append(("Memory taken by a reader that stops", f"{growth:.1f} MB", "", "under 5 MB", growth < 5))
    print("\n| Measure | Inferry | Triton | Target |\n|---|--:|--:|--:|")
    for *cells, _ in rows:
        print(f"| {' | '.join(cells)} |")
    return all(row[-1] for row in rows)


def main():
    by_name = {workload.name: workload for workload in TARGETS}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workload", action="append", choices=[*by_name, *originals.MEASURES], help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of load in each turn")
    arguments = parser.parse_args()
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("The benchmark needs Linux and two cores.")
    if not all(map(shutil.which, ("wrk", "h2load", "taskset"))):
        sys.exit("The benchmark needs wrk and h2load. On Debian: apt-get install wrk nghttp2-client")
    servers.install_triton()
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores[1:])
    names = arguments.workload or [*by_name, *originals.MEASURES]
    workloads, figures = [by_name[name] for name in names if name in by_name], defaultdict(list)
    others = [name for name in names if name in originals.MEASURES]
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(1, arguments.rounds + 1):
            for workload in workloads:
                measure(workload, number, arguments.seconds, cores, Path(scratch), figures)
            for name in others:
                originals.MEASURES[name](arguments.seconds, cores, Path(scratch), figures)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else platform.machine()}, Python {platform.python_version()}, {servers.TRITON_PACKAGE}\n")
    if not report_rates(workloads, figures) & report_others(workloads, figures) & originals.report(others, figures):
        sys.exit("\nA target was missed.")


if __name__ == "__main__":
    main()
