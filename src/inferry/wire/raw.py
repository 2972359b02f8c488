"""The Open Inference Protocol's raw form of a tensor, which HTTP and gRPC share."""

import struct
from collections.abc import Container

import numpy as np

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.tensors import ITEM_SIZES, BadValue, Buffer, RawTensor, Shape, count_elements, numbers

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
