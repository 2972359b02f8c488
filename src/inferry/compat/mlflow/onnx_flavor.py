"""An ONNX graph that also gives a classifier's scores by class, as MLflow's responses have them."""

import json
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from inferry.compat.mlflow.metadata import BY_CLASS
from inferry.core.settings import ModelSpec
from inferry.core.signature import Field
from inferry.core.tensors import RawTensor
from inferry.runtimes.base import Outputs
from inferry.runtimes.onnx import OnnxRuntime


class OnnxFlavor(OnnxRuntime):
    """Adds an optional output of JSON objects beside each output that is a sequence of maps."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._graph_outputs = {name + BY_CLASS: name for name in sorted(self._scores)}
        main = self.description.main
        added = (Field(name, "json", "BYTES", (-1,), optional=True) for name in self._graph_outputs)
        main = replace(main, outputs=(*main.outputs, *added))
        self.description = replace(self.description, signatures={main.name: main})

    def _run_graph(self, feeds: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
        results = super()._run_graph(feeds, [self._graph_outputs.get(name, name) for name in outputs])
        return [
            np.array([json.dumps(scores) for scores in result], object) if name in self._graph_outputs else result
            for name, result in zip(outputs, results, strict=True)
        ]

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        results = super().run(method, inputs, options, outputs, rows)
        for name in self._graph_outputs.keys() & results.keys():
            cast(RawTensor, results[name]).content = "json"
        return results
