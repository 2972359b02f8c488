"""Serves a lower version of a model whose first load has failed.

A version that failed in a swap is still on disk, and must not take the model down at its next load.
"""

import asyncio
import contextlib

from inferry.core.errors import Error, LoadError
from inferry.engine.models.model import LoadFailure, Model
from inferry.repository.repository import ModelRepository, versions_at


async def fall_back_to_lower_version(model: Model, repository: ModelRepository) -> None:
    """The caller must hold the model's lock. The first failure stays in the model's report."""
    attempt, failure = model.last_attempt, LoadFailure(model.unready_reason)
    is_explained = model.latest is None and model.failure is not None and bool(model.failure.version)
    failed = model.latest.spec.version if model.latest else model.failure.version if model.failure else ""
    with contextlib.suppress(Error):
        failed, candidates = await asyncio.to_thread(_candidates, repository, model.name, failed)
        for version in candidates:
            with contextlib.suppress(LoadError):
                await model.swap(await model.read(version))
                prefix = "" if is_explained else f"version {failed} failed to load: "
                failure = LoadFailure(prefix + failure.message, failed)
                break
    if model.latest is None or model.is_ready:
        model.failure = failure
    model.last_attempt = attempt


def _candidates(repository: ModelRepository, name: str, failed: str) -> tuple[str, list[str]]:
    """Return the version that has failed, which by default is the highest, and the versions to try in its place."""
    location = repository.locate(name)
    on_disk, site = versions_at(location), repository.site(name, location)
    failed, pin = failed or on_disk[0], site.pin
    highest = int(site.traffic.stable if site.traffic else failed)
    lower = [each for each in on_disk if int(each) <= highest and each != failed]
    # The versions that a user has rolled back from are tried last.
    return failed, sorted(lower, key=lambda each: pin is not None and pin.version < int(each) <= pin.over)
