"""The runtime for models written for Triton's Python backend, which define a class named `TritonPythonModel`."""

import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from inferry import triton
from inferry.compat.triton import configuration
from inferry.compat.triton.configuration import SLOT, Config, Reshapes
from inferry.compat.triton.python_backend import buffer_reuse, services
from inferry.compat.triton.python_backend.executor import TritonExecutor, report_health
from inferry.compat.triton.python_backend.model_config import ModelConfig
from inferry.compat.triton.python_backend.requests import InferenceRequest, InferenceResponse, ModelContext
from inferry.core.errors import LoadError, ModelError
from inferry.core.settings import ModelSpec
from inferry.core.tensors import RawTensor
from inferry.ipc.channel import Loaded, ToFront
from inferry.ipc.messages import WorkItem, WorkResult
from inferry.runtimes.base import Executor, Outputs, Runtime
from inferry.runtimes.devices import device_of
from inferry.runtimes.python import import_file, wait_for
from inferry.workers.nested_calls import NestedCallClient, sendable


def load(spec: ModelSpec) -> "TritonRuntime":
    triton.install()
    services.model_directory = spec.directory
    if NestedCallClient.current is not None:
        NestedCallClient.current.warns_of_blocking = False  # Triton's decoupled iterator can only block.
    file = Path(spec.file)
    if file.parent.name == spec.version and file.suffix == ".py" and "." not in file.stem:
        module = importlib.import_module(f"{spec.version}.{file.stem}")  # This makes relative imports work.
    else:
        module = import_file(file)
    model_class = getattr(module, "TritonPythonModel", None)
    if not hasattr(model_class, "execute"):
        raise LoadError(f"{file.name} must define a class TritonPythonModel with a method execute")
    return TritonRuntime(spec, model_class)


class TritonRuntime(Runtime):
    """A loaded `TritonPythonModel`."""

    #: `create_executor` sets this before the first request.
    context: ModelContext

    def __init__(self, spec: ModelSpec, model_class: Any) -> None:
        assert spec.config is not None
        config = spec.config
        if spec.auto_complete and hasattr(model_class, "auto_complete_config"):
            if not isinstance(completed := model_class.auto_complete_config(ModelConfig(config)), ModelConfig):
                raise LoadError("auto_complete_config must return the object that it is given")
            config = completed.as_dict()
        self.description = configuration.describe(config, spec, separate=True)
        self._config, self._repeatable = config, spec.settings.repeatable
        sequences = config.get("sequence_batching")
        self._has_slots = sequences is not None and "oldest" not in sequences and not configuration.is_decoupled(config)
        #: Whether the model has ever responded to a request after `execute` returned.
        self._responds_late = False
        self._model = model_class()
        self._tasks: set[Any] = set()
        if hasattr(self._model, "initialize"):
            wait_for(self._model.initialize(_initialize_arguments(spec, config)))

    def create_executor(self, send: Callable[[ToFront], None], poll: Callable[[], None]) -> Executor | None:
        sendable(Loaded(self.description))  # The model may have put any value into its configuration.
        decoupled = configuration.is_decoupled(self._config)
        executor = TritonExecutor(self.execute, send, poll, decoupled=decoupled, repeatable=self._repeatable)
        self.context = ModelContext(executor, Reshapes(self._config), decoupled=decoupled)
        if (is_ready := getattr(self._model, "is_ready", None)) is not None:
            report_health(is_ready, send)
        return executor if self.description.main.separate else None

    def execute(self, batch: list[WorkItem], on_error: Callable[[BaseException], None]) -> list[WorkResult]:
        """Return the results that are ready. Later results go to the executor, and a later error to `on_error`."""
        context = self.context
        buffer_reuse.enabled = len(batch) > 1 or context.decoupled or self._responds_late
        requests = list(map(context.to_request, self._arrange_by_slot(batch) if self._has_slots else batch))
        responses = self._model.execute(list(requests))
        if context.decoupled:
            if inspect.iscoroutine(responses):
                self._run_in_background(responses, requests, on_error)
            elif responses is not None:
                raise ModelError("a decoupled model's execute must return None, and answer through its senders")
            return []
        return self._to_results(requests, responses if type(responses) is list else wait_for(responses))

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        """Run a merged batch as one request. This is used when `inferry.toml` sets `max_batch_size`."""
        results = self.execute([WorkItem(-1, inputs, tuple(outputs), rows, "", options)], lambda _: None)
        if not results:
            raise ModelError("with max_batch_size in inferry.toml, execute must return its response")
        if results[0].failure is not None:
            raise results[0].failure.exception()
        return results[0].outputs or {}

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            wait_for(self._model.finalize())

    def _to_results(self, requests: list[InferenceRequest], responses: Any) -> list[WorkResult]:
        if responses is None and all(request._sender is not None for request in requests):
            responses = [None] * len(requests)
        if not isinstance(responses, list):
            raise ModelError(f"Expected a list in the execute return, found type '{type(responses).__name__}'")
        if len(responses) != len(requests):
            raise ModelError(
                "Number of InferenceResponse objects do not match the number of InferenceRequest objects: "
                f"{len(responses)} for {len(requests)}"
            )
        results, to_result = [], self.context.to_result
        for request, response in zip(requests, responses, strict=True):
            if isinstance(response, InferenceResponse):
                results.append(to_result(request._work, response))
            elif response is not None or request._sender is None:
                raise ModelError(
                    "Expected an 'InferenceResponse' object in the execute function return list, found type "
                    f"'{type(response).__name__}'"
                )
        for request, response in zip(requests, responses, strict=True) if len(results) < len(requests) else ():
            if response is None and request._sender is not None:
                request._sender._is_awaited = self._responds_late = True
        return results

    def _run_in_background(
        self, coroutine: Any, requests: list[InferenceRequest], on_error: Callable[[BaseException], None]
    ) -> None:
        import asyncio  # This import is deferred because most workers never need it.

        from inferry.runtimes.loop import model_loop

        async def run() -> None:
            try:
                await coroutine
            except BaseException as error:
                on_error(error)
            requests.clear()  # A sender that was dropped earlier would end its stream and hide the error.

        future = asyncio.run_coroutine_threadsafe(run(), model_loop())
        self._tasks.add(future)
        future.add_done_callback(self._tasks.discard)

    def _arrange_by_slot(self, batch: list[WorkItem]) -> list[WorkItem]:
        """Put each request at the index of its sequence's slot, and fill the gaps with requests marked not ready."""
        by_slot = {(work.parameters or {}).get(SLOT, index): work for index, work in enumerate(batch)}
        blank = {name: configuration.zeros(tensor.datatype, tensor.shape) for name, tensor in batch[0].inputs.items()}
        blank |= configuration.controls(self._config, 0, start=False, end=False, ready=False)
        return [by_slot.get(slot) or WorkItem(-1, blank, (), 1) for slot in range(max(by_slot) + 1)]


def _initialize_arguments(spec: ModelSpec, config: Config) -> dict[str, str]:
    instances = list(configuration.instances(config)) or [(spec.name, "CPU", "cpu")]
    name, kind, _ = instances[spec.worker_index % len(instances)]
    device, _, index = device_of(spec).partition(":")
    return {
        "model_config": json.dumps(config),
        "model_name": spec.name,
        "model_version": spec.version,
        "model_repository": spec.folder or "",
        "model_instance_name": name if spec.worker_index < len(instances) else f"{spec.name}_{spec.worker_index}",
        "model_instance_kind": "GPU" if device == "cuda" else "MODEL" if kind == "MODEL" else "CPU",
        "model_instance_device_id": index or "0",
    }
