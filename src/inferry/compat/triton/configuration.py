"""Validates a Triton model's configuration, and translates it into an Inferry description.

A configuration is held as the JSON that Triton serves. Every scalar and list is present, and a sub-message is present
only if it was set.
"""

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from msgspec.structs import replace

from inferry.core.errors import ConfigError, InvalidInput, LoadError, show
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import ITEM_SIZES, BadValue, RawTensor, Shape, count_elements
from inferry.core.text import decode
from inferry.core.values import from_flat

Config: TypeAlias = dict[str, Any]

#: The request parameter that holds a sequence's position in the batch, for models with the `direct` strategy.
SLOT = "inferry_slot"
_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


def datatype_of(data_type: str) -> str:
    return "BYTES" if data_type == "TYPE_STRING" else data_type.removeprefix("TYPE_")


def data_type_of(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def new_tensor(role: str, name: str, data_type: str, dims: Iterable[int], *, optional: bool = False) -> Config:
    """Return an entry for the configuration's `input` or `output` list."""
    entry = {
        "name": name,
        "data_type": data_type,
        "dims": list(dims),
        "is_shape_tensor": False,
        "is_non_linear_format_io": False,
    }
    if role == "output":
        return entry | {"label_filename": ""}
    return entry | {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": optional}


def new_dynamic_batching(max_batch_size: int) -> Config:
    return {
        "preferred_batch_size": [max_batch_size] * (max_batch_size > 0),
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    }


def has_scheduler(config: Config) -> bool:
    return bool(config.keys() & {"dynamic_batching", "sequence_batching", "ensemble_scheduling"})


def is_decoupled(config: Config) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def instances(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yield each instance's name, kind and device."""
    for group in config["instance_group"]:
        for number in range(0 if group["passive"] else group["count"]):
            for device in [f"cuda:{gpu}" for gpu in group["gpus"]] or ["cpu"]:
                yield f"{group['name']}_{number}", group["kind"].removeprefix("KIND_"), device


def describe(config: Config, spec: ModelSpec, *, separate: bool) -> Description:
    """Describe a complete configuration. A `max_batch_size` in `inferry.toml` selects Inferry's native batching."""
    limit, native_limit = config["max_batch_size"], spec.settings.max_batch_size
    if "dynamic_batching" in config and not config["dynamic_batching"]["preferred_batch_size"]:
        config["dynamic_batching"]["preferred_batch_size"] = [limit] * (limit > 0)
    validate(config)
    method = "generate" if is_decoupled(config) else "predict"
    can_batch = limit and method == "predict" and not config.keys() & {"sequence_batching", "ensemble_scheduling"}
    if native_limit and not can_batch:
        raise LoadError(
            "max_batch_size in inferry.toml needs a model that batches, and is not decoupled, a sequence or an ensemble"
        )
    rows = (-1,) * (limit > 0)
    inputs = [
        Field(
            each["name"],
            "tensor",
            datatype_of(each["data_type"]),
            (*rows, *each["dims"]),
            each["optional"],
            ragged=each["allow_ragged_batch"] and separate and not native_limit,
        )
        for each in config["input"]
    ]
    outputs = [
        Field(
            each["name"], "tensor", datatype_of(each["data_type"]), (*rows, *each["dims"]), labels=_labels(each, spec)
        )
        for each in config["output"]
    ]
    size = limit if config.keys() & {"dynamic_batching", "sequence_batching"} else 0
    size = size if native_limit is None else native_limit
    signature = Signature(method, tuple(inputs), tuple(outputs), (), size, open_options=True)
    signature = replace(signature, max_rows=0 if native_limit else limit, separate=separate and not native_limit)
    return Description(config["platform"] or config["backend"], {method: signature}, config)


def validate(config: Config) -> None:
    """Raise `LoadError` for a complete configuration that Triton would also reject."""
    validate_scheduling(config, may_grow=False)
    for role in ("input", "output"):
        names = [entry["name"] for entry in config[role]]
        for entry in config[role]:
            is_duplicate = names.count(entry["name"]) > 1
            if problem := "is listed twice" if is_duplicate else _tensor_problem(entry, config["max_batch_size"]):
                raise LoadError(f"{role} {show(entry['name'])} {problem}")
    _validate_batch_tensors(config)


def validate_scheduling(config: Config, *, may_grow: bool) -> None:
    """Raise `ConfigError` for the mistakes that Triton rejects before a model auto-completes its configuration.

    `may_grow` means that the model may still set its own `max_batch_size`.
    """
    limit = config["max_batch_size"]
    if limit < 0:
        raise ConfigError("max_batch_size must not be negative")
    batching, sequences = config.get("dynamic_batching", new_dynamic_batching(0)), config.get("sequence_batching", {})
    preferred = [*batching["preferred_batch_size"], *sequences.get("oldest", {}).get("preferred_batch_size", ())]
    if (limit or not may_grow) and not all(0 < size <= limit for size in preferred):
        raise ConfigError("each preferred_batch_size must be from 1 to max_batch_size")
    used_levels = (batching["default_priority_level"], *batching["priority_queue_policy"])
    if (levels := batching["priority_levels"]) and not all(0 < int(level) <= levels for level in used_levels):
        raise ConfigError(f"default_priority_level, and each level with a queue policy, must be from 1 to {levels}")
    if batching["preserve_ordering"] and levels > 1:
        raise ConfigError("preserve_ordering cannot be used with several priority levels")
    policies = [batching.get("default_queue_policy"), *batching["priority_queue_policy"].values()]
    if batching["preserve_ordering"] and any(
        policy["timeout_action"] == "DELAY" and policy["default_timeout_microseconds"] for policy in policies if policy
    ):
        raise ConfigError("preserve_ordering cannot be used with the timeout_action DELAY")
    if not 0 <= sequences.get("direct", {}).get("minimum_slot_utilization", 0) <= 1:
        raise ConfigError("minimum_slot_utilization must be from 0 to 1")
    if config.get("response_cache", {}).get("enable") and (is_decoupled(config) or "sequence_batching" in config):
        raise ConfigError("response_cache cannot be used with a model that is decoupled or takes sequences")
    _validate_controls(config)
    if "ensemble_scheduling" in config:
        _validate_steps(config)


def _validate_controls(config: Config) -> None:
    entries = config.get("sequence_batching", {}).get("control_input", ())
    names = [entry["name"] for entry in entries]
    listed = [control for entry in entries for control in entry["control"]]
    kinds = [control["kind"] for control in listed]
    if not all(names):
        raise ConfigError("control_input: each tensor must have a name")
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"control_input: the tensor {show(name)} is given for more than one control")
    for control in listed:
        if kinds.count(control["kind"]) > 1:
            raise ConfigError(f"control_input: {control['kind']} has more than one tensor")
        if control["kind"] == "CONTROL_SEQUENCE_CORRID" and any(control[key] for key in _FLAG_TYPES):
            raise ConfigError("control_input: CONTROL_SEQUENCE_CORRID takes a data_type, and no false and true values")
    try:
        controls(config, 0, start=False, end=False, ready=False)
    except (BadValue, InvalidInput) as error:
        raise ConfigError(f"control_input: {error}") from None


def _validate_steps(config: Config) -> None:
    """Every tensor of an ensemble must have exactly one source, and must be used."""
    steps = config["ensemble_scheduling"]["step"]
    inputs = [entry["name"] for entry in config["input"]]
    produced = [tensor for step in steps for tensor in step["output_map"].values()]
    consumed = [tensor for step in steps for tensor in step["input_map"].values()]
    outputs = [entry["name"] for entry in config["output"]]
    if not all(step["model_name"] and step["input_map"] and step["output_map"] for step in steps):
        raise ConfigError("each step of an ensemble must have a model_name, an input_map and an output_map")
    for tensor in produced:
        if tensor in inputs or produced.count(tensor) > 1:
            raise ConfigError(f"the ensemble's tensor {show(tensor)} has more than one source")
    for tensor in (*outputs, *consumed):
        if tensor not in inputs and tensor not in produced:
            raise ConfigError(f"nothing makes the ensemble's tensor {show(tensor)}")
    step_order(steps)
    for tensor in inputs:
        if tensor not in consumed:
            raise ConfigError(f"the ensemble's input {show(tensor)} is not used")
    for tensor in produced:
        if tensor not in consumed and tensor not in outputs:
            raise ConfigError(f"the ensemble's tensor {show(tensor)} is not used; remove it from its output_map")


def model_of_step(step: Config) -> tuple[str, str]:
    """Return the name and version of an ensemble step's model. An empty version means the latest."""
    return step["model_name"], str(step["model_version"]) if step["model_version"] > 0 else ""


def step_order(steps: Sequence[Config]) -> list[int]:
    """Return the indices of an ensemble's steps, each after the steps that produce its inputs."""
    producers = {tensor: number for number, step in enumerate(steps) for tensor in step["output_map"].values()}
    dependencies = {
        number: {producers[each] for each in step["input_map"].values() if each in producers}
        for number, step in enumerate(steps)
    }
    try:
        return list(graphlib.TopologicalSorter(dependencies).static_order())
    except graphlib.CycleError as error:
        names = [steps[each]["model_name"] for each in error.args[1]]
        raise ConfigError(f"its steps wait for one another: {names}") from None


def _validate_batch_tensors(config: Config) -> None:
    sources = [[entry["name"]] for entry in config["input"]]
    for entry in (*config["batch_input"], *config["batch_output"]):
        if entry["source_input"] not in sources:
            raise LoadError(f"the source_input of {entry['target_name']} must be one of the model's inputs")
    for entry in config["batch_input"]:
        if entry["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
            raise LoadError(f"batch_input {entry['target_name']} must have the data_type TYPE_INT32 or TYPE_FP32")
    outputs = {entry["name"] for entry in config["output"]}
    for targets in (entry["target_name"] for entry in config["batch_output"]):
        if len(outputs.intersection(targets)) < len(targets):
            raise LoadError(
                f"the target_name of a batch_output must list the model's outputs, each once; got {targets}"
            )


def controls(config: Config, id: int | str, *, start: bool, end: bool, ready: bool) -> dict[str, RawTensor]:
    """Return the control inputs, which tell a model where a request is in its sequence."""
    shape = (1, 1) if config["max_batch_size"] else (1,)
    flags = {"CONTROL_SEQUENCE_START": start, "CONTROL_SEQUENCE_END": end, "CONTROL_SEQUENCE_READY": ready}
    tensors = {}
    for entry in config.get("sequence_batching", {}).get("control_input", ()):
        for control in entry["control"]:
            value: Any
            if control["kind"] in flags:
                keys = [key for key in _FLAG_TYPES if control[key]]
                if len(keys) != 1 or len(control[keys[0]]) != 2:
                    raise BadValue(f"{show(entry['name'])} needs two values in exactly one of {', '.join(_FLAG_TYPES)}")
                datatype, value = _FLAG_TYPES[keys[0]], control[keys[0]][flags[control["kind"]]]
            else:
                datatype = datatype_of(control["data_type"])
                if datatype not in ("BYTES", "UINT64", "INT64", "UINT32", "INT32"):
                    raise BadValue(f"{show(entry['name'])} needs a data_type of text, or of 32 or 64 bit integers")
                value = id if id or datatype != "BYTES" else ""
            try:
                tensors[entry["name"]] = from_flat([value], datatype, shape)
            except BadValue:
                raise InvalidInput(f"sequence_id: this model's correlation ID is {datatype}, got {show(id)}") from None
    return tensors


def zeros(datatype: str, shape: Shape) -> RawTensor:
    count = count_elements(datatype, shape)
    return RawTensor(datatype, shape, [b""] * count if datatype == "BYTES" else bytes(count * ITEM_SIZES[datatype]))


class Reshapes:
    """Converts tensors between the shapes that clients see (`dims`) and those that the model sees (`reshape`)."""

    def __init__(self, config: Config) -> None:
        self._batch_rank = int(config["max_batch_size"] > 0)
        self.inputs = {
            each["name"]: (each["dims"], each["reshape"]["shape"]) for each in config["input"] if "reshape" in each
        }
        self.outputs = {
            each["name"]: (each["reshape"]["shape"], each["dims"]) for each in config["output"] if "reshape" in each
        }

    def of_inputs(self, tensors: Mapping[str, RawTensor]) -> dict[str, RawTensor]:
        return {name: self._reshaped(name, tensor, self.inputs) for name, tensor in tensors.items()}

    def of_outputs(self, tensors: Mapping[str, RawTensor]) -> dict[str, RawTensor]:
        return {name: self._reshaped(name, tensor, self.outputs) for name, tensor in tensors.items()}

    def _reshaped(self, name: str, tensor: RawTensor, table: Mapping[str, tuple[list[int], list[int]]]) -> RawTensor:
        """Variable axes keep their sizes, in order. A tensor that lacks its declared shape is returned unchanged."""
        if name not in table or len(table[name][0]) != len(actual := tensor.shape[self._batch_rank :]):
            return tensor
        source, target = table[name]
        variable_sizes = iter([size for size, declared in zip(actual, source, strict=True) if declared == -1])
        shape = (*tensor.shape[: self._batch_rank], *(next(variable_sizes) if size == -1 else size for size in target))
        return replace(tensor, shape=shape) if math.prod(shape) == math.prod(tensor.shape) else tensor


def file_in(folder: str | Path | None, name: str) -> Path:
    """Return the path of a file in the model's folder. Clients may send configurations, so no name may escape it."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
        raise LoadError(f"the file name {show(name)} leads out of the model's folder")
    return Path(folder or "", name)


def read_file(folder: str | Path | None, name: str) -> bytes:
    try:
        return file_in(folder, name).read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {show(name)}: {error.strerror}") from None


def _labels(output: Config, spec: ModelSpec) -> tuple[str, ...]:
    if not output["label_filename"]:
        return ()
    return tuple(decode(read_file(spec.folder, output["label_filename"])).removesuffix("\n").split("\n"))


def _tensor_problem(entry: Config, limit: int) -> str:
    dims: Sequence[int] = entry["dims"]
    if not entry["name"] or entry["data_type"] == "TYPE_INVALID" or not dims:
        return "must have a name, a data_type and dims"
    shape = entry.get("reshape", {}).get("shape", dims)
    if not all(size == -1 or size > 0 for size in (*dims, *shape)):
        return "must have dimensions of 1 or more, or of -1 for any size"
    if not shape and not limit:
        return "cannot have an empty reshape unless the model batches"
    if entry.get("format", "FORMAT_NONE") != "FORMAT_NONE" and len(dims) != 3:
        return f"has the format {entry['format']}, which needs 3 dims"
    if _fixed_sizes(shape) != _fixed_sizes(dims):
        where = " between variable dimensions" if -1 in dims else ""
        return f"has dims {list(dims)} and reshape {list(shape)}, which differ in size{where}"
    return ""


def _fixed_sizes(dims: Sequence[int]) -> list[int]:
    """Return the element counts before, between and after the variable dimensions. A reshape must keep each."""
    sizes = [1]
    for size in dims:
        if size == -1:
            sizes.append(1)
        else:
            sizes[-1] *= size
    return sizes
