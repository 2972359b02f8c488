"""scikit-learn estimators and pipelines, saved with joblib, pickle or skops."""

import dataclasses
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferry.core.errors import InvalidInput, LoadError
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Field
from inferry.core.tensors import Array
from inferry.core.values import from_array
from inferry.runtimes import estimators
from inferry.runtimes.acceleration import Accelerator, accelerated
from inferry.runtimes.base import Runtime, require
from inferry.runtimes.lightgbm import LightGBMRuntime
from inferry.runtimes.tabular import Column, TabularRuntime
from inferry.runtimes.xgboost import XGBoostRuntime


def load(spec: ModelSpec) -> Runtime:
    require("sklearn", "tabular")
    saved = _read(spec.file)
    if type(saved).__name__ == "Booster":
        return (XGBoostRuntime if estimators.library_of(saved) == "xgboost" else LightGBMRuntime)(spec, saved)
    if not hasattr(saved, "predict"):
        raise LoadError(f"the file holds a {type(saved).__name__}, which has no predict()")
    return SklearnRuntime(spec, saved)


def _read(file: str) -> Any:
    if file.lower().endswith(".skops"):
        skops = require("skops.io", "tabular")
        # A model's files are trusted as its code is, so this refuses no more than joblib would.
        return skops.load(file, trusted=skops.get_untrusted_types(file=file))
    try:
        return require("joblib", "tabular").load(file)
    except AttributeError as error:
        if "__main__" not in str(error):
            raise
        raise LoadError(
            "the file refers to a class or function of the script that saved it. Move that code into a "
            f"module beside the file, import it from there, and save again ({str(error).split(' on <')[0]})"
        ) from None


class SklearnRuntime(TabularRuntime):
    def __init__(self, spec: ModelSpec, estimator: Any) -> None:
        self._estimator = estimator
        self._pandas = require("pandas", "tabular")
        if estimators.library_of(estimator) in ("sklearn", "xgboost", "lightgbm"):
            require("sklearn.utils.validation", "tabular").check_is_fitted(estimator)
        for part in estimators.parts(estimator):
            # The training machine's thread count is saved with the model, and would ignore the quota here.
            if estimators.library_of(part) in ("xgboost", "lightgbm") and hasattr(part, "n_jobs"):
                part.set_params(n_jobs=spec.settings.threads)
            elif estimators.library_of(part) == "sklearn" and "n_jobs" in getattr(part, "__dict__", ()):
                part.n_jobs = None
        steps = estimators.first_steps(estimator)
        if estimators.reads_dicts(steps[0]):
            raise LoadError(f"its {type(steps[0]).__name__} takes no table; call it from a model.py")
        self._text = estimators.reads_text(steps[0])
        boosted = estimators.booster_columns(steps[0])
        self._coded = boosted is not None
        names = ["text"] if self._text else [str(name) for name in getattr(estimator, "feature_names_in_", ())]
        columns = estimators.columns_of(steps, names) if boosted is None and names else boosted or []
        dropped = estimators.dropped_columns(estimator, names) if names else set()
        columns = [dataclasses.replace(column, unused=column.name in dropped) for column in columns]
        width = len(columns) or getattr(estimator, "n_features_in_", -1)
        self._named = bool(columns)
        if not columns and width > 0:  # Fitted on an array, which may still have held text.
            unnamed: list[Column] = estimators.columns_of(steps, [f"x{index}" for index in range(width)])
            columns = unnamed if any(column.datatype == "BYTES" for column in unnamed) else []
        self._dtype = getattr(getattr(estimator, "cluster_centers_", None), "dtype", None)
        batch, underscored = estimators.rows_are_independent(estimator), estimators.library_of(steps[0]) == "lightgbm"
        self._describe(spec, columns, width, _outputs(estimator), batch=batch, underscored=underscored)
        if batch and not sys.warnoptions:
            # A forest sets up every filter of warnings anew for each tree, which is a third of a small call's time.
            warnings.resetwarnings()
            warnings.simplefilter("ignore", DeprecationWarning)
        self._before, self._last = estimators.last_step(estimator)
        trees = estimators.trees_of(self._last)
        self._engine = None if trees is None else accelerated(trees, spec)

    def _predict(self, rows: Array | dict[str, Array], outputs: Sequence[str]) -> Mapping[str, Any]:
        try:
            if self._engine is not None:
                return self._accelerated(self._engine, rows, outputs)
            table = self._table(rows)
            return {name: getattr(self._estimator, name)(table) for name in outputs}
        except ValueError as error:  # How scikit-learn refuses a value: NaN, an unknown category, text.
            raise InvalidInput(f"the estimator refused its input: {str(error).partition(chr(10))[0]}") from None

    def _accelerated(
        self, engine: Accelerator, rows: Array | dict[str, Array], outputs: Sequence[str]
    ) -> Mapping[str, Any]:
        if not (self._before or any(self._codes.values())):  # A DataFrame would cost more than the trees do.
            matrix = np.column_stack(list(rows.values())) if isinstance(rows, dict) else rows
            if (results := engine.predict(matrix)) is not None:
                return results
        table = self._table(rows)
        for step in self._before:
            table = step.transform(table)
        results = None
        if self._before and not self._reads_alike(table):
            self._engine, name = None, type(self._last).__name__
            logger.info(
                "its trees run on %s after all: Treelite would read the pipeline's %s otherwise",
                name,
                type(table).__name__,
            )
        elif self._before and table.shape[0] <= engine.max_rows:
            if not hasattr(table, "toarray"):
                results = engine.predict(np.asarray(table))
            elif not np.isnan(table.data).any():  # scikit-learn refuses that in a sparse matrix.
                results = engine.predict(table.toarray())
        return results or {name: getattr(self._last, name)(table) for name in outputs}

    def _reads_alike(self, table: Any) -> bool:
        """Whether the last step reads what the transformers gave as a plain matrix of the same numbers."""
        if isinstance(table, self._pandas.DataFrame):
            is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in table.dtypes)
            return is_plain and list(table.columns) == list(getattr(self._last, "feature_names_in_", ()))
        # To XGBoost, what a sparse matrix leaves out is missing.
        is_sparse = hasattr(table, "toarray") and estimators.library_of(self._last) == "sklearn"
        return is_sparse or type(table) is np.ndarray

    def _table(self, rows: Array | dict[str, Array]) -> Any:
        """The rows in the form that the estimator was fitted on."""
        if not self._columns:
            # k-means alone insists on the dtype of its training data.
            return np.asarray(rows, self._dtype)
        if not isinstance(rows, dict) and not any(self._codes.values()):
            return self._pandas.DataFrame(rows, columns=list(self._codes))
        columns: dict[str, Any] = dict(self._by_name(rows))
        if self._named and not any(self._codes.values()) and {each.dtype.char for each in columns.values()} == {"d"}:
            return self._pandas.DataFrame(np.array([*columns.values()]).T, columns=list(columns), copy=False)
        for column in self._columns:
            values = columns[column.name]
            if column.closed and not self._coded:
                self._encode(column, values)  # The encoder would name an unknown category's column by its number.
            if self._coded and column.categories:
                codes = self._encode(column, values)
                columns[column.name] = self._pandas.Categorical.from_codes(codes, list(column.categories))
            elif values.dtype == object:
                # Left to itself, pandas would type a column by what else is in the batch.
                gap = "" if column.prose else None if None in column.categories else np.nan
                columns[column.name] = self._pandas.Series(np.where(values != values, gap, values), dtype=object)
        if self._text:
            return columns["text"]
        frame = self._pandas.DataFrame(columns)
        return frame if self._named else frame.to_numpy(object)


def _outputs(estimator: Any) -> list[Field]:
    classes = getattr(estimator, "classes_", None)
    if isinstance(classes, list):  # Several targets: one array of probabilities each, which no tensor holds.
        return [Field("predict", shape=(-1, len(classes)))]
    if classes is None:
        fields = [Field("predict")]
    else:
        datatype = from_array(np.asarray(classes)).datatype
        fields = [Field("predict", "text" if datatype == "BYTES" else "tensor", datatype, holds="label")]
    if hasattr(estimator, "predict_proba"):
        shape = None if classes is None else (-1, len(classes))
        about = "" if classes is None else f"The columns are the classes {np.asarray(classes).tolist()}."
        labels = () if classes is None else tuple(map(str, np.asarray(classes).tolist()))
        fields.append(Field("predict_proba", "tensor", "FP64", shape, optional=True, description=about, labels=labels))
    return fields
