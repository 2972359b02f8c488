"""Lowers LightGBM's boosted trees, from the text that `model_to_string` gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular import lightgbm
from inferry.runtimes.tabular.compiled import predictor
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.operations import NotLowerable, Operation
from inferry.runtimes.tabular.compiled.predictor import Link, Predictor
from inferry.runtimes.tabular.compiled.tree_models import compile_trees, with_booster_codes
from inferry.runtimes.tabular.compiled.trees import Ensemble, Tree, set_bits

#: LightGBM reads a value of at most this magnitude as zero.
_ZERO = float(np.float32(1e-35))
#: The bits of a split's `decision_type`.
_IS_CATEGORICAL, _DEFAULT_IS_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8

_IDENTITY_OBJECTIVES = "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom"
_LINKS: dict[str, Link] = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES.split(), lambda margins: margins),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), predictor.sigmoid),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), predictor.exp),
    "multiclass": predictor.softmax,
}


def lower(step: Any, table: Lowered, categories: Mapping[int, Sequence[Any]]) -> Predictor:
    header_text, *tree_texts = step.booster_.model_to_string().partition("\nend of trees")[0].split("\nTree=")
    header, entries = lightgbm.entries_of(header_text), list(map(lightgbm.entries_of, tree_texts))
    objective, *arguments = (header.get("objective") or "custom").split()
    if objective not in _LINKS or "sqrt" in arguments:
        raise NotLowerable(f"its objective is {header['objective']}")
    if getattr(step, "pred_early_stop", False):
        raise NotLowerable("it stops predicting early")
    width, features = int(header["num_tree_per_iteration"]), int(header["max_feature_idx"]) + 1
    trees = [_tree(each, index % width) for index, each in enumerate(entries)]
    steepness = float(dict(each.split(":") for each in arguments).get("sigmoid", 1))
    rounds = len(trees) // width if "average_output" in header else 1

    def link(margins: Array) -> Array:
        return _LINKS[objective](margins * steepness)

    def probabilities(margins: Array) -> Array:
        return predictor.both_classes(link(margins))

    def predictor_of(margins: Lowered) -> Predictor:
        if getattr(step, "classes_", None) is None:
            return Predictor(margins, {"predict": lambda each: predictor.flat(link(each))})
        # Separate sigmoids can all round to 1, and LightGBM then chooses the first of those classes.
        ranked = probabilities if objective == "multiclassova" else None
        return predictor.classifier(margins, step.classes_, {"predict_proba": probabilities}, ranked)

    table = with_booster_codes(table, categories, refuses_unknown=False)
    before = _marking_zeros(entries, features)
    return compile_trees(Ensemble(trees, np.zeros(width), features, divisor=rounds), table, step, predictor_of, before)


def _numbers(entries: Mapping[str, str], key: str, kind: type = np.int64) -> Array:
    return np.array(entries.get(key, "").split(), kind)


def _tree(entries: Mapping[str, str], output: int) -> Tree:
    """LightGBM numbers splits and leaves separately, and writes leaf i as ~i. Here the leaves follow the splits."""
    if entries.get("is_linear", "0") != "0":
        raise NotLowerable("its leaves are linear models")
    leaves, thresholds = _numbers(entries, "leaf_value", float), _numbers(entries, "threshold", float)
    kinds, splits = _numbers(entries, "decision_type"), len(leaves) - 1
    children = (_numbers(entries, f"{side}_child") for side in ("left", "right"))
    left, right = (np.where(each < 0, splits + ~each, each) for each in children)
    is_categorical = kinds & _IS_CATEGORICAL > 0
    bounds, words = _numbers(entries, "cat_boundaries"), _numbers(entries, "cat_threshold")
    categories = {
        int(node): set_bits(words[bounds[int(thresholds[node])] : bounds[int(thresholds[node]) + 1]])
        for node in np.flatnonzero(is_categorical)
    }
    # A split that knows no missing value reads NaN as zero. A categorical split sends NaN right.
    knows_missing = kinds & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0
    missing_goes_left = np.where(knows_missing, kinds & _DEFAULT_IS_LEFT > 0, thresholds >= 0) & ~is_categorical
    # The values that are read as zero must all go the way that zero goes.
    zero_bounds = np.where(thresholds < 0, np.nextafter(-_ZERO, -1), _ZERO)
    thresholds = np.where(np.abs(thresholds) > _ZERO, thresholds, zero_bounds)

    def with_leaves(of_splits: Array) -> Array:
        return np.concatenate([of_splits, np.full(len(leaves), -1, of_splits.dtype)])

    arrays = map(with_leaves, (left, right, _numbers(entries, "split_feature"), thresholds, missing_goes_left))
    return Tree(*arrays, np.concatenate([np.zeros(splits), leaves])[:, None], output, categories)  # type: ignore[arg-type, call-arg]


def _marking_zeros(trees: Sequence[Mapping[str, str]], features: int) -> list[Operation]:
    """With `zero_as_missing`, a zero is a missing value in the features whose splits say so."""
    marked = np.zeros(features, bool)
    for entries in trees:
        kinds = _numbers(entries, "decision_type")
        zero_is_missing = kinds & (_ZERO_IS_MISSING | _IS_CATEGORICAL) == _ZERO_IS_MISSING
        marked[_numbers(entries, "split_feature")[zero_is_missing]] = True
    return [lambda matrix: np.where((np.abs(matrix) <= _ZERO) & marked, np.nan, matrix)] if marked.any() else []
