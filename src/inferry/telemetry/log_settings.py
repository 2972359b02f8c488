"""The log settings, under Triton's names. Like the logger, they apply to the whole process."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

from inferry.core.background_writer import describe_drops, non_blocking, writer_of
from inferry.core.errors import InvalidInput, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.telemetry.log_formats import FORMATS

_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}
_EXPECTED = {"log_format": "default, ISO8601 or json", "log_verbose_level": "a whole number"}

settings: dict[str, Any] = {
    "log_file": "",
    **dict.fromkeys(_SWITCHES.values(), True),
    "log_verbose_level": 0,
    "log_format": "default",
}
_handlers: list[logging.Handler] = []


def write_to(file: str | None = None, *, serving: bool = False) -> None:
    """Send a command's log to a file, or to standard error. A program that embeds the server has its own handlers.

    With `serving`, nothing that the process logs or prints from now on waits for a reader.
    """
    if serving:
        sys.stdout, sys.stderr = non_blocking(sys.stdout), non_blocking(sys.stderr)
    try:
        stream: TextIO = sys.stderr if file is None else Path(file).open("a", errors="backslashreplace")  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"cannot write the log to {file}: {error.strerror}") from None
    if serving and (writer := writer_of(stream)) is not None:  # A file too may be a pipe, as /dev/stdout often is.
        stream = non_blocking(stream)
        writer.format_drops = _format_drops
    _handlers.append(logging.StreamHandler(stream))
    logger.addHandler(_handlers[-1])
    logging.lastResort = _handlers[-1]  # This handles the warnings of asyncio and other libraries.
    settings["log_file"] = file or ""
    _apply()


def unblock_last_resort() -> None:
    """Keep an embedded server's warnings from blocking, which they would if `logging` had no handlers."""
    logger.addFilter(_is_enabled)  # This filter goes first, since the next filter writes the record.
    logger.addFilter(_write_if_unhandled)


def change(changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if key == "log_file":
            raise Unsupported("log file location can not be updated through network protocol")
        if key not in settings:
            raise InvalidInput(f"unknown log setting {show(key)}; {suggest(key, settings)}")
        if (
            type(value) is not type(settings[key])
            or (key == "log_format" and value not in FORMATS)
            or (key == "log_verbose_level" and not 0 <= value < 2**32)
        ):
            raise InvalidInput(f"{key}: expected {_EXPECTED.get(key, 'true or false')}, got {show(value)}")
    if changes:
        settings.update(changes)
        _apply()


def _apply() -> None:
    logger.addFilter(_is_enabled)
    logger.setLevel(logging.DEBUG if settings["log_verbose_level"] else logging.INFO)
    for handler in _handlers:
        handler.setFormatter(FORMATS[settings["log_format"]])


def _format_drops(count: int) -> str:
    record = logger.makeRecord(logger.name, logging.WARNING, "", 0, describe_drops(count), (), None)
    return FORMATS[settings["log_format"]].format(record)


def _write_if_unhandled(record: logging.LogRecord) -> bool:
    handler = logging.lastResort
    if logger.hasHandlers() or not isinstance(handler, logging.StreamHandler) or record.levelno < handler.level:
        return True
    if (writer := writer_of(handler.stream)) is None:
        return True
    writer.write(f"{handler.format(record)}\n".encode(errors="backslashreplace"))
    return False


def _is_enabled(record: logging.LogRecord) -> bool:
    return record.levelno not in _SWITCHES or bool(settings[_SWITCHES[record.levelno]])
