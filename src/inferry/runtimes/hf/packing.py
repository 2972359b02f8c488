"""Sequence packing: several short texts share a row of a call, and the attention mask keeps them apart.

Padding is then a few percent of a call whatever the lengths are, so a batch needs fewer calls. Each call reads all of
the model's weights, and on a CPU that costs as much as some tens of tokens.
"""

import heapq
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferry.authoring.costs import group_by_cost
from inferry.core.errors import LoadError, show
from inferry.core.tensors import Array

#: In these architectures every token attends to its whole text, and the layers see at most relative positions.
PACKABLE_MODEL_TYPES = ("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
#: Each token attends over its whole row, so in a wider row attention would cost more than the padding that is saved.
_MAX_ROW_TOKENS = 128
#: In a row of this width, a small model's attention costs about as much as the rest of its layers.
_ATTENTION_PARITY_TOKENS = 512


def require_packable_type(model_type: str | None) -> None:
    if model_type not in PACKABLE_MODEL_TYPES:
        raise LoadError(f"its type is {show(model_type)}, and not one of {', '.join(PACKABLE_MODEL_TYPES)}")


def group_for_packing(counts: Sequence[int], call_tokens: int, limit: int) -> list[list[int]]:
    """Return the texts of each call. A text that is too long to share a row goes with texts of about its length."""
    order = sorted(range(len(counts)), key=counts.__getitem__)
    short = [text for text in order if 2 * counts[text] <= min(limit, _MAX_ROW_TOKENS)]
    long = order[len(short) :]
    total = sum(counts[text] for text in short)
    groups: list[list[int]] = [[] for _ in range(total // call_tokens + 1)]
    for text, tokens in zip(short, itertools.accumulate(counts[text] for text in short), strict=True):
        groups[tokens * len(groups) // (total + 1)].append(text)  # The calls get equal shares of the tokens.
    groups += [[long[index] for index in each] for each in group_by_cost([counts[text] for text in long], call_tokens)]
    return [group for group in groups if group]


class Packing:
    """Where each token of a padded batch goes when the texts are packed. It rearranges arrays and tensors alike.

    `mask` has a row for each text, and is true at its tokens. No row gets more than `limit` tokens.
    """

    def __init__(self, mask: Array, limit: int) -> None:
        mask = mask.astype(bool)
        mask[~mask.any(axis=1), 0] = True  # Even an empty text has a place, so that it never gets another's values.
        rows, width, starts = _cheapest_layout(mask.sum(axis=1).tolist(), min(limit, _MAX_ROW_TOKENS))
        #: Whether the packed batch is smaller than the padded one.
        self.saves_tokens = rows * width < mask.size
        #: For each padded position, its index in the packed batch. A text's padding repeats one of its own tokens.
        self._places = np.array(starts)[:, None] + (mask.cumsum(axis=1) - 1).clip(0)
        #: For each packed position, its index in the padded batch, and the text that it belongs to or -1.
        self._sources, self._texts = np.zeros((rows, width), np.int64), np.full((rows, width), -1)
        self._sources.flat[self._places[mask]] = np.flatnonzero(mask)
        self._texts.flat[self._places[mask]] = mask.nonzero()[0]

    def pack(self, padded: Any) -> Any:
        return padded.reshape(-1, *padded.shape[2:])[self._sources]

    def unpack(self, packed: Any) -> Any:
        return packed.reshape(-1, *packed.shape[2:])[self._places]

    def attention_bias(self) -> Array:
        """Return what is added to the attention scores, so that a token attends only to its own text."""
        is_same_text = self._texts[:, None, :, None] == self._texts[:, None, None, :]
        return np.where(is_same_text, np.float32(0), np.finfo(np.float32).min)


def _cheapest_layout(lengths: list[int], max_width: int) -> tuple[int, int, list[int]]:
    """Return the number of rows, their width, and where each text starts in the flattened rows."""
    longest, layouts = max(lengths), []
    for rows in range(sum(lengths) // longest, len(lengths) + 1):
        width, starts = _fill_rows(lengths, rows)
        if width <= max(longest, max_width):
            layouts.append((rows, width, starts))
        if width <= longest:  # More rows would only add padding.
            break
    return min(layouts, key=lambda layout: layout[0] * layout[1] * (_ATTENTION_PARITY_TOKENS + layout[1]))


def _fill_rows(lengths: list[int], rows: int) -> tuple[int, list[int]]:
    """Put each text in the emptiest row, longest first. Return the width, and where each text starts."""
    filled, placed = [(0, row) for row in range(rows)], [(0, 0)] * len(lengths)
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        column, row = placed[text] = filled[0]
        heapq.heapreplace(filled, (column + lengths[text], row))
    width = max(filled)[0]
    return width, [row * width + column for column, row in placed]
