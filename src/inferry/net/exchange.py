"""One request and its response, whichever version of HTTP carries them."""

import abc
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from inferry.core.errors import Error, Unauthenticated, Unavailable
from inferry.core.request_context import RequestContext
from inferry.net.body import Body
from inferry.net.fiber import Fiber
from inferry.net.status import MethodNotAllowed, for_caller, http_status

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]
Part: TypeAlias = bytes | bytearray | memoryview
Handler: TypeAlias = Callable[["Exchange"], Coroutine[Any, Any, None]]

JSON: Headers = ((b"content-type", b"application/json"),)
_FINISHED = Unavailable("the exchange has ended")


class Exchange(abc.ABC):
    """A handler gets one, in a fiber of its own that is cancelled if the client leaves.

    It answers with `respond`, or with `start`, any number of `write`s and `finish`.
    """

    #: Whether trailers and two-way streams work, as gRPC needs.
    multiplexed = False
    started = False
    finished = False
    #: Runs the handler, from when it is this exchange's turn until the handler returns.
    fiber: Fiber | None = None

    #: Whether a client's cancelling of its stream only ends the body, all of which the handler can still read.
    outlasts_cancel = False
    #: Whether that is how the body ended, so that more may have been meant to come.
    was_cut_off = False

    #: The path that the routes are mounted under, percent-encoded. `target` does not have it.
    prefix = ""
    #: Set before its handler runs, if it has an id or is traced.
    context: RequestContext | None = None
    #: The kind of error that its handler has answered with, and not raised.
    failure: type[Error] | None = None

    #: Shared only by exchanges whose protocol, method, target and headers are all alike.
    head_key: object = None

    _continued = False

    method: bytes
    #: The path and any query, still percent-encoded.
    target: bytes
    #: By lower-case name. The values of a repeated header are joined with commas.
    headers: Mapping[bytes, bytes]
    #: The headers' names as the client wrote them. Empty where the transport has only lower-case names.
    header_names: Sequence[bytes] = ()
    body: Body

    @abc.abstractmethod
    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        """Send a whole response, whose body is `parts` one after another."""

    @abc.abstractmethod
    def start(self, status: int, headers: Headers) -> None: ...

    @abc.abstractmethod
    async def write(self, parts: Sequence[Part]) -> None:
        """Send more of the body at once, then wait while the client is behind."""

    @abc.abstractmethod
    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        """End the body, after its `last` bytes."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End a started response so that the client can tell it is not whole."""

    def refuse(self, error: Error) -> None:
        if self.started:
            self.abort()
            return
        headers = JSON
        if type(error) is Unavailable:
            headers += ((b"retry-after", b"1"),)
        elif isinstance(error, MethodNotAllowed):
            headers += ((b"allow", ", ".join(error.allowed).encode()),)
        elif isinstance(error, Unauthenticated):
            # Basic has a browser ask for the key, which a page's own script would rather do itself.
            scheme = b"Bearer" if b"x-requested-with" in self.headers else b"Basic"
            headers += ((b"www-authenticate", scheme + b' realm="inferry"'),)
        self.respond(http_status(error), headers, [msgspec.json.encode({"error": str(error)})])

    def run(self, handler: Handler) -> None:
        self.fiber = Fiber(handler(self), self._handled)
        self.fiber.step()

    def awaits_continue(self) -> bool:
        """True once, if the client holds back its body until it is told `100 Continue`."""
        if self._continued or self.started or self.headers.get(b"expect", b"").lower() != b"100-continue":
            return False
        self._continued = True
        return True

    def abandon(self) -> None:
        """The client has left."""
        if not self.finished and self.fiber is not None:
            self.fiber.cancel()
        self._close()

    def _handled(self, error: Exception | None) -> None:
        self.fiber = None
        if not self.finished:
            self.refuse(for_caller(error or RuntimeError("the handler did not finish its response")))
        elif error is not None:
            for_caller(error)
        if self.outlasts_cancel:
            self._close()

    def _close(self) -> None:
        self.started = self.finished = True
        if self.body.buffered or not self.body.ended:
            self.body.fail(_FINISHED)
