"""Compares what the fast path computes with what the original does."""

from typing import Any

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular.compiled.operations import NotLowerable
from inferry.runtimes.tabular.outputs import as_array

#: By the item size of a float, how far a score may differ, relative to the largest score in its column.
_TOLERANCES = {4: 1e-6, 8: 1e-10}


def require_agreement(actual: Array, original: Any, *, exactly: bool = False) -> None:
    """Raise `NotLowerable` unless the two results are equal, or are floats that differ only by rounding."""
    expected = as_array(original)
    if actual.shape != expected.shape:
        agrees = False
    elif actual.dtype.kind != "f":
        agrees = actual.tolist() == expected.tolist()
    else:
        expected = expected.astype(np.float64)
        scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis=0)
        margin = 0 if exactly else _TOLERANCES[actual.itemsize] * np.maximum(scale, 1e-4 * scale.max())
        agrees = bool(np.isclose(actual, expected, rtol=0, atol=margin, equal_nan=True).all())
    if not agrees:
        raise NotLowerable("its compiled form gave other answers on probe rows")
