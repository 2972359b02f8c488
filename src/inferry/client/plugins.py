"""Plugins edit each request's headers, or its metadata over gRPC."""

import base64
import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import TypeAlias

from inferry.core.errors import InvalidInput, show

_HEADER_NAME = re.compile(r"[a-z0-9_.-]+")
_RESERVED_HEADERS = frozenset({"content-length", "transfer-encoding", "connection", "te"})


@dataclasses.dataclass
class OutgoingRequest:
    """The part of a request that a plugin may edit."""

    headers: dict[str, str]


#: A plugin is called before each request and each retry. tritonclient's plugins have the same form.
Plugin: TypeAlias = Callable[[OutgoingRequest], object]


class BearerAuth:
    """Sends `Authorization: Bearer TOKEN`. If `token` is a function, it is called before each request."""

    def __init__(self, token: str | Callable[[], str]) -> None:
        if not isinstance(token, str):
            require_plain_function(token, "a token is text, or")
        self._token = token

    def __call__(self, request: OutgoingRequest) -> None:
        token = self._token() if callable(self._token) else self._token
        request.headers["authorization"] = f"Bearer {token.strip()}"


class BasicAuth:
    """Sends `Authorization: Basic ...`. Inferry accepts its API key as the password, with any user name."""

    def __init__(self, username: str, password: str) -> None:
        if ":" in username:
            raise InvalidInput("a user name for Basic authentication cannot hold a colon")
        self._value = "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()

    def __call__(self, request: OutgoingRequest) -> None:
        request.headers["authorization"] = self._value


def require_plain_function(value: object, subject: str) -> None:
    """Reject a class or an async function. Calling one would do nothing, so the request would lack its header."""
    is_async = inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(type(value).__call__)
    if not callable(value) or isinstance(value, type) or is_async:
        raise TypeError(f"{subject} a plain function or an object that can be called, and not {show(value)}")


def headers_from(*plugins: Plugin | None) -> dict[str, str]:
    request = OutgoingRequest({})
    for plugin in filter(None, plugins):
        plugin(request)
    headers = {name.lower(): value for name, value in request.headers.items()}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or name in _RESERVED_HEADERS:
            raise InvalidInput(f"a plugin cannot set a header named {show(name)}")
        # The error does not quote the value, which may be a key.
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise InvalidInput(f"the header {show(name)} must be printable ASCII text")
    return headers
