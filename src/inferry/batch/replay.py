"""Reads a model's prediction log as the input of a batch run, so that another version can answer the same requests."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from inferry.batch.sources import Chunks, JsonLines
from inferry.core.errors import InvalidInput, show
from inferry.core.prediction_log import FILE_NAME, LoggedRow
from inferry.core.signature import Signature
from inferry.tables.csv import Dialect, read_lines
from inferry.tables.layout import Choices
from inferry.wire.json import decode_any

_FIELDS = ("time", "id", "row", "version")


def log_files(path: Path) -> list[Path]:
    """Return the files of a prediction log, oldest first, or nothing if the path is not a log or one of its files."""
    if not path.is_dir():
        return [path] if FILE_NAME.fullmatch(path.name) else []
    if files := sorted(each for each in path.iterdir() if FILE_NAME.fullmatch(each.name)):
        return files
    if nested := next((each for each in path.glob("*/predictions-*") if FILE_NAME.fullmatch(each.name)), None):
        raise InvalidInput(f"it holds a log for each model; choose one, such as {nested.parent}")
    return []


class Replay(JsonLines):
    """Each logged row's inputs are one row. Its id, its version and its logged outputs are copied to the output."""

    def __init__(
        self, files: list[Path], first: IO[bytes], signature: Signature, choices: Choices, options: Mapping[str, Any]
    ) -> None:
        self._dialect = Dialect("--{} {}".format, "utf-8")
        super().__init__(files[0], first, first, signature, choices, self._dialect)
        self._files, self._blocks = files, self._read_files()
        self._defaults = {option.name: option.default for option in signature.options}
        self._options = self._defaults | dict(options)
        self._outputs = [field.name for field in signature.outputs if not field.optional]
        self._logged: dict[int, LoggedRow] = {}
        self._bytes_read = 0
        self.size = sum(path.stat().st_size for path in files)
        self.kept = [*(f"logged_{name}" for name in (*_FIELDS, *self._outputs)), *choices.kept]

    def chunks(self) -> Chunks:
        for chunk in super().chunks():
            self.done = self._bytes_read
            yield chunk

    def _read_files(self) -> Iterator[str]:
        for path in self._files:
            # A running server may remove its oldest file meanwhile.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                for block in read_lines(file, self._dialect):
                    self._bytes_read += len(block)
                    yield block

    def _decode(self, number: int, line: str) -> Any:
        try:
            logged = msgspec.convert(decode_any(line.encode()), LoggedRow)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"this is not a line of a prediction log: {error}") from None
        if logged.row is None:
            raise InvalidInput("the request's inputs and outputs have no rows in common, so it cannot be replayed")
        for name, value in (dict.fromkeys(self._options) | self._defaults | logged.options).items():
            if value != self._options.get(name):
                raise InvalidInput(f"the request had {show(name)} set to {show(value)}; replay it with --set")
        self._logged[number] = logged
        return logged.inputs

    def _kept_columns(self, rows: dict[int, Any]) -> dict[str, Any]:
        logged, self._logged = [self._logged[number] for number in rows], {}
        columns = {name: [getattr(each, name) for each in logged] for name in _FIELDS}
        columns["time"] = [time.isoformat() for time in columns["time"]]
        columns |= {name: [each.outputs.get(name) for each in logged] for name in self._outputs}
        return {f"logged_{name}": values for name, values in columns.items()} | super()._kept_columns(rows)
