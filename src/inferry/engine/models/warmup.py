"""Runs the `[[warmup]]` requests on a new worker before it takes any client's request."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferry.core.binding import bind, reshape_flat
from inferry.core.errors import Error, InvalidInput, LoadError, show
from inferry.core.media import MEDIA
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import RawTensor
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.admission import AdmissionPolicy
from inferry.engine.requests.streams import ResponseStream
from inferry.engine.requests.validation import RequestInfo, RequestValidator
from inferry.engine.scheduling.scheduler import Scheduler


async def warm_up(admission: AdmissionPolicy, state: WorkerState, spec: ModelSpec, description: Description) -> None:
    """Run the admission policy's warm-up and then that of the settings. Raises `LoadError` if a request fails."""
    await admission.warm_up(state)
    for number, entry in enumerate(spec.settings.warmup, 1):
        try:
            signature = description.choose(entry, streamed=True) if "method" in entry else description.main
            request = await asyncio.to_thread(_to_request, entry, signature, spec.directory)
            if signature.streamed is not None:
                raise InvalidInput("a stream method cannot be warmed up")
            await run_warmup_request(admission.scheduler, state, *RequestValidator(signature).validate(request))
        except Error as error:
            raise LoadError(f"warm-up request {number} failed: {error}") from None


async def run_warmup_request(
    scheduler: Scheduler, state: WorkerState, inputs: Mapping[str, RawTensor], info: RequestInfo
) -> None:
    pending = scheduler.create(Request(inputs, id="warm-up"), inputs, info)
    pending.is_warmup, pending.parameters = True, info.options
    scheduler.assign(pending, state)
    if info.method == "predict":
        await pending
        return
    with contextlib.closing(ResponseStream(pending, None)) as stream:  # A stream may never end, so one chunk suffices.
        await stream.receive()


def _to_request(entry: Mapping[str, Any], signature: Signature, directory: Path) -> Request:
    fields = {field.name: field for field in signature.all_inputs}
    options = {option.name for option in signature.options}
    columns: dict[str, Any] = {}
    for name, value in entry.items():
        kind = fields[name].kind if name in fields else None
        if kind is not None or name not in {*options, "method"}:
            rows = value if isinstance(value, list) and kind != "json" else [value]
            columns[name] = [_read(directory / str(row)) for row in rows] if kind in MEDIA else rows
    inputs = {name: reshape_flat(tensor, fields.get(name)) for name, tensor in bind(signature, columns).items()}
    return Request(inputs, {name: entry[name] for name in options & entry.keys()})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {show(path.name)}: {getattr(error, 'strerror', error)}") from None
