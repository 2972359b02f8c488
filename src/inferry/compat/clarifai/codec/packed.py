"""The format in which Inferry's own hub and runner exchange tensors: MessagePack in the bytes of a `Data` message.

A runner offers the format by sending its description beside the signatures. Other hubs ignore the offer, and other
runners are never sent packed requests.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from inferry.core.errors import InvalidInput
from inferry.core.tensors import BadValue, Content, RawTensor, count_elements, for_msgpack, from_bytes

_T = TypeVar("_T")
#: The method name of a packed request. The number is the format's version, which a hub and a runner must share.
PACKED = "_INFERRY_1"


class _Tensor(msgspec.Struct, array_like=True):
    """A packed `RawTensor`."""

    datatype: str
    shape: tuple[int, ...]
    data: bytes | list[bytes]
    content: Content
    missing: list[int]


class _Packet(msgspec.Struct):
    """A packed request or response."""

    tensors: dict[str, _Tensor]
    parameters: dict[str, Any] | None
    outputs: tuple[str, ...]


def pack(
    tensors: Mapping[str, RawTensor], parameters: dict[str, Any] | None = None, outputs: tuple[str, ...] = ()
) -> bytes:
    listed = {
        name: (each.datatype, each.shape, for_msgpack(each.data), each.content, each.missing)
        for name, each in tensors.items()
    }
    return msgspec.msgpack.encode({"tensors": listed, "parameters": parameters, "outputs": outputs})


def unpack(data: bytes) -> tuple[dict[str, RawTensor], dict[str, Any] | None, tuple[str, ...]]:
    packet = decode(data, _Packet)
    try:
        return {name: _validate(each) for name, each in packet.tensors.items()}, packet.parameters, packet.outputs
    except BadValue as error:
        raise InvalidInput(f"a packed tensor is malformed: {error}") from None


def decode(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"a packed message is malformed: {str(error)[:200]}") from None


def _validate(tensor: _Tensor) -> RawTensor:
    count, is_bytes = count_elements(tensor.datatype, tensor.shape), tensor.datatype == "BYTES"
    if (
        isinstance(tensor.data, list) != is_bytes
        or (is_bytes and len(tensor.data) != count)
        or not all(0 <= index < count for index in tensor.missing)
    ):
        raise BadValue("its elements do not fit its shape")
    if isinstance(tensor.data, bytes):
        from_bytes(tensor.datatype, tensor.shape, tensor.data)
    return RawTensor(tensor.datatype, tensor.shape, tensor.data, tensor.content, tensor.missing or ())
