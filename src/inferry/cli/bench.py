"""The `inferry bench` command, which measures a served model's throughput and latency."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import uvloop

from inferry.cli.common import (
    VALUES_HELP,
    as_rows,
    escape_controls,
    made_up,
    read_arguments,
    reporting_errors,
    tls_flags,
)
from inferry.cli.infer import method_to_call
from inferry.core.binding import reshape_rows
from inferry.core.errors import Error, InvalidInput, Unsupported, show
from inferry.core.settings import API_KEY_VARIABLE
from inferry.core.signature import Signature
from inferry.tables.layout import Choices

if TYPE_CHECKING:
    from inferry.client.load import Measurements

_MAX_SAMPLES = 1000
#: The load generator is one thread. If it is busy for more than this fraction of the time, it is the bottleneck.
_SATURATED = 0.85


def _parse_levels(context: object, parameter: object, text: str) -> list[int]:
    levels = [int(each) if each.strip().isdecimal() and len(each) < 9 else 0 for each in text.split(",")]
    if not all(0 < level <= 10_000 for level in levels):
        raise click.BadParameter(f"expected numbers from 1 to 10000 with commas between, got {show(text)}")
    return levels


@click.command(epilog=f"With no input given, one is made up. {VALUES_HELP}\n\nThe key is read from {API_KEY_VARIABLE}.")
@click.argument("url")
@click.argument("model")
@click.argument("values", metavar="[NAME=VALUE]...", nargs=-1)
@click.option(
    "--input",
    "-i",
    "file",
    type=click.Path(exists=True, path_type=Path),
    help=f"What inferry batch takes. Its first {_MAX_SAMPLES} rows are sent in turn, one a request.",
)
@click.option("--callers", "-c", default="1,4,16,64", show_default=True, callback=_parse_levels, help="Of each step.")
@click.option("--seconds", type=click.FloatRange(0.05, 3600), default=3, show_default=True, help="Of each step.")
@click.option("--method", help="predict, generate or stream.  [default: generate, if it has one]")
@click.option("--model-version", default="", help="[default: the one that is served]")
@tls_flags
def bench(url: str, model: str, **flags: Any) -> None:
    """Load MODEL on the server at URL with more and more callers, and print its rate and latency."""
    with reporting_errors():
        uvloop.run(_run(url, model, flags))


async def _run(url: str, model: str, flags: dict[str, Any]) -> None:
    from inferry.client import load
    from inferry.client.client import AsyncClient
    from inferry.client.handle import async_model_info

    tls = {name: flags[name] for name in ("tls_ca", "tls_cert", "tls_key")}
    key = os.environ.get(API_KEY_VARIABLE) or None
    async with AsyncClient(url, api_key=key, timeout=None, retries=0, **tls) as client:
        handle = client.model(model, version=flags["model_version"])
        served = await async_model_info(handle)
        signature = method_to_call(served.description, flags["method"])
        given, parameters = read_arguments(flags["values"], signature)
        parameters |= {"method": signature.name} if served.native and signature.name != "predict" else {}
        if flags["file"] is not None:
            samples = [row | given for row in _read_samples(flags["file"], signature)]
        else:
            samples = [given or made_up(signature)]
        try:
            async for _ in handle.infer(samples[0], parameters=parameters):
                pass
        except Error as error:
            advice = "\nThat input was made up. Give a real one, as NAME=VALUE or with --input."
            raise Error(f"the first call failed: {error}{'' if given or flags['file'] else advice}") from None
        streamed = signature.method != "predict"
        make_caller = await load.client_factory(client, handle, flags["model_version"], samples, parameters)
        click.echo(escape_controls(f"{model}: {signature}\n", sys.stdout))
        _print(["callers", "requests/s", "p50 ms", "p95 ms", "p99 ms", *["chunks/s", "first ms"] * streamed, "errors"])
        tallies = []
        for callers in flags["callers"]:
            tallies.append(tally := await load.measure(make_caller, callers, flags["seconds"]))
            _print([f"{callers:,}", *_cells(tally, streamed=streamed)], " *" * _is_saturated(tally))
            if not tally.latencies:  # The server has gone, so a higher concurrency would show nothing new.
                break
    if busy := max((tally.busy for tally in tallies if _is_saturated(tally)), default=0):
        click.echo(
            f"\n* The load generator was the limit: it was busy for {min(busy, 1):.0%} of the time. "
            "Run several at once, on cores that the server does not use."
        )
    if failed := [tally for tally in tallies if tally.errors]:
        raise Error(f"{sum(tally.errors for tally in failed):,} requests failed, first with: {failed[0].first_error}")


def _is_saturated(tally: "Measurements") -> bool:
    """Return whether the generator was the bottleneck. Calls that fail at once keep it busy too, but do not count."""
    return tally.busy > _SATURATED and tally.errors < len(tally.latencies)


def _read_samples(path: Path, signature: Signature) -> list[dict[str, Any]]:
    try:
        from inferry.batch.run import reading
        from inferry.tables.csv import Dialect
    except ModuleNotFoundError:
        raise Unsupported("--input needs pyarrow; run: pip install 'inferry[batch]'") from None
    fields = {field.name: field for field in (*signature.all_inputs, signature.features) if field}
    samples: list[dict[str, Any]] = []
    with reading(path, signature, Choices(), Dialect("it to inferry batch with --{} {}".format)) as source:
        for rows, rejects in source.chunks():
            for reject in rejects:
                raise InvalidInput(f"{path}, {source.unit} {reject.place}: {reject.cause}")
            for index in range(min(len(rows), _MAX_SAMPLES - len(samples))):
                row = rows[index : index + 1].inputs()
                fitted = {
                    name: reshape_rows(each, fields[name]) if name in fields else each for name, each in row.items()
                }
                samples.append(as_rows(fitted, signature))
            if len(samples) == _MAX_SAMPLES:
                break
    if not samples:
        raise InvalidInput(f"{path} has no rows")
    return samples


def _cells(tally: "Measurements", *, streamed: bool) -> list[str]:
    def milliseconds(times: list[float], percent: int) -> str:
        value = 1000 * float(np.percentile(times, percent)) if times else None
        return "-" if value is None else f"{value:,.2f}" if value < 100 else f"{value:,.0f}"

    def rate(count: int) -> str:
        return f"{count / tally.seconds:,.{int(count < 100 * tally.seconds)}f}"

    percentiles = [milliseconds(tally.latencies, percent) for percent in (50, 95, 99)]
    chunks = [rate(tally.chunks), milliseconds(tally.first_chunk_latencies, 50)] * streamed
    return [rate(len(tally.latencies)), *percentiles, *chunks, f"{tally.errors:,}"]


def _print(cells: list[str], mark: str = "") -> None:
    click.echo(f"{cells[0]:>7}" + "".join(f"{cell:>12}" for cell in cells[1:]) + mark)
