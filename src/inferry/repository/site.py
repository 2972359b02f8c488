"""A site's overrides of a model's settings. They are stored beside the model, and never in a version or a bundle."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec.structs import replace

from inferry.core.errors import InvalidInput, LoadError, show
from inferry.core.settings import Settings, Threshold
from inferry.repository import disk
from inferry.repository.settings_file import from_table, read_table

SITE_FILE = "inferry.site.toml"
#: Format 2 adds `[traffic]`. A file without that table is written as format 1, which every release reads.
FORMAT = 2
TABLES = ("settings", "thresholds", "rename")
_Number: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^[1-9][0-9]{0,17}\Z")]


class Pin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A version that was chosen over a higher one. The pin holds until a version above `over` arrives."""

    version: int
    over: int


class Traffic(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How the requests that name no version are split. A split holds until it is changed, whatever versions arrive."""

    #: The version that the others are compared with, and that takes over the share of one that fails.
    stable: _Number
    #: By version, its percentage of the requests. The stable version gets the rest.
    canaries: dict[_Number, Annotated[float, msgspec.Meta(gt=0, lt=100)]] = msgspec.field(default_factory=dict)
    #: The version that gets copies of the requests.
    shadow: _Number | None = None

    def __post_init__(self) -> None:
        if len({*self.versions}) < len(self.versions):
            raise ValueError("a version can be only one of stable, canary and shadow")
        if sum(self.canaries.values()) >= 100:
            raise ValueError("the canaries must leave the stable version a share")

    @property
    def versions(self) -> list[str]:
        return [self.stable, *self.canaries, *filter(None, [self.shadow])]

    @property
    def shares(self) -> dict[str, float]:
        return {self.stable: round(100 - sum(self.canaries.values()), 9), **self.canaries}

    def among(self, versions: Collection[str]) -> "Traffic | None":
        """Return the split without the versions that are not among these, or `None` if the stable one is not."""
        if self.stable not in versions:
            return None
        canaries = {version: share for version, share in self.canaries.items() if version in versions}
        return Traffic(self.stable, canaries, self.shadow if self.shadow in versions else None)


class SiteSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contents of a model's site file."""

    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    thresholds: dict[str, Threshold] = msgspec.field(default_factory=dict)
    rename: dict[str, str] = msgspec.field(default_factory=dict)
    pin: Pin | None = None
    traffic: Traffic | None = None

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
    return msgspec.toml.encode({"format": FORMAT if site.traffic else 1, **msgspec.to_builtins(site)})


def _from_table(table: Mapping[str, Any], source: str) -> SiteSettings:
    if (found := table.get("format", FORMAT)) not in (1, FORMAT):
        advice = "; upgrade it" * (isinstance(found, int) and found > FORMAT)
        raise LoadError(f"{source} has format {show(found)}, and this Inferry reads 1 and {FORMAT}{advice}")
    return from_table({key: value for key, value in table.items() if key != "format"}, SiteSettings, source)
