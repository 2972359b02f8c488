"""Triton's classification extension, which returns an output's highest values as `value:index[:label]`."""

import math
from collections.abc import Sequence

import numpy as np

from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import FLOATS, RawTensor, numbers, packed


def top_classes(name: str, tensor: RawTensor, count: int, labels: Sequence[str], *, batched: bool) -> RawTensor:
    if tensor.datatype in ("BOOL", "FP16", "BF16", "BYTES"):
        raise InvalidInput(
            f"class result not available for output {show(name)} due to unsupported type {tensor.datatype!r}"
        )
    rows = tensor.shape[:1] if batched else ()
    values = numbers(tensor).reshape(math.prod(rows), math.prod(tensor.shape[len(rows) :]))
    # Sort the reversed rows and reverse the result, so that ties keep their order and no integer is negated.
    order = (values.shape[1] - 1 - np.argsort(values[:, ::-1], axis=1, kind="stable"))[:, ::-1][:, :count]
    template = "{:f}:{}" if tensor.datatype in FLOATS else "{}:{}"
    texts = []
    for row, indices in zip(values, order.tolist(), strict=True):
        for index in indices:
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            texts.append((template.format(row[index].item(), index) + label).encode())
    return packed(RawTensor("BYTES", (*rows, order.shape[1]), texts, "text"))
