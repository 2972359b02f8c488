"""Tabular models: scikit-learn, XGBoost, LightGBM and CatBoost.

Every file becomes an *estimator*: an object with scikit-learn's methods. `inspection` reads its columns from its fitted
steps, `probe` confirms them with a made-up row, `compiled` builds the fast path, and `runtime` serves requests.
"""

from pathlib import Path
from typing import Any

from inferry.core.settings import ModelSpec
from inferry.runtimes.tabular import catboost, lightgbm, pickles, xgboost
from inferry.runtimes.tabular.estimators import library_of
from inferry.runtimes.tabular.runtime import BrokenModel, TabularRuntime

_NATIVE_READERS = {"xgboost": xgboost.read, "lightgbm": lightgbm.read, "catboost": catboost.read}
_BOOSTER_ADAPTERS = {"xgboost": xgboost.as_estimator, "lightgbm": lightgbm.as_estimator}


def load(spec: ModelSpec) -> TabularRuntime:
    path = Path(spec.file)
    if spec.runtime in _NATIVE_READERS:
        return _serve(spec, _NATIVE_READERS[spec.runtime](path))
    estimator, saved_by = pickles.read(path)
    try:
        return _serve(spec, estimator)
    except (BrokenModel, AttributeError) as error:  # An older estimator may lack an attribute that this release reads.
        if not saved_by:
            raise
        raise saved_by[0].mismatch(path, f"cannot predict with it ({error.__cause__ or error})") from None


def _serve(spec: ModelSpec, saved: Any) -> TabularRuntime:
    if type(saved).__name__ == "Booster" and library_of(saved) in _BOOSTER_ADAPTERS:
        saved = _BOOSTER_ADAPTERS[library_of(saved)](saved)
    return TabularRuntime(spec, saved)
