"""A model version on a clock that a test moves, with workers that act only when told to."""

import asyncio
import contextlib
import itertools
from collections import deque
from unittest import mock

import numpy as np

from inferry.core.backend import run_sync
from inferry.core.failure import Failure
from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import to_array
from inferry.core.values import from_array
from inferry.engine.models.version import ModelVersion, VersionServices
from inferry.engine.pool.nested_calls import NestedCallServices
from inferry.engine.requests.admission import AdmissionPolicy
from inferry.ipc.messages import WorkResult
from inferry.runtimes.base import Runtime
from inferry.workers.executors.batched import BatchExecutor

#: A request's fate is the first column of its rows, and its number is the second.
FINE, RAISES, CRASHES, HANGS = range(4)


def rows_of(number, rows=1, width=3, fate=FINE):
    return np.array([[fate, number, *range(row, row + width - 2)] for row in range(rows)], int).reshape(rows, width)


class Adder(Runtime):
    def __init__(self, limit):
        fields = (Field("x"),), (Field("y"),), (Option("add", "int", 0),)
        self.description = Description("python", {"predict": Signature("predict", *fields, limit)})
        self.calls = []

    def run(self, method, inputs, options, outputs, rows):
        x = to_array(inputs["x"])
        self.calls.append(x.copy())
        raises = RAISES in x[:, 0]
        x += 100 + options.get("add", 0)
        if raises:
            raise ValueError("asked to")
        return {"y": from_array(x)}


class FakeWorker:
    def __init__(self, world, spec):
        self._world, self._repeatable = world, spec.settings.repeatable
        self._ending = asyncio.get_running_loop().create_future()
        self.batches = deque()

    async def start(self, on_results, on_event):
        self._world.loads.append(self._world.now)
        if self._world.load_faults:
            await self._world.load_faults.pop()()
        self._report = on_results
        self._world.workers.append(self)
        return self._world.runtime.description

    def run(self, batches):
        self.batches += batches
        self._world.given += [int(to_array(work.inputs["x"])[0, 1]) for batch in batches for work in batch.work]

    def step(self):
        """Finish the batch that is running, unless it crashes or hangs."""
        if self.batches and not self._ending.done():
            fates = {to_array(work.inputs["x"])[0, 0] for work in self.batches[0].work}
            if CRASHES in fates:
                self.die("was killed by SIGSEGV")
            elif HANGS not in fates:
                runner = BatchExecutor(self._world.runtime, self._report, repeatable=self._repeatable)
                run_sync(runner.run(self.batches.popleft()))

    def cancel(self, work_id):
        for batch in list(self.batches)[1:]:
            if work_id in [work.id for work in batch.work] and not self._ending.done():
                batch.work = [work for work in batch.work if work.id != work_id]
                if not batch.work:
                    self.batches.remove(batch)
                asyncio.get_running_loop().call_soon(
                    self._report, [WorkResult(work_id, None, Failure("Unavailable", ""))]
                )

    async def ended(self):
        return await asyncio.shield(self._ending)

    def die(self, ending):
        if not self._ending.done():
            self._ending.set_result(ending)
            with contextlib.suppress(ValueError):
                self._world.workers.remove(self)

    def stop(self):
        self.die("exited with status 0")

    def kill(self, is_hung=False):
        self.die("was killed by SIGKILL")


class UnchangingFiles:
    """Stands in for the model of a version whose files never change."""

    async def require_consistent_files(self, version):
        pass

    async def find_successor(self, version):
        return None


def make_version(spec, create_worker):
    """A version with no engine around it."""
    services = VersionServices(
        create_worker=lambda _, spec: create_worker(spec),
        find_remote_workers=None,
        create_admission_policy=AdmissionPolicy,
        nested_calls=NestedCallServices(None, None, None, None),
        fetcher=None,
        offload=None,
        worker_ids=itertools.count(1),
    )
    return ModelVersion(spec, services, UnchangingFiles())


class World:
    def __init__(self, limit, settings):
        self.now = 1000.0
        self.runtime = Adder(limit)
        #: The live workers; when each load began; the numbers of the requests handed to workers, in order.
        self.workers, self.loads, self.given = [], [], []
        #: Async functions, one of which each load awaits while there are any.
        self.load_faults = []
        self.spec = ModelSpec("m", "1", "python", "m.py", None, Settings(**settings))

    def clock(self):
        return self.now

    def submit(self, x, **parameters):
        """A task that waits for the answer, as a caller does."""

        async def wait():
            return to_array((await call).outputs["y"]).tolist()

        call = self.version.processor.infer(Request({"x": from_array(x)}, parameters))
        return asyncio.create_task(wait())

    async def settle(self, seconds=0):
        self.now += seconds
        for _ in range(12):
            await asyncio.sleep(0)

    async def step(self, seconds=0):
        await self.settle(seconds)
        for worker in list(self.workers):
            worker.step()
        await self.settle()


def simulate(scenario, limit=4, **settings):
    """Run `scenario(world)`. Any exception that the event loop would only have logged fails it."""
    world, faults = World(limit, settings), []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
        world.version = make_version(world.spec, lambda spec: FakeWorker(world, spec))
        await world.version.start()
        try:
            await scenario(world)
        finally:
            await world.version.kill()

    with mock.patch("time.monotonic", world.clock):
        asyncio.run(main())
    assert faults == []
