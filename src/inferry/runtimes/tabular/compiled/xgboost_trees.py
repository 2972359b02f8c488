"""Lowers XGBoost's boosted trees. XGBoost computes in float32 throughout."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inferry.runtimes.tabular import xgboost
from inferry.runtimes.tabular.compiled import operations
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.operations import NotLowerable
from inferry.runtimes.tabular.compiled.predictor import (
    Link,
    Predictor,
    both_classes,
    classifier,
    exp,
    flat,
    sigmoid,
    softmax,
)
from inferry.runtimes.tabular.compiled.tree_models import compile_trees, with_booster_codes
from inferry.runtimes.tabular.compiled.trees import Ensemble, Tree, float32_threshold

_ONE = np.float32(1)
_IDENTITY_OBJECTIVES = "reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror reg:quantileerror"
_IDENTITY_OBJECTIVES += " rank:pairwise rank:ndcg rank:map"
#: By objective: the function from margins to predictions, and its inverse, which gives the margin of `base_score`.
_LINKS: dict[str, tuple[Link, Callable[[Any], float]]] = {
    **dict.fromkeys(_IDENTITY_OBJECTIVES.split(), (lambda margins: margins, float)),
    **dict.fromkeys(("binary:logistic", "reg:logistic"), (sigmoid, lambda score: -math.log(_ONE / score - _ONE))),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), (exp, math.log)),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), (softmax, float)),
}


def lower(step: Any, table: Lowered, categories: Mapping[int, Sequence[Any]]) -> Predictor:
    booster, rounds = step.get_booster(), xgboost.rounds_of(step)
    learner = xgboost.learner_of(booster)
    objective, kind = learner["objective"]["name"], learner["gradient_booster"]["name"]
    if kind != "gbtree":
        raise NotLowerable(f"its booster is {kind}")
    if objective not in _LINKS:
        raise NotLowerable(f"its objective is {objective}")
    link, margin_of = _LINKS[objective]
    sizes, model = learner["learner_model_param"], learner["gradient_booster"]["model"]
    classes = getattr(step, "classes_", None)
    if hasattr(step, "predict_proba") and int(sizes["num_target"]) > 1:
        raise NotLowerable("it classifies several targets")
    count = len(model["trees"]) // booster.num_boosted_rounds() * rounds or len(model["trees"])
    trees = [_tree(tree, output) for tree, output in zip(model["trees"][:count], model["tree_info"], strict=False)]
    base = [margin_of(np.float32(score)) for score in sizes["base_score"].strip("[]").split(",")]
    width = max(int(sizes["num_class"]), int(sizes["num_target"]))
    limit = float(np.finfo(np.float32).max)
    ensemble = Ensemble(trees, np.resize(np.array(base, np.float32), width), int(sizes["num_feature"]), limit)

    def predictor_of(margins: Lowered) -> Predictor:
        if classes is None:
            return Predictor(margins, {"predict": lambda each: flat(link(each))})
        return classifier(margins, classes, {"predict_proba": lambda each: both_classes(link(each))})

    table = with_booster_codes(table, categories, refuses_unknown=True)
    if table.is_sparse:  # XGBoost reads the cells that a sparse matrix omits as missing.
        table = table.then(operations.replace(0, math.nan))
    before = [] if step.missing != step.missing else [_marking_missing(step.missing)]
    return compile_trees(ensemble, table, step, predictor_of, before)


def _marking_missing(marker: float) -> operations.Operation:
    """With `missing` set, that number is a missing value, and NaN is still one too."""
    return lambda matrix: np.where(matrix.astype(np.float32) == np.float32(marker), np.nan, matrix)


def _tree(tree: Mapping[str, Any], output: int) -> Tree:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise NotLowerable("its leaves hold several targets")
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    missing_goes_left = np.array(tree["default_left"], bool)
    # A leaf's condition is its value. A split sends a row left if the row's value is less than the condition.
    conditions = np.array(tree["split_conditions"], np.float32)
    thresholds = float32_threshold(np.nextafter(conditions, np.float32("-inf")).astype(np.float64))
    segments = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    categories = {node: np.array(tree["categories"][start : start + size], np.intp) for node, start, size in segments}
    categories = {node: codes for node, codes in categories.items() if left[node] >= 0}
    swapped = list(categories)  # XGBoost sends the listed categories right.
    left[swapped], right[swapped] = right[swapped], left[swapped]
    missing_goes_left[swapped] = ~missing_goes_left[swapped]
    features = np.array(tree["split_indices"])
    return Tree(left, right, features, thresholds, missing_goes_left, conditions[:, None], output, categories)
