"""Stores jobs on disk, in SQLite. docs/formats.md has the schema."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from inferry.core.errors import Conflict, TooLarge, Unavailable, Unsupported, show
from inferry.core.failure import Failure
from inferry.core.jobs import JobForm, JobStatus, public_id
from inferry.core.request import Request, Response
from inferry.core.tensors import Content, RawTensor, byte_size, for_msgpack

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    model TEXT NOT NULL,
    id TEXT NOT NULL,
    version TEXT NOT NULL,
    form TEXT NOT NULL,
    digest BLOB NOT NULL,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    ended REAL,
    error TEXT,
    message TEXT,
    UNIQUE (model, id)
);
CREATE TABLE bodies (number INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
CREATE INDEX jobs_queued ON jobs (model, number) WHERE state = 'queued';
CREATE INDEX jobs_ended ON jobs (ended) WHERE ended IS NOT NULL;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_PRAGMAS = ("auto_vacuum = INCREMENTAL", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON")
#: Each job that has not ended reserves this much of the size limit, so that a short outcome always fits.
_RESERVED_BYTES = 256
_SHORT_MESSAGE_BYTES = 200
_MAX_WAL_BYTES = 8 << 20
_CRASHED = Failure(
    "Unavailable", "the server stopped while this job may have been running, and its model is not repeatable"
)
_EXPIRED = Failure("DeadlineExceeded", "the job expired while its model was not loaded")


class _Tensor(msgspec.Struct, omit_defaults=True):
    """The stored form of a tensor. It is separate from `RawTensor`, so that `RawTensor` is free to change."""

    datatype: str
    shape: tuple[int, ...]
    data: bytes | list[bytes]
    content: Content = ""
    missing: Sequence[int] = ()


class _Body(msgspec.Struct, omit_defaults=True):
    """The stored form of a job's request, or of its result once the job has ended."""

    tensors: dict[str, _Tensor]
    id: str = ""
    parameters: dict[str, Any] = {}
    outputs: tuple[str, ...] = ()
    version: str = ""


class QueuedJob(msgspec.Struct):
    """A job that is ready to run. `number` is its row in the store, and `id` is the client's name for it."""

    number: int
    id: str
    version: str
    request: Request


class JobStore:
    """The database of jobs. Its methods block, and only one thread at a time may use it."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        """Raise `Unavailable` if the database cannot be opened, for example while another server holds it."""
        self._path = path
        self._max_bytes = max_bytes
        self._max_wal_bytes = min(_MAX_WAL_BYTES, max_bytes // 16)
        #: The number of jobs that have not ended, or `None` before the first count and after a failed transaction.
        self._unended: int | None = None
        with self._translating_errors(), contextlib.ExitStack() as undo:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            undo.callback(self._db.close)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > SCHEMA_VERSION:
                message = f"{path} has schema {found}, and this Inferry reads up to {SCHEMA_VERSION}; upgrade it"
                raise Unsupported(message)
            for pragma in _PRAGMAS:
                self._db.execute(f"PRAGMA {pragma}")
            self._db.execute(f"PRAGMA journal_size_limit = {self._max_wal_bytes}")
            if not found:
                self._db.executescript(_SCHEMA)
            running = self._db.execute("SELECT number FROM jobs WHERE state = 'running'")
            self.finish({number: _CRASHED for (number,) in running})
            undo.pop_all()

    def close(self) -> None:
        self._db.close()

    def put(self, model: str, id: str, version: str, form: JobForm, request: Request, ended_after: float = 0) -> None:
        """Write a job to disk. Putting the same job again has no effect. The id of an expired job may be reused."""
        parameters = dict(sorted((request.parameters or {}).items()))
        body = _Body(_to_stored(request.inputs), request.id, parameters, request.outputs)
        data, digest = msgspec.msgpack.encode(body), _digest(body, version)
        with self._translating_errors(), self._db:
            self._db.execute("DELETE FROM jobs WHERE model = ? AND id = ? AND ended <= ?", (model, id, ended_after))
            known = self._db.execute("SELECT digest FROM jobs WHERE model = ? AND id = ?", (model, id)).fetchone()
            if known is not None:
                if known[0] != digest:
                    raise Conflict(f"job {show(public_id(id))} exists, with another request")
                return
            self._require_room(len(data))
            added = self._db.execute(
                "INSERT INTO jobs (model, id, version, form, digest, state, created)"
                " VALUES (?, ?, ?, ?, ?, 'queued', ?)",
                (model, id, version, form, digest, time.time()),
            )
            self._db.execute("INSERT INTO bodies VALUES (?, ?)", (added.lastrowid, data))
            self._change_unended(1)
        self._trim_wal()

    def get(self, model: str, id: str, ended_after: float) -> tuple[int, JobStatus] | None:
        with self._translating_errors():
            row = self._db.execute(
                "SELECT number, state, form, error, message FROM jobs"
                " WHERE model = ? AND id = ? AND (ended IS NULL OR ended > ?)",
                (model, id, ended_after),
            ).fetchone()
            if row is None:
                return None
            number, state, form, error, message = row
            status = JobStatus(public_id(id), state, form, failure=None if error is None else Failure(error, message))
            if state == "done":
                body = self._body(number)
                status.result = Response(model, body.version, body.id, _from_stored(body.tensors))
        return number, status

    def waiting_models(self) -> set[str]:
        with self._translating_errors():
            return {model for (model,) in self._db.execute("SELECT DISTINCT model FROM jobs WHERE state = 'queued'")}

    def next(self, model: str, besides: set[int], count: int, max_bytes: int, *, mark: bool) -> list[QueuedJob]:
        """Return the oldest queued jobs. With `mark`, a crash from now on fails them instead of running them again."""
        jobs: list[QueuedJob] = []
        with self._translating_errors(), self._db:
            for number, id, version in self._db.execute(
                "SELECT number, id, version FROM jobs WHERE model = ? AND state = 'queued' ORDER BY number LIMIT ?",
                (model, count + len(besides)),
            ).fetchall():
                if number not in besides and len(jobs) < count and max_bytes > 0:
                    body = self._body(number)
                    request = Request(_from_stored(body.tensors), body.parameters, body.outputs, body.id)
                    request.size = sum(map(byte_size, request.inputs.values()))
                    jobs.append(QueuedJob(number, id, version, request))
                    max_bytes -= request.size
            if mark:
                numbers = [(job.number,) for job in jobs]
                self._db.executemany("UPDATE jobs SET state = 'running' WHERE number = ?", numbers)
        return jobs

    def finish(self, outcomes: Mapping[int, Response | Failure | None]) -> None:
        """Save outcomes. `None` puts a job back in the queue. A job that has already ended is left unchanged."""
        with self._translating_errors(), self._db:
            for number, outcome in outcomes.items():
                if outcome is None:
                    requeue = "UPDATE jobs SET state = 'queued' WHERE number = ? AND state = 'running'"
                    self._db.execute(requeue, (number,))
                else:
                    self._save_outcome(number, outcome)
        self._trim_wal()

    def cancel(self, number: int) -> None:
        with self._translating_errors(), self._db:
            self._end(number, "cancelled")

    def purge(self, number: int) -> None:
        """Remove a job in any state, and return its space to the file system."""
        with self._translating_errors():
            with self._db:
                self._end(number, "cancelled")
                self._db.execute("DELETE FROM jobs WHERE number = ?", (number,))
            self._db.executescript("PRAGMA incremental_vacuum")
        self._trim_wal()

    def expire(self, before: float, loaded: set[str]) -> None:
        """Delete the jobs that ended before that time, and fail older queued jobs whose model is not loaded."""
        with self._translating_errors():
            with self._db:
                dropped = self._db.execute("DELETE FROM jobs WHERE ended <= ?", (before,)).rowcount
                for model in self.waiting_models() - loaded:
                    stale = "SELECT number FROM jobs WHERE model = ? AND state = 'queued' AND created <= ?"
                    for (number,) in self._db.execute(stale, (model, before)).fetchall():
                        self._end(number, "failed", _EXPIRED)
            if dropped:
                self._db.executescript("PRAGMA incremental_vacuum")
        self._trim_wal()

    def _save_outcome(self, number: int, outcome: Response | Failure) -> None:
        """Replace a job's request with its outcome. Any further space that this needs must fit in the size limit."""
        request = self._db.execute("SELECT length(data) FROM bodies WHERE number = ?", (number,)).fetchone()
        if request is None or not self._end(number, "done"):
            return
        room = min(max(self._free_bytes(), request[0] + _RESERVED_BYTES), self._max_body_bytes())
        if isinstance(outcome, Response):
            if len(data := _encode_result(outcome)) <= room:
                self._db.execute("INSERT INTO bodies VALUES (?, ?)", (number, data))
                return
            outcome = Failure(
                "TooLarge",
                f"the job ran, but its result of {len(data)} bytes does not fit in the {room} that are free "
                "(--max-jobs-mb); purge ended jobs to make room",
            )
        text = outcome.message.encode(errors="backslashreplace")
        message = (text if len(text) <= room else text[:_SHORT_MESSAGE_BYTES] + b"...").decode(errors="ignore")
        update = "UPDATE jobs SET state = 'failed', error = ?, message = ? WHERE number = ?"
        self._db.execute(update, (outcome.error, message, number))

    def _end(self, number: int, state: str, failure: Failure | None = None) -> bool:
        cause = (None, None) if failure is None else (failure.error, failure.message)
        ending = "UPDATE jobs SET state = ?, ended = ?, error = ?, message = ? WHERE number = ? AND ended IS NULL"
        if changed := self._db.execute(ending, (state, time.time(), *cause, number)).rowcount:
            self._db.execute("DELETE FROM bodies WHERE number = ?", (number,))
            self._change_unended(-1)
        return bool(changed)

    def _change_unended(self, change: int) -> None:
        if self._unended is not None:
            self._unended += change

    def _body(self, number: int) -> _Body:
        (data,) = self._db.execute("SELECT data FROM bodies WHERE number = ?", (number,)).fetchone()
        return msgspec.msgpack.decode(data, type=_Body)

    def _max_body_bytes(self) -> int:
        return min(self._max_bytes, self._db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - 1024)

    def _require_room(self, size: int) -> None:
        if size > self._max_body_bytes():
            raise TooLarge(f"a job may have at most {self._max_body_bytes()} bytes (--max-jobs-mb), got {size}")
        if size + _RESERVED_BYTES > self._free_bytes():
            problem = f"the jobs and their results fill their {self._max_bytes >> 20} MB (--max-jobs-mb)"
            raise Unavailable(f"{problem}; purge ended jobs to make room")

    def _free_bytes(self) -> int:
        """Return how many bytes of data can be added within the size limit."""
        pragmas = ("page_count", "freelist_count", "page_size")
        pages, free, page = (self._db.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
        if self._unended is None:
            self._unended = int(self._db.execute("SELECT count(*) FROM jobs WHERE ended IS NULL").fetchone()[0])
        left = self._max_bytes - (pages - free) * page - self._unended * _RESERVED_BYTES
        # SQLite takes about nine bytes of each page for itself, and a new row may split a page in each index.
        return int(left * (page - 16) // page - 4 * page)

    def _trim_wal(self) -> None:
        """Truncate a large write-ahead log, which holds a second copy of the last write, however large that was."""
        with contextlib.suppress(OSError, sqlite3.Error):  # The change itself is committed already.
            if Path(f"{self._path}-wal").stat().st_size > self._max_wal_bytes:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            self._unended = None
            cause = getattr(error, "strerror", error)
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                cause = "another server is using it; give each its own --state-dir"
            raise Unavailable(f"cannot keep jobs in {self._path}: {cause}") from None


def _to_stored(tensors: Mapping[str, RawTensor]) -> dict[str, _Tensor]:
    return {
        name: _Tensor(each.datatype, each.shape, for_msgpack(each.data), each.content, each.missing)
        for name, each in tensors.items()
    }


def _from_stored(tensors: Mapping[str, _Tensor]) -> dict[str, RawTensor]:
    return {
        name: RawTensor(each.datatype, each.shape, each.data, each.content, each.missing)
        for name, each in tensors.items()
    }


def _encode_result(response: Response) -> bytes:
    return msgspec.msgpack.encode(_Body(_to_stored(response.outputs), response.id, version=response.version))


def _digest(body: _Body, version: str) -> bytes:
    """Hash the content of a request. Neither the order of its keys nor its protocol affects the hash."""
    by_name = sorted(body.tensors.items())
    tensors = [[name, each.datatype, each.shape, each.data, each.missing] for name, each in by_name]
    return hashlib.sha256(msgspec.msgpack.encode([version, body.id, body.parameters, body.outputs, tensors])).digest()
