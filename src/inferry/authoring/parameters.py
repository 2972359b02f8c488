"""A method's parameters: the inputs and options they declare, and the arguments they get from a request."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from inferry.authoring.constraints import refuse_constraints, refuse_field_as_default, strict_type
from inferry.authoring.frames import to_frame
from inferry.authoring.hints import SCALARS, Hint, HintError, array_field
from inferry.authoring.markers import Columns
from inferry.core.errors import InvalidInput, show
from inferry.core.media import Media
from inferry.core.request import is_control
from inferry.core.signature import Field, Option, open_column
from inferry.core.tensors import BadValue, RawTensor, to_array
from inferry.core.values import to_flat, to_texts

Tensors: TypeAlias = Mapping[str, RawTensor]

_NO_CONSTRAINTS_REASON = "only numbers, text and JSON values take any; check the value in the model's code"


@dataclasses.dataclass(frozen=True)
class Input:
    """A parameter that is filled from tensors."""

    name: str
    #: Empty for a table whose columns are not declared.
    fields: tuple[Field, ...]
    read: Callable[[Tensors], Any]
    #: Whether `read` returns a list with one value for each row.
    by_row: bool = False
    #: Whether `read` can reject a value that has passed the front process's validation.
    validates: bool = False
    optional: bool = False


@dataclasses.dataclass(frozen=True)
class OptionParameter:
    """A parameter that is filled from a request's options, with the function that validates its value."""

    option: Option
    convert: Callable[[Any], Any]


def read_parameter(
    parameter: inspect.Parameter, hint: Hint | None, description: str, *, batched: bool
) -> Input | OptionParameter:
    name, default = parameter.name, parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise HintError("it cannot be passed by name")
    refuse_field_as_default(default, name)
    optional = default is not parameter.empty
    if hint is None and type(default) in SCALARS:
        hint = Hint(type(default))
    if hint is not None and optional and (hint.type in SCALARS or hint.choices):
        return _option(name, hint, default, description)
    found = _input(name, hint, batched=batched)
    fields = tuple(
        replace(field, optional=optional, description=field.description or description) for field in found.fields
    )
    return dataclasses.replace(found, fields=fields, optional=optional)


def read_streamed(parameter: inspect.Parameter, item: Hint, description: str) -> Input:
    """Describe the iterator that `stream` reads. The input's `read` returns the items of one input chunk."""
    name = parameter.name
    if item.is_array or item.type is Any:
        refuse_constraints(item, _NO_CONSTRAINTS_REASON)
        field = array_field(name, item, is_row=False)
        found = Input(name, (field,), lambda tensors: [to_array(tensors[name])])
    else:
        found = _row_input(name, item)
    return dataclasses.replace(found, fields=(replace(found.fields[0], description=description),))


def _option(name: str, hint: Hint, default: Any, description: str) -> OptionParameter:
    if is_control(name):
        raise HintError("that name belongs to one of the server's own request parameters; rename the option")
    kinds = {type(choice) for choice in hint.choices if choice is not None} or {hint.type}
    if len(kinds) != 1 or not kinds <= SCALARS.keys():
        raise HintError(f"the values of {hint} must all be of one type: str, int, float or bool")
    kind: Any = kinds.pop().__name__
    plain = default.value if isinstance(default, enum.Enum) else default
    if plain is not None and type(plain) not in SCALARS:
        raise HintError(f"its default, {show(default)}, is not a {kind}")
    checked = strict_type(hint)

    def convert(value: Any) -> Any:
        try:
            return None if value is None else msgspec.convert(value, checked)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"option {show(name)}: {error}, got {show(value)}") from None

    nullable = hint.allows_none or default is None
    return OptionParameter(Option(name, kind, plain, hint.choices, nullable, description), convert)


def _input(name: str, hint: Hint | None, *, batched: bool) -> Input:
    if hint is not None and (hint.is_array or hint.is_frame):
        refuse_constraints(hint, _NO_CONSTRAINTS_REASON)
    if hint is None or hint.is_array:
        field = array_field(name, hint, is_row=False) if hint else Field(name)
        if batched and field.shape is not None and field.shape[:1] != (-1,):
            raise HintError(f"under @batched, axis 0 counts rows and must be -1; got shape {field.shape}")
        return Input(name, (field,), lambda tensors: to_array(tensors[name]))
    if hint.is_frame:
        if columns := hint.marker(Columns):
            return Input(name, columns._fields, lambda tensors: to_frame(tensors, columns._fields))
        return Input(name, (), lambda tensors: to_frame(tensors, [open_column(key) for key in tensors]))
    if not batched:
        return _row_input(name, hint)
    if hint.item is None:
        raise HintError(f"under @batched it gets one value a row, so write list[{hint}], or give it a default")
    refuse_constraints(hint, "the list holds the rows of a whole batch; put them on its items")
    return _row_input(name, hint.item)


def _row_input(name: str, hint: Hint) -> Input:
    if hint.is_array or hint.media is not None:
        refuse_constraints(hint, _NO_CONSTRAINTS_REASON)
    if hint.is_array:
        field = array_field(name, hint, is_row=True)
        return Input(name, (field,), lambda tensors: list(to_array(tensors[name])), by_row=True)
    if (media := hint.media) is not None:
        field = Field(name, media, "BYTES", (-1,), nullable=hint.allows_none)
        return _checked_input(field, to_flat, lambda data: None if data is None else _checked_media(hint.type(data)))
    if hint.holds_media():
        raise HintError("media cannot be inside a list or a structure; make it a parameter of its own, one file a row")
    checked, required = strict_type(hint), strict_type(hint._replace(allows_none=False))
    if hint.type in SCALARS:
        kind, datatype = SCALARS[hint.type]
        schema = None if required is hint.type else msgspec.json.schema(required)
        field = Field(name, kind, datatype, (-1,), nullable=hint.allows_none, schema=schema)
        values = to_texts if kind == "text" else to_flat
        if schema is None:
            return Input(name, (field,), lambda tensors: values(tensors[name]), by_row=True)
        return _checked_input(field, values, lambda value: msgspec.convert(value, checked))
    field = Field(name, "json", "BYTES", (-1,), schema=msgspec.json.schema(required), holds=hint.holds)
    declared = hint.type | None if hint.allows_none else hint.type
    validate, build = msgspec.json.Decoder(checked).decode, msgspec.json.Decoder(declared).decode

    def decode(text: bytes) -> Any:
        value = validate(text)
        return value if checked == declared else build(text)

    # A tensor may hold the text of a Literal or an Enum without JSON quotes.
    quoted = {choice.encode(): msgspec.json.encode(choice) for choice in hint.choices if isinstance(choice, str)}
    return _checked_input(field, to_flat, lambda text: decode(quoted.get(text, text)))


def _checked_media(media: Media) -> Media:
    media._check()
    return media


def _checked_input(field: Field, values: Callable[[RawTensor], list[Any]], convert: Callable[[Any], Any]) -> Input:
    def read(tensors: Tensors) -> list[Any]:
        rows: list[Any] = []
        try:
            for value in values(tensors[field.name]):
                rows.append(convert(value))
        except (msgspec.DecodeError, BadValue, InvalidInput, UnicodeDecodeError, RecursionError) as error:
            raise InvalidInput(f"input {show(field.name)}, row {len(rows)}: {str(error)[:500]}") from None
        return rows

    return Input(field.name, (field,), read, by_row=True, validates=True)
