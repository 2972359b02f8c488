"""Inverts every byte, and stamps each answer with the numbers that three of its version's files hold."""

import os
import time
from typing import Annotated

import numpy as np

import inferry

#: Each version gets its own.
NUMBER = 0


class Stamp(inferry.Model):
    def load(self):
        self.stamp = [NUMBER, self.settings["number"]]
        self.ballast = np.ones(self.settings.get("ballast_mb", 0) << 20, np.uint8)
        time.sleep(self.settings.get("load_s", 0))
        self.stamp.append(int((self.directory / "number.txt").read_text()))
        if self.settings.get("fate") == "raise":
            raise OSError("this version is broken")
        if self.settings.get("fate") == "exit":
            os._exit(1)

    @inferry.batched(max_size=16)
    def predict(self, x: Annotated[np.ndarray, inferry.Tensor("uint8", (-1, -1))]) -> np.ndarray:
        return np.hstack([np.tile(np.uint8(self.stamp), (len(x), 1)), np.invert(x)])
