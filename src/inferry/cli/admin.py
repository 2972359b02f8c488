"""Code that the management commands share: the HTTP client, the flags for site settings, and table output."""

import asyncio
import contextlib
import functools
import json
import os
import sys
import tomllib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import click
import msgspec

from inferry.cli.common import escape_controls, flag, reporting_errors, tls_flags
from inferry.client.plugins import BearerAuth, headers_from
from inferry.client.transport import Target, error_from_body
from inferry.core.errors import Error, Interrupted, InvalidInput, Unauthenticated, Unavailable, show
from inferry.core.settings import ADMIN_KEY_VARIABLE
from inferry.net.fetch import CONNECT_TIMEOUT_S, failure_reason
from inferry.protocols.admin.operations import ROOT, read_arguments
from inferry.repository.site import Change, SiteSettings, read_site

_F = TypeVar("_F", bound=Callable[..., Any])

KEY_HELP = f"The key is read from {ADMIN_KEY_VARIABLE}."


class Admin:
    """A client for a server's management routes. Both ports of a server speak HTTP, so a gRPC URL works too."""

    def __init__(self, url: str, tls_ca: str | None, tls_cert: str | None, tls_key: str | None) -> None:
        self._target = Target.parse(url, tls_ca, tls_cert, tls_key)

    def call(self, method: str, path: str, fields: Any = None) -> Any:
        return self.send(method, path, None if fields is None else [msgspec.json.encode(fields)])

    def send(self, method: str, path: str, body: Iterable[bytes] | None, size: int | None = None) -> Any:
        with self.open(method, path, body, size) as (_, chunks):
            try:
                return json.loads(b"".join(chunks))
            except ValueError:
                raise Error(f"{self._target} does not answer as Inferry does") from None

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: Iterable[bytes] | None = None, size: int | None = None
    ) -> Iterator[tuple[Mapping[str, str], Iterator[bytes]]]:
        """Send a request, and yield the response's headers and an iterator over its body. Both bodies are streamed."""
        with contextlib.closing(asyncio.Runner()) as runner:
            loop = runner.get_loop()
            loop.set_exception_handler(lambda *_: None)  # The loop would log a traceback for Ctrl-C in an upload.
            # `runner.run` would hold back Ctrl-C while a read of standard input blocks.
            run, response = loop.run_until_complete, self._exchange(method, path, body, size)
            yield run(anext(response)), iter(lambda: run(anext(response, b"")), b"")

    async def _exchange(
        self, method: str, path: str, body: Iterable[bytes] | None, size: int | None
    ) -> AsyncIterator[Any]:
        """Yield the response's headers, and then the chunks of its body."""
        import aiohttp
        import yarl

        target, key = self._target, os.environ.get(ADMIN_KEY_VARIABLE)
        url = yarl.URL(f"http{'s' * target.secure}://{target.authority}{target.prefix}{ROOT}{path}", encoded=True)
        headers = headers_from(BearerAuth(key) if key else None) | {"accept-encoding": "identity"}
        if size is not None:
            headers["content-length"] = str(size)
        read_errors: list[Exception] = []
        tls, data = (
            target.tls_context() if target.secure else True,
            None if body is None else _upload(body, read_errors),
        )
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S)  # Loading a model may take any time.
        try:
            async with (
                aiohttp.ClientSession(
                    headers=headers, timeout=timeout, auto_decompress=False, middlewares=[_send_once]
                ) as session,
                session.request(method, url, data=data, ssl=tls, allow_redirects=False) as response,
            ):
                if response.status == 401 and not key:
                    raise Unauthenticated(f"set {ADMIN_KEY_VARIABLE} to the server's admin key")
                if response.status != 200:
                    raise error_from_body(response.status, await response.read(), may_retry=False)
                yield response.headers
                async for chunk in response.content.iter_any():
                    yield chunk
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unavailable(f"cannot connect to {target}: {failure_reason(error)}") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            if read_errors:
                raise read_errors[0] from None
            raise Interrupted(f"the connection to {target} was lost: {failure_reason(error)}") from None


async def _send_once(request: Any, send: Any) -> Any:
    """aiohttp repeats a DELETE whose connection has dropped, unless the error has another class."""
    import aiohttp

    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientPayloadError from error


async def _upload(chunks: Iterable[bytes], read_errors: list[Exception]) -> AsyncIterator[bytes]:
    """An error from `chunks` is also added to `read_errors`, since aiohttp reports it as a lost connection."""
    try:
        for chunk in chunks:
            # Let the event loop read an early refusal. Writing to a closed connection would discard the response.
            await asyncio.sleep(1e-6)
            yield chunk
    except Exception as error:
        read_errors.append(error)
        raise


def model_path(name: str, action: str = "") -> str:
    if not name:
        raise InvalidInput("expected a model's name, got none")
    return f"/models/{quote(name, '', errors='replace')}" + f"/{action}" * bool(action)


def operation(
    group: click.Group, name: str, display: Callable[[Any], str]
) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command from a function that takes an `Admin` and returns the server's response."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(url: str, as_json: bool, tls_ca: str, tls_cert: str, tls_key: str, **arguments: Any) -> None:
            with reporting_errors():
                result = function(Admin(url, tls_ca, tls_cert, tls_key), **arguments)
            if text := json.dumps(result, indent=2) if as_json else display(result):
                click.echo(escape_controls(text, sys.stdout))

        command = click.option("--json", "as_json", is_flag=True, help="Print the server's answer as JSON.")(run)
        command = flag("url", "http://127.0.0.1:8000", str, "The server.")(tls_flags(command))
        return group.command(name, epilog=KEY_HELP)(command)

    return decorate


def site_flags(command: _F) -> _F:
    """Add the flags for site settings. The command receives them as `**site`, and passes them to `read_change`."""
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
    name: str, flags: dict[str, Any], split: Callable[[str, str], tuple[str, str, str]]
) -> Iterator[tuple[str, str]]:
    for entry in flags[name]:
        key, equals, value = split(entry, "=")
        if not (key and equals):
            raise InvalidInput(f"--{name}: expected two things with = between them, got {show(entry)}")
        yield key, value


def _toml_value(text: str) -> Any:
    """Read TOML, or else plain text. The value is put in an array, so a `#` or a line break cannot end it early."""
    with contextlib.suppress(ValueError, RecursionError):
        [[value]] = tomllib.loads(f"value = [{text}]").values()
        return text if text.rstrip().endswith(",") else msgspec.to_builtins(value)
    return text
