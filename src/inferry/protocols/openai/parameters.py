"""Reads a request's parameters. Each one is used, is known not to matter, or is refused."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from inferry.core.errors import InvalidInput, show
from inferry.core.request import check_name_count, is_control
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer
from inferry.protocols.openai.errors import BadParameter
from inferry.wire.json import decode_any

_T = TypeVar("_T")
#: These parameters are for a provider's records and billing, and change no result.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
#: By parameter, the values that ask for nothing. Clients send them unasked.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "top_p"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("tools", "functions", "include"), ([],)),
    "echo": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
}


class Parameters:
    """The keys of a body that have not been used yet. A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, kind: type[_T] | Any, default: Any = msgspec.NODEFAULT) -> _T | Any:
        if name not in self._values:
            if default is msgspec.NODEFAULT:
                raise BadParameter(name, "it is required")
            return default
        try:
            return msgspec.convert(self._values.pop(name), kind)
        except msgspec.ValidationError as error:
            raise BadParameter(name, str(error)[:300]) from None

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def as_options(self, signature: Signature) -> dict[str, Any]:
        """Return the request parameters that call this method with all the remaining keys as its options."""
        declared, options = {option.name for option in signature.options}, {"method": signature.name}
        for name, value in self._values.items():
            if name in declared or name in ("priority", "timeout"):
                options[name] = value
            elif name in _IGNORED or value in _NEUTRAL.get(name, ()) or (name == "logprobs" and value is False):
                continue
            elif signature.open_options and not is_control(name):
                options[name] = value
            else:
                raise BadParameter(name, f"the model does not support this parameter, got {show(value)}")
        return options


def decode(body: Buffer) -> Parameters:
    if not isinstance(message := decode_any(body), dict):
        raise InvalidInput(f"expected a JSON object, got {show(message)}")
    check_name_count(len(message))
    return Parameters(message)
