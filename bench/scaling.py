"""Inferry against itself: with more models or workers, and without its metrics."""

import contextlib
import shutil
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import calls, load, servers, workloads

_TINY = servers.MODELS / "inferry/tiny.py"


class _Many(calls.Tensors):
    """Calls the first of 50 models, but is up only when all have answered."""

    def __init__(self):
        super().__init__(workloads.tiny("tiny0"))
        self.waiting = [calls.Tensors(workloads.tiny(f"tiny{number}")) for number in range(50)]

    def is_up(self, ports):
        while self.waiting and self.waiting[-1].is_up(ports):
            self.waiting.pop()
        return not self.waiting


def models(run):
    many = _Many()
    for call in many.waiting:
        shutil.copy(_TINY, run.scratch / f"{call.workload.name}.py")
    alone = (run, calls.Tensors(many.workload), run.scratch / "tiny0.py")
    with servers.inferry(*alone) as one:  # Alone, since servers that run together share the cost of their libraries.
        one_mb = servers.memory_mb(one.pid)
    run.note("models", "one model", seconds=one.start_seconds, mb_each=one_mb)
    with servers.inferry(run, many, *run.scratch.glob("*.py")) as fifty:
        seconds, mb = fifty.start_seconds, servers.memory_mb(fifty.pid)
        run.note("models", "50 models", seconds=seconds, mb_each=mb / 50)
        with servers.inferry(*alone) as one:
            run.compare("models", {"50 models": load.turn(run, fifty, 64), "one model": load.turn(run, one, 64)})


def workers(run):
    """The server has both cores. The load generator shares one, but has little to do."""
    call, turns = calls.Tensors(workloads.tiny("spin")), {}
    with contextlib.ExitStack() as stack:
        for name, count in (("two workers", 2), ("one worker", 1)):
            folder = servers.model_folder(run, "spin", servers.MODELS / "inferry/spin.py", f"workers = {count}")
            server = servers.inferry(run, call, folder, cores=f"{run.server_core},{run.load_core}")
            turns[name] = load.turn(run, stack.enter_context(server), 8)
        run.compare("workers", turns)


def metrics(run):
    call, launcher = calls.Tensors(workloads.tiny()), [sys.executable, "-P", Path(__file__).with_name("uncounted.py")]
    with (
        servers.inferry(run, call, _TINY) as counted,
        servers.serve(run, [*launcher, "serve", _TINY], call) as uncounted,
    ):
        scraped = _scraping(counted.ports["http"], load.turn(run, counted, 64))
        run.compare("metrics", {"scraped": scraped, "no counting": load.turn(run, uncounted, 64)}, length=2)


def _scraping(port, turn):
    def scrape(ended):
        pause = 0.5  # So that a turn has one scrape for each of its seconds.
        while not ended.wait(pause):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
                assert b'model="tiny"' in response.read()
            pause = 1

    def take(seconds):
        ended = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            scraper = pool.submit(scrape, ended)
            try:
                return turn(seconds)
            finally:
                ended.set()
                scraper.result()

    return take
