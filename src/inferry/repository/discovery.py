"""Finds the models under the paths a user gives: files, models' folders, and repositories of both."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec, Settings
from inferry.repository.formats import RUNTIME_BY_SUFFIX, SHARED_SUFFIXES, defines_model, runtime_of
from inferry.repository.hub import SCHEME, hub_spec
from inferry.repository.settings_file import read_settings

logger = logging.getLogger("inferry")

_SETTINGS_FILE = "inferry.toml"
_VERSION = re.compile(r"[1-9][0-9]*")
_SUFFIXES = ", ".join((*RUNTIME_BY_SUFFIX, *SHARED_SUFFIXES))


def discover(paths: Iterable[str | os.PathLike[str]]) -> dict[str, ModelSpec | LoadError]:
    """Every model by name, or why it cannot be read. Raises `LoadError` for a path that holds none."""
    places: dict[str, Path] = {}
    hub: list[ModelSpec] = []
    for given in paths:
        if isinstance(given, str) and given.startswith(SCHEME):
            hub.append(hub_spec(given))
            continue
        # Links are not resolved: a model goes by the name that the user sees.
        path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
        try:
            found = list(_models_at(path))
        except OSError as error:
            raise LoadError(f"cannot read {given}: {error.strerror}") from None
        if not found:
            raise LoadError(f"no model in {given}; expected a model.py, or files that end in {_SUFFIXES}")
        for place in found:
            name = place.name if place.is_dir() else place.stem
            if places.setdefault(name, place) != place:
                raise LoadError(f"two models are named {name!r}: {places[name]} and {place}")
    models = {name: _read(name, place) for name, place in sorted(places.items())}
    for spec in hub:
        if models.setdefault(spec.name, spec) != spec:
            raise LoadError(f"two models are named {spec.name!r}; give one of them a folder with an {_SETTINGS_FILE}")
    return models


def _models_at(path: Path) -> Iterator[Path]:
    path.stat()
    if not path.is_dir() or _is_model_folder(path):
        yield path
        return
    for entry in _entries(path):
        try:
            if entry.is_dir():
                wanted = _is_model_folder(entry) or len(_model_files(entry)) == 1
            else:
                wanted = _is_model_file(entry)
        except OSError:
            wanted = True  # Reading it reports the cause under its name.
        if wanted:
            yield entry
        elif entry.suffix == ".py":
            logger.info("%s is not served: it defines no predict() and no inferry.Model", entry.name)
        elif entry.is_dir() and _model_files(entry):
            logger.info("%s/ is not served: it holds several model files, and none is named model", entry.name)


def _read(name: str, place: Path) -> ModelSpec | LoadError:
    try:
        if not place.is_dir():
            beside = place.with_suffix(".toml")
            if place.stem == "model" and not beside.exists():  # The file of a model's folder, given by itself.
                beside = place.with_name(_SETTINGS_FILE)
            return _spec(name, "1", place, None, read_settings(beside))
        settings = read_settings(place / _SETTINGS_FILE)
        # The highest version that has a model file: one that is still being copied may have none yet.
        for version, directory in (*_versions(place), ("1", place)):
            if settings.runtime == "hf" or (settings.runtime is None and _is_pretrained(directory)):
                return ModelSpec(name, version, "hf", str(directory), str(place), settings)
            files = _model_files(directory, any_suffix=settings.runtime is not None)
            if settings.runtime is not None and len(files) > 1:
                files = [file for file in files if runtime_of(file) == settings.runtime] or files
            if len(files) > 1:
                raise LoadError(f"cannot tell which file is the model: {', '.join(file.name for file in files)}")
            if files:
                return _spec(name, version, files[0], place, settings)
        raise LoadError(f"{place} holds no model file")
    except OSError as error:
        return LoadError(f"cannot read {error.filename}: {error.strerror}")
    except LoadError as error:
        return error


def _spec(name: str, version: str, file: Path, folder: Path | None, settings: Settings) -> ModelSpec:
    file.stat()
    runtime = settings.runtime or runtime_of(file)
    if runtime is None:
        raise LoadError(f"{file.name} is not a model file of a known kind ({_SUFFIXES})")
    return ModelSpec(name, version, runtime, str(file), str(folder) if folder else None, settings)


def _entries(folder: Path) -> list[Path]:
    hidden = (".", "__", "lost+found")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(hidden))


def _versions(folder: Path) -> list[tuple[str, Path]]:
    numbered = [entry for entry in _entries(folder) if _VERSION.fullmatch(entry.name) and entry.is_dir()]
    return [(entry.name, entry) for entry in sorted(numbered, key=lambda entry: -int(entry.name))]


def _is_file(path: Path) -> bool:
    """A link to a model file that is gone counts, so that it fails by name and is not passed over."""
    return path.is_file() or (path.suffix.lower() in RUNTIME_BY_SUFFIX and path.is_symlink() and not path.exists())


def _is_model_file(file: Path) -> bool:
    runtime = runtime_of(file) if _is_file(file) else None
    return runtime is not None and (runtime != "python" or not file.exists() or defines_model(file))


def _is_pretrained(directory: Path) -> bool:
    """Whether transformers' `save_pretrained` wrote it, and no `model.py` takes charge of it."""
    weights = any(directory.glob("*.safetensors"))
    return weights and (directory / "config.json").is_file() and not _is_file(directory / "model.py")


def _is_model_folder(folder: Path) -> bool:
    if any(map(_is_pretrained, [folder, *(path for _, path in _versions(folder))])):
        return True
    if (folder / _SETTINGS_FILE).is_file() or any(_model_files(path) for _, path in _versions(folder)):
        return True
    return any(entry.stem == "model" and _is_file(entry) and runtime_of(entry) for entry in _entries(folder))


def _model_files(directory: Path, *, any_suffix: bool = False) -> list[Path]:
    """The candidates in one folder: `model.py`, else files named `model`, else any model file."""
    if _is_file(directory / "model.py"):
        return [directory / "model.py"]
    files = [entry for entry in _entries(directory) if _is_file(entry)]
    named = [file for file in files if file.stem == "model" and (any_suffix or runtime_of(file))]
    return named or [file for file in files if _is_model_file(file)]
