"""A model's settings, and the description of a model on disk that a worker is started from."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

#: An entry of `[columns]`: the name of a type, or the column's categories.
DeclaredColumn: TypeAlias = str | tuple[str | bool | int | float, ...]

API_KEY_VARIABLE = "INFERRY_API_KEY"
ADMIN_KEY_VARIABLE = "INFERRY_ADMIN_KEY"
RUNNER_KEY_VARIABLE = "INFERRY_RUNNER_KEY"
RUNNER_TOKEN_VARIABLE = "INFERRY_RUNNER_TOKEN"
_KEY_VARIABLES = (API_KEY_VARIABLE, ADMIN_KEY_VARIABLE, RUNNER_KEY_VARIABLE, RUNNER_TOKEN_VARIABLE)

_Count: TypeAlias = Annotated[int, Meta(ge=1, le=2**31)]
DEVICE_PATTERN = r"^(cpu|mps|cuda(:[0-9]{1,4})?)\Z"
_Device: TypeAlias = Annotated[str, Meta(pattern=DEVICE_PATTERN)]
_Seconds: TypeAlias = Annotated[float, Meta(gt=0)]
#: The bounds keep out NaN and infinity.
Threshold: TypeAlias = Annotated[float, Meta(ge=-1e308, le=1e308)]
MAX_WORKERS = 1024
MAX_WAIT_MS = 60_000


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `inferry.toml`."""

    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 1
    #: The number of threads per worker. `None` shares the CPU quota among all workers.
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    #: The devices of a list are assigned to the workers in turn. `None` is the server's default.
    device: _Device | Annotated[list[_Device], Meta(min_length=1)] | None = None
    #: The interpreter of the workers, or an environment's folder or archive. `read_settings` makes the path absolute.
    python: Annotated[str, Meta(min_length=1)] | None = None
    #: Whether the model has workers of its own, even if it could share one. Setting any key above implies that.
    isolated: bool = False
    #: Whether a model that was loaded on demand stays loaded when memory runs short.
    pinned: bool = False
    #: The most rows in a batch. `None` lets the runtime choose, and 0 turns batching off.
    max_batch_size: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    max_wait_ms: Annotated[float, Meta(ge=0, le=MAX_WAIT_MS)] = 0
    max_queue: _Count = 1024
    max_queue_mb: _Count = 512
    #: The most open streams per worker, and likewise the most concurrent calls of an async `predict`.
    max_streams: _Count = 256
    timeout_s: _Seconds = 60
    load_timeout_s: _Seconds = 600
    #: Whether a request may be run again after its batch failed or its worker died.
    repeatable: bool = True
    #: Whether a tabular model may run on the fast path. True is the same as auto.
    accelerate: Literal["auto"] | bool = "auto"
    #: The outputs that a request gets if it names none. `None` leaves that to the runtime.
    outputs: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    #: The types or categories of a tabular model's columns, where its file does not record them.
    columns: dict[str, DeclaredColumn] = msgspec.field(default_factory=dict)
    #: A key of `runtimes.registry.RUNTIMES`. `None` chooses by the model's files.
    runtime: str | None = None
    #: These settings are passed to the model's own code.
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    #: The lowest value at which a concept is reported, by the model's own label. `*` matches every other label.
    thresholds: dict[str, Threshold] = msgspec.field(default_factory=dict)
    #: Maps the model's own labels to the labels that clients see.
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    #: The requests that each worker runs before it serves clients. Each is a table of inputs and options by name.
    warmup: tuple[dict[str, Any], ...] = ()


class ServingRules(msgspec.Struct, frozen=True):
    """Behaviour that a repository layout may change to match the server that its models were written for."""

    #: A batch that has one of these numbers of rows is released without waiting for more requests.
    preferred_batch_sizes: tuple[int, ...] = ()
    adaptive_batch_delay: bool = True
    #: Whether a request is refused at once if its predicted wait exceeds its deadline.
    rejects_early: bool = True
    queue_timeout_error: Literal["DeadlineExceeded", "Unavailable"] = "DeadlineExceeded"
    #: Whether a model error without a traceback reaches the client as it is, with no request id and no log line.
    verbatim_errors: bool = False
    #: Whether such an error is the model's way to reject a request, and so no reason to roll its version back.
    errors_reject_requests: bool = False


class ModelSpec(msgspec.Struct, frozen=True):
    """One version of one model, with everything that a worker needs to load it."""

    name: str
    version: str
    runtime: str
    #: The model's file, or with `is_folder` the folder of this version.
    file: str
    #: The model's own folder, which holds `file` or its version's folder. It is `None` for a single-file model.
    folder: str | None
    settings: Settings
    is_folder: bool = False
    #: How many folders deeper than usual `file` lies in the folder of this version.
    nesting: int = 0
    #: Another server's name for this version, such as `v1.2.0`. Clients may use it in place of the number.
    version_label: str = ""
    worker_index: int = 0
    #: Whether the version is one small file with no code beside it, and so may be able to share a worker.
    is_plain_data: bool = False
    #: Whether this worker is a process that other models use too.
    is_shared: bool = False
    #: Whether the version gets only copies of requests, and so should yield the CPU to all others.
    is_shadow: bool = False
    #: The name of the repository layout that has read the model. It is empty for Inferry's own layout.
    layout: str = ""
    #: The layout's configuration of the model, and whether the model may add to it. Only that layout reads these.
    config: dict[str, Any] | None = None
    auto_complete: bool = True
    #: The module that loads the model in place of its runtime's module.
    loader: str = ""
    #: What another system's files say about the model, by the name of the system. Only that system's package reads it.
    metadata: dict[str, Any] = {}
    #: Whether a load fails if the environment does not meet the model's `requirements.txt`.
    enforces_requirements: bool = True
    serving: ServingRules = ServingRules()
    #: The names and versions of the models that must be ready for this one to be.
    dependencies: tuple[tuple[str, str], ...] = ()
    #: Warnings to log once, such as that a setting has no effect.
    notes: tuple[str, ...] = ()

    @property
    def directory(self) -> Path:
        """The folder of this version's files."""
        return self.file_folder.parents[self.nesting - 1] if self.nesting else self.file_folder

    @property
    def file_folder(self) -> Path:
        """The folder that holds `file`, or that is `file`."""
        return Path(self.file) if self.is_folder else Path(self.file).parent


def inheritable_environment() -> dict[str, str]:
    """Return the environment for a child process, without the server's keys and tokens."""
    return {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
