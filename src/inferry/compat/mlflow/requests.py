"""Turns a body of `/invocations` into a request: enforces MLflow's signature, and matches the data to the model.

These functions do no I/O, so that a helper process can run them.
"""

from typing import Any, NamedTuple

import numpy as np

from inferry.compat.mlflow import payloads
from inferry.compat.mlflow.metadata import BY_CLASS, INVOCATIONS, Metadata, metadata_in
from inferry.compat.mlflow.payloads import Table
from inferry.compat.mlflow.responses import Form
from inferry.compat.mlflow.schema import fields_of
from inferry.core import tabular
from inferry.core.binding import bind, reshape_rows, sole_input
from inferry.core.errors import ErrorTag, InvalidInput, show
from inferry.core.memo import per_object
from inferry.core.record_inputs import takes_objects
from inferry.core.request import Request
from inferry.core.signature import Description, Field, Signature, shape_fits
from inferry.core.tensors import Buffer, RawTensor, elements, to_array
from inferry.core.values import to_flat, to_texts
from inferry.protocols.v1.bodies import read_table
from inferry.wire import instances

JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"


class Invocation(NamedTuple):
    """A request, and the form of its response."""

    request: Request
    form: Form


@per_object
def metadata_of(description: Description) -> Metadata:
    return metadata_in(description.metadata)


def is_pyfunc(description: Description) -> bool:
    """Return whether the model's worker parses a body itself."""
    return bool(description.metadata) and INVOCATIONS in description.signatures


def decode(body: Buffer, media_type: str, description: Description) -> Invocation:
    if is_pyfunc(description):
        inputs = {"body": RawTensor("BYTES", (1,), [bytes(body)])}
        return Invocation(Request(inputs, {"method": INVOCATIONS, "body_type": media_type}), Form.ENCODED)
    metadata, signature = metadata_of(description), description.choose(None, streamed=False)
    if media_type == CSV and not (metadata.has_columns and metadata.has_names):
        request = read_table(body, b"", signature)
        request.outputs = _outputs(signature)
        return Invocation(request, _form(metadata, signature, is_frame=metadata.has_columns or not metadata.inputs))
    lines = None
    if media_type == CSV:
        request = read_table(body, b"", _signature_of(fields_of(metadata.inputs)))
        data, params, lines = (
            Table(list(request.inputs), list(map(_values, request.inputs.values()))),
            None,
            request.lines,
        )
    else:
        data, params = payloads.parse(body)
    if metadata.has_columns:
        data = _enforce_columns(data if isinstance(data, Table) else payloads.table_of_rows(data), metadata)
    is_frame = isinstance(data, Table) and data.is_frame
    if metadata.inputs and not metadata.has_columns:
        data, is_frame = _enforce_tensors(data, metadata), False
    inputs = bind(signature, _by_input(data, signature))
    options = _options(params, metadata, signature)
    return Invocation(Request(inputs, options, _outputs(signature), lines=lines), _form(metadata, signature, is_frame))


def _form(metadata: Metadata, signature: Signature, is_frame: bool) -> Form:
    if metadata.flavor == "onnx":
        return Form.RECORDS if is_frame else Form.BY_NAME
    return Form.TABULAR if signature.tabular else Form.ROWS


def _options(params: Any, metadata: Metadata, signature: Signature) -> dict[str, Any] | None:
    """As in MLflow, a param that the model does not declare is ignored."""
    if params is None or not (metadata.params or signature.options):
        return None
    if not isinstance(params, dict):
        raise InvalidInput(f"params: expected an object, got {show(params)}").tagged(ErrorTag.OPTIONS)
    for param in metadata.params:
        if param.name in params:
            param.check(params[param.name])
    return (
        None if metadata.flavor else {each.name: params[each.name] for each in signature.options if each.name in params}
    )


def _outputs(signature: Signature) -> tuple[str, ...]:
    """Ask for an ONNX classifier's scores by class, in place of their matrix."""
    by_class = {
        each.name.removesuffix(BY_CLASS): each.name for each in signature.outputs if each.name.endswith(BY_CLASS)
    }
    return tuple(by_class.get(each.name, each.name) for each in signature.outputs if by_class and not each.optional)


def _enforce_columns(table: Table, metadata: Metadata) -> Table:
    """Return the signature's columns in its order, with their values converted to its types."""
    fields = fields_of(metadata.inputs)
    if not metadata.has_names:
        if len(table.columns) < len(fields):
            raise _mismatch(f"expected {len(fields)} columns, got {len(table.columns)}")
        given = dict(zip((field.name for field in fields), table.columns, strict=False))
    elif table.names is None and len(fields) == len(table.columns) == 1:
        given = {fields[0].name: table.columns[0]}
    else:
        given = dict(zip(table.names or map(str, range(len(table.columns))), table.columns, strict=True))
    _require_inputs(fields, given)
    columns = {field.name: _values(_convert(given[field.name], field)) for field in fields if field.name in given}
    return Table(list(columns) if metadata.has_names else None, list(columns.values()))


def _enforce_tensors(data: Any, metadata: Metadata) -> Any:
    """Return an array, or a table of arrays if the signature has names."""
    fields = fields_of(metadata.inputs)
    if metadata.has_names:
        if not isinstance(data, Table):
            data = Table([fields[0].name] if len(fields) == 1 else [], [data], False)
        given = dict(zip(data.names or (), data.columns, strict=False))
        _require_inputs(fields, given)
        arrays = [
            _array(reshape_rows(given[each.name], each) if data.is_frame else given[each.name], each) for each in fields
        ]
        return Table([field.name for field in fields], arrays, False)
    if isinstance(data, Table):
        if not data.is_frame:
            raise InvalidInput("the model's signature has one tensor with no name, so expected a list, got an object")
        data = reshape_rows(data.columns[0], fields[0]) if len(data.columns) == 1 else data.rows
    return _array(data, fields[0])


def _require_inputs(fields: tuple[Field, ...], given: dict[str, Any]) -> None:
    if missing := [field.name for field in fields if not field.optional and field.name not in given]:
        got = ", ".join(map(show, list(given)[:20])) or "none"
        raise _mismatch(f"the model's signature needs the inputs {', '.join(map(show, missing[:20]))}; got {got}")


def _array(values: Any, field: Field) -> Any:
    if field.datatype is None:  # A tensor of objects may mix text and numbers.
        return values
    tensor = _convert(values, field)
    return elements(to_texts(tensor), tensor.shape).tolist() if tensor.datatype == "BYTES" else to_array(tensor)


def _convert(values: Any, field: Field) -> RawTensor:
    if field.datatype == "BOOL" and isinstance(values, list):
        values = [bool(each) if isinstance(each, int) and each in (0, 1) else each for each in values]
    [tensor] = bind(_signature_of((field,)), {field.name: values}).values()
    if field.shape is not None and not shape_fits(tensor.shape, field.shape):
        problem = f"input {show(field.name)}: expected shape {list(field.shape)}, got {list(tensor.shape)}"
        raise InvalidInput(problem) if field.one_per_row else _mismatch(problem)
    if tensor.missing and not field.nullable:
        raise InvalidInput(f"input {show(field.name)}: expected a value, got null at element {tensor.missing[0]}")
    return tensor


def _signature_of(fields: tuple[Field, ...]) -> Signature:
    """As in a table, a number or a date may then be given as text."""
    return Signature("predict", fields, (), tabular=True)


def _values(tensor: RawTensor) -> Any:
    """A column of float32 stays an array, so that a model which takes any dtype gets that one."""
    if tensor.datatype == "FP32":
        return to_array(tensor)
    return to_texts(tensor) if tensor.datatype == "BYTES" else to_flat(tensor)


def _by_input(data: Any, signature: Signature) -> dict[str, Any]:
    """Match a table to the model's inputs by name if the model has names, and otherwise by position."""
    sole = sole_input(signature)
    if isinstance(data, np.ndarray) and sole is not None and (data.ndim > 1 or not signature.tabular):
        return {sole.name: data}
    if not isinstance(data, Table):
        return instances.columns_of(data.tolist() if isinstance(data, np.ndarray) else data, signature)
    if data.names is not None:
        given = dict(zip(data.names, data.columns, strict=True))
        known = tabular.column_names(signature, given)
        if sole is not None and takes_objects(sole) and (data.objects or not known):
            objects = data.objects or [dict(zip(data.names, row, strict=True)) for row in data.rows]
            return instances.columns_of(objects, signature)
        if signature.tabular and (known or not _takes_positions(signature, data.names)):
            return given
        if known or signature.open_inputs or sole is None:
            return given if signature.open_inputs or not known else {name: given[key] for key, name in known.items()}
    if len(data.columns) > 1 and not data.is_frame:  # The keys of an object have no order.
        raise InvalidInput("the model knows no names for its columns, so give its rows as lists")
    if len(data.columns) == 1 and sole is not None:
        return {sole.name: reshape_rows(data.columns[0], sole)}
    return instances.columns_of(data.rows, signature)


def _takes_positions(signature: Signature, names: list[str]) -> bool:
    """Return whether a tabular model records no names, or the table's names are only the numbers of its columns."""
    is_numbered = names == [str(index) for index in range(len(names))]
    return not signature.open_inputs and (is_numbered or not tabular.has_column_names(signature))


def _mismatch(problem: str) -> InvalidInput:
    return InvalidInput(problem).tagged(ErrorTag.SIGNATURE)
