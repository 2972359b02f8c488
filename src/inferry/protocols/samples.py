"""Generates sample inputs that fit a signature."""

import base64
import io
import math
import struct
import wave
import zlib
from typing import Any

from inferry.core.binding import sole_input
from inferry.core.media import MEDIA
from inferry.core.record_inputs import record_schema
from inferry.core.signature import Field, Signature
from inferry.core.tensors import FLOATS

#: A GIF of one pixel is the shortest file that video decoders read.
_ONE_FRAME = bytes.fromhex("47494638396101000100800000808080ffffff2c00000000010001000002024401003b")
#: By the `format` of a JSON Schema, a text that has it.
_FORMATTED = {
    "date": "2025-01-31",
    "date-time": "2025-01-31T12:00:00Z",
    "time": "12:00:00",
    "duration": "PT1H",
    "decimal": "1.5",
    "email": "name@example.com",
    "uri": "https://example.com/",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}


def sample_instances(signature: Signature) -> list[Any]:
    """Return the `instances` of a sample request to the `/v1` route."""
    sole = sole_input(signature)
    required = [field for field in signature.all_inputs if not field.optional]
    # A few columns are easiest to read by name, and many columns as a list.
    many = len(required) > 12 and not any(field.schema for field in required)
    if sole and (sole.kind != "json" or sole.is_whole_row) and not signature.open_inputs and (sole in required or many):
        return _rows(sole, 1)
    count = max([1, *(field.shape[0] for field in required if field.shape)])
    columns = {field.name: _rows(field, count) for field in required}
    if signature.open_inputs:
        columns["column"] = [1.0] * count
    return [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)] or [{}]


def sample_generate_body(signature: Signature) -> dict[str, Any]:
    """Return the body of a sample request to `/generate_stream`."""
    required = [field for field in signature.all_inputs if not field.optional]
    return {field.name: _rows(field, 1)[0] if field.one_per_row else _rows(field, 1) for field in required}


def is_guess(signature: Signature) -> bool:
    """Return whether the signature is so loose that a sample may not work."""
    return signature.open_inputs or any(
        field.shape is None or field.kind == "video" or -1 in field.shape[2:]
        for field in signature.all_inputs
        if not field.optional
    )


def sample_size(signature: Signature) -> int:
    return sum(abs(math.prod(field.shape or ())) for field in signature.all_inputs if not field.optional)


def _rows(field: Field, count: int) -> list[Any]:
    """Return `count` rows, unless the field fixes their number."""
    value: Any
    if field.schema is not None:
        definitions = field.schema.get("$defs", {})
        value = _from_schema(field.schema, definitions, 0)
        if own := record_schema(field).get("properties", {}).get(field.name):
            value.setdefault(field.name, _from_schema(own, definitions, 1))  # Without it, the sample is ambiguous.
    elif field.kind in MEDIA:
        files = {"image": _grey_image(), "audio": _silence(), "video": _ONE_FRAME}
        value = base64.b64encode(files[field.kind]).decode()
    elif field.datatype == "BYTES" or field.kind == "category":
        value = "hello"
    else:
        value = True if field.datatype == "BOOL" else 1.0 if (field.datatype or "FP64") in FLOATS else 1
    rows, *trailing = field.shape or (-1, 3)
    for size in reversed(trailing):
        value = [value] * (1 if size == -1 else size)
    return [value] * (count if rows == -1 else rows)


def _grey_image() -> bytes:
    """Return a PNG of 8 by 8 pixels."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), zlib.compress((b"\0" + b"\x80" * 8) * 8)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def _silence() -> bytes:
    """Return a WAV file of a tenth of a second, which is the least that speech models accept."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x80" * 808)
    return file.getvalue()


def _from_schema(schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> Any:
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for key in ("examples", "enum"):
        if schema.get(key):
            return schema[key][0]
    if "const" in schema or schema.get("format") in _FORMATTED:
        return schema["const"] if "const" in schema else _FORMATTED[schema["format"]]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        # Deep in a recursive type, take the last branch, which is the null that ends it.
        return _from_schema(branches[-1 if depth > 4 else 0], definitions, depth + 1)
    kind = schema.get("type")
    if kind == "object":
        fields = schema.get("properties", {})
        return {name: _from_schema(fields[name], definitions, depth + 1) for name in schema.get("required", ())}
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get("minItems", int(depth <= 4))
        return [_from_schema(item, definitions, depth + 1) for item in items]
    if kind in ("integer", "number"):
        low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        if low < 1 < high:
            return 1
        value = high - 1 if low == -math.inf else low + 1 if high == math.inf else (low + high) / 2
        return value if kind == "number" else math.ceil(value) - (math.ceil(value) == schema.get("exclusiveMaximum"))
    text = "hello".ljust(schema.get("minLength", 0), "o")[: schema.get("maxLength")]
    return {"boolean": True, "null": None}.get(kind or "", text)
