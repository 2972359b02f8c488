"""Runs a Triton ensemble in the front process. Each step is a request to another model, through the engine."""

import asyncio
import contextlib
import copy
import functools
import traceback
from collections import ChainMap
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeAlias

from msgspec.structs import replace

from inferry.compat.triton import configuration
from inferry.compat.triton.ensemble_graph import EnsembleGraph, Scope, Step
from inferry.core.errors import Error, LoadError, ModelError, NotFound, Unavailable, show
from inferry.core.failure import Failure
from inferry.core.request import Request, is_control
from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import RawTensor
from inferry.engine.engine import Engine
from inferry.engine.pool.worker import OnEvent, OnResults
from inferry.ipc.messages import (
    CANCELLED,
    STREAM_WINDOW,
    AnyBatch,
    Chunk,
    Credit,
    NestedCallReply,
    StreamInput,
    WorkItem,
    WorkResult,
    window_cost,
)

#: The ensemble's tensors by name. Each future resolves when its step responds, to `None` if the step omitted it.
_Tensors: TypeAlias = ChainMap[str, asyncio.Future[RawTensor | None]]


class EnsembleWorker:
    """An ensemble as the scheduler sees it: a worker like any other, except that it has no process."""

    pid = None

    def __init__(self, engine: Engine, spec: ModelSpec, context_of: Callable[[int], RequestContext | None]) -> None:
        self._engine, self._spec, self._context_of = engine, spec, context_of
        self._runs: dict[int, tuple[_EnsembleRun, asyncio.Task[WorkResult]]] = {}
        self._ended = asyncio.Event()

    async def start(self, on_results: OnResults, on_event: OnEvent) -> Description:
        self._on_results, self._on_event = on_results, on_event
        config = copy.deepcopy(self._spec.config)
        assert config is not None
        signatures = await _gather(map(self._signature_of, config["ensemble_scheduling"]["step"]))
        decoupled = any(signature.method != "predict" for signature in signatures)
        config["model_transaction_policy"] = {"decoupled": decoupled}
        description = configuration.describe(config, self._spec, separate=True)
        main = description.main
        for step, signature in zip(config["ensemble_scheduling"]["step"], signatures, strict=True):
            if 0 < signature.max_rows < main.max_rows:
                raise LoadError(
                    f"its max_batch_size is {main.max_rows}, and that of model {show(step['model_name'])} only "
                    f"{signature.max_rows}"
                )
        self._graph, self._reshapes = EnsembleGraph(config, main, signatures), configuration.Reshapes(config)
        sources = self._graph.fields
        outputs = tuple(replace(field, labels=field.labels or sources[field.name].labels) for field in main.outputs)
        self._signature = replace(main, outputs=outputs, is_async=True)
        return replace(description, signatures={main.method: self._signature})

    def run(self, batches: list[AnyBatch]) -> None:
        for work in (work for batch in batches for work in batch.separated().work):
            run = _EnsembleRun(self, work)
            self._runs[work.id] = run, (task := asyncio.create_task(run.execute()))
            task.add_done_callback(functools.partial(self._report_result, work.id))

    def send(self, message: StreamInput | Credit | NestedCallReply) -> None:
        if isinstance(message, Credit) and message.id in self._runs:
            self._runs[message.id][0].credit(message.amount)

    def cancel(self, work_id: int) -> None:
        if work_id in self._runs:
            self._runs[work_id][1].cancel()

    async def ended(self) -> str:
        await self._ended.wait()
        return "was stopped"

    def stop(self) -> None:
        self.kill()

    def kill(self, *, is_hung: bool = False) -> None:
        self._ended.set()
        for work_id in self._runs:
            self.cancel(work_id)

    async def _signature_of(self, step: configuration.Config) -> Signature:
        name, version = configuration.model_of_step(step)
        try:
            with self._engine.call_graph.calling(self._spec.name, name):
                info = await self._engine.acquire(name, version, load=True)
            self._reject_cycle([self._spec.name, name], self._engine.snapshot_version(name, version).spec)
            return info.description.main
        except Error as error:
            raise LoadError(f"it depends on {show(name)}: {error}") from None

    def _reject_cycle(self, path: list[str], spec: ModelSpec) -> None:
        """During a reload the other ensembles in a cycle are serving, so the call graph does not show them waiting."""
        for name, version in spec.dependencies:
            if name in path:
                raise LoadError(f"ensembles may not hold one another in a cycle: {' -> '.join([*path, name])}")
            with contextlib.suppress(NotFound, Unavailable):
                self._reject_cycle([*path, name], self._engine.snapshot_version(name, version).spec)

    def _report_result(self, work_id: int, task: asyncio.Task[WorkResult]) -> None:
        del self._runs[work_id]
        if self._ended.is_set():
            return
        if task.cancelled():
            self._on_results([WorkResult(work_id, failure=CANCELLED)])
        elif (error := task.exception()) is not None:
            failure = Failure("ModelError", "internal error", "".join(traceback.format_exception(error)))
            self._on_results([WorkResult(work_id, failure=failure)])
        else:
            self._on_results([task.result()])


class _EnsembleRun:
    """Runs one request through the ensemble's steps. Each step starts as soon as its inputs exist."""

    def __init__(self, ensemble: EnsembleWorker, work: WorkItem) -> None:
        self._ensemble, self._work = ensemble, work
        self._context = ensemble._context_of(work.id)
        self._steps = ensemble._graph.needed_for(work.outputs)
        self._output_scope = ensemble._graph.scope_of(work.outputs)
        self._result = WorkResult(work.id)
        self._window = STREAM_WINDOW
        self._credited = asyncio.Event()

    async def execute(self) -> WorkResult:
        ensemble = self._ensemble
        inputs = ensemble._reshapes.of_inputs(self._work.inputs)
        tensors = {field.name: _resolved(inputs.get(field.name)) for field in ensemble._signature.inputs}
        try:
            await self._run_scope((), ChainMap(tensors))
        except Error as error:
            failure = Failure.of(type(error)(f"in ensemble {show(ensemble._spec.name)}, {error}"))
            return WorkResult(self._work.id, failure=failure)
        return self._result

    def credit(self, amount: int) -> None:
        self._window += amount
        self._credited.set()

    async def _run_scope(self, scope: Scope, tensors: _Tensors) -> None:
        steps = [step for step in self._steps if step.scope == scope]
        for step in steps:
            for name in () if step.decoupled else step.outputs.values():
                tensors[name] = asyncio.get_running_loop().create_future()
        emitting = [self._emit(tensors)] if scope == self._output_scope else []
        await _gather([*(self._run_step(step, tensors) for step in steps), *emitting])

    async def _run_step(self, step: Step, tensors: _Tensors) -> None:
        given = {name: tensor for name, source in step.inputs.items() if (tensor := await tensors[source]) is not None}
        engine = self._ensemble._engine
        await engine.ensure_loaded(step.model[0])
        signature = engine.describe(*step.model).description.main
        if (signature.method != "predict") != step.decoupled:
            raise ModelError(f"model {show(step.model[0])} has changed whether it is decoupled; reload the ensemble")
        fields = {field.name: field for field in signature.inputs}
        if step.scope and any(name not in given and not fields.get(name, Field(name)).optional for name in step.inputs):
            _resolve_outputs(step, {}, tensors)  # This streamed response lacks an input that the step requires.
            return
        inputs = {name: _fit_batch_axis(tensor, fields.get(name)) for name, tensor in given.items()}
        parameters = self._parameters(signature)
        request = Request(inputs, parameters, tuple(step.outputs), self._work.request_id, context=self._context)
        with engine.call_graph.calling(self._ensemble._spec.name, step.model[0]):
            if not step.decoupled:
                response = await engine.infer(*step.model, request)
                self._result.parameters = response.parameters or self._result.parameters
                _resolve_outputs(step, response.outputs, tensors)
                return
            with contextlib.closing(await engine.stream(*step.model, request)) as stream:
                while (chunk := await stream.receive()) is not None:
                    produced = {tensor: _resolved(chunk.outputs.get(name)) for name, tensor in step.outputs.items()}
                    await self._run_scope(step.output_scope, tensors.new_child(produced))

    async def _emit(self, tensors: _Tensors) -> None:
        ensemble = self._ensemble
        produced = {name: tensor for name in self._work.outputs if (tensor := await tensors[name]) is not None}
        fields = {field.name: field for field in ensemble._signature.outputs}
        reshaped = ensemble._reshapes.of_outputs(produced)
        outputs = {name: _fit_batch_axis(tensor, fields[name]) for name, tensor in reshaped.items()}
        if ensemble._signature.method == "predict":
            self._result.outputs = outputs
        elif outputs:
            while self._window <= 0:
                self._credited.clear()
                await self._credited.wait()
            self._window -= window_cost(outputs)
            ensemble._on_event(Chunk(self._work.id, outputs))

    def _parameters(self, signature: Signature) -> dict[str, Any]:
        """Return the parameters for a step. A native Inferry model gets only the options that it declares."""
        options = {option.name for option in signature.options}
        parameters = self._work.parameters or {}
        return {
            key: parameters[key]
            for key in parameters
            if signature.open_options or key in options or (is_control(key) and key != "method")
        }


def _resolve_outputs(step: Step, outputs: dict[str, RawTensor], tensors: _Tensors) -> None:
    for name, tensor in () if step.decoupled else step.outputs.items():
        if not tensors[tensor].done():
            tensors[tensor].set_result(outputs.get(name))


def _resolved(tensor: RawTensor | None) -> asyncio.Future[RawTensor | None]:
    future: asyncio.Future[RawTensor | None] = asyncio.get_running_loop().create_future()
    future.set_result(tensor)
    return future


def _fit_batch_axis(tensor: RawTensor, field: Field | None) -> RawTensor:
    """Add or remove the batch axis of one row that passes between a model that batches and one that does not.

    Native Inferry models return one element per row as [rows], which Triton models take as [rows, 1].
    """
    if field is None or field.shape is None or field.one_per_row:
        return tensor
    if len(tensor.shape) == 1 and field.shape == (-1, 1):
        return replace(tensor, shape=(*tensor.shape, 1))
    if len(tensor.shape) == len(field.shape) - 1:
        return replace(tensor, shape=(1, *tensor.shape))
    if len(tensor.shape) == len(field.shape) + 1 and tensor.shape[0] == 1:
        return replace(tensor, shape=tensor.shape[1:])
    return tensor


async def _gather(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Run coroutines concurrently. The first failure cancels the rest, and is raised without an exception group."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
