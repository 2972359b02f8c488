"""Turns a parameter's hint into a type that makes msgspec enforce every constraint of the hint.

By itself, msgspec ignores the constraints of pydantic and annotated-types, and the unknown keys of a record. So the
hint is rebuilt: each constraint becomes a `msgspec.Meta`, and each record a `Struct` that rejects unknown keys.
What msgspec cannot do, such as running a validator, is left to pydantic.
"""

import dataclasses
import re
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Union

import msgspec
from msgspec import inspect

from inferry.authoring.hints import Hint, HintError, is_instance_of, json_schema, unwrap

#: Markers from these packages declare constraints. Any other marker is documentation.
_VALIDATING_PACKAGES = frozenset({"annotated_types", "pydantic", "beartype", "pandera"})
_META_KEYS = frozenset({"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern"})
_STRICTER = {"gt": max, "ge": max, "min_length": max, "lt": min, "le": min, "max_length": min}
#: The settings of a pydantic configuration that reject or change values.
_VALIDATING_CONFIG = {"str_max_length", "str_min_length", "str_to_lower", "str_to_upper", "str_strip_whitespace"}
_VALIDATING_CONFIG |= {"allow_inf_nan", "alias_generator"}
#: These settings need no extra validation.
_HARMLESS_KEYS = frozenset({"strict", "fail_fast", "documentation", "unit"})


class NeedsPydantic(HintError):
    """A hint has a constraint that only pydantic can enforce."""


def strict_type(hint: Hint) -> Any:
    """Return the type that enforces the hint's constraints. Raise `HintError` if one cannot be enforced."""
    try:
        checked = _Rebuilder().rebuild(hint)
        msgspec.json.Decoder(checked)
    except TypeError as error:
        json_schema(hint)  # The type itself may be the cause.
        raise HintError(f"its constraints cannot be enforced: {error}") from None
    json_schema(hint)
    return checked


def refuse_constraints(hint: Hint, reason: str) -> None:
    """Raise `HintError` if the hint has constraints. Use this where msgspec does not validate the value."""
    if any(getattr(meta, key) is not None for meta in _constraints(hint.markers) for key in _META_KEYS):
        raise HintError(f"its constraints cannot be enforced, since {reason}")


class _Rebuilder:
    """Rebuilds a hint, at every depth, as a type that msgspec validates strictly."""

    def __init__(self) -> None:
        #: The structs that have been built, by record type. This ends the recursion for a record that refers to itself.
        self._structs: dict[Any, Any] = {}

    def rebuild(self, hint: Hint) -> Any:
        kind = self._rebuild_type(hint)
        if constraints := _constraints(hint.markers):
            kind = Annotated[kind, *constraints]
        return Union[kind, None] if hint.allows_none else kind  # noqa: UP007

    def _rebuild_type(self, hint: Hint) -> Any:
        if hint.type in self._structs:
            return self._structs[hint.type]
        if isinstance(hint.type, typing.NewType):
            return self.rebuild(unwrap(hint.type.__supertype__))
        if _is_record(hint.origin):
            return self._struct(hint, inspect.type_info(hint.type))
        arguments = typing.get_args(hint.type)
        if hint.origin is Literal or not arguments:
            return hint.type
        rebuilt = tuple(each if each is Ellipsis else self.rebuild(unwrap(each)) for each in arguments)
        if rebuilt == arguments:
            return hint.type
        return (Union if hint.origin is types.UnionType else hint.origin)[rebuilt]

    def _struct(self, hint: Hint, record: Any) -> Any:
        kind, decorators = hint.origin, getattr(hint.origin, "__pydantic_decorators__", None)
        if decorators is not None and (decorators.field_validators or decorators.model_validators):
            raise NeedsPydantic(f"{hint} has validators")
        config = getattr(kind, "__pydantic_config__", None) or {}
        for key in config.keys() & _VALIDATING_CONFIG:
            raise NeedsPydantic(f"{hint} has the setting {key}")
        # The keys of a TypedDict need not be identifiers.
        fields = {f"field_{index}": field for index, field in enumerate(record.fields)}
        struct = self._structs[hint.type] = msgspec.defstruct(
            kind.__name__,
            [(name, Any, _struct_field(field)) for name, field in fields.items()],
            namespace={"__doc__": _docstring(kind)},
            module=kind.__module__,
            kw_only=True,
            forbid_unknown_fields=config.get("extra") not in ("allow", "ignore"),
            array_like=getattr(record, "array_like", isinstance(record, inspect.NamedTupleType)),
            tag=getattr(record, "tag", None),
            tag_field=getattr(record, "tag_field", None),
        )
        arguments = dict(zip(getattr(kind, "__parameters__", ()), typing.get_args(hint.type), strict=False))
        declared = typing.get_type_hints(kind, include_extras=True)
        hints = {name: _substitute_type_variables(each, arguments) for name, each in declared.items()}
        for member in map(unwrap, hints.values()):
            if any(is_pydantic_field(each) and (each.alias or each.validation_alias) for each in member.markers):
                raise NeedsPydantic(f"a field of {hint} has an alias")
        struct.__annotations__ = {key: self.rebuild(unwrap(hints.get(each.name, Any))) for key, each in fields.items()}
        return struct


def _substitute_type_variables(hint: Any, arguments: dict[Any, Any]) -> Any:
    """Return the hint of a generic record's field, with the record's type arguments in place of its type variables."""
    if isinstance(hint, typing.TypeVar):
        return arguments.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(arguments.get(each, each) for each in variables)] if variables and arguments else hint


def _is_record(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    is_typed_container = issubclass(kind, dict | tuple) and hasattr(kind, "__annotations__")
    is_class = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or issubclass(kind, msgspec.Struct)
    return is_typed_container or is_class


def _struct_field(field: inspect.Field) -> Any:
    """Return a `Struct` field with the same key, required or not. A scalar default is kept for the schema to show."""
    if is_pydantic_field(field.default):
        raise NeedsPydantic(f"{field.name} has Field() as its default")
    if field.required:
        return msgspec.field(name=field.encode_name)
    is_plain = isinstance(field.default, str | int | float | None)
    return msgspec.field(name=field.encode_name, default=field.default if is_plain else msgspec.UNSET)


def _docstring(kind: type) -> str | None:
    """Return the class's docstring, unless a dataclass or named tuple has generated it from the fields."""
    doc = vars(kind).get("__doc__")
    return None if doc is None or doc.startswith(f"{kind.__name__}(") else str(doc)


def _constraints(markers: Iterable[Any]) -> list[msgspec.Meta]:
    markers = list(markers)
    own = [marker for marker in markers if isinstance(marker, msgspec.Meta)]
    settings = [pair for marker in markers for pair in _settings_of(marker)]
    bounds: dict[str, Any] = {}
    for key, value in settings:
        if key in _STRICTER:
            bounds[key] = _STRICTER[key](bounds.get(key, value), value)
        elif key in _META_KEYS and bounds.setdefault(key, value) != value:
            raise HintError(f"it declares {key} twice")
    for exclusive, inclusive in (("gt", "ge"), ("lt", "le")):  # msgspec takes only one of each pair.
        if bounds.keys() >= {exclusive, inclusive}:
            is_exclusive = _STRICTER[exclusive](bounds[exclusive], bounds[inclusive]) == bounds[exclusive]
            del bounds[inclusive if is_exclusive else exclusive]
    if bounds.get("multiple_of", 1) * 2**20 % 1:
        raise NeedsPydantic(f"multiple_of={bounds['multiple_of']} cannot be enforced, since no float holds it exactly")
    if ("allow_inf_nan", False) in settings:
        bounds |= {} if bounds.keys() & {"gt", "ge"} else {"ge": -sys.float_info.max}
        bounds |= {} if bounds.keys() & {"lt", "le"} else {"le": sys.float_info.max}
    if (pattern := bounds.get("pattern")) is not None:
        # In pydantic's patterns, unlike Python's, a final $ does not match before a line feed.
        is_compiled = isinstance(pattern, re.Pattern)
        bounds["pattern"] = pattern.pattern if is_compiled else re.sub(r"(?<!\\)\$$", r"$(?!\\n)", pattern)
    return [*own, msgspec.Meta(**bounds)] if bounds else own


def _settings_of(marker: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each constraint that one marker declares."""
    if not _VALIDATING_PACKAGES & {kind.__module__.partition(".")[0] for kind in type(marker).__mro__}:
        return
    if is_pydantic_field(marker):
        if marker.discriminator is not None:
            raise NeedsPydantic("it has a discriminator")
        for part in marker.metadata:
            yield from _settings_of(part)
    elif getattr(marker, "__is_annotated_types_grouped_metadata__", False):
        for part in marker:
            yield from _settings_of(part)
    else:
        names = [field.name for field in dataclasses.fields(marker)] if dataclasses.is_dataclass(marker) else []
        settings = {name: getattr(marker, name) for name in names} or getattr(marker, "__dict__", {})
        given = {key: value for key, value in settings.items() if value is not None}
        unsupported = given.keys() - _META_KEYS - _HARMLESS_KEYS - {"allow_inf_nan"}
        has_flags = getattr(given.get("pattern"), "flags", re.UNICODE) != re.UNICODE
        if any(given[key] is not False for key in unsupported) or has_flags or not settings:
            raise NeedsPydantic(
                f"{marker!r} cannot be enforced; check the value in the model's code, and raise InvalidInput"
            )
        yield from given.items()


def is_pydantic_field(value: object) -> bool:
    return is_instance_of(value, "pydantic.fields", "FieldInfo")
