"""Reads CSV, a workbook, JSON Lines, Parquet or a folder of files as rows, a bounded number at a time."""

import abc
import contextlib
import dataclasses
import functools
import gzip
import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from inferry.batch.rows import Reject, Rows, text_of
from inferry.core import tabular
from inferry.core.binding import sole_input
from inferry.core.errors import InvalidInput, show
from inferry.core.media import MEDIA
from inferry.core.record_inputs import record_keys
from inferry.core.signature import Signature
from inferry.core.tensors import Array
from inferry.core.text import to_text
from inferry.tables import layout, workbook
from inferry.tables.columns import Converter, Values
from inferry.tables.csv import CsvFile, Dialect, read_lines
from inferry.tables.header import Start
from inferry.tables.layout import Choices, Names, expected_of, fold, map_columns
from inferry.tables.record_columns import map_columns_and_keys
from inferry.tables.records import Block
from inferry.wire.instances import unwrap_bytes
from inferry.wire.json import decode_any

Chunks = Iterator[tuple[Rows, list[Reject]]]

_CHUNK_BYTES = 4 << 20
_NOT_A_PATH = re.compile(r"^\s*(\w+://|data:)|\0")
_JSON_LINE = re.compile(r"[\s\0]*(\{|\[[-\d\s\0\"[{])", re.ASCII)
#: Matches a list of objects, or a JSON value that continues after its first line.
_JSON_DOCUMENT = re.compile(r"\s*([\[{]\s*\n|\[\s*\{.*(,\n|[^\]\s]\s*\n|\n\s*\Z))")
#: The results are cached, because every line has the same keys.
_fold = functools.lru_cache(4096)(fold)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")


class Source(abc.ABC):
    """The input of a batch run, which is read in chunks of rows."""

    #: The unit of a rejected row's position.
    unit = "line"
    #: The total work and the work done so far, in bytes, rows or files.
    size: int
    done = 0

    def __init__(self, path: Path, signature: Signature, choices: Choices) -> None:
        self._path, self._signature, self._choices = path, signature, choices
        #: The columns that are copied to the output. If none is chosen, the row number is.
        self.kept = list(choices.kept) or ["row"]
        #: Decisions about the file that the user may want to check, by subject.
        self.notes: dict[str, str] = {}
        self._count = 0

    @abc.abstractmethod
    def chunks(self) -> Chunks: ...

    def _note_sources(self, sources: Sequence[layout.Source], names: Names) -> None:
        for field, columns, _ in sources:
            if field.name not in self._choices.sources and columns != (names.find(field.name),):
                text = f"Input {show(field.name)} is taken from: {names.listed(columns)}; see --column."
                self.notes[f"input {field.name}"] = text

    def _row_numbers(self, places: Array, rejects: Sequence[Reject]) -> dict[str, Array]:
        """Number the rows. Rejected rows are counted, and blank lines are not."""
        before = np.searchsorted(sorted(reject.place for reject in rejects), places)
        numbers = self._count + 1 + np.arange(len(places)) + before
        self._count += len(places) + len(rejects)
        return {"row": numbers}

    def _with_files(self, values: dict[str, Values]) -> dict[str, Values]:
        """Replace each media cell that names a file with its path, which is relative to the table's folder."""

        def file_of(cell: Any) -> Any:
            is_path = isinstance(cell, str) and cell and len(cell) < 1000 and not _NOT_A_PATH.search(cell)
            is_file = is_path and ("." in cell or os.path.isfile(self._path.parent / cell))  # noqa: PTH113
            return self._path.parent / cell if is_file else cell

        media = {field.name for field in self._signature.inputs if field.kind in MEDIA}
        return {name: list(map(file_of, each)) if name in media else each for name, each in values.items()}


@contextlib.contextmanager
def open_source(path: Path, signature: Signature, choices: Choices, dialect: Dialect) -> Iterator[Source]:
    if path.is_dir():
        yield _Folder(path, signature, choices)
        return
    with path.open("rb") as file:
        if _peek(file)[:4] != workbook.ZIP_SIGNATURE:
            yield _file_source(path, file, signature, choices, dialect)
            return
        if not file.seekable():
            raise InvalidInput("a workbook is read from its end, so it must be a file, and not a pipe")
        with tempfile.TemporaryFile() as text:
            workbook.write_as_csv(file, text, dialect, max_cells=math.inf, max_bytes=math.inf)
            yield _Csv(path, text, text, signature, choices, dataclasses.replace(dialect, encoding=None, delimiter=","))


def _file_source(path: Path, file: IO[bytes], signature: Signature, choices: Choices, dialect: Dialect) -> Source:
    """Choose the reader for a file. The file's name decides only if its first bytes cannot."""
    start, text = _peek(file)[:4], file
    if start == b"PAR1":
        if not file.seekable():
            raise InvalidInput("Parquet is read from its end, so it must be a file, and not a pipe")
        return _Parquet(path, file, signature, choices, dialect)
    if start == workbook.OLD_WORKBOOK_SIGNATURE:
        raise InvalidInput("it is an .xls workbook, or has a password; save it as .xlsx or CSV")
    if start.startswith(b"\x1f\x8b"):
        text = cast(IO[bytes], gzip.GzipFile(fileobj=file))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        raise InvalidInput("it is not a Parquet file: it does not begin as one")
    looks_like_json = suffix != ".csv" and _JSON_LINE.match(to_text(_peek(text), "replace"))
    is_json = suffix in (".jsonl", ".ndjson", ".json") or looks_like_json
    return (_JsonLines if is_json else _Csv)(path, file, text, signature, choices, dialect)


def _peek(file: IO[bytes]) -> bytes:
    return bytes(cast(Any, file).peek(100)[:100])


class _Table(Source):
    """A source that has columns."""

    def _lay_out(self, names: Names, dialect: Dialect, start: Start | None) -> None:
        """Match the columns to the model's inputs. `start` is `None` for a file whose columns are typed."""
        self._names, self.notes = names, dialect.notes
        sources = map_columns_and_keys(
            self._signature, names, self._choices, "named" if start is None else start.header
        )
        self._note_sources(sources, names)
        self._converter = Converter(self._signature, sources, names, dialect, start)
        self._kept = {name: self._names.require(name) for name in self._choices.kept}

    def _chunk(self, block: Block) -> tuple[Rows, list[Reject]]:
        table, places, malformed_rows, _ = block
        values, errors_by_row = self._converter.convert(block)
        table = table.rename_columns(self._names.names)
        rejects = [Reject(*misfit) for misfit in malformed_rows]
        rejects += [Reject(int(places[row]), cause, text_of(table, row)) for row, cause in errors_by_row.items()]
        if errors_by_row:
            good = np.delete(np.arange(len(table)), list(errors_by_row))
            table, places = table.take(good), places[good]
        kept = {
            name: self._converter.trimmed(table.column(index).combine_chunks()) for name, index in self._kept.items()
        }
        return Rows(places, self._with_files(values), kept or self._row_numbers(places, rejects), table), rejects


class _Csv(_Table):
    """A CSV file, or a workbook's sheet that was converted to CSV."""

    def __init__(
        self, path: Path, file: IO[bytes], text: IO[bytes], signature: Signature, choices: Choices, dialect: Dialect
    ) -> None:
        super().__init__(path, signature, choices)
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._csv = csv = CsvFile(text, dialect, expected_of(signature, choices))
        self._lay_out(Names(csv.names, csv.start.written_names), dialect, csv.start)

    def chunks(self) -> Chunks:
        for block in self._csv.blocks():
            yield self._chunk(block)
            self.done = self.size and self._file.tell()


class _Parquet(_Table):
    """A Parquet file."""

    unit = "row"

    def __init__(self, path: Path, file: IO[bytes], signature: Signature, choices: Choices, dialect: Dialect) -> None:
        super().__init__(path, signature, choices)
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self.size = self._file.metadata.num_rows
        self._columns = [name for name in self._file.schema_arrow.names if not name.startswith("__index_level_")]
        self._lay_out(Names(self._columns), dialect, None)

    def chunks(self) -> Chunks:
        metadata = self._file.metadata
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        rows = max(1, min(16_384, _CHUNK_BYTES * self.size // max(size, 1)))
        for batch in self._file.iter_batches(rows, columns=self._columns, use_threads=False):
            yield self._chunk(Block(pa.Table.from_batches([batch]), np.arange(len(batch)) + self.done + 1, []))
            self.done += len(batch)


class _JsonLines(Source):
    """A JSON Lines file. The first objects' keys are the header. Any other value is the model's only input."""

    def __init__(
        self, path: Path, file: IO[bytes], text: IO[bytes], signature: Signature, choices: Choices, dialect: Dialect
    ) -> None:
        super().__init__(path, signature, choices)
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._blocks = read_lines(text, dialect)
        self._sole = sole_input(signature)
        self._sources: list[layout.Source] | None = None
        self._folded: set[str] = set()

    def chunks(self) -> Chunks:
        number = 1
        for block in self._blocks:
            lines = block.split("\n")[:-1]
            if number == 1 and _JSON_DOCUMENT.match(block):
                raise InvalidInput("it is one JSON value, and JSON Lines has a row on each line; try jq -c '.[]'")
            yield self._chunk({number + index: line for index, line in enumerate(lines) if line.strip()})
            number += len(lines)
            self.done = self.size and self._file.tell()
        if number == 1:
            raise InvalidInput("it is empty")

    def _chunk(self, lines: dict[int, str]) -> tuple[Rows, list[Reject]]:
        decoded, rows, rejects = {}, {}, []
        for number, line in lines.items():
            try:
                decoded[number] = decode_any(line.encode())
            except InvalidInput as error:
                rejects.append(Reject(number, str(error).replace("the request", "the line", 1), line))
        if self._sources is None and (objects := [row for row in decoded.values() if row and type(row) is dict]):
            self._lay_out(objects)
        for number, row in decoded.items():
            try:
                rows[number] = self._inputs(row)
            except InvalidInput as error:
                rejects.append(Reject(number, str(error), lines[number]))
        names = {name: 0 for row in rows.values() for name in row}
        values: dict[str, Values] = {name: [row.get(name) for row in rows.values()] for name in names}
        places = np.array(list(rows), np.int64)
        kept: dict[str, Any] = {name: [_get(decoded[each], name) for each in rows] for name in self._choices.kept}
        originals = [lines[number] for number in rows]
        return Rows(places, self._with_files(values), kept or self._row_numbers(places, rejects), originals), rejects

    def _lay_out(self, objects: list[dict[str, Any]]) -> None:
        optional = [field.name for field in self._signature.inputs if field.optional]  # Later rows may have these.
        self._keys: list[str] = []
        for keys in dict.fromkeys(map(tuple, (*objects, optional))):
            self._keys += [key for key in keys if _fold(key) not in self._folded]
            self._folded.update(map(_fold, keys))
        names, sole = Names(self._keys), self._sole
        is_own_value = sole and sole.kind == "json" and (sole.is_whole_row or names.find(sole.name) is None)
        if is_own_value and not self._choices.sources:
            self._sources = []  # The whole object is the input's value.
        else:
            self._sources = map_columns(self._signature, names, self._choices)
            self._note_sources(self._sources, names)
            self._wanted = {_fold(self._keys[index]) for source in self._sources for index in source.columns}

    def _inputs(self, row: Any) -> dict[str, Any]:
        if type(row) is not dict or not self._sources:
            if self._sole is None:
                raise InvalidInput(f"expected an object, got {show(row)}")
            if type(row) is dict and (declared := record_keys(self._sole)):  # A record refuses unknown keys.
                others = {*map(_fold, (*self._choices.kept, *self._choices.ignored))}
                row = {key: value for key, value in row.items() if key in declared or _fold(key) not in others}
            return {self._sole.name: row}
        if self._signature.open_inputs and (late := [key for key in row if _fold(key) not in self._folded]):
            raise InvalidInput(f"key {show(late[0])} is in none of the first rows; put it there too, as null")
        if not any(_fold(key) in self._wanted for key in row):
            raise InvalidInput(f"expected a key of the model's, such as {show(min(self._wanted))}, got none")
        if self._signature.tabular and not self._signature.open_inputs:
            self._refuse_misspelling(row)
        inputs = {}
        for field, columns, _ in self._sources:
            cells = [
                _get(row, self._keys[index], tabular.absent_value(field) if field.nullable else None)
                for index in columns
            ]
            if field.kind == "features":
                cells = [int(cell) if type(cell) is bool else cell for cell in cells]
            if None in cells and not (field.nullable or field.optional or field.kind in ("features", "json")):
                raise InvalidInput(f"key {show(self._keys[columns[cells.index(None)]])}: expected a value, got none")
            if len(cells) > 1 or cells[0] is not None or not field.optional or self._signature.tabular:
                value = cells[0] if len(cells) == 1 else cells
                inputs[field.name] = value if field.kind == "json" else unwrap_bytes(field.name, value)
        return inputs

    def _refuse_misspelling(self, row: dict[str, Any]) -> None:
        keys = set(map(_fold, row))
        if not keys >= self._wanted:
            known = self._wanted.union(map(_fold, (*self._choices.kept, *self._choices.ignored)))
            given = {field.name for field, columns, _ in self._sources or () if _fold(self._keys[columns[0]]) in keys}
            tabular.reject_misspelt_column(self._signature, [key for key in row if _fold(key) not in known], given)


def _get(row: Any, key: str, absent: Any = None) -> Any:
    if type(row) is not dict:
        return None
    return (
        row[key] if key in row else next((value for other, value in row.items() if _fold(other) == _fold(key)), absent)
    )


class _Folder(Source):
    """The files in a folder and its subfolders, sorted by name."""

    unit = "number"

    def __init__(self, path: Path, signature: Signature, choices: Choices) -> None:
        super().__init__(path, signature, choices)
        sole = sole_input(signature)
        if sole is None or not (sole.kind in (*MEDIA, "bytes") or (sole.kind, sole.datatype) == ("tensor", "BYTES")):
            raise InvalidInput(f"a folder needs a model whose one input is an image or a file, and this is {signature}")
        if choices != Choices():
            raise InvalidInput("a folder has no columns to choose among")
        self._input, self.kept = sole.name, ["file"]
        self._files = sorted(_files_under(path))
        self.size = len(self._files)

    def chunks(self) -> Chunks:
        while self.done < self.size:
            contents, rejects, size = {}, [], 0
            while self.done < self.size and size < _CHUNK_BYTES:
                name, self.done = self._files[self.done], self.done + 1
                shown = name.encode(errors="backslashreplace").decode()
                try:
                    contents[self.done] = shown, (self._path / name).read_bytes()
                    size += len(contents[self.done][1]) + 1024
                except OSError as error:
                    rejects.append(Reject(self.done, f"cannot be read: {error.strerror}", shown))
            names, data = [name for name, _ in contents.values()], [each for _, each in contents.values()]
            yield Rows(np.array(list(contents), np.int64), {self._input: data}, {"file": names}, names), rejects


def _files_under(root: Path) -> Iterator[str]:
    def wanted(names: list[str]) -> list[str]:
        return [name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES]

    def refuse(error: OSError) -> None:
        raise error

    for folder, folders, files in os.walk(root, onerror=refuse):
        folders[:] = wanted(folders)
        paths = (Path(folder, name) for name in wanted(files))
        yield from (str(path.relative_to(root)) for path in paths if path.is_file() or not path.exists())
