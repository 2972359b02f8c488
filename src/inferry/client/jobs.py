"""A job, as its caller holds it."""

import math
import time

from inferry.client.arguments import to_arrays
from inferry.core.backend import JobBackend, run_sync
from inferry.core.errors import Conflict, DeadlineExceeded, show
from inferry.core.jobs import JobState, check_job_id
from inferry.core.tensors import Array

#: One look's wait, which is well within what proxies allow a silent request.
_WAIT_S = 25.0


class _Job:
    def __init__(self, link: JobBackend, id: str) -> None:
        self.id = check_job_id(id)
        self._link = link

    def __repr__(self) -> str:
        return f"<inferry job {self.id!r}>"

    async def _result(self, timeout: float | None) -> dict[str, Array]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not (
            status := await self._link.get_job(self.id, max(min(deadline - time.monotonic(), _WAIT_S), 0))
        ).ended:
            if time.monotonic() >= deadline:
                raise DeadlineExceeded(f"job {show(self.id)} is still {status.state} after {timeout:g} s")
        if status.failure is not None:
            raise status.failure.exception()
        if status.result is None:
            raise Conflict(f"job {show(self.id)} was cancelled")
        return to_arrays(status.result.outputs)


class Job(_Job):
    """A request that the server keeps on disk. Its `id` finds it again from any process, with `model.job(id)`."""

    def state(self) -> JobState:
        """`queued`, `running`, `done`, `failed` or `cancelled`."""
        return run_sync(self._link.get_job(self.id, 0)).state

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        """Wait for its outputs, or raise its error. If `timeout` seconds pass first, the job goes on."""
        return run_sync(self._result(timeout))

    def cancel(self) -> JobState:
        """Returns its state afterwards: a job that had ended stays as it was."""
        return run_sync(self._link.cancel_job(self.id)).state

    def purge(self) -> JobState:
        """Remove it and its result from the server, cancelling it if it has not ended. Returns its last state."""
        return run_sync(self._link.purge_job(self.id)).state


class AsyncJob(_Job):
    """`Job` for asyncio."""

    async def state(self) -> JobState:
        return (await self._link.get_job(self.id, 0)).state

    async def result(self, timeout: float | None = None) -> dict[str, Array]:
        return await self._result(timeout)

    async def cancel(self) -> JobState:
        return (await self._link.cancel_job(self.id)).state

    async def purge(self) -> JobState:
        return (await self._link.purge_job(self.id)).state
