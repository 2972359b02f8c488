"""The interface that the HTTP and gRPC transports implement, and the code that they share."""

import dataclasses
import json
import re
import ssl
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

from inferry.core import errors
from inferry.core.backend import CallStream, ModelInfo
from inferry.core.errors import Error, Interrupted, InvalidInput, Unavailable, show
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc

SERVICE = "/inference.GRPCInferenceService/"
#: This header asks Inferry to add its own description to a model's metadata.
DESCRIBE = {"inferry-describe": "1"}
#: This header makes an error end a stream with the error's status. Without it, only the error's text is sent.
#: It is sent only to Inferry, because Triton 2.51 can crash when a model fails in a stream that has the header.
STREAM_ERRORS = {"triton_grpc_error": "true"}

_OPTION_ERROR_PREFIXES = ("unexpected inference output", "unknown parameter", "parameter ", "option ")
#: Triton starts most messages about a request that it rejects with this text.
_REQUEST_ID_PREFIX = re.compile(r"\A\[request id: .*?\] ")
_QUEUE_IS_FULL = "Exceeds maximum queue size"

_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}
_ERROR_CODES: list[tuple[type[Error], tuple[int, ...], tuple[int, ...]]] = [
    (errors.InvalidInput, (400, 415, 422), (3, 11)),
    (errors.Unauthenticated, (401,), (16,)),
    (errors.Forbidden, (403,), (7,)),
    (errors.NotFound, (404,), (5,)),
    (errors.Conflict, (409,), (6,)),
    (errors.TooLarge, (413, 431), (8,)),
    (errors.LoadError, (424,), (9,)),
    (errors.Unsupported, (405, 501), (12,)),
    (errors.DeadlineExceeded, (408, 504), (4,)),
    (errors.Unavailable, (429, 502, 503), (1, 14)),
    (errors.ModelError, (500,), (2, 13)),
]


@dataclasses.dataclass(frozen=True)
class Target:
    """A server's address and TLS files."""

    scheme: str
    host: str
    port: int
    #: The path prefix under which a proxy exposes the server.
    prefix: str
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None

    @classmethod
    def parse(cls, url: str, *files: Any) -> "Target":
        if re.match(r"(\w+://)?[^/]*@", url):  # The URL is not quoted because it holds a password.
            raise InvalidInput("a URL cannot hold a user name or a password; use api_key or inferry.BasicAuth")
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            prefix = quote(parts.path.rstrip("/"), "/%:@!$&'()*+,;=")
        except ValueError:
            host = ""
        if not host or parts.scheme not in _PORTS or port == 0 or re.search(r"[\s?#]", url):
            examples = "http://localhost:8000 or grpc://localhost:8001"
            raise InvalidInput(f"expected a URL such as {examples}, got {show(url)}")
        if prefix and parts.scheme.startswith("grpc"):
            raise InvalidInput(f"a gRPC URL has no path, got {show(url)}")
        if any(files) and not parts.scheme.endswith("s"):
            raise InvalidInput(f"TLS files are given, but the URL is {parts.scheme}://; use {parts.scheme}s://")
        paths = [None if file is None else str(file) for file in files]
        return cls(parts.scheme, host, port or _PORTS[parts.scheme], prefix, *paths)

    @property
    def secure(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"

    def tls_context(self) -> ssl.SSLContext:
        if self.tls_key is not None and self.tls_cert is None:
            raise InvalidInput("tls_key is given with no tls_cert")
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert is not None:
                context.load_cert_chain(self.tls_cert, self.tls_key, password=b"")
        except OSError as error:
            files = ", ".join(filter(None, (self.tls_ca, self.tls_cert, self.tls_key)))
            raise InvalidInput(f"cannot use the TLS files {files}: {error.strerror}") from None
        return context


#: A function that returns the client's headers for one request, as edited by the client's plugin.
HeaderSource = Callable[[], dict[str, str]]


class Transport(Protocol):
    """Sends requests. A failure is `Unavailable` if the request is known not to have started, or else `Interrupted`."""

    async def is_ready(self, name: str, version: str, deadline: float | None) -> bool:
        """Return whether the model is ready or, if `name` is empty, whether the server is."""

    async def describe(self, name: str, version: str, deadline: float | None) -> ModelInfo: ...

    async def call(self, name: str, version: str, info: ModelInfo, request: Request) -> Response: ...

    async def open(self, name: str, version: str, info: ModelInfo, request: Request) -> CallStream: ...

    async def unary(self, path: str, data: bytes, headers: dict[str, str], deadline: float | None) -> bytes:
        """Call a unary gRPC method."""

    async def close(self) -> None: ...


def error_from_body(status: int, body: bytes, *, may_retry: bool) -> Error:
    try:
        message = str(json.loads(body)["error"])
    except (ValueError, TypeError, KeyError, RecursionError):
        message = f"status {status}: {show(body.decode(errors='replace'), 200)}"
    return http_error(status, message, may_retry=may_retry)


def http_error(status: int, message: str, *, may_retry: bool) -> Error:
    return _error(next((kind for kind, statuses, _ in _ERROR_CODES if status in statuses), Error), message, may_retry)


def grpc_error(code: int, message: str, *, may_retry: bool) -> Error:
    if may_retry:  # A rate limit has the same code as a message that is too large.
        return Unavailable(message)
    return _error(next((kind for kind, _, codes in _ERROR_CODES if code in codes), Error), message, may_retry)


def stream_error(message: str) -> Error:
    """Classify an error that has only a text. A model may have written the text, so it never allows a retry."""
    cause, has_request_id = _REQUEST_ID_PREFIX.subn("", message)
    if cause.startswith((_QUEUE_IS_FULL, "Request timeout expired")):
        return Interrupted(message)
    is_rejection = has_request_id or cause.startswith("unexpected inference ")
    return _error(InvalidInput if is_rejection else errors.ModelError, message, may_retry=False)


def _error(kind: type[Error], message: str, may_retry: bool) -> Error:
    """The protocol has no error code finer than a status, so the message's text refines the error's class."""
    cause = _REQUEST_ID_PREFIX.sub("", message)
    if cause.startswith("Request for unknown model"):  # Older versions of Triton report this as a 400.
        return errors.NotFound(message)
    if kind is Unavailable and not (may_retry or cause.startswith(_QUEUE_IS_FULL)):
        return Interrupted(message)
    is_about_options = kind is errors.InvalidInput and cause.startswith(_OPTION_ERROR_PREFIXES)
    return kind(message).tagged(errors.ErrorTag.OPTIONS if is_about_options else errors.ErrorTag.NONE)


def read_stream_message(data: Buffer) -> Response | None:
    """Decode a message of `ModelStreamInfer`, or raise its error. Return `None` if it only marks the stream's end."""
    return client_grpc.decode_stream_response(data, stream_error)


def piece(opening: Request, request: Request | None) -> Request:
    """Build a later request of a call to `stream` or, given `None`, the request that ends the input."""
    if request is None:
        return Request({}, {"method": "stream", "sequence_end": True}, deadline=opening.deadline)
    return Request(request.inputs, {"method": "stream"}, deadline=opening.deadline)


def method_of(info: ModelInfo, request: Request) -> str:
    """Return the kind of method that a request calls. To other servers, `method` is an ordinary parameter."""
    return info.description.kind_of(request.parameters) if info.native else info.description.main.method
