"""Runs one batch in a worker: joins its requests, calls the model, and gives each request its own rows."""

import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from itertools import chain
from operator import attrgetter
from types import CoroutineType
from typing import Any, TypeAlias, cast

from inferry.authoring.results import Rows, join_rows
from inferry.core.errors import BadRow, ErrorTag, InvalidInput, ModelError, show, suggest
from inferry.core.failure import Failure
from inferry.core.tensors import RawTensor, concatenate, copied, split
from inferry.ipc.messages import Batch, WorkItem, WorkResult
from inferry.runtimes.base import Outputs, Runtime
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.failures import describe

Report: TypeAlias = Callable[[list[WorkResult]], None]

_OUTPUTS, _ROWS = attrgetter("outputs"), attrgetter("rows")


class BatchExecutor:
    """Runs batches. If a batch of a repeatable model fails, each half is retried to isolate the bad request.

    `report` gets the results of each call of the model before the next call starts. `run` suspends only if the
    model's method is async, and `with_timeout` wraps each such call. Pass `shared_inputs` only for a method that has
    returned by the time that its results are sent.
    """

    def __init__(
        self,
        runtime: Runtime,
        report: Report,
        *,
        repeatable: bool,
        with_timeout: Callable[[Coroutine[Any, Any, Outputs]], Awaitable[Outputs]] = lambda call: call,
        shared_inputs: CopyOnWriteInputs | None = None,
    ) -> None:
        self._shared_inputs = shared_inputs
        self._with_timeout = with_timeout
        self._runtime = runtime
        self._report = report
        self._repeatable = repeatable
        signatures = runtime.description.signatures.values()
        self._unbatched = {field.name for signature in signatures for field in signature.inputs if field.unbatched}

    async def run(self, batch: Batch) -> None:
        valid = batch.work
        if (check := self._runtime.checks.get(batch.method)) is not None:
            valid, refused = [], []
            for work in batch.work:
                try:
                    check(work.inputs)
                    valid.append(work)
                except Exception as error:
                    refused.append(WorkResult(work.id, failure=describe(error)))
            if refused:
                self._report(refused)
        if valid:
            await self._attempt(batch, valid)

    async def _attempt(self, batch: Batch, group: list[WorkItem]) -> None:
        try:
            results = await self._run_group(batch, group)
        except BaseException as error:  # A model's sys.exit() or cancelled task fails a request, not a worker.
            failure = describe(error)
            is_shared = len(group) > 1 and failure.fatal_cause is None
            if is_shared and not self._repeatable:
                # The exception's message may quote another client's data.
                message = f"{type(error).__name__} in a batch that this request shared; the model is not repeatable"
                failure = Failure("ModelError", message, "".join(traceback.format_exception(error)))
            halve = is_shared and self._repeatable
            results = [] if halve else [WorkResult(work.id, failure=failure) for work in group]
        if self._shared_inputs is not None:
            self._shared_inputs.copy_retained()
        self._report(results)
        if not results:
            await self._attempt(batch, group[: len(group) // 2])
            await self._attempt(batch, group[len(group) // 2 :])

    async def _run_group(self, batch: Batch, group: list[WorkItem]) -> list[WorkResult]:
        limit = self._runtime.description.signatures[batch.method].max_batch_size
        if self._unbatched and not self._unbatched.isdisjoint(group[0].inputs):
            limit = 0
        asked = dict.fromkeys(map(_OUTPUTS, group))
        wanted = list(dict.fromkeys(chain.from_iterable(asked)))
        inputs = self._join_inputs(group)
        counts = list(map(_ROWS, group))
        rows = sum(counts)
        if limit and rows > limit:
            outputs = await self._call_in_parts(batch, inputs, wanted, rows, limit)
        else:
            outputs = await self._call(batch, inputs, wanted, rows)
        if limit:
            _check_row_count(batch.method, outputs, rows)
        if len(wanted) == 1 and type(whole := outputs.get(name := wanted[0])) is RawTensor and all(asked):
            if len(group) == 1:  # This is the common case, in which no request needs its outputs selected.
                return [WorkResult(group[0].id, {name: whole})]
            return [WorkResult(work.id, {name: share}) for work, share in zip(group, split(whole, counts), strict=True)]
        parts = {name: _split_output(output, counts) for name, output in outputs.items()}
        results = []
        for index, work in enumerate(group):
            try:
                selected = {}
                for name in work.outputs or parts:
                    part = parts[name][index]
                    selected[name] = join_rows(name, part) if isinstance(part, list) else part
                results.append(WorkResult(work.id, selected))
            except KeyError as error:
                failure = self._missing_output(batch.method, error.args[0], list(parts))
                results.append(WorkResult(work.id, failure=failure))
            except ModelError as error:
                results.append(WorkResult(work.id, failure=describe(error)))
        return results

    def _join_inputs(self, group: list[WorkItem]) -> dict[str, RawTensor]:
        """Join the inputs. This is also the one copy out of shared memory, since the model may change or keep them."""
        if len(group) > 1:
            return {name: concatenate([work.inputs[name] for work in group]) for name in group[0].inputs}
        shared = self._shared_inputs
        return {name: (shared and shared.map_input(each)) or copied(each) for name, each in group[0].inputs.items()}

    async def _call(self, batch: Batch, inputs: dict[str, RawTensor], wanted: list[str], rows: int) -> Outputs:
        outputs = self._runtime.run(batch.method, inputs, batch.options, wanted, rows)
        return await self._with_timeout(outputs) if isinstance(outputs, CoroutineType) else cast(Outputs, outputs)

    async def _call_in_parts(
        self, batch: Batch, inputs: dict[str, RawTensor], wanted: list[str], rows: int, limit: int
    ) -> Outputs:
        """Run a request that has more rows than one call may take."""
        counts = [min(limit, rows - start) for start in range(0, rows, limit)]
        parts = {name: split(tensor, counts) for name, tensor in inputs.items()}
        pieces: dict[str, Rows] = {}
        for index, count in enumerate(counts):
            part = {name: tensors[index] for name, tensors in parts.items()}
            try:
                outputs = await self._call(batch, part, wanted, count)
            except BadRow as error:
                raise error.moved_to(index * limit + error.row, rows) from None
            _check_row_count(batch.method, outputs, count)
            for name, output in outputs.items():
                pieces.setdefault(name, []).extend(output if isinstance(output, list) else [output])
        return {name: join_rows(name, tensors) for name, tensors in pieces.items()}

    def _missing_output(self, method: str, name: str, given: list[str]) -> Failure:
        if self._runtime.description.signatures[method].open_outputs:
            message = f"unexpected inference output {show(name)}; {suggest(name, given)}"
            return describe(InvalidInput(message).tagged(ErrorTag.UNKNOWN_OPTION))
        return describe(ModelError(f"{method} returned no {show(name)}, which its signature declares"))


def _check_row_count(method: str, outputs: Outputs, rows: int) -> None:
    for name, output in outputs.items():
        count = len(output) if isinstance(output, list) else output.shape[0] if output.shape else None
        if count != rows:
            got = "a single value" if count is None else f"{count} rows"
            raise ModelError(f"{method} returned {got} of {show(name)} for {rows} rows; return one a row, in order")


def _split_output(output: RawTensor | Rows, counts: list[int]) -> Sequence[RawTensor | Rows]:
    if len(counts) == 1:
        return [output]
    if not isinstance(output, list):
        return split(output, counts)
    rows = iter(output)
    return [[next(rows) for _ in range(count)] for count in counts]
