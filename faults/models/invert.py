"""Inverts every byte. The first byte of a row may ask for a fault, and the next eight are the request's number."""

import ctypes
import os
import resource
import time
from typing import Annotated

import numpy as np

import inferry

RAISE, CRASH, HANG = 1, 2, 3


class Invert(inferry.Model):
    def load(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.pause = self.settings.get("pause_s", 0)
        self.journal = (self.directory / "journal").open("ab", 0) if self.settings.get("journal") else None

    @inferry.batched(max_size=16)
    def predict(self, x: Annotated[np.ndarray, inferry.Tensor("uint8", (-1, -1))]) -> np.ndarray:
        if self.journal:
            self.journal.write(x[:, 1:9].tobytes())
        if self.settings.get("prints"):
            for _ in x:  # One line goes through Python's stream, and one past it.
                print("p" * 1000)
                os.write(2, b"n" * 2000 + b"\n")
        fates = x[:, 0].tobytes()
        if CRASH in fates:
            ctypes.string_at(0)
        if HANG in fates:
            ctypes.PyDLL(None).sleep(3600)  # In native code, holding the GIL.
        if RAISE in fates:
            raise ValueError(f"request {x[fates.index(RAISE), 1:9].tobytes().hex()} asked for this")
        if self.pause:
            time.sleep(self.pause)
        return np.invert(x, out=x)  # In place, so that a rerun on spoilt inputs would give a wrong answer.
