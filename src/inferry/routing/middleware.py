"""The extension point for code that runs around the routes of any protocol."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from inferry.core.errors import Error, InvalidInput
from inferry.core.request import Request, Response
from inferry.core.signature import Description

ProtocolName: TypeAlias = Literal["http", "grpc"]
BOTH_PROTOCOLS: tuple[ProtocolName, ...] = ("http", "grpc")
#: Edits a response before it is encoded.
ResponseFilter: TypeAlias = Callable[[Response], Awaitable[Response]]


class RequestHeaders(NamedTuple):
    """The headers of an HTTP request, or the metadata of a gRPC call."""

    protocol: ProtocolName
    #: The names are in lower case.
    values: Mapping[bytes, bytes]
    #: The names as the client wrote them, where the protocol preserves their case.
    original_names: Collection[bytes] = ()


class Middleware:
    """Each hook does nothing by default. A plug-in installs its subclass with `Routes.add_middleware`."""

    #: Unless this is set, `prepare` may be skipped for a request that has neither tensor extensions nor tensor
    #: parameters, if its model has no metadata of another system.
    prepares_every_request = False

    def check(self, protocol: ProtocolName, route: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise an `Error` to refuse a request before its body is read. `route` is a template or a gRPC path."""

    def prepare(self, request: Request, description: Description, headers: RequestHeaders) -> ResponseFilter | None:
        """Edit a decoded `/v2` or gRPC request before the engine sees it, and return any filter for its responses."""
        return None

    def edit_metadata(self, fields: dict[str, Any], description: Description) -> None:
        """Edit the fields of a model's metadata, which are the same on `/v2` and over gRPC."""

    def edit_model_list(self, fields: dict[str, Any]) -> None:
        """Edit the fields of the list of models on `/v1`."""

    def edit_status(self, fields: dict[str, Any], name: str, version: str) -> None:
        """Edit the fields of a model's status on `/v1`."""

    def translate_generate_error(self, error: Error, description: Description) -> InvalidInput | None:
        """Return the 400 that `/generate` reports in place of an error from a running request, if any."""
        return None
