"""The internal request and response, which every protocol translates to and from."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.core.errors import TooLarge
from inferry.core.request_context import RequestContext
from inferry.core.tensors import RawTensor, Shape

#: Request parameters that belong to the server or to a protocol, and so cannot name a model's option.
_CONTROLS = frozenset({"method", "timeout", "priority", "binary_data_output"})
#: Inferry's client sends this parameter. Tensors then carry annotations that the protocol has no fields for.
EXACT = "inferry_exact"
#: This prefix marks a forwarded header that would otherwise be read as a control. The model sees the bare name.
FORWARDED = "forwarded header:"
#: The controls that only choose the wire format of the response. Clients send them with every request.
WIRE_CONTROLS = frozenset({"binary_data_output", EXACT})
#: The rank of background work, which yields to all waiting clients and takes none of their room in a queue.
BACKGROUND = 2**62
MAX_NAMES = 2**16


def check_name_count(count: int) -> None:
    """Limit the inputs, outputs or parameters, since each costs the front more than its size suggests."""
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
    """Per-tensor Triton extensions (shared memory, top-k classes). The protocol layer applies them."""

    #: The inputs that are in shared memory, each with its datatype and shape.
    inputs: dict[str, tuple[str, Shape, SharedMemoryRange]] = {}
    outputs: dict[str, SharedMemoryRange] = {}
    #: For each output that is requested as a classification, the number of top classes.
    classes: dict[str, int] = {}


class TensorParameters(msgspec.Struct, frozen=True):
    """By the name of an input or a requested output, its parameters that the protocol itself does not define."""

    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]


NO_TENSOR_PARAMETERS = TensorParameters({}, {})


class Request(msgspec.Struct, gc=False):
    """An inference request as it arrived, not yet validated against a signature."""

    #: A small request from the network has `Columns`.
    inputs: Mapping[str, RawTensor]
    #: The model's options and the server's controls, by name. Several requests may share one mapping.
    parameters: Mapping[str, Any] | None = None
    #: The requested outputs, in order. If there are none, the model's default outputs are returned.
    outputs: tuple[str, ...] = ()
    #: The id that the client has given this request.
    id: str = ""
    #: When the client stops waiting, on the clock of `time.monotonic`.
    deadline: float | None = None
    #: The size on the wire. A tensor that was read in place keeps all of those bytes in memory, including padding.
    size: int = 0
    #: A request with a lower rank goes first in a queue.
    rank: int = 0
    tensor_extensions: TensorExtensions | None = None
    context: RequestContext | None = None
    #: If the rows came as a file, an array of their line numbers, which error messages use.
    lines: Any = None
    #: Whether a JSON body has given whole tensors in place of rows, and so expects whole tensors in its response.
    is_columnar: bool = False
    #: The version number that the client has requested, if any.
    version: str = ""
    #: This is set if a tensor has such parameters, or the request has a `content_type`. Middleware applies them.
    tensor_parameters: TensorParameters | None = None


class Response(msgspec.Struct, gc=False):
    """One response of a model. A streaming call has any number of responses, and a plain call has one."""

    model: str
    version: str
    id: str
    outputs: dict[str, RawTensor]
    parameters: dict[str, Any] | None = None
    #: Whether the model has marked this response as the last of its stream.
    last: bool = False
    #: The outputs whose bytes have been put in shared memory, and so are not sent.
    placed: dict[str, SharedMemoryRange] | None = None
    #: By output, the parameters that middleware has added.
    output_parameters: dict[str, dict[str, Any]] | None = None
