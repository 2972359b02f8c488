"""Triton's model control API, which both clients and Python models call."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferry.compat.triton.layout import CONFIG_FILE
from inferry.compat.triton.override import create_override
from inferry.core.errors import ConfigError, Conflict, InvalidInput, LoadError, ModelError, NotFound, show
from inferry.engine.models.model import Model
from inferry.management.models import Manager, shielded
from inferry.repository.layouts import Override
from inferry.repository.repository import Unreadable

#: The prefix of the load parameters that hold files.
FILE = "file:"


class ModelControl(Manager):
    """Loads and unloads models, with Triton's parameters and error messages."""

    async def __call__(self, verb: str, name: str, parameters: Mapping[str, Any]) -> None:
        await (self.load if verb == "load" else self.unload)(name, parameters)

    @shielded
    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        """Load or reload a model. Code that passes on a client's files must first check the admin key."""
        failed = f"failed to load {show(name)}"
        try:
            override = await asyncio.to_thread(_parse_override, name, parameters)
            if override is None or override.folder is None:
                await asyncio.to_thread(self._repository.locate, name)
            await self._load(self._engine.get_or_add_model(name), override)
        except InvalidInput as error:
            raise InvalidInput(f"{failed}, {error}") from None
        except (NotFound, ConfigError) as error:
            raise ModelError(f"{failed}, failed to poll from model repository: {error}") from None
        except (LoadError, Conflict) as error:
            if parameters.get("config") or await asyncio.to_thread(self._has_config, name):
                raise InvalidInput(f"{failed}, {error}") from None
            is_unreadable = isinstance(getattr(self._engine.models.get(name), "last_attempt", None), Unreadable)
            raise ModelError(f"{failed}, {'failed to poll from model repository: ' * is_unreadable}{error}") from None

    def _has_config(self, name: str) -> bool:
        with contextlib.suppress(NotFound, LoadError):
            location = self._repository.locate(name)
            return isinstance(location, Path) and (location / CONFIG_FILE).exists()
        return False

    @shielded
    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        """Unload a model without waiting for its requests to end. An unknown model counts as already unloaded."""
        if type(with_steps := parameters.get("unload_dependents", False)) is not bool:
            raise InvalidInput(f"parameter 'unload_dependents': expected true or false, got {show(with_steps)}")
        if (model := self._engine.models.get(name)) is None:
            return
        async with model.lock:
            steps = _dependencies(model)
            model.unload()
            draining = list(model.retiring.values())
            self._repository.overrides.pop(name, None)
        if with_steps and steps:
            await asyncio.wait(draining)  # The ensemble's accepted requests still need the steps' models.
            for step in steps - {step for other in self._engine.models.values() for step in _dependencies(other)}:
                if step in self._engine.models and self._engine.models[step].is_dependency:
                    await self.unload(step, parameters)

    async def _load(self, model: Model, override: Override | None) -> None:
        async with model.lock:
            with model.scaled_up_from_zero(), contextlib.ExitStack() as undo:
                undo.callback(self._set_override, model.name, self._repository.overrides.get(model.name))
                self._set_override(model.name, override)
                await model.swap(await model.read())
                model.is_dependency = False
                undo.pop_all()

    def _set_override(self, name: str, override: Override | None) -> None:
        self._repository.overrides.pop(name, None)
        if override is not None:
            self._repository.overrides[name] = override


def _parse_override(name: str, parameters: Mapping[str, Any]) -> Override | None:
    files = {key.removeprefix(FILE): value for key, value in parameters.items() if key.startswith(FILE)}
    for key, value in parameters.items():
        if not isinstance(value, bytes if key.startswith(FILE) else str if key == "config" else ()):
            raise InvalidInput(f"expected the parameters config, as text, and {FILE}PATH, as bytes; got {show(key)}")
    if files and not parameters.get("config"):
        raise InvalidInput("file override requires 'config' parameter to be provided")
    return create_override(name, parameters["config"], files) if parameters.get("config") else None


def _dependencies(model: Model) -> set[str]:
    return {name for version in model.versions.values() for name, _ in version.spec.dependencies}
