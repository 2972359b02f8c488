"""Loads the models of MLServer's scikit-learn, XGBoost, LightGBM and CatBoost runtimes, without MLServer."""

import functools
from typing import Any

from msgspec.structs import replace

from inferry.compat.mlserver.metadata import Metadata, metadata_in
from inferry.compat.mlserver.settings import MODEL_FILE
from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec
from inferry.runtimes import tabular
from inferry.runtimes.tabular import inspection, raw_booster
from inferry.runtimes.tabular.runtime import TabularRuntime


def load(spec: ModelSpec) -> TabularRuntime:
    return tabular.load(spec, functools.partial(_serve, metadata_in(spec.metadata) or Metadata()))


def _serve(metadata: Metadata, spec: ModelSpec, estimator: Any) -> TabularRuntime:
    if metadata.predict_fn != "predict" and not callable(getattr(estimator, metadata.predict_fn, None)):
        problem = f"{type(estimator).__name__} has no method {show(metadata.predict_fn)}"
        raise LoadError(f"{MODEL_FILE}: parameters.extra.predict_fn: {problem}")
    if dates := {each.name for each in metadata.inputs if each.content_type == "datetime"}:
        layout = inspection.layouts_of(estimator, spec.settings.columns)[0]
        untyped = {each.name for each in layout.columns if each.type in (None, "float")}
        columns = dict.fromkeys(dates if layout.is_open else dates & untyped, "datetime64[us]")
        spec = replace(spec, settings=replace(spec.settings, columns={**columns, **spec.settings.columns}))
    if metadata.library == "xgboost" and not estimator.get_booster().attr("scikit_learn"):
        # MLServer loads a plain booster into an `XGBRegressor`, which gives scores and stops at the best round.
        estimator.get_booster().set_attr(scikit_learn="{}")
        return raw_booster.serve(spec, estimator)
    if metadata.library == "lightgbm":
        return raw_booster.serve(spec, estimator)
    return TabularRuntime(spec, estimator, metadata.predict_fn)
