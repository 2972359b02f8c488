"""Between Inferry's own hub and runner, requests keep their tensors: MessagePack, in a `Data`'s bytes.

A runner offers that by sending its description beside the signatures. Other hubs pass over it, and other runners are
never sent any.
"""

from typing import Any, TypeVar

import msgspec

from inferry.core.errors import InvalidInput
from inferry.core.tensors import BadValue, Content, RawTensor, count_elements, for_msgpack, from_bytes

_T = TypeVar("_T")
#: As the method's name. Its number is that of the form, which a hub and a runner must share.
PACKED = "_INFERRY_1"


class _Tensor(msgspec.Struct, array_like=True):
    datatype: str
    shape: tuple[int, ...]
    data: bytes | list[bytes]
    content: Content
    missing: list[int]


class _Packet(msgspec.Struct):
    tensors: dict[str, _Tensor]
    parameters: dict[str, Any] | None
    outputs: tuple[str, ...]


def pack(
    tensors: dict[str, RawTensor], parameters: dict[str, Any] | None = None, outputs: tuple[str, ...] = ()
) -> bytes:
    listed = {
        name: (each.datatype, each.shape, for_msgpack(each.data), each.content, each.missing)
        for name, each in tensors.items()
    }
    return msgspec.msgpack.encode({"tensors": listed, "parameters": parameters, "outputs": outputs})


def unpack(data: bytes) -> tuple[dict[str, RawTensor], dict[str, Any] | None, tuple[str, ...]]:
    packet = decode(data, _Packet)
    try:
        return {name: _checked(each) for name, each in packet.tensors.items()}, packet.parameters, packet.outputs
    except BadValue as error:
        raise InvalidInput(f"a packed tensor is malformed: {error}") from None


def decode(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"a packed message is malformed: {str(error)[:200]}") from None


def _checked(tensor: _Tensor) -> RawTensor:
    count, strings = count_elements(tensor.datatype, tensor.shape), tensor.datatype == "BYTES"
    if (
        isinstance(tensor.data, list) != strings
        or (strings and len(tensor.data) != count)
        or not all(0 <= index < count for index in tensor.missing)
    ):
        raise BadValue("its elements do not fit its shape")
    if isinstance(tensor.data, bytes):
        from_bytes(tensor.datatype, tensor.shape, tensor.data)
    return RawTensor(tensor.datatype, tensor.shape, tensor.data, tensor.content, tensor.missing or ())
