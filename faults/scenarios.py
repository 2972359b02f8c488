"""Every scenario, by name. One is an async function of a seeded `random.Random` that returns a list of `Result`s."""

import random

import uvloop

from faults.failures import disconnects, kills, poison, sigterm
from faults.overload import overload
from faults.sizes import sizes
from faults.soak import soak
from faults.streams import streams

SCENARIOS = {each.__name__: each for each in (kills, poison, disconnects, streams, sigterm, overload, soak, sizes)}


def run(name, seed, **scale):
    """The seed fixes what is drawn. Which caller draws it, and when, is up to the machine."""
    return uvloop.run(SCENARIOS[name](random.Random(seed), **scale))
