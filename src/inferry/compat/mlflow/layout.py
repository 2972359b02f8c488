"""Recognises the folders that MLflow saves, and reads them as models."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from inferry.compat.mlflow import metadata, mlmodel
from inferry.core.errors import ConfigError
from inferry.core.settings import ModelSpec
from inferry.repository.discovery import settings_files
from inferry.repository.formats import defines_model
from inferry.repository.layouts import Layout, Override
from inferry.repository.settings_file import read_settings

_NATIVE_LOADER = "inferry.compat.mlflow.flavors"


class MLflowLayout(Layout):
    """Reads a version's folder that has an `MLmodel` file, unless the user has said how else to load it."""

    config_file = mlmodel.FILE
    model_files = (mlmodel.FILE,)

    def read(
        self, name: str, folder: Path, directories: Mapping[str, Path], version: str, override: Override | None
    ) -> list[ModelSpec] | None:
        version = version or next(iter(directories))
        directory = directories[version]
        if override is not None or not (directory / mlmodel.FILE).is_file() or (folder / "config.pbtxt").exists():
            return None
        settings = read_settings(*settings_files(folder, directory))
        if settings.runtime not in (None, mlmodel.PYFUNC):
            return None
        model, script = mlmodel.read(directory), directory / "model.py"
        if script.is_file() and model.script != script.name and defines_model(script):
            return None
        if settings.runtime == mlmodel.PYFUNC:
            model = model._replace(runtime=mlmodel.PYFUNC, file="")
        if model.file and not (directory / model.file).is_file():
            raise ConfigError(f"{mlmodel.FILE}: flavors.{model.metadata.flavor}: its file {model.file} does not exist")
        spec = ModelSpec(
            name,
            version,
            model.runtime,
            str(directory / model.file),
            str(folder),
            settings,
            is_folder=not model.file,
            nesting=model.file.count("/"),
            layout=metadata.KEY,
            loader=_NATIVE_LOADER if model.file else "",
            metadata={metadata.KEY: msgspec.to_builtins(model.metadata)},
            # MLflow pins the exact version of every package, and itself only warns of a difference.
            enforces_requirements=False,
        )
        return [spec]
