"""Inverts every byte into one buffer, which it returns every time. Rows of different cost run in different calls."""

from typing import Annotated

import numpy as np

import inferry

BUFFER = np.zeros(1 << 22, np.uint8)


@inferry.batched(max_size=16, cost=lambda row: 1 + 10 * (int(row[8]) % 4))
def predict(x: Annotated[np.ndarray, inferry.Tensor("uint8", (-1, -1))]) -> np.ndarray:
    return np.invert(x, out=BUFFER[: x.size].reshape(x.shape))
