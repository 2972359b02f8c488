"""Runs one batch in a worker: joins its requests, calls the model, and gives each request its own rows."""

import traceback
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from types import CoroutineType
from typing import Any, TypeAlias, cast

from msgspec.structs import replace

from inferry.authoring.results import Rows, join_rows
from inferry.core.errors import BadRow, ErrorTag, InvalidInput, ModelError, show, suggest
from inferry.core.failure import Failure
from inferry.core.tensors import RawTensor, byte_size, concatenate, copied, split
from inferry.ipc.messages import MAX_JOINED_BYTES, AnyBatch, Batch, JoinedBatch, JoinedResults, WorkItem, WorkResult
from inferry.runtimes.base import Outputs, Runtime
from inferry.workers.copy_on_write import CopyOnWriteInputs
from inferry.workers.failures import describe

Report: TypeAlias = Callable[[list[WorkResult]], None]

_OUTPUTS, _ROWS = attrgetter("outputs"), attrgetter("rows")


class BatchExecutor:
    """Runs batches. If a batch of a repeatable model fails, each half is retried to isolate the bad request.

    The results of each call of the model are reported before the next call starts: to `report_joined`, if that is
    given and they need no separating, and otherwise to `report`. `run` suspends only if the model's method is async,
    and `with_timeout` wraps each such call. Pass `shared_inputs` only for a method that has returned by the time that
    its results are sent.
    """

    def __init__(
        self,
        runtime: Runtime,
        report: Report,
        *,
        repeatable: bool,
        report_joined: Callable[[JoinedResults], None] | None = None,
        with_timeout: Callable[[Coroutine[Any, Any, Outputs]], Awaitable[Outputs]] = lambda call: call,
        shared_inputs: CopyOnWriteInputs | None = None,
    ) -> None:
        self._shared_inputs = shared_inputs
        self._with_timeout = with_timeout
        self._runtime = runtime
        self._report = report
        self._report_joined = report_joined or (lambda results: report(results.separated()))
        self._repeatable = repeatable
        signatures = runtime.description.signatures.values()
        self._unbatched = {field.name for signature in signatures for field in signature.inputs if field.unbatched}

    async def run(self, batch: AnyBatch) -> None:
        if (check := self._runtime.checks.get(batch.method)) is not None:
            batch = self._without_refused(batch.separated(), check)
        # The batches that are still to run. The last one is next.
        remaining = [batch] if batch.ids else []
        while remaining:
            batch = remaining.pop()
            results: list[WorkResult] | JoinedResults
            try:
                results = await self._run_once(batch)
            except BaseException as error:  # A model's sys.exit() or cancelled task fails a request, not a worker.
                results = self._fail(batch.ids, error)
            if self._shared_inputs is not None:
                self._shared_inputs.copy_retained()
            if isinstance(results, JoinedResults):
                self._report_joined(results)
                continue
            self._report(results)
            if not results:
                batch = batch.separated()
                middle = len(batch.work) // 2
                remaining += replace(batch, work=batch.work[middle:]), replace(batch, work=batch.work[:middle])

    def _without_refused(self, batch: Batch, check: Callable[[Mapping[str, RawTensor]], None]) -> Batch:
        valid, refused = [], []
        for work in batch.work:
            try:
                check(work.inputs)
                valid.append(work)
            except Exception as error:
                refused.append(WorkResult(work.id, failure=describe(error)))
        if refused:
            self._report(refused)
        return replace(batch, work=valid)

    def _fail(self, ids: list[int], error: BaseException) -> list[WorkResult]:
        """Return a failure for each request, or no results if the batch is to be retried in halves."""
        failure = describe(error)
        if len(ids) > 1 and failure.fatal_cause is None:
            if self._repeatable:
                return []
            # The exception's message may quote another client's data.
            message = f"{type(error).__name__} in a batch that this request shared; the model is not repeatable"
            failure = Failure("ModelError", message, "".join(traceback.format_exception(error)))
        return [WorkResult(id, failure=failure) for id in ids]

    async def _run_once(self, batch: AnyBatch) -> list[WorkResult] | JoinedResults:
        # The model gets its own copy of the inputs, which it may change or keep.
        if isinstance(batch, JoinedBatch):
            inputs = {name: copied(tensor) for name, tensor in batch.inputs.items()}
            counts, asked = batch.rows, [batch.outputs] * len(batch.rows)
            wanted: Sequence[str] = batch.outputs
        else:
            inputs = self._join_inputs(batch.work)
            counts, asked = list(map(_ROWS, batch.work)), list(map(_OUTPUTS, batch.work))
            wanted = list(dict.fromkeys(chain.from_iterable(asked)))
        limit, rows = self._runtime.description.signatures[batch.method].max_batch_size, sum(counts)
        if self._unbatched and not self._unbatched.isdisjoint(inputs):
            limit = 0
        if limit and rows > limit:
            outputs = await self._call_in_parts(batch, inputs, wanted, rows, limit)
        else:
            outputs = await self._call(batch, inputs, wanted, rows)
        if limit:
            _check_row_count(batch.method, outputs, rows)
        if asked.count(asked[0]) == len(asked) and (whole := _select_whole(outputs, asked[0])):
            return JoinedResults(batch.ids, counts, whole)
        return self._separate(batch.method, batch.ids, asked, counts, outputs)

    def _separate(
        self, method: str, ids: list[int], asked: list[tuple[str, ...]], counts: list[int], outputs: Outputs
    ) -> list[WorkResult]:
        """Give each request its own rows of the outputs that it has asked for."""
        parts = {name: _split_output(output, counts) for name, output in outputs.items()}
        results = []
        for index, (id, names) in enumerate(zip(ids, asked, strict=True)):
            try:
                selected = {}
                for name in names or parts:
                    part = parts[name][index]
                    selected[name] = join_rows(name, part) if isinstance(part, list) else part
                results.append(WorkResult(id, selected))
            except KeyError as error:
                results.append(WorkResult(id, failure=self._missing_output(method, error.args[0], list(parts))))
            except ModelError as error:
                results.append(WorkResult(id, failure=describe(error)))
        return results

    def _join_inputs(self, group: list[WorkItem]) -> dict[str, RawTensor]:
        """Join the inputs. This is also the one copy out of shared memory."""
        if len(group) > 1:
            return {name: concatenate([work.inputs[name] for work in group]) for name in group[0].inputs}
        shared = self._shared_inputs
        return {name: (shared and shared.map_input(each)) or copied(each) for name, each in group[0].inputs.items()}

    async def _call(self, batch: AnyBatch, inputs: dict[str, RawTensor], wanted: Sequence[str], rows: int) -> Outputs:
        outputs = self._runtime.run(batch.method, inputs, batch.options, wanted, rows)
        return await self._with_timeout(outputs) if isinstance(outputs, CoroutineType) else cast(Outputs, outputs)

    async def _call_in_parts(
        self, batch: AnyBatch, inputs: dict[str, RawTensor], wanted: Sequence[str], rows: int, limit: int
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


def _select_whole(outputs: Outputs, names: Sequence[str]) -> dict[str, RawTensor] | None:
    """Return the named outputs, or all if none is named, provided that they are small tensors for the whole batch."""
    selected, size = {}, 0
    for name in names or outputs:
        if type(tensor := outputs.get(name)) is not RawTensor:
            return None
        selected[name] = tensor
        size += byte_size(tensor)
    return selected if size <= MAX_JOINED_BYTES else None


def _split_output(output: RawTensor | Rows, counts: list[int]) -> Sequence[RawTensor | Rows]:
    if len(counts) == 1:
        return [output]
    if not isinstance(output, list):
        return split(output, counts)
    rows = iter(output)
    return [[next(rows) for _ in range(count)] for count in counts]
