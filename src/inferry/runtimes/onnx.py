"""ONNX graphs, run by ONNX Runtime under their own tensor names."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, LoadError, show
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import Array, BadValue, RawTensor, datatype_of, elements, to_array
from inferry.core.values import from_array, from_json_values, to_texts
from inferry.runtimes.base import Outputs, Runtime, require, require_free_first_axis
from inferry.runtimes.onnx_session import create_session

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
#: The names that the exporters of scikit-learn, XGBoost and LightGBM give to a classifier's predicted label.
_LABEL_OUTPUTS = ("label", "output_label")
_TENSOR_TYPE = re.compile(r"(?:optional\()?tensor\((?P<element>\w+)\)+")
#: scikit-learn's exporter gives class probabilities as a sequence with one map for each row.
_SCORES_TYPE = re.compile(r"(?:optional\()?seq\(map\(\w+,tensor\((?:float|double)\)+")
_SEQUENCE_TYPE = re.compile(r"(?:optional\()?seq\(tensor\((?P<element>\w+)\)+")

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_Float32 = Annotated[float, msgspec.Meta(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
#: These are the only types of map that ONNX Runtime's Python API can pass to a graph.
_MAP_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "map(string,tensor(float))": msgspec.json.Decoder(dict[str, _Float32]),
    "map(int64,tensor(float))": msgspec.json.Decoder(dict[_Int64, _Float32]),
}
_MAP_SCHEMA = {"type": "object", "additionalProperties": {"type": "number"}, "minProperties": 1, "examples": [{"0": 1}]}


def load(spec: ModelSpec) -> "OnnxRuntime":
    return OnnxRuntime(spec)


class OnnxRuntime(Runtime):
    """Serves an ONNX graph through one ONNX Runtime session."""

    def __init__(self, spec: ModelSpec) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        self._session = session = create_session(onnxruntime, spec)
        self._invalid_argument = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
        #: The type of each input that is a map. A map holds one row, so such a graph runs once for each row.
        self._maps = {node.name: node.type for node in session.get_inputs() if node.type in _MAP_DECODERS}
        self._scores = {node.name for node in session.get_outputs() if _SCORES_TYPE.fullmatch(node.type)}
        self._sequences = {node.name for node in session.get_outputs() if _SEQUENCE_TYPE.fullmatch(node.type)}
        inputs = [_input_field(node) for node in session.get_inputs()]
        outputs = [_output_field(node) for node in session.get_outputs()]
        if self._maps:
            inputs, outputs = [_with_rows(field) for field in inputs], [_with_rows(field) for field in outputs]
        # A graph does not say whether its rows are independent, so only the settings can.
        batch_size = spec.settings.max_batch_size or 0
        if batch_size:
            require_free_first_axis([*inputs, *outputs])
        # A default of a type that no tensor can carry cannot be overridden, but the graph still runs with it.
        defaults = [field for node in session.get_overridable_initializers() if (field := _tensor_field(node))]
        self._defaults = {field.name for field in defaults}
        inputs += [replace(field, optional=True, unbatched=True) for field in defaults]
        description = session.get_modelmeta().description
        signature = Signature("predict", tuple(inputs), tuple(outputs), (), batch_size, description=description)
        self.description = Description("onnx", {"predict": signature})
        if any(field.datatype == "BYTES" for field in inputs):
            self.checks = {"predict": self._check}

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        feeds = {name: self._feed(name, tensor) for name, tensor in inputs.items()}
        if self._maps:
            return self._run_by_row(feeds, outputs)
        try:
            results = self._run_once(feeds, outputs)
        except InvalidInput:
            raise
        except Exception:
            self._reject_unequal_axes(inputs)
            raise
        return {
            name: replace(from_json_values([result]), shape=()) if name in self._sequences else from_array(result)
            for name, result in results.items()
        }

    def _check(self, inputs: Mapping[str, RawTensor]) -> None:
        """Validate one request's text and maps before they join a batch."""
        for name, tensor in inputs.items():
            if tensor.datatype == "BYTES":
                self._feed(name, tensor)
        if self._maps:
            rows = inputs[first := next(iter(self._maps))].shape[0]
            if not rows:
                raise InvalidInput(f"input {show(first)}: expected at least one row, got none")
            for name, tensor in inputs.items():
                if name not in self._defaults and tensor.shape[:1] != (rows,):
                    got = f"shape {list(tensor.shape)}"
                    raise InvalidInput(f"input {show(name)}: expected {rows} rows, as in {show(first)}, got {got}")

    def _feed(self, name: str, tensor: RawTensor) -> Any:
        """Convert an input to an array, or to a list with one map for each row."""
        try:
            if name in self._maps:
                return [_read_map(text, self._maps[name], row) for row, text in enumerate(tensor.data)]
            return elements(to_texts(tensor), tensor.shape) if tensor.datatype == "BYTES" else to_array(tensor)
        except BadValue as error:
            raise InvalidInput(f"input {show(name)}: {error}") from None

    def _run_graph(self, feeds: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
        try:
            return list(self._session.run(list(outputs), feeds))
        except self._invalid_argument as error:
            raise InvalidInput(f"the graph refused its inputs: {error}") from None

    def _run_once(self, feeds: dict[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        results = self._run_graph(feeds, outputs)
        return {
            name: _stack_maps(result) if name in self._scores else result
            for name, result in zip(outputs, results, strict=True)
            if result is not None
        }

    def _run_by_row(self, feeds: dict[str, Any], outputs: Sequence[str]) -> Outputs:
        scalars = {node.name for node in self._session.get_inputs() if not node.shape}
        columns: dict[str, list[Any]] = {}
        for row in range(len(feeds[next(iter(self._maps))])):
            row_feeds = dict(feeds)
            for name in feeds.keys() - self._defaults:
                value = feeds[name]
                if name in self._maps:
                    row_feeds[name] = value[row]
                else:
                    row_feeds[name] = value[row, ...] if name in scalars and value.ndim == 1 else value[row : row + 1]
            for name, result in self._run_once(row_feeds, outputs).items():
                columns.setdefault(name, []).append(result)
        return {
            name: from_json_values(results) if name in self._sequences else from_array(_join_rows(results))
            for name, results in columns.items()
        }

    def _reject_unequal_axes(self, inputs: dict[str, RawTensor]) -> None:
        """Call this only after the graph has failed, since exporters reuse one name for axes of different sizes."""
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


def _input_field(node: Any) -> Field:
    if node.type in _MAP_DECODERS:
        return Field(node.name, "json", "BYTES", (-1,), schema=_MAP_SCHEMA)
    if node.type.startswith("map("):
        raise LoadError(
            f"input {node.name!r} is a {node.type}, but ONNX Runtime takes only maps of float from Python; "
            "export the model with FloatTensorType as the type of the map's values"
        )
    if (field := _tensor_field(node)) is None:
        raise LoadError(f"input {node.name!r} is a {node.type}, which no tensor can carry")
    return replace(field, optional=node.type.startswith("optional("))


def _output_field(node: Any) -> Field:
    if _SCORES_TYPE.fullmatch(node.type):
        return Field(node.name, "tensor", "FP32", (-1, -1))
    if (match := _SEQUENCE_TYPE.fullmatch(node.type)) and _datatype(match["element"]):
        # The tensors may differ in shape, and they are not rows, so the sequence is one JSON value with no axes.
        return Field(node.name, "tensor", "BYTES", (), description="A sequence of tensors, as one JSON list.")
    if (field := _tensor_field(node)) is None:
        raise LoadError(f"output {node.name!r} is a {node.type}, which no tensor can carry")
    return replace(field, holds="label" if node.name in _LABEL_OUTPUTS else "")


def _tensor_field(node: Any) -> Field | None:
    match = _TENSOR_TYPE.fullmatch(node.type)
    if not match or (datatype := _datatype(match["element"])) is None:
        return None
    # ONNX Runtime gives no axes both for a scalar and for a tensor of unknown rank.
    shape = tuple(size if isinstance(size, int) else -1 for size in node.shape) or None
    return Field(node.name, "tensor", datatype, shape)


def _datatype(element: str) -> str | None:
    name = _NUMPY_NAMES.get(element, element)
    if name not in np.sctypeDict or name == "bfloat16":
        return None
    try:
        return datatype_of(np.dtype(name))
    except BadValue:
        return None


def _with_rows(field: Field) -> Field:
    """Give a field of a graph that runs once for each row a first axis of any size."""
    if field.shape is None:
        return field
    if not field.shape:
        return replace(field, kind="json", shape=(-1,))
    # The size of a longer first axis may depend on the row, so only the results can tell the shape.
    return replace(field, shape=(-1, *field.shape[1:]) if field.shape[0] in (1, -1) else None)


def _join_rows(results: list[Array]) -> Array:
    """Join the results of single rows, adding an axis for the rows unless the graph has given one."""
    has_row_axis = all(result.shape[:1] == (1,) for result in results)
    return np.concatenate(results) if has_row_axis else np.stack(results)


def _read_map(text: bytes, map_type: str, row: int) -> Any:
    try:
        values = _MAP_DECODERS[map_type].decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        values = None
    if not values:  # ONNX Runtime cannot take an empty map.
        is_named = map_type.startswith("map(string")
        keys = "" if is_named else " under whole numbers as keys"
        advice = '; write a category as DictVectorizer names it, such as {"city=Bern": 1}' if is_named else ""
        got = show(text.decode(errors="replace"))
        raise BadValue(f"row {row}: expected a JSON object of one or more FP32 numbers{keys}, got {got}{advice}")
    return values


def _stack_maps(rows: list[dict[Any, float]]) -> Any:
    """Return a matrix with a column for each class. The labels are sorted, as they are in scikit-learn."""
    labels = sorted(rows[0]) if rows else []
    return np.array([[row[label] for label in labels] for row in rows], np.float32).reshape(len(rows), len(labels))
