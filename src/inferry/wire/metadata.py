"""Converts a signature to and from the Open Inference Protocol's metadata, which is the same over HTTP and gRPC."""

import base64
from collections.abc import Iterable
from typing import Any

import msgspec

from inferry.core.about import __version__
from inferry.core.backend import ModelInfo
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import DATATYPES
from inferry.wire.raw import malformed_response

_EXTENSIONS = [
    *("classification", "sequence", "model_repository", "model_repository(unload_dependents)", "schedule_policy"),
    *("model_configuration", "system_shared_memory", "binary_tensor_data", "parameters", "statistics", "trace"),
    "logging",
]
#: A request with this header also gets the model's whole description, in the property `_PROPERTY`.
DESCRIBE_HEADER = b"inferry-describe"
_PROPERTY = "inferry"


def of_server(name: str) -> dict[str, Any]:
    return {"name": name, "version": __version__, "extensions": _EXTENSIONS}


def of_model(name: str, served: ModelInfo, versions: Iterable[str], *, whole: bool) -> dict[str, Any]:
    signature = served.description.main
    return {
        "name": name,
        "versions": sorted(versions, key=int),
        "platform": served.description.runtime,
        "inputs": [of_tensor(field) for field in signature.all_inputs],
        "outputs": [of_tensor(field) for field in signature.outputs],
        **({"properties": {_PROPERTY: base64.b64encode(msgspec.msgpack.encode(served)).decode()}} if whole else {}),
    }


def read_native(metadata: dict[str, Any]) -> ModelInfo | None:
    """Return the whole description, if Inferry wrote the metadata. MessagePack lets a default be NaN or bytes."""
    try:
        if (packed := (metadata.get("properties") or {}).get(_PROPERTY)) is None:
            return None
        served = msgspec.msgpack.decode(base64.b64decode(packed), type=ModelInfo)
    except (ValueError, TypeError, AttributeError, RecursionError, msgspec.DecodeError) as error:
        raise malformed_response(error) from None
    if not any(map(served.description.of_kind, ("predict", "generate", "stream"))):
        raise malformed_response("it describes a model with no method")
    return served


def read_foreign(metadata: dict[str, Any], config: dict[str, Any], version: str) -> ModelInfo:
    """Build a description from another server's metadata, and from its model configuration if the server is Triton."""
    try:
        optional = {entry["name"] for entry in config.get("input", ()) if entry.get("optional")}
        inputs, outputs = (
            tuple(_field(entry, role == "inputs" and entry["name"] in optional) for entry in metadata.get(role) or ())
            for role in ("inputs", "outputs")
        )
        method = "generate" if config.get("model_transaction_policy", {}).get("decoupled") else "predict"
        size = int(config.get("max_batch_size", 0))
        signature = Signature(method, inputs, outputs, (), size, open_inputs=not inputs, open_outputs=not outputs)
        newest = max(map(str, metadata.get("versions") or [""]), key=lambda each: (len(each), each))
    except (KeyError, ValueError, OverflowError, TypeError, AttributeError) as error:
        raise malformed_response(error) from None
    return ModelInfo(version or newest, Description(metadata.get("platform") or "", {method: signature}), native=False)


def _field(entry: dict[str, Any], optional: bool) -> Field:
    datatype = entry["datatype"] if entry.get("datatype") in DATATYPES else None
    return Field(entry["name"], "tensor", datatype, tuple(map(int, entry.get("shape") or ())) or None, optional)


def of_tensor(field: Field) -> dict[str, Any]:
    """Describe a field. The protocol has no "any" datatype, so an untyped field reports the likeliest one."""
    datatype = field.datatype or {"category": "BYTES", "tensor": "FP32"}.get(field.kind, "FP64")
    return {"name": field.name, "datatype": datatype, "shape": [-1] if field.shape is None else list(field.shape)}
