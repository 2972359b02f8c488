"""Applies the `settings.json` of a folder of MLServer models to `inferry serve`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from inferry.compat.mlserver import settings as files
from inferry.compat.mlserver.layout import MLServerLayout
from inferry.compat.mlserver.settings import MODEL_FILE, SERVER_FILE, ServerSettings
from inferry.core.errors import ConfigError, LoadError
from inferry.core.logs import logger
from inferry.options import NetworkOptions, ServerOptions


class MLServerSettings:
    """The settings in the first of a command's paths that has any. A flag that the user has given overrides them."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._settings = ServerSettings()
        self._roots = tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)  # noqa: PTH100, PTH111
        for folder in map(Path, self._roots):
            if os.path.isfile(folder / SERVER_FILE) and _has_models(folder):  # noqa: PTH113
                self._settings = _read(folder / SERVER_FILE)
                break

    def apply_to_flags(self, flags: dict[str, Any], is_given: Callable[[str], bool]) -> None:
        settings = self._settings
        values = {name: getattr(settings, name) for name in ("host", "http_port", "grpc_port", "root_path")}
        values["shared_workers"] = settings.parallel_workers or None
        values["cors_origin"] = settings.cors_settings and settings.cors_settings.allow_origins
        values["model_control_mode"] = "explicit" if settings.load_models_at_startup is False else None
        flags |= {name: value for name, value in values.items() if value is not None and not is_given(name)}

    def apply_to_server(self, options: ServerOptions) -> ServerOptions:
        layout = MLServerLayout(self._settings.parallel_workers or 1, self._roots)
        layouts = [layout if isinstance(each, MLServerLayout) else each for each in options.layouts]
        return dataclasses.replace(options, name=self._settings.server_name or options.name, layouts=layouts)

    def apply_to_network(self, network: NetworkOptions) -> NetworkOptions:
        port = self._settings.metrics_port if network.metrics_port is None else network.metrics_port
        return dataclasses.replace(network, metrics_port=port)


def _has_models(folder: Path) -> bool:
    """Other programs have a `settings.json` too."""
    return any(any(folder.glob("*/" * depth + MODEL_FILE)) for depth in range(5))


def _read(path: Path) -> ServerSettings:
    try:
        settings, notes = files.read(path, ServerSettings)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    if settings.model_repository_implementation:
        raise ConfigError(f"{SERVER_FILE}: model_repository_implementation: a custom repository is not supported")
    for note in notes:
        logger.warning("%s", note)
    return settings
