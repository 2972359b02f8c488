"""Gives a model a Python environment of its own: one that its settings name, or one built from its requirements."""

from inferry.engine.environments.model_environment import Environments, ModelEnvironment

__all__ = ["Environments", "ModelEnvironment"]
