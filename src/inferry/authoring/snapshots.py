"""Copies a model's result, so that the model's next call cannot change it. Models often reuse an output buffer."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def snapshot(value: Any) -> Any:
    """Return a deep copy. `copy.deepcopy` alone is slower, and rejects a PyTorch tensor that has a gradient."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(snapshot, value))
    if isinstance(value, tuple):
        return getattr(kind, "_make", tuple)(map(snapshot, value))
    if dataclasses.is_dataclass(kind):
        clone = copy.copy(value)
        for field in dataclasses.fields(kind):
            object.__setattr__(clone, field.name, snapshot(getattr(value, field.name)))
        return clone
    if hasattr(value, "detach"):
        return value.detach().clone()
    if kind is memoryview:
        return bytes(value)
    with contextlib.suppress(TypeError):  # An uncopyable value is not a valid output, and conversion reports that.
        return copy.deepcopy(value)
    return value
