"""The JSON of `POST /v1/models/NAME:predict`: instances in and predictions out, or inputs in and outputs out."""

import base64
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from inferry.core import tabular
from inferry.core.batch_response import BatchResponse
from inferry.core.binding import bind, sole_input
from inferry.core.errors import ErrorTag, InvalidInput, TooLarge, show, suggest
from inferry.core.record_inputs import record_schema
from inferry.core.request import Request, Response, check_name_count
from inferry.core.signature import Description, Field, Signature, shape_fits
from inferry.core.tensors import Buffer, RawTensor, elements
from inferry.core.values import from_base64, to_flat
from inferry.wire import json_arrays
from inferry.wire.json import MAX_VALUES
from inferry.wire.json import decode as decode_json

#: TensorFlow Serving's name for a model's main method.
DEFAULT_SIGNATURE = "serving_default"


class Instances(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The JSON body of a `:predict` request."""

    instances: list[Any] | UnsetType = UNSET
    parameters: dict[str, Any] | None = None
    outputs: tuple[str, ...] | None = None
    id: str | None = None
    #: This is TensorFlow Serving's way to name a method.
    signature_name: str | None = None
    #: In place of `instances`: a whole tensor for each input by name, or for the only input.
    inputs: Any = UNSET

    def __post_init__(self) -> None:
        if (self.instances is UNSET) == (self.inputs is UNSET):
            raise ValueError("Expected exactly one of the fields `instances` and `inputs`")


_DECODER = msgspec.json.Decoder(Instances)
_encode = msgspec.json.Encoder().encode


def decode_large(body: Buffer, description: Description) -> Request | None:
    """Decode a large body of numeric rows for a model's only tensor. Return `None` if the body needs `decode`."""
    rest, arrays = json_arrays.extract(body, b"instances")
    if not arrays:
        rest, arrays = json_arrays.extract(body, b"inputs")
    if len(arrays) != 1:
        return None
    [(name, text)] = arrays.items()
    try:
        message = decode(rest.replace(quoted := b'"%b"' % name.encode(), b"[%b]" % quoted))
    except InvalidInput:
        return None
    sole = sole_input(choose_signature(message, description))
    if [name] not in (message.instances, message.inputs) or sole is None or sole.one_per_row:
        return None
    tensor = json_arrays.read(text, sole.datatype)
    if tensor is None or len(tensor.shape) < 2 or not (sole.shape is None or shape_fits(tensor.shape, sole.shape)):
        return None
    return _request(message, {sole.name: tensor})


def decode(body: Buffer) -> Instances:
    try:
        return decode_json(_DECODER, body)
    except InvalidInput as error:
        if ErrorTag.STRUCTURE not in error.tags:
            raise
        form = '{"instances": [...]}, with "parameters" and "outputs" if you like'
        raise InvalidInput(f"{error}; send {form}") from None


def choose_signature(message: Instances, description: Description) -> Signature:
    """Return the method that the body names. A `signature_name` becomes the parameter `method`."""
    if (name := message.signature_name) and name not in (DEFAULT_SIGNATURE, description.main.name):
        if name not in description.signatures:
            advice = suggest(name, [DEFAULT_SIGNATURE, *description.signatures])
            raise InvalidInput(f"unknown signature_name {show(name)}; {advice}").tagged(ErrorTag.WRONG_NAME)
        message.parameters = {**(message.parameters or {}), "method": name}
    return description.choose(message.parameters, streamed=False)


def to_request(message: Instances, signature: Signature) -> Request:
    check_name_count(max(len(message.parameters or ()), len(message.outputs or ())))
    if message.instances is UNSET:
        return _request(message, bind(signature, _tensors_by_name(message.inputs, signature)))
    columns = columns_of(message.instances, signature)
    structured = {field.name for field in signature.all_inputs if field.kind == "json"}
    for name, values in columns.items():
        if name not in structured and any(type(value) is dict for value in values):
            columns[name] = [unwrap_bytes(name, value) for value in values]
    for field in signature.inputs:
        if field.unbatched and field.name in columns:
            columns[field.name] = _unbatched_value(field, columns[field.name])
    return _request(message, bind(signature, columns))


def _request(message: Instances, inputs: Mapping[str, RawTensor]) -> Request:
    is_columnar = message.instances is UNSET
    return Request(inputs, message.parameters, message.outputs or (), message.id or "", is_columnar=is_columnar)


def _tensors_by_name(inputs: Any, signature: Signature) -> dict[str, Any]:
    """Read the columnar form. An input with one value for each row may be given a single value."""
    if type(inputs) is list and inputs and (signature.tabular or type(inputs[0]) is dict):
        inputs = columns_of(inputs, signature)  # KServe's servers take rows here too.
    elif type(inputs) is not dict or inputs.keys() == {"b64"}:
        if (sole := sole_input(signature)) is None:
            raise InvalidInput(f"inputs: expected an object with a tensor for each input, got {show(inputs)}")
        inputs = {sole.name: inputs}
    check_name_count(len(inputs))
    fields, tensors = {field.name: field for field in signature.all_inputs}, {}
    for name, value in inputs.items():
        field = fields.get(name)
        if field is not None and field.one_per_row and type(value) is not list:
            value = [value]  # noqa: PLW2901
        is_bytes = field is None or (field.kind != "json" and field.datatype in (None, "BYTES"))
        tensors[name] = _with_bytes(name, value) if is_bytes else value
    return tensors


def _with_bytes(name: str, value: Any) -> Any:
    if type(value) is list and not {list, dict}.isdisjoint(map(type, value)):
        return [_with_bytes(name, each) for each in value]
    return unwrap_bytes(name, value)


def _unbatched_value(field: Field, values: list[Any]) -> Any:
    """The instances either hold one row of the input each, or all repeat its whole value."""
    if None in values:
        raise InvalidInput(f"instance {values.index(None)}: give input {show(field.name)} in every instance or in none")
    rank, element = 0, values[0]
    while type(element) is list and element:
        rank, element = rank + 1, element[0]
    if field.shape and rank < len(field.shape):
        return values
    if any(value != values[0] for value in values):
        raise InvalidInput(
            f"input {show(field.name)} applies to the whole request, so it must be the same in every instance"
        )
    return values[0]


def encode_response(response: Response) -> bytes:
    """Encode one prediction per row, or only one if the outputs have no rows in common. NaN becomes null."""
    return _encode({"predictions": predictions_of(response.outputs)})


def encode_columnar(response: Response) -> bytes:
    """Encode each output whole, by name. An only output has no name."""
    outputs = {name: nested_values(tensor) for name, tensor in response.outputs.items()}
    return _encode({"outputs": next(iter(outputs.values())) if len(outputs) == 1 else outputs})


def encode_batch(batch: BatchResponse) -> list[bytes]:
    return [_encode({"predictions": own}) for own in batch.cut(predictions_of(batch.outputs))]


def predictions_of(outputs: Mapping[str, RawTensor]) -> list[Any]:
    columns = list(map(nested_values, outputs.values()))
    counts = {tensor.shape[:1] for tensor in outputs.values()}
    if len(counts) != 1 or () in counts:
        columns = [[value] for value in columns]
    if len(columns) > 1:
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    return columns[0] if columns else []


def columns_of(rows: list[Any], signature: Signature) -> dict[str, list[Any]]:
    """Return the rows' values by input name."""
    if not rows:
        raise InvalidInput("expected at least one instance, got none")
    sole = sole_input(signature)
    first = rows[0]
    named = type(first) is dict and first.keys() != {"b64"}
    if named and sole is not None and sole.kind == "json":
        # The object may be the input's own value. It maps names to inputs only if all its keys are known names.
        known = {field.name for field in signature.all_inputs} | {option.name for option in signature.options}
        named = sole.name in first and first.keys() <= known and not _is_own_value(first, sole)
    if named:
        for index, row in enumerate(rows):
            if type(row) is not dict:
                raise InvalidInput(f"instance {index}: expected an object, like instance 0, got {show(row)}")
        keys = {name: None for row in rows for name in row}
        check_name_count(len(keys))
        if len(rows) * len(keys) > MAX_VALUES:  # A key that one row has takes a cell in every row.
            raise TooLarge(f"{len(rows)} instances with {len(keys)} different keys make over {MAX_VALUES} values")
        if signature.tabular:
            return _table_columns(rows, keys, signature)
        if sum(map(len, rows)) < len(rows) * len(keys):
            _reject_missing_inputs(rows, [field for field in signature.all_inputs if field.name in keys])
        return {name: [row.get(name) for row in rows] for name in keys}
    names = [field.name for field in signature.all_inputs]
    is_table = bool(names) and all(field.nullable for field in signature.all_inputs)
    # In a matrix, integers become floats. Code that reads a column of unknown type may notice that.
    is_matrix = signature.features and all(field.datatype or field.unused for field in signature.inputs)
    if is_table and type(first) is list and not (is_matrix and _only_numbers(rows)):
        for index, row in enumerate(rows):
            if type(row) is not list or len(row) != len(names):
                raise InvalidInput(f"instance {index}: expected a list of {len(names)} values, one a column")
        return {name: [row[index] for row in rows] for index, name in enumerate(names)}
    if sole is not None and type(first) is not list and (len(names) == 1 or sole.name in names):
        return {sole.name if len(names) > 1 else names[0]: rows}
    if sole is None or (is_table and type(first) is not list):
        wanted = f"the keys {', '.join(map(show, names[:20]))}" if names else "a key for each column"
        raise InvalidInput(f"expected each instance to be an object with {wanted}, got {show(first)}")
    return {sole.name: rows}


def _table_columns(rows: list[dict[str, Any]], keys: Collection[str], signature: Signature) -> dict[str, list[Any]]:
    """A row may omit a column of a tabular model, unless the row has a key that the model does not know."""
    if sum(map(len, rows)) == len(rows) * len(keys):
        return {key: [row[key] for row in rows] for key in keys}
    named_rows = []
    for index, row in enumerate(rows):
        names = tabular.column_names(signature, row)
        unknown = {key: value for key, value in row.items() if key not in names}
        try:
            tabular.reject_misspelt_column(signature, unknown, set(names.values()))
        except InvalidInput as error:
            raise InvalidInput(f"instance {index}: {error}") from None
        named_rows.append({name: row[key] for key, name in names.items()} | (unknown if signature.open_inputs else {}))
    absent = {field.name: tabular.absent_value(field) for field in signature.inputs}
    columns = {name: None for row in named_rows for name in row}
    return {name: [row.get(name, absent.get(name)) for row in named_rows] for name in columns}


def _reject_missing_inputs(rows: list[dict[str, Any]], fields: list[Field]) -> None:
    """Reject a row that omits a required input. The key would count as null, which a float would accept as NaN."""
    for field in fields:
        for index, row in enumerate(() if field.nullable or field.optional else rows):
            if field.name not in row:
                raise InvalidInput(f"instance {index}: missing input {show(field.name)} ({field})")


def _only_numbers(rows: list[Any]) -> bool:
    return all(type(row) is list and {int, float, type(None)}.issuperset(map(type, row)) for row in rows)


def _is_own_value(row: dict[str, Any], field: Field) -> bool:
    """Return whether a row that has the input's name as a key is the input's value, which has a field of that name."""
    schema, inner = record_schema(field), row[field.name]
    if field.name not in (properties := schema.get("properties", {})):
        return field.is_whole_row
    required = set(schema.get("required", ()))
    if type(inner) is not dict or not required <= inner.keys() <= properties.keys():
        return True
    if field.name in inner or not required <= row.keys() or properties[field.name].get("type", "object") != "object":
        return False
    raise InvalidInput(
        f"instance 0: {show(field.name)} may be the input or its field of the same name; give both, as in "
        f"{{{show(field.name)}: {{{show(field.name)}: ...}}}}"
    )


def unwrap_bytes(name: str, value: Any) -> Any:
    """Decode `{"b64": ...}`, which is TensorFlow Serving's way to put bytes in JSON. Other values are unchanged."""
    if type(value) is not dict or value.keys() != {"b64"}:
        return value
    try:
        return from_base64(str.encode(value["b64"]))
    except (ValueError, TypeError):
        raise InvalidInput(f"input {show(name)}: expected base64, got {show(value['b64'])}") from None


def json_values(tensor: RawTensor) -> list[Any]:
    """Return a tensor's elements as a flat list of JSON values."""
    values = to_flat(tensor)
    if tensor.datatype == "BYTES":
        return [None if value is None else _string(value, tensor.content) for value in values]
    return values


def nested_values(tensor: RawTensor) -> Any:
    """Return a tensor as nested lists of JSON values."""
    values, shape = json_values(tensor), tensor.shape
    if len(shape) == 2 and values:
        return [values[start : start + shape[1]] for start in range(0, len(values), shape[1])]
    return values if len(shape) == 1 else elements(values, shape).tolist()


def _string(value: bytes, content: str) -> Any:
    if content == "json":
        return msgspec.Raw(value)
    if content in ("", "text"):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return {"b64": base64.b64encode(value).decode()}
