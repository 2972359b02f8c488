"""A method's parameters: the inputs and options they declare, and the arguments they get from a request."""

import dataclasses
import datetime
import enum
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.authoring.constraints import NeedsPydantic, is_pydantic_field, refuse_constraints, strict_type
from inferry.authoring.fastapi_style import to_upload
from inferry.authoring.frames import to_frame, to_polars
from inferry.authoring.hints import DATES, SCALARS, Hint, HintError, array_field
from inferry.authoring.markers import Columns
from inferry.authoring.pydantic_hints import PydanticType, field_of, has_pydantic_type
from inferry.core.errors import BadRow, InvalidInput, show
from inferry.core.media import Media
from inferry.core.request import is_control
from inferry.core.signature import Field, Option, open_column
from inferry.core.tensors import BadValue, RawTensor, numbers, to_array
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
    name: str, parameter: inspect.Parameter, hint: Hint | None, description: str, *, batched: bool
) -> Input | OptionParameter:
    """`name` is the name by which clients know the parameter."""
    default = parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise HintError("it cannot be passed by name")
    for marker in filter(is_pydantic_field, hint.markers if hint else ()):
        description = marker.description or description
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


def read_streamed(name: str, item: Hint, description: str) -> Input:
    """Describe the iterator that `stream` reads. The input's `read` returns the items of one input chunk."""
    if item.is_array or item.type is Any:
        refuse_constraints(item, _NO_CONSTRAINTS_REASON)
        field = array_field(name, item, is_row=False)
        found = Input(name, (field,), lambda tensors: [_read_array(name, tensors[name], item)])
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
    pydantic_type = _pydantic_type(hint)
    checked = None if pydantic_type else strict_type(hint)

    def convert(value: Any) -> Any:
        try:
            if value is None:
                return None
            return pydantic_type.from_scalar(value) if pydantic_type else msgspec.convert(value, checked)
        except (msgspec.ValidationError, BadValue) as error:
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
        return Input(name, (field,), lambda tensors: _read_array(name, tensors[name], hint))
    if hint.is_frame:
        build = to_polars if hint.is_class("polars", "DataFrame") else to_frame
        if columns := hint.marker(Columns):
            return Input(name, columns._fields, lambda tensors: build(tensors, columns._fields))
        return Input(name, (), lambda tensors: build(tensors, [open_column(key) for key in tensors]))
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
        return Input(name, (field,), lambda tensors: list(_read_array(name, tensors[name], hint)), by_row=True)
    if (media := hint.media) is not None:
        field = Field(name, media, "BYTES", (-1,), nullable=hint.allows_none)
        return _checked_input(field, to_flat, lambda data: None if data is None else _checked_media(hint.type(data)))
    if hint.is_class("starlette.datastructures", "UploadFile"):
        field = Field(name, "bytes", "BYTES", (-1,), nullable=hint.allows_none)
        return _checked_input(field, to_flat, lambda data: None if data is None else to_upload(hint.type, name, data))
    if any(each.media is not None for each in hint.walk()):
        raise HintError("media cannot be inside a list or a structure; make it a parameter of its own, one file a row")
    if (pydantic_type := _pydantic_type(hint)) is not None:
        field = field_of(name, pydantic_type.schema("validation"), nullable=hint.allows_none)
        if field.kind == "json":
            return _checked_input(field, to_flat, pydantic_type.from_json)
        return _checked_input(field, to_texts if field.kind == "text" else to_flat, pydantic_type.from_scalar)
    checked, required = strict_type(hint), strict_type(hint._replace(allows_none=False))
    if hint.type in DATES:
        field = Field(name, "text", "BYTES", (-1,), nullable=hint.allows_none, schema=DATES[hint.type])
        return _checked_input(field, to_texts, lambda text: msgspec.convert(_read_date(text, hint.type), checked))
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


def _pydantic_type(hint: Hint) -> PydanticType | None:
    """Return `None` if msgspec, which is faster, can validate the hint."""
    is_constrained_date = hint.type in DATES and any(map(is_pydantic_field, hint.markers))
    if is_constrained_date or has_pydantic_type(hint):
        return PydanticType(hint)
    try:
        strict_type(hint)
    except NeedsPydantic:
        if "pydantic" not in sys.modules:
            raise
        return PydanticType(hint)
    return None


def _read_array(name: str, tensor: RawTensor, hint: Hint | None) -> Any:
    if hint is None or hint.origin is np.ndarray or hint.type is Any:
        return to_array(tensor)
    if tensor.datatype == "BYTES":
        raise InvalidInput(f"input {show(name)}: expected numbers, got BYTES")
    torch = sys.modules["torch"]
    if tensor.datatype == "BF16":
        return torch.from_numpy(numbers(tensor).reshape(tensor.shape)).to(torch.bfloat16)
    values = torch.from_numpy(np.require(to_array(tensor), requirements="W"))
    # JSON's numbers arrive as FP64. `torch.tensor` too gives Python's floats the default dtype, which weights have.
    is_undeclared = tensor.datatype == "FP64" and array_field(name, hint, is_row=False).datatype is None
    return values.to(torch.get_default_dtype()) if is_undeclared else values


def _read_date(text: str | None, kind: type) -> datetime.date | None:
    """A date alone is midnight to a `datetime`, and midnight is that day to a `date`."""
    if text is None:
        return None
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise BadValue(f"expected an ISO date such as {DATES[kind]['examples'][0]}, got {show(text)}") from None
    if kind is datetime.date and moment.time() != datetime.time.min:
        raise BadValue(f"expected a date with no time of day, got {show(text)}")
    return moment.date() if kind is datetime.date else moment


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
            cause = f"input {show(field.name)}: {str(error)[:500]}"
            raise BadRow(cause, len(rows), math.prod(tensors[field.name].shape[:1])) from None
        return rows

    return Input(field.name, (field,), read, by_row=True, validates=True)
