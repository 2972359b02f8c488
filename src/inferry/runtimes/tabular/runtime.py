"""Serves an estimator: on the fast path where there is one, and otherwise through the estimator's own methods."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inferry.core.errors import BadRow, LoadError
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Execution, Signature
from inferry.core.tensors import Array, RawTensor
from inferry.core.values import from_flat
from inferry.runtimes.base import Outputs, Runtime, require
from inferry.runtimes.tabular import estimators, inspection, probe, refusals
from inferry.runtimes.tabular.compiled import FastPath
from inferry.runtimes.tabular.layout import Rows, take
from inferry.runtimes.tabular.outputs import as_array, fields_of, methods_of, to_tensor

#: In these libraries, the overhead of a call is far greater than the cost of a row.
_BATCH_SIZE = 16_384


class BrokenModel(LoadError):
    """The model fails on a made-up row in a way that shows that it will fail on every row."""


class TabularRuntime(Runtime):
    """Serves a fitted estimator, with one output for each of its methods."""

    def __init__(self, spec: ModelSpec, estimator: Any, default_method: str = "predict") -> None:
        self._estimator = estimator
        self._repeatable = spec.settings.repeatable
        estimators.limit_threads(estimator, spec.settings.threads)
        methods = methods_of(estimator, default_method)
        self._layout, self._good_row = layout, row = _probe_or_fail(estimator, methods, spec)[:2]
        self._outputs = {field.name: field for field in fields_of(estimator, methods, layout, row)}
        if not layout.has_user_code:
            _tune_interpreter()
        self._fast_path = FastPath(spec, estimator, layout, row, self._on_original)
        size = spec.settings.max_batch_size
        matrix_only = layout.matrix_field is not None and not layout.columns
        signature = Signature(
            "predict",
            (layout.matrix_field,) if layout.matrix_field and matrix_only else tuple(layout.fields.values()),
            tuple(self._outputs.values()),
            max_batch_size=(0 if layout.has_user_code else _BATCH_SIZE) if size is None else size,
            features=layout.matrix_field,
            open_inputs=layout.is_open,
            underscored=layout.underscored,
            tabular=True,
        )
        self.description = Description(spec.runtime, {"predict": signature}, execution=self._fast_path.execution)

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        fields = self._outputs
        if rows == 0:  # The libraries refuse an empty table.
            empty = [fields[name] for name in outputs]
            return {each.name: from_flat([], each.datatype or "FP64", (0, *(each.shape or ())[1:])) for each in empty}
        results = self._fast_path.predict(inputs, rows, outputs)
        return {name: to_tensor(results[name], fields[name]) for name in outputs}

    def watch_execution(self, on_change: Callable[[Execution], None]) -> None:
        self._fast_path.on_change = on_change
        if (execution := self._fast_path.execution) != self.description.execution:
            on_change(execution)

    def close(self) -> None:
        self._fast_path.close()

    def _on_original(
        self, inputs: Mapping[str, RawTensor], count: int, methods: Sequence[str], chosen: Array | None = None
    ) -> dict[str, Array]:
        """Call the estimator itself on all `count` rows, or on those at the indices `chosen`."""
        rows = self._layout.rows_of(inputs, count)
        rows = rows if chosen is None else take(rows, chosen)
        try:
            return self._call(rows, methods)
        except Exception as error:
            if not refusals.is_refusal(error, self._layout):
                raise
            if not self._repeatable:
                raise refusals.unexplained(error) from None
            declared = self._without_undeclared(rows)
            if declared is not rows:
                with contextlib.suppress(Exception):
                    return self._call(declared, methods)
            diagnosis = refusals.Diagnosis(lambda some: self._call(some, methods), self._layout, self._good_row)
            refusal = diagnosis.explain(declared, error)
        if isinstance(refusal, BadRow) and chosen is not None:
            raise refusal.moved_to(int(chosen[refusal.row]), count)
        raise refusal

    def _call(self, rows: Rows, methods: Sequence[str]) -> dict[str, Array]:
        # Each method gets a table of its own, since a step may change its input in place. Each result is copied,
        # since a step may reuse its buffer.
        return {name: as_array(getattr(self._estimator, name)(self._layout.table_of(rows))).copy() for name in methods}

    def _without_undeclared(self, rows: Rows) -> Rows:
        """Drop extra columns, such as an id. A model that records no columns gets them all, and may refuse one."""
        known = {*self._layout.fields, *self._layout.order}
        if not isinstance(rows, dict) or self._good_row is None or not known or known.issuperset(rows):
            return rows
        return {name: cells for name, cells in rows.items() if name in known}


def _tune_interpreter() -> None:
    """Tune garbage collection and warnings for a worker that runs only library code, which depends on neither."""
    # A batch of rows with many columns is thousands of small objects, none of them garbage.
    gc.set_threshold(20_000)
    if not sys.warnoptions:
        # A forest sets up every warning filter again for each tree, which is a third of a small call's time.
        warnings.resetwarnings()
        warnings.simplefilter("ignore", DeprecationWarning)


def _probe_or_fail(estimator: Any, methods: Sequence[str], spec: ModelSpec) -> probe.Probe:
    """Probe the model, and raise `LoadError` if it can never predict."""
    if not methods:
        known = ", ".join(f"{name}()" for name in estimators.METHODS[1:])
        raise LoadError(f"the file holds a {type(estimator).__name__}, which has no predict(), nor any of {known}")
    for step in estimators.steps_of(estimator)[-1:]:
        if estimators.library_of(step) in ("sklearn", "xgboost", "lightgbm") and hasattr(step, "predict"):
            require("sklearn.utils.validation", "sklearn").check_is_fitted(step)
    found = probe.probe(estimator, methods[0], inspection.layouts_of(estimator, spec.settings.columns))
    if found.error is None or spec.settings.warmup:  # A warm-up request has a real row, so it overrules the probe.
        return found
    if found.is_broken:
        message = f"the model cannot answer a made-up row: {probe.describe_failure(found)}. {probe.advice_for(found)}"
        raise BrokenModel(message).with_traceback(found.error.__traceback__) from found.error
    logger.warning("it rejects made-up rows, so it is served untried: %s", probe.describe_failure(found))
    return found
