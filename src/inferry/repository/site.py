"""A site's overrides of a model's settings. They are stored beside the model, and never in a version or a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, LoadError, show
from inferry.core.settings import Settings, Threshold
from inferry.repository import disk
from inferry.repository.settings_file import from_table, read_table

SITE_FILE = "inferry.site.toml"
FORMAT = 1
TABLES = ("settings", "thresholds", "rename")


class Pin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A version that was chosen over a higher one. The pin holds until a version above `over` arrives."""

    version: int
    over: int


class SiteSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contents of a model's site file."""

    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    thresholds: dict[str, Threshold] = msgspec.field(default_factory=dict)
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    pin: Pin | None = None

    def over(self, own: Settings) -> Settings:
        return replace(own, **{table: getattr(own, table) | getattr(self, table) for table in TABLES})


class Change(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An edit of a site's tables. The keys in `unset` are removed first, and then the other keys are set."""

    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    thresholds: dict[str, Threshold] = msgspec.field(default_factory=dict)
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    #: Each entry is `TABLE.KEY`, or `TABLE` for all of a table's keys.
    unset: tuple[str, ...] = ()

    def applied_to(self, site: SiteSettings) -> SiteSettings:
        tables = {table: dict(getattr(site, table)) for table in TABLES}
        for entry in self.unset:
            table, dot, key = entry.partition(".")
            if table not in TABLES:
                raise InvalidInput(f"unset: expected {', '.join(TABLES)}, with or without .KEY, got {show(entry)}")
            tables[table] = {name: value for name, value in tables[table].items() if dot and name != key}
        changed = replace(site, **{table: tables[table] | getattr(self, table) for table in TABLES})
        try:  # What is applied now must be what is read back after a restart.
            return _from_table(msgspec.toml.decode(_encode(changed)), "the change")
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"settings must be values that TOML can hold, which null is not: {error}") from None
        except LoadError as error:
            raise InvalidInput(str(error)) from None


def site_file(location: Path) -> Path:
    return location / SITE_FILE if location.is_dir() else location.with_suffix(".site.toml")


def read_site(path: Path) -> SiteSettings:
    return _from_table(read_table(path), path.name)


def write_site(path: Path, site: SiteSettings) -> None:
    with disk.writing(path), disk.replacing(path) as file:
        file.write(_encode(site))


def _encode(site: SiteSettings) -> bytes:
    return msgspec.toml.encode({"format": FORMAT, **msgspec.to_builtins(site)})


def _from_table(table: Mapping[str, Any], source: str) -> SiteSettings:
    if (found := table.get("format", FORMAT)) != FORMAT:
        advice = "; upgrade it" * (isinstance(found, int) and found > FORMAT)
        raise LoadError(f"{source} has format {show(found)}, and this Inferry reads {FORMAT}{advice}")
    return from_table({key: value for key, value in table.items() if key != "format"}, SiteSettings, source)
