"""Runs a model's input example on each new worker."""

import asyncio
from pathlib import Path

from inferry.compat.mlflow import requests
from inferry.core.errors import Error, InvalidInput
from inferry.core.logs import Named, logger
from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.engine.models.warmup import run_warmup_request
from inferry.engine.pool.worker_state import WorkerState
from inferry.engine.requests.admission import AdmissionPolicy
from inferry.engine.requests.validation import RequestValidator
from inferry.engine.scheduling.scheduler import Scheduler
from inferry.wire.json import decode_any


class ExampleWarmup(AdmissionPolicy):
    """Admits requests as usual. An example that fails is logged, since MLflow too saves and serves such a model."""

    def __init__(self, spec: ModelSpec, description: Description, scheduler: Scheduler) -> None:
        super().__init__(spec, description, scheduler)
        self._spec, self._description = spec, description
        self._example = requests.metadata_of(description).example
        self.has_warmup = bool(self._example) and spec.settings.repeatable

    async def warm_up(self, worker: WorkerState) -> None:
        if not self.has_warmup:
            return
        try:
            request = await asyncio.to_thread(self._read, self._spec.file_folder / self._example)
            validator = RequestValidator(self._description.choose(request.parameters, streamed=False))
            await run_warmup_request(self.scheduler, worker, *validator.validate(request))
        except Error as error:
            logger.warning("model %s fails on its input example, %s: %s", Named(self._spec.name), self._example, error)

    def _read(self, path: Path) -> Request:
        try:
            body = path.read_bytes()
        except OSError as error:
            raise InvalidInput(f"it cannot be read: {error.strerror}") from None
        if not path.name.startswith("serving_"):  # Older releases store the data without the key of its form.
            keys = example.keys() if isinstance(example := decode_any(body), dict) else set()
            if "inputs" not in keys:
                body = b'{"%b": %b}' % (b"dataframe_split" if "data" in keys else b"inputs", body)
        return requests.decode(body, requests.JSON, self._description).request
