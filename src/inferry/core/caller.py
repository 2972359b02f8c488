"""What ties a request to the logs and traces of whoever sent it."""

from typing import Any

import msgspec


class Caller(msgspec.Struct, frozen=True, gc=False):
    """The calls that a model makes for a request inherit that request's."""

    #: The `X-Request-Id` header.
    request_id: str = ""
    #: The OpenTelemetry span of the exchange.
    span: Any = None
