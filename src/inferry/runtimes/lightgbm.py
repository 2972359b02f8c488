"""LightGBM boosters, from the files that `save_model` writes."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array
from inferry.core.text import decode
from inferry.runtimes.acceleration import Trees, accelerated
from inferry.runtimes.base import require
from inferry.runtimes.tabular import BoosterRuntime, Column, booster_outputs, classify

_ZERO_IS_MISSING = 1


def load(spec: ModelSpec) -> "LightGBMRuntime":
    return LightGBMRuntime(spec)


class LightGBMRuntime(BoosterRuntime):
    def __init__(self, spec: ModelSpec, booster: Any = None) -> None:
        if booster is None:
            # Read as text: LightGBM finds its trees by byte offsets, which Windows line ends would shift.
            text = decode(Path(spec.file).read_bytes()).strip() + "\n"
            if "\nend of trees" not in text:
                raise LoadError("the file is cut short, or is not one that LightGBM's save_model wrote")
            booster = require("lightgbm", "tabular").Booster(model_str=text)
        self._booster = booster
        self._threads = spec.settings.threads or 0
        objective = booster.dump_model(num_iteration=1).get("objective", "").partition(" ")[0]
        width = booster.num_model_per_iteration()
        self._classes = 2 if objective == "binary" else width if objective.startswith("multiclass") else 0
        outputs = booster_outputs(self._classes, width, "FP64")
        self._describe(spec, columns_of(booster), booster.num_feature(), outputs, underscored=True)
        classes = np.arange(self._classes) if self._classes else None
        self._engine = accelerated(Trees("LightGBM", self._on_booster, to_treelite(booster), np.float64, classes), spec)

    def _on_booster(self, matrix: Array, outputs: Sequence[str]) -> Mapping[str, Any]:
        scores = self._booster.predict(matrix, num_threads=self._threads)
        return classify(scores) if self._classes else {"predict": scores}


def to_treelite(booster: Any) -> Callable[[Any], Any]:
    def convert(treelite: Any) -> Any:
        # Treelite has no such kind of split, and there may be too few of them for a probe to meet one.
        kinds = " ".join(re.findall(r"^decision_type=(.*)", booster.model_to_string(), re.MULTILINE)).split()
        if any(int(kind) >> 2 & 3 == _ZERO_IS_MISSING for kind in set(kinds)):
            raise ValueError("it takes zero for a missing value")
        return treelite.frontend.from_lightgbm(booster)

    return convert


def columns_of(booster: Any) -> list[Column]:
    names = booster.feature_name()
    if names == [f"Column_{index}" for index in range(len(names))]:  # Fitted without names.
        return []
    columns = [Column(name) for name in names]
    if stored := booster.pandas_categorical:
        indices = booster.params.get("categorical_feature") or booster.params.get("categorical_column") or ()
        if len(indices) != len(stored):
            raise LoadError(
                f"the file holds the categories of {len(stored)} columns and marks {len(indices)} as categorical, "
                "so it does not say which are which; train with unordered categories, or serve it from model.py"
            )
        for index, categories in zip(sorted(map(int, indices)), stored, strict=True):
            columns[index] = Column.categorical(names[index], categories)
    return columns
