"""Triton's traces: when each sampled request came, ran and ended, as JSON in a file."""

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
_LEAST = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
#: With no `log_frequency`, a file is written once this many traces wait, and at the end.
_MAX_HELD = 100_000


class Tracer:
    def __init__(self, file: str = "", settings: Mapping[str, Any] | None = None) -> None:
        self._active = False
        self._file = file
        #: By model, and under "" for all the rest.
        self._settings: dict[str, dict[str, Any]] = {"": dict(_DEFAULTS)}
        self._seen: Counter[str] = Counter()
        self._held: list[list[dict[str, Any]]] = []
        self._traces = self._files = 0
        self.change("", settings or {})

    def settings(self, model: str) -> dict[str, Any]:
        """Numbers are text, as Triton has them."""
        values = {key: value if isinstance(value, list) else str(value) for key, value in self._of(model).items()}
        return values | {"trace_file": self._file, "trace_mode": "triton"}

    def change(self, model: str, changes: Mapping[str, Any]) -> None:
        """`None` has a model follow the server's value again, and the server the default."""
        own = dict(self._settings.get(model, {}))
        for key, value in changes.items():
            if key in ("trace_file", "trace_mode"):
                raise Unsupported(f"{key} can not be updated through network protocol")
            if key not in _DEFAULTS:
                raise InvalidInput(f"unknown trace setting {show(key)}; {suggest(key, _DEFAULTS)}")
            if value is not None or not model:
                own[key] = _DEFAULTS[key] if value is None else _value(key, value)
            else:
                own.pop(key, None)
        if own.get("trace_level", ["OFF"]) != ["OFF"] and not self._file:
            raise InvalidInput("Attempting to set invalid trace setting: there is no trace file; see --trace-config")
        self._settings[model] = own
        self._active = any(self._of(each)["trace_level"] != ["OFF"] for each in self._settings)

    def on_ended(self, spec: ModelSpec, requests: Iterable[PendingRequest], now: float) -> None:
        for pending in requests if self._active else ():
            settings = self._of(spec.name)
            if settings["trace_level"] == ["OFF"] or not (
                settings["trace_rate"] and settings["trace_count"] and not pending.is_warmup
            ):
                continue
            self._seen[spec.name] += 1
            if self._seen[spec.name] % settings["trace_rate"] == 0:
                self._hold(spec, pending, now)
                if settings["trace_count"] > 0:
                    owner = spec.name if "trace_count" in self._settings.get(spec.name, ()) else ""
                    self._settings[owner]["trace_count"] -= 1
                if len(self._held) >= (settings["log_frequency"] or _MAX_HELD) or settings["trace_count"] == 1:
                    self._write(f"{self._file}.{self._files}")
                    self._files += 1

    def close(self) -> None:
        if self._held:
            self._write(self._file)

    def _of(self, model: str) -> dict[str, Any]:
        return self._settings[""] | self._settings.get(model, {})

    def _hold(self, spec: ModelSpec, pending: PendingRequest, now: float) -> None:
        self._traces += 1
        ran = {"COMPUTE_START": pending.started_at, "COMPUTE_END": now} if pending.started_at else {}
        times = {"REQUEST_START": pending.arrived_at, "QUEUE_START": pending.arrived_at, **ran, "REQUEST_END": now}
        about = {"model_name": spec.name, "model_version": int(spec.version), "request_id": pending.request_id}
        stamps = [{"name": name, "ns": int(seconds * 1e9)} for name, seconds in times.items()]
        self._held.append([{"id": self._traces, **about}, {"id": self._traces, "timestamps": stamps}])

    def _write(self, path: str) -> None:
        held, self._held = self._held, []
        try:
            Path(path).write_bytes(msgspec.json.encode([entry for trace in held for entry in trace]))
        except OSError as error:
            logger.error("cannot write %d traces to %s: %s", len(held), path, error.strerror)


def _value(key: str, value: Any) -> Any:
    if key == "trace_level":
        if (
            not isinstance(value, list)
            or not value
            or not (value == ["OFF"] or all(each in ("TIMESTAMPS", "TENSORS") for each in value))
        ):
            raise InvalidInput("trace_level: expected a list of OFF alone, or of TIMESTAMPS and TENSORS")
        return sorted(set(value), reverse=True)
    if not (isinstance(value, str | int) and re.fullmatch(r"-?[0-9]{1,10}", str(value)) and int(value) >= _LEAST[key]):
        raise InvalidInput(f"Unable to parse '{key}': expected a whole number from {_LEAST[key]}, got {show(value)}")
    return int(value)
