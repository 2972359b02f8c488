"""Gives back the tensor that it is sent, of any type and with any axes.

inferry serve examples/graphpipe/identity
python examples/graphpipe/identity/client.py
"""

import numpy as np


def predict(x: np.ndarray) -> np.ndarray:
    return x
