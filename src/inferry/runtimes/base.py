"""The interface of a model format. Each module in `registry.RUNTIMES` has a `load(spec)` that returns a `Runtime`."""

import abc
import importlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import Any, Protocol, TypeAlias

from msgspec.structs import replace

from inferry.authoring.results import Outputs
from inferry.core.errors import LoadError, Unsupported, show, suggest
from inferry.core.install_advice import how_to_install
from inferry.core.signature import Description, Execution, Field
from inferry.core.tensors import RawTensor
from inferry.ipc.channel import ToFront
from inferry.ipc.messages import Batch, Credit

__all__ = [
    "Chunks",
    "Executor",
    "Outputs",
    "Runtime",
    "Source",
    "Tensors",
    "require",
    "require_free_first_axis",
    "with_default_outputs",
]

Tensors: TypeAlias = Mapping[str, RawTensor]
#: A stream's input and output. Both are async if the method is async.
Source: TypeAlias = Iterator[Tensors] | AsyncIterator[Tensors]
Chunks: TypeAlias = Iterator[Tensors] | AsyncIterator[Tensors]


class Executor(Protocol):
    """Runs a runtime's synchronous methods in place of the worker's own executors, and sends their results."""

    def accept(self, batch: Batch) -> None:
        """Take responsibility for a batch. This is atomic with its removal from the worker's queue."""

    def run(self, batch: Batch) -> None: ...

    def cancel(self, work_id: int) -> None:
        """Cancel a work item. `cancel` and `credit` are called on the thread that reads the channel."""

    def credit(self, credit: Credit) -> None: ...


class Runtime(abc.ABC):
    """A loaded model. It is created and closed on the worker's main thread, which also runs a synchronous `predict`."""

    description: Description
    #: By method, validation that the signature cannot express. Each function raises `InvalidInput` for one request's
    #: bad inputs, so that they never join a batch.
    checks: Mapping[str, Callable[[Mapping[str, RawTensor]], None]] = MappingProxyType({})
    #: A runtime whose async calls are finite and wait for one another sets this, by `time.monotonic`, whenever any of
    #: them advances. Their `timeout_s` then counts from that time.
    progress_at = -math.inf

    @abc.abstractmethod
    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs | Coroutine[Any, Any, Outputs]:
        """Call the model, which may change or keep the inputs. The result may have more outputs than `outputs` names.

        Return a coroutine if, and only if, the method's signature says that it is async.
        """

    def stream(self, method: str, inputs: Tensors, options: dict[str, Any], source: Source) -> Chunks:
        """Return the generator of a call to `generate` or `stream`."""
        raise Unsupported(f"this runtime has no {method}")

    def create_executor(self, send: Callable[[ToFront], None], poll: Callable[[], None]) -> Executor | None:
        """Return a custom executor, if the model needs one. `poll` reads pending messages, such as cancellations."""
        return None

    def watch_execution(self, on_change: Callable[[Execution], None]) -> None:  # noqa: B027
        """Call the function, from any thread, if `description.execution` no longer holds, with what does."""

    def close(self) -> None:  # noqa: B027
        """Release the model."""


def with_default_outputs(description: Description, names: Sequence[str]) -> Description:
    """Return a description whose main method gives these outputs, in this order, to a request that names none."""
    main = description.main
    fields = {field.name: field for field in main.outputs}
    for name in names:
        if name not in fields:
            raise LoadError(f"outputs: the model has no output {show(name)}; {suggest(name, fields)}")
    outputs = tuple(replace(fields[name], optional=name not in names) for name in dict.fromkeys((*names, *fields)))
    return replace(description, signatures=description.signatures | {main.name: replace(main, outputs=outputs)})


def require_free_first_axis(fields: Iterable[Field]) -> None:
    for field in fields:
        if field.shape is not None and field.shape[:1] != (-1,):
            raise LoadError(f"max_batch_size needs a first axis of any size, and {field} has none")


def require(module: str, extra: str) -> ModuleType:
    """Import a package that an extra provides, or raise a `LoadError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise LoadError(f"{error.name} is not installed; {how_to_install(error.name or module, extra)}") from None
