"""Reads settings files: a model's `inferry.toml`, and its site settings."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inferry.core.errors import LoadError, show, suggest
from inferry.core.settings import DEVICE_PATTERN, Settings
from inferry.core.text import to_text
from inferry.runtimes.registry import RUNTIMES

SETTINGS_FILE = "inferry.toml"
#: These keys describe a model's workers, so a model that sets one of them cannot share a worker.
_WORKER_KEYS = ("workers", "threads", "device", "python")
_S = TypeVar("_S", bound=msgspec.Struct)


def read_settings(*paths: Path, over: Settings | None = None) -> Settings:
    """Merge settings files. A later file's keys override earlier ones, and its tables are merged key by key.

    The first path must be in the model's own folder, since `python` is relative to that folder.
    """
    merged: dict[str, Any] = {}
    for path in paths:
        table = read_table(path)
        settings = from_table(table, Settings, path.name)
        if settings.runtime is not None and settings.runtime not in RUNTIMES:
            advice = suggest(settings.runtime, RUNTIMES)
            raise LoadError(f"{path.name}: runtime: there is no runtime {show(settings.runtime)}; {advice}")
        for key in table:
            value = getattr(settings, key)
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    if "python" in merged:
        merged["python"] = str(paths[0].parent.absolute() / os.path.expanduser(merged["python"]))  # noqa: PTH111
    if not merged.keys().isdisjoint(_WORKER_KEYS):
        merged["isolated"] = True
    return msgspec.structs.replace(over or Settings(), **merged)


def read_table(path: Path) -> dict[str, Any]:
    """Return the content of a TOML file, or an empty table if the file does not exist."""
    try:
        return tomllib.loads(to_text(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise LoadError(f"{path.name}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path.name}: {error}") from None


def from_table(table: Mapping[str, Any], kind: type[_S], source: str) -> _S:
    known = kind.__struct_fields__
    for key in table:
        if key not in known:
            raise LoadError(
                f"{source}: unknown key {show(key)}; {suggest(key, known)} "
                "(The model's own values go under [settings].)"
            )
    try:
        # Settings reach the worker as MessagePack, which has no dates and no integers beyond 64 bits.
        return msgspec.convert(msgspec.msgpack.decode(msgspec.msgpack.encode(msgspec.to_builtins(table))), kind)
    except (msgspec.ValidationError, OverflowError, RecursionError) as error:
        raise LoadError(f"{source}: {_name_bad_key(explain(error), table, kind)}") from None


def _name_bad_key(problem: str, table: Mapping[str, Any], kind: type[msgspec.Struct]) -> str:
    """Add the key of the bad value to a message. msgspec names the table but not the key."""
    name, found, rest = problem.partition("[...]")
    for label, value in table[name].items() if found and isinstance(table.get(name), dict) else ():
        try:
            msgspec.convert({name: {label: value}}, kind)
        except msgspec.ValidationError:
            return f"{name}[{show(label)}]{rest}" + "; a label with a dot in it needs quotes" * isinstance(value, dict)
    return problem


def explain(error: Exception) -> str:
    """Reword a msgspec validation error for users."""
    problem = re.sub(r"(.*) - at `\$\.(.+)`", r"\2: \1", str(error)[:500]).replace(" | null", "")
    problem = problem.replace(f"`str` matching regex {DEVICE_PATTERN!r}", "cpu, mps, cuda or cuda:N")
    return re.sub(r"`float` [<>]= -?1e\+308", "a finite number", problem)
