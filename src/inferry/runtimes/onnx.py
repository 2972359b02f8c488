"""ONNX graphs, run by ONNX Runtime under their own tensor names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, LoadError, show
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import BadValue, RawTensor, datatype_of, elements, to_array
from inferry.core.values import from_array, to_texts
from inferry.runtimes.base import Outputs, Runtime, require, require_free_first_axis
from inferry.runtimes.devices import device_of

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "mps": "CoreMLExecutionProvider"}
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
#: What the exporters of scikit-learn, XGBoost and LightGBM call a classifier's choice.
_LABELS = ("label", "output_label")
#: A tensor, or the list of maps in which scikit-learn's exporter gives class probabilities.
_TYPE = re.compile(r"(?P<optional>optional\()?(?P<maps>seq\(map\(\w+,)?tensor\((?P<element>\w+)\)+")


def load(spec: ModelSpec) -> "OnnxRuntime":
    return OnnxRuntime(spec)


class OnnxRuntime(Runtime):
    def __init__(self, spec: ModelSpec) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = spec.settings.threads or 0
        options.log_severity_level = 4  # Errors arrive as exceptions, and are reported once.
        self._session = _session(onnxruntime, spec.file, options, device_of(spec))
        self._refusal = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
        inputs = [_field(node, "input") for node in self._session.get_inputs()]
        outputs = [_field(node, "output") for node in self._session.get_outputs()]
        # A graph does not say whether its rows are independent, so only the settings can.
        batch_size = spec.settings.max_batch_size or 0
        if batch_size:
            require_free_first_axis([*inputs, *outputs])
        outputs = [replace(field, optional=False, holds="label" if field.name in _LABELS else "") for field in outputs]
        about = self._session.get_modelmeta().description
        signature = Signature("predict", tuple(inputs), tuple(outputs), (), batch_size, description=about)
        self.description = Description("onnx", {"predict": signature})
        if any(field.datatype == "BYTES" for field in inputs):
            self.checks = {"predict": _check_text}

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        feeds = {
            name: elements(to_texts(tensor), tensor.shape) if tensor.datatype == "BYTES" else to_array(tensor)
            for name, tensor in inputs.items()
        }
        try:
            results = self._session.run(list(outputs), feeds)
        except self._refusal as error:
            raise InvalidInput(f"the graph refused its inputs: {error}") from None
        except Exception:
            self._blame_unequal_axes(inputs)
            raise
        return {
            name: from_array(_stack_maps(result) if isinstance(result, list) else result)
            for name, result in zip(outputs, results, strict=True)
            if result is not None
        }

    def _blame_unequal_axes(self, inputs: dict[str, RawTensor]) -> None:
        """Exporters reuse axis names loosely, so unequal sizes count only once the graph has failed."""
        seen: dict[str, tuple[str, int]] = {}
        for node in self._session.get_inputs():
            for axis, size in zip(node.shape, inputs[node.name].shape if node.name in inputs else (), strict=False):
                if isinstance(axis, str):
                    other, expected = seen.setdefault(axis, (node.name, size))
                    if size != expected:
                        raise InvalidInput(
                            f"input {show(node.name)}: expected {expected} along axis {show(axis)}, "
                            f"as in {show(other)}, got {size}"
                        ) from None


def _session(onnxruntime: Any, file: str, options: Any, device: str) -> Any:
    kind, _, index = device.partition(":")
    provider = _PROVIDERS[kind]
    if provider in onnxruntime.get_available_providers():
        session = onnxruntime.InferenceSession(file, options, [(provider, {"device_id": index} if index else {})])
        if provider in session.get_providers():  # Where a GPU's libraries fail to load, it falls back to the CPU.
            return session
    advice = "; it needs onnxruntime-gpu in place of onnxruntime, and CUDA's libraries" * (kind == "cuda")
    raise LoadError(f"device is {device!r}, but ONNX Runtime has no working {provider}{advice}")


def _check_text(inputs: Mapping[str, RawTensor]) -> None:
    for name, tensor in inputs.items():
        try:
            if tensor.datatype == "BYTES":
                to_texts(tensor)
        except BadValue as error:
            raise InvalidInput(f"input {show(name)}: {error}") from None


def _field(node: Any, role: str) -> Field:
    match = _TYPE.fullmatch(node.type)
    element = _NUMPY_NAMES.get(match["element"], match["element"]) if match else ""
    if not match or element not in np.sctypeDict or element == "bfloat16" or (match["maps"] and role == "input"):
        raise LoadError(f"{role} {node.name!r} is a {node.type}, which no tensor can carry")
    # ONNX Runtime gives no axes both for a scalar and for a tensor of unknown rank.
    shape = tuple(size if isinstance(size, int) else -1 for size in node.shape) or None
    datatype = datatype_of(np.dtype(element))
    return Field(node.name, "tensor", datatype, (-1, -1) if match["maps"] else shape, bool(match["optional"]))


def _stack_maps(rows: list[dict[Any, float]]) -> Any:
    """One column a class, in the order of the sorted labels, which is scikit-learn's order."""
    labels = sorted(rows[0]) if rows else []
    return np.array([[row[label] for label in labels] for row in rows], np.float32).reshape(len(rows), len(labels))
