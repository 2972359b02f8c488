"""Reads LightGBM's native files, and what a booster records about its columns."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.core.errors import LoadError, show
from inferry.core.logs import logger
from inferry.core.settings import DeclaredColumn
from inferry.core.tensors import Array
from inferry.core.text import decode
from inferry.runtimes.base import require
from inferry.runtimes.tabular.estimators import library_of


class BoosterRegressor:
    """A `Booster` with the methods and attributes of `LGBMRegressor`, which needs scikit-learn."""

    def __init__(self, booster: Any) -> None:
        self.booster_ = booster
        self.n_features_in_: int = booster.num_feature()
        self.n_jobs: int | None = None

    def predict(self, table: Any) -> Array:
        return np.asarray(self.booster_.predict(table, num_threads=self.n_jobs or 0))


class BoosterClassifier(BoosterRegressor):
    """A `Booster` with the methods of `LGBMClassifier`. A booster stores no labels, so each class is its index."""

    def __init__(self, booster: Any) -> None:
        super().__init__(booster)
        self.classes_ = np.arange(max(booster.num_model_per_iteration(), 2))

    def predict(self, table: Any) -> Array:
        return np.asarray(self.predict_proba(table).argmax(axis=1))

    def predict_proba(self, table: Any) -> Array:
        scores = super().predict(table)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores


def read(path: Path) -> Any:
    """Return the `Booster` in a file that `save_model` wrote."""
    # The file is read as text, since LightGBM finds its trees by byte offsets, which Windows line ends would shift.
    text = decode(path.read_bytes()).strip() + "\n"
    if "\nend of trees" not in text:
        raise LoadError("the file is cut short, or is not one that LightGBM's save_model wrote")
    return require("lightgbm", "lightgbm").Booster(model_str=text)


def as_estimator(booster: Any) -> BoosterRegressor:
    objective = entries_of(booster.model_to_string(num_iteration=1)).get("objective", "")
    return (BoosterClassifier if objective.startswith(("binary", "multiclass")) else BoosterRegressor)(booster)


def entries_of(text: str) -> dict[str, str]:
    """Parse the `key=value` lines of a model's text before its first tree, or the lines of one tree."""
    return dict(re.findall(r"^(\w+)=?(.*)", text.partition("\nTree=")[0], re.MULTILINE))


def is_model(step: object) -> bool:
    return isinstance(step, BoosterRegressor) or (library_of(step) == "lightgbm" and hasattr(step, "booster_"))


def names_of(step: Any) -> Sequence[str]:
    names = step.booster_.feature_name()
    return () if names == [f"Column_{index}" for index in range(len(names))] else names


def categories_of(
    step: Any, names: Mapping[int, str], declared: Mapping[str, DeclaredColumn]
) -> dict[int, Sequence[Any]]:
    """Return, by position, the categories of the columns in `names` that had pandas' `category` dtype in training.

    LightGBM stores the lists of categories in column order, but not the columns that they belong to. It marks the
    columns with unordered categories. A column with ordered categories looks like numbers with the range of its codes.
    """
    if not (stored := step.booster_.pandas_categorical):
        return {}
    features = _Features(step.booster_, {index: declared.get(name) for index, name in names.items()})
    found = _assignments(stored, features.count, features.marked | features.listed, features.fits)
    found = found or _assignments(stored, features.count, features.listed, features.fits)
    if len(found) > 1:
        found = _assignments(stored, features.count, features.marked | features.listed, features.fits_all_codes)
        for index in set(found[0]) - features.marked - features.listed if len(found) == 1 else ():
            _warn_of_guess(names.get(index, str(index)))
    if len(found) == 1:
        return {index: categories for index, categories in zip(found[0], stored, strict=True) if index in names}
    raise LoadError(
        "LightGBM does not record which columns had ordered categories. Under [columns] in inferry.toml, give each "
        f"of these lists to its column: {'; '.join(', '.join(map(show, each[:10])) for each in stored[:10])}"
    )


class _Features:
    """What a booster and the `[columns]` setting record about each feature, by position."""

    def __init__(self, booster: Any, declared: Mapping[int, DeclaredColumn | None]) -> None:
        self._declared = declared
        self._ranges = entries_of(booster.model_to_string(num_iteration=1))["feature_infos"].split()
        self.count = len(self._ranges)
        named = booster.params.get("categorical_feature") or booster.params.get("categorical_column") or ()
        #: LightGBM marks the `marked` features as categorical, and `[columns]` lists the categories of the `listed`.
        self.marked = {index for index, text in enumerate(self._ranges) if text != "none" and text[0] != "["}
        self.marked |= {index for index in named if isinstance(index, int)}
        self.listed = {index for index, entry in declared.items() if isinstance(entry, tuple | list)}

    def fits(self, index: int, categories: Sequence[Any]) -> bool:
        entry = self._declared.get(index)
        if isinstance(entry, tuple | list):
            return set(entry) == set(categories)
        if entry in ("float", "int", "bool") and (_is_text(categories) or index not in self.marked):
            return False
        return all(code.is_integer() and -1 <= code < len(categories) for code in self._codes(index))

    def fits_all_codes(self, index: int, categories: Sequence[Any]) -> bool:
        """Like `fits`, but a feature with text categories must also range over all the codes.

        That is a guess, but a wrong guess gives no wrong result, because text in a column of numbers is rejected.
        """
        is_certain = index in self.marked | self.listed or not _is_text(categories)
        return self.fits(index, categories) and (is_certain or self._codes(index) == [0, len(categories) - 1])

    def _codes(self, index: int) -> list[float]:
        return [float(code) for code in re.findall(r"[^\[\]:]+", self._ranges[index].replace("none", ""))]


def _is_text(categories: Sequence[Any]) -> bool:
    return bool(categories) and isinstance(categories[0], str)


@functools.cache
def _warn_of_guess(name: str) -> None:
    logger.warning(
        "LightGBM does not record which columns had ordered categories, and column %s fits them best. If it holds "
        "numbers, declare that under [columns] in inferry.toml",
        show(name),
    )


def _assignments(
    lists: Sequence[Sequence[Any]], width: int, required: set[int], fits: Callable[[int, Sequence[Any]], bool]
) -> list[tuple[int, ...]]:
    """Return up to two ways to assign the lists, in order, to columns that fit them, covering every required column."""
    ways: list[list[tuple[int, ...]]] = [
        [()],
        *([] for _ in lists),
    ]  # The index is the number of lists assigned so far.
    for index in range(width):
        skipped = [[] if index in required else each for each in ways]
        taken = [
            [(*way, index) for way in each] if each and fits(index, values) else []
            for each, values in zip(ways, lists, strict=False)
        ]
        ways = [(one + other)[:2] for one, other in zip(skipped, [[], *taken], strict=True)]
    return ways[-1]
