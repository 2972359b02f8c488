"""Writes Triton's trace files, which say in JSON when each sampled request arrived, ran and ended."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from inferry.core.errors import InvalidInput, Unsupported, show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.engine.requests.pending import PendingRequest

_DEFAULTS = {"trace_level": ["OFF"], "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
_MINIMUMS = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
#: Without a `log_frequency`, a file is written when this many traces are buffered, and at shutdown.
_MAX_BUFFERED = 100_000


class Tracer:
    """Holds the trace settings of the server and its models, samples requests, and writes their traces."""

    def __init__(self, file: str = "", settings: Mapping[str, Any] | None = None) -> None:
        self._active = False
        self._file = file
        #: The settings by model name. The key "" holds the server's settings.
        self._settings: dict[str, dict[str, Any]] = {"": dict(_DEFAULTS)}
        self._request_counts: Counter[str] = Counter()
        self._buffer: list[list[dict[str, Any]]] = []
        self._last_id = self._file_count = 0
        self.change("", settings or {})

    def settings(self, model: str) -> dict[str, Any]:
        """Return the settings in Triton's format, in which numbers are strings."""
        settings = self._effective_settings(model)
        values = {key: value if isinstance(value, list) else str(value) for key, value in settings.items()}
        return values | {"trace_file": self._file, "trace_mode": "triton"}

    def change(self, model: str, changes: Mapping[str, Any]) -> None:
        """A value of `None` resets a model's setting to the server's, and the server's setting to the default."""
        updated = dict(self._settings.get(model, {}))
        for key, value in changes.items():
            if key in ("trace_file", "trace_mode"):
                raise Unsupported(f"{key} can not be updated through network protocol")
            if key not in _DEFAULTS:
                raise InvalidInput(f"unknown trace setting {show(key)}; {suggest(key, _DEFAULTS)}")
            if value is not None or not model:
                updated[key] = _DEFAULTS[key] if value is None else _parse_setting(key, value)
            else:
                updated.pop(key, None)
        if updated.get("trace_level", ["OFF"]) != ["OFF"] and not self._file:
            raise InvalidInput("Attempting to set invalid trace setting: there is no trace file; see --trace-config")
        self._settings[model] = updated
        self._active = any(self._effective_settings(each)["trace_level"] != ["OFF"] for each in self._settings)

    def on_ended(self, spec: ModelSpec, requests: Iterable[PendingRequest], now: float) -> None:
        for pending in requests if self._active else ():
            settings = self._effective_settings(spec.name)
            is_enabled = settings["trace_level"] != ["OFF"] and settings["trace_rate"] and settings["trace_count"]
            if not is_enabled or pending.is_warmup:
                continue
            self._request_counts[spec.name] += 1
            if self._request_counts[spec.name] % settings["trace_rate"] == 0:
                self._record(spec, pending, now)
                if settings["trace_count"] > 0:
                    owner = spec.name if "trace_count" in self._settings.get(spec.name, ()) else ""
                    self._settings[owner]["trace_count"] -= 1
                if len(self._buffer) >= (settings["log_frequency"] or _MAX_BUFFERED) or settings["trace_count"] == 1:
                    self._write(f"{self._file}.{self._file_count}")
                    self._file_count += 1

    def close(self) -> None:
        if self._buffer:
            self._write(self._file)

    def _effective_settings(self, model: str) -> dict[str, Any]:
        return self._settings[""] | self._settings.get(model, {})

    def _record(self, spec: ModelSpec, pending: PendingRequest, now: float) -> None:
        self._last_id += 1
        compute = {"COMPUTE_START": pending.started_at, "COMPUTE_END": now} if pending.started_at else {}
        times = {"REQUEST_START": pending.arrived_at, "QUEUE_START": pending.arrived_at, **compute, "REQUEST_END": now}
        identity = {"model_name": spec.name, "model_version": int(spec.version), "request_id": pending.request_id}
        stamps = [{"name": name, "ns": int(seconds * 1e9)} for name, seconds in times.items()]
        self._buffer.append([{"id": self._last_id, **identity}, {"id": self._last_id, "timestamps": stamps}])

    def _write(self, path: str) -> None:
        traces, self._buffer = self._buffer, []
        try:
            Path(path).write_bytes(msgspec.json.encode([entry for trace in traces for entry in trace]))
        except OSError as error:
            logger.error("cannot write %d traces to %s: %s", len(traces), path, error.strerror)


def _parse_setting(key: str, value: Any) -> Any:
    if key == "trace_level":
        levels = value if isinstance(value, list) else []
        if not levels or not (levels == ["OFF"] or all(each in ("TIMESTAMPS", "TENSORS") for each in levels)):
            raise InvalidInput("trace_level: expected a list of OFF alone, or of TIMESTAMPS and TENSORS")
        return sorted(set(value), reverse=True)
    minimum = _MINIMUMS[key]
    if not (isinstance(value, str | int) and re.fullmatch(r"-?[0-9]{1,10}", str(value)) and int(value) >= minimum):
        raise InvalidInput(f"Unable to parse '{key}': expected a whole number from {minimum}, got {show(value)}")
    return int(value)
