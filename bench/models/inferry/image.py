from typing import Annotated

import numpy as np

import inferry

Images = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 3, 224, 224))]
Scores = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 1000))]


@inferry.batched
def predict(x: Images) -> Scores:
    return x.reshape(len(x), -1)[:, :1000]
