"""Parses Triton's `ModelConfig` message from `config.pbtxt` or JSON, and generates one for a model that has none."""

from typing import Any

from google.protobuf import json_format, text_format

from inferry.compat.triton.configuration import Config, data_type_of, new_dynamic_batching, new_tensor
from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.wire import metadata
from inferry.wire.protobuf import message_class

_ModelConfig = message_class("inference.ModelConfig")


def from_text(text: str, source: str) -> Any:
    try:
        return text_format.Parse(text, _ModelConfig())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        location, _, cause = str(error).partition(" : ")
        line = f", line {location.partition(':')[0]}" if cause else ""
        raise LoadError(f"{source}{line}: {(cause or location)[-300:]}") from None


def from_json(text: str) -> Any:
    try:
        return json_format.Parse(text, _ModelConfig())
    except (json_format.ParseError, ValueError, TypeError, RecursionError) as error:
        raise LoadError(f"the parameter 'config': {str(error).partition(chr(10))[0][:300]}") from None


def to_message(config: Config) -> Any:
    return json_format.ParseDict(config, _ModelConfig())


def to_config(message: Any) -> Config:
    """Convert a message to JSON values. Unlike in protobuf's own JSON, 64-bit integers stay numbers."""
    config: Config = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            config[field.name] = {str(key): _to_json_value(entry, value[key]) for key in sorted(value)}
        elif not hasattr(value, "DESCRIPTOR") and not isinstance(value, str | int | float):
            config[field.name] = [_to_json_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            config[field.name] = _to_json_value(field, value)
    return config


def of_model(spec: ModelSpec, description: Description, workers: int) -> Config:
    """Return a Triton model's configuration, or any other model's metadata in the form of one."""
    if description.config is not None:
        return description.config
    signature, settings = description.main, spec.settings
    config = to_config(_ModelConfig(name=spec.name, platform=description.runtime, backend=description.runtime))
    size = config["max_batch_size"] = min(signature.max_batch_size, 2**31 - 1)
    for role, fields in (("input", signature.all_inputs), ("output", signature.outputs)):
        for field in fields:
            tensor = metadata.of_tensor(field)
            data_type, dims = data_type_of(tensor["datatype"]), tensor["shape"][bool(size) :]
            config[role].append(new_tensor(role, field.name, data_type, dims, optional=field.optional))
    kind = "KIND_GPU" if "cuda" in str(settings.device) else "KIND_CPU"
    group = _ModelConfig(instance_group=[{"name": spec.name, "count": workers, "kind": kind}])
    config["instance_group"] = to_config(group)["instance_group"]
    config["version_policy"] = {"latest": {"num_versions": 1}}
    config["model_transaction_policy"] = {"decoupled": signature.method != "predict"}
    if size:
        delay_us = int(settings.max_wait_ms * 1000)
        config["dynamic_batching"] = new_dynamic_batching(size) | {"max_queue_delay_microseconds": delay_us}
    return config


def _to_json_value(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return to_config(value)
    if field.enum_type is not None:
        if value not in field.enum_type.values_by_number:
            raise LoadError(f"{field.name} cannot be {value}")
        return field.enum_type.values_by_number[value].name
    return value
