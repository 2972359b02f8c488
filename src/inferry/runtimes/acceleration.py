"""Runs a tree model's small batches on Treelite, which has none of the libraries' cost a call.

Invariants:
- The engine is used only if it has agreed with the original on probe rows, which sit on the trees' own thresholds.
- Whatever the original might refuse or read otherwise goes to the original, and so does a batch that it runs faster.
- Unless a forest's probes agreed to the last bit, so does a row whose two highest scores nearly tie.
"""

import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array

#: Computes the named outputs for a matrix.
Predict: TypeAlias = Callable[[Any, Sequence[str]], Mapping[str, Any]]

_TOLERANCE = 1e-6
_NEAR_TIE = 1e-5
_PROBES = 384
_PROBED_TREES = 48
_MAX_FEATURES = 10_000
#: Up to here every library reads a whole number exactly.
_MAX_WHOLE = 2**24
#: LightGBM reads what is smaller than 1e-35 as zero, and splits there.
_NEAR_ZERO = 1e-30
_CATEGORICAL_SPLIT = 2


class _Unfit(Exception):
    """Says why the engine is not used."""


@dataclasses.dataclass(frozen=True)
class Trees:
    """What a runtime knows of its tree model."""

    library: str
    original: Predict
    #: Is given the `treelite` module, and returns its model.
    convert: Callable[[Any], Any]
    #: What the library rounds a value to before it compares it with a threshold.
    precision: type[np.floating[Any]]
    #: `None` for a regressor.
    classes: Array | None
    #: Whether its class is that of the first highest probability. A booster's goes by its margins.
    is_forest: bool = False


def accelerated(trees: Trees, spec: ModelSpec) -> "Accelerator | None":
    """It logs which engine runs, and why."""
    tell = logger.info if spec.place == 0 else logger.debug
    if spec.settings.accelerate is False:
        tell("its trees run on %s, since accelerate is false", trees.library)
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # The probes have no column names.
            engine = Accelerator(trees, spec.settings.threads or 1)
    except ModuleNotFoundError:
        tell("its trees run on %s; for a faster engine, run: pip install treelite", trees.library)
    except Exception as error:  # Whatever Treelite cannot do, the original can.
        tell("its trees run on %s, and not on Treelite: %s", trees.library, str(error).partition("\n")[0][:200])
    else:
        agreement = "exactly" if engine.is_exact else f"within {_TOLERANCE:g}"
        larger = f"; batches of over {engine.max_rows} rows run on {trees.library}" * (engine.max_rows < 10_000)
        tell("its trees run on Treelite, which agrees with %s %s%s", trees.library, agreement, larger)
        return engine
    return None


class Accelerator:
    def __init__(self, trees: Trees, threads: int) -> None:
        import treelite

        self._trees, self._threads = trees, threads
        self._model, self._run = trees.convert(treelite), treelite.gtil.predict
        self._output = "predict" if trees.classes is None else "predict_proba"
        self._largest = float(np.finfo(np.float32).max)
        whole, gapped = _probes(self._model)
        expected = np.asarray(trees.original(whole, [self._output])[self._output])
        self._shape, self._dtype = expected.shape[1:], expected.dtype
        self.is_exact = True
        self._compare(whole)
        try:
            trees.original(gapped, [self._output])
            self._takes_gaps = True
        except ValueError:
            self._takes_gaps = False
        if self._takes_gaps:
            self._compare(gapped)
        self.max_rows = self._break_even(whole)

    def predict(self, rows: Array) -> Mapping[str, Any] | None:
        """`None` if these rows are for the original."""
        if len(rows) > self.max_rows or rows.dtype.kind not in "biuf" or rows.shape[1:] != (self._model.num_feature,):
            return None
        limit = self._largest if rows.dtype.kind == "f" else _MAX_WHOLE
        sizes = np.abs(rows, dtype=np.float64)
        if not sizes.max() <= limit and (not self._takes_gaps or (sizes > limit).any()):  # NaN fails the first.
            return None
        if ((sizes < _NEAR_ZERO) & (sizes > 0)).any():
            return None
        results = self._results(rows)
        return results if self.is_exact and self._trees.is_forest else self._settled(results, rows)

    def _results(self, rows: Array) -> dict[str, Array]:
        # A team of threads costs more to wake than a few rows do to run.
        threads = 1 if len(rows) < 128 else self._threads
        scores = self._run(self._model, rows.astype(self._trees.precision, copy=False), nthread=threads)
        if (classes := self._trees.classes) is None:
            return {"predict": scores.reshape(len(rows), *self._shape).astype(self._dtype, copy=False)}
        scores = scores.reshape(len(rows), -1)
        if scores.shape[1] == 1 < len(classes):
            scores = np.column_stack([1 - scores, scores])
        return {"predict": classes[scores.argmax(axis=1)], "predict_proba": scores.astype(self._dtype, copy=False)}

    def _settled(self, results: dict[str, Array], rows: Array) -> dict[str, Array]:
        if "predict_proba" in results:
            top = np.sort(results["predict_proba"], axis=1)[:, -2:]
            if (close := top[:, -1] - top[:, 0] <= _NEAR_TIE).any():
                with warnings.catch_warnings(action="ignore"):
                    for name, values in self._trees.original(rows[close], list(results)).items():
                        results[name][close] = values
        return results

    def _compare(self, rows: Array) -> None:
        results = self._results(rows)
        expected = self._trees.original(rows, list(results))
        ours, theirs = results[self._output], np.asarray(expected[self._output])
        scale = 1.0 if self._trees.classes is not None else np.abs(theirs).max(axis=0)
        if ours.shape != theirs.shape or not (np.abs(ours - theirs) <= _TOLERANCE * scale).all():
            raise _Unfit("the two give different answers")
        self.is_exact &= all(np.array_equal(results[name], expected[name]) for name in results)
        if self._trees.classes is not None and (self._settled(results, rows)["predict"] != expected["predict"]).any():
            raise _Unfit("the two give different classes")

    def _break_even(self, rows: Array) -> int:
        """The libraries pay more for a call, and less for a row."""

        def seconds(run: Callable[[Array], object], count: int) -> float:
            times = []
            for _ in range(5):
                began = time.process_time()
                run(rows[:count])
                times.append(time.process_time() - began)
            return min(times)

        def original(some: Array) -> object:
            return self._trees.original(some, ["predict"])

        saved_on_one, saved_on_all = (seconds(original, n) - seconds(self._results, n) for n in (1, len(rows)))
        if saved_on_one <= 0:
            raise _Unfit("it is no faster")
        lost_a_row = (saved_on_one - saved_on_all) / (len(rows) - 1)
        return max(1, int(saved_on_one / lost_a_row)) if lost_a_row > 0 else 2**31


def _probes(model: Any) -> tuple[Array, Array]:
    """Rows that each reach some split with a value on or beside its threshold; and the same, with that one missing."""
    if model.num_feature > _MAX_FEATURES:
        raise _Unfit(f"it has over {_MAX_FEATURES} features")
    accessors = [model.get_tree_accessor(index) for index in range(model.num_tree)]
    if any((each.get_field("node_type") == _CATEGORICAL_SPLIT).any() for each in accessors):
        raise _Unfit("it splits on categories")
    random = np.random.default_rng(0)
    fields = ("split_index", "threshold", "cleft", "cright")
    trees = [
        [accessors[index].get_field(name) for name in fields]
        for index in random.permutation(len(accessors))[:_PROBED_TREES]
    ]
    rows = np.zeros((_PROBES, model.num_feature))
    for features, thresholds, left, _ in trees:  # So that each column has values on either side of its splits.
        if len(splits := np.flatnonzero((left >= 0) & (np.abs(thresholds) < 1e30))):
            for nodes in random.choice(splits, (8, _PROBES)):
                rows[np.arange(_PROBES), features[nodes]] = thresholds[nodes] * random.uniform(0.9, 1.1, _PROBES)
    gapped = rows.copy()
    for index, row in enumerate(rows):
        features, thresholds, left, right = trees[index % len(trees)]
        path, node = [], 0
        while left[node] >= 0:
            path += [node] * bool(abs(thresholds[node]) < 1e30)
            node = left[node] if row[features[node]] <= thresholds[node] else right[node]
        if path:
            node = random.choice(path)
            row[features[node]] = random.choice(_around(float(thresholds[node])))
        gapped[index, features[node] if path else 0] = np.nan
    return np.where(np.abs(rows) < _NEAR_ZERO, 0, rows), np.where(np.abs(gapped) < _NEAR_ZERO, 0, gapped)


def _around(threshold: float) -> list[float]:
    near = [np.nextafter(kind(threshold), kind(side)) for kind in (np.float32, np.float64) for side in ("-inf", "inf")]
    return [threshold, threshold, float(np.float32(threshold)), *map(float, near)]
