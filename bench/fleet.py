"""Inferry with 1,000 different small forests, which it loads on demand."""

import contextlib
import http.client
import itertools
import os
import statistics
import time

from bench import calls, fleet_models, load, servers, traffic
from bench.workloads import Workload
from inferry.repository.repository import ModelRepository

_MODELS, _MANY_MODELS, _SPREAD = 1000, 10_000, 100
_ON_DEMAND = "--model-control-mode=on-demand"
_LOOK_UPS = 2000


class _Spread(calls.Tensors):
    """Sends each request to the next of the first `count` forests. The server is up when it reports ready."""

    def __init__(self, forests, count):
        rows = fleet_models.rows(traffic.REQUESTS)
        answers = [forest.predict(rows[number::count]) for number, forest in enumerate(forests[:count])]
        expected = [answers[index % count][index // count] for index in range(len(rows))]
        super().__init__(Workload(fleet_models.name_of(0), rows, expected))
        self._count = count

    def path_of(self, index):
        return f"/v2/models/{fleet_models.name_of(index % self._count)}/infer"

    def is_up(self, ports):
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(calls.connect(ports["http"])) as connection,
        ):
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200


def fleet(run):
    folder = run.scratch / "models"
    forests = fleet_models.train(folder, _MODELS)
    _load_all(run, folder, _Spread(forests, _MODELS))
    spread, one = _Spread(forests, _SPREAD), _Spread(forests, 1)
    with (
        servers.inferry(run, spread, folder, _ON_DEMAND) as many,
        servers.inferry(run, one, folder, _ON_DEMAND) as alone,
    ):
        for index in range(_SPREAD):
            spread.check("http", many.ports["http"], index)
        run.compare("fleet", {"100 models": load.turn(run, many, 64), "one model": load.turn(run, alone, 64)})
    _look_up(run, folder)


def _load_all(run, folder, call):
    """Each round starts a server, and calls every model once. The first call starts the worker, and is left out."""
    data_mb = statistics.mean(path.stat().st_size for path in folder.iterdir()) / 1e6
    for _ in range(min(run.rounds, 3)):
        with servers.inferry(run, call, folder, _ON_DEMAND) as server:
            call.check("http", server.ports["http"], 0)
            first_mb, seconds = servers.memory_mb(server.pid), []
            for index in range(1, _MODELS):
                began_at = time.perf_counter()
                reply = calls.post_once(call, server.ports["http"], index)
                seconds.append(time.perf_counter() - began_at)
                call.verify(call.read(reply), index)
            further_mb = (servers.memory_mb(server.pid) - first_mb) / (_MODELS - 1)
        run.note("fleet, start", "Inferry", seconds=server.start_seconds, mb_each=further_mb - data_mb)
        run.note("fleet, cold", "Inferry", ms=1000 * statistics.median(seconds))
        run.note("fleet, cold, p99", "Inferry", ms=1000 * statistics.quantiles(seconds, n=100)[-1])


def _look_up(run, folder):
    """A look-up reads no model, so the larger repository is made of links to the same files."""
    larger = run.scratch / "more-models"
    larger.mkdir()
    for number, path in zip(range(_MANY_MODELS), itertools.cycle(sorted(folder.iterdir())), strict=False):
        os.link(path, larger / f"{fleet_models.name_of(number)}.joblib")
    time.sleep(2)  # The index does not trust the timestamp of a folder that has only just changed.

    def turn(path, count):
        repository = ModelRepository([path])
        names = [fleet_models.name_of(number * count // _LOOK_UPS) for number in range(_LOOK_UPS)]

        def take(_):
            began_at = time.perf_counter()
            for name in names:
                repository.locate(name)
            return {"us": 1e6 * (time.perf_counter() - began_at) / len(names)}

        return take

    turns = {"10,000 models": turn(larger, _MANY_MODELS), "1,000 models": turn(folder, _MODELS)}
    run.compare("fleet, look-up", turns, "us")
