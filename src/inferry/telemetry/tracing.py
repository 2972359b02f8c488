"""OpenTelemetry traces. This module needs the `otel` extra, and the standard `OTEL_*` variables configure it.

Each HTTP request or gRPC call is a server span, under the client's `traceparent`. Each model call that it leads to
adds one span for the queue and one for the model, which are made from the call's times once it has ended.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from inferry.core.about import __version__
from inferry.core.errors import show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.scheduling.statistics import outcome_at
from inferry.net.exchange import Exchange
from inferry.net.status import is_servers_fault

_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
#: An exporter retries a dead collector for longer than a container is given to stop, so the final flush is limited.
_FLUSH_S = 3.0


class OpenTelemetryTracing:
    """Records spans with a private provider, so that a program that embeds the server keeps the global provider.

    Platforms set the `OTEL_*` variables for every container, so an unusable value does not stop the server.
    """

    def __init__(self) -> None:
        for handler in logger.handlers:  # The exporters' messages go to the server's log.
            logging.getLogger("opentelemetry").addHandler(handler)
        defaults = Resource.create({SERVICE_NAME: "inferry", SERVICE_VERSION: __version__})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            try:
                self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
            except Exception as error:
                logger.warning("traces are not exported to %s: %s", show(name), error)
        self._extract = _propagator()
        self._tracer = self._provider.get_tracer("inferry", __version__)

    def begin(self, exchange: Exchange, route: str | None) -> trace.Span:
        """Start a server span. `route` is an HTTP route's template, or `None` for a gRPC call."""
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in exchange.headers.items()}
        method, path = exchange.method.decode("latin-1"), exchange.target.partition(b"?")[0].decode("latin-1")
        if route is None:
            name, attributes = path[1:], {"rpc.system.name": "grpc", "rpc.method": path[1:]}
        else:
            name, attributes = f"{method} {route}", {"http.request.method": method, "http.route": route}
            attributes["url.path"] = path
        return self._tracer.start_span(name, self._extract(headers, Context()), trace.SpanKind.SERVER, attributes)

    async def follow(self, span: trace.Span, exchange: Exchange, handling: Coroutine[Any, Any, None]) -> None:
        try:
            await handling
        except BaseException as error:
            _record_error(span, type(error))
            raise
        else:
            if exchange.failure is not None:
                _record_error(span, exchange.failure)
        finally:
            span.end()

    def on_ended(self, spec: ModelSpec, requests: Sequence[PendingRequest], now: float) -> None:
        offset = time.time() - time.monotonic()
        for pending in requests:
            parent = None if pending.context is None else pending.context.span
            if pending.is_warmup or not (parent is None or parent.get_span_context().trace_flags.sampled):
                continue
            times = (pending.arrived_at, pending.started_at or now, now)
            arrived, started, end = (int((each + offset) * 1e9) for each in times)
            attributes: dict[str, str | int] = {
                "inferry.model": spec.name,
                "inferry.version": spec.version,
                "inferry.method": pending.info.name,
                "inferry.request_id": pending.log_id,
                "inferry.rows": pending.info.rows,
                "inferry.outcome": outcome_at(pending, now),
            }
            if parent is None:  # The request is a job, or a call from the embedding program.
                parent = self._tracer.start_span(f"call {spec.name}", Context(), start_time=arrived)
                parent.end(end)
            context = trace.set_span_in_context(parent, Context())
            span = self._tracer.start_span(f"queue {spec.name}", context, attributes=attributes, start_time=arrived)
            if pending.started_at:
                span.end(started)
                span = self._tracer.start_span(f"model {spec.name}", context, attributes=attributes, start_time=started)
            if isinstance(pending.outcome, BaseException):
                _record_error(span, type(pending.outcome))
            span.end(end)

    def close(self) -> None:
        """Export the remaining spans, blocking for at most `_FLUSH_S`."""
        (flushing := threading.Thread(target=self._provider.shutdown, name="inferry-traces", daemon=True)).start()
        flushing.join(_FLUSH_S)
        if flushing.is_alive():
            logger.warning("the last traces are dropped: their collector has not taken them in %g s", _FLUSH_S)


def _record_error(span: trace.Span, kind: type[BaseException]) -> None:
    """Record only the error's class, since its message may quote client data. A client's mistake is not a failure."""
    span.set_attribute("error.type", kind.__name__)
    if issubclass(kind, Exception) and is_servers_fault(kind):
        span.set_status(trace.StatusCode.ERROR, kind.__name__)


def _propagator() -> Callable[[Mapping[str, str], Context], Context]:
    try:
        from opentelemetry.propagate import extract  # The module reads `OTEL_PROPAGATORS` when it is imported.
    except ValueError as error:
        logger.warning("only traceparent is followed, and not OTEL_PROPAGATORS: %s", error)
        return TraceContextTextMapPropagator().extract
    return extract


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
        if protocol not in _OTLP:
            raise ValueError(f"{variables[1]}: expected {' or '.join(_OTLP)}, got {show(protocol)}")
        name = _OTLP[protocol]
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        advice = "run: pip install 'inferry[otel]'" if name in _OTLP.values() else suggest(name, installed.names)
        raise ValueError(f"that exporter is not installed; {advice}")
    exporter: SpanExporter = installed[name].load()()
    return exporter
