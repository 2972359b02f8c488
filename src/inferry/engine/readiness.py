"""Decides whether a server that loads its models at the start is ready."""

from collections.abc import Collection, Iterable

from inferry.engine.models.model import Model


class Readiness:
    """The rule for a server's readiness probe.

    By default the server is ready once each initial model has loaded or been unloaded, and for as long as any model
    works. So a rolling update waits for a slow model and halts at a broken one, while one model's later failure does
    not take the others out of service. With strict readiness every model must be ready now, and with lenient readiness
    any one model. A server that should have no models is ready.
    """

    def __init__(self, is_strict: bool | None) -> None:
        #: Whether a served model has disappeared from disk, as all do when a volume is lost.
        self.has_lost_a_model = False
        self._is_strict = is_strict
        self._awaited: list[Model] = []

    def wait_for(self, initial_models: Iterable[Model]) -> None:
        self._awaited = [model for model in initial_models if not model.is_remote]

    def holds(self, models: Collection[Model]) -> bool:
        """`models` are those that should be serving."""
        if self._is_strict:
            return all(
                model.versions and all(each.passes_probe for each in model.required_versions) for model in models
            )
        any_works = any(model.latest and model.latest.passes_probe for model in models)
        if self._is_strict is not None:
            return any_works or not models
        self._awaited = [model for model in self._awaited if not (model.has_been_ready or model.was_unloaded)]
        # Remote models do not count, since their runners can attach only to a server that receives traffic.
        needs_no_model = all(model.is_remote for model in models) if models else not self.has_lost_a_model
        return not self._awaited and (any_works or needs_no_model)
