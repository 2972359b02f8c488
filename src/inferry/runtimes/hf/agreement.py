"""Checks at load that a faster way to run an encoder gives the original's results."""

from collections.abc import Sequence

import numpy as np

from inferry.core.errors import LoadError
from inferry.runtimes.hf.encoders import Encoder, Row

#: They differ in length, case, spacing and script. The last two are short enough to be packed under any limit.
_TEXTS = (
    " The Quick brown fox,\njumping over 13 dogs! ",
    "Grüße aus 東京 🙂",
    "Longer than any limit. " * 150,
    "a",
    ".",
)
_PAIRS = (*zip(_TEXTS, reversed(_TEXTS), strict=True), ("a", "."), (".", "a"))
_TOLERANCE = 1e-4


class Reference:
    """An encoder's results for some texts, with each of its prompts. With `ranks`, they are for pairs of texts."""

    def __init__(self, original: Encoder, *, ranks: bool) -> None:
        self._rows: Sequence[Row] = _PAIRS if ranks else _TEXTS
        names = [None, *(name for name, prompt in original.prompts.items() if prompt and not ranks)]
        self._limit, self._results = original.limit, {name: original.run(self._rows, name) for name in names}

    def check(self, encoder: Encoder) -> None:
        """Raises `LoadError` if the encoder's limit or any of its results differs."""
        for name, expected in self._results.items():
            actual = encoder.run(self._rows, name)
            # After a sigmoid, all the scores may be smaller than the tolerance.
            tolerance = _TOLERANCE * min(1, 10 * np.abs(expected).max())
            is_alike = (encoder.limit, actual.shape) == (self._limit, expected.shape)
            if not (is_alike and np.allclose(actual, expected, 0, tolerance)):
                raise LoadError("its results differ from the original's")
