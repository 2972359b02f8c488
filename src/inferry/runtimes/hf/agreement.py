"""Checks at load that batching an encoder's texts, or running it in a faster way, leaves its results as they are."""

from collections.abc import Sequence

import numpy as np

from inferry.core.errors import LoadError
from inferry.core.tensors import Array
from inferry.runtimes.hf.encoders import Encoder, Row

#: They differ in length, case, spacing and script. The last two are short enough to be packed under any limit.
_SHORT_TEXTS = (" The Quick brown fox,\njumping over 13 dogs! ", "Grüße aus 東京 🙂", "a", ".")
_SHORT_PAIRS = tuple(zip(_SHORT_TEXTS, ("A fox.", *_SHORT_TEXTS[1:]), strict=True))
_LONG_TEXT = "Longer than any limit. " * 150
_TOLERANCE = 1e-4
#: The largest differences that count as rounding, as fractions of the result, in float32 and in half precision.
_ROUNDING, _LOW_PRECISION_ROUNDING = 1e-3, 0.1


def is_independent_of_batch(encoder: Encoder, *, ranks: bool, has_low_precision: bool) -> bool:
    """Return whether texts get the same results in one call as alone.

    They do not if the model counts positions from its padding on the left, or is quantised with a scale for each call.
    """
    rows: Sequence[Row] = _SHORT_PAIRS if ranks else _SHORT_TEXTS
    for name in [None] if ranks else [None, *encoder.prompts]:
        try:
            expected, actual = _run_alone(encoder, rows, name), encoder.run(rows, name)
        except Exception:  # For example, a graph may have been exported for one row only.
            return False
        tolerance = (_LOW_PRECISION_ROUNDING if has_low_precision else _ROUNDING) * np.abs(expected).max()
        if not np.allclose(actual, expected, 0, tolerance):
            return False
    return True


class Reference:
    """An encoder's results for some texts, each alone and with each of its prompts. With `ranks`, they are pairs."""

    def __init__(self, original: Encoder, *, ranks: bool) -> None:
        pairs = (*_SHORT_PAIRS, ("a", _LONG_TEXT), (_LONG_TEXT, "a"), (_LONG_TEXT, _LONG_TEXT))
        self._rows: Sequence[Row] = pairs if ranks else (*_SHORT_TEXTS, _LONG_TEXT)
        names = [None, *(name for name, prompt in original.prompts.items() if prompt and not ranks)]
        self._limit, self._results = original.limit, {name: _run_alone(original, self._rows, name) for name in names}

    def check(self, encoder: Encoder) -> None:
        """Run the texts in one call, and raise `LoadError` if the encoder's limit or any of its results differs."""
        for name, expected in self._results.items():
            actual = encoder.run(self._rows, name)
            is_alike = (encoder.limit, actual.shape) == (self._limit, expected.shape)
            # A score that has passed through a sigmoid may be far smaller than the tolerance.
            are_probabilities = expected.ndim == 1 and ((expected >= 0) & (expected <= 1)).all()
            tolerance = np.minimum(_TOLERANCE, _ROUNDING * expected) if are_probabilities else _TOLERANCE
            if not (is_alike and (np.abs(actual - expected) <= tolerance).all()):
                raise LoadError("its results differ from the original's")


def _run_alone(encoder: Encoder, rows: Sequence[Row], prompt_name: str | None) -> Array:
    return np.concatenate([encoder.run([row], prompt_name) for row in rows])
