"""Tabular models: scikit-learn, XGBoost, LightGBM and CatBoost.

Every file becomes an *estimator*: an object with scikit-learn's methods. `inspection` reads its columns from its fitted
steps, `probe` confirms them with a made-up row, `compiled` builds the fast path, and `runtime` serves requests.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from inferry.core.settings import ModelSpec
from inferry.runtimes.tabular import catboost, lightgbm, pickles, xgboost
from inferry.runtimes.tabular.estimators import library_of
from inferry.runtimes.tabular.runtime import BrokenModel, TabularRuntime

_NATIVE_READERS = {"xgboost": xgboost.read, "lightgbm": lightgbm.read, "catboost": catboost.read}
_BOOSTER_ADAPTERS = {"xgboost": xgboost.as_estimator, "lightgbm": lightgbm.as_estimator}


def load(spec: ModelSpec, serve: Callable[[ModelSpec, Any], TabularRuntime] = TabularRuntime) -> TabularRuntime:
    """`serve` gets the estimator in the model's file, and returns its runtime."""
    path = Path(spec.file)
    if spec.runtime in _NATIVE_READERS:
        return serve(spec, _as_estimator(_NATIVE_READERS[spec.runtime](path)))
    estimator, saved_by = pickles.read(path)
    try:
        return serve(spec, _as_estimator(estimator))
    except (BrokenModel, AttributeError) as error:  # An older estimator may lack an attribute that this release reads.
        if not saved_by:
            raise
        raise saved_by[0].mismatch(path, f"cannot predict with it ({error.__cause__ or error})") from None


def _as_estimator(saved: Any) -> Any:
    is_booster = type(saved).__name__ == "Booster" and library_of(saved) in _BOOSTER_ADAPTERS
    return _BOOSTER_ADAPTERS[library_of(saved)](saved) if is_booster else saved
