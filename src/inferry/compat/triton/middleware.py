"""Triton's additions to the inference routes: shared memory, classification, forwarded headers and error statuses."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from inferry.compat.triton.classification import top_classes
from inferry.compat.triton.shared_memory import Region, Regions
from inferry.core.errors import DeadlineExceeded, Error, Forbidden, InvalidInput, TooLarge, Unavailable, show
from inferry.core.request import FORWARDED, Request, Response, TensorExtensions, is_control
from inferry.core.request_context import team_of
from inferry.core.signature import Description, Signature
from inferry.core.teams import EVERYONE
from inferry.core.tensors import BadValue, RawTensor, from_bytes
from inferry.protocols import costs
from inferry.routing.access import Access
from inferry.routing.middleware import Middleware, ProtocolName, RequestHeaders, ResponseFilter
from inferry.wire import raw

#: Returns whether the header of a given name is forwarded to models.
HeaderFilter: TypeAlias = Callable[[bytes], bool]


def header_filter(pattern: str) -> HeaderFilter:
    """As in Triton, the pattern is RE2 and ignores case unless it has `(?-i)`. Raises `ValueError` for a bad one."""
    import re2  # This import is deferred because most servers forward no headers.

    options = re2.Options()
    options.case_sensitive = options.log_errors = False
    try:
        compiled = re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0]
        raise ValueError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None
    return lambda name: compiled.search(name) is not None


class TritonMiddleware(Middleware):
    """Applies Triton's protocol extensions to a request before the engine sees it, and to its responses."""

    def __init__(
        self,
        regions: Regions,
        forwarded: Mapping[ProtocolName, HeaderFilter],
        allocate: Callable[[int], memoryview],
        max_bytes: int,
        *,
        access: Access,
    ) -> None:
        self._regions, self._forwarded, self._allocate, self._max_bytes = regions, forwarded, allocate, max_bytes
        self._access = access
        self.prepares_every_request = bool(forwarded)

    def prepare(self, request: Request, description: Description, headers: RequestHeaders) -> ResponseFilter | None:
        if (matches := self._forwarded.get(headers.protocol)) is not None and description.main.open_options:
            self._forward_headers(request, headers, matches)
        if (extensions := request.tensor_extensions) is None:
            return None
        if (extensions.inputs or extensions.outputs) and team_of(request.context) is not EVERYONE:
            raise Forbidden("shared memory belongs to the whole server, and the key is only for some of its models")
        request.tensor_extensions = None
        self._read_shared_inputs(request, extensions)
        targets = {name: self._regions.find(place.region) for name, place in extensions.outputs.items()}
        for name, region in targets.items():
            region.locate(extensions.outputs[name])
        return functools.partial(_apply_to_response, extensions, targets, description.main)

    def translate_generate_error(self, error: Error, description: Description) -> InvalidInput | None:
        """On `/generate`, Triton reports every error of a model as a 400. A model's own 503 is an `Interrupted`."""
        is_from_model = description.config is not None and type(error) not in (DeadlineExceeded, Unavailable)
        return InvalidInput(str(error)) if is_from_model else None

    def _forward_headers(self, request: Request, headers: RequestHeaders, matches: HeaderFilter) -> None:
        parameters = dict(request.parameters or {})
        for name in headers.original_names or headers.values:
            is_hidden = name.startswith(b":") or self._access.may_hold_key(name.lower())
            if not is_hidden and matches(name):
                key = name.decode("latin-1")
                key = FORWARDED + key if is_control(key) or key == "headers" else key
                parameters[key] = headers.values[name.lower()].decode(errors="replace")
        request.parameters = parameters

    def _read_shared_inputs(self, request: Request, extensions: TensorExtensions) -> None:
        if (size := sum(place.size for _, _, place in extensions.inputs.values())) > self._max_bytes:
            raise TooLarge(
                f"the inputs in shared memory have {show(size)} bytes, over the limit of {self._max_bytes} "
                "(--max-request-mb)"
            )
        inputs = request.inputs = dict(request.inputs)
        for name, (datatype, shape, place) in extensions.inputs.items():
            self._regions.find(place.region).read(place, data := self._allocate(place.size))
            try:
                inputs[name] = from_bytes(datatype, shape, data)
            except BadValue as error:
                raise InvalidInput(f"input {show(name)}: {error}") from None


async def _apply_to_response(
    extensions: TensorExtensions, targets: dict[str, Region], signature: Signature, response: Response
) -> Response:
    outputs, placed = dict(response.outputs), {}
    for name in extensions.classes.keys() & outputs.keys():
        labels = next((field.labels for field in signature.outputs if field.name == name), ())
        batched = bool(signature.max_rows or signature.max_batch_size)
        rank = functools.partial(top_classes, name, outputs[name], extensions.classes[name], labels, batched=batched)
        outputs[name] = await asyncio.to_thread(rank) if len(outputs[name].data) > costs.SMALL_BYTES else rank()
    for name in targets.keys() & outputs.keys():
        (datatype, data), place = raw.encode(name, outputs[name]), extensions.outputs[name]
        if len(data) > place.size:
            raise InvalidInput(
                f"shared memory size specified with the request for output {show(name)} ({place.size} bytes) "
                f"should be at least {len(data)} bytes to hold the results"
            )
        targets[name].write(place, data)
        outputs[name] = RawTensor(datatype, outputs[name].shape, [] if datatype == "BYTES" else b"")
        placed[name] = replace(place, size=len(data))
    return replace(response, outputs=outputs, placed=placed or None)
