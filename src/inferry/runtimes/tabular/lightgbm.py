"""LightGBM: its own files, and what a booster knows about its columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.core.errors import LoadError, show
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
    """A booster keeps no labels, so a class is its index."""

    def __init__(self, booster: Any) -> None:
        super().__init__(booster)
        self.classes_ = np.arange(max(booster.num_model_per_iteration(), 2))

    def predict(self, table: Any) -> Array:
        return np.asarray(self.predict_proba(table).argmax(axis=1))

    def predict_proba(self, table: Any) -> Array:
        scores = super().predict(table)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores


def read(path: Path) -> Any:
    """The `Booster` in a file that `save_model` wrote."""
    # The file is read as text, since LightGBM finds its trees by byte offsets, which Windows line ends would shift.
    text = decode(path.read_bytes()).strip() + "\n"
    if "\nend of trees" not in text:
        raise LoadError("the file is cut short, or is not one that LightGBM's save_model wrote")
    return require("lightgbm", "lightgbm").Booster(model_str=text)


def as_estimator(booster: Any) -> BoosterRegressor:
    objective = entries_of(booster.model_to_string(num_iteration=1)).get("objective", "")
    return (BoosterClassifier if objective.startswith(("binary", "multiclass")) else BoosterRegressor)(booster)


def entries_of(text: str) -> dict[str, str]:
    """The `key=value` lines of a model's text before its first tree, or those of one tree."""
    return dict(re.findall(r"^(\w+)=?(.*)", text.partition("\nTree=")[0], re.MULTILINE))


def is_model(step: object) -> bool:
    return isinstance(step, BoosterRegressor) or (library_of(step) == "lightgbm" and hasattr(step, "booster_"))


def names_of(step: Any) -> Sequence[str]:
    names = step.booster_.feature_name()
    return () if names == [f"Column_{index}" for index in range(len(names))] else names


def categories_of(
    step: Any, names: Mapping[int, str], declared: Mapping[str, DeclaredColumn]
) -> dict[int, Sequence[Any]]:
    """By position, the categories of those columns in `names` that had pandas' `category` dtype in training.

    LightGBM stores the lists of categories in column order, but not the columns that they belong to. It marks the
    columns with unordered categories. Those with ordered ones look like numbers whose range is that of the codes.
    """
    booster = step.booster_
    if not (stored := booster.pandas_categorical):
        return {}
    ranges = entries_of(booster.model_to_string(num_iteration=1))["feature_infos"].split()
    marked = {index for index, text in enumerate(ranges) if text != "none" and not text.startswith("[")}
    listed = booster.params.get("categorical_feature") or booster.params.get("categorical_column") or ()
    marked |= {index for index in listed if isinstance(index, int)}

    def fits(index: int, categories: Sequence[Any], *, whole_range: bool) -> bool:
        entry = declared.get(names.get(index, ""))
        if entry is not None and not isinstance(entry, str):
            return set(entry) == set(categories)
        is_text = isinstance(categories[0], str) if categories else False
        if entry in ("float", "int", "bool") and (is_text or index not in marked):
            return False
        codes = [float(code) for code in re.findall(r"[^\[\]:]+", ranges[index].replace("none", ""))]
        if not all(code.is_integer() and -1 <= code < len(categories) for code in codes):
            return False
        # A wrong choice for text cannot give a wrong answer, since numbers in that column are then refused.
        return index in marked or not (whole_range and is_text) or codes == [0, len(categories) - 1]

    given = {index for index, name in names.items() if isinstance(declared.get(name), tuple | list)}
    for required, whole_range in ((marked | given, True), (marked | given, False), (given, False)):
        found = _assignments(stored, len(ranges), required, lambda i, c, w=whole_range: fits(i, c, whole_range=w))  # type: ignore[misc]
        if len(found) == 1:
            return {index: categories for index, categories in zip(found[0], stored, strict=True) if index in names}
        if found:
            break
    raise LoadError(
        "LightGBM does not record which columns had ordered categories. Under [columns] in inferry.toml, give each "
        f"of these lists to its column: {'; '.join(', '.join(map(show, each[:10])) for each in stored[:10])}"
    )


def _assignments(
    lists: Sequence[Sequence[Any]], width: int, required: set[int], fits: Callable[[int, Sequence[Any]], bool]
) -> list[tuple[int, ...]]:
    """Up to two ways to give the lists, in order, to columns that fit them, such that each required column gets one."""
    ways: list[list[tuple[int, ...]]] = [[()], *([] for _ in lists)]  # By the number of lists given out so far.
    for index in range(width):
        skipped = [[] if index in required else each for each in ways]
        taken = [
            [(*way, index) for way in each] if each and fits(index, values) else []
            for each, values in zip(ways, lists, strict=False)
        ]
        ways = [(one + other)[:2] for one, other in zip(skipped, [[], *taken], strict=True)]
    return ways[-1]
