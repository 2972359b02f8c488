"""`inferry export` and `inferry import`. Both commands work on a local repository or on a server."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode

import click
import msgspec

from inferry.cli.admin import KEY_HELP, Admin, model_path, read_change, site_flags
from inferry.cli.common import escape_controls, flag, reporting_errors, tls_flags
from inferry.core.errors import InvalidInput, LoadError, Unsupported
from inferry.repository import bundle, discovery, disk, manifest, remote_names, store
from inferry.repository.repository import ModelRepository
from inferry.repository.site import TABLES, Change, SiteSettings
from inferry.storage.transfers import downloaded, uploaded
from inferry.storage.urls import is_url, parse_url, redact


@click.command(epilog=KEY_HELP)
@click.argument("source")
@click.argument("name", required=False)
@click.option("--version", default="", help="[default: the one that is served]")
@click.option(
    "--output", "-o", help=f"A file, a folder, a URL, or - for standard output.  [default: NAME-VERSION{bundle.SUFFIX}]"
)
@tls_flags
def export(source: str, name: str | None, version: str, output: str | None, **tls: Any) -> None:
    """Write one version of a model as a bundle.

    SOURCE is a model's file or folder; or, with the model's NAME, a repository or a server's URL. The file,
    folder or repository may be in object storage.
    """
    with reporting_errors(), contextlib.ExitStack() as stack:
        chunks: Iterable[bytes]
        if _is_url(source) and not _is_stored_model(source):
            path = model_path(name or "", "bundle?" + urlencode({"version": version}))
            headers, received = stack.enter_context(Admin(source, **tls).open("GET", path))
            version, size = headers.get("inferry-version", ""), headers.get("inferry-size", "")
            if not (discovery.VERSION.fullmatch(version) and size.isdecimal()):
                raise InvalidInput(f"{source} does not answer as Inferry does")
            chunks = _with_progress(received, stack.enter_context(_progress("Exporting", int(size))))
        else:
            models = ModelRepository([source])
            described, paths = manifest.of_version(models, name := name or _only_model(models, redact(source)), version)
            version = described.version
            chunks = bundle.write(described, paths, stack.enter_context(_progress("Exporting", described.size)))
        if output == "-":
            sys.stdout.buffer.writelines(chunks)
            return
        destination = parse_url(output) if output and is_url(output) else Path(output or ".").expanduser()
        if destination.is_dir() if isinstance(destination, Path) else str(output).endswith("/") or not destination.key:
            destination /= f"{Path(name or '').name}-{version}{bundle.SUFFIX}"
        [target] = stack.enter_context(uploaded(destination))
        is_device = target.exists() and not target.is_file()  # A device or a pipe must not be replaced by a file.
        with disk.writing(target), target.open("wb") if is_device else disk.replacing(target) as file:
            for chunk in chunks:
                file.write(chunk)
    click.echo(escape_controls(str(destination), sys.stdout))


def _open_bundle(context: click.Context, parameter: click.Parameter, path: str) -> IO[Any]:
    if is_url(path):
        with reporting_errors():
            path = str(context.with_resource(downloaded(parse_url(path))))
    return click.File("rb").convert(path, parameter, context)


@click.command("import", epilog=KEY_HELP)
@click.argument("file", metavar="BUNDLE", callback=_open_bundle)
@click.argument("destination")
@click.option("--name", default="", help="[default: the bundle's own]")
@click.option("--version", default="", help="[default: the bundle's own]")
@click.option("--load", is_flag=True, help="Have the server serve it too. If it fails to load, it is not kept.")
@site_flags
@flag("max-bundle-mb", store.MAX_BYTES >> 20, click.IntRange(1), "For a repository: the largest model, unpacked.")
@tls_flags
def import_(file: IO[bytes], destination: str, name: str, version: str, load: bool, **flags: Any) -> None:
    """Verify a BUNDLE (- is standard input), and add it to DESTINATION: a repository, or a server's URL."""
    size = _remaining_bytes(file)
    with reporting_errors(), _progress("Importing", size or 0) as advance:
        change = read_change(flags)

        def read(count: int) -> bytes:
            advance(len(data := file.read(count)))
            return data

        if is_url(destination) and (not _is_url(destination) or _is_stored_model(destination)):
            advice = "import into a folder, and upload that with the store's tools"
            raise Unsupported(f"cannot import into {redact(destination)}, which is object storage; {advice}")
        if _is_url(destination):
            tables = {table: msgspec.json.encode(getattr(change, table)) for table in TABLES if getattr(change, table)}
            query = urlencode({"name": name, "version": version, "load": str(load).lower(), **tables})
            admin = Admin(destination, flags["tls_ca"], flags["tls_cert"], flags["tls_key"])
            model = admin.send("POST", f"/bundles?{query}", iter(lambda: read(bundle.CHUNK_BYTES), b""), size)
            serving = f"serves version {model['version']}" if model["version"] else "is not loaded"
            outcome = f"{model['name']} has version {', '.join(model['versions'])} on {destination}, and {serving}"
        elif load:
            raise InvalidInput("--load needs a server's URL; a server with --watch loads it by itself")
        else:
            described, contents = bundle.read(read)
            described = described.renamed(name, version)
            folder_note = "" if Path(destination).expanduser().exists() else ", which is a new folder"
            new = _import_locally(
                Path(destination).expanduser(), described, contents, change, flags["max_bundle_mb"] << 20
            )
            state = "is" if new else "was already"
            outcome = f"version {described.version} of {described.name} {state} in {destination}{folder_note}"
    click.echo(escape_controls(outcome, sys.stdout))


def _import_locally(
    repository: Path, described: manifest.Manifest, contents: bundle.Contents, change: Change, limit: int
) -> bool:
    with contextlib.ExitStack() as undo:
        with disk.writing(repository):
            for folder in (folder for folder in [*reversed(repository.parents), repository] if not folder.exists()):
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
        models = ModelRepository([repository])
        if change != Change() and described.name in models.scan():  # Fail early if the site file is unusable.
            models.site(described.name, models.locate(described.name))
        new = store.add(models, described, contents, change.applied_to(SiteSettings()), limit)
    if change != Change():
        location = models.locate(described.name)
        models.save_site(described.name, location, change.applied_to(models.site(described.name, location)))
    return bool(new)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remaining_bytes(file: IO[bytes]) -> int | None:
    if not file.seekable():
        return None
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    return end - file.seek(start)


def _is_url(location: str) -> bool:
    return bool(re.match(r"(http|grpc)s?://|[\w.-]+:\d+$", location))


def _is_stored_model(url: str) -> bool:
    """Return whether an HTTP URL is that of Azure's storage or of a model's file, and so not that of a server."""
    try:
        parsed = parse_url(url)
    except LoadError:
        return False
    return parsed.provider == "azure" or remote_names.may_be_model_file(parsed.name)


def _only_model(models: ModelRepository, source: str) -> str:
    if len(names := list(models.scan(relist=False))) != 1:
        raise LoadError(
            f"{source} holds {len(names)} models; name one: {', '.join(names)}" if names else f"no model in {source}"
        )
    return names[0]


@contextlib.contextmanager
def _progress(label: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if standard error is a terminal."""
    hidden = not (size and sys.stderr.isatty())
    with click.progressbar(
        length=size, label=label, file=sys.stderr, hidden=hidden, update_min_steps=size // 500
    ) as bar:
        yield bar.update
        bar.update(size)


def _with_progress(chunks: Iterable[bytes], advance: Callable[[int], None]) -> Iterator[bytes]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk
