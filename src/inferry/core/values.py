"""Converts Python values and arrays to tensors and back.

Every protocol, the model handle and a model's results convert here, under one rule: a value is never
wrapped, truncated or guessed. Floats may be rounded to a narrower float, but may not overflow it.
"""

import base64
import contextlib
import functools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from inferry.core.errors import show
from inferry.core.tensors import (
    FLOATS,
    MAX_RANK,
    STORAGE,
    Array,
    BadValue,
    RawTensor,
    Shape,
    bytes_of,
    count_elements,
    datatype_of,
    numbers,
)

_PACK_CODES = {
    **{"BOOL": "?", "FP16": "e", "FP32": "f", "FP64": "d"},
    **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q"},
    **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q"},
}
#: A memoryview converts these datatypes to a list faster than NumPy, but only in the machine's own byte order.
_VIEW_CODES: dict[str, Any] = {
    datatype: code for datatype, code in _PACK_CODES.items() if code != "e" and sys.byteorder == "little"
}
#: The Python types that `struct` packs into each datatype without changing their meaning.
_PACKABLE: dict[str, set[type]] = {
    datatype: {bool} if datatype == "BOOL" else {int, float} if datatype in FLOATS else {int}
    for datatype in _PACK_CODES
}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_flat(values: Sequence[Any], datatype: str, shape: Shape) -> RawTensor:
    """Make a tensor of flat Python values. `None` is NaN in a float, and otherwise a missing element."""
    if datatype == "BYTES":
        return _from_strings(values, shape)
    if datatype == "BF16":
        floats = [_validate_number(value, datatype, index) for index, value in enumerate(values)]
        return cast(from_flat(floats, "FP32", shape), datatype)
    pack = packer(datatype, len(values))
    try:
        if _PACKABLE[datatype].issuperset(map(type, values)):
            return RawTensor(datatype, shape, pack(*values))
        if {*map(type, values)} - _PACKABLE[datatype] == {type(None)}:
            return _with_missing(values, datatype, shape)
    except (struct.error, OverflowError):
        pass  # The slow path below names the element in its error.
    checked = [_validate_number(value, datatype, index) for index, value in enumerate(values)]
    missing = [] if datatype in FLOATS else [i for i, value in enumerate(values) if value is None]
    return RawTensor(datatype, shape, pack(*checked), missing=missing or ())


def _with_missing(values: Sequence[Any], datatype: str, shape: Shape) -> RawTensor:
    missing = [index for index, value in enumerate(values) if value is None]
    filled = list(values)
    for index in missing:
        filled[index] = math.nan if datatype in FLOATS else 0
    data = packer(datatype, len(values))(*filled)
    return RawTensor(datatype, shape, data, missing=() if datatype in FLOATS else missing)


def from_nested(value: Any, datatype: str | None = None) -> RawTensor:
    """Make a tensor of an array, of nested lists or of one value. Without a datatype, one is inferred."""
    if isinstance(value, (np.ndarray, np.generic)):
        return from_array(np.asarray(value), datatype)
    if hasattr(value, "detach") and str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such dtype.
        return from_nested(value.float(), datatype or "BF16")
    if hasattr(value, "__array__"):  # This covers a Series and a PyTorch tensor.
        return from_array(np.asarray(value.detach().cpu() if hasattr(value, "detach") else value), datatype)
    values, shape = flatten(value)
    datatype = datatype or _infer_datatype(values)
    count_elements(datatype, shape)
    return from_flat(values, datatype, shape)


def from_array(array: Array, datatype: str | None = None) -> RawTensor:
    """Copy an array into a tensor, converting it to `datatype` if one is given."""
    if datatype and datatype != "BF16" and array.dtype is STORAGE.get(datatype):
        return RawTensor(datatype, array.shape, bytes_of(array))
    source_type = datatype_of(array.dtype)
    if source_type == "BYTES":
        values = array.ravel().tolist()
        return from_flat(values, datatype or (_infer_datatype(values) if values else source_type), array.shape)
    stored = array if source_type == "BF16" else array.astype(STORAGE[source_type], copy=False)
    return cast(RawTensor(source_type, array.shape, bytes_of(stored)), datatype or source_type)


def from_json_values(values: Sequence[Any]) -> RawTensor:
    """Make a tensor with the JSON text of one value per row."""
    try:
        texts = [_JSON.encode(value) for value in values]
    except (TypeError, ValueError, RecursionError) as error:
        raise BadValue(f"cannot be written as JSON: {error}") from None
    return RawTensor("BYTES", (len(texts),), texts, "json")


def from_base64(text: bytes) -> bytes:
    """Decode base64, which may have line breaks, be URL-safe or lack padding. Raise `binascii.Error` if invalid."""
    letters = text.translate(_URL_SAFE, b" \t\r\n")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def cast(tensor: RawTensor, datatype: str) -> RawTensor:
    """Convert a tensor to another datatype. NaN becomes a missing element if that datatype has no NaN."""
    if tensor.datatype == datatype:
        return tensor
    kinds = (tensor.datatype, datatype)
    if "BYTES" in kinds or "BOOL" in kinds or datatype not in FLOATS:
        if tensor.datatype == "BYTES" and len(tensor.missing) < len(tensor.data):
            raise BadValue(f"expected {datatype}, got BYTES")
        values = [None if value != value else value for value in to_flat(tensor)]
        return from_flat(values, datatype, tensor.shape)
    source = numbers(tensor)
    with np.errstate(over="ignore", invalid="ignore"):
        floats = source.astype("<f4" if datatype == "BF16" else STORAGE[datatype])
    floats[list(tensor.missing)] = math.nan
    result = RawTensor(datatype, tensor.shape, (_bf16_bits(floats) if datatype == "BF16" else floats).tobytes())
    overflowed = np.flatnonzero(np.isinf(numbers(result)) & np.isfinite(source))
    if overflowed.size:
        raise _out_of_range(source[overflowed[0]].item(), datatype, int(overflowed[0]))
    return result


def to_flat(tensor: RawTensor) -> list[Any]:
    """Return the elements as Python values: numbers, `bytes`, and `None` for a missing element."""
    datatype = tensor.datatype
    values: list[Any]
    if datatype in _VIEW_CODES and len(tensor.data):
        view: Any = memoryview(tensor.data)
        values = view.cast(_VIEW_CODES[datatype]).tolist()
    else:
        values = list(tensor.data) if datatype == "BYTES" else numbers(tensor).tolist()
    for index in tensor.missing:
        values[index] = None
    return values


def to_texts(tensor: RawTensor) -> list[Any]:
    """Return the elements of a BYTES tensor as `str`, with `None` for a missing element."""
    values = to_flat(tensor)
    for index, value in enumerate(values):
        try:
            values[index] = value if value is None else value.decode()
        except UnicodeDecodeError:
            raise BadValue(f"expected UTF-8 text, got {show(value)} at element {index}") from None
    return values


def is_frame(value: object) -> bool:
    return any(isinstance(value, sys.modules[name].DataFrame) for name in ("pandas", "polars") if name in sys.modules)


def frame_columns(frame: Any) -> dict[str, Any]:
    """Return a DataFrame's columns as arrays, or as lists with `None` if no datatype fits. Dates become ISO text."""
    if hasattr(frame, "get_columns"):
        return {series.name: _polars_cells(series) for series in frame.get_columns()}
    columns = {}
    for label, series in frame.items():
        if str(label) in columns:
            raise BadValue(f"expected columns with different names, got {show(label)} twice")
        if isinstance(series.dtype, np.dtype) and series.dtype.kind not in "OMm":
            columns[str(label)] = series.to_numpy()
        else:
            cells = series.astype(object).where(series.notna(), None).tolist()
            dated = any(hasattr(kind, "isoformat") for kind in set(map(type, cells)))
            columns[str(label)] = [_iso(cell) for cell in cells] if dated else cells
    return columns


def _polars_cells(series: Any) -> Any:
    dtype = series.dtype
    if dtype.is_float() or ((dtype.is_integer() or str(dtype) == "Boolean") and not series.null_count()):
        return series.to_numpy()
    return list(map(_iso, series.to_list())) if dtype.is_temporal() else series.to_list()


def flatten(value: Any) -> tuple[list[Any], Shape]:
    """Return the leaves and the shape of evenly nested lists."""
    level = [value]
    shape: list[int] = []
    while level and _is_nested(level[0]):
        if len(shape) == MAX_RANK:
            raise BadValue(f"expected lists nested at most {MAX_RANK} deep")
        size = len(level[0])
        for item in level:
            if not (type(item) is list or _is_nested(item)) or len(item) != size:
                found = f"a list of {len(item)}" if _is_nested(item) else show(item)
                raise BadValue(f"expected lists of equal length, got a list of {size} and then {found}")
        shape.append(size)
        level = list(chain.from_iterable(level))
    return level, tuple(shape)


def _is_nested(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


@functools.lru_cache(maxsize=256)
def packer(datatype: str, count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{_PACK_CODES[datatype]}").pack


def _iso(cell: Any) -> Any:
    return cell.isoformat() if hasattr(cell, "isoformat") else cell


def _infer_datatype(values: Sequence[Any]) -> str:
    kinds = {value.dtype.type if type(value) is np.ndarray else type(value) for value in values} - {type(None)}
    if any(issubclass(kind, str | bytes | bytearray) for kind in kinds):
        return "BYTES"
    if len(kinds) == 1 and issubclass(kind := next(iter(kinds)), np.generic):
        return datatype_of(np.dtype(kind))
    if kinds and all(issubclass(kind, bool | np.bool_) for kind in kinds):
        return "BOOL"
    return "INT64" if kinds and all(issubclass(kind, int | np.integer) for kind in kinds) else "FP64"


def _from_strings(values: Sequence[Any], shape: Shape) -> RawTensor:
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        return RawTensor("BYTES", shape, list(map(str.encode, values)), "text")
    data: list[bytes] = []
    missing = []
    all_text = True
    for index, value in enumerate(values):
        if isinstance(value, str):
            try:
                data.append(value.encode())
            except UnicodeEncodeError:
                raise BadValue(f"expected Unicode text, got {show(value)} at element {index}") from None
        elif isinstance(value, bytes | bytearray):
            data.append(bytes(value))
            all_text = False
        elif value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas's missing value.
            data.append(b"")
            missing.append(index)
        else:
            raise BadValue(f"expected a string, got {show(value)} at element {index}")
    return RawTensor("BYTES", shape, data, "text" if all_text else "", missing or ())


def _validate_number(value: Any, datatype: str, index: int) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
    if value is None:
        return math.nan if datatype in FLOATS else 0
    if datatype == "BOOL":
        expected, fits = "true or false", isinstance(value, bool)
    else:
        expected = f"{'a number' if datatype in FLOATS else 'a whole number'} ({datatype})"
        if datatype not in FLOATS and isinstance(value, float) and value.is_integer():
            value = int(value)
        fits = not isinstance(value, bool) and isinstance(value, int | float if datatype in FLOATS else int)
    if not fits:
        raise BadValue(f"expected {expected}, got {show(value)} at element {index}")
    try:
        packer("FP32" if datatype == "BF16" else datatype, 1)(value)
    except (struct.error, OverflowError):
        raise _out_of_range(value, datatype, index) from None
    return value


def _out_of_range(value: object, datatype: str, index: int) -> BadValue:
    return BadValue(f"expected a value in the range of {datatype}, got {show(value)} at element {index}")


def _bf16_bits(floats: Array) -> Array:
    """Round float32 to the nearest bfloat16, ties to even."""
    bits = floats.view("<u4").astype("<u8")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype("<u2")


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


_JSON = msgspec.json.Encoder(enc_hook=_to_builtin)
