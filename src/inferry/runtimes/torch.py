"""Serves PyTorch's own formats: programs from `torch.export`, and TorchScript."""

import abc
import dataclasses
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferry.core.errors import InvalidInput, LoadError, ModelError, show
from inferry.core.fatal_errors import fatal_cause
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import STORAGE, RawTensor, datatype_of
from inferry.core.values import from_array
from inferry.runtimes.base import Outputs, Runtime, require, require_free_first_axis
from inferry.runtimes.devices import device_of

#: The messages with which PyTorch reports a wrong input shape or datatype. It has no exception class for that.
_BAD_INPUT_MESSAGE = re.compile(
    r"Guard failed|cannot be multiplied|same dtype|scalar type|[Ii]nput type|must match the size|out of range"
    r"|is invalid for input of size|than actual input size|[Ee]xpected ([\w-]+ )?(\(\w+\) or \w+ \(\w+\) )?input"
)
_OPTION_TYPES = ("int", "float", "bool", "str")


def load(spec: ModelSpec) -> Runtime:
    torch = require("torch", "torch")
    members: list[str] = []
    if zipfile.is_zipfile(spec.file):
        with zipfile.ZipFile(spec.file) as archive:
            members = [name.rpartition("/")[2] for name in archive.namelist()]
    if "constants.pkl" in members:
        return ScriptRuntime(spec, torch)
    if "archive_format" in members or "serialized_exported_program.json" in members:
        return ExportRuntime(spec, torch)
    raise LoadError(
        "the file is neither a whole torch.export program nor TorchScript. What torch.save wrote needs the model's "
        "code too: load it in a model.py, or save it again with torch.export.save"
    )


def torch_device(spec: ModelSpec, torch: Any) -> str:
    device = device_of(spec)
    if device != "cpu" and not (torch.backends.mps if device == "mps" else torch.cuda).is_available():
        raise LoadError(f"device is {device!r}, which PyTorch {torch.__version__} cannot use here")
    return device


class _TorchRuntime(Runtime):
    """The base of the PyTorch runtimes, which converts tensors and errors."""

    def __init__(self, spec: ModelSpec, torch: Any) -> None:
        self._torch = torch
        self._device = torch_device(spec, torch)

    @abc.abstractmethod
    def _forward(self, tensors: dict[str, Any], options: dict[str, Any]) -> Any: ...

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        tensors = {name: self._to_torch(name, tensor) for name, tensor in inputs.items()}
        try:
            with self._torch.inference_mode():
                result = self._forward(tensors, options)
        except (RuntimeError, AssertionError, IndexError, self._torch.jit.Error) as error:
            cause = _cause_of(error)
            if _BAD_INPUT_MESSAGE.search(cause) and fatal_cause(error) is None:
                raise InvalidInput(f"the model refused its inputs: {cause}") from None
            raise ModelError(f"{type(error).__name__}: {cause}") from None
        return {name: self._from_torch(value) for name, value in _leaves(result).items()}

    def _describe(
        self, spec: ModelSpec, inputs: Sequence[Field], outputs: Sequence[Field], options: Sequence[Option] = ()
    ) -> None:
        # A file does not say whether its rows are independent, so only the settings can.
        if size := spec.settings.max_batch_size or 0:
            require_free_first_axis([*inputs, *outputs])
        signature = Signature("predict", tuple(inputs), tuple(outputs), tuple(options), size, open_outputs=not outputs)
        self.description = Description("torch", {"predict": signature})

    def _to_torch(self, name: str, tensor: RawTensor) -> Any:
        if tensor.datatype == "BYTES":
            raise InvalidInput(f"input {show(name)}: expected numbers, got BYTES")
        value = self._torch.from_numpy(np.ndarray(tensor.shape, STORAGE[tensor.datatype], tensor.data))
        return (value.view(self._torch.bfloat16) if tensor.datatype == "BF16" else value).to(self._device)

    def _from_torch(self, value: Any) -> RawTensor:
        if not isinstance(value, self._torch.Tensor):
            return from_array(np.asarray(value))
        if value.dtype == self._torch.bfloat16:
            return RawTensor("BF16", tuple(value.shape), value.cpu().view(self._torch.int16).numpy().tobytes())
        return from_array(value.numpy(force=True))


class ExportRuntime(_TorchRuntime):
    """Serves a `torch.export` program, which records each input's datatype and shape. Other arguments are fixed."""

    def __init__(self, spec: ModelSpec, torch: Any) -> None:
        super().__init__(spec, torch)
        with open(spec.file, "rb") as file:  # noqa: PTH123 (given a path, PyTorch would insist on the suffix)
            program = torch.export.load(file)
        program = require("torch.export.passes", "torch").move_to_device_pass(program, self._device)
        self._module, self._arguments = program.module(), program.call_spec.in_spec
        if any(map(_is_training, program.graph.nodes)):
            warnings.warn(f"{spec.name} was exported in training mode; call .eval() before exporting", stacklevel=1)
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        described = program.graph_signature
        self._leaves = [entry.arg for entry in described.input_specs if entry.kind.name == "USER_INPUT"]
        self._names = [leaf.name for leaf in self._leaves]
        # The graph's names are in lower case, so they are used only for tensors that are nested inside an argument.
        arguments, keywords = self._arguments.unflatten(range(len(self._leaves)))
        declared_names = program.module_call_graph[0].signature.forward_arg_names or ()
        for name, index in (*zip(declared_names, arguments, strict=False), *keywords.items()):
            if isinstance(index, int):
                self._names[index] = name
        named = zip(self._names, self._leaves, strict=True)
        inputs = [self._field(name, examples[leaf.name]) for name, leaf in named if not hasattr(leaf, "value")]
        results = [entry.arg for entry in described.output_specs if entry.kind.name == "USER_OUTPUT"]
        shaped = program.call_spec.out_spec.unflatten(
            [leaf.value if hasattr(leaf, "value") else examples[leaf.name] for leaf in results]
        )
        self._describe(spec, inputs, [self._field(name, example) for name, example in _leaves(shaped).items()])

    def _forward(self, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        named = zip(self._names, self._leaves, strict=True)
        leaves = [leaf.value if hasattr(leaf, "value") else tensors[name] for name, leaf in named]
        arguments, keywords = self._arguments.unflatten(leaves)
        return self._module(*arguments, **keywords)

    @staticmethod
    def _field(name: str, example: Any) -> Field:
        if not hasattr(example, "dtype"):
            return Field(name)
        dtype = str(example.dtype).removeprefix("torch.")
        shape = tuple(size if isinstance(size, int) else -1 for size in example.shape)
        return Field(name, "tensor", "BF16" if dtype == "bfloat16" else datatype_of(np.dtype(dtype)), shape)


class ScriptRuntime(_TorchRuntime):
    """Serves a TorchScript module, which records the names of its arguments but neither datatypes nor shapes."""

    def __init__(self, spec: ModelSpec, torch: Any) -> None:
        super().__init__(spec, torch)
        self._module = _read_script(torch, spec.file, self._device)
        self._weights_dtype = next((each.dtype for each in self._module.parameters() if each.is_floating_point()), None)
        schema = self._module.forward.schema
        inputs, options = [], []
        self._none_defaults: dict[str, None] = {}
        for argument in schema.arguments[1:]:
            kind, optional = str(argument.type), argument.has_default_value()
            if kind == "Optional[Tensor]" and not optional:
                self._none_defaults[argument.name], optional = None, True
            if kind in ("Tensor", "Optional[Tensor]"):
                inputs.append(Field(argument.name, optional=optional))
            elif kind in _OPTION_TYPES and optional:
                options.append(Option(argument.name, kind, argument.default_value))  # type: ignore[arg-type]
            elif not optional:
                raise LoadError(f"forward's argument {argument.name!r} is a {kind}; serve it from a model.py")
        single = str(schema.returns[0].type) == "Tensor"
        self._describe(spec, inputs, [Field("output")] if single else [], options)

    def _forward(self, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        """Cast floats, and integers if necessary, to the weights' dtype, since JSON numbers arrive as FP64 or INT64.

        A frozen or quantised module exposes no weights, so its inputs are cast only if it rejects them.
        """

        def call(dtype: Any, *, cast_integers: bool) -> Any:
            given = {
                name: x.to(dtype or x.dtype) if cast_integers or x.is_floating_point() else x
                for name, x in tensors.items()
            }
            return self._module(**self._none_defaults | given, **options)

        try:
            return call(self._weights_dtype, cast_integers=False)
        except RuntimeError as error:
            cause = _cause_of(error).lower()
            cast_integers = len(tensors) == 1 and bool(re.search(r"\blong", cause))
            if not cast_integers and "double" not in cause:
                raise
        return call(self._weights_dtype or self._torch.float32, cast_integers=cast_integers)


class PositionalRuntime(_TorchRuntime):
    """Serves TorchScript as Triton does: inputs are passed by argument name, as one dict, or else by position."""

    def __init__(self, spec: ModelSpec, torch: Any, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        super().__init__(spec, torch)
        try:
            self._module = _read_script(torch, spec.file, self._device)
        except RuntimeError as error:
            raise LoadError(f"the file is not TorchScript: {str(error).partition(chr(10))[0]}") from None
        arguments = self._module.forward.schema.arguments[1:]
        names = [argument.name for argument in arguments]
        self._as_dict = len(arguments) == 1 and str(arguments[0].type).startswith("Dict[")
        self._outputs = outputs
        if self._as_dict or inputs.keys() <= {*names}:
            self._arguments = {name: name for name in inputs}
        else:
            self._arguments = {name: names[position] for name, position in inputs.items() if position < len(names)}
        filled, needed = {*self._arguments.values()}, {each.name for each in arguments if not each.has_default_value()}
        if not self._as_dict and (len(filled) < len(inputs) or needed - filled):
            raise LoadError(f"forward takes {names}, and the configuration has the inputs {list(inputs)}")

    def _forward(self, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        named = {self._arguments[name]: tensor for name, tensor in tensors.items()}
        result = self._module(named) if self._as_dict else self._module(**named)
        if isinstance(result, Mapping) and self._outputs.keys() <= result.keys():
            return result
        results = list(_leaves(result).values())
        return {name: results[position] for name, position in self._outputs.items() if position < len(results)}


def _read_script(torch: Any, file: str, device: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The user already knows that the format is deprecated.
        return torch.jit.load(file, map_location=device).eval()


def _is_training(node: Any) -> bool:
    """Return whether a node is dropout or batch normalisation in training mode."""
    names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    arguments = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return (arguments.get("train") or arguments.get("training")) is True and arguments.get("p") != 0


def _leaves(result: Any, name: str = "") -> dict[str, Any]:
    """Return a result's tensors by name: `output`, or their keys, or `output_0`, `output_1` and so on."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    if isinstance(result, Mapping):
        parts = {f"{name}_{key}" if name else str(key): value for key, value in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name or 'output'}_{index}": value for index, value in enumerate(result)}
    else:
        return {} if result is None else {name or "output": result}
    return {key: leaf for part, value in parts.items() for key, leaf in _leaves(value, part).items()}


def _cause_of(error: BaseException) -> str:
    """Return the message without the model's source, which TorchScript prepends and which clients must not see."""
    message = str(error).strip()
    if "Traceback of TorchScript" in message:
        causes = list(re.finditer(r"^[\w.]*(Error|Exception): ", message, re.MULTILINE))
        message = message[causes[-1].start() :] if causes else message.rpartition("\n")[2]
    return " ".join(message.removeprefix("RuntimeError: ").split())
