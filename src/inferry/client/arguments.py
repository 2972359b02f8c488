"""Converts the Python values that a model handle takes and returns to and from tensors."""

import os
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from inferry.core.binding import bind, plain, sole_input
from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.media import MEDIA, to_file_bytes
from inferry.core.record_inputs import takes_decimals
from inferry.core.signature import Signature
from inferry.core.tensors import STORAGE, Array, BadValue, RawTensor, elements, to_array
from inferry.core.values import frame_columns, is_frame, to_flat, to_texts

_SURROGATE = re.compile("[\ud800-\udfff]")


class Rows(list[Any]):
    """Marks a list as the rows of a structured input, where the schema could also read the list as one value."""


def name_inputs(signature: Signature, inputs: Any) -> dict[str, Any]:
    """Give names to a DataFrame's columns, or to the one value of a model with one input."""
    if is_frame(inputs):
        try:
            columns = frame_columns(inputs)
        except BadValue as error:
            raise InvalidInput(f"the table: {error}") from None
        sole = sole_input(signature)
        unnamed = sole is not None and sole in signature.inputs and not sole.one_per_row
        if sole is None or not unnamed or signature.open_inputs or sole.name in columns:
            return columns
    if (sole := sole_input(signature)) is None:
        raise InvalidInput(f"give the inputs by name: {signature}")
    return {sole.name: inputs}


def to_tensors(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, RawTensor]:
    if (tensors := _without_conversion(signature, inputs)) is not None:
        return tensors
    fields = {field.name: field for field in signature.all_inputs}
    columns: dict[str, Any] = {}
    for name, value in inputs.items():
        field = fields.get(name)
        if value is None and field is not None and field.optional:
            continue
        if field is None and is_frame(value):
            columns |= name_inputs(signature, value)
        elif field is not None and field.kind == "json":
            unwrapped = plain(value, keep_decimals=takes_decimals(field))
            is_rows = isinstance(value, Rows) or _holds_rows(unwrapped, field.schema or {})
            columns[name] = unwrapped if is_rows else [value]
        elif field is not None and (field.kind in MEDIA or (field.kind == "tensor" and field.datatype == "BYTES")):
            columns[name] = _read_files(name, plain(value), field.kind in MEDIA)
        else:
            columns[name] = plain(value)
    return bind(signature, columns)


def to_arrays(outputs: Mapping[str, RawTensor]) -> dict[str, Array]:
    return {name: _to_array(name, tensor) for name, tensor in outputs.items()}


def to_option(name: str, value: Any) -> Any:
    """Return an option's value as a built-in type."""
    value = value.item() if isinstance(value, np.generic) else plain(value)
    if not isinstance(value, str | bytes | int | float | None) or (isinstance(value, int) and abs(value) >= 2**64):
        raise InvalidInput(f"option {show(name)}: expected one value of at most 64 bits, got {show(value)}")
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise InvalidInput(f"option {show(name)}: expected Unicode text, got {show(value)}")
    return value


def _without_conversion(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, RawTensor] | None:
    """Handle the common call, which has an array of the declared datatype and rank for each input. Else return None."""
    tensors = {}
    for field in signature.inputs:
        array, datatype = inputs.get(field.name), field.datatype
        if type(array) is not np.ndarray or datatype is None or datatype == "BF16" or field.kind != "tensor":
            return None
        if datatype not in STORAGE or array.dtype != STORAGE[datatype] or array.ndim != len(field.shape or array.shape):
            return None
        tensors[field.name] = RawTensor(datatype, array.shape, array.tobytes())
    return tensors if len(tensors) == len(inputs) else None


def _read_files(name: str, value: Any, media: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return elements(_read_files(name, value.ravel().tolist(), media), value.shape)
    if media and isinstance(value, np.ndarray) and value.dtype.kind not in "SU":
        raise InvalidInput(f"input {show(name)}: expected a file, got an array; for pixels, use PIL.Image.fromarray")
    if media and isinstance(value, str) and len(value) < 1000 and os.path.isfile(value):  # noqa: PTH113
        raise InvalidInput(f"input {show(name)}: text is a URL or base64; to send the file, give Path({value!r})")
    try:
        return (
            [_read_files(name, each, media) for each in value]
            if isinstance(value, list | tuple)
            else to_file_bytes(value)
        )
    except OSError as error:
        raise InvalidInput(f"input {show(name)}: cannot read {value}: {error.strerror}") from None


def _holds_rows(value: Any, schema: dict[str, Any]) -> bool:
    """Return whether a value is a list of rows, that is, nested one level deeper than a row's schema allows."""
    definitions = schema.get("$defs", {})
    while isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        if not schema.keys() & {"type", "$ref", "enum", "anyOf"}:
            return False
        branches = [definitions.get(one.get("$ref", "").split("/")[-1], one) for one in schema.get("anyOf", [schema])]
        array = next((branch for branch in branches if branch.get("type") == "array"), None)
        if array is None:
            return not hasattr(value, "_fields")  # A NamedTuple is one value.
        index, value = next(((index, item) for index, item in enumerate(value) if item is not None), (0, None))
        schemas = array.get("prefixItems") or [array.get("items") or {}]
        schema = schemas[index % len(schemas)]
    return False


def _to_array(name: str, tensor: RawTensor) -> Array:
    if tensor.content == "json":
        return elements([msgspec.json.decode(text) for text in tensor.data], tensor.shape)
    if tensor.content == "text":
        return elements(to_texts(tensor), tensor.shape)
    if tensor.content in MEDIA:
        kind = MEDIA[tensor.content]
        return elements([None if data is None else kind(data) for data in to_flat(tensor)], tensor.shape)
    if tensor.missing:
        return elements(to_flat(tensor), tensor.shape)
    try:
        return to_array(tensor).copy()
    except BadValue as error:
        raise Unsupported(f"output {show(name)}: {error}") from None
