"""Prometheus's text format. The official library would add `_total` to counters that dashboards know without it."""

import itertools
import math
from collections.abc import Iterable, Iterator

from inferry.core.metrics import Labels, Reading

_HELP_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n"})
_LABEL_ESCAPES = _HELP_ESCAPES | {ord('"'): '\\"'}


def encode(families: Iterable[Iterable[Reading]]) -> bytes:
    lines = []
    for family in families:
        for index, reading in enumerate(family):
            series = reading.series
            if not index:
                lines.append(f"# HELP {series.name} {series.description.translate(_HELP_ESCAPES)}")
                lines.append(f"# TYPE {series.name} {series.kind}")
            lines += _samples(reading)
    return "".join(f"{line}\n" for line in lines).encode()


def _samples(reading: Reading) -> Iterator[str]:
    name, labels = reading.series.name, reading.series.labels
    if reading.series.kind != "histogram":
        yield _sample(name, labels, reading.value)
        return
    for bound, count in zip((*reading.series.buckets, math.inf), itertools.accumulate(reading.counts), strict=True):
        yield _sample(f"{name}_bucket", (*labels, ("le", _number(bound))), count)
    yield _sample(f"{name}_sum", labels, reading.value)
    yield _sample(f"{name}_count", labels, sum(reading.counts))


def _sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{key}="{text.translate(_LABEL_ESCAPES)}"' for key, text in labels)
    return f"{name}{f'{{{pairs}}}' if pairs else ''} {_number(value)}"


def _number(value: float) -> str:
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text := repr(value), text.removesuffix(".0"))
