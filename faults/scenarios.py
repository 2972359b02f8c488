"""Every scenario, by name. One is an async function of a seeded `random.Random` that returns a list of `Result`s."""

import random

import uvloop

from faults.bundles import full_disk_import, imports, large_bundle
from faults.failures import disconnects, kills, poison, sigterm
from faults.fleet import fleet
from faults.isolation import broken_swaps, overwritten_weights, poisoned_workers, reused_buffers
from faults.jobs import full_disk_jobs, jobs
from faults.large_bodies import large_bodies
from faults.overload import overload
from faults.resources import descriptor_limit, unread_log
from faults.runners import hub_restarts, runner_kills
from faults.sizes import sizes
from faults.soak import soak
from faults.streams import streams
from faults.swaps import loads, swaps

_SERVING = (kills, poison, disconnects, streams, sigterm, overload, soak, sizes, unread_log, descriptor_limit)
_MANAGING = (swaps, loads, fleet, jobs, full_disk_jobs, imports, full_disk_import, large_bundle)
_ISOLATING = (reused_buffers, poisoned_workers, overwritten_weights, broken_swaps, large_bodies)
_REMOTE = (runner_kills, hub_restarts)
SCENARIOS = {each.__name__: each for each in (*_SERVING, *_MANAGING, *_ISOLATING, *_REMOTE)}


def run(name, seed, **scale):
    """The seed fixes what is drawn. Which caller draws it, and when, is up to the machine."""
    return uvloop.run(SCENARIOS[name](random.Random(seed), **scale))
