"""Lowers scikit-learn's transformers. A step is matched by its exact class, since a subclass may do anything."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular import estimators
from inferry.runtimes.tabular.columns import is_missing
from inferry.runtimes.tabular.compiled import operations
from inferry.runtimes.tabular.compiled.lowered import Lowered, require_narrow
from inferry.runtimes.tabular.compiled.operations import CodeTable, NotLowerable, arithmetic
from inferry.runtimes.tabular.outputs import as_array


def lower(step: Any, table: Lowered) -> Lowered:
    """Return the step's output table, or raise `NotLowerable`."""
    if estimators.is_identity(step) or estimators.only_checks_numbers(step):
        return table
    if estimators.is_user_code(step):
        raise NotLowerable("it is not scikit-learn's own code")
    if (lowering := _LOWERINGS.get(estimators.sklearn_class(step))) is None:
        raise NotLowerable("it has no compiled form")
    return lowering(step, table)


def _lower_inner(step: Any, table: Lowered) -> Lowered:
    try:
        return lower(step, table)
    except NotLowerable as error:
        raise NotLowerable(f"it holds a {type(step).__name__}, and {error}") from None


def _pipeline(pipeline: Any, table: Lowered) -> Lowered:
    for _, step in pipeline.steps:
        table = _lower_inner(step, table)
    return table


def _branches(step: Any, table: Lowered, branches: Sequence[tuple[str, Any, Sequence[int]]]) -> list[Lowered]:
    lowered = []
    for name, inner, columns in branches:
        branch = _lower_inner(inner, table.branch().pick(columns))
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            branch = branch.numbers().then(arithmetic(np.multiply, weight, in_input_precision=True))
        lowered.append(branch)
    return lowered


def _column_transformer(step: Any, table: Lowered) -> Lowered:
    return table.joined(_branches(step, table, estimators.branches_of(step)), is_sparse=step.sparse_output_)


def _feature_union(step: Any, table: Lowered) -> Lowered:
    every_column = range(len(table.features))
    kept = [(name, inner, every_column) for name, inner in step.transformer_list if inner != "drop"]
    branches = _branches(step, table, kept)
    return table.joined(branches, is_sparse=any(branch.is_sparse for branch in branches))


def _imputer(step: Any, table: Lowered) -> Lowered:
    marker_is_missing = is_missing(step.missing_values)
    if not marker_is_missing and (isinstance(step.missing_values, str) or step.statistics_.dtype == object):
        raise NotLowerable("its missing_values is neither a gap nor a number")
    marker = math.nan if marker_is_missing else float(step.missing_values)
    table = table if marker_is_missing else table.numbers().then(operations.decline_non_finite)
    statistics = step.statistics_.tolist()
    kept = [index for index, fill in enumerate(statistics) if not is_missing(fill)]
    # An imputer that was fitted on float32 rounds its fill values, whatever it is given.
    precision = np.float32 if getattr(step, "_fill_dtype", None) == np.float32 else np.float64
    fills = np.array([_code_of(statistics[index], table.features[index].vocabulary) for index in kept], precision)
    filled = table.branch().pick(kept).then(operations.replace(marker, fills))
    if not step.add_indicator:
        return table.joined([filled], is_sparse=table.is_sparse)
    is_marker, flagged = operations.equals(marker), step.indicator_.features_
    flags = table.branch().pick(flagged)
    flags = flags.then(lambda matrix: is_marker(matrix).astype(matrix.dtype), vocabularies=[None] * len(flagged))
    return table.joined([filled, flags], is_sparse=table.is_sparse)


def _code_of(value: Any, vocabulary: Any) -> float:
    if vocabulary is not None:
        return float(vocabulary.get(value, len(vocabulary)))
    if isinstance(value, str):
        raise NotLowerable("it fills a column of numbers with text")
    return float(value)


def _scaled(table: Lowered, center: Array | None, scale: Array | None, *, in_input_precision: bool = False) -> Lowered:
    steps = [] if center is None else [arithmetic(np.subtract, center, in_input_precision=in_input_precision)]
    if scale is not None and table.is_sparse:
        steps.append(arithmetic(np.multiply, 1 / scale))
    elif scale is not None:
        steps.append(arithmetic(np.divide, scale, in_input_precision=in_input_precision))
    return table.numbers().then(*steps)


def _clipped(step: Any, table: Lowered, low: float, high: float) -> Lowered:
    return table.then(lambda matrix: matrix.clip(low, high)) if getattr(step, "clip", False) else table


def _standard_scaler(step: Any, table: Lowered) -> Lowered:
    return _scaled(table, step.mean_ if step.with_mean else None, step.scale_, in_input_precision=True)


def _robust_scaler(step: Any, table: Lowered) -> Lowered:
    return _scaled(table, step.center_, step.scale_)


def _max_abs_scaler(step: Any, table: Lowered) -> Lowered:
    return _clipped(step, _scaled(table, None, step.scale_), -1, 1)


def _min_max_scaler(step: Any, table: Lowered) -> Lowered:
    scaled = table.numbers().then(arithmetic(np.multiply, step.scale_), arithmetic(np.add, step.min_))
    return _clipped(step, scaled, *step.feature_range)


def _ufunc(step: Any, table: Lowered) -> Lowered:
    if step.kw_args or step.validate or table.is_sparse:
        raise NotLowerable("it has arguments, checks its input or gets a sparse matrix")
    function = step.func
    # NumPy may compute a function differently for an array that is not contiguous.
    return table.numbers().then(lambda matrix: function(np.ascontiguousarray(matrix)), operations.decline_infinite)


def _selector(step: Any, table: Lowered) -> Lowered:
    # Most selectors refuse a missing value, also in a column that they drop.
    checked = table if type(step).__name__ == "VarianceThreshold" else table.then(operations.decline_non_finite)
    return checked.numbers().pick(step.get_support(indices=True))


def _projection(step: Any, table: Lowered) -> Lowered:
    """Lower PCA, or TruncatedSVD, which has no mean."""
    weights = step.components_.T
    offsets = -(step.mean_ @ weights) if hasattr(step, "mean_") else np.zeros(weights.shape[1])
    steps = [operations.decline_non_finite, operations.project(weights, offsets)]
    if getattr(step, "whiten", False):
        scale = np.sqrt(step.explained_variance_)
        steps.append(arithmetic(np.divide, np.maximum(scale, np.finfo(scale.dtype).eps)))
    return table.numbers().then(*steps, vocabularies=[None] * weights.shape[1], is_sparse=False, is_exact=False)


def _encoder(step: Any, table: Lowered) -> Lowered:
    """The encoder itself computes the result for each category, so all of its settings are respected."""
    if np.dtype(getattr(step, "dtype", float)).type in (np.float16, np.float32):
        raise NotLowerable("its dtype has the following steps compute in low precision")
    categories = [each.tolist() for each in step.categories_]
    refuses_unknown = getattr(step, "handle_unknown", None) == "error"
    is_one_hot = type(step).__name__ == "OneHotEncoder"
    if is_one_hot:
        widths = step._n_features_outs
    else:
        widths = [len(step.get_feature_names_out()) // len(categories)] * len(categories)
    require_narrow(sum(widths))
    table, meanings = table.coded(categories)
    results = _encode_each_category(step, categories, with_unknown=not refuses_unknown)
    entries, refused = [], []
    for known, values, start, width in zip(categories, meanings, np.cumsum([0, *widths]), widths, strict=False):
        rows = rows_for(values, known)
        refused.append((rows < 0) & refuses_unknown)
        block = results[rows][:, start : start + width]
        entries.append(_hot_columns(block, start, sum(widths)) if is_one_hot else block.astype(np.float64))
    codes = CodeTable.of(entries, refused)
    encode = operations.one_hot(codes, sum(widths)) if is_one_hot else operations.look_up_values(codes)
    return table.then(encode, vocabularies=[None] * sum(widths), is_sparse=is_one_hot and step.sparse_output)


def rows_for(values: Sequence[Any], categories: Sequence[Any]) -> Array:
    """Return the index among `categories`, or -1, of a missing cell, of each of `values`, and of an unknown value."""
    indices = {value: index for index, value in enumerate(categories)}
    missing = [index for index, value in enumerate(categories) if is_missing(value)]
    return np.array([missing[-1] if missing else -1, *(indices.get(value, -1) for value in values), -1])


def _encode_each_category(step: Any, categories: Sequence[Sequence[Any]], *, with_unknown: bool) -> Any:
    """Encode a table whose row i has each column's category i. With `with_unknown`, a last row has unknown values."""
    count = max(map(len, categories))
    rows = np.empty((count + with_unknown, len(categories)), object)
    for column, known in enumerate(categories):
        rows[:count, column] = [known[index % len(known)] for index in range(count)]
        rows[count:, column] = _unknown_value(known)
    encoder = plain_copy(step)
    if type(step).__name__ == "OneHotEncoder":
        encoder.sparse_output = True
        return encoder.transform(rows).tocsr()
    return as_array(encoder.transform(rows))


def _unknown_value(known: Sequence[Any]) -> Any:
    present = [value for value in known if not is_missing(value)]
    if any(isinstance(value, str) for value in present):
        return max(present, key=len) + "?"
    return max(present, default=0) + 1


def _hot_columns(block: Any, start: int, none: int) -> Array:
    rows, columns = block.nonzero()
    hot = np.full(block.shape[0], none, np.intp)
    hot[rows] = start + columns
    return hot


def plain_copy(step: Any) -> Any:
    """Return a shallow copy of a scikit-learn estimator that takes arrays and returns arrays."""
    plain = copy.copy(step)
    vars(plain).pop("feature_names_in_", None)
    plain._sklearn_output_config = {"transform": "default"}
    return plain


_SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "SelectFdr", "SelectFpr")
_SELECTORS += ("SelectFwe", "GenericUnivariateSelect", "RFE", "RFECV", "SequentialFeatureSelector")  # type: ignore[assignment]
_LOWERINGS: dict[str, Callable[[Any, Lowered], Lowered]] = {
    "Pipeline": _pipeline,
    "FrozenEstimator": lambda step, table: lower(step.estimator, table),
    "ColumnTransformer": _column_transformer,
    "FeatureUnion": _feature_union,
    "SimpleImputer": _imputer,
    "StandardScaler": _standard_scaler,
    "RobustScaler": _robust_scaler,
    "MaxAbsScaler": _max_abs_scaler,
    "MinMaxScaler": _min_max_scaler,
    "FunctionTransformer": _ufunc,
    **dict.fromkeys(("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"), _encoder),
    **dict.fromkeys(("PCA", "IncrementalPCA", "TruncatedSVD"), _projection),
    **dict.fromkeys(_SELECTORS, _selector),
}
