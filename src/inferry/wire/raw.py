"""The Open Inference Protocol's raw form of a tensor, which HTTP and gRPC share."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from inferry.core import tensors
from inferry.core.errors import Error, InvalidInput, show
from inferry.core.request import SharedMemoryRange, TensorExtensions, TensorParameters
from inferry.core.tensors import FLOATS, MAX_BYTES_ELEMENTS, BadValue, Buffer, Content, RawTensor, Shape

#: The tensor parameters that Inferry adds if a request has `core.request.EXACT`. They are called notes here.
MISSING = "inferry_missing"
_CONTENT = "inferry_content"
#: The prefixes of the tensor parameters that the protocol and its extensions define.
_OWN_PARAMETERS = ("binary_data", "shared_memory_", "classification", "inferry_")


def encode(name: str, tensor: RawTensor) -> tuple[str, Buffer]:
    """Return the datatype to send, and the bytes.

    The raw form has no null. Missing text is sent empty, and integers with missing values become FP64 with NaN.
    """
    if tensor.datatype == "BYTES":
        return "BYTES", tensors.join_strings(tensor.data)
    if not tensor.missing:
        return tensor.datatype, tensor.data
    floats = tensors.numbers(tensor).astype("<f8")
    if np.abs(floats).max() >= 2**53:
        raise InvalidInput(f"output {show(name)} has gaps and large integers, which only JSON can carry together")
    floats[list(tensor.missing)] = np.nan
    return "FP64", floats.tobytes()


def encode_with_notes(name: str, tensor: RawTensor, *, exact: bool) -> tuple[str, Buffer, dict[str, str]]:
    """Return what `encode` returns, followed by the tensor's notes if `exact` is set."""
    if not exact or not (tensor.missing or tensor.content):
        return (*encode(name, tensor), {})
    notes = {_CONTENT: tensor.content, MISSING: ",".join(map(str, tensor.missing))}
    return (*encode(name, replace(tensor, missing=())), {key: note for key, note in notes.items() if note})


def read_notes(tensor: RawTensor, parameters: Mapping[str, Any]) -> RawTensor:
    """Apply a response's notes. A server does not trust a note on content, and so uses only `with_missing`."""
    if tensor.datatype == "BYTES" and parameters.get(_CONTENT) in get_args(Content):
        tensor.content = parameters[_CONTENT]
    return with_missing(tensor, parameters[MISSING]) if MISSING in parameters else tensor


def with_missing(tensor: RawTensor, note: object) -> RawTensor:
    count = math.prod(tensor.shape)
    if isinstance(note, str) and tensor.datatype not in FLOATS and note.count(",") < min(count, MAX_BYTES_ELEMENTS):
        with contextlib.suppress(ValueError):
            missing = sorted(set(map(int, note.split(","))))
            if missing[0] >= 0 and missing[-1] < count:
                return replace(tensor, missing=missing)
    raise BadValue(f"expected {MISSING} to list elements of a tensor that is not floats, got {show(note)}")


def with_byte_options(inputs: Mapping[str, RawTensor], parameters: dict[str, Any]) -> Mapping[str, RawTensor]:
    """A parameter cannot be bytes, so move such options out of `parameters` and return them among the inputs."""
    moved = [name for name, value in parameters.items() if isinstance(value, bytes)]
    return {**inputs, **{name: RawTensor("BYTES", (1,), [parameters.pop(name)]) for name in moved}} if moved else inputs


def check_count(tensor: RawTensor, count: int) -> None:
    if count != tensors.count_elements(tensor.datatype, tensor.shape):
        raise BadValue(f"{count} values for shape {list(tensor.shape)}")


def is_length_of_only_value(shape: Shape, values: Sequence[Any]) -> bool:
    """MLServer's manual gives a single string's length as the shape of its tensor, and so its clients do too."""
    return len(values) == 1 and isinstance(values[0], str | bytes) and shape == (len(values[0]),)


def malformed_response(cause: object) -> Error:
    return Error(f"the server's answer breaks the protocol: {cause}")


def shared_memory_range(role: str, name: str, parameters: Mapping[str, Any]) -> SharedMemoryRange | None:
    """Return the tensor's location in shared memory, if its parameters give one."""
    if "shared_memory_region" not in parameters:
        return None
    region, size = parameters["shared_memory_region"], parameters.get("shared_memory_byte_size")
    offset = parameters.get("shared_memory_offset", 0)
    if type(region) is not str or type(size) is not int or type(offset) is not int or min(size, offset) < 0:
        raise InvalidInput(
            f"{role} {show(name)}: expected a shared_memory_region's name, with a byte size and an offset that are "
            "not negative"
        )
    return SharedMemoryRange(region, offset, size)


def tensor_extensions(
    inputs: dict[str, tuple[str, Shape, SharedMemoryRange]], outputs: Iterable[tuple[str, Mapping[str, Any]]]
) -> TensorExtensions | None:
    """Collect the extensions from the inputs in shared memory and the parameters of each requested output."""
    found = TensorExtensions(inputs, {}, {})
    for name, parameters in outputs:
        if (location := shared_memory_range("output", name, parameters)) is not None:
            found.outputs[name] = location
        if type(count := parameters.get("classification", 0)) is not int or count < 0 or (count and location):
            raise InvalidInput(
                f"output {show(name)}: classification is a number of classes, and cannot go to shared memory"
            )
        if count:
            found.classes[name] = count
    return found if found.inputs or found.outputs or found.classes else None


def tensor_parameters(
    inputs: Iterable[tuple[str, Mapping[str, Any]]], outputs: Iterable[tuple[str, Mapping[str, Any]]]
) -> TensorParameters | None:
    """Collect the parameters of the inputs and of the requested outputs, other than the protocol's own."""

    def foreign(tensors: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, dict[str, Any]]:
        found = {
            name: {key: each[key] for key in each if not key.startswith(_OWN_PARAMETERS)} for name, each in tensors
        }
        return {name: each for name, each in found.items() if each}

    found = TensorParameters(foreign(inputs), foreign(outputs))
    return found if found.inputs or found.outputs else None
