"""What scikit-learn, XGBoost and LightGBM models share: rows in, `predict` and `predict_proba` out."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferry.authoring.frames import to_column
from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Kind, Signature
from inferry.core.tensors import Array, RawTensor, numbers
from inferry.core.values import from_array, from_flat
from inferry.runtimes.acceleration import Accelerator
from inferry.runtimes.base import Outputs, Runtime

#: These libraries pay far more for a call than for a row.
_BATCH_SIZE = 16_384
_FEATURES = "input"


@dataclasses.dataclass(frozen=True)
class Column:
    """What a model's file tells of one column."""

    name: str
    kind: Kind = "scalar"
    #: `None` where the file does not tell, and any datatype is passed on as it comes.
    datatype: str | None = "FP64"
    #: The values seen in training, in the order of their codes.
    categories: tuple[Any, ...] = ()
    #: Whether a value outside `categories` is an error.
    closed: bool = False
    #: Whether an empty cell is the empty text, as it is to a vectoriser.
    prose: bool = False
    #: Whether the model drops it, so that callers need not send it.
    unused: bool = False

    @classmethod
    def categorical(cls, name: str, categories: Sequence[Any], *, closed: bool = False) -> "Column":
        values = tuple(value.item() if isinstance(value, np.generic) else value for value in categories)
        kinds = {type(value) for value in values if value is not None and value == value}
        if kinds == {str}:
            # An empty cell is a missing one, unless training saw the empty string as a category.
            return cls(name, "text" if "" in values else "category", "BYTES", values, closed)
        datatype = {bool: "BOOL", int: "INT64", float: "FP64"}.get(kinds.pop()) if len(kinds) == 1 else None
        return cls(name, "scalar", datatype, values, closed)

    @property
    def field(self) -> Field:
        known = [value for value in self.categories[:8] if isinstance(value, str | int | float) and value == value]
        schema = {"examples": known} if known else None
        return Field(self.name, self.kind, self.datatype, (-1,), self.unused, nullable=True, schema=schema)


class TabularRuntime(Runtime):
    def _describe(
        self,
        spec: ModelSpec,
        columns: Sequence[Column],
        width: int,
        outputs: Sequence[Field],
        *,
        batch: bool = True,
        underscored: bool = False,
    ) -> None:
        """`columns` is empty for a model fitted without names, and `width` is -1 where it is unknown."""
        self._columns = columns
        self._fields = [column.field for column in columns]
        self._outputs = {field.name: field for field in outputs}
        self._codes = {column.name: {value: code for code, value in enumerate(column.categories)} for column in columns}
        self._features = _FEATURES
        while any(column.name == self._features for column in columns):
            self._features += "_"
        numeric = all(column.datatype != "BYTES" for column in columns)
        features = Field(self._features, "features", "FP64", (-1, width)) if numeric else None
        size = spec.settings.max_batch_size
        signature = Signature(
            "predict",
            tuple(self._fields) if columns or features is None else (features,),
            tuple(outputs),
            max_batch_size=_BATCH_SIZE * batch if size is None else size,
            features=features,
            underscored=underscored,
        )
        self.description = Description(spec.runtime, {"predict": signature})

    @abc.abstractmethod
    def _predict(self, rows: Array | dict[str, Array], outputs: Sequence[str]) -> Mapping[str, Any]:
        """Compute `outputs` for a matrix of numbers, or for columns in the model's order."""

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        if rows == 0:  # The libraries refuse an empty table.
            fields = [self._outputs[name] for name in outputs]
            return {f.name: from_flat([], f.datatype or "FP64", (0, *(f.shape or ())[1:])) for f in fields}
        data: Array | dict[str, Array]
        if features := inputs.get(self._features):
            data = numbers(features).reshape(features.shape)
        else:
            data = {
                field.name: to_column(inputs[field.name], field) if field.name in inputs else np.full(rows, np.nan)
                for field in self._fields
            }
        results = self._predict(data, outputs)
        return {name: from_array(np.asarray(results[name]), self._outputs[name].datatype) for name in outputs}

    def _by_name(self, rows: Array | dict[str, Array]) -> dict[str, Array]:
        if isinstance(rows, dict):
            return rows
        return {column.name: rows[:, index] for index, column in enumerate(self._columns)}

    def _encode(self, column: Column, values: Array) -> Array:
        """The codes that training gave a column's categories. A missing or unknown one is -1."""
        codes = self._codes[column.name]
        encoded = []
        for value in values.tolist():
            if column.closed and value == value and value not in codes:
                advice = suggest(str(value), map(str, column.categories))
                raise InvalidInput(f"input {show(column.name)}: unknown category {show(value)}; {advice}")
            encoded.append(codes.get(value, -1))
        return np.array(encoded, np.int64)

    def _matrix(self, rows: Array | dict[str, Array]) -> Array:
        """Rows as numbers alone, with categories as their codes, which is what boosted trees split on."""
        if not isinstance(rows, dict) and not any(self._codes.values()):
            return rows
        columns = []
        for column, values in zip(self._columns, self._by_name(rows).values(), strict=True):
            codes = self._encode(column, values) if column.categories else None
            columns.append(values if codes is None else np.where(codes < 0, np.nan, codes))
        return np.column_stack(columns)


class BoosterRuntime(TabularRuntime):
    _engine: Accelerator | None = None

    @abc.abstractmethod
    def _on_booster(self, matrix: Array, outputs: Sequence[str]) -> Mapping[str, Any]: ...

    def _predict(self, rows: Array | dict[str, Array], outputs: Sequence[str]) -> Mapping[str, Any]:
        matrix = self._matrix(rows)
        return (self._engine and self._engine.predict(matrix)) or self._on_booster(matrix, outputs)


def booster_outputs(classes: int, targets: int, datatype: str) -> list[Field]:
    """The outputs of boosted trees that choose among `classes`, or, with none, estimate `targets` numbers."""
    if not classes:
        return [Field("predict", "tensor", datatype, (-1,) if targets == 1 else (-1, targets))]
    return [
        Field("predict", "tensor", "INT64", (-1,), holds="label"),
        Field("predict_proba", "tensor", datatype, (-1, classes), optional=True),
    ]


def classify(probabilities: Array) -> dict[str, Array]:
    """A booster's file keeps no labels, so a class is its index."""
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    return {"predict": probabilities.argmax(axis=1), "predict_proba": probabilities}
