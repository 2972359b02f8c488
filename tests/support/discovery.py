"""Reads models from disk as a server does at its start."""

from inferry.core.errors import LoadError
from inferry.repository.catalog import Catalog


def discover(paths):
    """Each model's spec, or why it cannot be read."""
    plans = Catalog(paths).survey()
    return {name: LoadError(plan) if isinstance(plan, str) else plan[0].tuned for name, plan in plans.items()}
