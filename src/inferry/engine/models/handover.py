"""Finds the version that serves in place of another: after its files have changed, or for an open sequence."""

import asyncio

from inferry.core.errors import LoadError, NotFound
from inferry.core.logs import Named, logger
from inferry.core.request import Request
from inferry.engine.models.model import LoadFailure, Model
from inferry.engine.models.version import ModelVersion


class Handover:
    """Implements `VersionOwner`: it says whether a version may use a new worker, and which version serves if not."""

    def __init__(self, model: Model) -> None:
        self._model = model

    async def require_consistent_files(self, version: ModelVersion) -> None:
        """Raise `LoadError` if the version's code or weights changed while a worker was loading them."""
        await self._model.files.require_consistent(version)

    async def find_successor(self, version: ModelVersion) -> ModelVersion | None:
        """Return the version that changed files now make, or `None` if `version` itself can start another worker.

        If the changed files do not load, the version uses its last good copy. Without a copy this raises `LoadError`.
        """
        model = self._model
        if not await model.files.changed(version):
            return None
        if version in model.on_standby:
            await model.files[version].switch_to_copy(version)
            return None
        return await asyncio.shield(model.spawn(self._replace_changed(version)))

    def find_sequence_holder(self, request: Request) -> ModelVersion | None:
        """Return the version in which the request's sequence was opened before a swap or a change of the split."""
        model = self._model
        others = (*model.on_standby, *model.retiring, *(model.versions.values() if model.split else ()))
        return next((each for each in others if each.holds_sequence_of(request)), None)

    async def _replace_changed(self, version: ModelVersion) -> ModelVersion | None:
        model = self._model
        async with model.lock:
            if version in model.versions.values():
                try:
                    await self._reload_changed(version)
                except LoadError as error:
                    try:
                        await model.files[version].switch_to_copy(version)
                    except LoadError as copy_error:
                        raise LoadError(f"{error}; {copy_error}") from None
                    return None
            if version in model.on_standby:
                await model.files[version].switch_to_copy(version)
                return None
            successor = model.versions.get(version.spec.version, model.latest)
            if successor is None or successor is version:
                raise LoadError("its files have changed since it was loaded")
            return successor

    async def _reload_changed(self, version: ModelVersion) -> None:
        model = self._model
        try:
            plan = await model.read_serving()
        except NotFound as error:
            model.failure = LoadFailure(f"its files are gone: {error}")
            raise LoadError(model.failure.message) from None
        if model.failure is not None and model.matches_last_attempt(plan) and version.status.is_ready:
            raise LoadError(model.failure.message)  # Requests are waiting, and these files have already failed to load.
        logger.warning("model %s needs a new worker, and its files have changed; reloading it", Named(model.name))
        await model.swap(plan, reuse=True, keep_loaded=False)
