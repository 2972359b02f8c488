"""Reads and writes one value in a `Data` message according to its `ModelTypeField`. A mismatch raises `BadValue`.

An argument or a result is text, bytes, a number, a file's bytes, an array or JSON. Inside JSON, bytes and files are
`{"b64": ...}`, and an array is `{"dtype": ..., "data": [...]}`. A concept or a region keeps the fields that Inferry's
own types lack under the key `clarifai`.
"""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import json_format

from inferry.compat.clarifai.codec import resources
from inferry.core.errors import show
from inferry.core.tensors import STORAGE, Array, BadValue, from_bytes, to_array
from inferry.core.values import from_base64, from_nested

Type = resources.ModelTypeField
MEDIA = {Type.IMAGE: "image", Type.AUDIO: "audio", Type.VIDEO: "video"}
_SCALARS = {Type.BYTES: "bytes_value", Type.INT: "int_value", Type.FLOAT: "float_value", Type.BOOL: "bool_value"}
_REPEATED = {Type.CONCEPT: "concepts", Type.REGION: "regions", Type.FRAME: "frames"}
#: The fields of `Data` that may hold each type. All other types are in `parts`.
_DATA_FIELDS: dict[int, tuple[str, ...]] = {
    **{kind: (field,) for kind, field in (MEDIA | _SCALARS | _REPEATED).items()},
    **dict.fromkeys((Type.STR, Type.TEXT), ("string_value", "text")),
    Type.BYTES: ("bytes_value", "text", *MEDIA.values()),
    Type.FLOAT: ("float_value", "int_value"),
    Type.NDARRAY: ("ndarray", "embeddings"),
    Type.JSON_DATA: ("struct_value",),
}
_DATATYPES = {dtype.name: datatype for datatype, dtype in STORAGE.items() if datatype != "BF16"}
_SIDES = ("left_col", "top_row", "right_col", "bottom_row")
_EXTRA_KEY = "clarifai"


def data_fields(kind: Any) -> tuple[str, ...]:
    item = kind.type_args[0].type if kind.type == Type.LIST and kind.type_args else None
    return (_REPEATED[item],) if item in _REPEATED else _DATA_FIELDS.get(kind.type, ("parts",))


def read(data: Any, kind: Any) -> Any:
    """Return the value, or `None` for an absent message. An absent number or text reads as zero or as empty text."""
    given, code = [field.name for field, _ in data.ListFields()], kind.type
    field = next((name for name in given if name in data_fields(kind)), None)
    if field is None and {*given} - {"metadata"}:
        raise BadValue(f"expected {Type.DataType.Name(code)}, got {', '.join(given)}")
    if code in (Type.STR, Type.TEXT):
        return data.string_value or data.text.raw
    if field is not None and field in MEDIA.values():
        return getattr(data, field).base64
    if code in _SCALARS:
        return data.text.raw.encode() if field == "text" else getattr(data, field or _SCALARS[code])
    if code == Type.LIST:
        [item] = _type_args(kind, 1)
        if item.type in _REPEATED:
            return [_read_item(each, item.type) for each in getattr(data, _REPEATED[item.type])]
        return [_read_nested(part.data, item) for part in data.parts]
    if field is None:
        return None
    if code in _REPEATED:
        return _read_item(getattr(data, field)[0], code)
    if code == Type.NDARRAY:
        return _read_array(data.ndarray) if field == "ndarray" else np.array(data.embeddings[0].vector, np.float32)
    if code == Type.JSON_DATA:
        value = from_struct(data.struct_value)
        return value["_list"] if value.keys() == {"_list"} else value
    if code == Type.TUPLE:
        item_types = _type_args(kind, len(data.parts))
        return [_read_nested(part.data, each) for part, each in zip(data.parts, item_types, strict=True)]
    parts = {part.id: part.data for part in data.parts}
    return {each.name: _read_nested(parts[each.name], each) for each in kind.type_args if each.name in parts}


def write(data: Any, kind: Any, value: Any) -> None:
    """Clarifai has no null, and an empty number reads as 0. So `None` is NaN for a float, and is refused for an
    integer or a boolean. For any other type it leaves the message empty.
    """
    try:
        data.SetInParent()
        if value is not None:
            _write(data, kind, value)
        elif kind.type == Type.FLOAT:
            _write(data, kind, math.nan)
        elif kind.type in (Type.INT, Type.BOOL):
            raise BadValue(f"expected {Type.DataType.Name(kind.type)}, got None, for which Clarifai has no value")
    except BadValue:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError, json_format.ParseError):
        raise BadValue(f"expected {Type.DataType.Name(kind.type)}, got {show(value)}") from None


def from_struct(struct: Any) -> dict[str, Any]:
    """Convert a `Struct`, which has only floats. Whole numbers become integers, which are valid as either type."""
    return {key: _from_value(value) for key, value in sorted(struct.fields.items())}


def urls_in(data: Any) -> Iterator[tuple[Any, str]]:
    """Yield each file or text, at any depth, that has only a URL, with the name of the field for its content."""
    for field, value in data.ListFields():
        if field.name in ("parts", "regions", "frames"):
            for each in value:
                yield from urls_in(each.data)
        elif field.name in ("text", *MEDIA.values()) and value.url:
            content = "raw" if field.name == "text" else "base64"
            if not getattr(value, content):
                yield value, content


def _write(data: Any, kind: Any, value: Any) -> None:
    code = kind.type
    if code in (Type.STR, Type.TEXT):
        setattr(*((data, "string_value") if code == Type.STR else (data.text, "raw")), value)
    elif code in MEDIA or code == Type.BYTES:
        if not isinstance(value, bytes):
            value = from_base64(str.encode(value if isinstance(value, str) else value["b64"]))
        setattr(*((getattr(data, MEDIA[code]), "base64") if code in MEDIA else (data, "bytes_value")), value)
    elif code in _SCALARS:
        setattr(data, _SCALARS[code], value)
    elif code == Type.NDARRAY:
        array = value if isinstance(value, np.ndarray) else _numbers_of(value)
        data.ndarray.buffer, data.ndarray.dtype, data.ndarray.shape[:] = array.tobytes(), str(array.dtype), array.shape
    elif code == Type.JSON_DATA:
        data.struct_value.SetInParent()
        key = "_list" if isinstance(value, list) else "value"
        data.struct_value.update(value if isinstance(value, dict) else {key: value})
    elif code in _REPEATED:
        _write_item(getattr(data, _REPEATED[code]).add(), code, value)
    elif code == Type.NAMED_FIELDS:
        for each in kind.type_args:
            part = data.parts.add(id=each.name).data
            part.SetInParent()
            if each.name in value:
                write(part, each, value[each.name])
    elif not isinstance(value, list):
        raise TypeError
    elif code == Type.TUPLE:
        for index, (each, item) in enumerate(zip(_type_args(kind, len(value)), value, strict=True)):
            write(data.parts.add(id=str(index)).data, each, item)
    else:
        [each] = _type_args(kind, 1)
        for item in value:
            write(data if each.type in _REPEATED else data.parts.add().data, each, item)


def _numbers_of(value: Any) -> Array:
    """Convert JSON to a numeric array. NumPy would pad each string to the longest one, or to the width of the dtype."""
    tensor = from_nested(value["data"], _DATATYPES[value["dtype"]]) if isinstance(value, dict) else from_nested(value)
    if tensor.datatype == "BYTES" or tensor.missing:
        raise TypeError
    return to_array(tensor)


def _type_args(kind: Any, count: int) -> Any:
    if len(kind.type_args) != count:
        raise BadValue(f"expected {len(kind.type_args)} items, got {count}")
    return kind.type_args


def _read_nested(data: Any, kind: Any) -> Any:
    value = read(data, kind)
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "data": value.tolist()}
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value


def _read_array(array: Any) -> Array:
    if array.dtype not in _DATATYPES:
        raise BadValue(f"expected an array of numbers, got the dtype {show(array.dtype)}")
    return to_array(from_bytes(_DATATYPES[array.dtype], tuple(array.shape), array.buffer))


def _from_value(value: Any) -> Any:
    match value.WhichOneof("kind"):
        case "struct_value":
            return from_struct(value.struct_value)
        case "list_value":
            return list(map(_from_value, value.list_value.values))
        case "number_value":
            number = value.number_value
            return int(number) if math.isfinite(number) and number.is_integer() and abs(number) <= 2**53 else number
        case "null_value" | None:
            return None
        case field:
            return getattr(value, field)


def _read_item(message: Any, code: int) -> dict[str, Any]:
    rest = type(message)()
    rest.CopyFrom(message)
    item: dict[str, Any] = {}
    if code == Type.CONCEPT:
        item = {"name": message.name or message.id, "value": _shortest(message.value)}
        for field in ("name", "value", *["id"] * (message.id == item["name"])):
            rest.ClearField(field)
    elif code == Type.REGION:
        box = message.region_info.bounding_box
        concepts = [_read_item(each, Type.CONCEPT) for each in message.data.concepts]
        item = {"box": [_shortest(getattr(box, side)) for side in _SIDES], "concepts": concepts}
        rest.region_info.ClearField("bounding_box")
        rest.data.ClearField("concepts")
    try:
        fields = json_format.MessageToDict(rest, preserving_proto_field_name=True)
    except (json_format.SerializeToJsonError, ValueError) as error:
        raise BadValue(f"expected only what JSON can hold: {error}") from None
    extra = {key: value for key, value in fields.items() if value != {}}
    return item | {_EXTRA_KEY: extra} if extra else item


def _write_item(message: Any, code: int, value: dict[str, Any]) -> None:
    json_format.ParseDict(value.get(_EXTRA_KEY, {}), message)
    if code != Type.CONCEPT and next(urls_in(message.data), None):
        raise BadValue("expected a file's bytes inside a structure, got a URL")
    if code == Type.CONCEPT:
        message.name, message.value = value["name"], value.get("value", 1.0)
        message.id = message.id or message.name
    elif code == Type.REGION:
        for side, fraction in zip(_SIDES, value["box"], strict=True) if any(value["box"]) else ():
            setattr(message.region_info.bounding_box, side, fraction)
        for concept in value.get("concepts", ()):
            _write_item(message.data.concepts.add(), Type.CONCEPT, concept)


def _shortest(single: float) -> float:
    """Return the shortest decimal of a float32: 0.9, and not the 0.8999999761581421 that a threshold of 0.9 drops."""
    return float(str(np.float32(single)))
