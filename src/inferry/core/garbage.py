"""Full garbage collections at a bounded cost. Only those free an unloaded model that is in a reference cycle."""

import gc
import time


class PacedCollector:
    """Spaces its collections so that they take about `time_share` of the time at most."""

    def __init__(self, time_share: float) -> None:
        self._time_share = time_share
        self._next_at = 0.0

    def collect_if_due(self, *, is_urgent: bool = False) -> None:
        if (began_at := time.monotonic()) >= self._next_at or is_urgent:
            gc.collect()
            self._next_at = began_at + (time.monotonic() - began_at) / self._time_share
