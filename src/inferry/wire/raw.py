"""The Open Inference Protocol's raw form of a tensor, which HTTP and gRPC share."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import SharedMemoryRange, TensorExtensions
from inferry.core.tensors import (
    FLOATS,
    MAX_BYTES_ELEMENTS,
    BadValue,
    Buffer,
    Content,
    RawTensor,
    Shape,
    count_elements,
    join_strings,
    numbers,
)

#: The notes that tensors carry where `core.request.EXACT` asks for them.
MISSING = "inferry_missing"
_CONTENT = "inferry_content"


def encode(name: str, tensor: RawTensor) -> tuple[str, Buffer]:
    """The datatype to send, and the bytes.

    The raw form has no null. Missing text is empty, and whole numbers with gaps become FP64 with NaN.
    """
    if tensor.datatype == "BYTES":
        return "BYTES", join_strings(tensor.data)
    if not tensor.missing:
        return tensor.datatype, tensor.data
    floats = numbers(tensor).astype("<f8")
    if np.abs(floats).max() >= 2**53:
        raise InvalidInput(f"output {show(name)} has gaps and large integers, which only JSON can carry together")
    floats[list(tensor.missing)] = np.nan
    return "FP64", floats.tobytes()


def encode_noted(name: str, tensor: RawTensor, *, exact: bool) -> tuple[str, Buffer, dict[str, str]]:
    """`encode`, and the tensor's notes if they are wanted."""
    if not exact or not (tensor.missing or tensor.content):
        return (*encode(name, tensor), {})
    notes = {_CONTENT: tensor.content, MISSING: ",".join(map(str, tensor.missing))}
    return (*encode(name, replace(tensor, missing=())), {key: note for key, note in notes.items() if note})


def read_notes(tensor: RawTensor, parameters: Mapping[str, Any]) -> RawTensor:
    """For a client. A server takes nobody's word for what bytes hold, and so reads only `with_gaps`."""
    if tensor.datatype == "BYTES" and parameters.get(_CONTENT) in get_args(Content):
        tensor.content = parameters[_CONTENT]
    return with_gaps(tensor, parameters[MISSING]) if MISSING in parameters else tensor


def with_gaps(tensor: RawTensor, note: object) -> RawTensor:
    count = math.prod(tensor.shape)
    if isinstance(note, str) and tensor.datatype not in FLOATS and note.count(",") < min(count, MAX_BYTES_ELEMENTS):
        with contextlib.suppress(ValueError):
            missing = sorted(set(map(int, note.split(","))))
            if missing[0] >= 0 and missing[-1] < count:
                return replace(tensor, missing=missing)
    raise BadValue(f"expected {MISSING} to list elements of a tensor that is not floats, got {show(note)}")


def with_byte_options(inputs: dict[str, RawTensor], parameters: dict[str, Any]) -> dict[str, RawTensor]:
    """A parameter cannot be bytes, so such options move out of `parameters` and go as inputs."""
    moved = [name for name, value in parameters.items() if isinstance(value, bytes)]
    return inputs | {name: RawTensor("BYTES", (1,), [parameters.pop(name)]) for name in moved} if moved else inputs


def check_count(tensor: RawTensor, count: int) -> None:
    if count != count_elements(tensor.datatype, tensor.shape):
        raise BadValue(f"{count} values for shape {list(tensor.shape)}")


def unreadable(cause: object) -> Error:
    return Error(f"the server's answer breaks the protocol: {cause}")


def window(role: str, name: str, parameters: Mapping[str, Any]) -> SharedMemoryRange | None:
    """Where in shared memory a tensor is, or is to go, if its parameters say so."""
    if "shared_memory_region" not in parameters:
        return None
    region, size = parameters["shared_memory_region"], parameters.get("shared_memory_byte_size")
    offset = parameters.get("shared_memory_offset", 0)
    if type(region) is not str or type(size) is not int or type(offset) is not int or min(size, offset) < 0:
        raise InvalidInput(
            f"{role} {show(name)}: expected a shared_memory_region's name, with a byte size and an offset that are "
            "not negative"
        )
    return SharedMemoryRange(region, offset, size)


def asides(
    inputs: dict[str, tuple[str, Shape, SharedMemoryRange]], outputs: Iterable[tuple[str, Mapping[str, Any]]]
) -> TensorExtensions | None:
    """`inputs` are those in shared memory, and `outputs` each requested one's parameters."""
    found = TensorExtensions(inputs, {}, {})
    for name, parameters in outputs:
        if (place := window("output", name, parameters)) is not None:
            found.outputs[name] = place
        if type(count := parameters.get("classification", 0)) is not int or count < 0 or (count and place):
            raise InvalidInput(
                f"output {show(name)}: classification is a number of classes, and cannot go to shared memory"
            )
        if count:
            found.classes[name] = count
    return found if found.inputs or found.outputs or found.classes else None
