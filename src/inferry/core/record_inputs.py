"""Inputs whose value is a record, such as a pydantic model or a dataclass, as their JSON Schemas describe them."""

from collections.abc import Collection
from typing import Any

from inferry.core.signature import DATE, DATETIME, Field, Kind

_SCALARS: dict[str, tuple[Kind, str]] = {
    "string": ("text", "BYTES"),
    "integer": ("scalar", "INT64"),
    "number": ("scalar", "FP64"),
    "boolean": ("scalar", "BOOL"),
}
_DATES = {"date": DATE, "date-time": DATETIME}


def takes_objects(field: Field) -> bool:
    return field.kind == "json" and record_schema(field).get("type") == "object"


def record_keys(field: Field) -> Collection[str]:
    """Return the keys that a structured input declares, if the input is a record."""
    return set(record_schema(field).get("properties", ()))


def record_schema(field: Field) -> dict[str, Any]:
    return _resolved(field.schema or {}, field)


def key_fields(record: Field) -> list[Field]:
    """Describe each key of a record as a column. An input that is not a record has none."""
    schema = record_schema(record) if takes_objects(record) else {}
    required = schema.get("required", ())
    return [
        _key_field(key, part, record, optional=key not in required)
        for key, part in schema.get("properties", {}).items()
    ]


def _key_field(key: str, schema: dict[str, Any], record: Field, *, optional: bool) -> Field:
    branches = [_resolved(each, record) for each in schema.get("anyOf", [schema])]
    values = [each for each in branches if each.get("type") != "null"]
    only = values[0] if len(values) == 1 else {}
    has_text_choices = all(isinstance(choice, str) for choice in only.get("enum", [None]))
    kind, datatype = _SCALARS.get("string" if has_text_choices else str(only.get("type")), ("json", "BYTES"))
    nullable = optional or len(values) < len(branches)
    return Field(key, kind, datatype, (-1,), optional, nullable, schema=_DATES.get(only.get("format", "")))


def _resolved(schema: dict[str, Any], root: Field) -> dict[str, Any]:
    """Follow a reference to one of the definitions in the schema of `root`."""
    return dict((root.schema or {}).get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema))
