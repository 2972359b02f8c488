"""A method's result: the outputs that its hint declares, and the conversion of returned values to tensors."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from inferry.authoring.fastapi_style import content_of
from inferry.authoring.hints import DATES, SCALARS, WHOLE_VALUES, Hint, array_field, is_instance_of, json_schema
from inferry.authoring.markers import Columns
from inferry.authoring.pydantic_hints import PydanticType, field_of, has_pydantic_type
from inferry.authoring.snapshots import snapshot
from inferry.core.binding import plain
from inferry.core.errors import ModelError, show
from inferry.core.media import MEDIA, Media, to_file_bytes
from inferry.core.signature import Field, shape_fits
from inferry.core.tensors import BadValue, RawTensor, concatenate
from inferry.core.values import frame_columns, from_array, from_json_values, from_nested, is_frame


class UntypedRow(NamedTuple):
    """One row of a batch's output, whose datatype will be inferred from the values of its own request alone."""

    value: Any
    field: Field | None


#: An output with an entry for each row, since the rows of different requests may differ in shape or datatype.
Rows: TypeAlias = list[RawTensor | UntypedRow]
Outputs: TypeAlias = Mapping[str, RawTensor | Rows]

_DEFAULT_NAME = "output"
_MAX_FILLED_VALUES = 4_000_000
#: No datatype holds values from two of these groups.
_SCALAR_GROUPS = (str, (bool, np.bool_), (int, float, np.number))


class Results:
    """Converts a method's results. With `by_row`, each row has its own result, from a batched call or its own call."""

    def __init__(
        self, hint: Hint | None, *, batched: bool, by_row: bool, dump_options: Mapping[str, Any] | None = None
    ) -> None:
        """`dump_options` are pydantic's options for serialising a result, such as the fields to exclude."""
        self._dump_options = dump_options or {}
        self._batched = batched
        self._by_row = by_row or batched
        columnar = batched and (hint is None or hint.item is None)
        if batched and hint is not None and hint.item is not None:
            hint = hint.item
        if hint is not None and hint.type in (Any, object):
            hint = None
        #: Whether the result is one output, rather than one for each field. With `None`, each result's type decides.
        self._is_single_output: bool | None = False
        self.fields: dict[str, Field] = {}
        #: The values of the fields that a result may omit.
        self._defaults: dict[str, None] = {}
        self._pydantic_type = PydanticType(hint) if hint and (dump_options or has_pydantic_type(hint)) else None
        if hint is None:
            self._is_single_output = None
        elif self._pydantic_type is not None:
            self._add_pydantic_fields(self._pydantic_type.schema("serialization"), hint, columnar)
        elif hint.is_frame:
            self.fields = {field.name: field for field in getattr(hint.marker(Columns), "_fields", ())}
        elif (members := hint.members) and not hint.allows_none:  # `None` has no fields to make outputs of.
            self.fields = {name: self._field(name, member, columnar) for name, member in members.items()}
            self._defaults = dict.fromkeys(name for name, member in members.items() if member.allows_none)
        elif hint.allows_none or not hint.is_mapping:
            self._is_single_output = True
            self.fields = {_DEFAULT_NAME: self._field(_DEFAULT_NAME, hint, columnar)}
        self._takes_text = hint is None or hint.type is str

    def _add_pydantic_fields(self, schema: dict[str, Any], hint: Hint, columnar: bool) -> None:
        """A model's outputs are the keys that it is serialised with, which include aliases and computed fields."""
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        record = schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        if self._dump_options:  # The keys may then differ from the schema's, and between rows.
            self._is_single_output, self.fields = True, {_DEFAULT_NAME: Field(_DEFAULT_NAME, "json", "BYTES", (-1,))}
        elif hint.allows_none or "properties" not in record:
            self._is_single_output = True
            self.fields = {_DEFAULT_NAME: field_of(_DEFAULT_NAME, schema, nullable=hint.allows_none)}
        elif not record.get("additionalProperties"):
            for name, member in record["properties"].items():
                member_schema = member.get("items", member) if columnar else member
                self.fields[name] = field_of(name, member_schema | definitions, nullable=False)

    def _field(self, name: str, hint: Hint, columnar: bool) -> Field:
        if columnar and hint.item is not None:
            hint, columnar = hint.item, False
        if hint.is_array:
            return array_field(name, hint, is_row=self._by_row and not columnar)
        if (media := hint.media) is not None:
            return Field(name, media, "BYTES", (-1,), nullable=hint.allows_none)
        if hint.type in DATES:
            return Field(name, "text", "BYTES", (-1,), nullable=hint.allows_none, schema=DATES[hint.type])
        if hint.type is Any or hasattr(hint.type, "__array__"):
            return Field(name)
        kinds = {type(choice) for choice in hint.choices} or {hint.type}
        if len(kinds) == 1 and kinds <= SCALARS.keys():
            return Field(name, *SCALARS[kinds.pop()], (-1,), nullable=hint.allows_none)
        return Field(name, "json", "BYTES", (-1,), schema=json_schema(hint), holds=hint.holds)

    def of_call(self, result: Any) -> dict[str, RawTensor]:
        """Return the outputs of the single call that is made for a request of whole tensors and tables."""
        outputs = {}
        for name, value in self._parts(result).items():
            field = self.fields.get(name)
            is_whole_tensor = hasattr(value, "__array__") and np.ndim(value) > 0
            if field is not None and field.kind == "json":
                is_whole_tensor = False
            elif field is not None and not field.one_per_row:
                is_whole_tensor = is_whole_tensor or field.shape is not None
            outputs[name] = _tensor(name, value if is_whole_tensor or is_frame(result) else [value], field)
        return outputs

    def of_chunk(self, result: Any) -> Mapping[str, RawTensor]:
        """Return the outputs of one item that a stream has yielded."""
        if type(result) is str and result.isascii() and self._takes_text:  # This is the fast path for tokens.
            return {_DEFAULT_NAME: RawTensor("BYTES", (1,), [result.encode()], "text")}
        return cast(Mapping[str, RawTensor], self.of_rows([result])) if self._by_row else self.of_call(result)

    def of_batch(self, result: Any) -> Outputs:
        """Return the outputs of a batched call, whose result is either a list of rows or a set of columns."""
        if self._is_single_output and type(result) is np.ndarray:
            return {_DEFAULT_NAME: _tensor(_DEFAULT_NAME, result, self.fields[_DEFAULT_NAME])}
        if isinstance(result, list) or type(result) is tuple:
            return self.of_rows(result)
        return {name: self._column(name, column) for name, column in self._parts(result).items()}

    def of_rows(self, results: Sequence[Any]) -> Outputs:
        rows = [self._parts(result) for result in results]
        names = list(rows[0]) if rows else list(self.fields or [_DEFAULT_NAME])
        if (other := next((row for row in rows if row.keys() != rows[0].keys()), None)) is not None:
            if self.fields or self._batched:  # In a batch, one request's keys must not appear in another's result.
                raise ModelError(f"one row's result has the fields {names}, and another's {list(other)}")
            names = _all_keys(rows)
        return {name: self._column(name, [row.get(name) for row in rows]) for name in names}

    def _column(self, name: str, column: Any) -> RawTensor | Rows:
        field = self.fields.get(name)
        if self._batched and (field is None or field.datatype is None) and (rows := _python_rows(column)):
            return [UntypedRow(snapshot(row), field) for row in rows]
        return _stacked(name, column, field)

    def _parts(self, result: Any) -> Mapping[str, Any]:
        """Return a result's values by output name."""
        if hasattr(result, "status_code") and is_instance_of(result, "starlette.responses", "Response"):
            result = content_of(result)
        if self._pydantic_type is not None:
            result = self._pydantic_type.to_json_value(result, self._dump_options)
        elif not self._is_single_output and hasattr(type(result), "model_dump"):
            result = result.model_dump(mode="json", by_alias=True)
        if self._is_single_output:
            return {_DEFAULT_NAME: result}
        parts: Mapping[Any, Any]
        if isinstance(result, Mapping):
            parts = self._defaults | {str(name): value for name, value in result.items()}
        elif is_frame(result):
            try:
                parts = frame_columns(result)
            except BadValue as error:
                raise ModelError(f"the returned table: {error}") from None
        elif dataclasses.is_dataclass(result) and not isinstance(result, WHOLE_VALUES):
            parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        elif isinstance(result, tuple) and hasattr(result, "_asdict"):
            parts = result._asdict()
        elif result is None:
            raise ModelError("the model returned None; return a value, or allow None in its hint")
        elif self._is_single_output is None:
            return {_DEFAULT_NAME: result}
        else:
            raise ModelError(f"the model returned {type(result).__name__}, which does not match its hint")
        return {name: parts[name] for name in self.fields if name in parts} if self.fields else parts


def join_rows(name: str, rows: Rows) -> RawTensor:
    """Join the rows of one request into one output tensor."""
    untyped = [row for row in rows if isinstance(row, UntypedRow)]
    if untyped and len(untyped) == len(rows):
        stacked = _stacked(name, [row.value for row in untyped], untyped[0].field)
        return stacked if isinstance(stacked, RawTensor) else join_rows(name, stacked)
    tensors = [row if isinstance(row, RawTensor) else join_rows(name, [row]) for row in rows]
    forms = list(dict.fromkeys(f"{row.datatype}{list(row.shape[1:])}" for row in tensors))
    if len(forms) > 1:
        raise ModelError(f"output {show(name)}: the rows of one request must be alike, got {forms[0]} and {forms[1]}")
    return concatenate(tensors)


def _all_keys(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that any row has. Each becomes an output with a value in every row."""
    keys = list({key: None for row in rows for key in row})
    if len(rows) * len(keys) > _MAX_FILLED_VALUES:
        raise ModelError(
            f"the results of {len(rows)} rows with {len(keys)} different keys make over {_MAX_FILLED_VALUES} values; "
            "return such a dict under one key"
        )
    return keys


def _python_rows(column: Any) -> Sequence[Any]:
    """Return the rows of a column that has no dtype of its own, or no rows for any other column."""
    column = plain(column) if hasattr(column, "to_frame") else column
    if isinstance(column, np.ndarray) and column.dtype == object and column.ndim:
        return list(column)
    return column if isinstance(column, list | tuple) else ()


def _stacked(name: str, column: Any, field: Field | None) -> RawTensor | Rows:
    if isinstance(column, list) and column and all(hasattr(row, "__array__") for row in column):
        arrays = field is None or field.kind == "tensor"
        if arrays and len({np.shape(row) for row in column}) > 1:
            return [_tensor(name, row[None], field) for row in column]
        if arrays and all(isinstance(row, np.ndarray) for row in column):
            column = np.stack(column)
        elif arrays:
            column = np.stack([np.asarray(row.detach().cpu() if hasattr(row, "detach") else row) for row in column])
    return _tensor(name, column, field)


def _tensor(name: str, value: Any, field: Field | None) -> RawTensor:
    try:
        if field is not None and field.kind == "tensor" and type(value) is np.ndarray:
            tensor = from_array(value, field.datatype)
        elif field is not None and field.kind == "json":
            return from_json_values(value)
        else:
            if field is None and isinstance(value, list) and value and isinstance(value[0], Media):
                field = Field(name, value[0].kind, "BYTES", (-1,))
            value = list(map(to_file_bytes, value)) if field is not None and field.kind in MEDIA else plain(value)
            tensor = from_nested(value, field.datatype) if field and field.datatype else _infer_tensor(value)
        if field is not None:
            _check(tensor, field)
    except BadValue as error:
        raise ModelError(f"output {show(name)}: {error}") from None
    return tensor


def _infer_tensor(value: Any) -> RawTensor:
    """Convert an output of undeclared datatype. Nested or mixed values become one JSON value for each row."""
    if isinstance(value, list) and _needs_json(set(map(type, value))):
        return from_json_values(value)
    return from_nested(value)


def _needs_json(kinds: set[type]) -> bool:
    is_nested = any(
        issubclass(kind, list | tuple | Set | Mapping) or dataclasses.is_dataclass(kind) or hasattr(kind, "model_dump")
        for kind in kinds
    )
    groups = {next((group for group in _SCALAR_GROUPS if issubclass(kind, group)), None) for kind in kinds}
    return is_nested or len(groups - {None}) > 1


def _check(tensor: RawTensor, field: Field) -> None:
    if field.shape is not None and not shape_fits(tensor.shape, field.shape):
        if tensor.shape != (0,):
            raise BadValue(f"expected shape {list(field.shape)}, got {list(tensor.shape)}")
        tensor.shape = (0, *(max(size, 0) for size in field.shape[1:]))  # An empty list has no row shape.
    if tensor.missing and field.one_per_row and not field.nullable:
        raise BadValue(f"expected a value, got None at row {tensor.missing[0]}")
    if field.kind in ("bytes", "image", "audio", "video"):
        tensor.content = field.kind
