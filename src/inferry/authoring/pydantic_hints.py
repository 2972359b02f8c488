"""Hints that pydantic itself must handle: its models and types, and anything that has its validators or aliases."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from inferry.authoring.hints import SCALARS, Hint, HintError
from inferry.core.errors import ModelError
from inferry.core.record_inputs import OTHER_NAMES
from inferry.core.signature import Field
from inferry.core.tensors import BadValue

_SCALAR_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
#: Pydantic would ignore the constraints of these packages.
_OTHER_VALIDATORS = frozenset({"msgspec", "beartype", "pandera"})
_MAX_ERRORS = 5


def has_pydantic_type(hint: Hint) -> bool:
    """Return whether the hint has a class with its own pydantic schema, such as a model, at any depth."""
    return any(
        isinstance(each.type, type) and hasattr(each.type, "__get_pydantic_core_schema__") for each in hint.walk()
    )


class PydanticType:
    """Validates, serialises and describes the values of one hint."""

    def __init__(self, hint: Hint) -> None:
        for marker in (marker for each in hint.walk() for marker in each.markers):
            if type(marker).__module__.partition(".")[0] in _OTHER_VALIDATORS:
                raise HintError(f"pydantic validates it, and would ignore {marker!r}; use pydantic's Field instead")
        self._pydantic = importlib.import_module("pydantic")
        self._hint = hint
        self._required = Annotated[hint.type, *hint.markers] if hint.markers else hint.type
        self._adapter = self._adapter_of(self._required | None if hint.allows_none else self._required)

    def schema(self, mode: Literal["validation", "serialization"]) -> dict[str, Any]:
        """Return the JSON Schema of a value that is not `None`."""
        try:
            return dict(self._adapter_of(self._required).json_schema(mode=mode, schema_generator=_schema_generator()))
        except self._pydantic.PydanticUserError as error:
            raise HintError(f"pydantic cannot describe {self._hint} as JSON: {_first_line(error)}") from None

    def from_json(self, text: bytes) -> Any:
        return self._validated(self._adapter.validate_json, text)

    def from_scalar(self, value: Any) -> Any:
        """A strict type takes a date or a URL as text only in JSON."""
        return (
            self.from_json(msgspec.json.encode(value))
            if type(value) is str
            else self._validated(self._adapter.validate_python, value)
        )

    def to_json_value(self, result: Any, options: Mapping[str, Any]) -> Any:
        """Validate and serialise a result as FastAPI does, so that only the declared fields reach a client."""
        try:
            value = self._adapter.validate_python(result, from_attributes=True)
        except self._pydantic.ValidationError as error:
            raise ModelError(f"the result does not match its hint: {_describe(error)}") from None
        return self._adapter.dump_python(value, mode="json", **{"by_alias": True, **options})

    def _validated(self, validate: Callable[[Any], Any], value: Any) -> Any:
        try:
            return validate(value)
        except self._pydantic.ValidationError as error:
            raise BadValue(_describe(error)) from None

    def _adapter_of(self, kind: Any) -> Any:
        try:
            return self._pydantic.TypeAdapter(kind)
        except self._pydantic.PydanticUserError as error:
            raise HintError(f"pydantic cannot validate {self._hint}: {_first_line(error)}") from None


def field_of(name: str, schema: dict[str, Any], *, nullable: bool) -> Field:
    """Return the field for values of a JSON Schema: one number, boolean or text for each row, or else JSON."""
    branches = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    description = schema.get("description", "")
    if len(branches) == 1 and (kind := _SCALAR_TYPES.get(str(branches[0].get("type")))):
        nullable = nullable or "anyOf" in schema
        own = {key: value for key, value in branches[0].items() if key not in ("title", "$defs")}
        return Field(name, *SCALARS[kind], (-1,), nullable=nullable, description=description, schema=own)
    return Field(name, "json", "BYTES", (-1,), description=description, schema=schema)


@functools.cache
def _schema_generator() -> type:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        """Adds what the reader of a table needs to know: which texts are decimals, and the other names of a key."""

        def decimal_schema(self, schema: Any) -> Any:
            described = super().decimal_schema(schema)
            for branch in described.get("anyOf", [described]):
                if branch.get("type") == "string":
                    branch["format"] = "decimal"
            return described

        def model_fields_schema(self, schema: Any) -> Any:
            return _with_other_names(super().model_fields_schema(schema), schema["fields"].items())

        def dataclass_args_schema(self, schema: Any) -> Any:
            fields = [(field["name"], field) for field in schema["fields"]]
            return _with_other_names(super().dataclass_args_schema(schema), fields)

    return Generator


def _with_other_names(record: dict[str, Any], fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A schema has one name for each field. Add the field's name in Python, and its other aliases."""
    for name, field in fields:
        alias = field.get("validation_alias", [])
        paths = [[alias]] if isinstance(alias, str) else [each for each in alias if isinstance(each, list)]
        names = list(dict.fromkeys([*(path[0] for path in paths if len(path) == 1), name]))
        if len(names) > 1 and names[0] in record["properties"]:
            record["properties"][names[0]][OTHER_NAMES] = names[1:]
    return record


def _describe(error: Any) -> str:
    """Name each field at fault by its path. The value is left out, since it may be a secret."""
    problems = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:_MAX_ERRORS]]
    return "; ".join(f"{path}: {message}" if path else message for path, message in problems)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
