"""Finds, unpacks or builds the interpreter of a model that has its own environment."""

from pathlib import Path

from inferry.core import requirements
from inferry.core.errors import LoadError
from inferry.core.install_advice import BUILT, NAMED
from inferry.core.settings import ModelSpec
from inferry.engine.environments import archives, packages, uv
from inferry.engine.environments.cache import Progress
from inferry.engine.environments.interpreter import Interpreter


def find_interpreter(spec: ModelSpec, requirements_files: list[Path], progress: Progress) -> Interpreter | None:
    """Return `None` if the server's own environment will do. This blocks."""
    if spec.settings.python is not None:
        if not (path := Path(spec.settings.python)).exists() and not path.is_symlink():
            raise LoadError(f"its environment {path} does not exist; expected an interpreter, a folder or an archive")
        return Interpreter(archives.unpacked(path, progress) if archives.is_archive(path) else path, NAMED)
    asked = requirements.read(*requirements_files)
    completed = packages.for_model(asked, spec)
    if packages.server_has_exactly(asked, completed):
        progress.report("the server's environment has every version that its requirements.txt pins, so it runs there")
        return None
    return Interpreter(uv.built(completed, progress), BUILT)
