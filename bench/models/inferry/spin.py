import numpy as np


def predict(x: np.ndarray) -> np.ndarray:
    sum(number * number for number in range(100_000))  # A few milliseconds, holding the GIL.
    return x
