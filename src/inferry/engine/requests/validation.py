"""Validates a request against a signature before it is queued, so that one client's mistake cannot fail a batch."""

import math
from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from inferry.core.columns import Columns, Schema, schema_of
from inferry.core.errors import ErrorTag, InvalidInput, show, suggest
from inferry.core.media import MEDIA
from inferry.core.memo import remember
from inferry.core.request import EXACT, Request, is_control
from inferry.core.signature import Field, Option, Signature, open_column, shape_fits
from inferry.core.tensors import FLOATS, BadValue, RawTensor, byte_size, elements
from inferry.core.values import cast, from_json_values, to_flat, to_texts

#: Parameters that other servers' clients add by themselves.
_IGNORED = frozenset({"content_type", "headers"})
_RESERVED = frozenset({"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers"})
_RESERVED |= {"binary_data_output", "triton_enable_empty_final_response"}
#: No request of up to this size is costly to validate.
SMALL_REQUEST_BYTES = 128 * 1024
_MAX_INLINE_ELEMENTS = 100_000
_MAX_INLINE_INPUTS = 4096
_MAX_INLINE_MEDIA_BYTES = 4 << 20
#: Tensors with these contents were encoded from text by the server itself, so they are valid UTF-8.
_UTF8 = ("text", "json")
_MAX_PLANS = 256
_MAX_PLANNED_INPUTS = 512
#: Columns that take more memory than this become tensors at once, so that joining a batch stays quick.
_MAX_COLUMNS_MEMORY = 128 * 1024
#: A request with more rows of categories than this shares no batch.
_MAX_CATEGORY_ROWS = 4096
_METADATA, _MISSING = attrgetter("datatype", "shape", "content"), attrgetter("missing")


class RequestInfo(msgspec.Struct, frozen=True, gc=False):
    """All that scheduling needs to know of a request that fits its signature."""

    #: The method's kind, and its name.
    method: str
    name: str
    options: dict[str, Any]
    outputs: tuple[str, ...]
    rows: int
    size: int
    #: The most rows in a batch, or 0 if this request runs alone.
    max_rows: int
    #: This key is equal for requests that may share a batch.
    batch_key: Hashable
    is_async: bool = False
    chose_outputs: bool = False
    separate: bool = False


class RequestValidator:
    """Validates and converts the requests for one signature."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._inputs = {field.name: field for field in signature.inputs}
        #: A request with exactly these inputs needs no matching.
        self._exact_names = None if any(field.replaces for field in signature.inputs) else self._inputs.keys()
        self._options = {option.name: option for option in signature.options}
        self._outputs = {field.name for field in signature.outputs}
        self._default_outputs = tuple(field.name for field in signature.outputs if not field.optional)
        #: The inputs that may come as base64 or as URLs.
        self.media = [field.name for field in signature.inputs if field.kind in MEDIA]
        has_categories = not signature.tabular and any(field.kind == "category" for field in signature.inputs)
        self._reads_values = has_categories or bool(self.media)
        #: Whether a string that is null in JSON makes no difference to the result of validation.
        self._takes_null = signature.tabular and all(field.nullable for field in signature.inputs)
        self._column_plans: dict[Hashable, tuple[Schema, RequestInfo]] = {}
        self._tensor_plans: dict[Hashable, RequestInfo] = {}

    def validate(self, request: Request) -> tuple[Mapping[str, RawTensor], RequestInfo]:
        """Return the inputs in their declared form, or raise an `InvalidInput` that says what was expected instead.

        For most requests, the result depends only on the names, datatypes and shapes of the inputs. The first request
        with these is validated in full, and its result is kept as the plan for the later ones.
        """
        columns = request.inputs
        if type(columns) is not Columns:
            return self._validate_tensors(request)
        schema = columns.schema
        if schema.text_sources and (schema.is_raw or not self._takes_null) and not columns.has_plain_text():
            return self._validate(request)
        key = (schema, columns.rows, request.outputs, *(request.parameters or ()))
        if (plan := self._column_plans.get(key)) is None:
            inputs, info = self._validate(request)
            size = columns.rows * schema.row_bytes
            if size > _MAX_COLUMNS_MEMORY or not self._is_reusable(request, inputs, info):
                return inputs, info
            if (declared := _declared_schema(schema, inputs)) is None:
                return inputs, info
            remember(self._column_plans, key, plan := (declared, replace(info, size=size)), _MAX_PLANS)
        declared, info = plan
        return (columns if declared is schema else Columns(declared, columns.rows, columns.values_by_source)), info

    def _validate_tensors(self, request: Request) -> tuple[Mapping[str, RawTensor], RequestInfo]:
        inputs = request.inputs
        if len(inputs) > _MAX_PLANNED_INPUTS or any(map(_MISSING, tensors := inputs.values())):
            return self._validate(request)
        key = (request.outputs, *(request.parameters or ()), *inputs, *map(_METADATA, tensors))
        if (info := self._tensor_plans.get(key)) is not None:
            return inputs, info
        checked, info = self._validate(request)
        if self._is_reusable(request, checked, info) and _are_unchanged_numbers(inputs, checked):
            remember(self._tensor_plans, key, info, _MAX_PLANS)
        return checked, info

    def _is_reusable(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> bool:
        """Return whether validation has read no value of an input or of a parameter."""
        parameters = request.parameters or {}
        if self._reads_values or len(inputs) != len(request.inputs):  # An input that is gone was an option.
            return False
        if self.signature.open_options:
            return not info.options and "method" not in parameters
        return self._options.keys().isdisjoint(parameters)

    def is_costly(self, request: Request) -> bool:
        """Whether validating a request that came over the network would convert or read very many elements."""
        if request.size <= SMALL_REQUEST_BYTES:
            return False
        if self.media and request.size > _MAX_INLINE_MEDIA_BYTES:
            return True
        if len(request.inputs) > _MAX_INLINE_INPUTS:
            return True
        read = [tensor for name, tensor in request.inputs.items() if self._reads_elements(name, tensor)]
        return sum(math.prod(tensor.shape) + byte_size(tensor) // 64 for tensor in read) > _MAX_INLINE_ELEMENTS

    def _reads_elements(self, name: str, tensor: RawTensor) -> bool:
        if name in self._options:
            return True
        field = self._inputs.get(name) or self.signature.features or open_column(name)
        if field.kind in ("tensor", "features"):
            return field.kind == "features" and bool(tensor.missing)
        is_unread_text = tensor.datatype == "BYTES" and tensor.content not in _UTF8 and field.kind != "bytes"
        return is_unread_text or field.kind in MEDIA or field.datatype not in (None, tensor.datatype)

    def _validate(self, request: Request) -> tuple[dict[str, RawTensor], RequestInfo]:
        signature = self.signature
        given = dict(request.inputs)
        options: dict[str, Any] = {}
        if signature.open_options:
            options = _open_options(request.parameters or {}, signature.method)
        elif request.parameters or self._options:
            options = self._read_options(request)
            given = {name: tensor for name, tensor in given.items() if name not in self._options}
        if signature.underscored and len(renamed := {key.replace(" ", "_"): given[key] for key in given}) == len(given):
            given = renamed
        fields = self._inputs if given.keys() == self._exact_names and given else self._match(given)
        inputs = {}
        key: list[Hashable] = [signature.name, *(() if signature.separate else options.items())]
        rows, counted_by, size = 1, None, 0
        runs_alone, has_nulls = False, EXACT in (request.parameters or ())
        for name, field in fields.items():
            try:
                tensor = inputs[field.name] = _conform(name, given[name], field, has_nulls=has_nulls)
                if field.unbatched:
                    runs_alone = True
                elif signature.max_batch_size or signature.max_rows or field.kind != "tensor":
                    if not tensor.shape:
                        raise BadValue("expected rows along a first axis, got shape []")
                    if counted_by is None:
                        rows, counted_by = tensor.shape[0], name
                    elif tensor.shape[0] != rows:
                        raise BadValue(f"expected {rows} rows, as in {show(counted_by)}, got {tensor.shape[0]}")
            except BadValue as error:
                raise InvalidInput(f"input {show(name)}: {error}") from None
            size += byte_size(tensor)
            key.append((field.name, tensor.datatype, field.ragged or tensor.shape[1:], self._dtype_key(tensor, field)))
        if rows > signature.max_rows > 0:
            raise InvalidInput(f"inference request batch-size must be <= {signature.max_rows}, got {rows}")
        if rows != 1 and signature.method != "predict" and not signature.separate:
            raise InvalidInput(f"input {show(counted_by)}: {signature.method} takes one row, got {rows}")
        if options:
            size += sum(len(value) for value in options.values() if isinstance(value, str | bytes))
        outputs = self._check_outputs(request.outputs) if request.outputs else self._default_outputs
        # A model may treat zero rows as a special case, so an empty request never joins a batch.
        max_rows = signature.max_batch_size if rows and not runs_alone else 0
        traits = signature.is_async, bool(request.outputs), signature.separate
        return inputs, RequestInfo(
            signature.method, signature.name, options, outputs, rows, size, max_rows, tuple(key), *traits
        )

    def _dtype_key(self, tensor: RawTensor, field: Field) -> Hashable:
        """Return the part of a column's dtype that depends on its values. Requests that differ in it share no batch."""
        is_text = tensor.datatype == "BYTES"
        if self.signature.tabular:  # The model fixes the dtype of its text columns.
            return bool(tensor.missing) and not is_text
        if field.kind == "category":  # The categories are the values that are present.
            return frozenset(to_flat(tensor)) if math.prod(tensor.shape) <= _MAX_CATEGORY_ROWS else object()
        # With a missing value, integers get a nullable dtype. If all values are missing, pandas cannot recognise text.
        return bool(tensor.missing) and (not is_text or len(tensor.missing) == len(tensor.data))

    def _match(self, given: Mapping[str, RawTensor]) -> dict[str, Field]:
        """Return the field of each given input, in the signature's order."""
        signature = self.signature
        unknown = [name for name in given if name not in self._inputs]
        if signature.features and len(given) == 1 and unknown:
            return {unknown[0]: signature.features}
        if unknown and not signature.open_inputs:
            absent = [name for name in self._inputs if name not in given]
            advice = suggest(unknown[0], absent or [*self._inputs, *self._options])
            raise InvalidInput(f"unexpected inference input {show(unknown[0])}; {advice}").tagged(ErrorTag.WRONG_NAME)
        replaced = {field.replaces: name for name, field in self._inputs.items() if field.replaces and name in given}
        for name, field in self._inputs.items():
            if name in given and name in replaced:
                raise InvalidInput(f"expected the input {show(name)} or {show(replaced[name])}, got both")
            if name not in given and not field.optional and name not in replaced:
                got = ", ".join(map(show, list(given)[:20])) or "none"
                raise InvalidInput(f"missing input {show(name)} ({field}); got {got}").tagged(ErrorTag.WRONG_NAME)
        if signature.open_inputs and not given:
            raise InvalidInput("expected the columns of a table as inputs, got none")
        declared = {name: field for name, field in self._inputs.items() if name in given}
        return declared | {name: Field(name) if signature.open_tensors else open_column(name) for name in unknown}

    def _read_options(self, request: Request) -> dict[str, Any]:
        parameters = request.parameters or {}
        for name in parameters:
            if name not in self._options and not is_control(name) and name not in _IGNORED:
                advice = suggest(name, self._options) if self._options else "this model has no options"
                raise InvalidInput(f"unknown parameter {show(name)}; {advice}").tagged(ErrorTag.UNKNOWN_OPTION)
        options = {}
        for name, option in self._options.items():
            try:
                if name in request.inputs:
                    if name in parameters:
                        raise BadValue("expected it once, got it as an input and as a parameter")
                    value = _single_value(request.inputs[name], option)
                else:
                    value = parameters.get(name, option.default)
                # A request that gives the default explicitly must be able to share a batch with requests that omit it.
                if value != option.default or type(value) is not type(option.default):
                    options[name] = _option_value(value, option)
            except BadValue as error:
                raise InvalidInput(f"option {show(name)}: {error}").tagged(ErrorTag.OPTIONS) from None
        return options

    def _check_outputs(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if not self.signature.open_outputs:
            for name in names:
                if name not in self._outputs:
                    advice = suggest(name, [field.name for field in self.signature.outputs])
                    message = f"unexpected inference output {show(name)}; {advice}"
                    raise InvalidInput(message).tagged(ErrorTag.UNKNOWN_OPTION)
        return names


def _are_unchanged_numbers(given: Mapping[str, RawTensor], checked: dict[str, RawTensor]) -> bool:
    is_unchanged = list(checked) == list(given) and all(checked[name] is given[name] for name in given)
    return is_unchanged and all(tensor.datatype != "BYTES" for tensor in given.values())


def _declared_schema(given: Schema, checked: Mapping[str, RawTensor]) -> Schema | None:
    """Return the schema that gives the checked tensors, or `None` if their conversion could fail for other values."""
    by_name = {column.name.replace(" ", "_"): column for column in given.columns}
    by_name |= {column.name: column for column in given.columns}
    columns = []
    for name, tensor in checked.items():
        column = by_name[name] if len(checked) > 1 else given.columns[0]  # A matrix of rows may have any name.
        is_widened = tensor.datatype == "FP64" and column.datatype not in ("BYTES", "BOOL")
        if tensor.datatype != column.datatype and not is_widened:
            return None
        columns.append(column._replace(name=name, datatype=tensor.datatype, row_shape=tensor.shape[1:]))
    return schema_of(tuple(columns), given.is_raw)


def _open_options(parameters: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Return all the parameters as options, except for the reserved ones."""
    options = {}
    for name, value in parameters.items():
        if name.startswith("inferry_") and type(value) is bytes:  # No protocol carries bytes, so middleware has set it.
            options[name] = value
        if name in _RESERVED or name.startswith("inferry_") or (name, value) == ("method", method):
            continue
        if name.startswith("triton_"):
            message = f"parameter keys starting with 'triton_' are reserved for Triton usage, got {show(name)}"
            raise InvalidInput(message).tagged(ErrorTag.OPTIONS)
        if type(value) not in (str, bool, float) and not (type(value) is int and -(2**63) <= value < 2**64):
            message = f"parameter {show(name)}: expected text, a bool or a 64-bit number, got {show(value)}"
            raise InvalidInput(message).tagged(ErrorTag.OPTIONS)
        options[name] = value
    return options


def _conform(name: str, tensor: RawTensor, field: Field, *, has_nulls: bool) -> RawTensor:
    if field.kind == "tensor":
        if field.datatype is not None and tensor.datatype != field.datatype:
            raise BadValue(f"expected datatype {field.datatype}, got {tensor.datatype}")
    elif field.kind == "features":
        if tensor.datatype == "BYTES":
            raise BadValue("expected numbers, got BYTES")
        tensor = cast(tensor, "FP64") if tensor.missing else tensor
    else:
        tensor = _conform_rows(tensor, field, has_nulls=has_nulls)
    if field.shape is not None and not shape_fits(tensor.shape, field.shape):
        shapes = f"expected {list(field.shape)}, got {list(tensor.shape)}"
        raise InvalidInput(f"unexpected shape for input {show(name)}: {shapes}")
    if tensor.missing and not field.nullable:
        raise BadValue(f"expected a value, got null at element {tensor.missing[0]}")
    return tensor


def _conform_rows(tensor: RawTensor, field: Field, *, has_nulls: bool) -> RawTensor:
    """Convert an input with one element per row. Triton's clients send it as [rows, 1], or one value with no shape."""
    if field.kind == "json" and tensor.datatype not in ("BYTES", "BOOL") and (depth := field.number_list_depth):
        return _as_json_lists(tensor, depth)
    if not tensor.shape or tensor.shape[1:] == (1,):
        tensor = replace(tensor, shape=tensor.shape[:1] or (1,))
    if tensor.datatype == "BOOL" and field.nullable and field.datatype in FLOATS:
        tensor = replace(tensor, datatype="UINT8")  # The libraries count a table's true and false as 1 and 0.
    if field.datatype is not None:
        tensor = cast(tensor, field.datatype)
    if tensor.datatype == "BYTES" and tensor.content not in _UTF8 and field.kind != "bytes" and field.kind not in MEDIA:
        to_texts(tensor)
        # A binary tensor has no null, so an empty cell stands for one. JSON and Inferry's client do have null.
        if field.kind == "category" and not has_nulls and not all(tensor.data) and "" not in field.categories:
            tensor = replace(tensor, missing=[index for index, cell in enumerate(tensor.data) if not cell])
    return tensor


def _as_json_lists(tensor: RawTensor, depth: int) -> RawTensor:
    """Convert a numeric tensor for an input that is hinted as a list of numbers. It may lack the axis of the rows."""
    if len(tensor.shape) - depth not in (0, 1):
        raise BadValue(f"expected a tensor with {depth} or {depth + 1} axes, got shape {list(tensor.shape)}")
    values = elements(to_flat(tensor), tensor.shape).tolist()
    return from_json_values(values if len(tensor.shape) > depth else [values])


def _single_value(tensor: RawTensor, option: Option) -> Any:
    values = to_texts(tensor) if tensor.datatype == "BYTES" and option.type != "bytes" else to_flat(tensor)
    if len(set(values)) != 1:
        raise BadValue(f"expected one value for the whole request, got {len(set(values))} different ones")
    return None if option.nullable and values[0] != values[0] else values[0]


def _option_value(value: Any, option: Option) -> Any:
    if value is None and option.nullable:
        return None
    kind = type(value)
    if option.type == "bytes" and kind is str:
        value = value.encode()
    elif option.type == "int" and kind is float and math.isfinite(value) and value.is_integer():
        value = int(value)
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise BadValue(f"expected a number that fits 64 bits, got {show(value)}")
    if option.type == "float" and kind is int:
        value = float(value)
    if type(value).__name__ != option.type:
        raise BadValue(f"expected {option.type}, got {show(value)}")
    if option.choices and value not in option.choices:
        raise BadValue(f"expected one of {list(option.choices)}, got {show(value)}")
    return value
