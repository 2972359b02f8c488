"""The figures as Markdown."""

from statistics import median

from bench.targets import OTHER_PEERS, OURS, SERVING, TABLES, is_met

_UNITS = {"rate": "", "latency_us": " µs", "us": " µs", "ms": " ms", "p99_ms": " ms", "seconds": " s", "share": ""}
_UNITS |= {"mb": " MB", "mb_each": " MB", "extra_seconds": " s"}
#: These promise something of every round, so the worst is shown.
_WORST = {("streams", "share"): min, ("streams", "mb"): max}
_ROWS = [row for rows in (SERVING, *TABLES.values()) for row in rows]
_MISSED = "**missed**"
_TIMES = "\N{MULTIPLICATION SIGN}"


def markdown(results):
    """The report, and whether every target in it was met."""
    errors, ours_failed = _errors(results)
    parts = [_about(results), *_serving(results)]
    for heading, rows in TABLES.items():
        cells = [_measure(results, row) for row in results.measured(rows)]
        parts += _table(heading, "Measure | Inferry | Against | Ratio (range) | Target", "--:|--:|--:|--:", cells)
    if any(_TIMES in part for part in parts):
        parts.append(f"A ratio marked {_TIMES} and its target say how many times better Inferry did, even for a time.")
    text = "\n\n".join([*parts, *_heats(results), "## Errors", errors]) + "\n"
    return text, _MISSED not in text and not ours_failed


def _about(results):
    """Runs that were merged may differ, and then each says what it had."""
    lines = []
    for template in ("{hardware}", "{versions}", "{date}, commit {commit}", "Rounds: {rounds}. A turn: {seconds:g} s"):
        groups = {}
        for name, run in results.runs.items():
            groups.setdefault(template.format(**run), []).append(name)
        for text, names in groups.items():
            lines.append(f"- {text} ({', '.join(names)})." if len(groups) > 1 else f"- {text}.")
    return "\n".join(["# Benchmark figures\n", *lines])


def _serving(results):
    names, rows = ("Triton", *OTHER_PEERS), []
    for row in results.measured(SERVING):
        figures = results.figures[row.contest]
        cells = [_with_p99(figures[name], row.quantity) if name in figures else "" for name in (row.ours, *names)]
        triton, others = results.serving_ratios(row, OTHER_PEERS)
        cells += [_spread(triton) + _lost(triton), _target(triton)]
        cells += ["<br>".join(f"{_spread(each)} {each.other}{_lost(each)}" for each in others)]
        busiest = max(max(figures[name]["generator_cpu"]) for name in (row.ours, *names) if name in figures)
        rows.append([row.title, *cells, "".join(map(_target, others)), f"{busiest:.0%}"])
    head = f"Workload | Inferry | {' | '.join(names)} | To Triton (range) | Target | To the best other (range) | Target"
    head += " | Generator"
    notes = (
        "Requests a second, chunks a second for tokens, and the median latency for one client. A ratio is Inferry's "
        "figure over the peer's: the median of each round's own, and their range. *Lost* marks a peer that did better. "
        "Each p99 is of a whole request or stream, and the median of the rounds. The last column is the share of its "
        "core that the load generator used in the row's busiest turn."
    )
    table = _table("Serving", head, "|".join(["--:"] * 10), rows)
    return table and [*table, notes, "![Inferry against each peer, by workload](benchmarks.svg)"]


def _with_p99(figures, quantity):
    return f"{_amount(median(figures[quantity]), quantity)}<br>p99 {_amount(median(figures['p99_ms']), 'p99_ms')}"


def _measure(results, row):
    figures = results.figures[row.contest]
    ours = _WORST.get((row.contest, row.quantity), median)(figures[row.ours][row.quantity])
    against = spread = target = ""
    if other := results.best(row.contest, row.against, row.quantity):
        ratio = results.ratio(row, other, row.ratio)
        against = f"{_amount(median(figures[other][row.quantity]), row.quantity)}, {other}"
        spread, target = _spread(ratio), _target(ratio)
    if row.figure:
        target = row.figure + _UNITS[row.quantity] + ("" if is_met(row.figure, ours) else f" {_MISSED}")
    return [row.title, _amount(ours, row.quantity), against, spread, target]


def _heats(results):
    rows = []
    for contest, heats in results.heats.items():
        quantity = next((row.quantity for row in _ROWS if row.contest == contest), "rate")
        for name, heat in heats.items():
            best, *rest = (f"{setting} ({_amount(figure, quantity)})" for setting, figure in heat.items())
            rows.append([contest, name, best, ", ".join(rest)])
    return _table("Settings", "Workload | Peer | Its best in the heat | Also tried", "---|---|---", rows)


def _errors(results):
    """A line for each contender that had any, and whether one of those was Inferry."""
    counts = [
        (contest, name, count)
        for contest, contenders in results.figures.items()
        for name, figures in contenders.items()
        if (count := sum(figures.get("errors", ())))
    ]
    ours = {OURS, *(row.ours for row in _ROWS)}
    lines = [f"- {contest}: {count:,} requests failed for {name}." for contest, name, count in counts]
    return "\n".join(lines) or "No request failed.", any(name in ours for _, name, _ in counts)


def _table(heading, head, alignment, rows):
    lines = [f"| {head} |", f"|---|{alignment}|", *(f"| {' | '.join(cells)} |" for cells in rows)]
    return [f"## {heading}", "\n".join(lines)] if rows else []


def _amount(figure, quantity):
    return f"{figure:,.{0 if figure >= 10 else 2}f}{_UNITS[quantity]}"


def _spread(ratio):
    middle = f"**{median(ratio.each):.2f}{_TIMES * ratio.times_better}**"
    return f"{middle} ({min(ratio.each):.2f} to {max(ratio.each):.2f})" if len(ratio.each) > 1 else middle


def _target(ratio):
    return f"{ratio.target} {_MISSED}" if ratio.missed else ratio.target


def _lost(ratio):
    return ", *lost*" if median(ratio.gains) < 1 else ""
