"""Runs ONNX and TorchScript models under the tensor names and shapes of their Triton configuration."""

import copy
import itertools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, cast

from msgspec.structs import replace

from inferry.compat.triton import configuration
from inferry.compat.triton.configuration import Config, Reshapes, data_type_of, datatype_of
from inferry.core.errors import LoadError, ModelError, show, suggest
from inferry.core.settings import ModelSpec
from inferry.core.signature import Field
from inferry.core.tensors import RawTensor
from inferry.core.values import from_flat
from inferry.runtimes.base import Outputs, Runtime, require

#: Triton gives this `max_batch_size` to an ONNX model that can batch and whose configuration sets none.
_DEFAULT_BATCH_SIZE = 4


def load(spec: ModelSpec) -> Runtime:
    config = copy.deepcopy(spec.config)
    assert config is not None
    graph_spec = replace(spec, settings=replace(spec.settings, max_batch_size=None))
    load_graph = _load_onnx if spec.runtime == "onnx" else _load_torchscript
    return _ConfiguredRuntime(spec, config, load_graph(graph_spec, config))


class _ConfiguredRuntime(Runtime):
    """Wraps a graph's runtime, and applies the configuration's reshapes, ragged inputs and batch tensors."""

    def __init__(self, spec: ModelSpec, config: Config, graph: Runtime) -> None:
        self._graph, self._config, self.checks = graph, config, graph.checks
        self.description = configuration.describe(config, spec, separate=False)
        self._reshapes = Reshapes(config)
        inputs = config["input"]
        self._ragged = [each["name"] for each in inputs if each["allow_ragged_batch"] and config["max_batch_size"]]
        required = [[each["name"]] for each in inputs if not each["optional"]]
        for entry in (*config["batch_input"], *config["batch_output"]):
            if entry["source_input"] not in required:
                raise LoadError(f"the source_input of {entry['target_name']} must be one input that is not optional")
        if self._ragged or config["batch_input"]:  # Such a graph sees the request boundaries in a batch.
            unbatched = replace(self.description.main, max_batch_size=0)
            self.description = replace(self.description, signatures={"predict": unbatched})
        if self.description.main.method != "predict":
            raise LoadError("only a Python model can be decoupled")

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        shaped = self._reshapes.of_inputs(inputs)
        ragged = [name for name in self._ragged if name in shaped]
        feeds = shaped | {name: replace(shaped[name], shape=(math.prod(shaped[name].shape),)) for name in ragged}
        for entry in self._config["batch_input"]:
            feeds |= dict.fromkeys(entry["target_name"], _batch_input(entry, shaped[entry["source_input"][0]]))
        results = dict(cast(dict[str, RawTensor], self._graph.run(method, feeds, {}, outputs, rows)))
        for entry in self._config["batch_output"]:
            shape = shaped[entry["source_input"][0]].shape
            for name in results.keys() & {*entry["target_name"]}:
                if math.prod(results[name].shape) != math.prod(shape):
                    raise ModelError(
                        f"output {show(name)} has not as many elements as the input that it is scattered like"
                    )
                results[name] = replace(results[name], shape=shape)
        return self._reshapes.of_outputs(results)


def _batch_input(entry: Config, source: RawTensor) -> RawTensor:
    """Return the tensor of a `batch_input` entry, for a batch of one request."""
    count, rows, item = math.prod(source.shape), source.shape[0], list(source.shape[1:])
    datatype = datatype_of(entry["data_type"])
    if entry["kind"] == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
        return configuration.zeros(datatype, (count,))
    if entry["kind"].startswith("BATCH_ITEM_SHAPE"):
        shape = (rows * len(item),) if entry["kind"].endswith("FLATTEN") else (rows, len(item))
        return from_flat(item * rows, datatype, shape)
    values = [0, count] if entry["kind"].endswith("WITH_ZERO") else [count]
    return from_flat(values, datatype, (len(values),))


def _internal_tensors(config: Config) -> tuple[list[str], list[str]]:
    """Return the names of the inputs and outputs that pass between server and graph, which clients never see."""
    sequences = config.get("sequence_batching", {"control_input": (), "state": ()})
    inputs = [each["name"] for each in sequences["control_input"]] + [each["input_name"] for each in sequences["state"]]
    inputs += itertools.chain.from_iterable(each["target_name"] for each in config["batch_input"])
    return inputs, [each["output_name"] for each in sequences["state"]]


def _load_onnx(spec: ModelSpec, config: Config) -> Runtime:
    from inferry.runtimes.onnx import OnnxRuntime

    wants_gpu = "cuda" in str(spec.settings.device)
    if wants_gpu and "CUDAExecutionProvider" not in require("onnxruntime", "onnx").get_available_providers():
        warnings.warn(f"{spec.name} runs on the CPU: a GPU needs onnxruntime-gpu in place of onnxruntime", stacklevel=1)
        spec = replace(spec, settings=replace(spec.settings, device="cpu"))
    graph = OnnxRuntime(spec)
    signature = graph.description.main
    roles = {"input": signature.inputs, "output": signature.outputs}
    hidden = dict(zip(roles, _internal_tensors(config), strict=True))
    if spec.auto_complete:
        # As in Triton, an input that has a default is served only if the configuration lists it.
        listed = {each["name"] for each in config["input"]}
        unlisted = [field.name for field in signature.inputs if field.unbatched and field.name not in listed]
        omitted = {"input": hidden["input"] + unlisted, "output": hidden["output"]}
        served = {role: [field for field in roles[role] if field.name not in omitted[role]] for role in roles}
        _auto_complete(config, served)
    for role, fields in roles.items():
        _validate_against_graph(config, role, {field.name: field for field in fields}, hidden[role])
    return graph


def _auto_complete(config: Config, roles: dict[str, list[Field]]) -> None:
    shapes = {(role, field.name): field.shape or () for role, fields in roles.items() for field in fields}
    declared = [
        (len(each.get("reshape", {"shape": each["dims"]})["shape"]), shapes.get((role, each["name"])))
        for role in roles
        for each in config[role]
        if each["dims"]
    ]
    can_batch = all(shape[:1] == (-1,) for shape in shapes.values())
    omits_batch_axis = all(shape is not None and rank < len(shape) for rank, shape in declared)
    if not config["max_batch_size"] and can_batch and omits_batch_axis:
        config["max_batch_size"] = _DEFAULT_BATCH_SIZE
    if config["max_batch_size"] > 1 and not configuration.has_scheduler(config):
        config["dynamic_batching"] = configuration.new_dynamic_batching(config["max_batch_size"])
    for role, fields in roles.items():
        entries = {each["name"]: each for each in config[role]}
        for field in fields:
            dims = list((field.shape or ())[config["max_batch_size"] > 0 :])
            data_type = data_type_of(field.datatype or "")
            inferred = configuration.new_tensor(role, field.name, data_type, dims or [1], optional=field.optional)
            if not dims and config["max_batch_size"]:
                inferred["reshape"] = {"shape": []}
            if field.name not in entries:
                config[role] += [inferred] * (role == "input" or not entries)
                continue
            entry = entries[field.name]
            if entry["data_type"] == "TYPE_INVALID":
                entry["data_type"] = inferred["data_type"]
            if not entry["dims"]:
                entry.update({key: inferred[key] for key in inferred.keys() & {"dims", "reshape"}})


def _validate_against_graph(config: Config, role: str, fields: dict[str, Field], hidden: list[str]) -> None:
    entries = {each["name"]: each for each in config[role]}
    scattered = {name for each in config["batch_output"] for name in each["target_name"]}
    for name in {*entries, *hidden} - fields.keys():
        raise LoadError(f"the graph has no {role} {show(name)}; {suggest(name, fields)}")
    for name, field in fields.items():
        if (entry := entries.get(name)) is None:
            if role == "input" and name not in hidden and not field.optional:
                raise LoadError(f"the graph needs the input {show(name)}, which the configuration lacks")
            continue
        shape = [-1] * (config["max_batch_size"] > 0) + entry.get("reshape", {"shape": entry["dims"]})["shape"]
        is_unconstrained = field.shape is None or entry.get("allow_ragged_batch") or name in scattered
        fits = is_unconstrained or (
            len(shape) == len(field.shape or ())
            and all(graph_size in (-1, size) for graph_size, size in zip(field.shape or (), shape, strict=True))
        )
        if (datatype := datatype_of(entry["data_type"])) != field.datatype or not fits:
            raise LoadError(f"the graph's {role} is {field}, and the configuration makes it {datatype}{shape}")


def _load_torchscript(spec: ModelSpec, config: Config) -> Runtime:
    from inferry.runtimes.torch import PositionalRuntime

    if not (config["input"] and config["output"]):
        raise LoadError("a TorchScript file does not describe its tensors, so its configuration must list them")
    inputs, outputs = (
        [*(each["name"] for each in config[role]), *more]
        for role, more in zip(("input", "output"), _internal_tensors(config), strict=True)
    )
    for entry in (*config["input"], *config["output"]):
        if entry["data_type"] == "TYPE_STRING":
            raise LoadError(f"{show(entry['name'])} is text, which a TorchScript model cannot take or give here")
    torch = require("torch", "torch")
    return PositionalRuntime(spec, torch, _positions(inputs), _positions(list(dict.fromkeys(outputs))))


def _positions(names: list[str]) -> dict[str, int]:
    """Return each tensor's position: its number if all names are like `INPUT__0`, and otherwise its list index."""
    numbered = [re.fullmatch(r".*__(\d+)", name) for name in names]
    return {
        name: int(match[1]) if match and all(numbered) else index
        for index, (name, match) in enumerate(zip(names, numbered, strict=True))
    }
