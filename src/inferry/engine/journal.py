"""The lines of the log that are about requests: what a model says while it runs them, and how each ends."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any

from inferry.core.caller import Caller
from inferry.core.errors import Error, show
from inferry.core.logs import Named, logger
from inferry.core.settings import ModelSpec
from inferry.core.worker import Log
from inferry.engine.call import Call
from inferry.engine.statistics import outcome_at, outcome_of


def fields(spec: ModelSpec, calls: Sequence[Call]) -> dict[str, Any]:
    """A record's `extra`. What is said during a batch belongs to all of its requests."""
    if len(calls) != 1:
        return {"version": spec.version, **({"request_ids": [call.name for call in calls]} if calls else {})}
    return _of_request(spec, calls[0].name, calls[0].caller)


def _of_request(spec: ModelSpec, request_id: str, caller: Caller | None) -> dict[str, Any]:
    extra = {"version": spec.version, "request_id": request_id}
    if caller is not None and caller.span is not None:
        extra["trace_id"] = f"{caller.span.get_span_context().trace_id:032x}"
    return extra


def said(spec: ModelSpec, message: Log, calls: Sequence[Call]) -> None:
    during = f" (request {show(calls[0].name)})" if len(calls) == 1 else f" ({len(calls)} requests)" if calls else ""
    logger.log(message.level, "model %s%s: %s", Named(spec.name), during, message.text, extra=fields(spec, calls))


def turned_away(spec: ModelSpec, label: str, caller: Caller | None, error: Error) -> None:
    request_id = label[:200] or (caller and caller.request_id) or secrets.token_hex(6)
    extra = _of_request(spec, request_id, caller) | {"outcome": (outcome := outcome_of(error))}
    logger.info("model %s request %s: %s: %s", Named(spec.name), show(request_id), outcome, error, extra=extra)


def ended(spec: ModelSpec, calls: Sequence[Call], now: float) -> None:
    for call in calls if logger.isEnabledFor(logging.INFO) else ():
        if call.counted:
            started = call.started or now
            figures = {
                "outcome": outcome_at(call, now),
                "rows": call.form.rows,
                "queue_ms": round(1000 * (started - call.arrived), 3),
                "model_ms": round(1000 * (now - started), 3),
            }
            text = "{outcome}, rows {rows}, queue {queue_ms} ms, model {model_ms} ms".format_map(figures)
            extra = fields(spec, [call]) | figures
            logger.info("model %s request %s: %s", Named(spec.name), show(call.name), text, extra=extra)
