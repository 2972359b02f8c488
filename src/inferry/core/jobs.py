"""A job: a request that is kept on disk, and whose answer is collected later."""

from typing import Literal, TypeAlias

import msgspec

from inferry.core.errors import InvalidInput, show
from inferry.core.failure import Failure
from inferry.core.request import Response

JobState: TypeAlias = Literal["queued", "running", "done", "failed", "cancelled"]
#: The form of the request over HTTP, and so of its result: `instances` or the Open Inference Protocol's `inputs`.
JobForm: TypeAlias = Literal["rows", "tensors"]
#: The longest that one look at a job may wait for its end.
MAX_WAIT_S = 300.0
_MAX_ID = 200


class JobStatus(msgspec.Struct):
    id: str
    state: JobState
    form: JobForm = "tensors"
    result: Response | None = None
    failure: Failure | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def check_job_id(id: str) -> str:
    if not (0 < len(id) <= _MAX_ID and id.isprintable()) or id in (".", ".."):
        raise InvalidInput(f"a job's id is 1 to {_MAX_ID} printable characters, got {show(id)}")
    return id
