"""Serves a classifying booster as the servers do that call `Booster.predict`, which gives scores instead of labels."""

from collections.abc import Sequence
from typing import Any, cast

from msgspec.structs import replace

from inferry.core.settings import ModelSpec
from inferry.core.signature import Field
from inferry.core.tensors import RawTensor, to_array
from inferry.core.values import from_array
from inferry.runtimes.base import Outputs
from inferry.runtimes.tabular import lightgbm, xgboost
from inferry.runtimes.tabular.runtime import TabularRuntime


def serve(spec: ModelSpec, estimator: Any) -> TabularRuntime:
    """Return a runtime whose `predict` is that of the booster inside an adapter. Any other estimator is unchanged."""
    classifies = isinstance(estimator, xgboost.BoosterClassifier | lightgbm.BoosterClassifier)
    return (_RawBoosterRuntime if classifies else TabularRuntime)(spec, estimator)


class _RawBoosterRuntime(TabularRuntime):
    """Derives `predict` from the classifier's own outputs, so that it too runs on the fast path."""

    def __init__(self, spec: ModelSpec, estimator: Any) -> None:
        super().__init__(spec, estimator)
        is_xgboost = isinstance(estimator, xgboost.BoosterClassifier)
        self._source = "predict" if is_xgboost and estimator.objective == "multi:softmax" else "predict_proba"
        if is_xgboost:
            self._is_binary = estimator.objective.startswith("binary:") and estimator.classes_ is not None
        else:
            self._is_binary = estimator.booster_.num_model_per_iteration() == 1
        self._datatype = "FP32" if is_xgboost else "FP64"
        main = self.description.main
        source = self._outputs[self._source]
        shape, labels = ((-1,), ()) if self._is_binary else (source.shape, source.labels)
        outputs = (Field("predict", "tensor", self._datatype, shape, labels=labels), *main.outputs[1:])
        self.description = replace(self.description, signatures={main.name: replace(main, outputs=outputs)})

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        needed = dict.fromkeys(self._source if name == "predict" else name for name in outputs)
        results = cast(dict[str, RawTensor], super().run(method, inputs, options, list(needed), rows))
        if "predict" in outputs:
            scores = to_array(results[self._source])
            results["predict"] = from_array(scores[:, 1] if self._is_binary else scores, self._datatype)
        return results
