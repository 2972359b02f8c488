"""`--keys-file`: the named keys of teams, which are read again whenever the file changes."""

import asyncio
import hashlib
import re
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from inferry.core.errors import InvalidInput, LoadError, show, suggest
from inferry.core.logs import logger
from inferry.core.teams import Team
from inferry.repository.settings_file import explain, read_table

_POLL_INTERVAL_S = 0.5
_Texts: TypeAlias = str | list[str]


class _Entry(msgspec.Struct, frozen=True):
    """One table of the file. Several keys let a team change over to a new one without a gap."""

    models: _Texts
    key: _Texts = []
    sha256: _Texts = []
    requests_per_second: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None


class KeysFile:
    """The teams in a file. Creating the object raises `InvalidInput` if the file cannot be used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, _Entry] = {}
        self._by_digest: dict[bytes, Team] = {}
        self._apply(_read(path))

    def find(self, digest: bytes) -> Team | None:
        """Return the team whose key has this SHA-256 digest."""
        return self._by_digest.get(digest)

    async def follow(self) -> None:
        """Apply changes for as long as the server runs. A file that cannot be read changes nothing."""
        last_error = ""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                entries = await asyncio.to_thread(_read, self._path)
                await asyncio.sleep(0 if entries == self._entries else _POLL_INTERVAL_S / 5)
                # A file that is being written may be valid with only its first keys, so a change is read twice.
                if entries != self._entries and entries == await asyncio.to_thread(_read, self._path):
                    self._apply(entries)
                    logger.info("%s has changed; it has the keys of %d teams", self._path.name, len(entries))
                last_error = ""
            except InvalidInput as error:
                if last_error != (last_error := str(error)):
                    logger.error("%s; the keys stay as they were", error)

    def _apply(self, entries: dict[str, _Entry]) -> None:
        """A team keeps its object, and so its used rate, unless it has lost a key. Then its open streams must end."""
        teams = {team.name: team for team in self._by_digest.values()}
        by_digest: dict[bytes, Team] = {}
        for name, entry in entries.items():
            digests, patterns = _digests(entry), _as_list(entry.models)
            if name in teams and _digests(self._entries[name]) <= digests:
                (team := teams.pop(name)).change(patterns, entry.requests_per_second)
            else:
                team = Team(name, patterns, entry.requests_per_second)
            by_digest |= dict.fromkeys(digests, team)
        for team in teams.values():
            team.is_revoked = True
        self._entries, self._by_digest = entries, by_digest


def _read(path: Path) -> dict[str, _Entry]:
    """No message quotes a key."""
    try:
        path.stat()
        tables = read_table(path)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except LoadError as error:
        raise InvalidInput(str(error)) from None
    entries: dict[str, _Entry] = {}
    owners: dict[bytes, str] = {}
    for name, table in tables.items():
        try:
            entries[name] = _to_entry(name, table)
            for digest in _digests(entries[name]):
                if owners.setdefault(digest, name) != name:
                    raise InvalidInput(f"it has the same key as {show(owners[digest])}")
        except InvalidInput as error:
            raise InvalidInput(f"{path.name}: {show(name)}: {error}") from None
    return entries


def _to_entry(name: str, table: object) -> _Entry:
    if not isinstance(table, dict):
        raise InvalidInput("expected a table such as [my-team], with a key and models under it")
    if not (name and name.isprintable()):
        raise InvalidInput("a team's name must be printable text")
    for field in table.keys() - _Entry.__struct_fields__:
        raise InvalidInput(f"unknown setting {show(field)}; {suggest(field, _Entry.__struct_fields__)}")
    if "models" not in table:
        raise InvalidInput('expected models, such as ["fraud-*"], or ["*"] for all')
    try:
        entry = msgspec.convert(table, _Entry)
    except msgspec.ValidationError as error:
        raise InvalidInput(explain(error)) from None
    if any("," in pattern for pattern in _as_list(entry.models)):
        raise InvalidInput('models: expected a list, such as ["a-*", "b-*"], got a comma within a name')
    if not all(key.isascii() and key.isprintable() for key in _as_list(entry.key)):
        raise InvalidInput("key: expected printable ASCII, since gRPC's headers carry nothing else")
    if not all(re.fullmatch("[0-9a-fA-F]{64}", digest) for digest in _as_list(entry.sha256)):
        raise InvalidInput("sha256: expected 64 hexadecimal digits")
    if not (digests := _digests(entry)) or hashlib.sha256(b"").digest() in digests:
        raise InvalidInput("expected a key that is not empty, or its sha256")
    return entry


def _digests(entry: _Entry) -> set[bytes]:
    hashed = {hashlib.sha256(key.encode()).digest() for key in _as_list(entry.key)}
    return hashed | set(map(bytes.fromhex, _as_list(entry.sha256)))


def _as_list(texts: _Texts) -> list[str]:
    return [text.strip() for text in ([texts] if isinstance(texts, str) else texts)]
