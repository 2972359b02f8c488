"""Runs many independent rows through a model handle, in order, so that a bad row costs no other its answer.

Rows go in requests as large as the model allows and its speed suits, a few of them under way at a time. A request that
fails is halved until the rows at fault stand alone.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from inferry.client.arguments import Rows
from inferry.client.handle import InferResponse, ModelHandle, served_by
from inferry.client.responses import Responses
from inferry.core import errors
from inferry.core.binding import fit_rows
from inferry.core.errors import Error, ErrorTag, InvalidInput, ModelError, Unavailable, show
from inferry.core.signature import Field, shape_fits
from inferry.core.tensors import Array, elements

#: By output, an array with one entry a row; or the error of a single row.
Result: TypeAlias = dict[str, Array] | Error

#: Far below any `timeout_s`, and far above the cost of a request.
_SECONDS_A_REQUEST = 0.5
_MAX_ROWS = 16_384
#: After the client's own, which are over in two seconds: long enough for a queue to empty or a server to restart.
_PAUSES_S = (0.05, 0.2, 1, 2, 4, 8, 15)
_NO_ROWS_FAULT = (Unavailable, errors.NotFound, errors.Unauthenticated, errors.Forbidden, errors.LoadError)


class Part(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...

    def inputs(self) -> Mapping[str, Any]:
        """By name, an array or a list with one entry a row."""


_P = TypeVar("_P", bound=Part)
#: The responses to come, and whether the request's tensors have no axis of rows.
_Sent: TypeAlias = tuple[Responses[InferResponse], bool] | Error


class Scorer:
    """Threads may share it. `batch_size` is the user's word that so many rows may go together."""

    def __init__(
        self,
        handle: ModelHandle,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        served = served_by(handle)
        self.signature = signature = served.description.main
        self._handle, self._outputs, self._parameters = handle, outputs, parameters
        self._fields = {field.name: field for field in (*signature.all_inputs, signature.features) if field}
        self._repeatable = served.repeatable
        self._option_names = {option.name for option in signature.options}
        known = [field.name for field in signature.outputs]
        for name in () if signature.open_outputs else outputs:
            if name not in known:
                listed = ", ".join(map(show, known))
                raise InvalidInput(f"model {show(handle.name)} has no output {show(name)}; its outputs are {listed}")
        by_row = any(field.one_a_row and not field.nullable for field in signature.inputs)
        most = signature.max_rows or (0 if served.native else signature.max_batch_size) or _MAX_ROWS
        self._has_rows = bool(signature.max_batch_size or signature.max_rows or by_row or batch_size)
        #: Whether rows go one by one only because nothing says that they are independent.
        self.is_cautious = signature.method == "predict" and not (batch_size or (self._has_rows and served.repeatable))
        alone = self.is_cautious or signature.method != "predict"
        self._limit = 1 if alone else min(batch_size or most, most)
        self._size = min(self._limit, 16)

    def run(self, chunks: Iterable[_P]) -> Iterator[tuple[_P, Result]]:
        """Every row is in exactly one part of what it gives. It raises an error that is no row's fault."""
        under_way: deque[tuple[_P, _Sent]] = deque()
        since = time.monotonic()
        try:
            for part in itertools.chain(self._parts(chunks), [None]):
                if part is not None:
                    under_way.append((part, self._send(part)))
                while len(under_way) > (0 if part is None else max(1, min(16, 128 // self._size))):
                    oldest, sent = under_way.popleft()
                    yield from self._settle(oldest, sent)
                    seconds, since = time.monotonic() - since, time.monotonic()
                    self._pace(len(oldest), seconds)
        finally:
            for _, sent in under_way:
                if not isinstance(sent, Error):
                    sent[0].close()

    def _parts(self, chunks: Iterable[_P]) -> Iterator[_P]:
        for chunk in chunks:
            start = 0
            while start < len(chunk):
                stop = start + self._size
                yield chunk[start:stop]
                start = stop

    def _pace(self, rows: int, seconds: float) -> None:
        fitting = int(rows * _SECONDS_A_REQUEST / max(seconds, 1e-6))
        if fitting > self._size or seconds > 2 * _SECONDS_A_REQUEST:
            self._size = max(1, min(fitting, max(8 * rows, self._size), self._limit))

    def _send(self, part: Part) -> _Sent:
        try:
            inputs, whole = {}, False
            for name, values in part.inputs().items():
                if (field := self._fields.get(name)) is None:
                    inputs[name] = values
                elif field.kind == "json":
                    inputs[name] = Rows(values)
                elif not self._has_rows and (tensor := _as_whole_tensor(values, field)) is not None:
                    inputs[name], whole = tensor, True
                else:
                    inputs[name] = fit_rows(values, field)
            return self._handle.infer(inputs, parameters=self._parameters, outputs=self._outputs), whole
        except Error as error:
            return error

    def _fails_every_row(self, error: Error, part: Part) -> bool:
        """An option that is given as a column may be wrong in one row only."""
        is_about_options = ErrorTag.OPTIONS in error.tags and self._option_names.isdisjoint(part.inputs())
        return is_about_options or isinstance(error, _NO_ROWS_FAULT)

    def _settle(self, part: _P, sent: _Sent) -> Iterator[tuple[_P, Result]]:
        for pause in (*_PAUSES_S, None):
            result = self._receive(sent, len(part))
            if pause is None or not (
                type(result) is Unavailable or (isinstance(result, Unavailable) and self._repeatable)
            ):
                break
            time.sleep(pause)
            sent = self._send(part)
        if isinstance(result, Error) and self._fails_every_row(result, part):
            raise result
        if len(part) == 1 or not isinstance(result, Error):
            yield part, result
        elif self._repeatable or isinstance(sent, Error):
            for half in (part[: len(part) // 2], part[len(part) // 2 :]):
                yield from self._settle(half, self._send(half))
        else:
            yield from ((part[row : row + 1], result) for row in range(len(part)))

    def _receive(self, sent: _Sent, rows: int) -> Result:
        if isinstance(sent, Error):
            return sent
        try:
            with sent[0] as responses:
                chunks = [response.outputs for response in responses if response.outputs]
        except Error as error:
            return error.with_traceback(None)
        if self.signature.method != "predict":
            return _gathered(chunks, self._outputs or [each.name for each in self.signature.outputs])
        outputs = chunks[0] if chunks else {}
        if rows == 1:
            return {name: each[None] if sent[1] or each.shape[:1] != (1,) else each for name, each in outputs.items()}
        if any(each.shape[:1] != (rows,) for each in outputs.values()):
            return ModelError(f"the model did not give one result for each of {rows} rows")
        return outputs


def _as_whole_tensor(values: Any, field: Field) -> Array | None:
    """The one row as the tensor itself, if the declared shape leaves no place for an axis of rows."""
    if field.kind != "tensor" or field.shape is None:
        return None
    row = values[0] if isinstance(values[0], np.ndarray) else np.array(values[0], getattr(values, "dtype", object))
    if row.ndim != len(field.shape) and field.shape[:1] in ((-1,), (1,)):
        return None
    if row.ndim <= 1 and not shape_fits(row.shape, field.shape):
        with contextlib.suppress(ValueError):
            return row.reshape(field.shape)
    return row


def _gathered(chunks: list[dict[str, Array]], names: Sequence[str]) -> dict[str, Array]:
    """A stream as one row: its text run together, and any other output as a list with an entry for each chunk."""
    pieces: dict[str, list[Any]] = {}
    for chunk in chunks:
        for name, array in chunk.items():
            pieces.setdefault(name, []).append(array[0] if array.shape[:1] == (1,) else array)
    joined = {name: "".join(each) if {*map(type, each)} == {str} else each for name, each in pieces.items()}
    return {name: elements([value], (1,)) for name, value in (dict.fromkeys(names) | joined).items()}
