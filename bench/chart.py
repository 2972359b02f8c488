"""The main table as a picture."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.targets import OTHER_PEERS, SERVING

#: Middle tones on no background, which read on a light page and on a dark one.
_INK, _TRITON, _OTHER = "#7d8590", "#2f81f7", "#db6d28"
_STYLE = dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color", "axes.edgecolor"), _INK)
_STYLE |= {"font.size": 10, "svg.hashsalt": "inferry"}


@matplotlib.rc_context(_STYLE)
def draw(results, file):
    rows = results.measured(SERVING)
    if not rows:
        return
    figure = Figure(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        triton, others = results.serving_ratios(row, OTHER_PEERS)
        _mark(axes, triton, place - 0.18, _TRITON, "o")
        if others:
            _mark(axes, others[0], place + 0.18, _OTHER, "s")
        axes.axhline(place + 0.5, color=_INK, linewidth=0.4, alpha=0.4)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.set_xscale("log", base=2)
    least, most = axes.get_xlim()
    axes.set_xlim(least, most * (most / least) ** 0.35)  # Room for the labels.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Times as fast as the peer: the median round, and the range")
    axes.set_yticks(range(len(rows)), [row.title.replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    keys = [(_TRITON, "o", "against Triton"), (_OTHER, "s", "against the best other peer"), (_INK, "|", "target")]
    handles = [Line2D([], [], color=color, marker=marker, linestyle="", label=label) for color, marker, label in keys]
    figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(file, transparent=True, metadata={"Date": None})


def _mark(axes, ratio, place, color, marker):
    gains = ratio.gains
    target = [ratio.as_gain(float(ratio.target.split()[1]))] if ratio.target else []
    axes.plot([min(gains), max(gains)], [place, place], color=color, linewidth=2, alpha=0.6)
    axes.plot(median(gains), place, color=color, marker=marker, markersize=5)
    axes.plot(target, [place] * len(target), color=color, marker="|", markersize=10)
    label = f"{median(gains):.2f} {ratio.other}" + ", target missed" * ratio.missed
    axes.annotate(label, (max(*gains, *target, 1), place), (7, 0), textcoords="offset points", va="center", fontsize=8)
