"""The fast path: a fitted pipeline, lowered (translated) at load to array operations and a compiled tree kernel.

*The original* is the estimator as its library runs it. A *run* is a sequence of consecutive steps that are lowered.

Invariants:
- A lowered step is used only after it has agreed with the original step on probe rows.
- The fast path never refuses a row. It declines a row that the original might refuse or read in another way, and the
    original then computes the result for that row alone.
- A row's scores are computed by the same operations in the same order, whatever else is in its batch.
- Where a classifier's two best scores nearly tie, the original chooses the label.
"""

from inferry.runtimes.tabular.compiled.fast_path import FastPath

__all__ = ["FastPath"]
