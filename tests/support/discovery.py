"""Reads models from disk as a server does at its start."""

from inferry.core.errors import LoadError
from inferry.repository.repository import ModelRepository, Unreadable


def discover(paths):
    """Each model's spec, or why it cannot be read."""
    repository = ModelRepository(paths)
    plans = repository.initial_plans(repository.initial_scan())
    return {
        name: LoadError(plan.reason) if isinstance(plan, Unreadable) else plan[0].effective_spec
        for name, plan in plans.items()
    }
