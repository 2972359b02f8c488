"""Runs one batch in a worker: joins its requests, calls the model, and gives each request its own rows."""

import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from itertools import chain
from operator import attrgetter
from types import CoroutineType
from typing import Any, cast

from inferry.authoring.results import Rows, join_rows
from inferry.core.errors import BadRow, ErrorTag, InvalidInput, ModelError, show, suggest
from inferry.core.failure import Failure
from inferry.core.tensors import RawTensor, concatenate, copied, split
from inferry.ipc.messages import Batch, WorkItem, WorkResult
from inferry.runtimes.base import Outputs, Runtime
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.failures import describe

_WANTED, _ROWS = attrgetter("outputs"), attrgetter("rows")


class BatchExecutor:
    """`report` gets the answers of each call of the model before the next call starts.

    `run` suspends only where the model's method is async. `limit` wraps each such call in its timeout.
    `shared_inputs` is only for a method that has ended by the time that its requests are answered.
    """

    def __init__(
        self,
        runtime: Runtime,
        report: Callable[[list[WorkResult]], None],
        *,
        repeatable: bool,
        limit: Callable[[Coroutine[Any, Any, Outputs]], Awaitable[Outputs]] = lambda call: call,
        shared_inputs: CopyOnWriteInputs | None = None,
    ) -> None:
        self._shared_inputs = shared_inputs
        self._limit = limit
        self._runtime = runtime
        self._report = report
        self._repeatable = repeatable
        signatures = runtime.description.signatures.values()
        self._unbatched = {field.name for signature in signatures for field in signature.inputs if field.unbatched}

    async def run(self, batch: Batch) -> None:
        fit = batch.work
        if (check := self._runtime.checks.get(batch.method)) is not None:
            fit, refused = [], []
            for work in batch.work:
                try:
                    check(work.inputs)
                    fit.append(work)
                except Exception as error:
                    refused.append(WorkResult(work.id, failure=describe(error)))
            if refused:
                self._report(refused)
        if fit:
            await self._attempt(batch, fit)

    async def _attempt(self, batch: Batch, group: list[WorkItem]) -> None:
        try:
            answers = await self._answers(batch, group)
        except BaseException as error:  # A model's sys.exit() or cancelled task fails a request, not a worker.
            failure = describe(error)
            is_shared = len(group) > 1 and failure.fatal_cause is None
            if is_shared and not self._repeatable:
                # The exception's message may quote another caller's data.
                message = f"{type(error).__name__} in a batch that this request shared; the model is not repeatable"
                failure = Failure("ModelError", message, "".join(traceback.format_exception(error)))
            halve = is_shared and self._repeatable
            answers = [] if halve else [WorkResult(work.id, failure=failure) for work in group]
        if self._shared_inputs is not None:
            self._shared_inputs.settle()
        self._report(answers)
        if not answers:
            await self._attempt(batch, group[: len(group) // 2])
            await self._attempt(batch, group[len(group) // 2 :])

    async def _answers(self, batch: Batch, group: list[WorkItem]) -> list[WorkResult]:
        limit = self._runtime.description.signatures[batch.method].max_batch_size
        if self._unbatched and not self._unbatched.isdisjoint(group[0].inputs):
            limit = 0
        asked = dict.fromkeys(map(_WANTED, group))
        wanted = list(dict.fromkeys(chain.from_iterable(asked)))
        inputs = self._joined(group)
        counts = list(map(_ROWS, group))
        rows = sum(counts)
        if limit and rows > limit:
            outputs = await self._in_parts(batch, inputs, wanted, rows, limit)
        else:
            outputs = await self._call(batch, inputs, wanted, rows)
        if limit:
            _count_rows(batch.method, outputs, rows)
        if len(wanted) == 1 and type(whole := outputs.get(name := wanted[0])) is RawTensor and all(asked):
            if len(group) == 1:  # The commonest answers, with nothing to look at in each.
                return [WorkResult(group[0].id, {name: whole})]
            return [WorkResult(work.id, {name: share}) for work, share in zip(group, split(whole, counts), strict=True)]
        parts = {name: _share_out(output, counts) for name, output in outputs.items()}
        answers = []
        for index, work in enumerate(group):
            try:
                own = {}
                for name in work.outputs or parts:
                    part = parts[name][index]
                    own[name] = join_rows(name, part) if isinstance(part, list) else part
                answers.append(WorkResult(work.id, own))
            except KeyError as error:
                answers.append(WorkResult(work.id, failure=self._absent(batch.method, error.args[0], list(parts))))
            except ModelError as error:
                answers.append(WorkResult(work.id, failure=describe(error)))
        return answers

    def _joined(self, group: list[WorkItem]) -> dict[str, RawTensor]:
        """Also the one copy out of shared memory: the model may change its inputs, or keep them."""
        if len(group) > 1:
            return {name: concatenate([work.inputs[name] for work in group]) for name in group[0].inputs}
        shared_inputs = self._shared_inputs
        return {
            name: (shared_inputs and shared_inputs.lend(each)) or copied(each) for name, each in group[0].inputs.items()
        }

    async def _call(self, batch: Batch, inputs: dict[str, RawTensor], wanted: list[str], rows: int) -> Outputs:
        outputs = self._runtime.run(batch.method, inputs, batch.options, wanted, rows)
        return await self._limit(outputs) if isinstance(outputs, CoroutineType) else cast(Outputs, outputs)

    async def _in_parts(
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
            _count_rows(batch.method, outputs, count)
            for name, output in outputs.items():
                pieces.setdefault(name, []).extend(output if isinstance(output, list) else [output])
        return {name: join_rows(name, tensors) for name, tensors in pieces.items()}

    def _absent(self, method: str, name: str, given: list[str]) -> Failure:
        if self._runtime.description.signatures[method].open_outputs:
            return describe(
                InvalidInput(f"unexpected inference output {show(name)}; {suggest(name, given)}").tagged(
                    ErrorTag.UNKNOWN_OPTION
                )
            )
        return describe(ModelError(f"{method} returned no {show(name)}, which its signature declares"))


def _count_rows(method: str, outputs: Outputs, rows: int) -> None:
    for name, output in outputs.items():
        count = len(output) if isinstance(output, list) else output.shape[0] if output.shape else None
        if count != rows:
            got = "a single value" if count is None else f"{count} rows"
            raise ModelError(f"{method} returned {got} of {show(name)} for {rows} rows; return one a row, in order")


def _share_out(output: RawTensor | Rows, counts: list[int]) -> Sequence[RawTensor | Rows]:
    if len(counts) == 1:
        return [output]
    if not isinstance(output, list):
        return split(output, counts)
    rows = iter(output)
    return [[next(rows) for _ in range(count)] for count in counts]
