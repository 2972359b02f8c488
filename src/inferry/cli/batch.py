"""The `inferry batch` command, which scores a file."""

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from inferry.cli.common import escape_controls, model_flags, read_arguments, reporting_errors, tls_flags
from inferry.core.errors import InvalidInput, Unsupported, show, suggest
from inferry.core.settings import API_KEY_VARIABLE
from inferry.core.spelling import DATE_ORDERS
from inferry.storage.transfers import downloaded, uploaded
from inferry.storage.urls import StorageUrl, is_url, parse_url
from inferry.tables.layout import Choices
from inferry.telemetry import log_settings

if TYPE_CHECKING:
    from inferry.batch.run import Progress
    from inferry.client.handle import ModelHandle

SOME_REJECTED = 3
_STEPS = 1000
_ONE_BY_ONE = "Rows go one by one, since the model does not say that they can go together; see --batch-size."


class _PathOrUrl(click.Path):
    """A local path, or a URL in object storage."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not is_url(value):
            return Path(os.fsdecode(super().convert(value, param, ctx)))
        with reporting_errors():
            return parse_url(value)


_PATH = _PathOrUrl(dir_okay=False)
_Place: TypeAlias = Path | StorageUrl


def _split_names(context: object, parameter: object, entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for entry in entries for name in entry.split(",") if name.strip()))


@click.command(
    epilog=f"It exits with 0 if every row was scored, {SOME_REJECTED} if some were rejected, and 1 on failure."
)
@click.argument("model")
@click.argument("path", metavar="INPUT", type=_PathOrUrl(exists=True, allow_dash=True))
@click.option("--output", "-o", required=True, type=_PATH, help="A .csv, .jsonl or .parquet file.")
@click.option(
    "--keep", multiple=True, callback=_split_names, help="Columns to carry over.  [default: the row's number]"
)
@click.option("--ignore", multiple=True, callback=_split_names, help="Columns that are not for the model.")
@click.option("--column", "columns", multiple=True, metavar="INPUT=COLUMN", help="An input's column, or its A,B,C.")
@click.option("--select", multiple=True, callback=_split_names, help="Outputs to write, in place of the default ones.")
@click.option("--set", "options", multiple=True, metavar="OPTION=VALUE", help="An option of the model, for all rows.")
@click.option("--rejects", type=_PATH, help="Where bad rows go.  [default: OUTPUT's stem and .rejects.csv]")
@click.option("--encoding", help="Of a text file with no byte-order mark, such as cp1252.  [default: utf-8]")
@click.option("--delimiter", type=click.Choice([",", ";", "|", "tab"]), help="[default: as the file shows]")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.  [default: as the file shows]")
@click.option("--dates", type=click.Choice(DATE_ORDERS), help="Day or month first.  [default: as the file shows]")
@click.option("--sheet", help="The sheet of a workbook.  [default: the first]")
@click.option("--batch-size", type=click.IntRange(1), help="The most rows a request.  [default: as the model allows]")
@click.option("--url", help=f"A server, on which MODEL is a name. The key is read from {API_KEY_VARIABLE}.")
@click.option("--model", "name", default="", help="The one to use, if MODEL is a repository of several.")
@click.option("--model-version", default="", help="[default: the one that would be served]")
@model_flags
@tls_flags
def batch(
    model: str, path: _Place, output: _Place, rejects: _Place | None, select: tuple[str, ...], **flags: Any
) -> None:
    """Score INPUT with MODEL, a model's file or folder.

    INPUT is CSV, an .xlsx workbook, JSON Lines, Parquet, a folder of images, or a model's folder of the prediction
    log. With -, it is read from standard input.
    MODEL, INPUT, the output and the rejects may be URLs in object storage.
    """
    with reporting_errors(), contextlib.ExitStack() as transfers:
        try:
            from inferry.batch import run, sinks
        except ModuleNotFoundError:
            raise Unsupported("inferry batch needs pyarrow; run: pip install 'inferry[batch]'") from None
        from inferry.batch.replay import Replay, ReplayScorer
        from inferry.batch.whole_table import WholeTableScorer, table_scorer
        from inferry.tables.csv import Dialect

        if Path(output.name).suffix.lower() not in sinks.BY_SUFFIX:
            raise InvalidInput(f"{output}: expected a name that ends in {', '.join(sinks.BY_SUFFIX)}")
        rejects = rejects or output.parent / f"{Path(output.name).stem}.rejects.csv"
        path = Path("/dev/stdin") if path == Path("-") else path
        _check_paths(path, output, rejects)
        choices = Choices(dict(map(_parse_column, flags["columns"])), flags["keep"], flags["ignore"])
        delimiter = {"tab": "\t"}.get(flags["delimiter"], flags["delimiter"])
        dialect = Dialect(
            "--{} {}".format, flags["encoding"], delimiter, flags["decimal"], flags["dates"], flags["sheet"]
        )
        _exit_on_signals()
        rejects_file, output_file = transfers.enter_context(uploaded(rejects, output))
        path = transfers.enter_context(downloaded(path))
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".gz", ".xlsx"):
            sys.meta_path.insert(0, _WithoutPandas())
        gc.freeze()  # Garbage collection, including the one at exit, need not scan the objects that imports created.
        with _open_handle(model, flags) as handle:
            options = _options(handle, flags["options"])
            scorer = table_scorer(handle, select, options, flags["batch_size"])
            started = time.monotonic()
            with run.reading(path, scorer.signature, choices, dialect) as source, _ProgressBar() as bar:
                if isinstance(source, Replay):
                    scorer = ReplayScorer(handle, select, options)
                elif scorer.sends_rows_singly and not isinstance(scorer, WholeTableScorer):
                    _report(_ONE_BY_ONE)
                progress = run.score(source, path, scorer, select, output_file, rejects_file, bar.show)
    summary = f"Scored {progress.scored:,} rows in {time.monotonic() - started:.1f} s: {output}"
    _report("\n".join([*source.notes.values(), summary]))
    if progress.rejected:
        _report("\n  ".join([f"Rejected {progress.rejected:,}: {rejects}", *progress.examples]))
        sys.exit(SOME_REJECTED)


class _WithoutPandas:
    """An import hook that hides pandas, which pyarrow would spend half a second importing only for type checks."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def _check_paths(path: _Place, output: _Place, rejects: _Place) -> None:
    if len({os.path.realpath(each) if isinstance(each, Path) else str(each) for each in (path, output, rejects)}) < 3:
        raise InvalidInput("the input, the output and the rejects must be three different files")
    for each in (output, rejects):
        if isinstance(each, StorageUrl):
            continue
        if os.path.islink(each) or (os.path.exists(each) and not each.is_file()):  # noqa: PTH110, PTH114
            raise InvalidInput(f"{each} would be replaced, and is no plain file; name another")


def _exit_on_signals() -> None:
    """Turn signals into `SystemExit`, so that partial files are removed. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))


@contextlib.contextmanager
def _open_handle(model: str, flags: dict[str, Any]) -> Iterator["ModelHandle"]:
    if flags["url"] is None:
        from inferry.server import kill_workers, open_model

        log_settings.write_to()
        server, handle = open_model(
            model,
            flags["name"],
            flags["model_version"],
            flags["device"],
            flags["allow_url_host"],
            install_requirements=flags["install_requirements"],
        )
        with server:
            try:
                yield handle
            except BaseException:  # Nothing will read the results that the model is still computing.
                kill_workers(server)
                raise
        return
    from inferry.client.client import Client

    tls = {name: flags[name] for name in ("tls_ca", "tls_cert", "tls_key")}
    with Client(flags["url"], api_key=os.environ.get(API_KEY_VARIABLE) or None, **tls) as client:
        yield client.model(model, version=flags["model_version"])


def _options(handle: "ModelHandle", arguments: tuple[str, ...]) -> dict[str, Any]:
    from inferry.client.handle import model_info

    signature = model_info(handle).description.main
    others, options = read_arguments(arguments, signature)
    for name in () if signature.open_options else others:
        known = [option.name for option in signature.options]
        raise InvalidInput(f"--set: unknown option {show(name)}; {suggest(name, known)}")
    return options | {name: values[-1] for name, values in others.items()}


def _parse_column(argument: str) -> tuple[str, str]:
    name, equals, column = argument.partition("=")
    if not (name and equals):
        raise InvalidInput(f"--column: expected INPUT=COLUMN, got {show(argument)}")
    return name, column


def _report(text: str) -> None:
    click.echo(escape_controls(text, sys.stderr), err=True)


class _ProgressBar(contextlib.ExitStack):
    """A progress bar that is drawn only on a terminal, starting at the first result."""

    _bar: Any = None
    _shown_at = 0.0

    def show(self, progress: "Progress") -> None:
        if sys.stderr.isatty() and time.monotonic() - self._shown_at > 0.1:
            self._shown_at = time.monotonic()
            if self._bar is None:
                self._bar = self.enter_context(
                    click.progressbar(length=_STEPS, file=sys.stderr, item_show_func=_identity)
                )
                self.push(lambda kind, *_: kind is None and self._bar.update(_STEPS - self._bar.pos, " "))
            counts = f"{progress.scored:,} rows" + f", {progress.rejected:,} rejected" * bool(progress.rejected)
            self._bar.update(int(progress.fraction_done * _STEPS) - self._bar.pos, counts)
            self._bar.render_progress()


def _identity(text: Any) -> Any:
    return text
