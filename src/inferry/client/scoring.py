"""Runs many independent rows through a model handle, in order, so that a bad row does not fail any other row.

Requests are as large as the model's limits and speed allow, and a few are in flight at a time. A request that fails is
split in half until the faulty rows are isolated. A value that the model always refuses is not sent a second time.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from inferry.client.arguments import Rows
from inferry.client.handle import InferResponse, ModelHandle, model_info
from inferry.client.responses import Responses
from inferry.core import errors
from inferry.core.binding import reshape_rows
from inferry.core.errors import BadRow, Error, ErrorTag, InvalidInput, ModelError, Unavailable, show
from inferry.core.signature import Field, shape_fits
from inferry.core.tensors import Array, elements

#: An array for each output, with one entry per row, or else the error of a single row.
Result: TypeAlias = dict[str, Array] | Error

#: The target duration of a request, which is far below any `timeout_s` and far above a request's overhead.
_TARGET_REQUEST_S = 0.5
_MAX_ROWS = 16_384
_MAX_REMEMBERED_VALUES = 10_000
#: These follow the client's own retries, which take two seconds. They allow a queue to empty or a server to restart.
_BACKOFFS_S = (0.05, 0.2, 1, 2, 4, 8, 15)
_FATAL_ERRORS = (Unavailable, errors.NotFound, errors.Unauthenticated, errors.Forbidden, errors.LoadError)


class Part(Protocol):
    """A sliceable run of rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...

    def inputs(self) -> Mapping[str, Any]:
        """Return, for each input, an array or a list with one entry per row."""


_P = TypeVar("_P", bound=Part)
#: The pending responses and whether the request's tensors lack a row axis, or else the error of building the request.
Sent: TypeAlias = tuple[Responses[InferResponse], bool] | Error


class Scorer:
    """Scores rows with one model, from any thread. `batch_size` asserts that so many rows may share a request."""

    def __init__(
        self,
        handle: ModelHandle,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        info = model_info(handle)
        self.signature = signature = info.description.main
        self._handle, self._outputs, self._parameters = handle, outputs, parameters
        self._fields = {field.name: field for field in (*signature.all_inputs, signature.features) if field}
        self._repeatable = info.repeatable
        self._option_names = {option.name for option in signature.options}
        known = [field.name for field in signature.outputs]
        for name in () if signature.open_outputs else outputs:
            if name not in known:
                listed = ", ".join(map(show, known))
                raise InvalidInput(f"model {show(handle.name)} has no output {show(name)}; its outputs are {listed}")
        by_row = any(field.one_per_row and not field.nullable for field in signature.inputs)
        max_rows = signature.max_rows or (0 if info.native else signature.max_batch_size) or _MAX_ROWS
        self._has_rows = bool(signature.max_batch_size or signature.max_rows or by_row or batch_size)
        #: Whether rows are sent one at a time only because nothing says that they are independent.
        self.sends_rows_singly = signature.method == "predict" and not (
            batch_size or (self._has_rows and info.repeatable)
        )
        one_at_a_time = self.sends_rows_singly or signature.method != "predict"
        self._limit = 1 if one_at_a_time else min(batch_size or max_rows, max_rows)
        self._size = min(self._limit, 16)
        #: The most requests that are sent ahead of the one that is awaited. Other clients may have to wait for them.
        self.max_sent_ahead = 16
        #: By input and by the `repr` of a value, why the model refuses every row that has that value.
        self._refused: dict[str, dict[str, str]] = {}

    def run(self, chunks: Iterable[_P]) -> Generator[tuple[_P, Result], None, None]:
        """Yield parts, which cover every row once, with their results. Raise an error that no single row caused."""
        in_flight: deque[tuple[_P, Sent]] = deque()
        since = time.monotonic()
        try:
            for part in itertools.chain(self._parts(chunks), [None]):
                if part is not None:
                    in_flight.append((part, self._send(part)))
                while len(in_flight) > (0 if part is None else min(self.max_sent_ahead, max(1, 128 // self._size))):
                    oldest, sent = in_flight.popleft()
                    yield from self._resolve(oldest, sent)
                    seconds, since = time.monotonic() - since, time.monotonic()
                    self._adjust_size(len(oldest), seconds)
        finally:
            for _, sent in in_flight:
                if not isinstance(sent, Error):
                    sent[0].close()

    def _parts(self, chunks: Iterable[_P]) -> Iterator[_P]:
        for chunk in chunks:
            start = 0
            while start < len(chunk):
                stop = start + self._size
                yield chunk[start:stop]
                start = stop

    def _adjust_size(self, rows: int, seconds: float) -> None:
        fitting = int(rows * _TARGET_REQUEST_S / max(seconds, 1e-6))
        if fitting > self._size or seconds > 2 * _TARGET_REQUEST_S:
            self._size = max(1, min(fitting, max(8 * rows, self._size), self._limit))

    def _send(self, part: Part) -> Sent:
        try:
            inputs, whole = {}, False
            for name, values in part.inputs().items():
                if (causes := self._refused.get(name)) and (
                    cause := next(filter(None, map(causes.get, _keys(values))), "")
                ):
                    return InvalidInput(cause)
                if (field := self._fields.get(name)) is None:
                    inputs[name] = values
                elif field.kind == "json":
                    inputs[name] = Rows(values)
                elif not self._has_rows and (tensor := _as_whole_tensor(values, field)) is not None:
                    inputs[name], whole = tensor, True
                else:
                    inputs[name] = reshape_rows(values, field)
            return self._handle.infer(inputs, parameters=self._parameters, outputs=self._outputs), whole
        except Error as error:
            return error

    def _fails_every_row(self, error: Error, part: Part) -> bool:
        """An option that is given as a column may be wrong in one row only."""
        is_about_options = ErrorTag.OPTIONS in error.tags and self._option_names.isdisjoint(part.inputs())
        return is_about_options or isinstance(error, _FATAL_ERRORS)

    def _resolve(self, part: _P, sent: Sent) -> Iterator[tuple[_P, Result]]:
        for backoff in (*_BACKOFFS_S, None):
            result = self._receive(sent, len(part))
            may_retry = type(result) is Unavailable or (isinstance(result, Unavailable) and self._repeatable)
            if backoff is None or not may_retry:
                break
            time.sleep(backoff)
            sent = self._send(part)
        if isinstance(result, Error) and self._fails_every_row(result, part):
            raise result
        if isinstance(result, BadRow) and (values := part.inputs().get(result.column)) is not None:
            causes = self._refused.setdefault(result.column, {})
            if len(causes) < _MAX_REMEMBERED_VALUES:
                causes |= dict.fromkeys(_keys(values[result.row : result.row + 1]), result.cause)
        if len(part) == 1 or not isinstance(result, Error):
            yield part, result
        elif self._should_split(sent):
            for half in (part[: len(part) // 2], part[len(part) // 2 :]):
                yield from self._resolve(half, self._send(half))
        else:
            shared = Error(f"a request of {len(part)} rows has failed, and may not be repeated: {result}")
            yield from ((part[row : row + 1], shared) for row in range(len(part)))

    def _should_split(self, failed: Sent) -> bool:
        return self._repeatable or isinstance(failed, Error)

    def _receive(self, sent: Sent, rows: int) -> Result:
        if isinstance(sent, Error):
            return sent
        try:
            with sent[0] as responses:
                chunks = [response.outputs for response in responses if response.outputs]
        except Error as error:
            return error.with_traceback(None)
        if self.signature.method != "predict":
            return _merge_chunks(chunks, self._outputs or [each.name for each in self.signature.outputs])
        outputs = chunks[0] if chunks else {}
        if rows == 1:
            return {name: each[None] if sent[1] or each.shape[:1] != (1,) else each for name, each in outputs.items()}
        if any(each.shape[:1] != (rows,) for each in outputs.values()):
            return ModelError(f"the model did not give one result for each of {rows} rows")
        return outputs


def _keys(values: Any) -> Iterator[str]:
    """A value's `repr` serves as its key, because NaN does not equal itself."""
    return map(repr, values.tolist() if isinstance(values, np.ndarray) else values)


def _as_whole_tensor(values: Any, field: Field) -> Array | None:
    """Return the single row as the whole tensor, if the declared shape has no room for a row axis."""
    if field.kind != "tensor" or field.shape is None:
        return None
    row = values[0] if isinstance(values[0], np.ndarray) else np.array(values[0], getattr(values, "dtype", object))
    if row.ndim != len(field.shape) and field.shape[:1] in ((-1,), (1,)):
        return None
    if row.ndim <= 1 and not shape_fits(row.shape, field.shape):
        with contextlib.suppress(ValueError):
            return row.reshape(field.shape)
    return row


def _merge_chunks(chunks: list[dict[str, Array]], names: Sequence[str]) -> dict[str, Array]:
    """Merge a stream into one row. Text is joined, and any other output becomes a list with an entry per chunk."""
    pieces: dict[str, list[Any]] = {}
    for chunk in chunks:
        for name, array in chunk.items():
            pieces.setdefault(name, []).append(array[0] if array.shape[:1] == (1,) else array)
    joined = {name: "".join(each) if {*map(type, each)} == {str} else each for name, each in pieces.items()}
    return {name: elements([value], (1,)) for name, value in (dict.fromkeys(names) | joined).items()}
