"""Recognises models on disk and reads them. A model is a file, or a folder with or without numbered versions."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from inferry.core.errors import LoadError, NotFound, show
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec, Settings
from inferry.repository.formats import RUNTIME_BY_SUFFIX, SHARED_SUFFIXES, defines_model, looks_like_model, runtime_of
from inferry.repository.layouts import Identity, Layout, Override, default_layouts
from inferry.repository.settings_file import SETTINGS_FILE, read_settings
from inferry.runtimes.registry import RUNTIMES

VERSION = re.compile(r"[1-9][0-9]{0,17}")
SUFFIXES = ", ".join((*RUNTIME_BY_SUFFIX, *SHARED_SUFFIXES))
HIDDEN = (".", "__", "lost+found")
#: A sentence-transformers model whose modules are all in folders of their own has only the second.
PRETRAINED_CONFIGS = ("config.json", "config_sentence_transformers.json")
#: Beside one of those, each of these marks a Hugging Face model, as safetensors weights do.
PRETRAINED_FILES = ("modules.json", "onnx/model.onnx")
#: How many levels below an entry of a repository the folders of a nested layout are looked for.
_MAX_NESTING = 3


def is_repository(path: Path) -> bool:
    return path.is_dir() and not _is_model_folder(path)


def models_in(repository: Path, on_skip: Callable[[str], None], *, only_folders: bool = False) -> Iterator[Path]:
    return models_among(_entries(repository), on_skip, only_folders=only_folders)


def models_among(entries: Iterable[Path], on_skip: Callable[[str], None], *, only_folders: bool) -> Iterator[Path]:
    for entry in entries:
        try:
            if not entry.is_dir():
                is_wanted = _is_model_file(entry)
            elif _is_model_folder(entry):
                is_wanted = True
            elif nested := list(_nested_models(entry, _MAX_NESTING)):
                yield from nested
                continue
            else:
                is_wanted = len(_model_files(entry)) == 1
        except OSError:
            is_wanted = True  # Reading the model will report the error under the model's name.
        if is_wanted and not is_utf8(entry.name):
            on_skip(f"{entry.name!a} is not served: its name is not UTF-8")
        elif is_wanted and only_folders and not os.path.isdir(entry):  # noqa: PTH112
            on_skip(f"{entry.name} is not served: in a --model-repository, each model is a folder")
        elif is_wanted:
            yield entry
        elif entry.suffix == ".py":
            on_skip(f"{entry.name} is not served: it defines no predict(), no inferry.Model and no hinted generator")
        elif entry.is_dir() and _model_files(entry):
            on_skip(f"{entry.name}/ is not served: it holds several model files, and none is named model")
        elif (file := _unreadable_model_in(entry)) is not None:
            on_skip(
                f"{file.relative_to(entry.parent)} is not served: no runtime recognises it. Load it in a model.py, or "
                f"save the model in a format that is served ({SUFFIXES})"
            )


def name_of(location: Path) -> str:
    if not location.is_dir():
        return location.stem
    return location.name if (identity := declared_identity(location)) is None else identity.name


def declared_identity(folder: Path) -> Identity | None:
    return next(filter(None, (layout.identify(folder) for layout in default_layouts())), None)


def numbered_versions(location: Path) -> list[str]:
    """Return the versions, highest first. Skip a folder with no model file, which may still be being copied."""
    with contextlib.suppress(OSError):
        return [version for version, directory in _versions(location) if _holds_model(location, directory)]
    return []


def read_model(name: str, location: Path, version: str) -> ModelSpec:
    return read_versions(name, location, version)[0]


def read_versions(
    name: str, location: Path, version: str, layouts: Sequence[Layout] = (), override: Override | None = None
) -> list[ModelSpec]:
    """Read `version`, or else the highest version or those that a layout selects. An unnumbered model is version 1."""
    try:
        numbered = numbered_versions(location)
        if version and version not in (numbered or ["1"]):
            on_disk = ", ".join(reversed(numbered or ["1"]))
            raise NotFound(f"model {show(name)} has no version {show(version)}; on disk: {on_disk}")
        if not location.is_dir():
            return [_spec(name, "1", location, None, read_settings(*settings_beside(location)))]
        directories = {each: location / each for each in numbered} or {"1": location}
        for layout in layouts or default_layouts():
            if (specs := layout.read(name, location, directories, version, override)) is not None:
                return specs
        version = version or next(iter(directories))
        return [_read_folder(name, version, location, directories[version])]
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None


def settings_beside(file: Path) -> list[Path]:
    """Return the settings file of a single-file model, if it has one."""
    own_folder = (file.parent / SETTINGS_FILE).is_file() and _model_files(file.parent) == [file]
    return _single_settings_file([file.with_suffix(".toml"), *[file.parent / SETTINGS_FILE] * own_folder])


def warn_of_skipped_files(spec: ModelSpec) -> None:
    """Warn if a stray entry makes a repository look like one model. Files beside a `model.py` count as its data."""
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


def settings_files(location: Path, directory: Path) -> list[Path]:
    """Return the paths of the settings that apply to a version's folder, whether or not they exist."""
    return list(dict.fromkeys((location / SETTINGS_FILE, directory / SETTINGS_FILE)))


def _read_folder(name: str, version: str, location: Path, directory: Path) -> ModelSpec:
    shared = [location / SETTINGS_FILE] * (directory != location)
    settings = read_settings(*settings_files(location, directory))
    runtime = settings.runtime or ("hf" if _is_pretrained(directory) else None)
    if runtime is not None and RUNTIMES[runtime].is_folder and not RUNTIMES[runtime].needs_file:
        return ModelSpec(name, version, runtime, str(directory), str(location), settings, is_folder=True)
    files = _model_files(directory, any_suffix=settings.runtime is not None)
    if settings.runtime is not None and len(files) > 1:
        files = [file for file in files if runtime_of(file) == settings.runtime] or files
    if len(files) > 1:
        why = f" (its {SETTINGS_FILE} makes the folder one model)" * (location / SETTINGS_FILE).is_file()
        raise LoadError(f"cannot tell which file is the model: {', '.join(file.name for file in files)}{why}")
    if not files:
        raise LoadError(f"{location} holds no model file")
    own = _single_settings_file([directory / SETTINGS_FILE, files[0].with_suffix(".toml")])
    return _spec(name, version, files[0], location, read_settings(*shared, *own))


def _holds_model(location: Path, directory: Path) -> bool:
    """Return whether a version folder holds a model. With `runtime` set, the file `model` may have any suffix."""
    try:
        for layout in default_layouts():
            if layout.configures_versions and (location / layout.config_file).exists():
                return bool(_entries(directory)) or layout.allows_empty_versions(location)
            if any((directory / name).exists() for name in layout.model_files):
                return True
        if _is_pretrained(directory) or _model_files(directory):
            return True
        runtime = read_settings(*settings_files(location, directory)).runtime
    except (LoadError, OSError):
        return True  # Reading the model will report the error.
    return runtime is not None and (RUNTIMES[runtime].is_folder or bool(_model_files(directory, any_suffix=True)))


def _nested_models(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the folders below `folder` that have the configuration file of a nested layout."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        inner = [folder / each.name for each in listing if each.is_dir() and not each.name.startswith(HIDDEN)]
        for entry in sorted(filter(lambda each: is_utf8(str(each)), inner)):
            if any(layout.is_nested and (entry / layout.config_file).is_file() for layout in default_layouts()):
                yield entry
            elif depth > 1:
                yield from _nested_models(entry, depth - 1)


def _single_settings_file(candidates: list[Path]) -> list[Path]:
    """Return the settings file that exists, if any. Skipping a second could drop a setting such as `repeatable`."""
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
    is_folder = RUNTIMES[runtime].is_folder
    return ModelSpec(name, version, runtime, str(file), str(folder) if folder else None, settings, is_folder)


def is_utf8(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name)


def entry_names(folder: Path) -> list[str]:
    """Return the names of a folder's entries that are not hidden, in order."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(HIDDEN))  # noqa: PTH208


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in entry_names(folder)]


def _versions(folder: Path) -> list[tuple[str, Path]]:
    numbered = [entry for entry in _entries(folder) if VERSION.fullmatch(entry.name) and entry.is_dir()]
    return [(entry.name, entry) for entry in sorted(numbered, key=lambda entry: -int(entry.name))]


def _is_file(path: Path) -> bool:
    """Count a broken link to a model file too, so that the model fails by name instead of being skipped."""
    return path.is_file() or (path.suffix.lower() in RUNTIME_BY_SUFFIX and path.is_symlink() and not path.exists())


def _is_model_file(file: Path) -> bool:
    runtime = runtime_of(file) if _is_file(file) else None
    return runtime is not None and (runtime != "python" or not file.exists() or defines_model(file))


def _unreadable_model_in(entry: Path) -> Path | None:
    """Return a file that looks like a model: the entry itself, or a file in the entry or in its version folders."""
    with contextlib.suppress(OSError):
        folders = [entry, *(directory for _, directory in _versions(entry))] if entry.is_dir() else []
        files = [file for folder in folders for file in _entries(folder)] or [entry]
        return next((file for file in files if file.is_file() and looks_like_model(file)), None)
    return None


def _is_pretrained(directory: Path) -> bool:
    """Return whether the folder has the files of a Hugging Face model, and no `model.py` to load it."""
    if not any((directory / name).is_file() for name in PRETRAINED_CONFIGS) or _is_file(directory / "model.py"):
        return False
    return any(directory.glob("*.safetensors")) or any((directory / name).is_file() for name in PRETRAINED_FILES)


def _is_model_folder(folder: Path) -> bool:
    if _is_pretrained(folder) or (folder / SETTINGS_FILE).is_file() or numbered_versions(folder):
        return True
    if any((folder / layout.config_file).is_file() for layout in default_layouts()):
        return True
    return any(entry.stem == "model" and _is_file(entry) and runtime_of(entry) for entry in _entries(folder))


def _model_files(directory: Path, *, any_suffix: bool = False) -> list[Path]:
    """Return a folder's candidates for the model file: `model.py`, else files named `model`, else any model file."""
    if _is_file(directory / "model.py"):
        return [directory / "model.py"]
    return model_files_among([entry for entry in _entries(directory) if _is_file(entry)], any_suffix=any_suffix)


def model_files_among(files: list[Path], *, any_suffix: bool = False) -> list[Path]:
    """Return what `_model_files` would return for a folder that holds only these files."""
    if preferred := [file for file in files if file.name == "model.py"]:
        return preferred
    named = [file for file in files if file.stem == "model" and (any_suffix or runtime_of(file))]
    return named or [file for file in files if _is_model_file(file)]
