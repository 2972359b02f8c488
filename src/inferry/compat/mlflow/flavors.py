"""Loads MLflow's scikit-learn, XGBoost, LightGBM, CatBoost and ONNX flavors on Inferry's runtimes, without MLflow."""

import functools
import sys
from typing import Any

from msgspec.structs import replace

from inferry.compat.mlflow.metadata import Metadata, metadata_in
from inferry.compat.mlflow.options import options_of
from inferry.compat.mlflow.schema import fields_of
from inferry.core.errors import LoadError, show
from inferry.core.settings import DeclaredColumn, ModelSpec
from inferry.core.signature import Signature
from inferry.runtimes import tabular
from inferry.runtimes.base import Runtime, require
from inferry.runtimes.tabular import inspection, raw_booster
from inferry.runtimes.tabular.layout import Layout
from inferry.runtimes.tabular.runtime import TabularRuntime

_COLUMN_TYPES = {"boolean": "bool", "string": "str", "datetime": "datetime64[ns]"}
_COLUMN_TYPES |= {"integer": "int", "long": "int", "float": "float", "double": "float"}


def load(spec: ModelSpec) -> Runtime:
    metadata = metadata_in(spec.metadata)
    if metadata.code and not spec.is_shared:
        sys.path.insert(0, str(spec.file_folder / metadata.code))
    runtime: Runtime
    if metadata.flavor == "onnx":
        from inferry.compat.mlflow.onnx_flavor import OnnxFlavor  # A tabular model's environment may lack protobuf.

        runtime = OnnxFlavor(spec)
    else:
        runtime = tabular.load(spec, functools.partial(_serve, metadata))
    # These flavors ignore their params, but clients may send them.
    main = replace(runtime.description.main, options=options_of(metadata.params))
    runtime.description = replace(runtime.description, signatures={main.name: _with_width(main, metadata)})
    return runtime


def _with_width(signature: Signature, metadata: Metadata) -> Signature:
    """Take the number of columns from MLflow's signature, if the model takes a matrix and does not record its width."""
    shapes = [field.shape or () for field in fields_of(metadata.inputs)]
    if signature.features is None or signature.features.shape != (-1, -1) or list(map(len, shapes)) != [2]:
        return signature
    matrix = replace(signature.features, shape=(-1, shapes[0][1]))
    return replace(signature, inputs=(matrix,), features=matrix)


def _serve(metadata: Metadata, spec: ModelSpec, estimator: Any) -> TabularRuntime:
    if metadata.flavor == "catboost" and metadata.model_class in ("CatBoost", "CatBoostRanker"):
        # These classes give the raw formula, whatever the loss function.
        estimator = require("catboost", "catboost").CatBoost().load_model(spec.file)
    if metadata.predict_fn != "predict" and (
        metadata.predict_fn == "score" or not callable(getattr(estimator, metadata.predict_fn, None))
    ):
        raise LoadError(
            f"MLmodel: flavors.python_function.predict_fn: {type(estimator).__name__} has no method "
            f"{show(metadata.predict_fn)} that takes only rows"
        )
    if metadata.has_columns:
        columns = _declared_columns(metadata, inspection.layouts_of(estimator, spec.settings.columns)[0])
        spec = replace(spec, settings=replace(spec.settings, columns=columns | spec.settings.columns))
    if metadata.flavor in ("xgboost", "lightgbm") and metadata.model_class == "Booster":
        return raw_booster.serve(spec, estimator)
    return TabularRuntime(spec, estimator, metadata.predict_fn)


def _declared_columns(metadata: Metadata, layout: Layout) -> dict[str, DeclaredColumn]:
    """Return what the signature adds to the names and types that the fitted model records."""
    names = [field.name for field in fields_of(metadata.inputs)]
    types = {name: _COLUMN_TYPES[each.type] for name, each in zip(names, metadata.inputs, strict=True)}
    if layout.has_user_code:  # It may compare or print a value, and so must get the precision that it got in MLflow.
        types |= {name: "float32" for name, each in zip(names, metadata.inputs, strict=True) if each.type == "float"}
    if layout.container == "texts":
        return {names[0]: "text"}
    if layout.container == "array":  # The model records no names. MLflow passes the columns in the signature's order.
        if not metadata.has_names or layout.width not in (-1, len(names)):
            return {}
        is_matrix = not layout.has_user_code
        return {name: "float" if is_matrix and kind in ("int", "bool") else kind for name, kind in types.items()}
    if not metadata.has_names:
        return {}
    recorded = {column.name: column for column in layout.columns}
    return {
        name: kind
        for name, kind in types.items()
        if (layout.is_open and name not in recorded)
        or (name in recorded and recorded[name].type is None and not recorded[name].categories)
        or (name in recorded and recorded[name].type == "float" and kind in ("datetime64[ns]", "float32"))
    }
