"""Clarifai's inference calls, from request message to response message. Both the server and a runner use this module.

Each input becomes a separate request, so it shares batches with any other requests and fails independently.
"""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import msgspec
from google.protobuf import json_format

from inferry.compat.clarifai import lookups
from inferry.compat.clarifai.codec import codes, packed, service, signatures, statuses, values
from inferry.compat.clarifai.codec.calls import MethodCodec, method_named
from inferry.core.errors import Error, Interrupted, InvalidInput, NotFound, TooLarge, Unavailable, retry_after_s
from inferry.core.memo import remember
from inferry.core.request import Request, Response
from inferry.core.request_context import RequestContext, team_of
from inferry.core.signature import Description, Signature
from inferry.core.teams import Team
from inferry.core.tensors import Buffer
from inferry.core.text import to_text
from inferry.engine.engine import Engine
from inferry.engine.requests.media import all_or_none
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.engine.snapshot import ModelState, VersionSnapshot
from inferry.protocols import costs
from inferry.wire import forms
from inferry.wire.json import decode_any
from inferry.wire.protobuf import parse

_T = TypeVar("_T")
Send = Callable[[Any], Awaitable[object]]
#: A call's deadline and request context.
Origin = tuple[float | None, RequestContext | None]
_Fetch = Callable[[str], Awaitable[bytes]]
_Urls = list[tuple[Any, str]]
_MAX_INPUTS = 4096
_HTTP_STATUSES = {codes.SUCCESS: 200, codes.MIXED_STATUS: 207, codes.MODEL_BUSY_PLEASE_RETRY: 503}


@dataclasses.dataclass
class _Encoding:
    """How an input was encoded, which determines how its response is encoded."""

    #: This is `None` for a packed input.
    calls: MethodCodec | None
    typed: bool = True
    #: Whether a row axis was added to the input's arrays, and so must be removed from the result.
    lifted: bool = False


class ClarifaiApi:
    """Serves Clarifai's calls from an engine. A runner passes `only`, the model to use whatever a request names."""

    def __init__(self, engine: Engine, only: str = "") -> None:
        self._engine = engine
        self._only = only
        self._conversion_lock = asyncio.Lock()
        #: The codecs of each description, by its `id`. The description is stored too, so that its `id` stays in use.
        self._calls: dict[int, tuple[Description, dict[str, MethodCodec]]] = {}

    async def predict(self, request: Any, origin: Origin, size: int = 0) -> Any:
        """Run a unary call. `size` is the request's size on the wire, and a large request is converted on a thread."""
        is_large = size > costs.SMALL_BYTES
        self.resolve_model(request, team_of(origin[1]))
        response = service.MultiOutputResponse()
        inputs = _inputs_of(request)
        if method_named(inputs[0].data) == signatures.GET_SIGNATURES:
            self._describe(await self._require_ready(request), response.outputs.add())
        else:
            await self._require_ready(request)
            urls = await self._on_thread(_urls_of, inputs) if is_large else _urls_of(inputs)
            with self._engine.fetcher(sum(map(len, urls))) as fetch:  # The limits apply to the whole call.
                predictions = [
                    self._predict_one(request, each, response.outputs.add(), origin, own_urls, fetch, is_large=is_large)
                    for each, own_urls in zip(inputs, urls, strict=True)
                ]
                await (predictions[0] if len(predictions) == 1 else asyncio.gather(*predictions))
        statuses.combine(response.status, response.outputs)
        return response

    async def generate(self, request: Any, send: Send, origin: Origin) -> None:
        if len(_inputs_of(request)) != 1:
            raise InvalidInput(f"a call that streams its answer takes one input, got {len(request.inputs)}")
        stream, encoding = await self._open(request, origin, "generate")
        with contextlib.closing(stream):
            await stream.send(None)
            await self._send_chunks(stream, encoding, request, send)

    async def stream(self, requests: AsyncIterator[Any], send: Send, origin: Origin) -> None:
        """Send responses while reading requests. A model with no `stream` method is called once for each request."""
        try:
            if (first := await anext(requests, None)) is None:
                raise InvalidInput("the stream has no request")
            await self._stream(first, requests, send, origin)
        except Unavailable as error:  # The SDK would retry from its iterator's current position.
            raise (Interrupted(*error.args) if retry_after_s(error) else error) from None

    async def look_up(self, name: str, request: Any, team: Team) -> Any:
        async def find(*, must_be_ready: bool) -> VersionSnapshot:
            await self._engine.ensure_loaded(self.resolve_model(request, team))
            if must_be_ready:
                await self._require_ready(request)
            return self._engine.snapshot_version(*self._model_of(request))

        return await lookups.respond(name, request, lambda: self._engine.snapshot(team.may_see), find)

    def resolve_model(self, request: Any, team: Team) -> str:
        """Check that the team may see the request's model. If the request names none, fill in the team's only one."""
        if self._only:
            return self._only
        if not request.model_id:
            if len(names := team.visible(self._engine.names)) != 1:
                raise NotFound(f"the request names no model, and this server has {len(names)}")
            request.model_id = names[0]
        team.require(request.model_id)
        return str(request.model_id)

    @staticmethod
    def parse(name: str, data: Buffer) -> Any:
        return parse(getattr(service, f"{name}Request"), data)

    @staticmethod
    def refusal(error: Error) -> Any:
        """Build an error response. Every response type has its status as field 1, so this one is valid for any call."""
        response = service.MultiOutputResponse()
        statuses.fail(response.status, error)
        return response

    @staticmethod
    def from_json(name: str, body: Buffer, query: bytes) -> Any:
        if has_body := len(body) > 0:
            fields = decode_any(body)
        else:
            fields = {key: value.decode(errors="replace") for key, value in forms.read_query(query)}
        try:
            request = getattr(service, f"{name}Request")()
            return json_format.ParseDict(fields, request, ignore_unknown_fields=not has_body)
        except (json_format.ParseError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"malformed request: {str(error).partition(chr(10))[0][:300]}") from None

    @staticmethod
    def to_json(response: Any) -> bytes:
        try:
            fields = json_format.MessageToDict(response, preserving_proto_field_name=True, use_integers_for_enums=True)
            return msgspec.json.encode(fields)
        except (json_format.SerializeToJsonError, ValueError) as error:
            raise Error(f"the answer cannot be written as JSON: {error}") from None

    @staticmethod
    def json_to_binary(name: str, body: Buffer) -> bytes:
        """Convert a JSON request to protobuf. A helper process runs this and `binary_to_json`."""
        return bytes(ClarifaiApi.from_json(name, body, b"").SerializeToString())

    @staticmethod
    def binary_to_json(response: Buffer) -> bytes:
        return ClarifaiApi.to_json(parse(service.MultiOutputResponse, response))

    @staticmethod
    def http_status(response: Any) -> int:
        code = response.status.code
        model_failed = code == codes.FAILURE and response.outputs[0].status.code == codes.MODEL_PREDICTION_FAILED
        return _HTTP_STATUSES.get(code, 500 if model_failed else 400)

    def _model_of(self, request: Any) -> tuple[str, str]:
        """Call `resolve_model` first."""
        return (self._only, "") if self._only else (request.model_id, request.version_id)

    async def _require_ready(self, request: Any) -> Description:
        name, version = self._model_of(request)
        try:
            await self._engine.ensure_loaded(name)
            return self._engine.describe(name, version).description
        except Unavailable as error:
            if hasattr(request, "inputs"):  # Lookups have no inputs, and are not counted as requests.
                self._engine.record_rejection(name, version, error, None)
            is_loading = (model := self._engine.snapshot_model(name)) is not None and model.state is ModelState.LOADING
            raise (error if is_loading else statuses.NotDeployed(*error.args)) from None

    @contextlib.contextmanager
    def _recording_rejections(self, request: Any, origin: Origin, given: Any) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._engine.record_rejection(*self._model_of(request), error, origin[1], given.id)
            raise

    def _describe(self, description: Description, output: Any) -> None:
        statuses.succeed(output.status)
        output.data.text.raw = signatures.to_json(description)
        if self._only:
            output.data.string_value, output.data.bytes_value = packed.PACKED, msgspec.msgpack.encode(description)

    async def _predict_one(
        self, request: Any, given: Any, output: Any, origin: Origin, urls: _Urls, fetch: _Fetch, *, is_large: bool
    ) -> None:
        output.id, output.input.id = given.id or secrets.token_hex(16), given.id
        try:
            if urls:
                await _download_all(urls, fetch)
            arguments = await self._require_ready(request), request, given, "predict"
            with self._recording_rejections(request, origin, given):
                call, encoding = await self._on_thread(self._read, *arguments) if is_large else self._read(*arguments)
            call.deadline, call.context = origin
            response = await self._engine.infer(*self._model_of(request), call)
            if costs.is_costly_as_json(response):
                await self._on_thread(self._write, response, encoding, request, output)
            else:
                self._write(response, encoding, request, output)
        except Error as error:
            output.ClearField("data")
            statuses.fail(output.status, error)

    async def _open(self, request: Any, origin: Origin, kind: str) -> tuple[ResponseStream | SingleResponse, _Encoding]:
        team = team_of(origin[1])
        team.admit(self.resolve_model(request, team))
        await self._download(request.inputs[0].data)
        description = await self._require_ready(request)
        with self._recording_rejections(request, origin, request.inputs[0]):
            call, encoding = self._read(description, request, request.inputs[0], kind)
        call.deadline, call.context = origin
        return await self._engine.stream(*self._model_of(request), call), encoding

    async def _on_thread(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run one conversion at a time, since each busy thread lengthens the event loop's waits for the GIL."""
        async with self._conversion_lock:
            return await asyncio.to_thread(function, *arguments)

    async def _stream(self, first: Any, requests: AsyncIterator[Any], send: Send, origin: Origin) -> None:
        name = method_named(_inputs_of(first)[0].data)
        self.resolve_model(first, team_of(origin[1]))
        description, wanted = await self._require_ready(first), name or _parameters(first).get("method")
        if not (name == packed.PACKED and self._only) and _choose(description, wanted, "stream").method != "stream":
            await self.generate(first, send, origin)
            async for request in requests:
                await self.generate(request, send, origin)
            return
        stream, encoding = await self._open(first, origin, "stream")
        assert isinstance(stream, ResponseStream)

        async def feed() -> None:
            try:
                for given in first.inputs[1:]:
                    await stream.send(await self._read_piece(given, encoding))
                async for request in requests:
                    for given in request.inputs:
                        await stream.send(await self._read_piece(given, encoding))
                await stream.send(None)
            except Error as error:
                await stream.fail_input(error)

        feeding = asyncio.create_task(feed())
        try:
            await self._send_chunks(stream, encoding, first, send)
        finally:
            stream.close()
            feeding.cancel()

    async def _send_chunks(
        self, stream: ResponseStream | SingleResponse, encoding: _Encoding, request: Any, send: Send
    ) -> None:
        count = 0
        while (chunk := await stream.receive()) is not None:
            response = service.MultiOutputResponse()
            self._write(chunk, encoding, request, response.outputs.add())
            statuses.succeed(response.status)
            await send(response)
            count += 1
        if not count:  # The SDK treats an empty stream as a failure, or retries forever.
            response = service.MultiOutputResponse()
            statuses.succeed(response.status)
            if encoding.calls is not None:
                self._write(Response("", "", "", {}), encoding, request, response.outputs.add())
            await send(response)

    def _read(self, description: Description, request: Any, given: Any, kind: str) -> tuple[Request, _Encoding]:
        if (name := method_named(given.data)) == packed.PACKED and self._only:
            inputs, parameters, outputs = packed.unpack(given.data.bytes_value)
            return Request(inputs, parameters, outputs, given.id), _Encoding(None)
        if (known := self._calls.get(id(description))) is None:
            known = description, {key: MethodCodec(each) for key, each in description.signatures.items()}
            remember(self._calls, id(description), known)
        methods = known[1]
        parameters = _parameters(request)
        calls = methods[_choose(description, name or parameters.get("method"), kind).name]
        inputs, options, lifted = calls.read_arguments(given.data)
        options = parameters | options
        if calls.signature is not description.main or kind != "predict" or (name and "method" in parameters):
            options["method"] = calls.signature.name
        return Request(inputs, options, (), given.id), _Encoding(calls, bool(name), lifted)

    async def _read_piece(self, given: Any, encoding: _Encoding) -> Request:
        if encoding.calls is None:
            return Request(packed.unpack(given.data.bytes_value)[0])
        await self._download(given.data)
        inputs, streamed = encoding.calls.read_arguments(given.data, piece=True)[0], encoding.calls.signature.streamed
        return Request({name: tensor for name, tensor in inputs.items() if streamed and name == streamed.name})

    def _write(self, response: Response, encoding: _Encoding, request: Any, output: Any) -> None:
        statuses.succeed(output.status)
        if encoding.calls is None:
            output.data.bytes_value = packed.pack(response.outputs, response.parameters)
            return
        encoding.calls.write_result(response.outputs, output.data, typed=encoding.typed, lifted=encoding.lifted)
        if response.model:
            output.model.id, output.model.model_version.id = response.model, response.version
        if not encoding.typed:
            output.created_at.GetCurrentTime()
            _select_concepts(output.data, request.model.model_version.output_info.output_config)

    async def _download(self, data: Any) -> None:
        if urls := list(values.urls_in(data)):
            with self._engine.fetcher(len(urls)) as fetch:
                await _download_all(urls, fetch)


def _urls_of(inputs: Any) -> list[_Urls]:
    return [list(values.urls_in(each.data)) for each in inputs]


async def _download_all(urls: _Urls, fetch: _Fetch) -> None:
    async def download(holder: Any, field: str) -> None:
        content = await fetch(holder.url)
        try:
            setattr(holder, field, to_text(content) if field == "raw" else content)
        except UnicodeDecodeError:
            raise InvalidInput("the file at a text's URL is not UTF-8") from None
        holder.ClearField("url")

    try:
        await all_or_none(download(*url) for url in urls)
    except Unavailable:
        raise
    except Error as error:
        raise statuses.DownloadFailed(*error.args) from None


def _inputs_of(request: Any) -> Any:
    if not request.inputs:
        raise InvalidInput("expected at least one input, got none")
    if len(request.inputs) > _MAX_INPUTS:
        raise TooLarge(f"expected at most {_MAX_INPUTS} inputs, got {len(request.inputs)}")
    return request.inputs


def _parameters(request: Any) -> dict[str, Any]:
    return values.from_struct(request.model.model_version.output_info.params) if request.HasField("model") else {}


def _choose(description: Description, name: object, kind: str) -> Signature:
    """Choose the method to call. An untyped call gets the method of its own kind, or else the nearest kind."""
    usual = None if name or kind == "predict" else description.of_kind(kind)
    return usual or description.choose({"method": name} if name else None, streamed=kind != "predict")


def _select_concepts(data: Any, config: Any) -> None:
    if config.min_value or config.max_concepts or config.select_concepts:
        names = {each.name or each.id for each in config.select_concepts}
        kept = [
            each
            for each in data.concepts
            if (not config.min_value or each.value >= config.min_value) and (not names or {each.name, each.id} & names)
        ]
        kept.sort(key=lambda each: -each.value)
        chosen = [type(each).FromString(each.SerializeToString()) for each in kept[: config.max_concepts or None]]
        del data.concepts[:]
        data.concepts.extend(chosen)
