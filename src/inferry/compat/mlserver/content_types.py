"""Applies MLServer's content types to the inputs of a model that does not decode them itself."""

import binascii
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from inferry.core import tabular
from inferry.core.binding import sole_input
from inferry.core.errors import InvalidInput, show
from inferry.core.signature import Field, Signature
from inferry.core.tensors import FLOATS, BadValue, RawTensor, numbers
from inferry.core.values import cast, from_array, from_nested, to_flat
from inferry.wire.json import decode_any


def decode(
    inputs: Mapping[str, RawTensor], request_type: object, input_types: Mapping[str, object], signature: Signature
) -> Mapping[str, RawTensor]:
    """Return the inputs under the model's names. `np`, `str` and `datetime` need no conversion of their values."""
    fields = {field.name: field for field in signature.all_inputs}
    for name, content_type in input_types.items():
        if content_type in ("base64", "pd_json") and name in inputs and inputs[name].datatype == "BYTES":
            inputs = {**inputs, name: _decoded(name, inputs[name], content_type, fields.get(name))}
    sole = sole_input(signature)
    if len(inputs) == 1 and request_type != "pd":
        [name] = inputs
        if name not in fields and len(signature.inputs) == 1 and not signature.features:
            inputs = {signature.inputs[0].name: inputs[name]}
    elif signature.tabular and tabular.has_column_names(signature):
        if any(name not in fields for name in inputs):
            inputs = tabular.with_model_columns(signature, inputs)
    elif request_type == "pd" and fields.keys().isdisjoint(inputs) and not signature.open_inputs:
        inputs = _by_position(inputs, signature, sole)
    if signature.tabular or not any(field.kind == "tensor" for field in fields.values()):
        return inputs
    return {name: _fitted(name, tensor, fields.get(name)) for name, tensor in inputs.items()}


def _decoded(name: str, tensor: RawTensor, content_type: object, field: Field | None) -> RawTensor:
    if content_type == "base64":
        return replace(tensor, data=list(map(_from_base64, tensor.data)), content="")
    if field is not None and field.kind == "json":
        return tensor
    try:
        return from_nested([text and decode_any(text) for text in to_flat(tensor)])
    except (BadValue, InvalidInput) as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None


def _from_base64(data: bytes) -> bytes:
    """As in MLServer, a value that is not base64 is taken to be the bytes themselves."""
    try:
        return binascii.a2b_base64(data, strict_mode=True)
    except binascii.Error:
        return data


def _by_position(inputs: Mapping[str, RawTensor], signature: Signature, sole: Field | None) -> Mapping[str, RawTensor]:
    """Give the columns of a DataFrame to a model that knows no names."""
    columns = list(inputs.values())
    if len(columns) == len(signature.inputs) and all(field.one_per_row for field in signature.inputs):
        return {field.name: column for field, column in zip(signature.inputs, columns, strict=True)}
    is_table = len({each.shape[:1] for each in columns}) == 1 and all(each.shape[1:] in ((), (1,)) for each in columns)
    if sole is None or not is_table or any(each.datatype == "BYTES" for each in columns):
        return inputs
    arrays = [numbers(cast(each, "FP64") if each.missing else each) for each in columns]
    return {sole.name: from_array(np.column_stack(arrays))}


def _fitted(name: str, tensor: RawTensor, field: Field | None) -> RawTensor:
    """The codecs add an axis to a vector, and keep the precision that the client's array happened to have."""
    if field is None or field.kind != "tensor":
        return tensor
    if field.shape is not None and len(field.shape) == 1 and tensor.shape[1:] == (1,):
        tensor = replace(tensor, shape=tensor.shape[:1])
    try:
        return cast(tensor, field.datatype) if field.datatype in FLOATS and tensor.datatype in FLOATS else tensor
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None
