"""Describes a signature's fields and options as JSON Schema, in the forms that the JSON routes use."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from inferry.core.media import MEDIA
from inferry.core.signature import Field, Option
from inferry.core.tensors import FLOATS, STORAGE, Shape

Schema: TypeAlias = dict[str, Any]

TEXT: Schema = {"type": "string"}
ANY_LIST: Schema = {"type": "array"}
_BASE64: Schema = {
    "type": "object",
    "properties": {"b64": {"type": "string", "contentEncoding": "base64", "format": "byte"}},
    "required": ["b64"],
    "additionalProperties": False,
}
_OPTION_TYPES = {"str": "string", "bytes": "string", "int": "integer", "float": "number", "bool": "boolean"}
#: By datatype, the smallest number that rounds to infinity.
_OVERFLOWS = {"FP16": 2.0**16 - 2**4, "BF16": 2.0**128 - 2**119, "FP32": 2.0**128 - 2**103}


def array(items: Schema, size: int = -1) -> Schema:
    return {"type": "array", "items": items, **({"minItems": size, "maxItems": size} if size >= 0 else {})}


def record(properties: Mapping[str, Schema], required: Iterable[str] = (), *, more: Schema | bool = False) -> Schema:
    required_part = {"required": names} if (names := list(required)) else {}
    return {"type": "object", "properties": dict(properties), **required_part, "additionalProperties": more}


def either(*choices: Schema) -> Schema:
    flat = [each for choice in choices for each in (choice["anyOf"] if choice.keys() == {"anyOf"} else [choice])]
    distinct = [each for index, each in enumerate(flat) if each not in flat[:index]]
    if not distinct or {} in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def or_null(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


def of_option(option: Option) -> Schema:
    schema: Schema = {"enum": list(option.choices)} if option.choices else {"type": _OPTION_TYPES[option.type]}
    if option.type == "int" and not option.choices:
        schema |= {"minimum": -(2**63), "maximum": 2**64 - 1}
    default = option.default
    shown = not isinstance(default, bytes) and (not isinstance(default, float) or math.isfinite(default))
    schema = or_null(schema) if option.nullable else schema
    return _described(schema | ({"default": default} if shown else {}), option.description)


class Schemas:
    """Builds the schemas of one document, and collects the named types that they refer to."""

    def __init__(self) -> None:
        self.components: dict[str, Schema] = {}

    def of_row(self, field: Field, *, output: bool = False, or_text: bool = False) -> Schema:
        return self.nested(field, None if field.shape is None else field.shape[1:], output=output, or_text=or_text)

    def nested(self, field: Field, shape: Shape | None, *, output: bool = False, or_text: bool = False) -> Schema:
        """With `or_text`, a number or a boolean may also be written as a string."""
        schema = self.of_element(field, output=output)
        if or_text and field.datatype not in (None, "BYTES"):
            schema = either(schema, TEXT)
        if shape is None and not field.one_per_row:
            schema = either(schema, ANY_LIST)
        for size in reversed(shape or ()):
            schema = array(schema, size)
        return _described(schema, field.description)

    def of_element(self, field: Field, *, output: bool = False) -> Schema:
        """In a float input or output, null means NaN. An output may also be null if it is missing or thresholded."""
        datatype = field.datatype
        if field.kind == "json":
            schema = self._hoist_definitions(field.schema or {})
            return or_null(schema) if output else schema
        if field.kind in MEDIA or field.kind == "bytes" or (datatype == "BYTES" and field.kind == "tensor"):
            description = "A file as base64, a data URI or a URL." * (field.kind in MEDIA and not output)
            schema = either(_described(TEXT, description), _BASE64)
        elif datatype is None:
            schema = {"type": ["number", "string", "boolean"]} if not output else {}
        else:
            constraints = {key: value for key, value in (field.schema or {}).items() if key not in ("type", "anyOf")}
            schema = _of_datatype(datatype) | constraints
        is_table_column = field.nullable or field.kind == "features"
        if is_table_column and datatype in FLOATS and not output:
            schema = either(schema, {"type": "boolean"})
        allows_null = field.nullable or datatype in FLOATS or datatype is None or (output and not field.one_per_row)
        return or_null(schema) if allows_null else schema

    def _hoist_definitions(self, schema: Schema) -> Schema:
        """Move a schema's definitions to `components`. They get a suffix if another model's type has the same name."""
        definitions = schema.get("$defs", {})

        def rewrite_refs(part: Any, names: Mapping[str, str]) -> Any:
            if isinstance(part, list):
                return [rewrite_refs(item, names) for item in part]
            if isinstance(part, str) and part.startswith("#/$defs/") and (name := part.rpartition("/")[2]) in names:
                return f"#/components/schemas/{names[name]}"  # This is a `$ref`, or an entry of a discriminator.
            if not isinstance(part, dict):
                return part
            return {key: rewrite_refs(value, names) for key, value in part.items()}

        attempt = 1
        while True:
            suffix = f".{attempt}" * (attempt > 1)
            names = {name: re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) + suffix for name in definitions}
            added = {names[name]: rewrite_refs(definition, names) for name, definition in definitions.items()}
            if all(self.components.get(name, each) == each for name, each in added.items()):
                self.components |= added
                return dict(rewrite_refs({key: value for key, value in schema.items() if key != "$defs"}, names))
            attempt += 1


def _of_datatype(datatype: str) -> Schema:
    if datatype in ("BYTES", "BOOL"):
        return TEXT if datatype == "BYTES" else {"type": "boolean"}
    if datatype not in FLOATS:
        limits = np.iinfo(STORAGE[datatype])
        return {"type": "integer", "minimum": int(limits.min), "maximum": int(limits.max)}
    if (limit := _OVERFLOWS.get(datatype)) is None:
        return {"type": "number"}
    return {"type": "number", "exclusiveMinimum": -limit, "exclusiveMaximum": limit}


def _described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description} if description else schema
