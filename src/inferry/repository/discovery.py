"""Finds the models under the paths a user gives: files, models' folders, and repositories of both."""

import contextlib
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
            like_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(given)) and not path.parent.exists()
            advice = f"; a Hugging Face model is {SCHEME}{given}" if like_hub else ""
            raise LoadError(f"cannot read {given}: {error.strerror}{advice}") from None
        if not found:
            raise LoadError(f"no model in {given}; expected a model.py, or files that end in {_SUFFIXES}")
        for place in found:
            name = place.name if place.is_dir() else place.stem
            if places.setdefault(name, place) != place:
                raise LoadError(f"two models are named {name!r}: {places[name]} and {place}")
    models = {name: _read(name, place) for name, place in sorted(places.items())}
    for name, model in models.items():
        if isinstance(model, ModelSpec) and model.folder is not None:
            _name_those_passed_over(places[name], model)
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
            logger.info(
                "%s is not served: it defines no predict(), no inferry.Model and no hinted generator",
                entry.name,
            )
        elif entry.is_dir() and _model_files(entry):
            logger.info("%s/ is not served: it holds several model files, and none is named model", entry.name)


def _read(name: str, place: Path) -> ModelSpec | LoadError:
    try:
        if not place.is_dir():
            own_folder = (place.parent / _SETTINGS_FILE).is_file() and _model_files(place.parent) == [place]
            files = [place.with_suffix(".toml"), *[place.parent / _SETTINGS_FILE] * own_folder]
            return _spec(name, "1", place, None, _only_settings(files))
        settings = read_settings(place / _SETTINGS_FILE)
        # The highest version that has a model file: one that is still being copied may have none yet.
        for version, directory in (*_versions(place), ("1", place)):
            if settings.runtime == "hf" or (settings.runtime is None and _is_pretrained(directory)):
                return ModelSpec(name, version, "hf", str(directory), str(place), settings)
            files = _model_files(directory, any_suffix=settings.runtime is not None)
            if settings.runtime is not None and len(files) > 1:
                files = [file for file in files if runtime_of(file) == settings.runtime] or files
            if len(files) > 1:
                why = f" (its {_SETTINGS_FILE} makes the folder one model)" * (place / _SETTINGS_FILE).is_file()
                raise LoadError(f"cannot tell which file is the model: {', '.join(file.name for file in files)}{why}")
            if files:
                settings = _only_settings(
                    [place / _SETTINGS_FILE, directory / _SETTINGS_FILE, files[0].with_suffix(".toml")]
                )
                return _spec(name, version, files[0], place, settings)
        raise LoadError(f"{place} holds no model file")
    except OSError as error:
        return LoadError(f"cannot read {error.filename}: {error.strerror}")
    except LoadError as error:
        return error


def _only_settings(candidates: list[Path]) -> Settings:
    """Wherever a user may have put them. To pass over a file would drop such settings as `repeatable = false`."""
    found = [path for path in dict.fromkeys(candidates) if path.exists()]
    if len(found) > 1:
        raise LoadError(f"expected one settings file, got {found[0]} and {found[1]}")
    return read_settings(found[0]) if found else Settings()


def _name_those_passed_over(folder: Path, spec: ModelSpec) -> None:
    """One stray entry can make a repository look like a model's folder. A `model.py` has data files beside it."""
    if spec.runtime in ("python", "hf") and Path(spec.file).name in ("model.py", folder.name, spec.version):
        return
    with contextlib.suppress(OSError):
        for entry in _entries(folder):
            is_model = _is_model_file(entry) or (entry.is_dir() and _model_files(entry))
            if is_model and entry != Path(spec.file) and not _VERSION.fullmatch(entry.name):
                served = Path(spec.file).relative_to(folder)
                logger.warning("%s is not served: %s makes %s/ one model", entry.name, served, folder.name)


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
