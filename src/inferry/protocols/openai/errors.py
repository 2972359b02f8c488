"""Errors in OpenAI's format."""

from typing import Any

from inferry.core import errors
from inferry.core.errors import Error, InvalidInput
from inferry.net.exchange import Exchange
from inferry.net.status import is_servers_fault

_CODES: dict[type, str | None] = {
    errors.NotFound: "model_not_found",
    errors.Unauthenticated: "invalid_api_key",
    errors.RateLimited: "rate_limit_exceeded",
}


class BadParameter(InvalidInput):
    """One parameter of a request is wrong, or is not supported."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{errors.show(self.name)}: {self.problem}"


def body_of(error: Error) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if is_servers_fault(type(error)) else "invalid_request_error",
            "param": error.name[:200].encode(errors="replace").decode() if isinstance(error, BadParameter) else None,
            "code": errors.look_up(_CODES, type(error), None),
        }
    }


def refuse(exchange: Exchange, error: Error) -> None:
    exchange.failure = type(error)
    exchange.refuse(error, body_of(error))
