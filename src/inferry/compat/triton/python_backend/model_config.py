"""The `pb_utils` API with which a model reads and auto-completes its configuration."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from inferry.compat.triton.configuration import Config, has_scheduler, is_decoupled, new_dynamic_batching, new_tensor
from inferry.compat.triton.python_backend.tensor import TRITON_STRING_TO_NUMPY
from inferry.compat.triton.python_backend.values import INT32, integer, text


class ModelConfig:
    """The argument of `auto_complete_config`. A change that contradicts `config.pbtxt` raises `ValueError`."""

    def __init__(self, model_config: str | Config) -> None:
        config = json.loads(model_config) if isinstance(model_config, str) else copy.deepcopy(model_config)
        self._config: Config = config

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> Config:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        max_batch_size = integer("max_batch_size", max_batch_size, INT32)
        if (existing := self._config.get("max_batch_size", 0)) > max_batch_size:
            raise ValueError(
                f"the configuration has max_batch_size {existing}, and the model takes only {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "dynamic_batching" not in self._config:
            if has_scheduler(self._config):
                raise ValueError("the configuration has another scheduler than dynamic_batching")
            self._config["dynamic_batching"] = new_dynamic_batching(0)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError("a transaction policy has only the key 'decoupled'")
        policy = {"decoupled": bool(transaction_policy_dict.get("decoupled"))}
        if self._config.setdefault("model_transaction_policy", policy) != policy:
            raise ValueError("the configuration has another value for decoupled")

    def _add(self, role: str, given: Mapping[str, Any]) -> None:
        required = {"name", "data_type", "dims"}
        if not required <= given.keys() <= required | ({"optional"} if role == "input" else set()):
            raise ValueError(f"an {role} has the keys name, data_type and dims, got {sorted(given)}")
        name, data_type = text("name", given["name"]), text("data_type", given["data_type"])
        if data_type not in (*TRITON_STRING_TO_NUMPY, "TYPE_BF16"):
            raise ValueError(f"{role} {name!r} has the unknown data_type {data_type!r}")
        entry = new_tensor(role, name, data_type, map(int, given["dims"]), optional=bool(given.get("optional")))
        if (existing := _find_entry(self._config.setdefault(role, []), name)) is None:
            self._config[role].append(entry)
            return
        for key in given:
            if existing.get(key) not in (entry[key], "TYPE_INVALID", [], None, False):
                raise ValueError(
                    f"{role} {name!r} has {key} {existing[key]} in the configuration, and {entry[key]} in the model"
                )
            existing[key] = entry[key]


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Config | None:
    return _find_entry(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Config | None:
    return _find_entry(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return is_decoupled(model_config)


def _find_entry(entries: list[Config], name: str) -> Config | None:
    return next((entry for entry in entries if entry["name"] == name), None)
