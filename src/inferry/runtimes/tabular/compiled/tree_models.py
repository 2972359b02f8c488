"""The parts of lowering a tree model that all libraries share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inferry.runtimes.tabular.compiled import operations
from inferry.runtimes.tabular.compiled.checks import require_agreement
from inferry.runtimes.tabular.compiled.lowered import Lowered
from inferry.runtimes.tabular.compiled.operations import CodeTable, NotLowerable, Operation
from inferry.runtimes.tabular.compiled.predictor import Predictor
from inferry.runtimes.tabular.compiled.transformers import rows_for
from inferry.runtimes.tabular.compiled.trees import CompiledTrees, Ensemble, probe_rows


def compile_trees(
    ensemble: Ensemble,
    table: Lowered,
    reference: Any,
    predictor_of: Callable[[Lowered], Predictor],
    before: Sequence[Operation] = (),
) -> Predictor:
    """Compile the trees, and compare them with `reference` on values that lie on and beside their thresholds.

    `reference` is the original, in a form that takes a plain matrix. `before` are operations that the library itself
    applies to such a matrix.
    """
    if not ensemble.trees:
        raise NotLowerable("it has no trees")
    complete, with_missing = probe_rows(ensemble)
    try:
        reference.predict(np.where(np.arange(ensemble.features) == 0, np.nan, complete[:1]))
    except ValueError:
        takes_missing = False
    else:
        takes_missing = True
    steps: tuple[Operation, ...] = (*before, CompiledTrees(ensemble, takes_missing=takes_missing))
    predictor = predictor_of(table.numbers().then(*steps, vocabularies=[None] * len(ensemble.base)))
    rows = np.concatenate([complete, with_missing]) if takes_missing else complete
    method = "predict_proba" if "predict_proba" in predictor.links else "predict"
    actual = predictor.links[method](operations.apply(steps, rows))
    require_agreement(actual, getattr(reference, method)(rows))
    return predictor


def with_booster_codes(table: Lowered, categories: Mapping[int, Sequence[Any]], *, refuses_unknown: bool) -> Lowered:
    """Replace each column that a booster gets with pandas' `category` dtype by the codes that it had in training."""
    if not categories:
        return table
    others = [index for index in range(len(table.features)) if index not in categories]
    coded, meanings = table.branch().pick(list(categories)).coded(list(categories.values()))
    places = [rows_for(values, known) for values, known in zip(meanings, categories.values(), strict=True)]
    refused = [(each < 0) & (np.arange(len(each)) > 0) & refuses_unknown for each in places]
    codes = CodeTable.of([np.where(each < 0, np.nan, each) for each in places], refused)
    branches = [coded.then(operations.look_up_values(codes), vocabularies=[None] * len(categories))]
    branches += [table.branch().pick(others)] * bool(others)
    joined = table.joined(branches, is_sparse=False)
    return joined.pick(np.argsort([*categories, *others]).tolist())
