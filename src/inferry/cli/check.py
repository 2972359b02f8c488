"""The `inferry check` command, which loads models and tries them without opening a port."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from inferry.cli.banner import describe
from inferry.cli.common import (
    VALUES_HELP,
    escape_controls,
    made_up,
    model_flags,
    print_responses,
    read_arguments,
    reporting_errors,
)
from inferry.cli.infer import method_to_call
from inferry.client.handle import ModelHandle
from inferry.core.errors import Error, ErrorTag, InvalidInput
from inferry.core.signature import Signature
from inferry.core.tensors import Array
from inferry.protocols.samples import is_guess
from inferry.telemetry import log_settings

#: A model may stream forever on a generated input.
_MAX_CHUNKS = 100
_MAX_SHOWN_VALUES = 20


@click.command(epilog=f"With no values, each method is tried on a made-up input. {VALUES_HELP}")
@click.argument("arguments", metavar="PATH... [NAME=VALUE]...", nargs=-1, required=True)
@click.option("--model", help="Try only this one. The others are loaded for it to call.")
@click.option("--method", help="Try only this one: predict, generate or stream.")
@model_flags
def check(
    arguments: tuple[str, ...], model: str | None, method: str | None, allow_url_host: list[str], **options: Any
) -> None:
    """Load the models at each PATH, print their signatures and try them, with no port open."""
    from inferry.server import Server, engine_of

    count = next((index for index, each in enumerate(arguments) if index and _is_value(each)), len(arguments))
    paths, values = arguments[:count], arguments[count:]
    log_settings.write_to()
    with reporting_errors(), Server(*paths, allow_url_hosts=allow_url_host, **options) as server:
        engine = engine_of(server)
        failed = set(engine.snapshot().unready_reasons)
        if model is not None:
            engine.require_model(model, "")
        for name in engine.names if model is None else [model]:
            click.echo("\n".join(line.removeprefix("  ") for line in describe(engine.snapshot_model(name))))
            if name in failed:
                continue
            description = engine.describe(name, "").description
            if description.execution:
                click.echo(escape_controls(f"  {description.execution.summary}", sys.stdout))
            signatures = [method_to_call(description, method)] if values or method else description.signatures.values()
            for signature in signatures:
                if not _try_method(server.model(name), signature, values):
                    failed.add(name)
    if failed:
        raise click.ClickException(f"failed: {', '.join(sorted(failed))}")


def _is_value(argument: str) -> bool:
    return "=" in argument and not re.match(r"\w+://", argument) and not Path(argument).exists()


def _try_method(model: ModelHandle, signature: Signature, values: tuple[str, ...]) -> bool:
    click.echo(f"\n{signature.name}, on {'your' if values else 'a made-up'} input:")
    try:
        inputs, parameters = read_arguments(values, signature) if values else (made_up(signature), {})
        with model.infer(inputs, parameters=parameters | {"method": signature.name}) as responses:
            chunks = (response.outputs for response in responses)
            print_responses(chunks if values else _abridged(chunks), streamed=signature.method != "predict")
    except Error as error:
        # A model may rightly reject a generated input, and may raise on one whose shape or datatype was guessed.
        is_bad_guess = is_guess(signature) and ErrorTag.MODEL_DATA in error.tags
        is_inconclusive = not values and (isinstance(error, InvalidInput) or is_bad_guess)
        advice = "\nThat input was only a guess. Give a real one as NAME=VALUE." * is_inconclusive
        click.echo(escape_controls(f"{'Not verified' if is_inconclusive else 'FAILED'}: {error}{advice}", sys.stdout))
        return is_inconclusive
    finally:
        click.echo()
    return True


def _abridged(chunks: Iterator[Mapping[str, Array]]) -> Iterator[Mapping[str, Any]]:
    for outputs in itertools.islice(chunks, _MAX_CHUNKS):
        yield {
            name: array if array.size <= _MAX_SHOWN_VALUES else np.array(f"{array.dtype}{list(array.shape)}", object)
            for name, array in outputs.items()
        }
