"""A pipeline's last step in lowered form: scores from a matrix, and the estimator's outputs from the scores."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular.compiled.lowered import Lowered

#: Computes one output from the scores, which have a row for each input row.
Link: TypeAlias = Callable[[Array], Array]

#: Far above the rounding by which the fast path's scores can differ from the original's.
_NEAR_TIE = 1e-5


@dataclasses.dataclass(frozen=True)
class Predictor:
    #: The scores.
    table: Lowered
    #: By the name of the estimator's method.
    links: Mapping[str, Link]
    #: For each row of scores, whether rounding could change its label. `None` where it cannot.
    near_ties: Link | None = None


def flat(scores: Array) -> Array:
    """The libraries give one score a row as a vector."""
    return scores[:, 0] if scores.shape[1] == 1 else scores


def exp(values: Array) -> Array:
    """Correctly rounded for float32 too, as the C library's is. NumPy's own float32 version is not."""
    with np.errstate(over="ignore"):
        return np.exp(values, dtype=np.float64).astype(values.dtype, copy=False)


def sigmoid(margins: Array) -> Array:
    return np.asarray(1 / (1 + exp(-margins)))


def softmax(margins: Array) -> Array:
    weights = exp(margins - margins.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True, dtype=np.float64).astype(margins.dtype))


def both_classes(probabilities: Array) -> Array:
    """A binary classifier computes only the probability of its second class."""
    return np.concatenate([1 - probabilities, probabilities], axis=1) if probabilities.shape[1] == 1 else probabilities


def classifier(table: Lowered, classes: Array, links: Mapping[str, Link], ranked: Link | None = None) -> Predictor:
    """A classifier that chooses the class with the highest score, or the second class if its one score is positive.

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
            return np.abs(values[:, 0]) <= _NEAR_TIE
        second, best = np.sort(values, axis=1)[:, -2:].T
        return np.asarray(best - second <= _NEAR_TIE * np.maximum(np.abs(best), 1))

    return Predictor(table, {**links, "predict": labels}, near_ties)
