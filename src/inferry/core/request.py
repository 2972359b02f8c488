"""The one form that every protocol turns a call into, and the one it reads back."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.core.errors import TooLarge
from inferry.core.request_context import RequestContext
from inferry.core.tensors import RawTensor, Shape

#: Request parameters that belong to the server or to a protocol, and so cannot name a model's option.
_CONTROLS = frozenset({"method", "timeout", "priority", "binary_data_output"})
#: Inferry's client sends this parameter. Tensors then carry notes of what the protocol has no place for.
EXACT = "inferry_exact"
#: Precedes the name of a forwarded header that would otherwise be read as a control. The model sees the bare name.
FORWARDED = "forwarded header:"
#: The controls that only choose the form of the answer on the wire. Clients send them with every request.
WIRE_CONTROLS = frozenset({"binary_data_output", EXACT})
#: The rank of work that yields to every caller who is waiting, and takes none of their room in a queue.
BACKGROUND = 2**62
MAX_NAMES = 2**16


def require_few_names(count: int) -> None:
    """Each input, output or parameter costs the front more than its text does."""
    if count > MAX_NAMES:
        raise TooLarge(f"expected at most {MAX_NAMES} inputs, outputs or parameters, got {count}")


def is_control(parameter: str) -> bool:
    return parameter in _CONTROLS or parameter.startswith(("sequence_", "triton_", "inferry_"))


class SharedMemoryRange(msgspec.Struct, frozen=True):
    """A part of a region of a client's shared memory."""

    region: str
    offset: int
    size: int


class TensorExtensions(msgspec.Struct, frozen=True):
    """What a request asks of its protocol, by tensor. That sees to it before and after the engine."""

    #: The inputs that are in shared memory, each with its datatype and shape.
    inputs: dict[str, tuple[str, Shape, SharedMemoryRange]] = {}
    outputs: dict[str, SharedMemoryRange] = {}
    #: The outputs that are wanted as that many of their highest classes.
    classes: dict[str, int] = {}


class Request(msgspec.Struct, gc=False):
    """A call as it came, not yet checked against a signature."""

    inputs: dict[str, RawTensor]
    #: The model's options and the server's controls, by name. Requests may share one.
    parameters: Mapping[str, Any] | None = None
    #: The outputs wanted, in order. None named means the model's default ones.
    outputs: tuple[str, ...] = ()
    #: The caller's own name for this request.
    id: str = ""
    #: When the caller stops waiting, on the clock of `time.monotonic`.
    deadline: float | None = None
    #: On the wire. A tensor that was read in place keeps all of that in memory, padding and all.
    size: int = 0
    #: The lower goes first in a queue.
    rank: int = 0
    tensor_extensions: TensorExtensions | None = None
    context: RequestContext | None = None
    #: For rows that came as a file, an array with each row's line, by which an error names the row.
    lines: Any = None
    #: The version that the client has asked for by its number, if it has.
    version: str = ""


class Response(msgspec.Struct, gc=False):
    """One answer. A call is read as a stream of them, and a plain call is a stream of one."""

    model: str
    version: str
    id: str
    outputs: dict[str, RawTensor]
    parameters: dict[str, Any] | None = None
    #: Whether the model has said that it is the last of its stream.
    last: bool = False
    #: The outputs whose bytes have been put in shared memory, and so are not sent.
    placed: dict[str, SharedMemoryRange] | None = None
