"""What is logged and how, under Triton's names. Like the logger, it belongs to the whole process."""

import logging
from collections.abc import Mapping
from typing import Any

from inferry.core.errors import InvalidInput, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.wire.log_lines import FORMATS

_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}

settings: dict[str, Any] = {
    "log_file": "",
    **dict.fromkeys(_SWITCHES.values(), True),
    "log_verbose_level": 0,
    "log_format": "default",
}
_handlers: list[logging.Handler] = []


def write_to(file: str | None = None) -> None:
    """For the commands: to that file, or to standard error. Inside another program, its own handlers apply."""
    try:
        _handlers.append(logging.StreamHandler() if file is None else logging.FileHandler(file))
    except OSError as error:
        raise InvalidInput(f"cannot write the log to {file}: {error.strerror}") from None
    logger.addHandler(_handlers[-1])
    logging.lastResort = _handlers[-1]  # For asyncio's complaints, and those of other libraries.
    settings["log_file"] = file or ""
    _apply()


def change(changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if key == "log_file":
            raise Unsupported("log file location can not be updated through network protocol")
        if key not in settings:
            raise InvalidInput(f"unknown log setting {show(key)}; {suggest(key, settings)}")
        fits = type(value) is type(settings[key])
        if (
            not fits
            or (key == "log_format" and value not in FORMATS)
            or (key == "log_verbose_level" and not 0 <= value < 2**32)
        ):
            expected = {"log_format": "default, ISO8601 or json", "log_verbose_level": "a whole number"}.get(
                key, "true or false"
            )
            raise InvalidInput(f"{key}: expected {expected}, got {show(value)}")
    if changes:
        settings.update(changes)
        _apply()


def _apply() -> None:
    logger.addFilter(_is_wanted)
    logger.setLevel(logging.DEBUG if settings["log_verbose_level"] else logging.INFO)
    for handler in _handlers:
        handler.setFormatter(FORMATS[settings["log_format"]])


def _is_wanted(record: logging.LogRecord) -> bool:
    return record.levelno not in _SWITCHES or bool(settings[_SWITCHES[record.levelno]])
