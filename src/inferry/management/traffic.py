"""Checks a request to change how a model's traffic is split."""

import math
from collections.abc import Collection, Mapping

from inferry.core.errors import InvalidInput, NotFound, show
from inferry.repository.site import Traffic


def changed(
    current: Traffic, shares: Mapping[str, float], shadow: str | None, name: str, on_disk: Collection[str]
) -> Traffic:
    """Return the new split. The lowest version with a share is the stable one. An empty `shadow` ends shadowing."""
    for version in [*shares, *filter(None, [shadow])]:
        if version not in on_disk:
            known = ", ".join(sorted(on_disk, key=int))
            raise NotFound(f"model {show(name)} has no version {show(version)} on disk; it has {known}")
    for version, share in shares.items():
        if not 0 <= share <= 100:
            raise InvalidInput(f"the share of version {version}: expected a percentage from 0 to 100, got {share:g}")
    if shares and not math.isclose(total := sum(shares.values()), 100, abs_tol=1e-6):
        raise InvalidInput(f"expected shares that add up to 100, got {total:g}")
    live = {version: share for version, share in (shares or current.shares).items() if share > 1e-6}
    if shadow in live:
        raise InvalidInput(
            f"version {shadow} cannot both answer requests and be the shadow; give others all the traffic"
        )
    if shadow is None and current.shadow not in live:
        shadow = current.shadow
    stable, *canaries = sorted(live, key=int)
    return Traffic(stable, {version: live[version] for version in canaries}, shadow or None)
