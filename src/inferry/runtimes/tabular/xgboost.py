"""Reads XGBoost's native files, and what a booster records about its columns."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.core.errors import LoadError, show
from inferry.core.settings import DeclaredColumn
from inferry.core.tensors import Array
from inferry.core.text import decode
from inferry.runtimes.base import require
from inferry.runtimes.tabular.estimators import library_of
from inferry.runtimes.tabular.releases import SavedBy

#: The release that wrote a model, in JSON and in UBJSON.
_JSON_RELEASE = re.compile(rb'"version"\s*:\s*\[\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)')
_BINARY_RELEASE = re.compile(rb"\x07version\[#L\0{7}\x03[iU](.)[iU](.)[iU](.)", re.DOTALL)


class BoosterRegressor:
    """A `Booster` with the methods and attributes of `XGBRegressor`, which needs scikit-learn."""

    missing = np.nan

    def __init__(self, booster: Any, learner: Mapping[str, Any]) -> None:
        self._booster = booster
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        self.objective: str = learner["objective"]["name"]
        self.n_features_in_: int = booster.num_features()

    def get_booster(self) -> Any:
        return self._booster

    def predict(self, table: Any) -> Array:
        return self._scores(table, margin=False)

    def _scores(self, table: Any, *, margin: bool) -> Array:
        if self._is_linear:
            matrix = require("xgboost", "xgboost").DMatrix(table, enable_categorical=True)
            return np.asarray(self._booster.predict(matrix, output_margin=margin, validate_features=False))
        options = {"predict_type": "margin" if margin else "value", "iteration_range": (0, rounds_of(self))}
        return np.asarray(self._booster.inplace_predict(table, **options, validate_features=False))


class BoosterClassifier(BoosterRegressor):
    """A `Booster` with the methods of `XGBClassifier`. A booster stores no labels, so each class is its index."""

    def __init__(self, booster: Any, learner: Mapping[str, Any]) -> None:
        super().__init__(booster, learner)
        sizes = learner["learner_model_param"]
        self._is_multilabel = int(sizes["num_target"]) > 1
        self.classes_ = None if self._is_multilabel else np.arange(int(sizes["num_class"]) or 2)

    def predict(self, table: Any) -> Array:
        probabilities = self.predict_proba(table)
        return (probabilities > 0.5).astype(np.int64) if self._is_multilabel else probabilities.argmax(axis=1)

    def predict_proba(self, table: Any) -> Array:
        scores = self._scores(table, margin=self.objective == "multi:softmax")
        if self.objective == "multi:softmax":
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores


def read(path: Path) -> Any:
    """Return the `Booster` in a file that `save_model` wrote."""
    xgboost = require("xgboost", "xgboost")
    raw = path.read_bytes()
    try:
        # XGBoost reads JSON only as it writes it: with no byte-order mark or leading space, and no \u escapes.
        if not raw.startswith((b"{L", b'{"')) or (raw.startswith(b'{"') and b"\\u" in raw):
            raw = json.dumps(json.loads(decode(raw)), ensure_ascii=False).encode()
    except ValueError as error:
        advice = "If XGBoost's old binary format wrote it, save it as .json or .ubj with the release that trained it"
        raise LoadError(f"XGBoost cannot read {path.name}: it is neither JSON nor UBJSON ({error}). {advice}") from None
    try:
        booster = xgboost.Booster(model_file=bytearray(raw))
    except ValueError as error:  # A native stack trace follows the first line of the message.
        raise LoadError(f"XGBoost cannot read {path.name}: {str(error).partition(chr(10))[0]}") from None
    SavedBy("xgboost", release_in(raw)).require_compatible(path, ["Booster"])
    return booster


def release_in(raw: bytes | bytearray) -> str:
    """Return the release that serialised a model. A loaded booster reports only the installed release."""
    if found := _BINARY_RELEASE.search(raw):
        return ".".join(str(ord(part)) for part in found.groups())
    return b".".join(found.groups()).decode() if (found := _JSON_RELEASE.search(raw)) else "1.5 or older"


def as_estimator(booster: Any) -> BoosterRegressor:
    learner = json.loads(booster.save_config())["learner"]
    # An estimator's file says which kind of estimator saved it. For a plain Booster, the objective decides.
    saved_by = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    classifies = saved_by == "classifier" if saved_by else learner["objective"]["name"] == "binary:logistic"
    if classifies or int(learner["learner_model_param"]["num_class"]):
        return BoosterClassifier(booster, learner)
    return BoosterRegressor(booster, learner)


def is_model(step: object) -> bool:
    return isinstance(step, BoosterRegressor) or (library_of(step) == "xgboost" and hasattr(step, "get_booster"))


def rounds_of(step: Any) -> int:
    """Return how many boosting rounds to use, or 0 for all. Unlike a plain Booster, an estimator stops at its best."""
    booster = step.get_booster()
    is_estimator = library_of(step) == "xgboost" or booster.attr("scikit_learn")
    best = booster.attr("best_iteration") if is_estimator else None
    return 0 if best is None else int(best) + 1


def names_of(step: Any) -> Sequence[str]:
    return step.get_booster().feature_names or ()


def categories_of(
    step: Any, names: Mapping[int, str], declared: Mapping[str, DeclaredColumn]
) -> dict[int, Sequence[Any]]:
    """Return, by position, the categories of the columns in `names` that had pandas' `category` dtype in training."""
    booster = step.get_booster()
    positions = [index for index, kind in enumerate(booster.feature_types or ()) if kind == "c" and index in names]
    if not positions or not booster.feature_names:  # A booster with no names was fitted on an array of codes.
        return {}
    stored = _stored_categories(booster)
    found = {}
    for index in positions:
        name, entry = names[index], declared.get(names[index])
        listed = None if isinstance(entry, str) else entry
        if index < len(stored) and stored[index]["values"]:
            found[index] = _decode_categories(stored[index], name, listed)
        elif listed is not None:
            found[index] = listed
        elif entry != "int":
            raise LoadError(
                f"the file does not hold the categories of column {show(name)}, as XGBoost's files before 3.1 do not. "
                f"List them under [columns] in inferry.toml in the order of training's dtype.categories, or write "
                f'{json.dumps(name, ensure_ascii=False)} = "int" there if clients send the codes'
            )
    return found


def learner_of(booster: Any) -> Any:
    """Return the model as XGBoost's JSON describes it. That JSON may hold NaN, which stricter parsers reject."""
    return json.loads(booster.save_raw("json"))["learner"]


def _stored_categories(booster: Any) -> list[dict[str, Any]]:
    trees = learner_of(booster)["gradient_booster"]
    return list(trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ()))


def _decode_categories(stored: Mapping[str, Any], name: str, listed: Sequence[Any] | None) -> Sequence[Any]:
    """XGBoost 3.1 and 3.2 count a text's characters but store its bytes, and so garble text outside ASCII."""
    if not stored.get("offsets"):
        return list(stored["values"])
    text = bytes(value % 256 for value in stored["values"])
    if text.isascii():
        return [text[start:stop].decode() for start, stop in itertools.pairwise(stored["offsets"])]
    for order in () if listed is None else (list(map(str, listed)), sorted(map(str, listed))):
        lengths = [list(itertools.accumulate(map(len, each), initial=0)) for each in (order, map(str.encode, order))]
        if stored["offsets"] in lengths and "".join(order).encode().startswith(text):
            return order
    problem = "are not those of training" if listed else "are needed"
    raise LoadError(
        f"XGBoost does not store categories outside ASCII whole, so those of column {show(name)} under [columns] in "
        f"inferry.toml {problem}. List all {len(stored['offsets']) - 1} in the order of training's dtype.categories"
    )
