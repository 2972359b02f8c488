"""The Open Inference Protocol's raw form of a tensor, which HTTP and gRPC share."""

import contextlib
import math
import struct
from collections.abc import Container, Mapping
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, Unsupported, show
from inferry.core.tensors import (
    FLOATS,
    ITEM_SIZES,
    MAX_BYTES_ELEMENTS,
    BadValue,
    Buffer,
    Content,
    RawTensor,
    Shape,
    count_elements,
    numbers,
)

#: Inferry's client sends this parameter. Tensors then carry notes of what the protocol has no place for.
EXACT = "inferry_exact"
MISSING = "inferry_missing"
_CONTENT = "inferry_content"
_LENGTH = struct.Struct("<I")


def decode(datatype: str, shape: Shape, data: Buffer) -> RawTensor:
    """Numbers stay where they are."""
    count = count_elements(datatype, shape)
    if datatype == "BYTES":
        return RawTensor(datatype, shape, _decode_strings(data, count))
    if len(data) != count * ITEM_SIZES[datatype]:
        expected = f"{count * ITEM_SIZES[datatype]} bytes for {datatype}{list(shape)}"
        raise BadValue(f"input byte size mismatch: expected {expected}, got {len(data)}")
    if datatype == "BOOL" and (largest := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise BadValue(f"expected each BOOL as the byte 0 or 1, got {largest}")
    return RawTensor(datatype, shape, data)


def encode(name: str, tensor: RawTensor) -> tuple[str, Buffer]:
    """The datatype to send, and the bytes.

    The raw form has no null. Missing text is empty, and whole numbers with gaps become FP64 with NaN.
    """
    if tensor.datatype == "BYTES":
        return "BYTES", b"".join([_LENGTH.pack(len(element)) + element for element in tensor.data])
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


def refuse_extensions(role: str, name: str, parameters: Container[str]) -> None:
    """To ignore these would give the caller something other than what it asked for."""
    for parameter in ("shared_memory_region", "classification"):
        if parameter in parameters:
            raise Unsupported(f"{role} {show(name)}: the parameter {parameter!r} is not supported")


def _decode_strings(data: Buffer, count: int) -> list[bytes]:
    strings = []
    position, end = 0, len(data)
    for index in range(count):
        start = position + _LENGTH.size
        if start > end or (position := start + _LENGTH.unpack_from(data, position)[0]) > end:
            raise BadValue(f"input byte size mismatch: expected {count} strings, but the bytes end in string {index}")
        strings.append(bytes(data[start:position]))
    if position != end:
        raise BadValue(f"input byte size mismatch: expected {count} strings, got {end - position} more bytes")
    return strings
