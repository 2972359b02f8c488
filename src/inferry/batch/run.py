"""Sends a source's rows to a model, and writes the results to the output and the failed rows to the rejects file."""

import contextlib
import dataclasses
import heapq
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa

from inferry.batch import replay, sinks
from inferry.batch.rows import Reject, Rows
from inferry.batch.sources import Source, open_source
from inferry.client.scoring import Scorer
from inferry.core.errors import Error, InvalidInput
from inferry.core.signature import Signature
from inferry.tables.csv import Dialect
from inferry.tables.layout import Choices

#: Rejects are buffered so that they are written in order. Beyond this many, they are written early to save memory.
_MAX_BUFFERED_REJECTS = 100_000


@dataclasses.dataclass
class Progress:
    """The counts of a run so far."""

    scored: int = 0
    rejected: int = 0
    #: The fraction stays 0 for a pipe, whose size is not known.
    fraction_done: float = 0
    #: The first few rejects, each as a line of text.
    examples: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def reading(path: Path, signature: Signature, choices: Choices, dialect: Dialect) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        with _read_errors(path):
            source: Source
            if files := replay.log_files(path):
                source = replay.Replay(files, signature, choices)
            else:
                source = stack.enter_context(open_source(path, signature, choices, dialect))
        yield source


def score(
    source: Source,
    path: Path,
    scorer: Scorer,
    selected: Sequence[str],
    output: Path,
    rejects: Path,
    report: Callable[[Progress], None],
) -> Progress:
    """Score all rows. Replace each file only when complete, the rejects first. Remove an empty rejects file."""
    progress = Progress()
    buffered: list[Reject] = []
    chosen = [each for each in scorer.signature.outputs if (each.name in selected if selected else not each.optional)]

    def column(name: str) -> str:
        return f"{name}_predicted" if name in source.kept else name

    def chunks() -> Iterator[Rows]:
        with _read_errors(path):
            for rows, rejected_rows in source.chunks():
                for reject in rejected_rows:
                    heapq.heappush(buffered, reject)
                if len(buffered) > _MAX_BUFFERED_REJECTS:
                    write_rejects()
                yield rows

    def write_rejects(before: float = float("inf")) -> None:
        ready = []
        while buffered and buffered[0].place < before:
            ready.append(heapq.heappop(buffered))
        if ready:
            columns = map(list, zip(*ready, strict=True))
            with _write_errors(rejects):
                rejects_sink.write(dict(zip((source.unit, "cause", "input"), columns, strict=True)))
            progress.rejected += len(ready)
            progress.examples += [f"{source.unit} {each.place}: {each.cause}" for each in ready[:3]]
            del progress.examples[3:]

    with (
        _replacing(output) as output_file,
        _replacing(rejects) as rejects_file,
        sinks.for_file(output, output_file, {column(field.name): field for field in chosen}) as sink,
        sinks.for_file(rejects, rejects_file, {}) as rejects_sink,
        _write_errors(output),
    ):
        for rows, result in scorer.run(chunks()):
            if isinstance(result, Error):
                heapq.heappush(buffered, rows.reject(str(result)))
            else:
                sink.write(rows.kept | {column(name): values for name, values in result.items()})
                progress.scored += len(rows)
            write_rejects(rows.places[-1] + 1)
            progress.fraction_done = source.done / (source.size or 1)
            report(progress)
        write_rejects()
        sink.finish(source.kept)
        rejects_sink.finish(())
        output_file.flush()  # Detect a full disk before an earlier run's rejects file is replaced.
    if not progress.rejected:
        rejects.unlink()
    return progress


@contextlib.contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with _write_errors(path):
            with partial.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, partial)  # A private file must stay private.
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
