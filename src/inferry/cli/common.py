"""Helpers that the commands share: flags, error reporting, and the parsing and printing of values."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
import numpy as np

from inferry.client.arguments import Rows, to_arrays
from inferry.core.errors import Error, InvalidInput, show
from inferry.core.logs import logger
from inferry.core.media import MEDIA
from inferry.core.signature import Signature
from inferry.core.tensors import Array
from inferry.protocols.samples import sample_instances
from inferry.telemetry import log_settings
from inferry.telemetry.log_formats import FORMATS
from inferry.wire import instances
from inferry.wire.forms import read_values
from inferry.wire.json import jsonable, text_if_valid

_F = TypeVar("_F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False)
VALUES_HELP = (
    "Each NAME=VALUE is an input or an option, read as its declared type: text, a number, or JSON for lists and "
    "structures. NAME=@FILE reads a file (@- is standard input, a .npy file is an array, and @@ is a plain @). "
    "Repeat a name for several rows."
)


def flag(name: str, default: object, kind: Any, help: str, **more: Any) -> Callable[[_F], _F]:
    variable = f"INFERRY_{name.upper().replace('-', '_')}"
    more |= {"envvar": variable, "show_default": True, "show_envvar": True}
    return click.option(f"--{name}", default=default, type=kind, help=help, **more)


def list_flag(name: str, help: str) -> Callable[[_F], _F]:
    return flag(name, (), str, help, multiple=True, callback=_split_commas)


def model_flags(command: _F) -> _F:
    """Add the flags of a command that loads models."""
    command = list_flag("allow-url-host", "A host that media may be downloaded from. * is any public address.")(command)
    about = "Build an environment for each model that has a requirements.txt, with uv."
    command = flag("install-requirements", False, bool, about, is_flag=True)(command)
    return flag("device", None, str, "cpu, cuda, cuda:N or mps, for models whose settings name none.")(command)


def log_format_flag(command: _F) -> _F:
    about = "default is text, and ISO8601 the same with times in UTC. json is one object a line."
    return flag("log-format", None, click.Choice(list(FORMATS)), about)(command)


def tls_flags(command: _F) -> _F:
    """Add the flags of a command that calls a server."""
    command = click.option("--tls-key", type=FILE, help="Its private key.")(command)
    command = click.option("--tls-cert", type=FILE, help="This client's certificate, for mutual TLS.")(command)
    return click.option("--tls-ca", type=FILE, help="The authorities to trust, in place of the system's.")(command)


def _split_commas(context: object, parameter: object, entries: Sequence[str]) -> list[str]:
    return [host for entry in entries for host in entry.split(",") if host]


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if log_settings.settings["log_format"] == "json":
            logger.critical("%s", error)
            sys.exit(1)
        raise click.ClickException(escape_controls(str(error), sys.stderr)) from None


def read_arguments(arguments: Iterable[str], signature: Signature) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parse `NAME=VALUE` arguments into inputs and parameters."""
    pairs, arrays = [], {}
    opaque = {field.name for field in signature.all_inputs if field.kind == "bytes"}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not (name and equals):
            raise InvalidInput(f"expected NAME=VALUE, got {show(argument)}; the model is {signature}")
        is_media = any(field.name == name and field.kind in MEDIA for field in signature.all_inputs)
        if is_media and os.path.isfile(value):  # noqa: PTH113
            raise InvalidInput(f"to send the file, write {name}=@{value}")
        if not value.startswith("@") or value.startswith("@@"):
            pairs.append((name, value.removeprefix("@").encode(errors="surrogateescape")))
            continue
        try:
            data = sys.stdin.buffer.read() if value == "@-" else Path(value[1:]).expanduser().read_bytes()
            if data.startswith(b"\x93NUMPY") and name not in opaque:
                arrays[name] = np.load(io.BytesIO(data), allow_pickle=False)
            else:
                pairs.append((name, data))
        except (OSError, ValueError, EOFError, RuntimeError) as error:
            raise InvalidInput(f"cannot read {value[1:]}: {getattr(error, 'strerror', None) or error}") from None
    inputs, parameters = read_values(pairs, signature)
    return as_rows(inputs, signature) | arrays, parameters


def as_rows(columns: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    structured = {field.name for field in signature.all_inputs if field.kind == "json"}
    return {name: Rows(column) if name in structured else column for name, column in columns.items()}


def made_up(signature: Signature) -> dict[str, Any]:
    message = instances.decode(msgspec.json.encode({"instances": sample_instances(signature)}))
    arrays = to_arrays(instances.to_request(message, signature).inputs)
    return as_rows({name: each.tolist() if each.dtype == object else each for name, each in arrays.items()}, signature)


def print_responses(responses: Iterable[Mapping[str, Array]], *, streamed: bool, as_json: bool = False) -> None:
    """Print text as it is, joining the chunks of a stream. Print any other response as one line of JSON."""
    is_mid_line = False
    try:
        for outputs in responses:
            values = [value for array in outputs.values() for value in array.flat[:2]]
            if not as_json and len(outputs) == len(values) == 1 and isinstance(text := text_if_valid(values[0]), str):
                click.echo(escape_controls(text, sys.stdout), nl=not streamed, color=True)
                is_mid_line = streamed and not text.endswith("\n") if text else is_mid_line
                continue
            line = json.dumps(dict(outputs), default=jsonable, ensure_ascii=False)
            click.echo("\n" * is_mid_line + escape_controls(line, sys.stdout), color=True)
            is_mid_line = False
    finally:
        if is_mid_line:
            click.echo()


def escape_controls(text: str, stream: Any) -> str:
    """Escape control characters if `stream` is a terminal, so that a model's text cannot control the terminal."""
    if not stream.isatty():
        return text
    controls = [*range(9), *range(11, 32), *range(127, 160)]
    return text.translate({code: f"\\u{code:04x}" for code in controls})
