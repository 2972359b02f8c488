"""Describes an estimator's methods as a model's outputs, and converts their results."""

import contextlib
import warnings
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferry.core.signature import Field
from inferry.core.tensors import Array, BadValue, RawTensor
from inferry.core.values import from_array, from_json_values
from inferry.runtimes.tabular.columns import is_missing
from inferry.runtimes.tabular.estimators import METHODS
from inferry.runtimes.tabular.layout import Layout, Rows


def methods_of(estimator: Any, default: str = METHODS[0]) -> list[str]:
    """Return the names of the methods to serve, with the default output first."""
    return [name for name in dict.fromkeys((default, *METHODS)) if callable(getattr(estimator, name, None))]


def fields_of(estimator: Any, methods: list[str], layout: Layout, row: Rows | None) -> list[Field]:
    """Return the output fields. The results for `row`, which the model accepts, give their shapes and datatypes."""
    classes = getattr(estimator, "classes_", None)
    has_one_target = classes is not None and not isinstance(classes, list) and len(classes) > 0
    labels = np.asarray(classes).tolist() if has_one_target else []
    fields = []
    for index, name in enumerate(methods):
        sample = None
        if row is not None:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                sample = as_array(getattr(estimator, name)(layout.table_of(row)))
        field = _field(name, sample, labels)
        # The user's own code may give other shapes and datatypes for other rows.
        is_fixed = not layout.has_user_code or field.holds == "label" or field.labels
        fields.append(replace(field if is_fixed else Field(name), optional=index > 0))
    return fields


def _field(name: str, sample: Array | None, labels: list[Any]) -> Field:
    """`sample` is the method's result for one row, and `labels` are the classes of a classifier with one target."""
    shape = None if sample is None else (-1, *sample.shape[1:])
    if name == "predict" and labels and (sample is None or (sample.size == 1 and sample.item() in labels)):
        datatype = from_array(np.asarray(labels)).datatype
        return Field(name, "text" if datatype == "BYTES" else "tensor", datatype, shape, holds="label")
    if name == "predict_proba" and labels and shape in (None, (-1, len(labels))):
        description, names = f"The columns are the classes {labels}.", tuple(map(str, labels))
        return Field(name, "tensor", "FP64", (-1, len(labels)), description=description, labels=names)
    if sample is None or sample.dtype.kind not in "biuf":
        return Field(name)
    return Field(name, "tensor", from_array(sample).datatype, shape)


def as_array(result: Any) -> Array:
    """Return a method's result as one array with a row for each input row."""
    if type(result) is np.ndarray:
        return result
    if hasattr(result, "toarray"):
        return np.asarray(result.toarray())
    if isinstance(result, list) and result and all(np.ndim(each) == 2 for each in result):
        return _stack_targets(result)
    return np.asarray(result)


def to_tensor(result: Array, field: Field) -> RawTensor:
    try:
        return from_array(result, field.datatype)
    except BadValue:
        if result.dtype.kind == "M":
            return from_array(np.datetime_as_string(result))
        if result.dtype != object or result.ndim != 2:
            raise
    # A transformer has returned both numbers and text, which no tensor can hold. Each row becomes a JSON list.
    return from_json_values([[None if is_missing(cell) else cell for cell in row] for row in result.tolist()])


def _stack_targets(targets: list[Array]) -> Array:
    """Stack probabilities as rows by targets by classes. A target with fewer classes is padded with NaN."""
    stacked = np.full((len(targets[0]), len(targets), max(each.shape[1] for each in targets)), np.nan)
    for index, each in enumerate(targets):
        stacked[:, index, : each.shape[1]] = each
    return stacked
