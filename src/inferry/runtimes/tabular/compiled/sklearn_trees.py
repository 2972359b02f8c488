"""Lowers scikit-learn's decision trees, forests and boosted trees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.base import require
from inferry.runtimes.tabular.compiled import operations, transformers
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.operations import NotLowerable
from inferry.runtimes.tabular.compiled.predictor import Predictor, classifier, flat
from inferry.runtimes.tabular.compiled.tree_models import compile_trees
from inferry.runtimes.tabular.compiled.trees import Ensemble, Tree, float32_threshold, set_bits
from inferry.runtimes.tabular.estimators import is_a

_FLOAT32_LIMIT = float(np.finfo(np.float32).max)


def _forest(step: Any, table: Lowered) -> Predictor:
    """A forest's sums are exact, so even a tie gets the original's label."""
    classes = getattr(step, "classes_", None)
    if isinstance(classes, list):
        raise NotLowerable("it classifies several targets")
    trees = [_tree(each.tree_) for each in getattr(step, "estimators_", [step])]
    if classes is not None and require("sklearn", "sklearn").__version__.startswith("1.3."):
        trees = [_with_fractions(tree) for tree in trees]

    def predictor_of(means: Lowered) -> Predictor:
        if classes is None:
            return Predictor(means, {"predict": flat})
        return Predictor(means, {"predict": lambda shares: classes.take(shares.argmax(1)), "predict_proba": np.asarray})

    ensemble = Ensemble(trees, np.zeros(trees[0].values.shape[1]), step.n_features_in_, _FLOAT32_LIMIT, len(trees))
    return compile_trees(ensemble, _declining_sparse_missing(table), transformers.plain_copy(step), predictor_of)


def _gradient_boosting(step: Any, table: Lowered) -> Predictor:
    if step.init_ != "zero" and step.init is not None:
        raise NotLowerable("it starts from another estimator's predictions")
    trees = [
        _tree(each.tree_, step.learning_rate, output) for stage in step.estimators_ for output, each in enumerate(stage)
    ]
    base = step._raw_predict_init(np.zeros((1, step.n_features_in_), np.float32))[0]
    ensemble = Ensemble(trees, base.astype(np.float64), step.n_features_in_, _FLOAT32_LIMIT)
    return compile_trees(
        ensemble, _declining_sparse_missing(table), transformers.plain_copy(step), _boosted(step, flat)
    )


def _histogram_boosting(step: Any, table: Lowered) -> Predictor:
    reference = transformers.plain_copy(step)
    if step._preprocessor is not None:  # It encodes the categorical columns, and moves them to the front.
        table, reference._preprocessor = transformers.lower(step._preprocessor, table), None
    trees = [_histogram_tree(each, output) for stage in step._predictors for output, each in enumerate(stage)]
    ensemble = Ensemble(trees, step._baseline_prediction.ravel().astype(np.float64), step.n_features_in_)
    return compile_trees(ensemble, table, reference, _boosted(step, lambda raw: step._loss.link.inverse(raw[:, 0])))


def _boosted(step: Any, estimate: Callable[[Array], Array]) -> Callable[[Lowered], Predictor]:
    if not is_a(step, "ClassifierMixin"):
        return lambda raw: Predictor(raw, {"predict": estimate})
    # The method has the second name in the gradient boosting of scikit-learn 1.3.
    to_probabilities = getattr(step._loss, "predict_proba", None) or step._loss._raw_prediction_to_proba
    # The loss works on a copy, since it may change its argument.
    links = {"decision_function": flat, "predict_proba": lambda raw: to_probabilities(np.array(flat(raw)))}
    return lambda raw: classifier(raw, step.classes_, links)


def _declining_sparse_missing(table: Lowered) -> Lowered:
    """scikit-learn's trees take missing values, if at all, only in a dense matrix."""
    return table.then(operations.decline_non_finite) if table.is_sparse else table


def _tree(tree: Any, weight: float = 1.0, output: int = 0) -> Tree:
    values = tree.value.reshape(tree.node_count, -1)
    return Tree(
        tree.children_left,
        tree.children_right,
        tree.feature,
        float32_threshold(tree.threshold),
        tree.missing_go_to_left,
        values if weight == 1 else values * weight,
        output,
    )


def _with_fractions(tree: Tree) -> Tree:
    """In scikit-learn 1.3, a classifier's leaves hold counts, which each prediction divides by their sum."""
    totals = tree.values.sum(axis=1, keepdims=True)
    return dataclasses.replace(tree, values=tree.values / np.where(totals == 0, 1, totals))


def _histogram_tree(predictor: Any, output: int) -> Tree:
    nodes = predictor.nodes
    is_leaf = nodes["is_leaf"].astype(bool)
    left, right = (np.where(is_leaf, -1, nodes[side].astype(np.int64)) for side in ("left", "right"))
    categories = {
        int(node): set_bits(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        for node in np.flatnonzero(nodes["is_categorical"].astype(bool) & ~is_leaf)
    }
    feature, threshold = nodes["feature_idx"].astype(np.int64), nodes["num_threshold"]
    values = nodes["value"][:, None]
    return Tree(left, right, feature, threshold, nodes["missing_go_to_left"], values, output, categories)


LOWERINGS: dict[str, Callable[[Any, Lowered], Predictor]] = {
    f"{family}{task}": lowering
    for family, lowering in {
        **dict.fromkeys(("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees"), _forest),
        "GradientBoosting": _gradient_boosting,
        "HistGradientBoosting": _histogram_boosting,
    }.items()
    for task in ("Classifier", "Regressor")
}
