"""Inspects the structure of a fitted estimator, without importing the estimator's library."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

#: The methods that are served as outputs. The first one that an estimator has is its default output.
METHODS = ("predict", "transform", "predict_proba", "decision_function", "score_samples")

MODEL_LIBRARIES = frozenset({"sklearn", "xgboost", "lightgbm", "catboost", "inferry"})
#: The packages whose objects the model libraries keep in their fitted state.
_SUPPORT_LIBRARIES = frozenset({"builtins", "collections", "ctypes", "datetime", "functools", "re", "zoneinfo"})
_SUPPORT_LIBRARIES |= {"_catboost", "_ctypes", "_loss", "dateutil", "numpy", "pandas", "polars", "pytz", "scipy"}


def library_of(value: object) -> str:
    """Return the top-level package that defines the value's class."""
    return type(value).__module__.partition(".")[0]


def is_a(value: object, *class_names: str) -> bool:
    """Return whether the value's class or one of its bases has one of these names."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def sklearn_class(value: object) -> str:
    """Return the name of the value's exact class if scikit-learn defines it. A subclass may behave in any way."""
    return type(value).__name__ if library_of(value) == "sklearn" else ""


def parts(estimator: object) -> Iterator[Any]:
    """Yield every object that the estimator holds, at any depth."""
    seen: dict[int, object] = {}
    stack = [estimator]
    while stack:
        part = stack.pop()
        if isinstance(part, str | int | float | np.generic | None) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, dict):
            stack += part.values()
        elif isinstance(part, list | tuple | set):
            stack += part
        elif isinstance(part, np.ndarray):
            stack += part.ravel().tolist() if part.dtype == object else []
        elif isinstance(part, functools.partial):
            stack += [part.func, part.args, part.keywords]
        elif not isinstance(part, type | types.FunctionType | types.ModuleType):
            stack += getattr(part, "__dict__", {}).values()


def is_identity(step: Any) -> bool:
    """Return whether the step passes its input on unchanged."""
    if step is None or isinstance(step, str):
        return step != "drop"
    if sklearn_class(step) == "FunctionTransformer":
        return step.func is None
    return hasattr(step, "fit_resample")  # The samplers of imbalanced-learn act only during training.


def only_checks_numbers(step: Any) -> bool:
    """Return whether this is the step through which histogram gradient boosting passes its numeric columns."""
    function = getattr(step.func, "func", None) if sklearn_class(step) == "FunctionTransformer" else None
    return getattr(function, "__name__", "") == "check_array"


def is_user_code(step: Any) -> bool:
    """Return whether the step runs code from outside the model libraries, whose effect on a table is unknown."""
    if sklearn_class(step) == "FunctionTransformer":
        return not (isinstance(step.func, np.ufunc | None) or only_checks_numbers(step))
    return library_of(step) not in MODEL_LIBRARIES


def rows_are_independent(estimator: object) -> bool:
    """Return whether only the libraries' own code runs. Other code may combine rows, as a mean does."""
    for part in parts(estimator):
        module = part.__module__ if isinstance(part, type | types.FunctionType) else type(part).__module__
        if (module or "").partition(".")[0] not in MODEL_LIBRARIES | _SUPPORT_LIBRARIES:
            return False
        if sklearn_class(part) == "FunctionTransformer" and is_user_code(part):
            return False
    return True


def limit_threads(estimator: object, threads: int | None) -> None:
    """Replace the thread counts of the training machine, which are saved with a model."""
    for part in parts(estimator):
        library = library_of(part)
        if library in ("xgboost", "lightgbm", "inferry") and "n_jobs" in getattr(part, "__dict__", ()):
            part.n_jobs = threads
        elif library == "xgboost" and is_a(part, "Booster"):
            part.set_param({"nthread": threads or 0})
        elif library == "sklearn" and "n_jobs" in getattr(part, "__dict__", ()):
            part.n_jobs = None  # joblib's threads cost more than they save, and add a forest's trees in any order.


def steps_of(estimator: Any) -> list[Any]:
    """Return the estimator as a flat list of steps that are applied in turn. The last step gives the outputs."""
    kind = sklearn_class(estimator)
    if kind == "Pipeline":
        steps = [inner for _, step in estimator.steps if not is_identity(step) for inner in steps_of(step)]
        return steps or [estimator]
    if kind == "FrozenEstimator":
        return steps_of(estimator.estimator)
    if kind and is_a(estimator, "BaseSearchCV") and hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_)
    return [estimator]


def wrapped_by(step: Any) -> list[Any]:
    """Return the fitted estimators to which a scikit-learn wrapper passes its whole input, or none for other steps."""
    if not sklearn_class(step):
        return []
    if is_a(step, "FrozenEstimator"):
        return [step.estimator]
    if is_a(step, "CalibratedClassifierCV"):
        return [fold.estimator for fold in step.calibrated_classifiers_]
    if is_a(step, "_BaseHeterogeneousEnsemble", "_MultiOutputEstimator", "OneVsRestClassifier"):
        return [each for each in step.estimators_ if not isinstance(each, str) and not is_a(each, "_ConstantPredictor")]
    if is_a(step, "BaseThresholdClassifier", "SelfTrainingClassifier"):
        return [getattr(step, "estimator_", step.estimator)]
    return [getattr(step, name) for name in ("best_estimator_", "regressor_") if hasattr(step, name)]


def branches_of(transformer: Any) -> list[tuple[str, Any, list[int]]]:
    """Return the name, step and input columns of each branch of a `ColumnTransformer` that has an output."""
    inputs = transformer._transformer_to_input_indices
    branches = [(name, step, list(inputs.get(name, ()))) for name, step, _ in transformer.transformers_]
    return [(name, step, columns) for name, step, columns in branches if columns and step != "drop"]
