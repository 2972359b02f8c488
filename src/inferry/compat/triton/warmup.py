"""Runs the `model_warmup` samples of a Triton configuration on a new worker."""

import asyncio

import numpy as np
from msgspec.structs import replace

from inferry.compat.triton.configuration import Config, datatype_of, read_file, zeros
from inferry.core.errors import Error, InvalidInput, LoadError, show
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.core.tensors import FLOATS, BadValue, RawTensor, from_bytes
from inferry.core.values import from_array
from inferry.engine.models.warmup import run_warmup_request
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.validation import RequestInfo, RequestValidator
from inferry.engine.scheduling.scheduler import Scheduler


async def run_samples(scheduler: Scheduler, worker: WorkerState, spec: ModelSpec, description: Description) -> None:
    """Each sample is a batch of one-row requests. Raises `LoadError` if one fails."""
    config = description.config or {}
    for sample in config.get("model_warmup", ()):
        size = max(sample["batch_size"], 1)
        try:
            inputs, info = await asyncio.to_thread(_build_request, sample, size, config, spec, description.main)
            for _ in range(max(sample["count"], 1)):
                await asyncio.gather(*(run_warmup_request(scheduler, worker, dict(inputs), info) for _ in range(size)))
        except Error as error:
            raise LoadError(f"failed to run warmup sample {show(sample['name'])}: {error}") from None


def _build_request(
    sample: Config, size: int, config: Config, spec: ModelSpec, signature: Signature
) -> tuple[dict[str, RawTensor], RequestInfo]:
    rows = (1,) * bool(config["max_batch_size"])
    inputs = {name: _build_tensor(name, each, rows, spec) for name, each in sample["inputs"].items()}
    # The sample of a sequence model may hold control inputs, which are not in the signature that clients see.
    declared = {field.name for field in signature.inputs} if "sequence_batching" in config else inputs.keys()
    validated, info = RequestValidator(signature).validate(
        Request({name: inputs[name] for name in inputs if name in declared})
    )
    if size > 1 and size > (signature.max_rows or signature.max_batch_size):
        raise InvalidInput("its batch_size is over max_batch_size")
    return inputs | dict(validated), replace(info, max_rows=size if info.max_rows or info.separate else 0)


def _build_tensor(name: str, given: Config, rows: tuple[int, ...], spec: ModelSpec) -> RawTensor:
    datatype, shape = datatype_of(given["data_type"]), (*rows, *given["dims"])
    try:
        if "input_data_file" in given:
            return from_bytes(datatype, shape, read_file(spec.folder, f"warmup/{given['input_data_file']}"))
        tensor = zeros(datatype, shape)
        if given.get("random_data") and datatype in FLOATS:  # Integers are often indices, and must stay in range.
            tensor = from_array(np.random.default_rng().random(shape), datatype)
    except BadValue as error:
        raise InvalidInput(f"input {show(name)}: {error}") from None
    return tensor
