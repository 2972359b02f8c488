"""Takes a source's rows through a model to the output, and those that fail to the rejects file."""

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

from inferry.batch import sinks
from inferry.batch.rows import Reject, Rows
from inferry.batch.sources import Source, open_source
from inferry.client.scoring import Scorer
from inferry.core.errors import Error, InvalidInput
from inferry.core.signature import Signature
from inferry.tables.csv import Dialect
from inferry.tables.layout import Choices

#: Rejects wait so that they are written in order. Beyond this many, memory matters more.
_MAX_WAITING = 100_000


@dataclasses.dataclass
class Progress:
    scored: int = 0
    rejected: int = 0
    #: From 0 to 1. It stays 0 for a pipe, whose size is not known.
    share: float = 0
    #: The first few rejects, each as a line of text.
    examples: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def reading(path: Path, signature: Signature, choices: Choices, dialect: Dialect) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        with _naming(path):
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
    """Each file takes its name only when whole, the rejects first. With none, an earlier run's file is removed."""
    progress = Progress()
    waiting: list[Reject] = []
    chosen = [each for each in scorer.signature.outputs if (each.name in selected if selected else not each.optional)]

    def column(name: str) -> str:
        return f"{name}_predicted" if name in source.kept else name

    def chunks() -> Iterator[Rows]:
        with _naming(path):
            for rows, bad in source.chunks():
                for reject in bad:
                    heapq.heappush(waiting, reject)
                if len(waiting) > _MAX_WAITING:
                    write_rejects()
                yield rows

    def write_rejects(before: float = float("inf")) -> None:
        due = []
        while waiting and waiting[0].place < before:
            due.append(heapq.heappop(waiting))
        if due:
            columns = map(list, zip(*due, strict=True))
            with _writing(rejects):
                rejects_sink.write(dict(zip((source.unit, "cause", "input"), columns, strict=True)))
            progress.rejected += len(due)
            progress.examples += [f"{source.unit} {each.place}: {each.cause}" for each in due[:3]]
            del progress.examples[3:]

    with (
        _whole(output) as output_file,
        _whole(rejects) as rejects_file,
        sinks.for_file(output, output_file, {column(field.name): field for field in chosen}) as sink,
        sinks.for_file(rejects, rejects_file, {}) as rejects_sink,
        _writing(output),
    ):
        for rows, result in scorer.run(chunks()):
            if isinstance(result, Error):
                heapq.heappush(waiting, rows.reject(str(result)))
            else:
                sink.write(rows.kept | {column(name): values for name, values in result.items()})
                progress.scored += len(rows)
            write_rejects(rows.places[-1] + 1)
            progress.share = source.done / (source.size or 1)
            report(progress)
        write_rejects()
        sink.finish(source.kept)
        rejects_sink.finish(())
        output_file.flush()  # A full disk is to show before an earlier run's rejects are replaced.
    if not progress.rejected:
        rejects.unlink()
    return progress


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with _writing(path):
            with partial.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, partial)  # What was private stays so.
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
