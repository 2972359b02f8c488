"""The log lines that concern requests: what a model prints while it runs them, and how each one ends."""

import logging
from collections.abc import Sequence
from typing import Any

from inferry.core.errors import Error, show
from inferry.core.logs import Named, logger
from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.scheduling.statistics import outcome_at, outcome_of
from inferry.ipc.messages import Log


def fields(spec: ModelSpec, requests: Sequence[PendingRequest]) -> dict[str, Any]:
    """Return a log record's `extra`. A line that is printed during a batch belongs to all of its requests."""
    if len(requests) == 1:
        return _request_fields(spec, requests[0].log_id, requests[0].context)
    return {"version": spec.version, **({"request_ids": [each.log_id for each in requests]} if requests else {})}


def log_model_output(spec: ModelSpec, message: Log, requests: Sequence[PendingRequest]) -> None:
    count = len(requests)
    during = f" (request {show(requests[0].log_id)})" if count == 1 else f" ({count} requests)" if count else ""
    logger.log(message.level, "model %s%s: %s", Named(spec.name), during, message.text, extra=fields(spec, requests))


def log_rejection(spec: ModelSpec, request_id: str, context: RequestContext | None, error: Error) -> None:
    extra = _request_fields(spec, request_id, context) | {"outcome": (outcome := outcome_of(error))}
    logger.info("model %s request %s: %s: %s", Named(spec.name), show(request_id), outcome, error, extra=extra)


def log_ended(spec: ModelSpec, requests: Sequence[PendingRequest], now: float) -> None:
    for pending in requests if logger.isEnabledFor(logging.INFO) else ():
        if not pending.is_warmup:
            started_at = pending.started_at or now
            figures = {
                "outcome": outcome_at(pending, now),
                "rows": pending.info.rows,
                "queue_ms": round(1000 * (started_at - pending.arrived_at), 3),
                "model_ms": round(1000 * (now - started_at), 3),
            }
            text = "{outcome}, rows {rows}, queue {queue_ms} ms, model {model_ms} ms".format_map(figures)
            extra = fields(spec, [pending]) | figures
            logger.info("model %s request %s: %s", Named(spec.name), show(pending.log_id), text, extra=extra)


def _request_fields(spec: ModelSpec, request_id: str, context: RequestContext | None) -> dict[str, Any]:
    extra = {"version": spec.version, "request_id": request_id}
    if context is not None and context.span is not None:
        extra["trace_id"] = f"{context.span.get_span_context().trace_id:032x}"
    return extra
