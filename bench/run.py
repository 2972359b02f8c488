"""One workload's run: how its contenders take turns, and the figures that they leave."""

import contextlib
import dataclasses
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

_STARTED = time.monotonic()
#: How the figures of a round's two turns become one, where that is not their mean.
_COMBINED = {"errors": sum, "generator_cpu": max}


def say(message):
    minutes, seconds = divmod(int(time.monotonic() - _STARTED), 60)
    print(f"{minutes:2}:{seconds:02} {message}", file=sys.stderr, flush=True)


@dataclasses.dataclass
class Run:
    """A turn is a function from a number of seconds to figures by quantity, such as `rate` and `errors`."""

    rounds: int
    seconds: float
    server_core: int
    load_core: int
    scratch: Path
    #: By contest, contender and quantity, a figure a round.
    figures: dict = dataclasses.field(default_factory=lambda: defaultdict(lambda: defaultdict(dict)))
    #: By contest and contender, the figure of each setting that was tried, the best first.
    heats: dict = dataclasses.field(default_factory=lambda: defaultdict(dict))

    @contextlib.contextmanager
    def on_server_core(self):
        """Move this thread to the servers' core, for a model that is called with no server."""
        os.sched_setaffinity(0, [self.server_core])
        try:
            yield
        finally:
            os.sched_setaffinity(0, [self.load_core])

    def note(self, contest, name, **figures):
        for quantity, figure in figures.items():
            self.figures[contest][name].setdefault(quantity, []).append(figure)

    def best(self, contest, name, turns, quantity="rate", *, length=1):
        """Of a contender's turns by setting, the one that wins a short heat."""
        if len(turns) > 1:
            heat = _take(turns, [*turns, *reversed(turns)], length * self.seconds / 2, warm=True)
            ranked = sorted(heat, key=lambda setting: heat[setting][quantity], reverse=quantity == "rate")
            self.heats[contest][name] = {setting: heat[setting][quantity] for setting in ranked}
            say(f"{contest}, {name}'s heat: {_shown(heat, quantity)}")
            return turns[ranked[0]]
        [turn] = turns.values()
        return turn

    def compare(self, contest, turns, quantity="rate", *, length=1):
        """All the rounds. The machine's speed drifts, so the turns of each go A B C C B A."""
        for number in range(self.rounds):
            taken = _take(turns, [*turns, *reversed(turns)], length * self.seconds, warm=not number)
            self._note_round(contest, number, taken, quantity)

    def compare_processes(self, contest, turns):
        """Likewise for whole processes, which take too long to go there and back within a round."""
        for number in range(self.rounds):
            taken = _take(turns, reversed(turns) if number % 2 else turns, 0, warm=False)
            self._note_round(contest, number, taken, "seconds")

    def _note_round(self, contest, number, taken, quantity):
        for name, figures in taken.items():
            self.note(contest, name, **figures)
        say(f"{contest}, round {number + 1}: {_shown(taken, quantity)}")


def _take(turns, order, seconds, *, warm):
    for turn in turns.values() if warm else ():
        turn(seconds / 2)
    taken = {name: [] for name in turns}
    for name in order:
        taken[name].append(turns[name](seconds))
    return {
        name: {key: _COMBINED.get(key, mean)(figures[key] for figures in each) for key in each[0]}
        for name, each in taken.items()
    }


def _shown(taken, quantity):
    return "; ".join(
        f"{name} {figures[quantity]:,.{0 if figures[quantity] >= 100 else 2}f}"
        + (f" (generator {figures['generator_cpu']:.0%})" if "generator_cpu" in figures else "")
        + (f" with {figures['errors']} errors" if figures.get("errors") else "")
        for name, figures in taken.items()
    )
