"""Inverts every byte, and stamps each answer with its mapped weights as they were at load and as they are now.

After a row that asks for it, the process raises the same fatal error for every later call.
"""

from typing import Annotated

import numpy as np

import inferry

FATAL_ERRORS = {1: MemoryError(), 2: RuntimeError("CUDA error: an illegal memory access was encountered")}


class Fragile(inferry.Model):
    def load(self):
        self.weights = np.memmap(self.directory / "weights.bin", np.uint8, "r")
        self.at_load = int(self.weights[0])
        self.error = None

    @inferry.batched(max_size=16)
    def predict(self, x: Annotated[np.ndarray, inferry.Tensor("uint8", (-1, -1))]) -> np.ndarray:
        self.error = self.error or FATAL_ERRORS.get(int(x[:, 0].max()))
        if self.error:
            raise self.error
        return np.hstack([np.tile(np.uint8([self.at_load, self.weights[0]]), (len(x), 1)), np.invert(x)])
