"""Offers a model's params as options, for the protocols other than MLflow's."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from inferry.compat.mlflow.schema import Param
from inferry.core.errors import ErrorTag, InvalidInput, show
from inferry.core.request import is_control
from inferry.core.signature import Option

_TYPES: dict[str, Literal["str", "int", "float", "bool"]] = {
    "boolean": "bool",
    "integer": "int",
    "long": "int",
    "float": "float",
    "double": "float",
}


def options_of(params: tuple[Param, ...]) -> tuple[Option, ...]:
    """An option has one value, so a list or an object is given as JSON text."""
    return tuple(
        Option(each.name, "str", json.dumps(each.default), description="JSON text.")
        if _is_structured(each)
        else Option(each.name, _TYPES.get(each.type, "str"), each.default, nullable=each.default is None)
        for each in params
        if not is_control(each.name)
    )


def params_of(options: Mapping[str, Any], params: tuple[Param, ...]) -> dict[str, Any]:
    """Return the params that a request's options stand for."""
    values = dict(options)
    for each in params:
        if _is_structured(each) and each.name in options:
            try:
                values[each.name] = json.loads(options[each.name])
            except (ValueError, RecursionError):
                message = f"option {show(each.name)}: expected JSON text, got {show(options[each.name])}"
                raise InvalidInput(message).tagged(ErrorTag.OPTIONS) from None
    return values


def _is_structured(param: Param) -> bool:
    return param.shape is not None or param.type == "object"
