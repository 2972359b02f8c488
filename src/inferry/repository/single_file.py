"""Finds the neighbouring files that the bundle of a single-file model must include.

Such a model shares its folder with other models and with unrelated files, so the whole folder cannot be packed. The
export is refused unless the bundle is certain to work once imported.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from inferry.core.errors import LoadError, Unsupported
from inferry.core.settings import ModelSpec
from inferry.repository import discovery, pickled_imports
from inferry.repository.files import OWN, files_of, files_under, is_ignored, weight_locations
from inferry.repository.imports import imported_by, is_library, sources_of, with_imports
from inferry.repository.path_uses import PathUse, PathUses


def files_to_export(spec: ModelSpec) -> dict[str, Path]:
    """Return the files by their paths in the bundle. Raise `Unsupported` if the bundle might not work."""
    file = Path(spec.file)
    try:
        paths = dict(files_of(spec))
        _require_weights(file)
        is_pickle = spec.runtime in ("sklearn", "torch") or file.suffix.lower() in (".pkl", ".pickle", ".joblib")
        modules = with_imports([file, *(pickled_imports.modules_beside(file) if is_pickle else ())], file.parent)
        for path in (*modules, *_data_files(file, modules, paths)):
            paths |= _members(path, file.parent)
        _require_same_model(file, modules, paths)
    except Unsupported as error:
        raise Unsupported(
            f"{file.name} cannot be exported by itself: {error}. Move it into a folder of its own, as "
            f"{spec.name}/model{file.suffix}, with the files that it needs; a model's folder is exported whole"
        ) from None
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    return dict(sorted(paths.items()))


def _members(path: Path, folder: Path) -> dict[str, Path]:
    name = OWN + path.relative_to(folder).as_posix()
    return dict(files_under(path, f"{name}/")) if path.is_dir() else {name: path}


def _require_weights(file: Path) -> None:
    for location in weight_locations(file):
        if location.is_absolute() or ".." in location.parts or not (file.parent / location).is_file():
            raise Unsupported(f"its tensors are in {location}, which is not a file in its folder")


def _data_files(file: Path, modules: list[Path], packed: dict[str, Path]) -> Iterator[Path]:
    """Yield the files and folders that the model's code reads."""
    folder = file.parent.resolve()
    sources = [source.relative_to(file.parent) for module in modules for source in sources_of(module)]
    analyses = {source: PathUses(folder / source, folder) for source in sources}
    needed = {folder / path.relative_to(file.parent) for path in (*packed.values(), *modules)}
    unbounded_uses: list[str] = []
    for source, analysis in analyses.items():
        uses = list(analysis.from_own_location)
        used_elsewhere = set().union(*(other.names_used() for other in analyses.values() if other is not analysis))
        uses += [PathUse(path, 1) for name, path in analysis.folders_by_name.items() if name in used_elsewhere]
        for path, line in uses:
            where = f"line {line} of {source}"
            if path == folder:
                unbounded_uses.append(where)
            elif folder not in path.parents:
                raise Unsupported(f"{where} uses {path}, which is outside its folder")
            elif path.exists():  # A missing file is one that the model creates or does not need.
                if any(map(is_ignored, path.relative_to(folder).parts)):
                    raise Unsupported(f"{where} uses {path.relative_to(folder)}, and bundles leave out such names")
                needed.add(path)
                yield file.parent / path.relative_to(folder)
        for path, line in analysis.from_literals():
            raise Unsupported(
                f"line {line} of {source} names {path.relative_to(folder)} by a path that will not hold after an "
                "import, and must use Path(__file__).parent instead"
            )
    if unbounded_uses and any(needed.isdisjoint([path, *path.parents]) for path in _neighbours(folder, file)):
        raise Unsupported(f"{unbounded_uses[0]} can reach any file beside it, so the files that it reads are not known")


def _neighbours(folder: Path, file: Path) -> Iterator[Path]:
    return (path for _, path in files_under(folder) if path != folder / f"{file.stem}.site.toml")


def _require_same_model(file: Path, modules: list[Path], paths: dict[str, Path]) -> None:
    """Check that the import changes nothing: it chooses the model file again, and its modules shadow libraries."""
    beside = [path for name, path in paths.items() if os.path.dirname(name) + "/" == OWN]  # noqa: PTH120
    if other_models := [path.name for path in discovery.model_files_among(beside) if path != file]:
        raise Unsupported(f"it needs {other_models[0]}, which would be taken for the model once both are imported")
    imported = {name for module in modules for source in sources_of(module) for name in imported_by(source)}
    if file.suffix == ".py" and file.stem in imported and is_library(file.stem, file.parent):
        raise Unsupported(f"once imported, it would hide the library {file.stem}, which it uses")
