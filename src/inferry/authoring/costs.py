"""Splits a batch into calls whose rows have similar costs, for `@batched(cost=...)`, and reorders the results."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inferry.authoring.results import Outputs, UntypedRow
from inferry.core.errors import ModelError, show
from inferry.core.tensors import RawTensor, split
from inferry.core.values import is_frame

#: The fraction of a call that may be padding. A lower limit would make more calls, and each call has an overhead.
_MAX_PADDING = 0.15


@dataclasses.dataclass(frozen=True)
class Budget:
    """The `cost` and `max_cost` arguments of `@batched`."""

    cost: Callable[..., float]
    max_cost: float = math.inf

    def bound_to(self, model: object) -> "Budget":
        """Return the budget with `cost` bound to the model, if `cost` is a function whose first parameter is `self`."""
        takes_self = inspect.isfunction(self.cost) and [*inspect.signature(self.cost).parameters][:1] == ["self"]
        return dataclasses.replace(self, cost=self.cost.__get__(model)) if takes_self and model is not None else self

    def groups(self, inputs: Mapping[str, Any], rows: int) -> list[list[int]]:
        costs = [self._cost_of({name: _row(each, row) for name, each in inputs.items()}) for row in range(rows)]
        return group_by_cost(costs, self.max_cost)

    def _cost_of(self, row: dict[str, Any]) -> float:
        cost = self.cost(*row.values()) if len(row) == 1 else self.cost(**row)
        if not isinstance(cost, numbers.Real) or not 0 <= float(cost) < math.inf:
            raise ModelError(f"cost must return a number that is not negative, got {show(cost)}")
        return float(cost)


def group_by_cost(costs: Sequence[float], max_cost: float) -> list[list[int]]:
    """Return the rows of each call. Because of padding, every row of a call costs as much as its costliest row."""
    groups: list[list[int]] = [[]]
    total = 0.0
    for row in sorted(range(len(costs)), key=costs.__getitem__):
        padded, total = costs[row] * (len(groups[-1]) + 1), total + costs[row]
        if groups[-1] and (padded > max_cost or total < (1 - _MAX_PADDING) * padded):
            groups.append([])
            total = costs[row]
        groups[-1].append(row)
    return groups


def take(column: Any, rows: list[int]) -> Any:
    if isinstance(column, list):
        return [column[row] for row in rows]
    return column.iloc[rows].reset_index(drop=True) if hasattr(column, "iloc") else column[rows]


def in_order(groups: Sequence[list[int]], results: Sequence[Outputs]) -> Outputs:
    """Return the outputs in row order, with a tensor for each row, since calls may pad to different shapes."""
    placed: dict[str, dict[int, RawTensor | UntypedRow]] = {name: {} for name in results[0]}
    for group, outputs in zip(groups, results, strict=True):
        if outputs.keys() != placed.keys():
            raise ModelError(f"one call's result has the fields {list(placed)}, and another's {list(outputs)}")
        for name, output in outputs.items():
            count = len(output) if isinstance(output, list) else output.shape[0] if output.shape else "no"
            if count != len(group):
                raise ModelError(
                    f"predict returned {count} rows of {show(name)} for {len(group)} rows; return one a row"
                )
            entries = output if isinstance(output, list) else split(output, [1] * len(group))
            placed[name] |= zip(group, entries, strict=True)
    return {name: [rows[row] for row in range(len(rows))] for name, rows in placed.items()}


def _row(column: Any, row: int) -> Any:
    if is_frame(column):
        return column.iloc[row] if hasattr(column, "iloc") else column.row(row, named=True)
    return column[row]
