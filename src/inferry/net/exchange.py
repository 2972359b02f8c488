"""One request and its response, whichever version of HTTP carries them."""

import abc
from collections.abc import Callable, Collection, Coroutine, Generator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from inferry.core.errors import Error, Unauthenticated, Unavailable, retry_after_s
from inferry.core.request_context import RequestContext, team_of
from inferry.core.teams import Team
from inferry.net.body import Body
from inferry.net.fiber import Fiber, until_done
from inferry.net.status import MethodNotAllowed, for_client, http_status

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]
Part: TypeAlias = bytes | bytearray | memoryview
#: What remains to be done for an exchange after its handler has returned.
Handling: TypeAlias = "Coroutine[Any, Any, None] | Deferred"
Handler: TypeAlias = Callable[["Exchange"], Handling]

JSON: Headers = ((b"content-type", b"application/json"),)
PLAIN_TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))
_FINISHED = Unavailable("the exchange has ended")


class Deferred(msgspec.Struct, eq=False):
    """A handler's last step, which runs when a future is done. It can be awaited, but needs no fiber if it is not."""

    exchange: "Exchange"
    future: Any
    #: Gets the exchange and the future. It either responds, or returns a coroutine that will.
    step: Callable[["Exchange", Any], Coroutine[Any, Any, None] | None]

    def __await__(self) -> Generator[Any, None, None]:
        yield from until_done(self.future)
        if (rest := self.step(self.exchange, self.future)) is not None:
            yield from rest.__await__()

    def __call__(self, future: Any) -> None:
        """Run the step, as the future's callback."""
        exchange = self.exchange
        exchange.handling = None
        try:
            rest = self.step(exchange, future)
        except Exception as error:
            exchange.end_handler(error)
            return
        if rest is not None:
            exchange.follow(rest)
        elif not exchange.finished:
            exchange.end_handler(None)

    def cancel(self) -> None:
        self.future.cancel()


class Exchange(abc.ABC):
    """One request and its response.

    Its handler returns a coroutine, which runs in a fiber, or a `Deferred`. Either is cancelled if the client
    disconnects. It responds with `respond`, or with `start`, any number of calls of `write`, and `finish`.
    """

    #: Whether the transport supports trailers and bidirectional streams, which gRPC needs.
    multiplexed = False
    started = False
    finished = False
    #: The rest of the handler. It is `None` before the handler starts and after it has ended.
    handling: Fiber | Deferred | None = None

    #: Whether a cancellation by the client only ends the body. The handler can then still read what has arrived.
    continues_after_cancel = False
    #: Whether such a cancellation ended the body, so that the body may be incomplete.
    was_cut_off = False

    #: The percent-encoded path that the routes are mounted under. `target` does not include it.
    prefix = ""
    #: This is set before the handler runs, if the request has an id or is traced.
    context: RequestContext | None = None
    #: The class of an error that the handler has sent as its response without raising it.
    failure: type[Error] | None = None

    #: These are added to the response, whatever it is.
    extra_headers: Headers = ()

    _continued = False

    method: bytes
    #: The path and any query, still percent-encoded.
    target: bytes
    #: The names are in lower case. The values of a repeated header are joined with commas.
    headers: Mapping[bytes, bytes]
    #: The header names as the client wrote them. This is empty if the transport has only lower-case names.
    header_names: Collection[bytes] = ()
    body: Body

    @property
    def team(self) -> Team:
        return team_of(self.context)

    @abc.abstractmethod
    def respond(self, status: int, headers: Headers, parts: Sequence[Part] = (), trailers: Headers = ()) -> None:
        """Send a whole response, whose body is the concatenation of `parts`."""

    @abc.abstractmethod
    def start(self, status: int, headers: Headers) -> None: ...

    @abc.abstractmethod
    async def write(self, parts: Sequence[Part]) -> None:
        """Send more of the body immediately, then wait while the client is behind."""

    @abc.abstractmethod
    def finish(self, trailers: Headers = (), last: Part = b"") -> None:
        """Send the `last` bytes, and end the body."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End a started response in such a way that the client can tell that it is incomplete."""

    def refuse(self, error: Error, body: object = None) -> None:
        """Respond with the error's status and headers. `body` is the JSON of a protocol that has its own format."""
        if self.started:
            self.abort()
            return
        headers = JSON
        if (seconds := retry_after_s(error)) is not None:
            headers += ((b"retry-after", b"%d" % seconds),)
        elif isinstance(error, MethodNotAllowed):
            headers += ((b"allow", ", ".join(error.allowed).encode()),)
        elif isinstance(error, Unauthenticated):
            # Basic makes a browser prompt for the key. A page's script prefers to ask for the key itself.
            scheme = b"Bearer" if b"x-requested-with" in self.headers else b"Basic"
            headers += ((b"www-authenticate", scheme + b' realm="inferry"'),)
        self.respond(http_status(error), headers, [msgspec.json.encode(body or {"error": str(error)})])

    def run(self, handler: Handler) -> None:
        try:
            handling = handler(self)
        except Exception as error:
            self.end_handler(error)
        else:
            self.follow(handling)

    def follow(self, handling: Handling) -> None:
        if isinstance(handling, Deferred):
            self.handling = handling
            handling.future.add_done_callback(handling)
        else:
            self.handling = fiber = Fiber(handling, self.end_handler)
            fiber.step()

    def awaits_continue(self) -> bool:
        """Return whether the client is waiting for `100 Continue` before it sends the body. This is true only once."""
        if self._continued or self.started or self.headers.get(b"expect", b"").lower() != b"100-continue":
            return False
        self._continued = True
        return True

    def abandon(self) -> None:
        """Cancel the handler because the client has disconnected."""
        if not self.finished and self.handling is not None:
            self.handling.cancel()
        self._close()

    def end_handler(self, error: Exception | None) -> None:
        """Send an error if the handler has ended without finishing its response."""
        self.handling = None
        if not self.finished:
            self.refuse(for_client(error or RuntimeError("the handler did not finish its response")))
        elif error is not None:
            for_client(error)
        if self.continues_after_cancel:
            self._close()

    def _close(self) -> None:
        self.started = self.finished = True
        if self.body.buffered or not self.body.ended:
            self.body.fail(_FINISHED)
