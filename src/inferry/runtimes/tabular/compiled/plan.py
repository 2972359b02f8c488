"""Builds the fast path of one model: lowers each run of steps that it can, and checks each run against the original."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from inferry.core.install_advice import how_to_install
from inferry.core.settings import DeclaredColumn
from inferry.core.tensors import Array, RawTensor
from inferry.runtimes.tabular import estimators, inspection, lightgbm, xgboost
from inferry.runtimes.tabular.compiled import (
    lightgbm_trees,
    linear_models,
    operations,
    samples,
    sklearn_trees,
    transformers,
    xgboost_trees,
)
from inferry.runtimes.tabular.compiled.checks import require_agreement
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.operations import Declined, NotLowerable, Operation
from inferry.runtimes.tabular.compiled.predictor import Predictor
from inferry.runtimes.tabular.compiled.readers import TableReader, TensorReader, writer_like
from inferry.runtimes.tabular.layout import Layout, Rows, count_of, take
from inferry.runtimes.tabular.outputs import as_array

Stage: TypeAlias = Callable[[Any], Any]
Reader: TypeAlias = TensorReader | TableReader


@dataclasses.dataclass
class Plan:
    """The stages that compute a model's outputs, as a mix of lowered and original steps."""

    #: The stages run in turn on a request's tensors. The last gives the predictor's matrix or the last step's table.
    stages: list[Stage] = dataclasses.field(default_factory=list)
    #: The last run of steps, if it is lowered up to the outputs.
    predictor: Predictor | None = None
    #: The names of the lowered steps, and the names of the other steps with the reason why each is not lowered.
    lowered: list[str] = dataclasses.field(default_factory=list)
    kept: list[tuple[str, str]] = dataclasses.field(default_factory=list)


class Planner:
    """Builds a model's `Plan`. `good_row` is a row that the model accepts."""

    def __init__(self, estimator: Any, layout: Layout, good_row: Rows, declared: Mapping[str, DeclaredColumn]) -> None:
        self._steps = estimators.steps_of(estimator)
        self._layout = layout
        self._declared = declared
        self._good_row = good_row

    @functools.cached_property
    def _samples(self) -> list[Rows]:
        """Sets of made-up rows. The original steps may refuse the first set, but they accept the last."""
        return [*samples.made_up_rows(self._layout, self._good_row), self._good_row]

    def plan(self) -> Plan:
        plan, index = Plan(), 0
        while index < len(self._steps):
            try:
                stop = self._add_run(plan, index)
            except NotLowerable as error:
                plan.kept.append((type(self._steps[index]).__name__, str(error)))
                stop = index + 1
                if index == 0:
                    plan.stages.append(self._original_table)
                if stop < len(self._steps):
                    plan.stages.append(self._steps[index].transform)
            else:
                plan.lowered += [type(step).__name__ for step in self._steps[index:stop]]
            index = stop
        return plan

    def _original_table(self, inputs: Mapping[str, RawTensor]) -> Any:
        count = next(iter(inputs.values())).shape[0]
        return self._layout.table_of(self._layout.rows_of(inputs, count))

    def _add_run(self, plan: Plan, start: int) -> int:
        """Add the longest run from step `start` on that agrees with the original, and return where it stops."""
        if estimators.is_user_code(self._steps[start]):
            raise NotLowerable("it is not scikit-learn's own code")
        with _as_not_lowerable():
            reader, rows = self._reader(start)
        # The reason is kept as text. An exception would refer to this frame, and so keep the model in memory.
        tables, reason = [reader.table], ""
        try:
            with _as_not_lowerable():
                for step in self._steps[start:-1]:
                    tables.append(transformers.lower(step, _without_infinity(tables)))
                predictor = self._lower_last(tables)
                self._check(reader, rows, start, tables[-1], predictor)
        except NotLowerable as error:
            reason = str(error)
        else:
            plan.stages.append(reader)
            plan.predictor = predictor
            return len(self._steps)
        for stop in reversed(range(start + 1, start + len(tables))):
            try:
                with _as_not_lowerable():
                    table = tables[stop - start].numbers().materialized()
                    write = writer_like(self._check_table(reader, rows, start, stop, table))
            except NotLowerable as error:
                reason = str(error)
            else:
                plan.stages += [reader, functools.partial(operations.apply, table.operations), write]
                return stop
        raise NotLowerable(reason)

    def _reader(self, start: int) -> tuple[Reader, Rows]:
        """Return the reader for a run that begins at step `start`, and made-up rows that the earlier steps accept."""
        if start == 0:
            return TensorReader(self._layout), self._samples[0]
        for rows in self._samples[:-1]:
            with contextlib.suppress(Exception):
                sample = self._original_input(rows, start)
                break
        else:
            rows = self._samples[-1]
            sample = self._original_input(rows, start)
        names = [str(name) for name in getattr(sample, "columns", ())]
        declared = {name: entry for name, entry in self._declared.items() if name in names}
        columns = inspection.columns_of(self._steps[start:], names, declared) if names else []
        return TableReader(sample, columns), rows

    def _lower_last(self, tables: list[Lowered]) -> Predictor:
        step, table = self._steps[-1], tables[-1]
        kind = estimators.sklearn_class(step)
        if kind in linear_models.CLASSES:
            return linear_models.lower(step, table)
        if kind in sklearn_trees.LOWERINGS:
            return sklearn_trees.LOWERINGS[kind](step, table)
        for library, lowering in ((xgboost, xgboost_trees), (lightgbm, lightgbm_trees)):
            if library.is_model(step):
                categories = library.categories_of(step, self._input_names(step), self._declared)
                return lowering.lower(step, table, categories)  # type: ignore[no-any-return]
        if hasattr(step, "predict"):
            raise NotLowerable("it has no compiled form")
        output = transformers.lower(step, _without_infinity(tables)).numbers().materialized()
        return Predictor(output, {"transform": np.asarray})

    def _input_names(self, booster: Any) -> dict[int, str]:
        """Return, by position, the input column that each of a booster's features is named for."""
        names = (xgboost if xgboost.is_model(booster) else lightgbm).names_of(booster)
        inputs = {column.name.replace(" ", "_"): column.name for column in self._layout.columns}
        keys = [name.rpartition("__")[2].replace(" ", "_") for name in names]
        return {index: inputs.get(key, names[index]) for index, key in enumerate(keys)}

    def _check(self, reader: Reader, rows: Rows, start: int, last_input: Lowered, predictor: Predictor) -> None:
        """Compare a run that ends in the outputs, for float64 and then for float32."""
        self._check_outputs(reader, rows, start, last_input, predictor)
        if start == 0 and self._layout.matrix_field is not None:
            reader.takes_float32 = True
            try:
                with _as_not_lowerable():
                    single = samples.as_matrix(self._layout, rows).astype(np.float32)
                    self._check_outputs(reader, single, start, last_input, predictor)
            except NotLowerable:
                reader.takes_float32 = False

    def _check_outputs(self, reader: Reader, rows: Rows, start: int, last_input: Lowered, predictor: Predictor) -> None:
        last = len(self._steps) - 1
        rows, scores = self._on_accepted(reader, rows, start, predictor.table.operations)
        if start < last:
            table = self._check_table(reader, rows, start, last, last_input)
        else:
            table = self._original_input(rows, last)
        for method, link in predictor.links.items():
            actual, expected = link(scores), as_array(getattr(self._steps[last], method)(table))
            if method == "predict" and predictor.near_ties is not None:
                is_clear = ~predictor.near_ties(scores)
                actual, expected = actual[is_clear], expected[is_clear]
            if len(actual):
                require_agreement(actual, expected)

    def _check_table(self, reader: Reader, rows: Rows, start: int, stop: int, table: Lowered) -> Any:
        """Compare the numbers in the input of step `stop` with the original's, and return the original's input."""
        numeric = [index for index, feature in enumerate(table.features) if feature.vocabulary is None]
        rows, matrix = self._on_accepted(reader, rows, start, table.materialized().operations)
        original = self._original_input(rows, stop)
        require_agreement(matrix[:, numeric], as_array(original)[:, numeric], exactly=table.is_exact)
        return original

    def _on_accepted(self, reader: Reader, rows: Rows, start: int, steps: Sequence[Operation]) -> tuple[Rows, Array]:
        """Return the rows that the operations do not decline, and their results."""
        while True:
            given = self._original_input(rows, start) if start else samples.as_tensors(self._layout, rows)
            try:
                return rows, operations.apply(steps, reader(given))
            except Declined as declined:
                if declined.rows is None or declined.rows.all():
                    raise NotLowerable("it gets a table that the fast path cannot read") from None
                rows = take(rows, ~declined.rows)

    def _original_input(self, rows: Rows, stop: int) -> Any:
        table = self._layout.table_of(rows)
        for step in self._steps[:stop]:
            table = step.transform(table)
        if not hasattr(table, "shape"):
            raise NotLowerable(f"it gets a {type(table).__name__}, and not a table")
        if table.shape[0] != count_of(rows):
            raise NotLowerable("an earlier step changes the number of rows")
        return table


def _without_infinity(tables: list[Lowered]) -> Lowered:
    """Return a run's last table. Transformers refuse infinity, so a run that begins with one checks for it once."""
    table = tables[-1]
    if len(tables) > 1:
        return table
    return dataclasses.replace(table, operations=(*table.operations, operations.decline_infinite))


@contextlib.contextmanager
def _as_not_lowerable() -> Iterator[None]:
    """Turn any error while lowering, such as another release's missing attribute, into a fallback to the original."""
    try:
        yield
    except NotLowerable:
        raise
    except ModuleNotFoundError as error:
        raise NotLowerable(f"{error.name} is not installed; {how_to_install(error.name or '')}") from None
    except Exception as error:
        first_line = str(error).partition("\n")[0][:200]
        raise NotLowerable(f"lowering it failed with {type(error).__name__}: {first_line}") from None
