from typing import Annotated

import numpy as np

import inferry

Rows = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 16))]


@inferry.batched
def predict(x: Rows) -> Rows:
    return x
