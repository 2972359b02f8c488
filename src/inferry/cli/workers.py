"""The `inferry workers` commands."""

from typing import Any

import click

from inferry.cli.admin import Admin, model_path, operation, table

_ID = click.argument("id", type=click.IntRange(0))


@click.group()
def workers() -> None:
    """Manage the worker processes of a running server."""


def worker_table(response: Any) -> str:
    keys = ("id", "model", "version", "state")
    rows = [
        [
            *map(each.get, keys),
            f"{each['pid'] or ''}" + " (shared)" * bool(each["pid"] and each.get("shared")),
            f"{each['memory_bytes'] / 1e6:.0f} MB" * bool(each["pid"]),
            each["restarts"],
            each["requests"],
            each["error"],
        ]
        for each in response.get("workers", [response])
    ]
    return table([*map(str.upper, keys), "PID", "MEMORY", "RESTARTS", "REQUESTS", "ERROR"], rows)


@operation(workers, "list", worker_table)
@click.argument("model", required=False)
def list_(admin: Admin, model: str | None) -> Any:
    """List the workers of MODEL, or of all."""
    return admin.call("GET", model_path(model, "workers") if model else "/workers")


@operation(workers, "show", worker_table)
@_ID
def show(admin: Admin, id: int) -> Any:
    """Show one worker."""
    return admin.call("GET", f"/workers/{id}")


@operation(workers, "start", worker_table)
@click.argument("model")
def start(admin: Admin, model: str) -> Any:
    """Start one more worker for MODEL."""
    return admin.call("POST", model_path(model, "workers"))


@operation(workers, "scale", worker_table)
@click.argument("model")
@click.argument("count", type=click.IntRange(0))
def scale(admin: Admin, model: str, count: int) -> Any:
    """Start or stop workers until MODEL has COUNT."""
    return admin.call("POST", model_path(model, "scale"), {"count": count})


@operation(workers, "reload", worker_table)
@_ID
def reload(admin: Admin, id: int) -> Any:
    """Replace a worker's process, once the new one is ready."""
    return admin.call("POST", f"/workers/{id}/reload")


@operation(workers, "stop", worker_table)
@_ID
def stop(admin: Admin, id: int) -> Any:
    """Stop a worker once it has answered its requests. It stays stopped."""
    return admin.call("POST", f"/workers/{id}/stop")
