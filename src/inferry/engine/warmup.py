"""Has a new worker answer some requests before it takes a caller's."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferry.core.binding import bind, fit
from inferry.core.errors import Error, InvalidInput, LoadError, show
from inferry.core.media import MEDIA
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import FLOATS, BadValue, RawTensor, from_bytes
from inferry.core.triton_config import Config, datatype_of, read_file, zeros
from inferry.core.values import from_array
from inferry.engine.checks import Checker, Form
from inferry.engine.scheduler import Scheduler
from inferry.engine.seat import Seat
from inferry.engine.stream import Stream


async def warm_up(scheduler: Scheduler, seat: Seat, spec: ModelSpec, description: Description) -> None:
    """With the requests of the settings and of a Triton configuration. Raises `LoadError` if one fails."""
    for sample in (description.config or {}).get("model_warmup", ()):
        try:
            await _run_sample(scheduler, seat, spec, description, sample)
        except Error as error:
            raise LoadError(f"failed to run warmup sample {show(sample['name'])}: {error}") from None
    for number, entry in enumerate(spec.settings.warmup, 1):
        try:
            signature = description.choose(entry, streamed=True) if "method" in entry else description.main
            request = await asyncio.to_thread(_to_request, entry, signature, spec.directory)
            await _run(scheduler, seat, signature, request)
        except Error as error:
            raise LoadError(f"warm-up request {number} failed: {error}") from None


async def _run(scheduler: Scheduler, seat: Seat, signature: Signature, request: Request) -> None:
    if signature.streamed is not None:
        raise InvalidInput("a stream method cannot be warmed up")
    request.id = "warm-up"
    await _rehearse(scheduler, seat, request, *Checker(signature).check(request))


async def _run_sample(
    scheduler: Scheduler, seat: Seat, spec: ModelSpec, description: Description, sample: Config
) -> None:
    """One of `model_warmup`: a batch of requests of one row each. They may hold inputs that only the server sends."""
    signature = description.main
    rows = (1,) * bool(description.config and description.config["max_batch_size"])
    inputs = await asyncio.to_thread(
        lambda: {name: _sample_tensor(name, each, rows, spec) for name, each in sample["inputs"].items()}
    )
    declared = {field.name for field in signature.inputs}
    request = Request(
        {
            name: tensor
            for name, tensor in inputs.items()
            if name in declared or "sequence_batching" not in (description.config or ())
        },
        id="warm-up",
    )
    checked, form = Checker(signature).check(request)
    size = max(sample["batch_size"], 1)
    if size > 1 and size > (signature.max_rows or signature.max_batch_size):
        raise InvalidInput("its batch_size is over max_batch_size")
    form = replace(form, max_rows=size if form.max_rows or form.separate else 0)
    for _ in range(max(sample["count"], 1)):
        await asyncio.gather(*(_rehearse(scheduler, seat, request, inputs | checked, form) for _ in range(size)))


def _sample_tensor(name: str, given: Config, rows: tuple[int, ...], spec: ModelSpec) -> RawTensor:
    datatype, shape = datatype_of(given["data_type"]), (*rows, *given["dims"])
    try:
        if "input_data_file" in given:
            return from_bytes(datatype, shape, read_file(spec.folder, f"warmup/{given['input_data_file']}"))
        tensor = zeros(datatype, shape)
        if given.get("random_data") and datatype in FLOATS:  # Other numbers are often indices, and must stay in range.
            tensor = from_array(np.random.default_rng().random(shape), datatype)
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None
    return tensor


async def _rehearse(
    scheduler: Scheduler, seat: Seat, request: Request, inputs: dict[str, RawTensor], form: Form
) -> None:
    call = scheduler.new_call(request, inputs, form)
    call.counted, call.parameters = False, form.options
    scheduler.assign(call, seat)
    if form.method == "predict":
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
