"""Splits the requests that name no version between a stable version and canaries, and rolls back a bad canary."""

import dataclasses
import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from inferry.core.request import Request
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Signature
from inferry.engine.models.shadow import Infer, Shadow, ShadowReport
from inferry.engine.models.version import ModelVersion
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.scheduling.statistics import outcome_at
from inferry.repository.files import Fingerprint
from inferry.repository.repository import LoadPlan
from inferry.repository.site import Traffic

#: A canary is rolled back if its error rate exceeds the stable version's by the margin, even when each of the two
#: rates is moved this many standard errors in the canary's favour.
_STANDARD_ERRORS, _MARGIN = 3.0, 0.01
#: When a version's count of requests reaches this, its counts are halved, so that recent requests weigh most.
_WINDOW = 2000


@dataclasses.dataclass
class ErrorRate:
    """The share of a version's recent requests that have failed."""

    requests: float = 0
    errors: float = 0

    def add(self, requests: int, errors: int) -> None:
        self.requests += requests
        self.errors += errors
        if self.requests >= _WINDOW:
            self.requests, self.errors = self.requests / 2, self.errors / 2

    @property
    def bounds(self) -> tuple[float, float]:
        """The Wilson score interval of the rate."""
        if not self.requests:
            return 0.0, 1.0
        z_squared, count = _STANDARD_ERRORS**2, self.requests
        centre = self.errors + z_squared / 2
        spread = _STANDARD_ERRORS * math.sqrt(self.errors * (count - self.errors) / count + z_squared / 4)
        return (centre - spread) / (count + z_squared), (centre + spread) / (count + z_squared)

    def is_clearly_above(self, other: "ErrorRate") -> bool:
        return self.bounds[0] > other.bounds[1] + _MARGIN

    def __str__(self) -> str:
        return f"{self.errors / (self.requests or 1):.1%}"


class SplitRecords:
    """The error rates and the shadow's report. They outlast changes of the shares, and evictions."""

    def __init__(self) -> None:
        self.rates: defaultdict[str, ErrorRate] = defaultdict(ErrorRate)
        self.shadow = ShadowReport()
        self._files: dict[str, Fingerprint] = {}
        self._compared: list[tuple[str, Fingerprint]] = []

    def follow(self, plan: LoadPlan) -> None:
        """Start afresh for each version whose files have changed, and for another pair of stable version and shadow."""
        for source in plan:
            if self._files.get(source.spec.version) != source.files:
                self._files[source.spec.version] = source.files
                self.forget(source.spec.version)
        compared = [(each.spec.version, each.files) for each in plan if each is plan[0] or each.spec.is_shadow]
        if len(compared) > 1 and compared != self._compared:
            self._compared, self.shadow = compared, ShadowReport()

    def forget(self, version: str) -> None:
        self.rates.pop(version, None)


class TrafficSplit:
    """The split of one model. `withdraw` is called with a canary or the shadow that must go, and the reason."""

    def __init__(
        self,
        traffic: Traffic,
        versions: Mapping[str, ModelVersion],
        records: SplitRecords,
        infer: Infer,
        withdraw: Callable[[ModelVersion, str], None],
    ) -> None:
        self.traffic = traffic
        self._stable = versions[traffic.stable]
        self._canaries = {versions[number]: share for number, share in traffic.canaries.items()}
        self._live = {version.spec.version: version for version in (self._stable, *self._canaries)}
        self._rates = records.rates
        self._shadow = None if traffic.shadow is None else Shadow(versions[traffic.shadow], records.shadow, infer)
        self._withdraw = withdraw
        self._is_closed = False
        #: The versions that have been found to take the stable version's requests.
        self._compatible: set[ModelVersion] = set()
        self._stable.route = self.choose
        for version in self._live.values():
            version.scheduler.observers += (self._on_ended,)

    def close(self) -> None:
        self._is_closed, self._stable.route = True, None
        for version in self._live.values():
            version.scheduler.observers = tuple(each for each in version.scheduler.observers if each != self._on_ended)
        if self._shadow is not None:
            self._shadow.close()

    def choose(self, request: Request) -> ModelVersion:
        """Return the version for a request. The canaries come first, so that a key stays on one whose share grows."""
        point = self._point_of(request)
        for canary, share in self._canaries.items():
            if (point := point - share) < 0:
                return canary if self._is_usable(canary) else self._stable
        return self._stable

    def _point_of(self, request: Request) -> float:
        """Return a number from 0 to 100, which is random unless the request has a routing key or is in a sequence."""
        sequence = request.parameters and request.parameters.get("sequence_id")
        if not (key := sequence or (request.context and request.context.routing_key)):
            return 100 * random.random()
        digest = hashlib.blake2b(ascii((self._stable.spec.name, key)).encode(), digest_size=6).digest()
        return 100 * int.from_bytes(digest) / (1 << 48)

    def _is_usable(self, version: ModelVersion) -> bool:
        """The management API checks a split before it starts, but a version's files may have changed since."""
        if not version.status.is_ready:
            return False
        if version not in self._compatible and self._stable.status.is_ready:
            if reason := incompatibility(self._stable, version):
                self._withdraw(version, reason)
                return False
            self._compatible.add(version)
        return True

    def _on_ended(self, spec: ModelSpec, requests: Sequence[PendingRequest], now: float) -> None:
        """A request that names its version says nothing about the split, since only some clients send those."""
        routed = [(each, outcome_at(each, now)) for each in requests if not (each.version or each.is_warmup)]
        counted = [outcome for _, outcome in routed if outcome != "cancelled"]
        self._rates[spec.version].add(len(counted), len(counted) - counted.count("ok"))
        if self._shadow is not None and self._is_usable(self._shadow.version):
            self._shadow.offer([pending for pending, outcome in routed if outcome == "ok"])
        stable = self._rates[self.traffic.stable]
        for canary in () if self._is_closed else self._canaries:
            if (rate := self._rates[canary.spec.version]).errors and rate.is_clearly_above(stable):
                self._withdraw(
                    canary, f"{rate} of its requests failed, against {stable} on version {self.traffic.stable}"
                )
                break


def incompatibility(stable: ModelVersion, other: ModelVersion) -> str:
    """Return why a version cannot be given the stable version's requests, or nothing if it can. Both must be ready."""
    if other.spec.is_shadow and not (stable.spec.settings.repeatable and other.spec.settings.repeatable):
        return "a shadow runs each request a second time, and the model is not repeatable"
    theirs: Description = other.processor.info.description
    for name, wanted in stable.processor.info.description.signatures.items():
        found = theirs.signatures.get(name)
        if found is None or _inputs_of(found) != _inputs_of(wanted) or not _outputs_of(found) >= _outputs_of(wanted):
            return f"it has {found or f'no method {name}'}, and version {stable.spec.version} has {wanted}"
    return ""


def _inputs_of(signature: Signature) -> list[object]:
    """Requests are decoded by the stable version's signature, so even the order and the datatypes must agree."""
    return [(each.name, each.kind, each.datatype, each.shape) for each in signature.all_inputs]


def _outputs_of(signature: Signature) -> set[str]:
    return {each.name for each in signature.outputs}
