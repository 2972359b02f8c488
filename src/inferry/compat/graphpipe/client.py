"""The implementation of `inferry.graphpipe`: a client for any GraphPipe server, and its messages as bytes and files."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.client.http import HttpTransport
from inferry.client.http_streams import error_from_response
from inferry.client.plugins import BearerAuth, headers_from
from inferry.client.transport import Target, http_error
from inferry.compat.graphpipe import codec
from inferry.compat.graphpipe.codec import ErrorInfo
from inferry.core import errors
from inferry.core.backend import run_sync
from inferry.core.tensors import STORAGE, Array, BadValue, Buffer, RawTensor, datatype_of, to_array
from inferry.core.values import from_nested
from inferry.wire.raw import malformed_response

_File = str | os.PathLike[str]
_TIMEOUT_S = 600.0


@dataclasses.dataclass(frozen=True)
class InferRequest:
    """An inference request."""

    input_tensors: Sequence[Any] = ()
    #: Without names, the server's default inputs and outputs are used.
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    config: str = ""


@dataclasses.dataclass(frozen=True)
class TensorMetadata:
    """The metadata of an input or an output."""

    name: str
    #: The type is a NumPy dtype, `object` for strings, or `None` if the server does not say.
    type: Any
    #: `None` stands for a dimension of any size.
    shape: Sequence[int | None]
    description: str = ""


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The metadata of a model."""

    name: str = ""
    version: str = ""
    server: str = ""
    description: str = ""
    inputs: Sequence[TensorMetadata] = ()
    outputs: Sequence[TensorMetadata] = ()


def execute(
    uri: str, inp: Any, input_name: str | None = None, output_name: str | None = None, **connection: Any
) -> Any:
    """Return the only output, or a list if there are several. The keyword arguments are those of `execute_multi`."""
    input_names, output_names = [input_name] if input_name else (), [output_name] if output_name else ()
    outputs = execute_multi(uri, [inp], input_names, output_names, **connection)
    return outputs[0] if len(outputs) == 1 else outputs


def execute_multi(
    uri: str,
    inputs: Sequence[Any],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    config: str | Mapping[str, Any] | None = None,
    *,
    api_key: str | None = None,
    timeout: float | None = _TIMEOUT_S,
) -> list[Array]:
    """Return the outputs. A mapping in `config` is sent as JSON. Server errors raise Inferry's error classes."""
    text = json.dumps(dict(config)) if isinstance(config, Mapping) else config or ""
    request = InferRequest(inputs, input_names or (), output_names or (), text)
    body = _post(uri, _request_parts(request), api_key, timeout)
    try:
        tensors, failures = deserialize_infer_response(body)
    except errors.InvalidInput as error:
        raise malformed_response(error) from None
    if failures:
        raise http_error(failures[0].code, "; ".join(failure.message for failure in failures), may_retry=False)
    return tensors


def metadata(uri: str, *, api_key: str | None = None, timeout: float | None = _TIMEOUT_S) -> Metadata:
    body = _post(uri, _request_parts(None), api_key, timeout)
    try:
        return deserialize_metadata_response(body)
    except errors.InvalidInput as error:
        raise malformed_response(error) from None


def get_input_names(uri: str, **connection: Any) -> list[str]:
    return [each.name for each in metadata(uri, **connection).inputs]


def get_input_types(uri: str, **connection: Any) -> list[Any]:
    return [each.type for each in metadata(uri, **connection).inputs]


def get_input_shapes(uri: str, **connection: Any) -> list[list[int | None]]:
    return [list(each.shape) for each in metadata(uri, **connection).inputs]


def get_output_names(uri: str, **connection: Any) -> list[str]:
    return [each.name for each in metadata(uri, **connection).outputs]


def get_output_types(uri: str, **connection: Any) -> list[Any]:
    return [each.type for each in metadata(uri, **connection).outputs]


def get_output_shapes(uri: str, **connection: Any) -> list[list[int | None]]:
    return [list(each.shape) for each in metadata(uri, **connection).outputs]


def serialize_tensor(array: Any) -> bytes:
    with _as_invalid_input("the tensor cannot be written"):
        return b"".join(codec.encode_tensor(from_nested(array)))


def deserialize_tensor(data: Buffer) -> Array:
    with _as_invalid_input("this is not a GraphPipe tensor"):
        return _array(codec.decode_tensor(data))


def serialize_request(request: InferRequest | None) -> bytes:
    """Serialize an inference request, or for `None` a metadata request."""
    return b"".join(_request_parts(request))


def deserialize_request(data: Buffer) -> InferRequest | None:
    with _as_invalid_input("this is not a GraphPipe request"):
        found = codec.decode_request(data)
    return found and InferRequest(list(map(_array, found.tensors)), found.input_names, found.output_names, found.config)


def serialize_infer_response(tensors: Sequence[Any], errors: Sequence[ErrorInfo] = ()) -> bytes:
    with _as_invalid_input("the response cannot be written"):
        return b"".join(codec.encode_response(map(from_nested, tensors), errors))


def deserialize_infer_response(data: Buffer) -> tuple[list[Array], list[ErrorInfo]]:
    with _as_invalid_input("this is not a GraphPipe response"):
        tensors, failures = codec.decode_response(data)
    return list(map(_array, tensors)), failures


def serialize_metadata_response(metadata: Metadata) -> bytes:
    with _as_invalid_input("the metadata cannot be written"):
        inputs, outputs = (list(map(_tensor_info, each)) for each in (metadata.inputs, metadata.outputs))
        texts = (metadata.name, metadata.version, metadata.server, metadata.description)
        return b"".join(codec.encode_metadata(codec.Metadata(*texts, inputs, outputs)))


def deserialize_metadata_response(data: Buffer) -> Metadata:
    with _as_invalid_input("this is not GraphPipe metadata"):
        found = codec.decode_metadata(data)
    return Metadata(*found[:4], list(map(_tensor_metadata, found.inputs)), list(map(_tensor_metadata, found.outputs)))


def save_tensor(array: Any, path: _File) -> None:
    Path(path).write_bytes(serialize_tensor(array))


def load_tensor(path: _File) -> Array:
    return deserialize_tensor(Path(path).read_bytes())


def save_request(request: InferRequest | None, path: _File) -> None:
    Path(path).write_bytes(serialize_request(request))


def load_request(path: _File) -> InferRequest | None:
    return deserialize_request(Path(path).read_bytes())


def save_infer_response(tensors: Sequence[Any], errors: Sequence[ErrorInfo], path: _File) -> None:
    Path(path).write_bytes(serialize_infer_response(tensors, errors))


def load_infer_response(path: _File) -> tuple[list[Array], list[ErrorInfo]]:
    return deserialize_infer_response(Path(path).read_bytes())


def save_metadata_response(metadata: Metadata, path: _File) -> None:
    Path(path).write_bytes(serialize_metadata_response(metadata))


def load_metadata_response(path: _File) -> Metadata:
    return deserialize_metadata_response(Path(path).read_bytes())


def _post(uri: str, parts: list[Buffer], api_key: str | None, timeout: float | None) -> bytes:
    headers = headers_from(None if api_key is None else BearerAuth(api_key))
    target = Target.parse(uri, None, None, None)
    transport = HttpTransport(target, lambda: headers, blocking=True)
    deadline = None if timeout is None else time.monotonic() + min(timeout, 1e8)
    path = "/" if uri.endswith("/") or not target.prefix else ""
    try:
        response = run_sync(transport.exchange("POST", path, {}, parts, deadline))
    finally:
        run_sync(transport.close())
    if response.status != 200:
        raise error_from_response(response)
    return b"".join(response.chunks)


def _request_parts(request: InferRequest | None) -> list[Buffer]:
    with _as_invalid_input("the request cannot be written"):
        if request is None:
            return codec.encode_request(None)
        for names in (request.input_names, request.output_names):
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                raise BadValue(f"expected a list of names, each a str, got {errors.show(names)}")
        if not isinstance(request.config, str):
            raise BadValue(f"expected config as a str, got a {type(request.config).__name__}")
        tensors = list(map(from_nested, request.input_tensors))
        message = codec.InferRequest(tensors, request.input_names, request.output_names, request.config)
        return codec.encode_request(message)


def _array(tensor: RawTensor) -> Array:
    """Return a copy, which is aligned and writable."""
    return to_array(tensor).copy()


def _tensor_info(tensor: TensorMetadata) -> codec.TensorInfo:
    datatype = None if tensor.type is None else datatype_of(np.dtype(tensor.type))
    shape = tuple(-1 if size is None else size for size in tensor.shape)
    datatype = codec.SUBSTITUTE_TYPES.get(datatype or "", datatype)
    return codec.TensorInfo(tensor.name, tensor.description, shape, datatype)


def _tensor_metadata(info: codec.TensorInfo) -> TensorMetadata:
    dtype = None if info.datatype is None else STORAGE.get(info.datatype, np.dtype(object))
    return TensorMetadata(info.name, dtype, [None if size < 0 else size for size in info.shape], info.description)


@contextlib.contextmanager
def _as_invalid_input(subject: str) -> Iterator[None]:
    try:
        yield
    except (BadValue, UnicodeEncodeError) as error:
        raise errors.InvalidInput(f"{subject}: {error}") from None
