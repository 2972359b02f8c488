"""What is logged and how, under Triton's names. Like the logger, it belongs to the whole process."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from inferry.core.errors import InvalidInput, Unsupported, show, suggest

logger = logging.getLogger("inferry")

_SWITCHES = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}
_DATES = {"default": "%Y-%m-%d %H:%M:%S", "ISO8601": "%Y-%m-%dT%H:%M:%SZ"}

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
            or (key == "log_format" and value not in _DATES)
            or (key == "log_verbose_level" and not 0 <= value < 2**32)
        ):
            expected = {"log_format": "default or ISO8601", "log_verbose_level": "a whole number"}.get(
                key, "true or false"
            )
            raise InvalidInput(f"{key}: expected {expected}, got {show(value)}")
    if changes:
        settings.update(changes)
        _apply()


def _apply() -> None:
    logger.addFilter(_is_wanted)
    logger.setLevel(logging.DEBUG if settings["log_verbose_level"] else logging.INFO)
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", _DATES[settings["log_format"]])
    if settings["log_format"] == "ISO8601":
        formatter.converter = time.gmtime
    for handler in _handlers:
        handler.setFormatter(formatter)


def _is_wanted(record: logging.LogRecord) -> bool:
    return record.levelno not in _SWITCHES or bool(settings[_SWITCHES[record.levelno]])
