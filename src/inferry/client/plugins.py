"""Plugins edit each request's headers, or its metadata over gRPC."""

import base64
import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import TypeAlias

from inferry.core.errors import InvalidInput, show

_NAME = re.compile(r"[a-z0-9_.-]+")
_OURS = frozenset({"content-length", "transfer-encoding", "connection", "te"})


@dataclasses.dataclass
class OutgoingRequest:
    headers: dict[str, str]


#: Called before each request, and each retry of one. tritonclient's plugins have the same form.
Plugin: TypeAlias = Callable[[OutgoingRequest], object]


class BearerAuth:
    """Sends `Authorization: Bearer TOKEN`. A function is asked for its token before each request."""

    def __init__(self, token: str | Callable[[], str]) -> None:
        if not isinstance(token, str):
            require_plain_function(token, "a token is text, or")
        self._token = token

    def __call__(self, request: OutgoingRequest) -> None:
        token = self._token() if callable(self._token) else self._token
        request.headers["authorization"] = f"Bearer {token.strip()}"


class BasicAuth:
    """Sends `Authorization: Basic ...`. Inferry takes its key as the password, under any name."""

    def __init__(self, username: str, password: str) -> None:
        if ":" in username:
            raise InvalidInput("a user name for Basic authentication cannot hold a colon")
        self._value = "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()

    def __call__(self, request: OutgoingRequest) -> None:
        request.headers["authorization"] = self._value


def require_plain_function(value: object, subject: str) -> None:
    """Calling a class or an async function would do nothing, and the request would go without its header."""
    is_async = inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(type(value).__call__)
    if not callable(value) or isinstance(value, type) or is_async:
        raise TypeError(f"{subject} a plain function or an object that can be called, and not {show(value)}")


def headers_from(*plugins: Plugin | None) -> dict[str, str]:
    request = OutgoingRequest({})
    for plugin in filter(None, plugins):
        plugin(request)
    headers = {name.lower(): value for name, value in request.headers.items()}
    for name, value in headers.items():
        if not _NAME.fullmatch(name) or name in _OURS:
            raise InvalidInput(f"a plugin cannot set a header named {show(name)}")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):  # Unquoted: it may be a key.
            raise InvalidInput(f"the header {show(name)} must be printable ASCII text")
    return headers
