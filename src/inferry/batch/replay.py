"""Reads a model's prediction log as the input of a batch run, so that another version can answer the same requests.

Each request is sent again with the same rows, datatypes and options, since an answer may depend on all three.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from inferry.batch.rows import Reject, Rows
from inferry.batch.sources import Chunks, Source
from inferry.client.arguments import Rows as JsonRows
from inferry.client.handle import ModelHandle
from inferry.client.scoring import Part, Scorer, Sent
from inferry.core.errors import Error, InvalidInput
from inferry.core.prediction_log import FILE_NAME, LoggedRow
from inferry.core.signature import Signature
from inferry.core.tensors import STORAGE
from inferry.tables.layout import Choices
from inferry.wire.instances import unwrap_bytes
from inferry.wire.json import decode_trusted

_P = TypeVar("_P", bound=Part)
_FIELDS = ("time", "id", "row", "version")
_DECODER = msgspec.json.Decoder(LoggedRow)


@dataclasses.dataclass(frozen=True)
class LoggedRequest(Rows):
    """The lines of one request."""

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Whether the request's one line holds whole tensors, and not a row of each.
    is_whole: bool = False


def log_files(path: Path) -> list[Path]:
    """Return the files of a prediction log, oldest first, or nothing if the path is not a log or one of its files."""
    if not path.is_dir():
        return [path] if FILE_NAME.fullmatch(path.name) else []
    if files := sorted(each for each in path.iterdir() if FILE_NAME.fullmatch(each.name)):
        return files
    if nested := next((each for each in path.glob("*/predictions-*") if FILE_NAME.fullmatch(each.name)), None):
        raise InvalidInput(f"it holds a log for each model; choose one, such as {nested.parent}")
    return []


class Replay(Source):
    """Yields a chunk for each logged request. The request's fields and its logged outputs are copied to the output."""

    def __init__(self, files: list[Path], signature: Signature, choices: Choices) -> None:
        super().__init__(files[0], signature, choices)
        self._files = files
        self._fields = {field.name: field for field in (*signature.all_inputs, signature.features) if field}
        self._renamed = {column: name for name, column in choices.sources.items()}
        self._outputs = {name: None for _, _, row in self._lines() if row for name in row.outputs}
        self.size, self.done = self.done, 0
        logged = [*(f"request_{name}" for name in _FIELDS), *(f"logged_{name}" for name in self._outputs)]
        self.kept = [*logged, *choices.kept]

    def chunks(self) -> Chunks:
        request: list[tuple[int, str, LoggedRow]] = []
        for number, text, row in self._lines():
            if request and not (row and row.row):
                yield self._chunk(request)
                request = []
            if row is None:
                yield _no_rows(), [Reject(number, "this is not a whole line of a prediction log", text)]
            else:
                request.append((number, text, row))
        if request:
            yield self._chunk(request)

    def _lines(self) -> Iterator[tuple[int, str, LoggedRow | None]]:
        """Yield each line with its number, which counts through all the files. A damaged line has no row."""
        number = 0
        for path in self._files:
            # A running server may remove its oldest file meanwhile.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                for line in file:
                    number, self.done, row = number + 1, self.done + len(line), None
                    with contextlib.suppress(ValueError):
                        row = decode_trusted(_DECODER, line)
                    yield number, line.decode(errors="replace").rstrip(), row

    def _chunk(self, lines: list[tuple[int, str, LoggedRow]]) -> tuple[Rows, list[Reject]]:
        numbers, texts, rows = map(list, zip(*lines, strict=True))
        first: LoggedRow = rows[0]
        values = {}
        try:
            for logged_name in first.inputs:
                name = self._renamed.get(logged_name, logged_name)
                if logged_name not in self._choices.ignored and (name in self._fields or self._signature.open_inputs):
                    cells = [row.inputs[logged_name] for row in rows]
                    values[name] = self._input(name, cells, first.datatypes.get(logged_name, ""))
        except (InvalidInput, KeyError, ValueError, TypeError, OverflowError) as error:
            return _no_rows(), [Reject(number, f"the line is damaged: {error}", text) for number, text, _ in lines]
        kept: dict[str, Any] = {f"request_{name}": [getattr(row, name) for row in rows] for name in _FIELDS}
        kept["request_time"] = [first.time.isoformat()] * len(rows)
        kept |= {f"logged_{name}": _column([row.outputs.get(name) for row in rows]) for name in self._outputs}
        kept |= {name: _column([row.inputs.get(name) for row in rows]) for name in self._choices.kept}
        return LoggedRequest(np.array(numbers), values, kept, texts, first.options, first.row is None), []

    def _input(self, name: str, cells: list[Any], datatype: str) -> Any:
        if name in self._fields and self._fields[name].kind == "json":
            return cells
        if datatype in STORAGE and datatype != "BF16" and (datatype.startswith("FP") or None not in cells):
            return np.array(cells, STORAGE[datatype])
        return _with_bytes(name, cells)


class ReplayScorer(Scorer):
    """Sends each `LoggedRequest` as one request. `parameters` override the logged options."""

    def __init__(self, handle: ModelHandle, outputs: tuple[str, ...], parameters: Mapping[str, Any]) -> None:
        super().__init__(handle, outputs, parameters, batch_size=1)

    def _should_split(self, failed: Sent) -> bool:
        return False

    def _parts(self, chunks: Iterable[_P]) -> Iterator[_P]:
        return filter(len, chunks)

    def _send(self, part: Part) -> Sent:
        assert isinstance(part, LoggedRequest)
        inputs: dict[str, Any] = {}
        for name, values in part.values.items():
            is_json = name in self._fields and self._fields[name].kind == "json"
            tensor = values[0] if part.is_whole else values
            inputs[name] = JsonRows(tensor) if is_json else tensor
        try:
            parameters = {**part.options, **(self._parameters or {})}
            return self._handle.infer(inputs, parameters=parameters, outputs=self._outputs), part.is_whole
        except Error as error:
            return error


def _no_rows() -> Rows:
    return Rows(np.zeros(0, np.int64), {}, {}, [])


def _with_bytes(name: str, value: Any) -> Any:
    return [_with_bytes(name, each) for each in value] if isinstance(value, list) else unwrap_bytes(name, value)


def _column(cells: list[Any]) -> Any:
    """Numbers become an array, so that they are written as the new outputs are."""
    return np.array(cells) if {float} >= {*map(type, cells)} or {int} >= {*map(type, cells)} else cells
