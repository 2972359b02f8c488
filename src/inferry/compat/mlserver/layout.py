"""Recognises the folders that have a `model-settings.json`, and reads them as models."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from inferry.compat.mlserver import settings as files
from inferry.compat.mlserver.metadata import IMPORT_PATHS, KEY, Metadata
from inferry.compat.mlserver.settings import MODEL_FILE, ModelParameters, ModelSettings
from inferry.core.errors import ConfigError, show
from inferry.core.settings import MAX_WAIT_MS, ModelSpec, Settings
from inferry.repository import discovery
from inferry.repository.layouts import Identity, Layout, Override, default_layouts
from inferry.repository.settings_file import read_settings

_BUILT_IN = re.compile(
    r"mlserver_(?P<library>sklearn|xgboost|lightgbm|catboost|mlflow)(\.\w+)?"
    r"\.(SKLearnModel|XGBoostModel|LightGBMModel|CatboostModel|MLflowRuntime)"
)
#: By library, the files that MLServer looks for if `uri` is a folder.
_FILE_NAMES = {
    "sklearn": ("model.joblib", "model.pickle", "model.pkl"),
    "xgboost": ("model.bst", "model.json", "model.ubj"),
    "lightgbm": ("model.bst",),
    "catboost": ("model.cbm", "model.bin"),
    "mlflow": ("MLmodel",),
}
#: The content types that a built-in runtime supports here, by the field that declares them.
_CONTENT_TYPES = {
    "parameters": ("np", "pd", "str", "dict"),
    "inputs": ("np", "str", "base64", "datetime", "pd_json"),
    "outputs": ("np", "str"),
}
_LOADER = "inferry.compat.mlserver.built_in"


@dataclasses.dataclass(frozen=True)
class MLServerLayout(Layout):
    """Reads the versions that have a `model-settings.json`, unless the user has said how else to load the model."""

    config_file = MODEL_FILE
    model_files = (MODEL_FILE,)
    is_nested = True

    #: The number of workers of a model that runs its own code.
    workers: int = 1
    #: The folders that the server was given. A custom class may import modules from them.
    roots: tuple[str, ...] = ()

    def identify(self, folder: Path) -> Identity | None:
        try:
            if not os.path.isfile(path := folder / MODEL_FILE):  # noqa: PTH113
                numbers = filter(discovery.VERSION.fullmatch, os.listdir(folder))  # noqa: PTH208
                if not (highest := max(numbers, key=int, default="")):
                    return None
                path = folder / highest / MODEL_FILE
            settings, _ = files.read(path, ModelSettings)
        except (OSError, ConfigError):
            return None  # Reading the model will report the error under the folder's name.
        return Identity(settings.name or folder.name, (settings.parameters or ModelParameters()).version or "")

    def read(
        self, name: str, folder: Path, directories: Mapping[str, Path], version: str, override: Override | None
    ) -> list[ModelSpec] | None:
        first = version or next(iter(directories))
        if override is not None or (folder / "config.pbtxt").exists():
            return None
        if (spec := self._read_version(name, first, folder, directories[first])) is None:
            return None
        others = [self._read_version(name, each, folder, directories[each]) for each in directories if each != first]
        specs = [spec, *filter(None, others)]
        for each in specs:
            if each.version_label in directories.keys() - {each.version}:
                raise _error(
                    "parameters.version", f"the folder {each.version} cannot hold version {each.version_label}"
                )
        return specs[:1] if version else specs

    def _read_version(self, name: str, version: str, folder: Path, directory: Path) -> ModelSpec | None:
        if not (directory / MODEL_FILE).is_file():
            return None
        own_settings = discovery.settings_files(folder, directory)
        chosen_runtime = read_settings(*own_settings).runtime
        if chosen_runtime not in (None, KEY):
            return None
        settings, notes = files.read(directory / MODEL_FILE, ModelSettings)
        parameters = settings.parameters or ModelParameters()
        built_in = _BUILT_IN.fullmatch(settings.implementation)
        library = built_in["library"] if built_in and chosen_runtime is None else ""
        spec = ModelSpec(name, version, KEY, str(directory), str(folder), Settings(), is_folder=True, layout=KEY)
        if library:
            _check_content_types(settings, parameters)
            spec = _built_in_spec(spec, library, _model_file(directory, parameters.uri, library))
        extra = parameters.extra or {}
        predict_fn = extra.get("predict_fn", "predict") if library == "sklearn" else "predict"
        if "predict_fn" in extra and library not in ("", "sklearn"):
            notes = (*notes, f"{MODEL_FILE}: 'parameters.extra.predict_fn' has no effect for {library}, as in MLServer")
        if not isinstance(predict_fn, str):
            raise _error("parameters.extra.predict_fn", f"expected the name of a method, got {show(predict_fn)}")
        label, tensors = parameters.version or "", (settings.inputs, settings.outputs)
        metadata = Metadata(library, predict_fn, label, settings.platform, parameters.content_type, *tensors)
        return replace(
            spec,
            settings=read_settings(*own_settings, over=self._settings(settings, directory, spec.runtime)),
            version_label=label,
            metadata=spec.metadata | {KEY: msgspec.to_builtins(metadata)},
            notes=notes,
        )

    def _settings(self, given: ModelSettings, directory: Path, runtime: str) -> Settings:
        """Inferry's own runtimes decide how to batch, and share workers."""
        settings, parameters = Settings(), given.parameters or ModelParameters()
        if environment := parameters.environment_path or parameters.environment_tarball:
            python = directory / os.path.expanduser(os.path.expandvars(environment))  # noqa: PTH111
            settings = replace(settings, python=str(python), isolated=True)
        if runtime not in (KEY, "mlflow"):
            return settings
        if given.max_batch_size > 1 and given.max_batch_time:
            wait_ms = min(given.max_batch_time * 1000, MAX_WAIT_MS)
            settings = replace(settings, max_batch_size=given.max_batch_size, max_wait_ms=wait_ms)
        roots = [root for root in self.roots if runtime == KEY and directory.is_relative_to(root)]
        return replace(settings, workers=self.workers, settings={IMPORT_PATHS: roots} if roots else {})


def _model_file(directory: Path, uri: str | None, library: str) -> Path:
    if re.match(r"(?!file:)[A-Za-z][\w+.-]*:/", uri or ""):
        raise _error("parameters.uri", "only a path is supported; give a URL to inferry serve, or download the model")
    path = Path(os.path.normpath(directory / re.sub("^file:(//)?", "", uri or "")))
    if os.path.isfile(path) and library != "mlflow":  # noqa: PTH113
        return path
    if found := [path / name for name in _FILE_NAMES[library] if os.path.isfile(path / name)]:  # noqa: PTH113
        return found[0]
    expected = f"a folder with {' or '.join(_FILE_NAMES[library])}" + ", or a file" * (library != "mlflow")
    raise _error("parameters.uri", f"expected {expected}, got {show(uri or '.', 200)}")


def _built_in_spec(spec: ModelSpec, library: str, file: Path) -> ModelSpec:
    """A model whose file lies outside its folder is treated as a model of that other place."""
    is_inside = file.is_relative_to(spec.directory)
    nesting = len(file.relative_to(spec.directory).parts) - 1 if is_inside else 0
    if library != "mlflow":
        folder = spec.folder if is_inside else None
        return replace(
            spec, runtime=library, file=str(file), folder=folder, is_folder=False, nesting=nesting, loader=_LOADER
        )
    [layout] = (each for each in default_layouts() if each.config_file == file.name)
    root = Path(spec.folder) if is_inside and spec.folder else file.parent
    if (specs := layout.read(spec.name, root, {spec.version: file.parent}, spec.version, None)) is None:
        raise _error("parameters.uri", "the folder has both an MLflow model and a model.py of its own")
    return replace(specs[0], nesting=specs[0].nesting + nesting)


def _check_content_types(settings: ModelSettings, parameters: ModelParameters) -> None:
    declared = [("parameters", "parameters", parameters.content_type)]
    for role in ("inputs", "outputs"):
        tensors = getattr(settings, role)
        declared += [(role, f"{role}[{index}].parameters", each.content_type) for index, each in enumerate(tensors)]
    for role, field, content_type in declared:
        if content_type and content_type not in _CONTENT_TYPES[role]:
            supported = ", ".join(_CONTENT_TYPES[role])
            raise _error(f"{field}.content_type", f"{show(content_type)} is not supported; expected one of {supported}")


def _error(field: str, problem: str) -> ConfigError:
    return ConfigError(f"{MODEL_FILE}: {field}: {problem}")
