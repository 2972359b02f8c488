"""Many small forests that all give different answers, so that an answer from the wrong model is noticed."""

import joblib
import numpy as np
from sklearn.ensemble import RandomForestRegressor

FEATURES = 8


def name_of(number):
    return f"forest{number:05}"


def rows(count):
    return np.random.default_rng(0).random((count, FEATURES), np.float32)


def train(folder, count):
    """Save that many forests of 10 trees in `folder`, and return them. Forest `n` answers between `n` and `n + 1`."""
    folder.mkdir(parents=True, exist_ok=True)
    forests = []
    for number in range(count):
        random = np.random.default_rng(number)
        features = random.random((100, FEATURES))
        target = number + features @ random.dirichlet(np.ones(FEATURES))
        forests.append(RandomForestRegressor(10, max_depth=4, random_state=number).fit(features, target))
        joblib.dump(forests[-1], folder / f"{name_of(number)}.joblib")
    return forests
