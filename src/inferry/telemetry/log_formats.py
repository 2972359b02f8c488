"""Formats log records as text or JSON. In neither format can text from a client or a model pass for another record."""

import json
import logging
import time
from datetime import UTC, datetime

_FIELDS = ("model", "version", "request_id", "request_ids", "trace_id", "outcome", "rows", "queue_ms", "model_ms")
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}


class _Text(logging.Formatter):
    """Formats a record as text, with further lines indented and control characters escaped."""

    def __init__(self, date_format: str, *, utc: bool = False) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", date_format)
        if utc:
            self.converter = time.gmtime

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(super().format(record).splitlines()).translate(_CONTROL_ESCAPES)


class _Json(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        entry = {"time": moment, "level": record.levelname, "message": record.getMessage()}
        entry |= {name: value for name in _FIELDS if (value := getattr(record, name, "")) != ""}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


#: The first two formats have Triton's names.
FORMATS = {"default": _Text("%Y-%m-%d %H:%M:%S"), "ISO8601": _Text("%Y-%m-%dT%H:%M:%SZ", utc=True), "json": _Json()}
