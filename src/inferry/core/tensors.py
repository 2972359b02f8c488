"""The server's internal form of tensors.

A `RawTensor` holds its elements in wire form, so the front can validate, queue and forward a tensor without
building an array, and a batch is joined and split by slicing bytes.
"""

import functools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import show, suggest

Array: TypeAlias = NDArray[Any]
Buffer: TypeAlias = bytes | bytearray | memoryview
Shape: TypeAlias = tuple[int, ...]
Content: TypeAlias = Literal["", "text", "bytes", "json", "image", "audio", "video"]

#: The storage of each fixed-size datatype. NumPy has no bfloat16, so BF16 is stored as its bits.
STORAGE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype("<u2"),
}
ITEM_SIZES = {datatype: dtype.itemsize for datatype, dtype in STORAGE.items()}
FLOATS = frozenset({"FP16", "FP32", "FP64", "BF16"})
DATATYPES = (*STORAGE, "BYTES")
_BY_DTYPE = {dtype: datatype for datatype, dtype in STORAGE.items() if datatype != "BF16"}

STRING_LENGTH = struct.Struct("<I")
_DATA, _MISSING = attrgetter("data"), attrgetter("missing")

#: From this size NumPy uses huge pages, which are several times cheaper to allocate than the pages of `bytes`.
LARGE = 4 * 1024 * 1024
_MIN_PACKED_BYTES = 64 * 1024
MAX_RANK = 32
MAX_ELEMENTS = 2**31 - 1
#: Each BYTES element is a Python object, which costs far more than its four bytes on the wire.
MAX_BYTES_ELEMENTS = 2**21
#: This limit is needed because an empty tensor costs its sender nothing, however many rows it claims.
MAX_EMPTY_ROWS = 2**16


class BadValue(ValueError):
    """Values do not fit a datatype or a shape. The code that catches this error decides whose fault it is."""


class RawTensor(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A tensor in wire form. It is treated as immutable, because a retry must see what the first attempt saw."""

    datatype: str
    shape: Shape
    #: A `Buffer` of little-endian, row-major elements; for BYTES, a flat list of `bytes`, or `PackedStrings`.
    data: Any
    #: What BYTES elements are known to hold. Encoders use it to give text, bytes or real JSON.
    content: Content = ""
    #: Flat indices of the elements that have no value. Floats use NaN and never need it.
    missing: Sequence[int] = ()


class PackedStrings(Sequence[bytes]):
    """The elements of a large BYTES tensor as one buffer of MessagePack, which is decoded only if one is read.

    The front passes such a tensor on without making, or later freeing, millions of objects.
    """

    def __init__(self, encoded: Buffer, length: int) -> None:
        self.encoded = encoded
        self._length = length

    @functools.cached_property
    def _elements(self) -> list[bytes]:
        return msgspec.msgpack.decode(self.encoded, type=list[bytes])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._elements)

    def __getitem__(self, index: Any) -> Any:
        return self._elements[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedStrings, (self.encoded, self._length)


def packed(tensor: RawTensor) -> RawTensor:
    """Return the tensor, with its strings packed if they are many or long."""
    if tensor.datatype != "BYTES" or type(tensor.data) is PackedStrings or byte_size(tensor) < _MIN_PACKED_BYTES:
        return tensor
    strings = PackedStrings(msgspec.msgpack.encode(tensor.data), len(tensor.data))
    return RawTensor("BYTES", tensor.shape, strings, tensor.content, tensor.missing)


def for_msgpack(data: Any) -> Any:
    """Return a tensor's data in a form that msgspec can encode."""
    return msgspec.Raw(data.encoded) if type(data) is PackedStrings else data


@functools.lru_cache(maxsize=256)
def count_elements(datatype: str, shape: Shape) -> int:
    """Validate a client's datatype and shape before anything is allocated, and return the number of elements."""
    if datatype not in ITEM_SIZES and datatype != "BYTES":
        raise BadValue(f"unknown datatype {show(datatype)}; {suggest(datatype, DATATYPES)}")
    if len(shape) > MAX_RANK:
        raise BadValue(f"expected at most {MAX_RANK} dimensions, got {len(shape)}")
    if shape and min(shape) < 0:
        raise BadValue(f"expected no negative dimension, got shape {list(shape)}")
    count = math.prod(shape)
    limit = MAX_BYTES_ELEMENTS if datatype == "BYTES" else MAX_ELEMENTS
    if (count or math.prod(filter(None, shape))) > limit:
        raise BadValue(f"expected at most {limit} elements, got shape {list(shape)}")
    if not count and math.prod(shape[: shape.index(0)]) > MAX_EMPTY_ROWS:
        raise BadValue(f"expected at most {MAX_EMPTY_ROWS} empty rows, got shape {list(shape)}")
    return count


def from_bytes(datatype: str, shape: Shape, data: Buffer) -> RawTensor:
    """Read the Open Inference Protocol's raw form, where each string follows its length. Numbers are not copied."""
    count = count_elements(datatype, shape)
    if datatype == "BYTES":
        return RawTensor(datatype, shape, split_strings(data, count))
    if len(data) != count * ITEM_SIZES[datatype]:
        expected = f"{count * ITEM_SIZES[datatype]} bytes for {datatype}{list(shape)}"
        raise BadValue(f"input byte size mismatch: expected {expected}, got {len(data)}")
    if datatype == "BOOL" and (largest := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise BadValue(f"expected each BOOL as the byte 0 or 1, got {largest}")
    return RawTensor(datatype, shape, data)


def join_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join([STRING_LENGTH.pack(len(string)) + string for string in strings])


def split_strings(data: Buffer, count: int) -> list[bytes]:
    strings = []
    position, end = 0, len(data)
    for index in range(count):
        start = position + STRING_LENGTH.size
        if start > end or (position := start + STRING_LENGTH.unpack_from(data, position)[0]) > end:
            raise BadValue(f"input byte size mismatch: expected {count} strings, but the bytes end in string {index}")
        strings.append(bytes(data[start:position]))
    if position != end:
        raise BadValue(f"input byte size mismatch: expected {count} strings, got {end - position} more bytes")
    return strings


def datatype_of(dtype: np.dtype[Any]) -> str:
    if datatype := _BY_DTYPE.get(dtype):
        return datatype
    if dtype.kind in "OSUT":
        return "BYTES"
    if dtype.name == "bfloat16":
        return "BF16"
    if datatype := _BY_DTYPE.get(dtype.newbyteorder("<")):
        return datatype
    raise BadValue(f"no tensor datatype holds {dtype}")


def byte_size(tensor: RawTensor) -> int:
    """Estimate how much memory the elements take."""
    if tensor.datatype == "BYTES":
        data = tensor.data
        return (len(data.encoded) if type(data) is PackedStrings else sum(map(len, data))) + 40 * len(data)
    return len(tensor.data)


def join_buffers(pieces: Sequence[Buffer]) -> bytearray | memoryview:
    """Concatenate the pieces into new, writable memory."""
    if sum(map(len, pieces)) < LARGE:
        return bytearray().join(pieces)
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data


def bytes_of(array: Array) -> Buffer:
    """Copy an array's bytes, in row-major order."""
    return array.tobytes() if array.nbytes < LARGE else np.array(array, order="C").reshape(-1).view(np.uint8).data


def copied(tensor: RawTensor) -> RawTensor:
    """Copy a tensor into new, writable memory."""
    data = list(tensor.data) if tensor.datatype == "BYTES" else join_buffers([tensor.data])
    return RawTensor(tensor.datatype, tensor.shape, data, tensor.content, tensor.missing)


def concatenate(parts: Sequence[RawTensor]) -> RawTensor:
    """Join tensors of one datatype and trailing shape along axis 0, into new, writable memory."""
    first = parts[0]
    shape = first.shape
    if len(parts) > 1:
        shape = (sum([part.shape[0] for part in parts]), *shape[1:])
    pieces = list(map(_DATA, parts))
    data = list(chain.from_iterable(pieces)) if first.datatype == "BYTES" else join_buffers(pieces)
    missing: list[int] = []
    if any(map(_MISSING, parts)):
        offset = 0
        for part in parts:
            missing += [offset + index for index in part.missing]
            offset += math.prod(part.shape)
    return RawTensor(first.datatype, shape, data, first.content, missing or ())


def split(tensor: RawTensor, counts: Sequence[int]) -> list[RawTensor]:
    """Cut a tensor along axis 0 into parts of `counts` rows, which share its memory."""
    datatype, content, trailing = tensor.datatype, tensor.content, tensor.shape[1:]
    width = math.prod(trailing)
    stride = width * ITEM_SIZES.get(datatype, 1)
    data = tensor.data if datatype == "BYTES" else memoryview(tensor.data)
    ends = list(accumulate(counts))
    parts = [
        RawTensor(datatype, (count, *trailing), data[(end - count) * stride : end * stride], content)
        for count, end in zip(counts, ends, strict=True)
    ]
    for part, end in zip(parts, ends, strict=True) if tensor.missing else ():
        low, high = (end - part.shape[0]) * width, end * width
        part.missing = [index - low for index in tensor.missing if low <= index < high] or ()
    return parts


def split_all(tensors: dict[str, RawTensor], counts: Sequence[int]) -> list[dict[str, RawTensor]]:
    """Cut each tensor as `split` does, and return the parts by request. A single request's tensors need no rows."""
    if len(counts) == 1:
        return [tensors]
    requests: list[dict[str, RawTensor]] = [{} for _ in counts]
    for name, tensor in tensors.items():
        for own, part in zip(requests, split(tensor, counts), strict=True):
            own[name] = part
    return requests


def take_rows(tensor: RawTensor, rows: Array) -> RawTensor:
    """Copy the rows at these indices."""
    shape = (len(rows), *tensor.shape[1:])
    flat = np.arange(math.prod(tensor.shape)).reshape(tensor.shape)[rows].ravel()
    if tensor.datatype == "BYTES":
        data: Any = [tensor.data[index] for index in flat.tolist()]
    else:
        data = np.frombuffer(tensor.data, STORAGE[tensor.datatype])[flat].tobytes()
    missing = np.flatnonzero(np.isin(flat, tensor.missing)).tolist()
    return RawTensor(tensor.datatype, shape, data, tensor.content, missing or ())


def elements(values: Sequence[Any], shape: Shape) -> Array:
    """Return an object array of exactly these elements, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values)).reshape(shape)


def numbers(tensor: RawTensor) -> Array:
    """Return the flat values of a tensor that is not BYTES. BF16 is widened to float32, which is exact."""
    stored = np.frombuffer(tensor.data, STORAGE[tensor.datatype])
    return (stored.astype("<u4") << 16).view("<f4") if tensor.datatype == "BF16" else stored


def to_array(tensor: RawTensor) -> Array:
    """Return an array that shares the tensor's memory. BYTES become an object array of `bytes`."""
    if tensor.datatype == "BYTES":
        return elements(tensor.data, tensor.shape)
    dtype = _bfloat16() if tensor.datatype == "BF16" else STORAGE[tensor.datatype]
    return np.ndarray(tensor.shape, dtype, tensor.data)


def _bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise BadValue("BF16 arrays need one more package: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
