"""A pipeline's last step in lowered form: scores from a matrix, and the estimator's outputs from the scores."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular.compiled.lowered import Lowered

#: A link function computes one output from the scores, which have a row for each input row.
Link: TypeAlias = Callable[[Array], Array]

#: This margin is far above the rounding error by which the fast path's scores can differ from the original's.
_TIE_MARGIN = 1e-5


@dataclasses.dataclass(frozen=True)
class Predictor:
    """The table of a model's scores, and the link functions that turn the scores into outputs."""

    table: Lowered
    #: The link functions, by the name of the estimator's method.
    links: Mapping[str, Link]
    #: A function that tells for each row of scores whether rounding could change its label, or `None` if it cannot.
    near_ties: Link | None = None


def flat(scores: Array) -> Array:
    """Return a single column of scores as a vector, as the libraries do."""
    return scores[:, 0] if scores.shape[1] == 1 else scores


def exp(values: Array) -> Array:
    """Return `exp`, correctly rounded for float32 too, as in the C library. NumPy's own float32 version is not."""
    with np.errstate(over="ignore"):
        return np.exp(values, dtype=np.float64).astype(values.dtype, copy=False)


def sigmoid(margins: Array) -> Array:
    return np.asarray(1 / (1 + exp(-margins)))


def softmax(margins: Array) -> Array:
    weights = exp(margins - margins.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True, dtype=np.float64).astype(margins.dtype))


def both_classes(probabilities: Array) -> Array:
    """Add the first class's probability for a binary classifier, which computes only that of its second class."""
    return np.concatenate([1 - probabilities, probabilities], axis=1) if probabilities.shape[1] == 1 else probabilities


def classifier(table: Lowered, classes: Array, links: Mapping[str, Link], ranked: Link | None = None) -> Predictor:
    """Return a predictor that chooses the class with the highest score, or the second class if its only score is > 0.

    `ranked` gives the values that the library compares, if those are not the scores themselves.
    """

    def compared(scores: Array) -> Array:
        return scores if ranked is None else ranked(scores)

    def labels(scores: Array) -> Array:
        values = compared(scores)
        return classes.take(values[:, 0] > 0 if values.shape[1] == 1 else values.argmax(axis=1))

    def near_ties(scores: Array) -> Array:
        values = compared(scores)
        if values.shape[1] == 1:
            return np.abs(values[:, 0]) <= _TIE_MARGIN
        second, best = np.sort(values, axis=1)[:, -2:].T
        return np.asarray(best - second <= _TIE_MARGIN * np.maximum(np.abs(best), 1))

    return Predictor(table, {**links, "predict": labels}, near_ties)
