"""Triton's Prometheus metrics, under their exact names, so that existing dashboards keep working."""

from inferry.telemetry.metrics import VersionMetric

_FAILURE_REASONS = {"queue": "REJECTED", "client": "CANCELED", "model": "BACKEND", "worker": "OTHER"}


def _us(seconds: float) -> int:
    return int(seconds * 1e6)


METRICS = [
    VersionMetric(f"nv_inference_{name}", "gauge" if name == "pending_request_count" else "counter", help, read)
    for name, help, read in (
        ("request_success", "Requests that were answered", lambda it: it.statistics.outcomes["ok"]),
        (
            "request_failure",
            "Requests that failed",
            lambda it: {("reason", name): it.statistics.failures[source] for source, name in _FAILURE_REASONS.items()},
        ),
        ("count", "Rows that the model has answered", lambda it: it.statistics.rows),
        ("exec_count", "Calls of the model", lambda it: it.statistics.executions),
        ("request_duration_us", "Time in all", lambda it: _us(it.statistics.total.sum)),
        ("queue_duration_us", "Time in the queue", lambda it: _us(it.statistics.queue.sum)),
        ("compute_infer_duration_us", "Time in a worker", lambda it: _us(it.statistics.compute.sum)),
        # Dashboards add the three compute times, and a sum with a missing series is empty.
        ("compute_input_duration_us", "Counted under compute_infer", lambda _: 0),
        ("compute_output_duration_us", "Counted under compute_infer", lambda _: 0),
        ("pending_request_count", "Requests that wait", lambda it: it.queued_count),
    )
]
CACHE_METRICS = [
    VersionMetric(f"nv_cache_{name}_per_model", "counter", help, read)
    for name, help, read in (
        ("num_hits", "Requests that the cache has answered", lambda it: it.statistics.cache_hit.count),
        ("num_misses", "Answers that the cache did not have", lambda it: it.statistics.cache_misses),
        ("hit_duration", "The microseconds that hits have taken", lambda it: _us(it.statistics.cache_hit.seconds)),
    )
]
