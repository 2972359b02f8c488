"""Tensors as Triton's Python models see them, and the names of their datatypes."""

import importlib
import sys
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from inferry.compat.triton.configuration import data_type_of
from inferry.compat.triton.python_backend import buffer_reuse
from inferry.compat.triton.python_backend.buffer_reuse import Snapshot
from inferry.compat.triton.python_backend.exception import TritonModelException
from inferry.compat.triton.python_backend.values import text
from inferry.core.tensors import (
    LARGE,
    STORAGE,
    STRING_LENGTH,
    Array,
    BadValue,
    RawTensor,
    bytes_of,
    datatype_of,
    elements,
    join_buffers,
    join_strings,
)

#: The datatypes in the order of Triton's numbers for them, which start at 1.
_DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES", "BF16"),
)
_BY_DTYPE = {dtype: datatype for datatype, dtype in STORAGE.items() if datatype != "BF16"}
_DLPACK_CPU_DEVICE = (1, 0)

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{data_type_of(datatype): dtype.type for dtype, datatype in _BY_DTYPE.items()},
    "TYPE_BOOL": bool,
    "TYPE_STRING": np.object_,
}


class Tensor:
    """A named array, always in CPU memory. Strings are an object array of `bytes`."""

    __slots__ = ("_array", "_datatype", "_name", "_snapshot")

    def __init__(self, name: str | bytes, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            if not isinstance(array, np.generic | list | tuple):
                raise TypeError(f"a Tensor is made of a NumPy array, not of a {type(array).__name__}")
            array = np.asarray(array)
        self._initialize(name, _BY_DTYPE.get(array.dtype) or _require_datatype(array), array)

    def _initialize(self, name: str | bytes, datatype: str, array: Array) -> None:
        self._name, self._datatype, self._array = text("name", name), datatype, array
        if not self._name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        self._snapshot = Snapshot(Tensor, self._name, array, to_raw(self)) if buffer_reuse.enabled else None

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        if self._datatype == "BF16":
            raise TritonModelException("tensor dtype is bf16 and cannot be converted to NumPy; use to_dlpack()")
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return _DATATYPES.index(self._datatype) + 1

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, *, stream: object = None, **_: object) -> Any:
        if self._datatype == "BYTES":
            raise TritonModelException("DLPack does not have support for string tensors.")
        array = self._array if self._array.flags.writeable else self._array.copy()
        if self._datatype != "BF16":
            return array.__dlpack__()
        torch = importlib.import_module("torch")  # NumPy has no bfloat16 type to export.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU_DEVICE

    @classmethod
    def from_dlpack(cls, name: str | bytes, source: Any) -> Self:
        """`source` is a capsule or any object with `__dlpack__`. A GPU tensor is copied, which needs PyTorch."""
        if isinstance(source, Tensor):
            return cls._create(name, source._datatype, source._array)
        try:
            if (torch := sys.modules.get("torch")) is None or isinstance(source, np.ndarray):
                exporter: Any = source if hasattr(source, "__dlpack__") else _Capsule(source)
                return cls(name, np.from_dlpack(exporter))
            value = (source if isinstance(source, torch.Tensor) else torch.from_dlpack(source)).detach().cpu()
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TritonModelException(f"cannot read {name!r} through DLPack: {error}") from None
        if value.dtype == torch.bfloat16:
            return cls._create(name, "BF16", value.view(torch.int16).numpy())
        return cls(name, value.numpy())

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._datatype}{self.shape()}>"

    @classmethod
    def _create(cls, name: str | bytes, datatype: str, array: Array) -> Self:
        tensor = cls.__new__(cls)
        tensor._initialize(name, datatype, array)
        return tensor


class _Capsule:
    """Gives a bare DLPack capsule the interface that `np.from_dlpack` requires."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU_DEVICE


def from_raw(name: str, raw: RawTensor) -> Tensor:
    """Return a tensor with its own copy of the data, which the model may change or keep."""
    tensor = Tensor.__new__(Tensor)
    tensor._name, tensor._datatype, data = name, raw.datatype, raw.data
    tensor._snapshot = None
    if raw.datatype == "BYTES":
        tensor._array = elements(data, raw.shape)
    else:
        buffer = bytearray(data) if len(data) < LARGE else join_buffers([data])
        tensor._array = np.ndarray(raw.shape, STORAGE[raw.datatype], buffer)
    return tensor


def to_raw(tensor: Tensor) -> RawTensor:
    array = tensor._array
    if tensor._datatype == "BYTES":
        return RawTensor("BYTES", array.shape, _strings(array))
    if array.dtype.byteorder == ">":
        array = array.astype(STORAGE[tensor._datatype])
    return RawTensor(tensor._datatype, array.shape, bytes_of(array))


def take_snapshots(owner: type, tensors: Iterable[Tensor]) -> dict[Tensor, Snapshot]:
    """Copy the values that tensors have as they join a response or a request, in case their buffers are reused."""
    snapshots = {}
    for tensor in tensors:
        values = values_to_send(tensor, None)
        if tensor._snapshot is not None and not tensor._snapshot.is_buffer_reused:
            tensor._snapshot = None  # The model may keep the tensor, and refill it for another response.
        snapshots[tensor] = Snapshot(owner, tensor._name, tensor._array, values)
    return snapshots


def values_to_send(tensor: Tensor, snapshot: Snapshot | None) -> RawTensor:
    """Return a copy of the values that the model cannot change. If the buffer was reused, that is the snapshot."""
    if snapshot is not None and snapshot.is_buffer_reused:
        return snapshot.values
    if tensor._snapshot is not None and tensor._snapshot.is_buffer_reused:
        return tensor._snapshot.values
    return to_raw(tensor)


def serialize_byte_tensor(input_tensor: Array) -> Any:
    """Prefix each element with its length, as in the wire format."""
    if input_tensor.dtype.kind not in "OS":
        raise TritonModelException("cannot serialize bytes tensor: invalid datatype")
    return join_strings(_strings(input_tensor)) if input_tensor.size else ()


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    items, position = [], 0
    while position < len(encoded_tensor):
        start = position + STRING_LENGTH.size
        position = start + STRING_LENGTH.unpack_from(encoded_tensor, position)[0]
        items.append(bytes(encoded_tensor[start:position]))
    return elements(items, (len(items),))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    if not 0 < data_type <= len(_DATATYPES):
        return None
    return TRITON_STRING_TO_NUMPY.get(data_type_of(_DATATYPES[data_type - 1]))


def numpy_to_triton_type(data_type: Any) -> int:
    return _DATATYPES.index(datatype_of(np.dtype(data_type))) + 1


def _require_datatype(array: Array) -> str:
    try:
        return datatype_of(array.dtype)
    except BadValue as error:
        raise TritonModelException(str(error)) from None


def _strings(array: Array) -> list[bytes]:
    return [
        item if type(item) is bytes else bytes(item) if isinstance(item, bytes) else str(item).encode()
        for item in array.ravel().tolist()
    ]
