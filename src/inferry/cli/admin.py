"""What the management commands share: the way to a server, the flags for site settings, and tables."""

import contextlib
import functools
import http.client
import json
import os
import ssl
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import click
import msgspec

from inferry.cli.common import flag, harmless, reporting_errors, tls_flags
from inferry.client.plugins import BearerAuth, headers_from
from inferry.client.transport import Target, http_refusal
from inferry.core.errors import Error, Interrupted, InvalidInput, Unauthenticated, Unavailable, show
from inferry.core.settings import ADMIN_KEY_VARIABLE
from inferry.protocols.admin.operations import ROOT, read_arguments
from inferry.repository.site import Change, SiteSettings, read_site

_F = TypeVar("_F", bound=Callable[..., Any])

KEY_HELP = f"The key is read from {ADMIN_KEY_VARIABLE}."
_CONNECT_TIMEOUT_S = 10


class Admin:
    """A server's management routes. Both of its ports speak HTTP, so a gRPC URL will do too."""

    def __init__(self, url: str, tls_ca: str | None, tls_cert: str | None, tls_key: str | None) -> None:
        self._target = Target.parse(url, tls_ca, tls_cert, tls_key)

    def call(self, method: str, path: str, fields: Any = None) -> Any:
        return self.send(method, path, None if fields is None else [msgspec.json.encode(fields)])

    def send(self, method: str, path: str, body: Iterable[bytes] | None, size: int | None = None) -> Any:
        with self.open(method, path, body, size) as response:
            try:
                return json.load(response)
            except ValueError:
                raise Error(f"{self._target} does not answer as Inferry does") from None

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: Iterable[bytes] | None = None, size: int | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        key = os.environ.get(ADMIN_KEY_VARIABLE)
        headers = headers_from(BearerAuth(key) if key else None) | (
            {} if size is None else {"content-length": str(size)}
        )
        with contextlib.closing(self._connect()) as connection:
            try:
                with contextlib.suppress(ConnectionError, ssl.SSLError):  # A refusal may have come early.
                    connection.request(method, self._target.prefix + ROOT + path, body, headers)
                with http.client.HTTPResponse(connection.sock, method=method) as response:
                    response.begin()
                    if response.status != 200:
                        raise _refusal(response, has_key=bool(key))
                    yield response
            except (ConnectionError, ssl.SSLError, TimeoutError, http.client.HTTPException) as error:
                raise Interrupted(f"the connection to {self._target} was lost: {error}") from None

    def _connect(self) -> http.client.HTTPConnection:
        target = self._target
        kind: Any = http.client.HTTPConnection
        if target.secure:
            kind = functools.partial(http.client.HTTPSConnection, context=target.tls_context())
        connection: http.client.HTTPConnection = kind(target.host, target.port, timeout=_CONNECT_TIMEOUT_S)
        try:
            connection.connect()
        except OSError as error:
            raise Unavailable(f"cannot connect to {target}: {error.strerror or error}") from None
        connection.sock.settimeout(None)  # A load takes as long as its model does.
        return connection


def _refusal(response: http.client.HTTPResponse, *, has_key: bool) -> Error:
    if response.status == 401 and not has_key:
        return Unauthenticated(f"set {ADMIN_KEY_VARIABLE} to the server's admin key")
    return http_refusal(response.status, response.read(), may_retry=False)


def model_path(name: str, action: str = "") -> str:
    if not name:
        raise InvalidInput("expected a model's name, got none")
    return f"/models/{quote(name, '', errors='replace')}" + f"/{action}" * bool(action)


def operation(
    group: click.Group, name: str, display: Callable[[Any], str]
) -> Callable[[Callable[..., Any]], click.Command]:
    """Makes a command of a function that is given an `Admin`, and returns the server's answer."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(url: str, as_json: bool, tls_ca: str, tls_cert: str, tls_key: str, **arguments: Any) -> None:
            with reporting_errors():
                answer = function(Admin(url, tls_ca, tls_cert, tls_key), **arguments)
            if text := json.dumps(answer, indent=2) if as_json else display(answer):
                click.echo(harmless(text, sys.stdout))

        command = click.option("--json", "as_json", is_flag=True, help="Print the server's answer as JSON.")(run)
        command = flag("url", "http://127.0.0.1:8000", str, "The server.")(tls_flags(command))
        return group.command(name, epilog=KEY_HELP)(command)

    return decorate


def site_flags(command: _F) -> _F:
    """They reach the command as `**site`, for `read_change`."""
    for name, metavar, help in (
        ("rename", "LABEL=NAME", "What callers are to see in place of a label."),
        ("threshold", "LABEL=NUMBER", "The least value at which a concept is reported. The label * is all others."),
        ("set", "KEY=VALUE", "A key of [settings]. The value is TOML, or else plain text."),
    ):
        command = click.option(f"--{name}", metavar=metavar, multiple=True, help=help)(command)
    return click.option(
        "--site", type=click.Path(exists=True, dir_okay=False), help="A TOML file with any of these three tables."
    )(command)


def read_change(flags: dict[str, Any], unset: Sequence[str] = ()) -> Change:
    site = read_site(Path(flags["site"])) if flags["site"] else SiteSettings()
    if site.pin is not None:
        click.echo(f"[pin] in {flags['site']} is left out; choose a version with `inferry models load`", err=True)
    tables: dict[str, dict[str, Any]] = {
        "settings": site.settings | {key: _toml_value(value) for key, value in _pairs("set", flags, str.partition)},
        "thresholds": site.thresholds | dict(_pairs("threshold", flags, str.rpartition)),
        "rename": site.rename | dict(_pairs("rename", flags, str.partition)),
    }
    for label, value in tables["thresholds"].items():
        try:
            tables["thresholds"][label] = float(value)
        except ValueError:
            raise InvalidInput(f"--threshold {show(label)}: expected a number such as 0.5, got {show(value)}") from None
    change = read_arguments({**tables, "unset": unset}, Change)
    change.applied_to(SiteSettings())
    return change


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([" ".join(str(cell).split()) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _pairs(
    name: str, flags: dict[str, Any], cut: Callable[[str, str], tuple[str, str, str]]
) -> Iterator[tuple[str, str]]:
    for entry in flags[name]:
        key, equals, value = cut(entry, "=")
        if not (key and equals):
            raise InvalidInput(f"--{name}: expected two things with = between them, got {show(entry)}")
        yield key, value


def _toml_value(text: str) -> Any:
    """Inside an array, so that neither a `#` nor a line break can end the value early."""
    with contextlib.suppress(ValueError, RecursionError):
        [[value]] = tomllib.loads(f"value = [{text}]").values()
        return text if text.rstrip().endswith(",") else msgspec.to_builtins(value)
    return text
