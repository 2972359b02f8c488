"""Reads an estimator that was saved with pickle, joblib, cloudpickle, dill or skops."""

import contextlib
import importlib
import mmap
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from inferry.core.errors import LoadError
from inferry.core.install_advice import how_to_install
from inferry.core.scripts import importable_definitions
from inferry.runtimes import user_code
from inferry.runtimes.base import require
from inferry.runtimes.registry import TABULAR_RUNTIMES
from inferry.runtimes.tabular import releases, xgboost
from inferry.runtimes.tabular.estimators import is_a, library_of, parts, sklearn_class
from inferry.runtimes.tabular.releases import SavedBy

#: By module, the extra that provides it.
_EXTRAS = {name: name for name in TABULAR_RUNTIMES} | {"scipy": "sklearn", "pandas": "sklearn"}
_SKLEARN_RELEASE = re.compile(rb"_sklearn_version.{1,200}?(\d+\.\d+(?:\.\d+)?)", re.DOTALL)
_LIGHTGBM_RELEASE = re.compile(rb"tree(?:\n|\\+n)version=v(\d+)")


class Unpickled(NamedTuple):
    """An estimator that was read from a file."""

    estimator: Any
    #: The library releases that saved the estimator, where they differ from the installed ones.
    saved_by: list[SavedBy]


def read(path: Path) -> Unpickled:
    """Read the file. Raise `LoadError` if its estimators may give different results in the installed release."""
    # This maps each release of scikit-learn to the names of the classes that it saved.
    classes: dict[str, set[str]] = {}
    try:
        with _main_resolved_beside(path), _recording_sklearn_releases(classes):
            saved = _unpickle(path)
    except LoadError:
        raise
    except Exception as error:
        raise _unreadable(error, path) from error
    estimators = list(parts(saved))
    for release, names in classes.items():
        kinds = [releases.kind_of(part) for part in estimators if sklearn_class(part) in names]
        SavedBy("sklearn", release).require_compatible(path, kinds)
    has_booster = any(library_of(part) == "xgboost" and is_a(part, "Booster") for part in estimators)
    boosters = [SavedBy("xgboost", xgboost.release_in(_content(path)))] if has_booster else []
    for each in boosters:
        each.require_compatible(path, ["Booster"])
    saved_by = [SavedBy("sklearn", release) for release in classes] + boosters
    has_lightgbm = any(library_of(part) == "lightgbm" for part in estimators)
    if has_lightgbm and (found := _LIGHTGBM_RELEASE.search(_content(path))):
        saved_by.insert(0, SavedBy("lightgbm", f"{found[1].decode()}.*"))
    return Unpickled(saved, [each for each in saved_by if each.is_other_release])


def _unpickle(path: Path) -> Any:
    if path.suffix.lower() == ".skops":
        skops = require("skops.io", "skops")
        # A model's files are trusted as its code is, so skops is told to accept whatever joblib would.
        types = skops.get_untrusted_types(file=path)
        for name in types:
            user_code.announce(name)
        return skops.load(path, trusted=types)
    joblib = require("joblib", "sklearn")
    if not path.stat().st_size:
        raise LoadError(f"{path.name} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        needs_dill = content.find(b"dill._dill") >= 0
        return importlib.import_module("dill").load(file) if needs_dill else joblib.load(path)


@contextlib.contextmanager
def _recording_sklearn_releases(classes: dict[str, set[str]]) -> Iterator[None]:
    """Collect the warnings that scikit-learn gives as it unpickles another release's estimators. It keeps no record."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            yield
        finally:
            for found in (vars(each.message) for each in caught if is_a(each.message, "InconsistentVersionWarning")):
                classes.setdefault(found["original_sklearn_version"], set()).add(found["estimator_name"])


def _content(path: Path) -> bytes:
    """Return the decompressed file, which names the releases that saved it even if it cannot be loaded."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".skops":
            with zipfile.ZipFile(file) as archive:
                return b"".join(map(archive.read, archive.namelist()))
        for compressor in importlib.import_module("joblib.compressor")._COMPRESSORS.values():
            if file.peek(len(compressor.prefix)).startswith(compressor.prefix):
                return bytes(compressor.decompressor_file(file).read())
        return file.read()


def _unreadable(error: Exception, path: Path) -> LoadError:
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if package in _EXTRAS and package not in sys.modules:
        return LoadError(f"{package} is not installed; {how_to_install(package, _EXTRAS[package])}")
    if package and package not in sys.modules and not package.startswith("_"):
        return LoadError(
            f"{path.name} needs the module {package}. If it is a package, {how_to_install(package)}. "
            f"If it is your own code, put {package}.py beside {path.name}"
        )
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    content = b""
    with contextlib.suppress(Exception):  # A damaged file cannot be searched for a release.
        content = _content(path)
    saved_by = [SavedBy("sklearn", found[1].decode()) for found in [_SKLEARN_RELEASE.search(content)] if found]
    saved_by += [SavedBy("xgboost", xgboost.release_in(content))] * (b"xgboost.core" in content)
    for each in saved_by:
        if each.library in sys.modules and each.is_other_release:
            return each.mismatch(path, f"cannot read it ({cause})")
    return LoadError(f"{path.name} cannot be unpickled: {cause}").with_traceback(error.__traceback__)


@contextlib.contextmanager
def _main_resolved_beside(path: Path) -> Iterator[None]:
    """Look for the classes and functions of the script that saved the file in the modules beside the file."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        modules = [file for file in sorted(path.parent.glob("*.py")) if name in importable_definitions(file)]
        if len(modules) != 1:
            found = f"; {' and '.join(file.name for file in modules)} each define it" if modules else ""
            raise LoadError(
                f"{path.name} refers to {name!r} of the script that saved it. Move that code into a module beside the "
                f"file, such as steps.py, that holds {name!r} and its imports and trains nothing when it is imported"
                + found
            )
        return getattr(importlib.import_module(modules[0].stem), name)

    namespace = vars(sys.modules["__main__"])
    namespace["__getattr__"] = find
    try:
        yield
    finally:
        del namespace["__getattr__"]
