"""The process that writes the prediction log: `python -m inferry.telemetry.prediction_writer FOLDER MAX_BYTES`.

It reads batches from the socket on its standard input, and writes a line of JSON for each row of each request.
"""

import contextlib
import datetime
import math
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from inferry.core.prediction_log import FILE_NAME, LoggedRow, file_name
from inferry.core.tensors import RawTensor, split_all, to_array
from inferry.ipc import channel
from inferry.ipc.messages import AnyBatch, Message
from inferry.wire.instances import nested_values

#: A file is closed at this share of the limit, or at this size, so that removing the oldest loses little at a time.
_FILE_SHARE, _MAX_FILE_BYTES = 1 / 16, 64 << 20
#: JSON has no infinity, and null would be read back as a missing value. Python's readers take these spellings.
_INFINITIES = {math.inf: msgspec.Raw(b"Infinity"), -math.inf: msgspec.Raw(b"-Infinity")}
_JSON_TYPES = ("FP64", "INT64", "BOOL", "BYTES")
_ENCODER = msgspec.json.Encoder()


class AnsweredBatch(Message):
    """Requests that were answered together. `ids`, `options` and `positions` have an entry for each."""

    time: float
    model: str
    version: str
    ids: list[str]
    options: list[dict[str, Any]]
    inputs: AnyBatch
    #: These two describe the whole batch, which may also have had requests that were not sampled.
    outputs: dict[str, RawTensor]
    rows: list[int]
    positions: list[int]


class Dropped(Message):
    """The writer's report that it could not log some requests."""

    count: int
    reason: str


class RotatedFiles:
    """A folder of files for each model. When all the files together would pass the limit, the oldest are removed."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._file_bytes = min(int(max_bytes * _FILE_SHARE), _MAX_FILE_BYTES)
        self._current: dict[str, Path] = {}
        found = [(path.stat(), path) for path in folder.glob("*/*") if FILE_NAME.fullmatch(path.name)]
        #: The size of each file. The file that was written longest ago comes first.
        self._sizes = {path: status.st_size for status, path in sorted(found, key=lambda each: each[0].st_mtime)}
        self._total = sum(self._sizes.values())

    def append(self, model: str, lines: bytes) -> None:
        """Write all the lines or none. Raises `OSError`."""
        if len(lines) > self._max_bytes:
            raise OSError(0, "they are larger than --log-predictions-max-mb")
        while self._total + len(lines) > self._max_bytes:
            (oldest := next(iter(self._sizes))).unlink(missing_ok=True)
            self._total -= self._sizes.pop(oldest)
        path = self._current.get(model)
        if path is None or path not in self._sizes or self._sizes[path] + len(lines) > self._file_bytes:
            path = self._current[model] = self._folder / quote(model, "") / file_name()
        self._folder.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(lines)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise
        self._sizes[path] = self._sizes.pop(path, 0) + len(lines)
        self._total += len(lines)


def logged_rows(batch: AnsweredBatch) -> Iterator[LoggedRow]:
    time = datetime.datetime.fromtimestamp(batch.time, datetime.UTC)
    outputs = split_all(batch.outputs, batch.rows) if len(batch.rows) > 1 else [batch.outputs]
    requests = batch.inputs.separated()
    method = {} if requests.method == "predict" else {"method": requests.method}
    for id, options, request, position in zip(batch.ids, batch.options, requests.work, batch.positions, strict=True):
        given, answered = _values_of(request.inputs), _values_of(outputs[position])
        counts = {tensor.shape[:1] for tensor in (*request.inputs.values(), *outputs[position].values())}
        datatypes = {name: each.datatype for name, each in request.inputs.items() if each.datatype not in _JSON_TYPES}
        about = (time, id, batch.model, batch.version)
        if len(counts) != 1 or () in counts:
            yield LoggedRow(*about, None, given, answered, options | method, datatypes)
            continue
        for row in range(counts.pop()[0]):
            own_inputs, own_outputs = ({name: each[row] for name, each in part.items()} for part in (given, answered))
            yield LoggedRow(*about, row, own_inputs, own_outputs, options | method, datatypes)


def _values_of(tensors: Mapping[str, RawTensor]) -> dict[str, Any]:
    def spell_infinities(value: Any) -> Any:
        return list(map(spell_infinities, value)) if isinstance(value, list) else _INFINITIES.get(value, value)

    values = {name: nested_values(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.datatype.startswith("FP") and np.isinf(to_array(tensor)).any():
            values[name] = spell_infinities(values[name])
    return values


def _lines_of(batch: AnsweredBatch) -> bytes:
    """A JSON input is copied as its client wrote it, and a line break in JSON text can only be white space."""
    return b"".join(
        _ENCODER.encode(row).replace(b"\n", b" ").replace(b"\r", b" ") + b"\n" for row in logged_rows(batch)
    )


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The writer ends when the front closes the socket.
        signal.signal(number, signal.SIG_IGN)
    os.umask(0o077)
    os.nice(10)
    files = RotatedFiles(Path(sys.argv[1]), int(sys.argv[2]))
    reader: channel.Reader[AnsweredBatch] = channel.Reader(AnsweredBatch)
    with socket.socket(fileno=0) as connection:
        while data := connection.recv(1 << 20):
            for batch in reader.feed(data):
                try:
                    files.append(batch.model, _lines_of(batch))
                except OSError as error:
                    report = Dropped(len(batch.ids), f"they cannot be written: {error.strerror}")
                    with contextlib.suppress(OSError):
                        connection.sendall(b"".join(channel.frames(report)))


if __name__ == "__main__":
    main()
