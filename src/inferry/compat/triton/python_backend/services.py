"""The server's services to a Triton model besides inference: logging, metrics and model loading."""

import enum
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from inferry.compat.triton.python_backend.exception import TritonModelException
from inferry.compat.triton.python_backend.values import items, number, text
from inferry.core.backend import run_sync
from inferry.core.errors import Error
from inferry.core.metrics import MetricChange, MetricKind, Metrics, Series
from inferry.core.request import Request
from inferry.ipc.messages import Log, MetricUpdate
from inferry.workers.nested_calls import NestedCallClient

#: The metrics that are used without a server, as in a unit test.
_local_metrics = Metrics()

#: The runtime sets this to the folder of the version that it loads.
model_directory = Path()


class Logger:
    """Writes to the server's log."""

    VERBOSE: ClassVar = logging.DEBUG
    INFO: ClassVar = logging.INFO
    WARNING: ClassVar = logging.WARNING
    ERROR: ClassVar = logging.ERROR
    LogLevel = enum.IntEnum("LogLevel", {"VERBOSE": VERBOSE, "INFO": INFO, "WARNING": WARNING, "ERROR": ERROR})

    @staticmethod
    def log(message: str | bytes, level: int = logging.INFO) -> None:
        raw = message if isinstance(message, str | bytes | bytearray) else str(message)
        line = text("message", raw, "backslashreplace")
        if level not in tuple(Logger.LogLevel):
            raise TypeError(f"level must be one of Logger's levels, got {level!r}")
        if NestedCallClient.current is None:
            logging.getLogger("inferry").log(int(level), "%s", line)
        else:
            NestedCallClient.current.notify(Log(int(level), line))

    @staticmethod
    def log_verbose(message: str | bytes) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: str | bytes) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str | bytes) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str | bytes) -> None:
        Logger.log(message, Logger.ERROR)


class MetricFamily:
    """A custom Prometheus metric family. Families with the same name are shared across all workers."""

    COUNTER: ClassVar[MetricKind] = "counter"
    GAUGE: ClassVar[MetricKind] = "gauge"
    HISTOGRAM: ClassVar[MetricKind] = "histogram"

    def __init__(self, name: str | bytes, description: str | bytes, kind: MetricKind) -> None:
        name = text("name", name)
        kinds = (self.COUNTER, self.GAUGE, self.HISTOGRAM)
        if not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]*", name) or kind not in kinds:
            raise TritonModelException(
                f"expected a metric's name and one of MetricFamily's kinds, got {name!r} and {kind!r}"
            )
        self._family = (name, kind, text("description", description, "backslashreplace"))

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> "Metric":
        pairs = sorted((text("a label's name", key), _label_value(value)) for key, value in (labels or {}).items())
        reserved = "(?!__|le$)" if self._family[1] == self.HISTOGRAM else "(?!__)"
        if invalid := [key for key, _ in pairs if not re.fullmatch(reserved + r"[a-zA-Z_][a-zA-Z0-9_]*", key)]:
            raise TritonModelException(
                f"a label's name is letters, digits and _, and not Prometheus's own; got {invalid}"
            )
        given = [] if buckets is None else [number("a bucket", bound) for bound in items("buckets", buckets)]
        bounds = tuple(bound for bound in given if bound != math.inf)  # The +Inf bucket is implicit.
        if (buckets is None) == (self._family[1] == self.HISTOGRAM) or list(bounds) != sorted(set(bounds)):
            raise TritonModelException("a histogram, and nothing else, takes buckets, in rising order")
        return Metric(Series(*self._family, tuple(pairs), bounds))


class Metric:
    """One labelled series of a `MetricFamily`."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._read()

    def increment(self, value: float) -> None:
        if self._series.kind == "counter" and not number("value", value) >= 0:
            raise TritonModelException("a counter can only be incremented by a value that is not negative")
        self._change("add", value, ("counter", "gauge"))

    def set(self, value: float) -> None:
        self._change("set", value, ("gauge",))

    def observe(self, value: float) -> None:
        self._change("observe", value, ("histogram",))

    def value(self) -> float:
        if self._series.kind == "histogram":
            raise TritonModelException("a histogram has no single value")
        return self._read()

    def _read(self) -> float:
        if NestedCallClient.current is None:
            return _local_metrics.apply(MetricChange(self._series))
        return _call_server("metric", metric=MetricChange(self._series))

    def _change(self, action: Literal["add", "set", "observe"], amount: float, kinds: tuple[MetricKind, ...]) -> None:
        if self._series.kind not in kinds:
            raise TritonModelException(
                f"that is for a {' or a '.join(kinds)}, and {self._series.name} is a {self._series.kind}"
            )
        change = MetricChange(self._series, action, number("value", amount))
        if NestedCallClient.current is None:
            _local_metrics.apply(change)
        else:
            NestedCallClient.current.notify(MetricUpdate(change))


def get_model_dir() -> str:
    """Return the folder of this version's files."""
    return str(model_directory)


def is_model_ready(model_name: str | bytes, model_version: str | bytes = "") -> bool:
    raw = model_version if isinstance(model_version, str | bytes | bytearray) else str(model_version)
    name, version = _model_name(model_name), text("model_version", raw, "backslashreplace")
    return bool(_call_server("ready", model=name, version=version))


def load_model(model_name: str | bytes, config: str | bytes = "", files: Mapping[str, bytes] | None = None) -> None:
    """The keys of `files` are `file:VERSION/NAME`. Both this and `unload_model` need explicit mode."""
    parameters: dict[str, str | bytes] = {"config": text("config", config)} if config else {}
    for path, content in (files or {}).items():
        data = content.encode() if isinstance(content, str) else memoryview(content).tobytes()
        parameters[text("a file's path", path)] = data
    _call_server("load", model=_model_name(model_name), request=Request({}, parameters))


def unload_model(model_name: str | bytes, unload_dependents: bool = False) -> None:
    name = _model_name(model_name)
    _call_server("unload", model=name, request=Request({}, {"unload_dependents": bool(unload_dependents)}))


def _model_name(model_name: object) -> str:
    return text("model_name", model_name, "backslashreplace")


def _label_value(value: object) -> str:
    return text("a label's value", value if isinstance(value, str | bytes | bytearray) else str(value))


def _call_server(verb: str, **fields: Any) -> float:
    if NestedCallClient.current is None:
        raise TritonModelException("this needs a server; in a unit test, patch it")
    try:
        return run_sync(NestedCallClient.current.request(verb, blocking=True, **fields)).value
    except Error as error:
        raise TritonModelException(str(error)) from None
