"""Lowers scikit-learn's linear models."""

from typing import Any

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular.compiled import operations, predictor
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.predictor import Link, Predictor
from inferry.runtimes.tabular.compiled.transformers import plain_copy

_REGRESSORS = """
    LinearRegression Ridge RidgeCV Lasso LassoCV LassoLars LassoLarsCV LassoLarsIC Lars LarsCV ElasticNet ElasticNetCV
    MultiTaskLasso MultiTaskElasticNet OrthogonalMatchingPursuit BayesianRidge ARDRegression HuberRegressor
    QuantileRegressor TheilSenRegressor SGDRegressor LinearSVR
"""
_GENERALIZED = "PoissonRegressor GammaRegressor TweedieRegressor"
_CLASSIFIERS = """
    LogisticRegression LogisticRegressionCV RidgeClassifier RidgeClassifierCV SGDClassifier Perceptron LinearSVC
    LinearDiscriminantAnalysis
"""
CLASSES = frozenset(f"{_REGRESSORS} {_GENERALIZED} {_CLASSIFIERS}".split())


def lower(step: Any, table: Lowered) -> Predictor:
    weights = np.atleast_2d(step.coef_.toarray() if hasattr(step.coef_, "toarray") else step.coef_).T
    scores = table.numbers().then(
        operations.decline_non_finite,
        operations.project(weights, np.asarray(step.intercept_, np.float64)),
        vocabularies=[None] * weights.shape[1],
        is_exact=False,
    )
    if type(step).__name__ in _GENERALIZED.split():
        return Predictor(scores, {"predict": lambda margins: step._base_loss.link.inverse(margins[:, 0])})
    if not hasattr(step, "classes_"):
        # Whether one target comes as a vector or as a column depends on the class, and on the shape of y in training.
        is_vector = plain_copy(step).predict(np.zeros((1, len(weights)))).ndim == 1
        return Predictor(scores, {"predict": predictor.flat if is_vector else lambda estimates: estimates})
    links: dict[str, Link] = {"decision_function": predictor.flat}
    if hasattr(step, "predict_proba") and getattr(step, "loss", "log_loss") == "log_loss":
        links["predict_proba"] = _probabilities_of(step, weights.shape[1])
    return predictor.classifier(scores, step.classes_, links)


def _probabilities_of(step: Any, width: int) -> Link:
    if width == 1:
        return lambda margins: predictor.both_classes(predictor.sigmoid(margins))
    is_one_versus_rest = hasattr(step, "loss") or getattr(step, "solver", None) == "liblinear"
    return _normalized_sigmoids if is_one_versus_rest else predictor.softmax


def _normalized_sigmoids(margins: Array) -> Array:
    probabilities = predictor.sigmoid(margins)
    totals = probabilities.sum(axis=1, keepdims=True)
    operations.decline_where(totals == 0)
    return np.asarray(probabilities / totals)
