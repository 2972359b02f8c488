"""Tree ensembles in one form for all libraries, and their layout for the kernel."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from inferry.core.tensors import Array
from inferry.runtimes.tabular.compiled.kernel import LANES, NODE, FlatTrees, Kernel
from inferry.runtimes.tabular.compiled.operations import Declined, NotLowerable, decline_where

_LARGEST = float(np.finfo(np.float64).max)
_MAX_CATEGORY_BITS = 2**28
_PROBES = 384
_PROBED_TREES = 48


@dataclasses.dataclass(frozen=True)
class Tree:
    """One decision tree. Each array has an entry for each node, and node 0 is the root."""

    #: The indices of a node's children. Both are -1 for a leaf.
    left: Array
    right: Array
    feature: Array
    #: A row goes left if its value, as a float64, is at most this.
    threshold: Array
    missing_goes_left: Array
    #: The values that each leaf adds to the scores, with a row for each node.
    values: Array
    #: The first score that the tree adds to.
    output: int = 0
    #: For each categorical split, the codes that go left. All other codes go right.
    categories: Mapping[int, Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The trees of a model, whose leaf values are summed into scores."""

    trees: Sequence[Tree]
    #: The scores before any tree is added. Their dtype is the precision in which the library adds.
    base: Array
    features: int
    #: The library refuses a value beyond this magnitude, or reads it as infinite.
    limit: float = _LARGEST
    #: The sums are divided by this number, since a forest takes the mean of its trees.
    divisor: int = 1


def float32_threshold(threshold: Array) -> Array:
    """Return the largest float64 that is at most `threshold` after rounding to float32, as some libraries do first."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = threshold.astype(np.float32)
        below = np.where(below > threshold, np.nextafter(below, np.float32("-inf")), below)
        halfway = (below.astype(np.float64) + np.nextafter(below, np.float32("inf"))) / 2
        return np.where(halfway.astype(np.float32) == below, halfway, np.nextafter(halfway, -np.inf))


def set_bits(words: Array) -> Array:
    """Return the codes in a bitset of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


class CompiledTrees:
    """An operation that gives an ensemble's scores."""

    def __init__(self, ensemble: Ensemble, *, takes_missing: bool) -> None:
        highest: dict[int, int] = {}
        for tree in ensemble.trees:
            for node, codes in tree.categories.items():
                feature = int(tree.feature[node])
                highest[feature] = max(highest.get(feature, 0), int(codes.max(initial=0)))
        # For each categorical feature, one code stands for all codes that no split names. The next code means missing.
        other_codes = {feature: code + 1 for feature, code in sorted(highest.items())}
        self._categorical = np.array(list(other_codes), np.intp)
        self._has_categories = bool(other_codes)
        self._other_codes = np.array(list(other_codes.values()), np.float64)
        self._flat = _flatten(ensemble, other_codes, takes_missing=takes_missing)
        self._kernel = Kernel(self._flat)

    def __call__(self, matrix: Array) -> Array:
        if self._has_categories:
            matrix = self._with_bounded_codes(matrix)
        if (scores := self._kernel.score(matrix)) is None:
            is_out_of_range = np.abs(matrix, dtype=np.float64) > self._flat.limit
            raise Declined(is_out_of_range | (np.isnan(matrix) & (not self._flat.takes_missing)))
        return scores

    def _with_bounded_codes(self, matrix: Array) -> Array:
        """The kernel uses a code as an index without checking it."""
        codes = matrix[:, self._categorical]
        # The libraries differ in how they treat a code that is negative, fractional or too large.
        decline_where((codes < 0) | (codes > np.floor(codes)) | (codes >= 2**24))
        bounded = matrix.astype(np.float64)
        bounded[:, self._categorical] = np.fmin(np.minimum(codes, self._other_codes), self._other_codes + 1)
        return bounded


def _flatten(ensemble: Ensemble, other_codes: Mapping[int, int], *, takes_missing: bool) -> FlatTrees:
    """Lay the trees out one after the other, each with its root first and then its nodes in pairs of siblings."""
    precision, width = ensemble.base.dtype, ensemble.trees[0].values.shape[1]
    leaf = np.array([-1])
    padding = Tree(leaf, leaf, leaf, np.zeros(1), np.ones(1, bool), np.zeros((1, width)))
    trees = [*ensemble.trees, *[padding] * (-len(ensemble.trees) % LANES)]
    roots = np.cumsum([0, *(1 + 2 * np.count_nonzero(tree.left >= 0) for tree in trees)])
    if roots[-1] >= 2**32:
        raise NotLowerable("it has too many nodes")
    nodes, values = np.zeros(roots[-1], NODE), np.zeros((roots[-1], width), precision)
    nodes["threshold"], nodes["child"] = np.inf, np.arange(len(nodes))
    starts, bits, bit_count = np.zeros(len(nodes) if other_codes else 0, np.uint32), [np.zeros(1, bool)], 1
    for tree, root in zip(trees, roots, strict=False):
        splits = np.flatnonzero(tree.left >= 0)
        order = np.concatenate([[0], np.column_stack([tree.left[splits], tree.right[splits]]).ravel()])
        _check_structure(tree, splits, order, ensemble)
        place = np.zeros(len(tree.left), np.intp)
        place[order] = root + np.arange(len(order))
        values[root : root + len(order)] = tree.values[order]
        # An infinite threshold would send the infinity that stands for a missing value the wrong way.
        nodes["threshold"][place[splits]] = tree.threshold[splits].clip(-_LARGEST, _LARGEST)
        nodes["slot"][place[splits]] = 2 * tree.feature[splits] + (tree.missing_goes_left[splits] == 0)
        nodes["child"][place[splits]] = place[tree.left[splits]]
        for node, codes in tree.categories.items():
            goes_right = np.ones(other_codes[int(tree.feature[node])] + 2, bool)
            goes_right[codes], goes_right[-1] = False, not tree.missing_goes_left[node]
            nodes["threshold"][place[node]], starts[place[node]] = np.inf, bit_count
            bits.append(goes_right)
            if (bit_count := bit_count + len(goes_right)) > _MAX_CATEGORY_BITS:
                raise NotLowerable("it has too many categorical splits")
        numeric_splits = (node for node in splits if node not in tree.categories)
        if other_codes and any(int(tree.feature[node]) in other_codes for node in numeric_splits):
            raise NotLowerable("it splits one feature both by category and by size")
    outputs = np.array([tree.output for tree in trees], np.uint32)
    flat = FlatTrees(
        nodes,
        values,
        roots[:-1].astype(np.uint32),
        outputs,
        np.array(ensemble.base),
        ensemble.divisor,
        ensemble.features,
        ensemble.limit,
        takes_missing,
    )
    if not other_codes:
        return flat
    category_bits = np.packbits(np.concatenate(bits), bitorder="little")
    return dataclasses.replace(flat, category_starts=starts, category_bits=category_bits)


def _check_structure(tree: Tree, splits: Array, order: Array, ensemble: Ensemble) -> None:
    """The kernel trusts every index. If no node has two parents and the root has none, every walk ends."""
    features = tree.feature[splits]
    has_valid_features = ((features >= 0) & (features < ensemble.features)).all()
    has_valid_outputs = 0 <= tree.output <= len(ensemble.base) - tree.values.shape[1]
    if not (has_valid_features and has_valid_outputs and order.min() >= 0 and np.bincount(order).max() == 1):
        raise NotLowerable("one of its trees is malformed")


def probe_rows(ensemble: Ensemble) -> tuple[Array, Array]:
    """Return rows that each reach a split with a value on or beside its threshold, and copies with that one missing."""
    random = np.random.default_rng(0)
    trees = [ensemble.trees[index] for index in random.permutation(len(ensemble.trees))[:_PROBED_TREES]]
    rows = np.zeros((_PROBES, ensemble.features))
    for tree in trees:  # This gives each feature values on either side of its splits.
        numeric = (tree.left >= 0) & (np.abs(tree.threshold) < 1e30)
        numeric[list(tree.categories)] = False
        for nodes in random.choice(np.flatnonzero(numeric), (8, _PROBES)) if numeric.any() else ():
            rows[np.arange(_PROBES), tree.feature[nodes]] = tree.threshold[nodes] * random.uniform(0.9, 1.1, _PROBES)
        for node, codes in list(tree.categories.items())[:8]:
            chosen = random.random(_PROBES) < 0.3
            rows[chosen, tree.feature[node]] = random.choice(codes, np.count_nonzero(chosen)) if len(codes) else 0
    with_missing = rows.copy()
    for index, row in enumerate(rows):
        tree = trees[index % len(trees)]
        if not (path := _path(tree, row)):
            continue
        node = path[random.integers(len(path))]
        if node not in tree.categories and abs(threshold := tree.threshold[node]) < 1e30:
            row[tree.feature[node]] = np.nextafter(threshold, (-np.inf, threshold, np.inf)[random.integers(3)])
        with_missing[index, tree.feature[node]] = np.nan
    return rows, with_missing


def _path(tree: Tree, row: Array) -> list[int]:
    """Return the splits that a row with no missing value passes."""
    path, node = [], 0
    while tree.left[node] >= 0:
        path.append(node)
        value = row[tree.feature[node]]
        goes_left = value in tree.categories[node] if node in tree.categories else value <= tree.threshold[node]
        node = int(tree.left[node] if goes_left else tree.right[node])
    return path
