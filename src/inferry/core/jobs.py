"""The types of jobs. A job is a request that is stored on disk, and whose result is collected later."""

from typing import Literal, TypeAlias

import msgspec

from inferry.core.errors import InvalidInput, show
from inferry.core.failure import Failure
from inferry.core.request import Response

JobState: TypeAlias = Literal["queued", "running", "done", "failed", "cancelled"]
#: The HTTP format of a job's request and result: `instances`, or the Open Inference Protocol's `inputs`.
JobForm: TypeAlias = Literal["rows", "tensors"]
#: The longest time that one status request may wait for a job to end.
MAX_WAIT_S = 300.0
_MAX_ID_LENGTH = 200


class JobStatus(msgspec.Struct):
    """The state of a job, with its result or failure once it has ended."""

    id: str
    state: JobState
    form: JobForm = "tensors"
    result: Response | None = None
    failure: Failure | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def check_job_id(id: str) -> str:
    if not (0 < len(id) <= _MAX_ID_LENGTH and id.isprintable()) or id in (".", ".."):
        raise InvalidInput(f"a job's id is 1 to {_MAX_ID_LENGTH} printable characters, got {show(id)}")
    return id


def stored_id(owner: str, id: str) -> str:
    """Return the id under which a team's job is stored. No valid id has a line break, so each team has its own ids."""
    return f"{owner}\n{id}" if owner else id


def public_id(stored: str) -> str:
    return stored.rpartition("\n")[2]
