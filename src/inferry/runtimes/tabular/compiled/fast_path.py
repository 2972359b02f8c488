"""Runs a model's plan, and leaves to the original whatever the plan does not cover."""

import contextvars
import functools
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from inferry.core.errors import BadRow
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Execution
from inferry.core.tensors import Array, RawTensor, take_rows
from inferry.runtimes.tabular import estimators, refusals
from inferry.runtimes.tabular.compiled import operations
from inferry.runtimes.tabular.compiled.operations import Declined, Operation
from inferry.runtimes.tabular.compiled.plan import Plan, Planner
from inferry.runtimes.tabular.compiled.predictor import Predictor
from inferry.runtimes.tabular.layout import Layout, Rows
from inferry.runtimes.tabular.outputs import as_array

#: The processor time that a load spends on compiling. A larger model is served by the original until it is compiled.
_LOAD_BUDGET_S = 0.6
#: A batch is scored in chunks of at most this many rows, which bounds its memory and is the unit of work of a thread.
_CHUNK_ROWS = 512


class Original(Protocol):
    """The function through which the fast path falls back to the original estimator."""

    def __call__(
        self, inputs: Mapping[str, RawTensor], count: int, methods: Sequence[str], chosen: Array | None = None, /
    ) -> dict[str, Array]:
        """Call the original on all `count` rows, or on those at the indices `chosen`."""


@functools.cache
def _thread_pool(threads: int) -> ThreadPoolExecutor:
    """The models of a shared worker take turns, and so can use the same threads."""
    return ThreadPoolExecutor(threads, "inferry-score")


class FastPath:
    """Compiles a model's plan and runs it, with the original as the fallback."""

    def __init__(
        self, spec: ModelSpec, estimator: Any, layout: Layout, good_row: Rows | None, original: Original
    ) -> None:
        self._original = original
        self._layout = layout
        self._last_step = estimators.steps_of(estimator)[-1]
        self._log = logger.info if spec.worker_index == 0 else logger.debug
        threads = spec.settings.threads or 1
        self._threads = _thread_pool(threads) if threads > 1 else None
        self._plan: Plan | None = None
        self._compiler: threading.Thread | None = None
        self.execution = Execution("off", "it runs on the original until its fast path is compiled")
        self.on_change: Callable[[Execution], None] = lambda _: None
        if spec.settings.accelerate is False:
            self._report(Execution("off", "it runs on the original, since accelerate is false"))
        elif good_row is None:
            summary = "it runs on the original, since it rejects the made-up rows that would check a fast path"
            self._report(Execution("off", summary))
        else:
            self._compile_within_budget(Planner(estimator, layout, good_row, spec.settings.columns))

    def predict(self, inputs: Mapping[str, RawTensor], count: int, methods: Sequence[str]) -> dict[str, Array]:
        if (plan := self._plan) is None:
            return self._original(inputs, count, methods)
        try:
            table: Any = inputs
            for stage in plan.stages:
                table = stage(table)
            if plan.predictor is None:
                return {name: as_array(getattr(self._last_step, name)(table)) for name in methods}
            steps = plan.predictor.table.operations
            scores = operations.apply(steps, table) if count <= _CHUNK_ROWS else self._in_chunks(steps, table)
            return self._outputs(plan.predictor, scores, inputs, methods)
        except Declined as declined:
            is_declined = declined.rows
        except Exception as error:
            if not refusals.is_refusal(error, self._layout):
                raise
            is_declined = None  # An original step has refused a row. Running the whole original finds that row.
        if is_declined is None or is_declined.all() or self._layout.has_user_code:
            return self._original(inputs, count, methods)
        return self._split(inputs, methods, np.flatnonzero(is_declined), np.flatnonzero(~is_declined))

    def close(self) -> None:
        if self._compiler is not None:
            self._compiler.join()
        del self._original  # It refers back to this object's owner, which would keep the model in memory.

    def _compile_within_budget(self, planner: Planner) -> None:
        with warnings.catch_warnings(action="ignore"):  # The made-up rows may make the original steps warn.
            if self._layout.has_user_code:  # User code may not be safe to call from two threads.
                self._compile(planner)
                return
            work = functools.partial(contextvars.copy_context().run, self._compile, planner)
            self._compiler = threading.Thread(target=work, name="inferry-compile", daemon=True)
            deadline = time.process_time() + _LOAD_BUDGET_S
            self._compiler.start()
            while self._compiler.is_alive() and time.process_time() < deadline:
                self._compiler.join(0.02)

    def _compile(self, planner: Planner) -> None:
        with np.errstate(all="ignore"):
            plan = planner.plan()
        self._plan = plan if plan.lowered else None
        parts = [f"the fast path runs {', '.join(plan.lowered)}"] * bool(plan.lowered)
        parts += [f"{name} runs on the original, since {why}" for name, why in plan.kept]
        self._report(Execution("off" if not plan.lowered else "partly" if plan.kept else "on", "; ".join(parts)))

    def _report(self, execution: Execution) -> None:
        self.execution = execution
        self.on_change(execution)
        self._log("%s", execution.summary)

    def _outputs(
        self, predictor: Predictor, scores: Array, inputs: Mapping[str, RawTensor], methods: Sequence[str]
    ) -> dict[str, Array]:
        results = {}
        for name in methods:
            link = predictor.links.get(name)
            results[name] = link(scores) if link else self._original(inputs, len(scores), [name])[name]
        if predictor.near_ties and "predict" in results and np.count_nonzero(tied := predictor.near_ties(scores)):
            chosen = None if self._layout.has_user_code else np.flatnonzero(tied)
            labels = self._original(inputs, len(scores), ["predict"], chosen)["predict"]
            results["predict"][tied] = labels[tied] if chosen is None else labels
        return results

    def _in_chunks(self, steps: Sequence[Operation], matrix: Array) -> Array:
        is_declined = np.zeros(len(matrix), bool)

        def score(start: int) -> Array | None:
            try:
                return operations.apply(steps, matrix[start : start + _CHUNK_ROWS])
            except Declined as declined:
                is_declined[start : start + _CHUNK_ROWS] = declined.rows
                return None

        chunks = list((self._threads.map if self._threads else map)(score, range(0, len(matrix), _CHUNK_ROWS)))
        if is_declined.any():
            raise Declined(is_declined[:, None])
        return np.concatenate(chunks)  # type: ignore[arg-type]

    def _split(
        self, inputs: Mapping[str, RawTensor], methods: Sequence[str], declined: Array, accepted: Array
    ) -> dict[str, Array]:
        """Run the declined rows on the original, and the accepted rows on the fast path."""
        count = len(declined) + len(accepted)
        from_original = self._original(inputs, count, methods, declined)
        accepted_inputs = {name: take_rows(each, accepted) for name, each in inputs.items()}
        try:
            from_plan = self.predict(accepted_inputs, len(accepted), methods)
        except BadRow as error:
            raise error.moved_to(int(accepted[error.row]), count) from None
        order = np.argsort(np.concatenate([declined, accepted]))
        return {name: np.concatenate([from_original[name], from_plan[name]])[order] for name in methods}
