"""A model's description, as its callers see it."""

import dataclasses
from typing import Any

from inferry.core.backend import ModelInfo
from inferry.core.signature import Field, Signature


@dataclasses.dataclass(frozen=True)
class TensorConfig:
    name: str
    #: `tensor`, `features`, `scalar`, `text`, `bytes`, `json`, `category`, `image`, `audio` or `video`.
    kind: str
    #: The protocol's name for it, such as "FP32". `None` is any, as it is for the shape.
    datatype: str | None
    shape: tuple[int, ...] | None
    optional: bool


@dataclasses.dataclass(frozen=True)
class MethodConfig:
    inputs: tuple[TensorConfig, ...]
    outputs: tuple[TensorConfig, ...]
    #: Each option's default.
    options: dict[str, Any]
    max_batch_size: int


@dataclasses.dataclass(frozen=True)
class ModelConfig(MethodConfig):
    """The inputs, outputs and options are those of the method that `infer` calls: the first of `methods`."""

    name: str
    version: str
    #: Whether the model answers only in streams, and so has no `predict`.
    decoupled: bool
    methods: dict[str, MethodConfig]


def model_config(name: str, served: ModelInfo) -> ModelConfig:
    methods = {method: _method(signature) for method, signature in served.description.signatures.items()}
    main = vars(next(iter(methods.values())))
    return ModelConfig(
        **main,
        name=name,
        version=served.version,
        decoupled=served.description.main.method != "predict",
        methods=methods,
    )


def _method(signature: Signature) -> MethodConfig:
    inputs, outputs = (tuple(map(_tensor, fields)) for fields in (signature.all_inputs, signature.outputs))
    options = {option.name: option.default for option in signature.options}
    return MethodConfig(inputs, outputs, options, signature.max_batch_size)


def _tensor(field: Field) -> TensorConfig:
    return TensorConfig(field.name, field.kind, field.datatype, field.shape, field.optional)
