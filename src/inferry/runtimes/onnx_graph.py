"""Reads the graph of an ONNX file so that it can be edited, without the `onnx` package."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

#: The fields of onnx.proto that are edited or lead to those, each with its number and type. Protobuf preserves the
#: fields that are not listed.
_SCHEMA = {
    "Model": {"graph": (7, "Graph"), "functions": (25, "repeated Function")},
    "Graph": {"node": (1, "repeated Node"), "initializer": (5, "repeated Tensor"), "input": (11, "repeated ValueInfo")},
    "Tensor": {"external_data": (13, "repeated Entry")},
    "Entry": {"key": (1, "bytes"), "value": (2, "bytes")},
    "Function": {"node": (7, "repeated Node")},
    "Node": {
        "input": (1, "repeated bytes"),
        "output": (2, "repeated bytes"),
        "op_type": (4, "bytes"),
        "attribute": (5, "repeated Attribute"),
    },
    "Attribute": {"name": (1, "bytes"), "s": (4, "bytes"), "g": (6, "Graph"), "type": (20, "int32")},
    "ValueInfo": {"name": (1, "bytes"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32")},
}


def read_model(file: str) -> Any:
    """Return the file's `ModelProto`, or raise protobuf's `DecodeError`."""
    return _model_class().FromString(Path(file).read_bytes())


def resolve_weight_files(model: Any, file: str) -> None:
    """Name the external weights by their real paths, relative to the real path of the model's `file`.

    The hub's cache holds links, and ONNX Runtime does not follow a link out of the folder of a model that it is given
    as bytes.
    """
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == b"location":
            weights = (Path(file).parent / os.fsdecode(entry.value)).resolve()
            entry.value = os.fsencode(os.path.relpath(weights, Path(file).resolve().parent))


def all_nodes(graph: Any) -> Iterator[Any]:
    """Yield a graph's nodes, including those in the bodies of its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


@functools.cache
def _model_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"bytes": field.TYPE_BYTES, "int32": field.TYPE_INT32}
    file = descriptor_pb2.FileDescriptorProto(name="onnx_subset.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            repeated, _, kind = declaration.rpartition(" ")
            added = message.field.add(name=name, number=number, type=scalars.get(kind, field.TYPE_MESSAGE))
            added.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind not in scalars:
                added.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
