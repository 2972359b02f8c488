"""Recognises models in a listing by the names of their files, as `discovery` does on disk, with nothing downloaded.

A name cannot show whether a Python file defines a model. `discovery` decides that after the download.
"""

from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

from inferry.repository.discovery import PRETRAINED_CONFIGS, PRETRAINED_FILES, VERSION
from inferry.repository.formats import RUNTIME_BY_SUFFIX, SHARED_SUFFIXES
from inferry.repository.layouts import default_layouts
from inferry.repository.settings_file import SETTINGS_FILE


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def is_model_file(name: str) -> bool:
    return suffix_of(name) in RUNTIME_BY_SUFFIX


def may_be_model_file(name: str) -> bool:
    """Unlike `is_model_file`, this includes the suffixes that many kinds of file have, such as `.json`."""
    return is_model_file(name) or suffix_of(name) in SHARED_SUFFIXES


def version_of(path: str) -> str:
    """Return the version that a path in a model's folder belongs to. It is empty for a file that all versions share."""
    first, slash, _ = path.partition("/")
    return first if slash and VERSION.fullmatch(first) else ""


def numbered_versions(paths: Collection[str]) -> list[str]:
    """Return the versions, highest first. Skip a version with no model file, which may still be being uploaded."""
    contents = defaultdict(list)
    for path in paths:
        if version := version_of(path):
            contents[version].append(path.partition("/")[2])
    return sorted((each for each in contents if _is_version(contents[each], paths)), key=int, reverse=True)


def is_model_folder(paths: Collection[str]) -> bool:
    """Return whether a folder with these files is one model, and so cannot be a repository."""
    names = {path for path in paths if "/" not in path}
    if names & {SETTINGS_FILE, *(layout.config_file for layout in default_layouts())}:
        return True
    if names & {*PRETRAINED_CONFIGS} and (
        any(name.endswith(".safetensors") for name in names) or {*PRETRAINED_FILES} & {*paths}
    ):
        return True
    has_model = any(PurePosixPath(name).stem == "model" and may_be_model_file(name) for name in names)
    return has_model or bool(numbered_versions(paths))


def may_hold_model(paths: Collection[str]) -> bool:
    """Return whether a folder in a repository is a model, or has one file that could be."""
    suffixes = [suffix_of(path) for path in paths if "/" not in path and may_be_model_file(path)]
    certain = [suffix for suffix in suffixes if suffix in RUNTIME_BY_SUFFIX]
    has_one_file = len(certain) - certain.count(".py") <= 1 if certain else len(suffixes) == 1
    return has_one_file or is_model_folder(paths)


def _is_version(own: list[str], all_paths: Collection[str]) -> bool:
    entries = {path.partition("/")[0] for path in own}
    for layout in default_layouts():
        if (layout.configures_versions and layout.config_file in all_paths) or entries & {*layout.model_files}:
            return True
    if SETTINGS_FILE in all_paths and any(name.startswith("model.") for name in entries):
        return True
    files = [path for path in own if "/" not in path]
    return any(map(is_model_file, files)) or may_hold_model(files)
