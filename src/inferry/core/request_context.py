"""The identifiers that connect a request to its client's logs and traces."""

from typing import Any

import msgspec


class RequestContext(msgspec.Struct, frozen=True, gc=False):
    """A request's correlation data. Nested calls inherit the context of the request that they are made for."""

    #: The value of the `X-Request-Id` header.
    request_id: str = ""
    #: The OpenTelemetry span of the HTTP request or gRPC call.
    span: Any = None
