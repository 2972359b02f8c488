"""The client's handles to jobs."""

import math
import time

from inferry.client.arguments import to_arrays
from inferry.core.backend import JobBackend, run_sync
from inferry.core.errors import Conflict, DeadlineExceeded, show
from inferry.core.jobs import JobState, check_job_id
from inferry.core.tensors import Array

#: The duration of one long poll, which is well within the time that proxies allow a silent request.
_LONG_POLL_S = 25.0


class _Job:
    """The state and polling that `Job` and `AsyncJob` share."""

    def __init__(self, backend: JobBackend, id: str) -> None:
        self.id = check_job_id(id)
        self._backend = backend

    def __repr__(self) -> str:
        return f"<inferry job {self.id!r}>"

    async def _result(self, timeout: float | None) -> dict[str, Array]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            status = await self._backend.get_job(self.id, max(min(deadline - time.monotonic(), _LONG_POLL_S), 0))
            if status.ended:
                break
            if time.monotonic() >= deadline:
                raise DeadlineExceeded(f"job {show(self.id)} is still {status.state} after {timeout:g} s")
        if status.failure is not None:
            raise status.failure.exception()
        if status.result is None:
            raise Conflict(f"job {show(self.id)} was cancelled")
        return to_arrays(status.result.outputs)


class Job(_Job):
    """A request that the server keeps on disk. `model.job(id)` finds the job again from any process."""

    def state(self) -> JobState:
        """Return `queued`, `running`, `done`, `failed` or `cancelled`."""
        return run_sync(self._backend.get_job(self.id, 0)).state

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        """Wait for the job's outputs, or raise its error. If `timeout` seconds pass first, the job keeps running."""
        return run_sync(self._result(timeout))

    def cancel(self) -> JobState:
        """Cancel the job, and return its state afterwards. A job that has already ended keeps its state."""
        return run_sync(self._backend.cancel_job(self.id)).state

    def purge(self) -> JobState:
        """Cancel the job if it has not ended, remove it and its result from the server, and return its last state."""
        return run_sync(self._backend.purge_job(self.id)).state


class AsyncJob(_Job):
    """`Job` for asyncio."""

    async def state(self) -> JobState:
        """Like `Job.state`."""
        return (await self._backend.get_job(self.id, 0)).state

    async def result(self, timeout: float | None = None) -> dict[str, Array]:
        """Like `Job.result`."""
        return await self._result(timeout)

    async def cancel(self) -> JobState:
        """Like `Job.cancel`."""
        return (await self._backend.cancel_job(self.id)).state

    async def purge(self) -> JobState:
        """Like `Job.purge`."""
        return (await self._backend.purge_job(self.id)).state
