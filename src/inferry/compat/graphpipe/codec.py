"""Encodes and decodes GraphPipe's messages, for both client and server. Invalid data raises `BadValue`."""

import contextlib
import dataclasses
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from inferry.compat.graphpipe.flatbuffers import Data, Number, Reader, Table, Value, Vector, write
from inferry.core.errors import show
from inferry.core.tensors import (
    MAX_BYTES_ELEMENTS,
    MAX_RANK,
    BadValue,
    Buffer,
    RawTensor,
    Shape,
    count_elements,
    from_bytes,
)
from inferry.core.values import cast, to_flat

#: The datatypes, indexed by GraphPipe's type number.
DATATYPES = (
    *(None, "UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64"),
    *("FP16", "FP32", "FP64", "BYTES"),
)
#: The datatype that is sent in place of each one that GraphPipe lacks.
SUBSTITUTE_TYPES = {"BOOL": "UINT8", "BF16": "FP32"}
_INFER, _METADATA = 1, 2
_MAX_TENSORS = 65_536


class InferRequest(NamedTuple):
    """An inference request, with its tensors in raw form."""

    tensors: Sequence[RawTensor]
    input_names: Sequence[str]
    output_names: Sequence[str]
    config: str


@dataclasses.dataclass(frozen=True)
class ErrorInfo:
    """An error in a response. An Inferry server sets `code` to the error's HTTP status."""

    message: str
    code: int = 0


class TensorInfo(NamedTuple):
    """The metadata of an input or an output."""

    name: str
    description: str
    shape: Shape
    datatype: str | None


class Metadata(NamedTuple):
    """A metadata response, with Inferry's datatype names."""

    name: str
    version: str
    server: str
    description: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]


def encode_tensor(tensor: RawTensor) -> list[Buffer]:
    return write(_tensor(tensor))


def decode_tensor(data: Buffer) -> RawTensor:
    return _read_tensor(Reader(data).root())


def encode_request(request: InferRequest | None) -> list[Buffer]:
    """Encode an inference request, or for `None` a metadata request."""
    if request is None:
        return write({0: Number("B", _METADATA), 1: {}})
    input_names = Vector([name.encode() for name in request.input_names])
    output_names = Vector([name.encode() for name in request.output_names])
    tensors = Vector(list(map(_tensor, request.tensors)))
    table: Value = {0: request.config.encode(), 1: input_names, 2: tensors, 3: output_names}
    return write({0: Number("B", _INFER), 1: table})


def has_strings(data: Buffer) -> bool:
    """Return whether a request has a tensor of strings, or `False` if the request is malformed."""
    with contextlib.suppress(BadValue):
        if (request := Reader(data).root().table(1)) is not None:
            return any(_read_datatype(each, 0) == "BYTES" for each in request.tables(2, _MAX_TENSORS))
    return False


def decode_request(data: Buffer) -> InferRequest | None:
    root = Reader(data).root()
    if (kind := root.number(0, "B")) == _METADATA:
        return None
    if kind != _INFER or (request := root.table(1)) is None:
        found = "none" if kind == _INFER else f"type {kind}"
        raise BadValue(f"expected an InferRequest or a MetadataRequest, got {found}")
    input_names, output_names = (list(map(_text, request.strings(id, _MAX_TENSORS))) for id in (1, 3))
    return InferRequest(_read_tensors(request, 2), input_names, output_names, _text(request.data(0)))


def encode_response(tensors: Iterable[RawTensor], errors: Iterable[ErrorInfo] = ()) -> list[Buffer]:
    tables: list[Value] = [{0: Number("q", error.code), 1: error.message.encode(errors="replace")} for error in errors]
    return write({0: Vector(list(map(_tensor, tensors))), 1: Vector(tables)})


def decode_response(data: Buffer) -> tuple[list[RawTensor], list[ErrorInfo]]:
    root = Reader(data).root()
    # With current FlatBuffers, GraphPipe's Python library declares one error per tensor but leaves no room for them.
    tables = [] if root.vectors_overlap(0, 1) else root.tables(1, _MAX_TENSORS)
    errors = [ErrorInfo(bytes(each.data(1)).decode(errors="replace"), each.number(0, "q")) for each in tables]
    return _read_tensors(root, 0), errors


def encode_metadata(metadata: Metadata) -> list[Buffer]:
    inputs, outputs = (list(map(_tensor_info, infos)) for infos in (metadata.inputs, metadata.outputs))
    texts: dict[int, Value | Number] = dict(enumerate(text.encode() for text in metadata[:4]))
    # The Python client reads as many outputs as there are inputs to get the input types, even past the vector's end.
    return write({**texts, 4: Vector(inputs), 5: Vector(outputs, uncounted=inputs[len(outputs) :])})


def decode_metadata(data: Buffer) -> Metadata:
    root = Reader(data).root()
    inputs, outputs = (
        [
            TensorInfo(_text(each.data(0)), _text(each.data(1)), _read_shape(each, 2), _read_datatype(each, 3))
            for each in root.tables(id, _MAX_TENSORS)
        ]
        for id in (4, 5)
    )
    name, version, server, description = (_text(root.data(id)) for id in range(4))
    return Metadata(name, version, server, description, inputs, outputs)


def _tensor(tensor: RawTensor) -> Value:
    """GraphPipe has no null, so integers with missing values become FP64 with NaN."""
    if tensor.datatype == "BOOL":
        tensor = replace(tensor, datatype="UINT8")
    if tensor.datatype == "BF16" or (tensor.missing and tensor.datatype != "BYTES"):
        if tensor.datatype in ("INT64", "UINT64"):
            _require_exact_as_floats(tensor)
        tensor = cast(tensor, SUBSTITUTE_TYPES.get(tensor.datatype, "FP64"))
    strings = tensor.datatype == "BYTES"
    # Both vectors are always written, since clients fail if either is absent.
    content: dict[int, Value] = {2: Data(b"" if strings else tensor.data), 3: Vector(tensor.data if strings else ())}
    return {0: Number("B", DATATYPES.index(tensor.datatype)), 1: _shape(tensor.shape), **content}


def _require_exact_as_floats(tensor: RawTensor) -> None:
    for value in to_flat(tensor):
        if value is not None and float(value) != value:
            raise BadValue(f"GraphPipe has no null, and {value} would change in the Float64 tensor that can hold one")


def _tensor_info(info: TensorInfo) -> Value:
    type_number = Number("B", DATATYPES.index(info.datatype))
    return {0: info.name.encode(), 1: info.description.encode(), 2: _shape(info.shape), 3: type_number}


def _shape(shape: Shape) -> Data:
    return Data(struct.pack(f"<{len(shape)}q", *shape), 8)


def _read_tensors(table: Table, id: int) -> list[RawTensor]:
    tensors = []
    for index, each in enumerate(table.tables(id, _MAX_TENSORS)):
        try:
            tensors.append(_read_tensor(each))
        except BadValue as error:
            raise BadValue(f"tensor {index}: {error}") from None
    return tensors


def _read_tensor(table: Table) -> RawTensor:
    datatype, shape = _read_datatype(table, 0), _read_shape(table, 1)
    if datatype is None:
        raise BadValue("expected a type, got Null")
    if datatype != "BYTES":
        return from_bytes(datatype, shape, table.data(2))
    count, strings = count_elements(datatype, shape), table.strings(3, MAX_BYTES_ELEMENTS)
    if len(strings) != count:
        raise BadValue(f"expected {count} strings for shape {list(shape)}, got {len(strings)}")
    return RawTensor(datatype, shape, strings)


def _read_datatype(table: Table, id: int) -> str | None:
    if (number := table.number(id, "B")) >= len(DATATYPES):
        raise BadValue(f"expected a type from 1 to {len(DATATYPES) - 1}, got {number}")
    return DATATYPES[number]


def _read_shape(table: Table, id: int) -> Shape:
    if (rank := len(data := table.data(id, 8)) // 8) > MAX_RANK:
        raise BadValue(f"expected at most {MAX_RANK} dimensions, got {rank}")
    return struct.unpack(f"<{rank}q", data)


def _text(data: Buffer) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise BadValue(f"expected UTF-8 text, got {show(bytes(data[:80]))}") from None
