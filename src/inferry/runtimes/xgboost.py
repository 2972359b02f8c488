"""XGBoost boosters, from the files that `save_model` writes."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, LoadError
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array
from inferry.core.text import decode
from inferry.runtimes.acceleration import Trees, accelerated
from inferry.runtimes.base import require
from inferry.runtimes.tabular import BoosterRuntime, Column, booster_outputs, classify


def load(spec: ModelSpec) -> "XGBoostRuntime":
    return XGBoostRuntime(spec)


class XGBoostRuntime(BoosterRuntime):
    def __init__(self, spec: ModelSpec, booster: Any = None) -> None:
        self._xgboost = require("xgboost", "tabular")
        if booster is None:
            booster = self._read(Path(spec.file))
        self._booster = booster
        booster.set_param({"nthread": spec.settings.threads or 0})
        learner = json.loads(booster.save_config())["learner"]
        sizes = learner["learner_model_param"]
        self._objective = learner["objective"]["name"]
        self._linear = learner["gradient_booster"]["name"] == "gblinear"
        targets = int(sizes["num_target"])
        # An estimator's file says which kind saved it. Of a plain Booster, only the objective tells.
        saved_by = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        classifies = saved_by == "classifier" if saved_by else self._objective == "binary:logistic"
        binary = classifies and not int(sizes["num_class"])
        self._classes = 2 if binary else int(sizes["num_class"])
        self._multilabel = binary and targets > 1
        # XGBClassifier and XGBRegressor stop at their best round; a plain Booster uses all its trees.
        best = booster.attr("best_iteration") if booster.attr("scikit_learn") else None
        self._rounds = (0, 0 if best is None else int(best) + 1)
        outputs = booster_outputs(self._classes, targets, "FP32")
        if self._multilabel:
            outputs = [replace(field, shape=(-1, targets), holds="") for field in outputs]
        self._describe(spec, columns_of(booster), booster.num_features(), outputs)
        if not (self._linear or self._multilabel):
            convert, classes = (
                to_treelite(booster, self._rounds[1]),
                np.arange(self._classes) if self._classes else None,
            )
            self._engine = accelerated(Trees("XGBoost", self._on_booster, convert, np.float32, classes), spec)

    def _read(self, path: Path) -> Any:
        raw = path.read_bytes()
        try:
            # XGBoost reads JSON only as it writes it: with no mark or space at the start, and no \u escapes.
            if not raw.startswith((b"{L", b'{"')) or (raw.startswith(b'{"') and b"\\u" in raw):
                raw = json.dumps(json.loads(decode(raw)), ensure_ascii=False).encode()
            return self._xgboost.Booster(model_file=bytearray(raw))
        except ValueError as error:  # After its first line comes a native stack trace.
            raise LoadError(f"XGBoost cannot read {path.name}: {str(error).partition(chr(10))[0]}") from None

    def _on_booster(self, matrix: Array, outputs: Sequence[str]) -> Mapping[str, Any]:
        if matrix.dtype.kind == "f" and np.isinf(matrix).any():
            raise InvalidInput("expected finite numbers or missing values, got infinity")
        margin = self._objective == "multi:softmax"
        if self._linear:
            scores = self._booster.predict(self._xgboost.DMatrix(matrix), output_margin=margin, validate_features=False)
        else:
            kind = "margin" if margin else "value"
            scores = self._booster.inplace_predict(
                matrix, iteration_range=self._rounds, predict_type=kind, validate_features=False
            )
        if self._multilabel:
            return {"predict": (scores > 0.5).astype(np.int64), "predict_proba": scores}
        if margin:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return classify(scores) if self._classes else {"predict": scores}


def to_treelite(booster: Any, rounds: int) -> Callable[[Any], Any]:
    """Of its first `rounds`, or with 0, of all."""
    return lambda treelite: _with_base_first(treelite.frontend.from_xgboost(booster[:rounds] if rounds else booster))


def _with_base_first(model: Any) -> Any:
    """Moves the base scores into the first trees' leaves, so that the sums round as XGBoost's own do.

    Treelite adds them last. Where the trees nearly cancel the base, that changes an answer's fifth digit.
    """
    header = model.get_header_accessor()
    base, targets, classes = (header.get_field(name) for name in ("base_scores", "target_id", "class_id"))
    if min(targets[0], classes[0]) < 0:  # Each leaf holds every output.
        shifts = {0: ("leaf_vector", base)}
    else:
        outputs, firsts = np.unique(targets * header.get_field("num_class").max() + classes, return_index=True)
        shifts = {int(first): ("leaf_value", base[[output]]) for output, first in zip(outputs, firsts, strict=True)}
    changes = [(header, "base_scores", np.zeros_like(base))]
    for index, (field, shift) in shifts.items():
        leaves = (tree := model.get_tree_accessor(index)).get_field(field)
        changes.append((tree, field, (leaves.reshape(-1, len(shift)) + shift.astype(leaves.dtype)).ravel()))
    for accessor, field, values in changes:
        accessor.set_field(field, values)
    return model.deserialize_bytes(model.serialize_bytes())  # `set_field` only borrows the arrays. This copy owns them.


def columns_of(booster: Any) -> list[Column]:
    """A categorical column whose categories the file does not hold takes their codes, as numbers."""
    columns = [Column(name) for name in booster.feature_names or ()]
    if not columns or "c" not in (booster.feature_types or ()):
        return columns
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    for index, stored in enumerate(trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())):
        name, values = columns[index].name, stored["values"]
        if stored.get("offsets"):
            text = bytes(value % 256 for value in values)
            try:
                values = [text[start:stop].decode() for start, stop in pairwise(stored["offsets"])]
            except UnicodeDecodeError:
                raise LoadError(
                    f"XGBoost cut the categories of column {name!r} short when it stored them, as it does with "
                    "text outside ASCII; encode that column in a scikit-learn pipeline"
                ) from None
        if values:
            columns[index] = Column.categorical(name, values, closed=True)
    return columns
