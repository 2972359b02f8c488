"""A model's settings, and the description of a model on disk that a worker is started from."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

RuntimeName: TypeAlias = Literal[
    "python", "onnx", "sklearn", "xgboost", "lightgbm", "catboost", "torch", "hf", "triton", "ensemble", "remote"
]
TABULAR_RUNTIMES = ("sklearn", "xgboost", "lightgbm", "catboost")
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
    #: Threads a worker. `None` shares the CPU quota among all workers.
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    #: A list gives the workers one each, in turn. `None` is the server's default.
    device: _Device | Annotated[list[_Device], Meta(min_length=1)] | None = None
    #: Rows a batch. `None` leaves it to the runtime, and 0 turns batching off.
    max_batch_size: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    max_wait_ms: Annotated[float, Meta(ge=0, le=MAX_WAIT_MS)] = 0
    max_queue: _Count = 1024
    max_queue_mb: _Count = 512
    #: Open streams a worker, and likewise its overlapping calls of an async `predict`.
    max_streams: _Count = 256
    timeout_s: _Seconds = 60
    load_timeout_s: _Seconds = 600
    #: Whether a request may be run again after its batch failed or its worker died.
    repeatable: bool = True
    #: Whether a tabular model may run on the fast path. True is the same as auto.
    accelerate: Literal["auto"] | bool = "auto"
    #: The outputs that a request gets if it names none. `None` leaves that to the runtime.
    outputs: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    #: For a tabular model, what its file does not tell about its columns.
    columns: dict[str, DeclaredColumn] = msgspec.field(default_factory=dict)
    runtime: RuntimeName | None = None
    #: For the model's own code.
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    #: By the model's own label, the least value that a concept needs to be reported. `*` is every other label.
    thresholds: dict[str, Threshold] = msgspec.field(default_factory=dict)
    #: By the model's own label, the one that callers see.
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    #: Requests, as inputs and options by name, that each worker answers before it takes a caller's.
    warmup: tuple[dict[str, Any], ...] = ()


class ModelSpec(msgspec.Struct, frozen=True):
    """One version of one model: all that a worker needs to load it."""

    name: str
    version: str
    runtime: RuntimeName
    file: str
    #: The model's own folder, which holds `file` or its version's folder. `None` for a lone file.
    folder: str | None
    settings: Settings
    #: Which of the model's workers this is for, from 0.
    place: int = 0
    #: Of a Triton model: its configuration, as `core.triton_config` has it, and whether the model may add to that.
    config: dict[str, Any] | None = None
    auto_complete: bool = True
    #: What its user should be told once, such as a setting that has no effect.
    notes: tuple[str, ...] = ()

    @property
    def directory(self) -> Path:
        """The folder of this version's files."""
        return Path(self.file) if self.runtime in ("hf", "ensemble", "remote") else Path(self.file).parent


def inheritable_environment() -> dict[str, str]:
    """For a child process, which is given none of the keys."""
    return {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
