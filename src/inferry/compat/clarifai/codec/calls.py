"""Converts one method's arguments and results between `Data` messages and tensors, in both directions."""

import base64
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from inferry.compat.clarifai.codec import service, values
from inferry.compat.clarifai.codec.signatures import is_by_row, results_of, to_clarifai
from inferry.compat.clarifai.codec.values import Type
from inferry.core.binding import bind, reshape_flat
from inferry.core.errors import Error, InvalidInput, ModelError, show, suggest
from inferry.core.media import MEDIA
from inferry.core.signature import Field, Signature
from inferry.core.tensors import BadValue, RawTensor, elements, numbers, split
from inferry.core.values import to_flat, to_texts

METHOD_KEY = "_method_name"
Tensors = dict[str, RawTensor]


def method_named(data: Any) -> str:
    """Return the name of the method that an input calls, which is empty in an untyped call."""
    fields = data.metadata.fields
    return fields[METHOD_KEY].string_value if METHOD_KEY in fields else ""


class MethodCodec:
    """The codec for the calls of one method."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        method = to_clarifai(signature)
        self._by_row = is_by_row(signature)
        self._fields = {field.name: field for field in signature.all_inputs}
        self._options = {option.name: option for option in signature.options}
        arguments = method.input_fields
        names = [each.name for each in arguments] if signature.origin else [*self._fields, *self._options, ""]
        #: By Clarifai's name, each argument's type and its name in Inferry, which is empty for undeclared columns.
        self._arguments = {kind.name: (kind, name) for kind, name in zip(arguments, names, strict=False)}
        self._result = method.output_fields[0]
        self._is_named = self._result.type == Type.NAMED_FIELDS
        kinds = self._result.type_args if self._is_named else [self._result]
        self._results = list(zip(results_of(signature), kinds, strict=False))

    # Serving a client that speaks Clarifai's protocol.

    def read_arguments(self, data: Any, *, piece: bool = False) -> tuple[Tensors, dict[str, Any], bool]:
        """Return the tensors and options of one input, and whether its arrays were lifted (given a row axis)."""
        columns: dict[str, Any] = {}
        options, lifted = {}, False
        for key, part in self._parts(data, piece):
            kind, name = self._arguments[key]
            with _errors_as(InvalidInput, f"argument {show(key)}"):
                value = values.read(part, kind)
                if not name and not isinstance(value, dict):
                    raise BadValue("expected an object with a value for each column")
            if name in self._options:
                options[name] = value
            elif not name:
                columns |= {column: [cell] for column, cell in value.items()}
            elif isinstance(value, np.ndarray):
                lacks_rows = value.ndim + 1 == len(self._fields[name].shape or ()) and value.ndim > 0
                columns[name] = value[None] if lacks_rows else value
                lifted = lifted or lacks_rows
            elif value is not None:
                columns[name] = value if isinstance(value, list) and not self._fields[name].one_per_row else [value]
        for field in () if piece else self.signature.inputs:
            if field.nullable and not field.optional:
                columns.setdefault(field.name, [None])
        tensors = bind(self.signature, columns)
        return {name: reshape_flat(tensor, self._fields.get(name)) for name, tensor in tensors.items()}, options, lifted

    def write_result(self, outputs: Mapping[str, RawTensor], data: Any, *, typed: bool, lifted: bool = False) -> None:
        one_row = self._by_row or lifted
        with _errors_as(ModelError, "the result"):
            if not self._results:
                self._write_undeclared(outputs, data, typed=typed, one_row=one_row)
                return
            found = {
                field.name: _result_value(outputs[field.name], field, kind, one_row)
                for field, kind in self._results
                if field.name in outputs
            }
            if typed:
                value = found if self._is_named else next(iter(found.values()), None)
                values.write(data.parts.add(id="return").data, self._result, value)
                return
            data.SetInParent()
            for field, kind in self._results:
                if field.name in found:
                    _write_inline(data, kind, found[field.name])
                    if self._is_named:  # Two results of one type would otherwise overwrite each other.
                        values.write(data.parts.add(id=field.name).data, kind, found[field.name])

    # Calling a model that speaks Clarifai's protocol.

    def write_arguments(
        self, inputs: Mapping[str, RawTensor], options: Mapping[str, Any], rows: int, request: Any
    ) -> None:
        """Add an input to the request for each row."""
        by_row = {name: split(tensor, [1] * rows) for name, tensor in inputs.items() if self._fields[name].one_per_row}
        for row in range(rows):
            data = request.inputs.add().data
            data.metadata[METHOD_KEY] = self.signature.name
            for key, (kind, name) in self._arguments.items():
                with _errors_as(InvalidInput, f"input {show(name)}"):
                    if name in inputs:
                        tensor = by_row[name][row] if name in by_row else inputs[name]
                        value = _value(tensor, self._fields[name], kind, False)
                    else:  # For an omitted `Param`, the SDK would pass the `Param` object instead of its default.
                        default = self._options[name].default if kind.is_param and name in self._options else None
                        value = options.get(name, default)
                    if value is not None:
                        values.write(data.parts.add(id=key).data, kind, value)
            if not data.parts:  # The SDK treats an input with no parts as an untyped call.
                data.parts.add()

    def requests(
        self, inputs: Mapping[str, RawTensor], options: Mapping[str, Any], pieces: Iterable[Mapping[str, RawTensor]]
    ) -> Iterator[Any]:
        """Yield a stream's requests, one for each item of each piece. The first also carries the other arguments."""
        for piece in pieces:
            for item in self._split_piece(piece):
                request = service.PostModelOutputsRequest()
                self.write_arguments({**inputs, **item}, options, 1, request)
                inputs, options = {}, {}
                yield request

    def _split_piece(self, piece: Mapping[str, RawTensor]) -> list[Mapping[str, RawTensor]]:
        for name, tensor in piece.items():
            if self._fields[name].one_per_row:
                return [{name: row} for row in split(tensor, [1] * tensor.shape[0])]
        return [piece]

    def read_results(self, results: Sequence[Any]) -> Tensors:
        """Convert the outputs of one request, of which there is one per row, to tensors."""
        columns: dict[str, list[Any]] = {field.name: [] for field, _ in self._results}
        with _errors_as(ModelError, "the model's result"):
            for data in results:
                whole = next((part.data for part in data.parts if part.id == "return"), data)
                parts = {part.id: part.data for part in whole.parts}
                for field, kind in self._results:
                    source = parts.get(field.name, type(data)()) if self._is_named else whole
                    columns[field.name].append(values.read(source, kind))
            fields = tuple(field for field, _ in self._results)
            for field in fields:
                if not field.one_per_row:
                    arrays = [np.empty(0) if array is None else array for array in columns[field.name]]
                    if len({array.shape for array in arrays}) > 1:
                        raise BadValue("the rows of one request must be alike")
                    columns[field.name] = np.array(arrays) if self._by_row or not arrays else arrays[0]  # type: ignore[assignment]
            tensors = bind(Signature("predict", fields, ()), columns)
        for field in fields:
            if field.kind == "bytes" or field.kind in MEDIA:
                tensors[field.name].content = field.kind  # type: ignore[assignment]
        return tensors

    def _parts(self, data: Any, piece: bool) -> Iterator[tuple[str, Any]]:
        """Yield each given argument. In an untyped call, each field goes to the first argument that can take it."""
        seen = set()
        for part in data.parts:
            if part.id in seen or (part.id not in self._arguments and part.id):
                advice = "it came twice" if part.id in seen else suggest(part.id, self._arguments)
                raise InvalidInput(f"unexpected argument {show(part.id)}; {advice}")
            if part.id:
                seen.add(part.id)
                yield part.id, part.data
        if seen:
            return
        free = {field.name for field, _ in data.ListFields()} - {"metadata", "parts"}
        for key, (kind, _) in self._arguments.items():
            if (kind.iterator or not piece) and not free.isdisjoint(values.data_fields(kind)):
                free -= {*values.data_fields(kind)}
                yield key, data
        if free:
            unused = ", ".join(sorted(free))
            raise InvalidInput(f"the input has {unused}, which the model does not take: {self.signature}")

    def _write_undeclared(self, outputs: Mapping[str, RawTensor], data: Any, *, typed: bool, one_row: bool) -> None:
        found = {}
        for name, tensor in outputs.items():
            items = _items(tensor, "json" if tensor.content == "json" else "bytes")
            nested = elements(list(map(_for_struct, items)), tensor.shape).tolist()
            found[name] = nested[0] if one_row and tensor.shape[:1] == (1,) else nested
        values.write(data.parts.add(id="return").data if typed else data, self._result, found)
        if not typed and len(found) == 1 and isinstance(text := next(iter(found.values())), str):
            _write_inline(data, Type(type=Type.STR), text)


def _result_value(tensor: RawTensor, field: Field, kind: Any, one_row: bool) -> Any:
    """Convert a result. An array of no declared type may hold text, which the SDK can read but cannot send."""
    if tensor.datatype != "BYTES" or kind.type != Type.NDARRAY:
        return _value(tensor, field, kind, one_row)
    array = np.array(to_texts(tensor), str).reshape(tensor.shape)
    return array[0, ...] if one_row and tensor.shape[:1] == (1,) else array


def _value(tensor: RawTensor, field: Field, kind: Any, one_row: bool) -> Any:
    if tensor.datatype != "BYTES" and not field.one_per_row:
        array = numbers(tensor).reshape(tensor.shape)
        return array[0, ...] if one_row and tensor.shape[:1] == (1,) else array
    items = _items(tensor, field.kind)
    if kind.type == Type.LIST and (field.kind != "json" or len(items) != 1):
        return items
    if len(items) != 1:
        raise BadValue(f"expected one value of {show(field.name)}, got {len(items)}")
    return items[0]


def _items(tensor: RawTensor, kind: str) -> list[Any]:
    if tensor.datatype != "BYTES" or kind == "bytes" or kind in MEDIA:
        return to_flat(tensor)
    if kind != "json":
        return to_texts(tensor)
    try:
        return [msgspec.json.decode(text) for text in tensor.data]
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise BadValue(f"expected JSON: {error}") from None


def _for_struct(item: Any) -> Any:
    """Make a value fit a `Struct`, which has no bytes. Neither the SDK nor the JSON encoder can read a NaN in one."""
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(item).decode()}
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _write_inline(data: Any, kind: Any, value: Any) -> None:
    """Write a result to the fields in which the clients of untyped models look for it."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        kind, value = Type(type=Type.JSON_DATA), value.tolist()
    if isinstance(value, str):
        data.text.raw = data.string_value = value
        return
    if value is not None and "parts" in values.data_fields(kind):
        kind = Type(type=Type.JSON_DATA)
    values.write(data, kind, value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim == 1:
        data.embeddings.add(vector=value.tolist(), num_dimensions=len(value))


@contextlib.contextmanager
def _errors_as(kind: type[Error], subject: str) -> Iterator[None]:
    try:
        yield
    except (BadValue, InvalidInput) as error:
        raise kind(f"{subject}: {error}") from None
