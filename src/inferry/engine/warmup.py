"""Has a new worker answer some requests before it takes a caller's."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferry.core.binding import bind, fit
from inferry.core.errors import Error, InvalidInput, LoadError, show
from inferry.core.media import MEDIA
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.engine.call import Call
from inferry.engine.checks import Checker
from inferry.engine.scheduler import Scheduler
from inferry.engine.seat import Seat
from inferry.engine.stream import Stream


async def warm_up(
    scheduler: Scheduler, seat: Seat, spec: ModelSpec, description: Description, recent: Call | None
) -> None:
    """With the settings' requests, or else with a `recent` one that the version before has answered.

    Raises `LoadError` if one fails. A version may well refuse what the one before took, and that is no failure.
    """
    for number, entry in enumerate(spec.settings.warmup, 1):
        try:
            signature = description.choose(entry, streamed=True) if "method" in entry else description.main
            request = await asyncio.to_thread(_to_request, entry, signature, spec.directory)
            await _run(scheduler, seat, signature, request)
        except Error as error:
            raise LoadError(f"warm-up request {number} failed: {error}") from None
    if recent is None or spec.settings.warmup or not spec.settings.repeatable:
        return
    try:
        with contextlib.suppress(InvalidInput):
            if recent.form.method in description.signatures:
                await _run(scheduler, seat, description.signatures[recent.form.method], recent.as_request())
    except Error as error:  # The rest of its message may quote that caller's data.
        cause = str(error).partition(":")[0]
        raise LoadError(f"it failed a request that the version before it had answered: {cause}") from None


async def _run(scheduler: Scheduler, seat: Seat, signature: Signature, request: Request) -> None:
    if signature.streamed is not None:
        raise InvalidInput("a stream method cannot be warmed up")
    request.id = "warm-up"
    call = scheduler.submit_to(seat, request, *Checker(signature).check(request))
    if signature.method == "predict":
        await call
        return
    with contextlib.closing(Stream(call, None)) as stream:  # It may never end, so its first chunk will do.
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
    inputs = {name: fit(tensor, fields.get(name)) for name, tensor in bind(signature, columns).items()}
    return Request(inputs, {name: entry[name] for name in options & entry.keys()})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {show(path.name)}: {getattr(error, 'strerror', error)}") from None
