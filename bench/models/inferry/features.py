import numpy as np


def predict(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)[:, : 7 * 7 * 512].reshape(-1, 7, 7, 512)
