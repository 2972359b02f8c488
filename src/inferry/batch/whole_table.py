"""Scores a table with a pipeline that contains custom code, which may combine rows, for example to take a mean.

The correct result is the one for the whole file at once. A file that is read as one chunk is sent as one request. A
larger file must be sent in parts, so each part is checked for results that depend on the other rows.
"""

import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from inferry.client.handle import ModelHandle, model_info
from inferry.client.scoring import Part, Result, Scorer
from inferry.core.errors import Error, InvalidInput
from inferry.core.tensors import Array

_P = TypeVar("_P", bound=Part)
_TOO_LARGE = "it is large. Send the whole file to a server's :predict route"


class WholeTableScorer(Scorer):
    """Sends each chunk as one request. Unless that is the whole file, it rescores half the rows and compares."""

    def run(self, chunks: Iterable[_P]) -> Generator[tuple[_P, Result], None, None]:
        nonempty = filter(len, chunks)
        first = list(itertools.islice(nonempty, 2))
        for chunk in itertools.chain(first, nonempty):
            results = list(self._resolve(chunk, self._send(chunk)))
            refusal = next((result for _, result in results if isinstance(result, Error)), None)
            for part, result in results:
                is_whole_file = len(first) == 1 and len(part) == len(chunk)
                if not is_whole_file and not isinstance(result, Error):
                    self._require_independent(part, result, refusal)
                yield part, result

    def _require_independent(self, part: Part, outputs: dict[str, Array], refusal: Error | None) -> None:
        if count := len(part) // 2:
            rescored = self._receive(self._send(part[:count]), count)
            if isinstance(rescored, Error) or not all(
                _are_close(rescored[name], outputs[name][:count]) for name in outputs
            ):
                problem = f"the model refuses a row ({refusal}). Mend that row" if refusal else _TOO_LARGE
                raise InvalidInput(
                    "the model's answer for a row depends on the other rows, and this file cannot be scored in one "
                    f"request, since {problem}, or give inferry batch a --batch-size to accept answers for that many "
                    "rows at a time"
                )


def table_scorer(
    handle: ModelHandle, outputs: Sequence[str], options: Mapping[str, Any], batch_size: int | None = None
) -> Scorer:
    """Return a `WholeTableScorer` if the model may combine rows, and otherwise a plain `Scorer`."""
    scorer = Scorer(handle, outputs, options, batch_size)
    may_combine_rows = scorer.sends_rows_singly and scorer.signature.tabular and model_info(handle).repeatable
    return WholeTableScorer(handle, outputs, options) if may_combine_rows else scorer


def _are_close(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return bool(one.tolist() == other.tolist())
    tolerance = 1e-5 if one.itemsize < 8 else 1e-9
    scale = np.abs(np.nan_to_num(other, posinf=0, neginf=0)).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True))
