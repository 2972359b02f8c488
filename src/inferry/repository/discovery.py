"""Tells what is a model on disk, and reads one: a file, or a folder with or without numbered versions."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from inferry.core.errors import LoadError, NotFound, show
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec, Settings
from inferry.repository.formats import RUNTIME_BY_SUFFIX, SHARED_SUFFIXES, defines_model, looks_like_model, runtime_of
from inferry.repository.layouts import Layout, Override, default_layouts
from inferry.repository.settings_file import SETTINGS_FILE, read_settings
from inferry.runtimes.registry import RUNTIMES

VERSION = re.compile(r"[1-9][0-9]{0,17}")
SUFFIXES = ", ".join((*RUNTIME_BY_SUFFIX, *SHARED_SUFFIXES))


def is_repository(path: Path) -> bool:
    return path.is_dir() and not _is_model_folder(path)


def models_in(repository: Path, on_skip: Callable[[str], None], *, only_folders: bool = False) -> Iterator[Path]:
    for entry in _entries(repository):
        try:
            if entry.is_dir():
                wanted = _is_model_folder(entry) or len(_model_files(entry)) == 1
            else:
                wanted = _is_model_file(entry)
        except OSError:
            wanted = True  # Reading it reports the cause under its name.
        if wanted and not is_text(entry.name):
            on_skip(f"{entry.name!a} is not served: its name is not UTF-8")
        elif wanted and only_folders and not os.path.isdir(entry):  # noqa: PTH112
            on_skip(f"{entry.name} is not served: in a --model-repository, each model is a folder")
        elif wanted:
            yield entry
        elif entry.suffix == ".py":
            on_skip(f"{entry.name} is not served: it defines no predict(), no inferry.Model and no hinted generator")
        elif entry.is_dir() and _model_files(entry):
            on_skip(f"{entry.name}/ is not served: it holds several model files, and none is named model")
        elif (file := _unreadable_model_in(entry)) is not None:
            on_skip(
                f"{file.relative_to(repository)} is not served: no runtime recognises it. Load it in a model.py, or "
                f"save the model in a format that is served ({SUFFIXES})"
            )


def name_of(place: Path) -> str:
    return place.name if place.is_dir() else place.stem


def numbered_versions(place: Path) -> list[str]:
    """Highest first. A folder with no model file, as one that is still being copied may be, is none."""
    with contextlib.suppress(OSError):
        return [version for version, directory in _versions(place) if _holds_model(place, directory)]
    return []


def read_model(name: str, place: Path, version: str) -> ModelSpec:
    return read_versions(name, place, version)[0]


def read_versions(
    name: str, place: Path, version: str, layouts: Sequence[Layout] = (), override: Override | None = None
) -> list[ModelSpec]:
    """Read that version, or else the highest or those that a layout selects. A model without numbers is version 1."""
    try:
        numbered = numbered_versions(place)
        if version and version not in (numbered or ["1"]):
            on_disk = ", ".join(reversed(numbered or ["1"]))
            raise NotFound(f"model {show(name)} has no version {show(version)}; on disk: {on_disk}")
        if not place.is_dir():
            return [_spec(name, "1", place, None, read_settings(*settings_beside(place)))]
        directories = {each: place / each for each in numbered} or {"1": place}
        for layout in layouts or default_layouts():
            if (specs := layout.read(name, place, directories, version, override)) is not None:
                return specs
        version = version or next(iter(directories))
        return [_read_folder(name, version, place, directories[version])]
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None


def settings_beside(file: Path) -> list[Path]:
    """The settings file of a model that is a lone file, if it has one."""
    own_folder = (file.parent / SETTINGS_FILE).is_file() and _model_files(file.parent) == [file]
    return _only_one([file.with_suffix(".toml"), *[file.parent / SETTINGS_FILE] * own_folder])


def warn_of_skipped_files(spec: ModelSpec) -> None:
    """One stray entry can make a repository look like a model's folder. A `model.py` has data files beside it."""
    if spec.folder is None or spec.layout:
        return
    folder = Path(spec.folder)
    if spec.runtime in ("python", "hf") and Path(spec.file).name in ("model.py", folder.name, spec.version):
        return
    with contextlib.suppress(OSError):
        for entry in _entries(folder):
            is_model = _is_model_file(entry) or (entry.is_dir() and _model_files(entry))
            if is_model and entry != Path(spec.file) and not VERSION.fullmatch(entry.name):
                served = Path(spec.file).relative_to(folder)
                logger.warning("%s is not served: %s makes %s/ one model", entry.name, served, folder.name)


def _read_folder(name: str, version: str, place: Path, directory: Path) -> ModelSpec:
    shared = [place / SETTINGS_FILE] * (directory != place)
    settings = read_settings(*shared, directory / SETTINGS_FILE)
    runtime = settings.runtime or ("hf" if _is_pretrained(directory) else None)
    if runtime is not None and RUNTIMES[runtime].is_folder:
        return ModelSpec(name, version, runtime, str(directory), str(place), settings, is_folder=True)
    files = _model_files(directory, any_suffix=settings.runtime is not None)
    if settings.runtime is not None and len(files) > 1:
        files = [file for file in files if runtime_of(file) == settings.runtime] or files
    if len(files) > 1:
        why = f" (its {SETTINGS_FILE} makes the folder one model)" * (place / SETTINGS_FILE).is_file()
        raise LoadError(f"cannot tell which file is the model: {', '.join(file.name for file in files)}{why}")
    if not files:
        raise LoadError(f"{place} holds no model file")
    own = _only_one([directory / SETTINGS_FILE, files[0].with_suffix(".toml")])
    return _spec(name, version, files[0], place, read_settings(*shared, *own))


def _holds_model(place: Path, directory: Path) -> bool:
    """With `runtime` in its settings, a model's file may have any name that starts with `model`."""
    try:
        for layout in default_layouts():
            if (place / layout.config_file).exists():
                return bool(_entries(directory)) or layout.allows_empty_versions(place)
            if any((directory / name).exists() for name in layout.model_files):
                return True
        if _is_pretrained(directory) or _model_files(directory):
            return True
        runtime = read_settings(place / SETTINGS_FILE, directory / SETTINGS_FILE).runtime
    except (LoadError, OSError):
        return True  # Reading it reports the cause.
    return runtime is not None and (RUNTIMES[runtime].is_folder or bool(_model_files(directory, any_suffix=True)))


def _only_one(candidates: list[Path]) -> list[Path]:
    """Wherever a user may have put them. To pass over a file would drop such settings as `repeatable = false`."""
    found = [path for path in dict.fromkeys(candidates) if path.exists()]
    if len(found) > 1:
        raise LoadError(f"expected one settings file, got {found[0]} and {found[1]}")
    return found


def _spec(name: str, version: str, file: Path, folder: Path | None, settings: Settings) -> ModelSpec:
    file.stat()
    runtime = settings.runtime or runtime_of(file)
    if runtime == "remote":
        raise LoadError(f"a remote model is a folder with only an {SETTINGS_FILE}")
    if runtime is not None and (needed := RUNTIMES[runtime].needs_file):
        raise LoadError(f"a model of the runtime {runtime} needs a {needed}")
    if runtime is None:
        raise LoadError(f"{file.name} is not a model file of a known kind ({SUFFIXES})")
    return ModelSpec(
        name, version, runtime, str(file), str(folder) if folder else None, settings, RUNTIMES[runtime].is_folder
    )


def is_text(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name)


def _entries(folder: Path) -> list[Path]:
    hidden = (".", "__", "lost+found")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(hidden))


def _versions(folder: Path) -> list[tuple[str, Path]]:
    numbered = [entry for entry in _entries(folder) if VERSION.fullmatch(entry.name) and entry.is_dir()]
    return [(entry.name, entry) for entry in sorted(numbered, key=lambda entry: -int(entry.name))]


def _is_file(path: Path) -> bool:
    """A link to a model file that is gone counts, so that it fails by name and is not passed over."""
    return path.is_file() or (path.suffix.lower() in RUNTIME_BY_SUFFIX and path.is_symlink() and not path.exists())


def _is_model_file(file: Path) -> bool:
    runtime = runtime_of(file) if _is_file(file) else None
    return runtime is not None and (runtime != "python" or not file.exists() or defines_model(file))


def _unreadable_model_in(entry: Path) -> Path | None:
    """A file that looks like a model: the entry itself, or a file in that folder or in one of its version folders."""
    with contextlib.suppress(OSError):
        folders = [entry, *(directory for _, directory in _versions(entry))] if entry.is_dir() else []
        files = [file for folder in folders for file in _entries(folder)] or [entry]
        return next((file for file in files if file.is_file() and looks_like_model(file)), None)
    return None


def _is_pretrained(directory: Path) -> bool:
    """Whether transformers' `save_pretrained` wrote it, and no `model.py` takes charge of it."""
    weights = any(directory.glob("*.safetensors"))
    return weights and (directory / "config.json").is_file() and not _is_file(directory / "model.py")


def _is_model_folder(folder: Path) -> bool:
    if _is_pretrained(folder) or (folder / SETTINGS_FILE).is_file() or numbered_versions(folder):
        return True
    if any((folder / layout.config_file).is_file() for layout in default_layouts()):
        return True
    return any(entry.stem == "model" and _is_file(entry) and runtime_of(entry) for entry in _entries(folder))


def _model_files(directory: Path, *, any_suffix: bool = False) -> list[Path]:
    """The candidates in one folder: `model.py`, else files named `model`, else any model file."""
    if _is_file(directory / "model.py"):
        return [directory / "model.py"]
    return model_files_among([entry for entry in _entries(directory) if _is_file(entry)], any_suffix=any_suffix)


def model_files_among(files: list[Path], *, any_suffix: bool = False) -> list[Path]:
    """The candidates in a folder that holds just these files."""
    if preferred := [file for file in files if file.name == "model.py"]:
        return preferred
    named = [file for file in files if file.stem == "model" and (any_suffix or runtime_of(file))]
    return named or [file for file in files if _is_model_file(file)]
