"""Reads what a fitted scikit-learn estimator tells about its columns and its code.

An estimator keeps its columns' names but not their types, so those come from the first step that
touches each column: an encoder's categories, an imputer's fill values, a text vectoriser.
"""

import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from inferry.runtimes import lightgbm, xgboost
from inferry.runtimes.acceleration import Trees
from inferry.runtimes.tabular import Column

_LIBRARIES = {"builtins", "collections", "lightgbm", "numpy", "pandas", "re", "scipy", "sklearn", "xgboost"}
_LIBRARIES |= {"_loss", "ctypes", "functools", "_ctypes"}


def library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def parts(estimator: object) -> Iterator[Any]:
    """Every object that the estimator holds, at any depth."""
    seen: dict[int, object] = {}
    waiting = [estimator]
    while waiting:
        part = waiting.pop()
        if isinstance(part, str | int | float | np.generic | None) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, dict):
            waiting += part.values()
        elif isinstance(part, list | tuple | set):
            waiting += part
        elif isinstance(part, np.ndarray):
            waiting += part.ravel().tolist() if part.dtype == object else []
        elif isinstance(part, functools.partial):
            waiting += [part.func, part.args, part.keywords]
        elif not isinstance(part, type | types.FunctionType | types.ModuleType):
            waiting += getattr(part, "__dict__", {}).values()


def rows_are_independent(estimator: object) -> bool:
    """Whether only the libraries' own code runs. Other code may look across rows, as a mean does."""
    for part in parts(estimator):
        owner = part.__module__ if isinstance(part, type | types.FunctionType) else type(part).__module__
        if (owner or "").partition(".")[0] not in _LIBRARIES:
            return False
        if _is(part, "FunctionTransformer"):
            # Histogram gradient boosting passes its numeric columns through a partial of check_array.
            only_checks = getattr(getattr(part.func, "func", None), "__name__", "") == "check_array"
            if not (only_checks or isinstance(part.func, np.ufunc | None)):
                return False
    return True


def first_steps(estimator: Any) -> list[Any]:
    """The estimator's steps in the order that they see a row."""
    if _is(estimator, "Pipeline"):
        return [
            inner for _, step in estimator.steps if step not in (None, "passthrough") for inner in first_steps(step)
        ]
    if hasattr(estimator, "calibrated_classifiers_"):
        return first_steps(estimator.calibrated_classifiers_[0].estimator)
    if hasattr(estimator, "named_estimators_"):
        return first_steps(estimator.estimators_[0])
    if _is(estimator, "FeatureUnion"):
        return first_steps(estimator.transformer_list[0][1])
    for attribute in ("best_estimator_", "regressor_"):
        if hasattr(estimator, attribute):
            return first_steps(getattr(estimator, attribute))
    return [estimator]


def last_step(estimator: Any) -> tuple[list[Any], Any]:
    """The transformers that a row passes, and the estimator that then answers for it."""
    before: list[Any] = []
    while library_of(estimator) == "sklearn":
        if _is(estimator, "BaseSearchCV") and hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        elif _is(estimator, "Pipeline"):
            *steps, estimator = (step for _, step in estimator.steps)
            before += [step for step in steps if step not in (None, "passthrough")]
        else:
            break
    return before, estimator


def trees_of(step: Any) -> Trees | None:
    """If it is one of the libraries' own tree ensembles, and reads its input as plain numbers."""
    library, name, classes = library_of(step), type(step).__name__, getattr(step, "classes_", None)

    def original(rows: Any, outputs: Sequence[str]) -> dict[str, Any]:
        return {output: getattr(step, output)(rows) for output in outputs}

    if isinstance(classes, list) or getattr(step, "_preprocessor", None) is not None:
        return None
    if library == "sklearn" and name.startswith(("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradient")):
        precision = np.float64 if name.startswith("Hist") else np.float32
        convert, is_forest = lambda treelite: treelite.sklearn.import_model(step), "Boosting" not in name
        return Trees("scikit-learn", original, convert, precision, classes, is_forest)
    if library == "xgboost" and step.missing != step.missing and step.booster != "gblinear":
        best = step.get_booster().attr("best_iteration")
        convert = xgboost.to_treelite(step.get_booster(), 0 if best is None else int(best) + 1)
        return Trees("XGBoost", original, convert, np.float32, classes)
    if library == "lightgbm":
        return Trees("LightGBM", original, lightgbm.to_treelite(step.booster_), np.float64, classes)
    return None


def reads_text(step: object) -> bool:
    return _is(step, "_VectorizerMixin")


def booster_columns(step: Any) -> list[Column] | None:
    """The columns of an XGBoost or LightGBM estimator, which takes its categories as pandas' own dtype."""
    if library_of(step) == "xgboost":
        return xgboost.columns_of(step.get_booster())
    return lightgbm.columns_of(step.booster_) if library_of(step) == "lightgbm" else None


def columns_of(steps: Sequence[Any], names: Sequence[str]) -> list[Column]:
    """The types of the columns `names`, as `steps` expect them."""
    unknown = [Column(name, datatype=None) for name in names]
    if not steps:
        return unknown
    step, rest = steps[0], steps[1:]
    if (known := booster_columns(step)) is not None:
        return known if [column.name for column in known] == list(names) else [Column(name) for name in names]
    if library_of(step) != "sklearn":
        return unknown
    if _is(step, "FunctionTransformer"):
        return columns_of(rest, names) if step.func is None else unknown
    if _is(step, "ColumnTransformer"):
        return _transformed_columns(step, names)
    if reads_text(step):
        return [Column(name, "text", "BYTES", prose=True) for name in names]
    if getattr(step, "_preprocessor", None) is not None:  # Histogram gradient boosting, with categories.
        return _transformed_columns(step._preprocessor, names, passed_on="FP64")
    if len(getattr(step, "categories_", ())) == len(names):
        closed = getattr(step, "handle_unknown", None) == "error"
        return [
            Column.categorical(name, values, closed=closed)
            for name, values in zip(names, step.categories_, strict=True)
        ]
    if _is(step, "SimpleImputer") and step.statistics_.dtype == object:
        if getattr(rest[0] if rest else None, "n_features_in_", None) == len(names):
            return [dataclasses.replace(column, closed=False) for column in columns_of(rest, names)]
        return [Column.categorical(name, [value]) for name, value in zip(names, step.statistics_, strict=True)]
    return [Column(name) for name in names]


def dropped_columns(estimator: Any, names: Sequence[str]) -> set[str]:
    """Those that a pipeline's first step gives to no transformer."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not _is(estimator, "Pipeline") or not _is(first := estimator.steps[0][1], "ColumnTransformer"):
        return set()
    kept = [key for key, step, _ in first.transformers_ if not (isinstance(step, str) and step == "drop")]
    return {*names} - {names[index] for key in kept for index in first._transformer_to_input_indices.get(key, ())}


def reads_dicts(step: object) -> bool:
    return _is(step, "DictVectorizer") or _is(step, "FeatureHasher")


def _transformed_columns(transformer: Any, names: Sequence[str], passed_on: str | None = None) -> list[Column]:
    found: dict[str, Column] = {}
    for key, step, _ in transformer.transformers_:
        chosen = [names[index] for index in transformer._transformer_to_input_indices.get(key, ())]
        if chosen and not isinstance(step, str):
            for column in columns_of(first_steps(step), chosen):
                if column.datatype is not None:
                    found.setdefault(column.name, column)
    return [found.get(name) or Column(name, datatype=passed_on) for name in names]


def _is(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)
