"""The summary of a model's description that a handle's `config` returns."""

import dataclasses
from typing import Any

from inferry.core.backend import ModelInfo
from inferry.core.signature import Field, Signature


@dataclasses.dataclass(frozen=True)
class TensorConfig:
    """One input or output of a method."""

    name: str
    #: One of `tensor`, `features`, `scalar`, `text`, `bytes`, `json`, `category`, `image`, `audio` and `video`.
    kind: str
    #: The protocol's name for the datatype, such as "FP32". Here and in `shape`, `None` means that any is allowed.
    datatype: str | None
    shape: tuple[int, ...] | None
    optional: bool


@dataclasses.dataclass(frozen=True)
class MethodConfig:
    """The inputs, outputs and options of one method."""

    inputs: tuple[TensorConfig, ...]
    outputs: tuple[TensorConfig, ...]
    #: The default value of each option.
    options: dict[str, Any]
    max_batch_size: int


@dataclasses.dataclass(frozen=True)
class ModelConfig(MethodConfig):
    """A model's methods. The inherited fields describe the first of `methods`, which is the one that `infer` calls."""

    name: str
    version: str
    #: Whether the model only streams its responses, and so has no `predict`.
    decoupled: bool
    methods: dict[str, MethodConfig]


def model_config(name: str, info: ModelInfo) -> ModelConfig:
    methods = {method: _method(signature) for method, signature in info.description.signatures.items()}
    main = vars(next(iter(methods.values())))
    decoupled = info.description.main.method != "predict"
    return ModelConfig(**main, name=name, version=info.version, decoupled=decoupled, methods=methods)


def _method(signature: Signature) -> MethodConfig:
    inputs, outputs = (tuple(map(_tensor, fields)) for fields in (signature.all_inputs, signature.outputs))
    options = {option.name: option.default for option in signature.options}
    return MethodConfig(inputs, outputs, options, signature.max_batch_size)


def _tensor(field: Field) -> TensorConfig:
    return TensorConfig(field.name, field.kind, field.datatype, field.shape, field.optional)
