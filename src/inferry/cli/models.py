"""The `inferry models` commands."""

import base64
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import msgspec

from inferry.cli.admin import Admin, model_path, operation, read_change, site_flags, table
from inferry.cli.workers import worker_table
from inferry.core.errors import InvalidInput
from inferry.core.errors import show as shown
from inferry.repository.files import files_under
from inferry.repository.site import TABLES

_NAME = click.argument("name")


@click.group()
def models() -> None:
    """Manage the models of a running server."""


def model_table(response: Any) -> str:
    rows = [
        [
            each["name"],
            each["state"],
            _version_of(each),
            ", ".join(each["versions"]),
            each["runtime"],
            sum(worker["state"] == "ready" for worker in each["workers"]),
            each["error"],
        ]
        for each in response.get("models", [response])
    ]
    return table(["NAME", "STATE", "VERSION", "ON DISK", "RUNTIME", "WORKERS", "ERROR"], rows)


def _details(model: Any) -> str:
    tables = [
        "\n".join([f"[{name}]", *(f"{_json(key)} = {_json(value)}" for key, value in model[name].items())])
        for name in TABLES
        if model[name]
    ]
    parts = [_traffic(model), "\n".join(model["signatures"]), *tables, worker_table(model) * bool(model["workers"])]
    return "\n\n".join(filter(None, parts))


def _traffic(model: Any) -> str:
    if not (shadow := model.get("shadow")):
        return model_table(model)
    compared = shadow["compared"]
    summary = (
        f"Shadow version {shadow['version']} disagreed on {shadow['disagreed']:,} of {compared:,} requests. "
        f"It failed {shadow['failed']:,} more, and {shadow['skipped']:,} were skipped."
    )
    rows = [
        [
            each["name"],
            f"{each['disagreed'] / compared:.2%}",
            f"{each['mean_difference']:.4g}",
            f"{each['max_difference']:.4g}",
        ]
        for each in shadow["outputs"]
    ]
    outputs = table(["OUTPUT", "DISAGREED", "MEAN DIFFERENCE", "MAX DIFFERENCE"], rows) if rows else ""
    return "\n\n".join(filter(None, [model_table(model), summary, outputs]))


def _version_of(model: Any) -> str:
    shares = [f"{version}={share:g}%" for version, share in model.get("traffic", {}).items()]
    shadow = [f"(shadow {model['shadow']['version']})"] if model.get("shadow") else []
    return " ".join([*shares, *shadow]) or str(model["version"]) + " (pinned)" * bool(model["pinned"])


@operation(models, "list", model_table)
def list_(admin: Admin) -> Any:
    """List the models on the server's disk."""
    return admin.call("GET", "/models")


@operation(models, "show", _details)
@_NAME
def show(admin: Admin, name: str) -> Any:
    """Show a model's versions, signatures, settings and workers."""
    return admin.call("GET", model_path(name))


@operation(models, "create", model_table)
@_NAME
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--version", default="", help="[default: the next after the highest]")
@click.option("--load", is_flag=True, help="Serve it too. If it fails to load, it is not kept.")
@site_flags
def create(admin: Admin, name: str, paths: tuple[Path, ...], version: str, load: bool, **site: Any) -> Any:
    """Upload a version: each PATH is one of its files, or a folder of them. For a large one, use a bundle."""
    files: dict[str, dict[str, str]] = {}
    for path in paths:
        for relative, file in files_under(path) if path.is_dir() else [(path.name, path)]:
            if relative in files:
                raise InvalidInput(f"two files are named {shown(relative)}")
            try:
                files[relative] = {"b64": base64.b64encode(file.read_bytes()).decode()}
            except OSError as error:
                raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    fields = {"name": name, "version": version, "files": files, "load": load}
    return admin.call("POST", "/models", fields | msgspec.to_builtins(read_change(site)))


@operation(models, "delete", lambda _: "")
@_NAME
@click.option("--version", help="Only this one, which must not be loaded.")
def delete(admin: Admin, name: str, version: str | None) -> Any:
    """Unload a model, and delete its files and its site settings."""
    if version == "":  # An unset shell variable must not delete every version.
        raise InvalidInput("--version: expected a number, got none")
    return admin.call("DELETE", model_path(name, f"versions/{quote(version, '')}" if version else ""))


@operation(models, "load", model_table)
@_NAME
@click.option("--version", default="", help="It is served until a new highest one arrives.  [default: the highest]")
def load(admin: Admin, name: str, version: str) -> Any:
    """Serve a model. What served before it does so until it is ready."""
    return admin.call("POST", model_path(name, "load"), {"version": version})


@operation(models, "unload", model_table)
@_NAME
def unload(admin: Admin, name: str) -> Any:
    """Answer a model's accepted requests, and end its workers."""
    return admin.call("POST", model_path(name, "unload"))


@operation(models, "reload", model_table)
@_NAME
def reload(admin: Admin, name: str) -> Any:
    """Read a model from disk afresh, and swap to it."""
    return admin.call("POST", model_path(name, "reload"))


@operation(models, "rollback", model_table)
@_NAME
def rollback(admin: Admin, name: str) -> Any:
    """Go back to the numbered version before, or to the stable version of a split."""
    return admin.call("POST", model_path(name, "rollback"))


@operation(models, "traffic", _traffic)
@_NAME
@click.argument("shares", metavar="[VERSION=PERCENT]...", nargs=-1)
@click.option("--shadow", metavar="VERSION", help="Send this version copies of requests, and compare its answers.")
@click.option("--no-shadow", is_flag=True, help="Stop sending copies.")
def traffic(admin: Admin, name: str, shares: tuple[str, ...], shadow: str | None, no_shadow: bool) -> Any:
    """Split a model's requests between versions, as in 2=90 3=10. With only a name, show the split."""
    if shadow is not None and (no_shadow or not shadow):
        raise InvalidInput("expected either --shadow with a version, or --no-shadow")
    if not (shares or shadow or no_shadow):
        return admin.call("GET", model_path(name))
    fields = {"shares": _read_shares(shares), "shadow": "" if no_shadow else shadow}
    return admin.call("POST", model_path(name, "traffic"), fields)


@operation(models, "configure", _details)
@_NAME
@site_flags
@click.option("--unset", metavar="TABLE[.KEY]", multiple=True, help="Go back to the model's own value or values.")
def configure(admin: Admin, name: str, unset: tuple[str, ...], **site: Any) -> Any:
    """Change a model's settings, thresholds and names on this site. They outlive a restart."""
    return admin.call("POST", model_path(name, "configure"), read_change(site, unset))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_shares(arguments: tuple[str, ...]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for argument in arguments:
        if (match := re.fullmatch(r"(\d+)=(\d+(?:\.\d+)?)%?,?", argument)) is None:
            raise InvalidInput(f"expected VERSION=PERCENT, such as 3=10, got {shown(argument)}")
        if match[1] in shares:
            raise InvalidInput(f"version {match[1]} is given twice")
        shares[match[1]] = float(match[2])
    return shares
