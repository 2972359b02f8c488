"""Inputs whose value is a record, such as a pydantic model or a dataclass, as their JSON Schemas describe them."""

from collections.abc import Collection
from typing import Any

from inferry.core.signature import DATE, DATETIME, Field, Kind

#: In the schema of a key, this lists the other names that a table's column may have.
OTHER_NAMES = "x-other-names"

_SCALARS: dict[str, tuple[Kind, str]] = {
    "string": ("text", "BYTES"),
    "integer": ("scalar", "INT64"),
    "number": ("scalar", "FP64"),
    "decimal": ("scalar", "FP64"),
    "boolean": ("scalar", "BOOL"),
}
_DECIMAL = {"type": "string", "format": "decimal"}
_DATES = {"date": DATE, "date-time": DATETIME}
_LIMITED_TEXT = ("enum", "const", "format")


def takes_objects(field: Field) -> bool:
    return field.kind == "json" and record_schema(field).get("type") == "object"


def takes_decimals(field: Field) -> bool:
    """Return whether the value of an input or a key is a `Decimal`, which JSON holds exactly only as text."""
    return _cell_type(_branches(field.schema or {}, field)) == "decimal"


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


def other_names(record: Field, key: str) -> list[str]:
    return list(record_schema(record)["properties"][key].get(OTHER_NAMES, ()))


def _key_field(key: str, schema: dict[str, Any], record: Field, *, optional: bool) -> Field:
    branches = _branches(schema, record)
    values = [each for each in branches if each.get("type") != "null"]
    cell_type = _cell_type(branches)
    kind, datatype = _SCALARS.get(cell_type, ("json", "BYTES"))
    dates = _DATES.get(values[0].get("format", "")) if len(values) == 1 else None
    cell_schema = _DECIMAL if cell_type == "decimal" else dates
    return Field(key, kind, datatype, (-1,), optional, nullable=len(values) < len(branches), schema=cell_schema)


def _branches(schema: dict[str, Any], root: Field) -> list[dict[str, Any]]:
    """Return the alternatives of a union, or the schema alone, with references resolved."""
    return [_resolved(each, root) for each in schema.get("anyOf", [schema])]


def _cell_type(branches: list[dict[str, Any]]) -> str:
    """Return the one type as which a cell is read, for a value that fits any of the schemas, or "" for JSON."""
    types = set(map(_type_of, branches)) - {"null"}
    if not types or not types <= _SCALARS.keys():
        return ""
    if len(types) == 1:
        return types.pop()
    if types <= {"integer", "number", "decimal"}:
        return "decimal" if "decimal" in types else "number"
    takes_any_text = any(each.get("type") == "string" and each.keys().isdisjoint(_LIMITED_TEXT) for each in branches)
    return "string" if takes_any_text else ""


def _type_of(schema: dict[str, Any]) -> str:
    if schema.get("format") == "decimal":
        return "decimal"
    has_text_choices = all(isinstance(choice, str) for choice in schema.get("enum", [None]))
    return "string" if has_text_choices else str(schema.get("type"))


def _resolved(schema: dict[str, Any], root: Field) -> dict[str, Any]:
    """Follow a reference to one of the definitions in the schema of `root`."""
    return dict((root.schema or {}).get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema))
