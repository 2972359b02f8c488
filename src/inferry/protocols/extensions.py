"""What Triton's extensions do to a request before the engine has it, and to its responses afterwards."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput, TooLarge, show
from inferry.core.request import FORWARDED, Asides, Request, Response, is_control
from inferry.core.signature import Signature
from inferry.core.tensors import BadValue, RawTensor, from_bytes
from inferry.engine.version import ModelVersion
from inferry.net.limits import Limits
from inferry.protocols.regions import Region, Regions
from inferry.wire import costs, raw
from inferry.wire.classes import top_classes

Finish: TypeAlias = Callable[[Response], Awaitable[Response]]
#: Says whether the header of a given name is forwarded.
HeaderFilter: TypeAlias = Callable[[bytes], bool]


def header_filter(pattern: str) -> HeaderFilter:
    """As in Triton, the pattern is RE2 and ignores case unless it has `(?-i)`. Raises `ValueError` for a bad one."""
    import re2  # Most servers forward no headers.

    options = re2.Options()
    options.case_sensitive = options.log_errors = False
    try:
        compiled = re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0]
        raise ValueError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None
    return lambda name: compiled.search(name) is not None


@dataclasses.dataclass
class Extensions:
    regions: Regions = dataclasses.field(default_factory=lambda: Regions(allowed=False))
    #: The headers that become parameters of a Triton model's request, over HTTP and over gRPC.
    forwarded: tuple[HeaderFilter | None, HeaderFilter | None] = (None, None)
    allocate: Callable[[int], memoryview] = lambda size: memoryview(bytearray(size))
    max_bytes: int = Limits.max_request_bytes
    #: Whether `Authorization` holds one of the server's own keys.
    has_keys: bool = False

    def __post_init__(self) -> None:
        #: Whether a request with no asides needs `prepare` too.
        self.always = any(self.forwarded)

    def prepare(
        self,
        request: Request,
        model: ModelVersion,
        headers: Mapping[bytes, bytes],
        names: Sequence[bytes] = (),
        *,
        grpc: bool,
    ) -> Finish | None:
        """Gives what is to be done to each response, if anything is."""
        self.forward(request, model, headers, names, grpc=grpc)
        try:
            return None if request.asides is None else self._see_to(request.asides, request, model)
        except Error as error:
            model.turned_away(error, request.caller, request.id)
            raise

    def _see_to(self, asides: Asides, request: Request, model: ModelVersion) -> Finish:
        if (size := sum(window.size for _, _, window in asides.inputs.values())) > self.max_bytes:
            raise TooLarge(
                f"the inputs in shared memory have {show(size)} bytes, over the limit of {self.max_bytes} "
                "(--max-request-mb)"
            )
        for name, (datatype, shape, window) in asides.inputs.items():
            self.regions.find(window.region).read(window, data := self.allocate(window.size))
            try:
                request.inputs[name] = from_bytes(datatype, shape, data)
            except BadValue as error:
                raise InvalidInput(f"input {show(name)}: {error}") from None
        targets = {name: self.regions.find(window.region) for name, window in asides.outputs.items()}
        for name, region in targets.items():
            region.locate(asides.outputs[name])
        return functools.partial(_finish, asides, targets, model.description.main)

    def forward(
        self,
        request: Request,
        model: ModelVersion,
        headers: Mapping[bytes, bytes],
        names: Sequence[bytes] = (),
        *,
        grpc: bool,
    ) -> None:
        """`names` are the headers' names as the client wrote them. The server's own keys never reach a model."""
        if (matches := self.forwarded[grpc]) is None or not model.description.main.open_options:
            return
        parameters = dict(request.parameters or {})
        for name in names or headers:
            if name.startswith(b":") or not matches(name) or (self.has_keys and name.lower() == b"authorization"):
                continue
            key = name.decode("latin-1")
            is_reserved = is_control(key) or key == "headers"
            parameters[FORWARDED + key if is_reserved else key] = headers[name.lower()].decode(errors="replace")
        request.parameters = parameters


async def _finish(asides: Asides, targets: dict[str, Region], signature: Signature, response: Response) -> Response:
    outputs, placed = dict(response.outputs), {}
    for name in asides.classes.keys() & outputs.keys():
        labels = next((field.labels for field in signature.outputs if field.name == name), ())
        batched = bool(signature.max_rows or signature.max_batch_size)
        rank = functools.partial(top_classes, name, outputs[name], asides.classes[name], labels, batched=batched)
        outputs[name] = await asyncio.to_thread(rank) if len(outputs[name].data) > costs.SMALL_BYTES else rank()
    for name in targets.keys() & outputs.keys():
        (datatype, data), window = raw.encode(name, outputs[name]), asides.outputs[name]
        if len(data) > window.size:
            raise InvalidInput(
                f"shared memory size specified with the request for output {show(name)} ({window.size} bytes) "
                f"should be at least {len(data)} bytes to hold the results"
            )
        targets[name].write(window, data)
        outputs[name], placed[name] = (
            RawTensor(datatype, outputs[name].shape, [] if datatype == "BYTES" else b""),
            replace(window, size=len(data)),
        )
    return replace(response, outputs=outputs, placed=placed or None)
