"""The tabular models, and seeded rows to score with them."""

import functools

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBER_COLUMNS = [f"number_{index}" for index in range(12)]
TEXT_COLUMNS = [f"text_{index}" for index in range(8)]
_CATEGORY_COUNTS = (3, 4, 5, 6, 8, 10, 12, 16)
_MISSING_SHARE = 0.05
#: With this many rows and noisy labels, a tree has about 700 of the 1,024 leaves that its depth allows.
_TRAINING_ROWS = 50_000


def train_forest():
    return RandomForestClassifier(n_estimators=100, random_state=0).fit(*load_digits(return_X_y=True))


def forest_rows(count):
    """Return images of digits. The data set has only 1,797, so noise is added to make each row different."""
    random = np.random.default_rng(1)
    pixels = random.choice(load_digits().data, count)
    return (pixels + random.integers(-1, 2, pixels.shape)).clip(0, 16).astype(np.float32)


@functools.cache
def train_pipeline():
    prepare = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBER_COLUMNS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), TEXT_COLUMNS),
    )
    forest = RandomForestClassifier(n_estimators=100, max_depth=10, random_state=0)
    return make_pipeline(prepare, forest).fit(*_labelled_rows(_TRAINING_ROWS, seed=0))


def pipeline_rows(count):
    """Return a DataFrame of rows that the pipeline did not see in training."""
    frame, _ = _labelled_rows(count, seed=1)
    return frame


def _labelled_rows(count, seed):
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(len(NUMBER_COLUMNS), count))
    codes = np.array([random.integers(categories, size=count) for categories in _CATEGORY_COUNTS])
    scores = numbers.sum(axis=0) + (codes % 2 - 0.5).sum(axis=0) + random.normal(scale=3, size=count)
    numbers = (50 + 10 * numbers).round(2)
    numbers[random.random(numbers.shape) < _MISSING_SHARE] = np.nan
    texts = np.array([f"kind_{code}" for code in range(max(_CATEGORY_COUNTS))], object)[codes]
    frame = pd.DataFrame(dict(zip(NUMBER_COLUMNS + TEXT_COLUMNS, [*numbers, *texts], strict=True)))
    return frame, (scores > 0).astype(np.int64)
