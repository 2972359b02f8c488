"""A signature as the Open Inference Protocol's metadata, which has one form for HTTP and gRPC."""

from typing import Any

from inferry.core.about import __version__
from inferry.core.signature import Description, Field

SERVER = {"name": "inferry", "version": __version__, "extensions": ["binary_tensor_data", "parameters"]}


def of_model(name: str, version: str, description: Description) -> dict[str, Any]:
    signature = description.signatures["predict"]
    return {
        "name": name,
        "versions": [version],
        "platform": description.runtime,
        "inputs": [_tensor(field) for field in signature.inputs],
        "outputs": [_tensor(field) for field in signature.outputs],
    }


def _tensor(field: Field) -> dict[str, Any]:
    """The protocol cannot say "any", and its clients need a real datatype, so the likeliest stands in."""
    datatype = field.datatype or {"category": "BYTES", "tensor": "FP32"}.get(field.kind, "FP64")
    return {"name": field.name, "datatype": datatype, "shape": [-1] if field.shape is None else list(field.shape)}
