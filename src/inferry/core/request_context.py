"""The identifiers that connect a request to its client's logs and traces."""

from typing import Any

import msgspec

from inferry.core.teams import EVERYONE, Team


class RequestContext(msgspec.Struct, frozen=True, gc=False):
    """A request's correlation data. Nested calls inherit the context of the request that they are made for."""

    #: The value of the `X-Request-Id` header.
    request_id: str = ""
    #: The OpenTelemetry span of the HTTP request or gRPC call.
    span: Any = None
    #: The value of the `Inferry-Routing-Key` header. Requests with the same key get the same version of a split model.
    routing_key: bytes = b""
    #: Only the protocols check the team, so a team's model may call models that the team cannot call itself.
    team: Team = EVERYONE


def team_of(context: RequestContext | None) -> Team:
    return EVERYONE if context is None else context.team
