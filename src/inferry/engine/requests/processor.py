"""Takes a request from a protocol to a queue: validates it, downloads its media, and passes it to admission."""

import asyncio
import functools
import secrets
from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec.structs import replace

from inferry.core.backend import ModelInfo
from inferry.core.errors import Error, Unavailable
from inferry.core.logs import Named, logger
from inferry.core.request import WIRE_CONTROLS, Request, Response
from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec, Settings
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor, byte_size
from inferry.engine.models.version_state import VersionStatus
from inferry.engine.requests import media, request_log
from inferry.engine.requests.admission import AdmissionPolicy
from inferry.engine.requests.labels import LabelEditor
from inferry.engine.requests.offload import Offload
from inferry.engine.requests.pending import PendingRequest, PendingResponse
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.engine.requests.validation import SMALL_REQUEST_BYTES, RequestInfo, RequestValidator
from inferry.engine.scheduling.scheduler import Scheduler

_Validated: TypeAlias = tuple[Mapping[str, RawTensor], RequestInfo]


class RequestProcessor:
    """The side of a model version that accepts requests. It refuses them until `configure` has been called."""

    _info: ModelInfo
    _admission: AdmissionPolicy

    def __init__(
        self,
        spec: ModelSpec,
        status: VersionStatus,
        scheduler: Scheduler,
        fetcher: media.Fetcher,
        offload: Offload,
        *,
        logs_requests: bool,
        find_sequence_holder: Callable[[Request], "RequestProcessor | None"],
        on_admitted: Callable[[], None],
    ) -> None:
        #: The description as the workers gave it, before thresholds and renaming.
        self.loaded_description: Description | None = None
        #: One future for each accepted request that is still being validated, or whose media are being downloaded.
        self.preparing: set[asyncio.Future[None]] = set()
        self._spec, self._status, self._scheduler = spec, status, scheduler
        self._fetcher, self._offload, self._logs_requests = fetcher, offload, logs_requests
        self._find_sequence_holder, self._on_admitted = find_sequence_holder, on_admitted
        self._validators: dict[str, RequestValidator] = {}
        #: The validator for a request without parameters, if such a request can go straight to the scheduler.
        self._direct_validator: RequestValidator | None = None
        #: By method, the validator for the input that a `stream` method reads after its start.
        self._stream_input_validators: dict[str, RequestValidator] = {}

    @property
    def info(self) -> ModelInfo:
        """The model as clients see it. Raises `Unavailable` unless the version is ready."""
        self._status.require_ready()
        return self._info

    def configure(self, description: Description, admission: AdmissionPolicy, settings: Settings) -> None:
        self.loaded_description, self._admission = description, admission
        self._validators = {name: RequestValidator(each) for name, each in description.signatures.items()}
        main = self._validators[description.main.name]
        is_direct = description.main.method == "predict" and not main.media and admission.admits_directly
        self._direct_validator = main if is_direct else None
        self._stream_input_validators = {
            name: RequestValidator(Signature("predict", (each.streamed,), ()))
            for name, each in description.signatures.items()
            if each.streamed
        }
        self.set_labels(settings)

    def label_editor_for(self, settings: Settings) -> LabelEditor | None:
        return None if self.loaded_description is None else LabelEditor(self.loaded_description, settings)

    def set_labels(self, settings: Settings) -> None:
        """Apply the thresholds and the renaming in `settings` from the next response on."""
        if (editor := self.label_editor_for(settings)) is not None:
            self._info = ModelInfo(self._spec.version, editor.description, repeatable=self._spec.settings.repeatable)
            self._admission.on_labels_changed()
            self._scheduler.label_editor = editor if settings.thresholds or settings.rename else None
            if editor.no_effect_reason:
                logger.warning("model %s: %s", Named(self._spec.name), editor.no_effect_reason)

    def infer(self, request: Request) -> PendingResponse:
        """Validate and queue a request for one response. If this raises, the request has not run."""
        try:
            has_no_options = not request.parameters or request.parameters.keys() <= WIRE_CONTROLS
            validator = self._direct_validator if has_no_options and self._status.is_ready else None
            if validator is not None and (request.size <= SMALL_REQUEST_BYTES or not validator.is_costly(request)):
                inputs, info = validator.validate(request)
                return self._scheduler.submit(request, inputs, info, None)
            return self._infer(request)
        except Error as error:
            self.record_rejection(error, request.context, request.id)
            raise

    async def stream(self, request: Request) -> ResponseStream | SingleResponse:
        """Validate and queue a streaming request. For a `stream` method, it may include the first streamed input."""
        try:
            return await self._stream(request)
        except Error as error:
            self.record_rejection(error, request.context, request.id)
            raise

    async def validate(self, request: Request) -> None:
        """Raise the error that `infer` would raise for a mistake in the request, without running it."""
        await self._validate_and_decode(request, self._validator_for(request), None)

    def take_over(self, pending: PendingRequest) -> None:
        """Queue a request that another version has admitted. Raises an `Error` if this version cannot serve it."""
        if pending.version not in ("", self._spec.version, self._spec.version_label):
            raise Unavailable(f"version {pending.version} is no longer served")
        method = self.info.description.choose({"method": pending.info.name}, streamed=True).name
        pending.inputs, pending.info = self._validators[method].validate(pending.as_request())
        self._scheduler.adopt(pending)

    def record_rejection(self, error: Error, context: RequestContext | None, request_id: str) -> None:
        request_id = request_id[:200] or (context and context.request_id) or secrets.token_hex(6)
        self._scheduler.statistics.record_rejection(error, request_id, context)
        if self._logs_requests:
            request_log.log_rejection(self._spec, request_id, context, error)

    def _validator_for(self, request: Request) -> RequestValidator:
        method = self.info.description.choose(request.parameters, streamed=False).name
        return self._validators[method]

    def _infer(self, request: Request) -> PendingResponse:
        if (holder := self._find_sequence_holder(request)) is not None:
            return holder._infer(request)
        validator = self._validator_for(request)
        validated = None if validator.is_costly(request) else validator.validate(request)
        if validated is not None and not validator.media:
            return self._admit(request, *validated)

        async def prepare_and_wait() -> Response:
            try:
                pending = self._admit(request, *await self._prepare(request, validator, validated))
            except Error as error:
                self.record_rejection(error, request.context, request.id)
                raise
            return await pending

        task, preparing = asyncio.create_task(prepare_and_wait()), self._begin_preparing()
        task.add_done_callback(lambda _: self._end_preparing(preparing))
        return task

    async def _stream(self, request: Request) -> ResponseStream | SingleResponse:
        if (holder := self._find_sequence_holder(request)) is not None:
            return await holder._stream(request)
        signature = self.info.description.choose(request.parameters, streamed=True)
        if signature.method == "predict":
            return SingleResponse(self._infer(request))
        first_input = None
        if signature.streamed is not None and (name := signature.streamed.name) in request.inputs:
            first_input = Request({name: request.inputs[name]})
            request = replace(request, inputs={key: tensor for key, tensor in request.inputs.items() if key != name})
        preparing = self._begin_preparing()
        try:
            pending = self._admit(request, *await self._prepare(request, self._validators[signature.name], None))
        finally:
            self._end_preparing(preparing)
        validator = self._stream_input_validators.get(signature.name)
        prepare_input = None if validator is None else functools.partial(self._prepare_stream_input, validator)
        stream = ResponseStream(pending, prepare_input)
        try:
            if first_input is not None:
                await stream.send(first_input)
        except BaseException:
            stream.close()
            raise
        return stream

    def _admit(self, request: Request, inputs: Mapping[str, RawTensor], info: RequestInfo) -> PendingRequest:
        self._status.require_ready()  # The version may have stopped during a download.
        if self._validators[info.name].media:
            info = replace(info, size=sum(map(byte_size, inputs.values())))
        pending = self._admission.admit(request, inputs, info)
        self._on_admitted()
        return pending

    def _begin_preparing(self) -> asyncio.Future[None]:
        self.preparing.add(future := asyncio.get_running_loop().create_future())
        return future

    def _end_preparing(self, future: asyncio.Future[None]) -> None:
        self.preparing.remove(future)
        future.set_result(None)

    async def _prepare(
        self, request: Request, validator: RequestValidator, validated: _Validated | None
    ) -> tuple[dict[str, RawTensor], RequestInfo]:
        """Validate the request unless that has been done, and download its media."""
        inputs, info, urls = await self._validate_and_decode(request, validator, validated)
        if urls:
            await asyncio.create_task(media.download(inputs, urls, self._fetcher))
        return inputs, info

    async def _validate_and_decode(
        self, request: Request, validator: RequestValidator, validated: _Validated | None
    ) -> tuple[dict[str, RawTensor], RequestInfo, list[tuple[str, int]]]:
        if validated is None and validator.is_costly(request):
            picklable = Request(request.inputs, request.parameters, request.outputs, size=request.size)
            return await self._offload.decode(request.size, media.validate_and_decode, validator.signature, picklable)
        inputs, info = validated or validator.validate(request)
        decoded, urls = media.decode(inputs, validator.media)
        return decoded, info, urls

    async def _prepare_stream_input(self, validator: RequestValidator, request: Request) -> dict[str, RawTensor]:
        return (await self._prepare(Request(request.inputs, size=request.size), validator, None))[0]
