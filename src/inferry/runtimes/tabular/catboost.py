"""Reads CatBoost's native files, and what a model records about its columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferry.core.errors import LoadError
from inferry.runtimes.base import require
from inferry.runtimes.tabular.columns import ColumnType
from inferry.runtimes.tabular.estimators import is_a, library_of


def read(path: Path) -> Any:
    """Return the estimator in a file that `save_model` wrote. The file names no class, so the loss function decides."""
    catboost = require("catboost", "catboost")
    try:
        model = catboost.CatBoost().load_model(path)
    except catboost.CatBoostError as error:
        raise LoadError(f"CatBoost cannot read {path.name}: {str(error).partition(chr(10))[0]}") from None
    loss = model.get_all_params().get("loss_function", "")
    if len(model.classes_) or loss.startswith(("Logloss", "CrossEntropy", "MultiClass", "MultiLogloss", "MultiCross")):
        return catboost.CatBoostClassifier().load_model(path)
    # A regressor's prediction applies the inverse link function of its loss. A ranker has no link function.
    is_ranker = catboost.CatBoost._is_ranking_objective(loss)
    return model if is_ranker else catboost.CatBoostRegressor().load_model(path)


def is_model(step: object) -> bool:
    return library_of(step) == "catboost" and is_a(step, "CatBoost")


def names_of(step: Any) -> Sequence[str]:
    names = step.feature_names_ or []
    return () if names == [str(index) for index in range(len(names))] else names


def type_of_feature(step: Any, index: int) -> ColumnType | None:
    """Return `None` for a categorical feature: CatBoost stores only hashes, which may be of texts or of integers."""
    if index in step.get_cat_feature_indices():
        return None
    return "text" if index in step.get_text_feature_indices() else "float"
