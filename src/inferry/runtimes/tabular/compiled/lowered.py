"""A table in the middle of a pipeline, as the operations that compute it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from inferry.runtimes.tabular.compiled import operations
from inferry.runtimes.tabular.compiled.operations import NotLowerable, Operation

#: The fast path works on dense rows. Beyond this width, the original's sparse rows are faster.
MAX_WIDTH = 4096


class Feature(NamedTuple):
    """One column of a table."""

    #: The column's index in the matrix that the operations give.
    place: int
    #: For a column of text, the index that stands for each known text. The next index stands for any other text.
    vocabulary: Mapping[str, int] | None = None
    #: Why the fast path cannot read this input column, if it cannot. That matters only once a step uses the column.
    obstacle: str = ""


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A table's columns, with the operations that compute them from the input of a run."""

    features: Sequence[Feature]
    #: The width of the matrix that the operations give. `features` may pick from it in any order.
    width: int
    operations: tuple[Operation, ...] = ()
    #: Whether the original has a sparse matrix here. Scalers then round differently, and XGBoost reads 0 as missing.
    is_sparse: bool = False
    #: This is false once a sum has been added in a different order from the original's.
    is_exact: bool = True

    def pick(self, columns: Sequence[int]) -> Self:
        """Select columns. This costs nothing until an operation needs them."""
        return dataclasses.replace(self, features=[self.features[index] for index in columns])

    def branch(self) -> Self:
        """Return the same table with no operations, for a branch that starts from this table's matrix."""
        return dataclasses.replace(self, operations=())

    def materialized(self) -> Self:
        """Return the same table, with a matrix that holds exactly its columns in order."""
        for feature in self.features:
            if feature.obstacle:
                raise NotLowerable(feature.obstacle)
        places = [feature.place for feature in self.features]
        if places == list(range(self.width)):
            return self
        return self._with([operations.select(places)], [feature.vocabulary for feature in self.features])

    def then(
        self, *more: Operation, vocabularies: Sequence[Mapping[str, int] | None] | None = None, **changes: Any
    ) -> Self:
        """Apply operations that keep the columns, or that give the columns described by `vocabularies`."""
        table = self.materialized()
        kept = [feature.vocabulary for feature in table.features]
        return dataclasses.replace(table._with(more, kept if vocabularies is None else vocabularies), **changes)

    def numbers(self) -> Self:
        """Return the table for a step that takes only numbers, or raise `NotLowerable` if it has text."""
        if any(feature.vocabulary is not None for feature in self.features):
            raise NotLowerable("it gets text")
        return self

    def joined(self, branches: Sequence["Lowered"], *, is_sparse: bool) -> Self:
        """Join tables that were computed from `self.branch()`, side by side."""
        branches = [branch.materialized() for branch in branches]
        steps = [branch.operations for branch in branches]
        join = steps[0] if len(steps) == 1 else [operations.side_by_side(steps)]
        table = self._with(join, [feature.vocabulary for branch in branches for feature in branch.features])
        return dataclasses.replace(table, is_sparse=is_sparse, is_exact=all(branch.is_exact for branch in branches))

    def coded(self, categories: Sequence[Sequence[Any]]) -> tuple[Self, list[list[Any]]]:
        """Return the table with every column as codes, and the values that each column's codes stand for.

        `categories` are, for each column, the values that the next step knows.
        """
        table = self.materialized()
        numeric: list[Any] = []
        for feature, known in zip(table.features, categories, strict=True):
            values = [value for value in known if value is not None and value == value]
            are_small_numbers = (isinstance(each, int | float) and abs(each) < 2**53 for each in values)
            if feature.vocabulary is None and not all(are_small_numbers):
                raise NotLowerable("it has categories that are neither text nor small numbers")
            numeric.append(np.array(sorted(values), float) if feature.vocabulary is None else None)
        meanings = [
            list(feature.vocabulary or ()) if values is None else values.tolist()
            for feature, values in zip(table.features, numeric, strict=True)
        ]
        if any(each is not None for each in numeric):
            table = table.then(operations.number_codes(numeric))
        return table, meanings

    def _with(self, more: Sequence[Operation], vocabularies: Sequence[Mapping[str, int] | None]) -> Self:
        require_narrow(len(vocabularies))
        features = [Feature(place, vocabulary) for place, vocabulary in enumerate(vocabularies)]
        return dataclasses.replace(self, features=features, width=len(features), operations=(*self.operations, *more))


def require_narrow(width: int) -> None:
    if width > MAX_WIDTH:
        raise NotLowerable(f"it works on {width} columns, and the fast path on at most {MAX_WIDTH}")
