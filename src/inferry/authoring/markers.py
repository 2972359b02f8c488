"""The markers that an author adds to type hints and methods. They do not affect a direct call of the code."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from inferry.core.signature import DATETIME, Field
from inferry.core.tensors import DATATYPES, datatype_of

_F = TypeVar("_F", bound=Callable[..., Any])

BATCH_SIZE_ATTRIBUTE = "_inferry_max_batch_size"
BUDGET_ATTRIBUTE = "_inferry_budget"


class Tensor:
    """Declares an array: `Annotated[np.ndarray, inferry.Tensor("float32", (-1, 16))]`.

    `dtype` is a NumPy dtype or a protocol name such as "FP32". A -1 in `shape` stands for any size. An omitted `dtype`
    or `shape` is not validated.
    """

    def __init__(self, dtype: Any = None, shape: Sequence[int] | None = None, *, description: str = "") -> None:
        if shape is not None and not all(isinstance(size, int) and size >= -1 for size in shape):
            raise ValueError(f"a shape holds sizes, or -1 for any size; got {shape!r}")
        datatype = None if dtype is None else _datatype(dtype)
        self._field = Field("", "tensor", datatype, None if shape is None else tuple(shape), description=description)

    def __repr__(self) -> str:
        return f"Tensor({self._field.datatype!r}, {self._field.shape!r})"


class Columns:
    """Declares a table: `Annotated[pd.DataFrame, inferry.Columns(amount=float, country="category")]`.

    A column's type is `float`, `int`, `bool`, `str`, `bytes`, "category", "datetime" or a NumPy dtype.
    """

    def __init__(self, /, **columns: Any) -> None:
        if not columns:
            raise ValueError("Columns needs at least one column")
        self._fields = tuple(_column(name, kind) for name, kind in columns.items())

    def __repr__(self) -> str:
        return f"Columns({', '.join(map(str, self._fields))})"


@overload
def batched(function: _F, /) -> _F: ...
@overload
def batched(
    *, max_size: int = 64, cost: Callable[..., float] | None = None, max_cost: float | None = None
) -> Callable[[_F], _F]: ...
def batched(
    function: _F | None = None,
    /,
    *,
    max_size: int = 64,
    cost: Callable[..., float] | None = None,
    max_cost: float | None = None,
) -> _F | Callable[[_F], _F]:
    """Promise that a method's rows are independent, so that many requests can share one call.

    The method gets up to `max_size` rows, and returns one entry for each row, in order.

    `cost` returns one row's cost, such as its length. Each call then has rows of similar cost. With `max_cost`, the
    number of rows times their highest cost stays within that limit, and a row that costs more runs alone.
    """
    if not (cost is None or callable(cost)):
        raise TypeError(f"cost must be a function of one row, such as len; got {cost!r}")
    if max_cost is not None and (cost is None or not isinstance(max_cost, int | float) or not max_cost > 0):
        raise ValueError(f"max_cost must be a number above 0, and needs cost; got {max_cost!r}")
    if not isinstance(max_size, int) or max_size < 1:
        raise ValueError(f"max_size must be a whole number of at least 1, got {max_size!r}")

    def mark(method: _F) -> _F:
        if not callable(method):
            raise TypeError(f"give the size by name: @inferry.batched(max_size={method!r})")
        setattr(method, BATCH_SIZE_ATTRIBUTE, max_size)
        if cost is not None:
            setattr(method, BUDGET_ATTRIBUTE, (cost, max_cost or math.inf))
        return method

    return mark if function is None else mark(function)


def _datatype(dtype: Any) -> str:
    if isinstance(dtype, str) and dtype in DATATYPES:
        return dtype
    return "BF16" if isinstance(dtype, str) and dtype == "bfloat16" else datatype_of(np.dtype(dtype))


def _column(name: str, kind: Any) -> Field:
    if isinstance(kind, str) and kind == "category":
        return Field(name, "category", None, (-1,), nullable=True)
    if isinstance(kind, str) and kind == "datetime":
        return Field(name, "text", "BYTES", (-1,), nullable=True, schema=DATETIME)
    datatype = _datatype(kind)
    if datatype != "BYTES":
        return Field(name, "scalar", datatype, (-1,), nullable=True)
    return Field(name, "bytes" if kind in (bytes, "bytes") else "text", datatype, (-1,), nullable=True)
