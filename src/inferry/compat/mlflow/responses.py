"""Encodes predictions and errors as MLflow's scoring server does."""

import enum
import json
import math
from collections.abc import Mapping
from typing import Any

from inferry.compat.mlflow.metadata import BY_CLASS
from inferry.core import errors
from inferry.core.batch_response import BatchResponse
from inferry.core.errors import Error, ErrorTag
from inferry.core.tensors import RawTensor
from inferry.wire import instances

_ERROR_CODES: dict[type, str] = {
    errors.InvalidInput: "BAD_REQUEST",
    errors.ModelError: "BAD_REQUEST",
    errors.Unauthenticated: "UNAUTHENTICATED",
    errors.Forbidden: "PERMISSION_DENIED",
    errors.NotFound: "RESOURCE_DOES_NOT_EXIST",
    errors.TooLarge: "RESOURCE_EXHAUSTED",
    errors.RateLimited: "REQUEST_LIMIT_EXCEEDED",
    errors.Unsupported: "NOT_IMPLEMENTED",
    errors.Unavailable: "TEMPORARILY_UNAVAILABLE",
    errors.DeadlineExceeded: "DEADLINE_EXCEEDED",
}
_MISMATCH = ErrorTag.SIGNATURE | ErrorTag.OPTIONS


class Form(enum.Enum):
    """How a model's outputs become `predictions`."""

    #: The worker has encoded the whole response.
    ENCODED = enum.auto()
    ROWS = enum.auto()
    #: This is like `ROWS`, but for the probabilities of several targets.
    TABULAR = enum.auto()
    #: MLflow gives an ONNX graph's outputs as records if the input was a DataFrame, and otherwise by name.
    RECORDS = enum.auto()
    BY_NAME = enum.auto()


def error_body(error: Error) -> dict[str, str]:
    code = errors.look_up(_ERROR_CODES, type(error), "INTERNAL_ERROR")
    is_mismatch = isinstance(error, errors.InvalidInput) and error.tags & _MISMATCH
    return {"error_code": "INVALID_PARAMETER_VALUE" if is_mismatch else code, "message": str(error)}


def encode_batch(batch: BatchResponse) -> list[bytes] | None:
    """Encode the responses of a tabular model. Return `None` if one may need more than plain rows of JSON."""
    if any(len(tensor.shape) > 2 for tensor in batch.outputs.values()):
        return None
    texts = instances.encode_batch(batch)
    return None if any(b"null" in text for text in texts) else texts


def encode(outputs: Mapping[str, RawTensor], form: Form) -> bytes:
    """Encode one response. Unlike on Inferry's own routes, NaN and infinity are written as Python writes them."""
    predictions: Any
    if form is Form.BY_NAME:
        predictions = {name.removesuffix(BY_CLASS): instances.nested_values(each) for name, each in outputs.items()}
    elif form is Form.RECORDS:
        predictions = _records({name.removesuffix(BY_CLASS): tensor for name, tensor in outputs.items()})
    else:
        predictions = instances.predictions_of(outputs)
        if form is Form.TABULAR and len(outputs) == 1 and len(next(iter(outputs.values())).shape) == 3:
            predictions = _by_target(predictions)
    return json.dumps({"predictions": predictions}, default=lambda raw: json.loads(bytes(raw))).encode()


def _records(outputs: Mapping[str, RawTensor]) -> list[Any]:
    """Return records of the flattened outputs. If those differ in length, a record holds a whole row of each."""
    columns = list(map(instances.json_values, outputs.values()))
    if len(set(map(len, columns))) > 1:
        return instances.predictions_of(outputs)
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]


def _by_target(rows: list[Any]) -> list[Any]:
    """Restore scikit-learn's form of the probabilities of several targets: one unpadded matrix for each target."""
    return [[[each for each in row if not math.isnan(each)] for row in target] for target in zip(*rows, strict=True)]
