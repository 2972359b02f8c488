"""Reads `inferry.toml`."""

import codecs
import re
import tomllib
from pathlib import Path

import msgspec

from inferry.core.errors import LoadError, show, suggest
from inferry.core.settings import DEVICE_PATTERN, Settings


def read_settings(path: Path) -> Settings:
    """The settings in `path`, or the defaults if there is no such file."""
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        table = tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except FileNotFoundError:
        return Settings()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path.name}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path.name}: {error}") from None
    known = Settings.__struct_fields__
    for key in table:
        if key not in known:
            raise LoadError(
                f"{path.name}: unknown key {show(key)}; {suggest(key, known)} "
                "(The model's own values go under [settings].)"
            )
    try:
        # They reach the worker as MessagePack, which has no dates and no integers beyond 64 bits.
        table = msgspec.msgpack.decode(msgspec.msgpack.encode(msgspec.to_builtins(table)))
        return msgspec.convert(table, Settings)
    except (msgspec.ValidationError, OverflowError) as error:
        problem = re.sub(r"(.*) - at `\$\.(.+)`", r"\2: \1", str(error)).replace(" | null", "")
        problem = problem.replace(f"`str` matching regex {DEVICE_PATTERN!r}", "cpu, mps, cuda or cuda:N")
        raise LoadError(f"{path.name}: {problem}") from None
