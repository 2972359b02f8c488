"""The custom metrics that models maintain. All the workers of a server share their values."""

import bisect
import dataclasses
from typing import Literal, TypeAlias

import msgspec

MetricKind: TypeAlias = Literal["counter", "gauge", "histogram"]
Labels: TypeAlias = tuple[tuple[str, str], ...]
#: A model that puts its clients' text in labels must not be able to fill the server's memory.
MAX_SERIES = 10_000


class Series(msgspec.Struct, frozen=True, array_like=True):
    """The identity of one time series: a metric and its labels."""

    name: str
    kind: MetricKind
    description: str
    labels: Labels
    buckets: tuple[float, ...] = ()


class MetricChange(msgspec.Struct, frozen=True, array_like=True):
    """One update of a series. Adding 0, the default, only creates the series."""

    series: Series
    how: Literal["add", "set", "observe"] = "add"
    amount: float = 0


@dataclasses.dataclass
class Reading:
    """The current value of a series. For a histogram, `value` is the sum of the observations."""

    series: Series
    value: float = 0
    #: A histogram's count for each bucket, not cumulative. The last entry counts the observations above all buckets.
    counts: list[int] = dataclasses.field(default_factory=list)


class Metrics:
    """The readings of all series, by metric name and labels."""

    def __init__(self) -> None:
        self.families: dict[str, dict[Labels, Reading]] = {}
        self._count = 0

    def apply(self, change: MetricChange) -> float:
        """Apply a change and return the series' value. Raise `ValueError` if the series cannot be created."""
        reading = self._reading(change.series)
        reading.value = change.amount + (0 if change.how == "set" else reading.value)
        if change.how == "observe":
            reading.counts[bisect.bisect_left(reading.series.buckets, change.amount)] += 1
        return reading.value

    def _reading(self, series: Series) -> Reading:
        family = self.families.get(series.name, {})
        if family and (kind := next(iter(family.values())).series.kind) != series.kind:
            raise ValueError(f"the metric {series.name} exists already, as a {kind}")
        if series.labels not in family:
            if self._count >= MAX_SERIES:
                raise ValueError(f"the models' metrics have their limit of {MAX_SERIES} series")
            self._count += 1
            family[series.labels] = Reading(series, 0, [0] * (len(series.buckets) + 1))
            self.families[series.name] = family
        return family[series.labels]
