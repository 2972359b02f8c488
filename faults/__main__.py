"""Run the fault scenarios against a real server, and print a table. Exits with 1 if an expectation is missed."""

import argparse
import contextlib
import io
import sys
import time
import traceback

from faults.harness import Result
from faults.scenarios import SCENARIOS, run


def main():
    parser = argparse.ArgumentParser("python -m faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; all by default")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"unknown scenario {unknown[0]!r}; expected {', '.join(SCENARIOS)}")
    results = [result for name in arguments.scenarios or SCENARIOS for result in _run(name, arguments.seed)]
    print("| Scenario | Sent | Failed | Wrong | Observed | Verdict |\n|---|--:|--:|--:|---|---|")
    for result in results:
        statuses = ", ".join(f"{status or 'dropped'}: {count:,}" for status, count in sorted(result.failed.items()))
        failed = f"{result.failed.total():,}" + (f" ({statuses})" if statuses else "")
        verdict = f"MISSED: {'; '.join(dict.fromkeys(result.missed))}" if result.missed else "ok"
        print(
            f"| {result.name} | {result.sent:,} | {failed} | {result.wrong} | {'; '.join(result.notes)} | {verdict} |"
        )
    return any(result.missed for result in results)


def _run(name, seed):
    """The servers' logs are shown only if the scenario cannot finish."""
    start, log = time.monotonic(), io.StringIO()
    try:
        with contextlib.redirect_stdout(log):
            results = run(name, seed)
    except Exception:
        print(log.getvalue()[-5000:], traceback.format_exc(), file=sys.stderr)
        results = [Result(name, missed_counts=["to run to its end"])]
    print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return results


if __name__ == "__main__":
    sys.exit(main())
