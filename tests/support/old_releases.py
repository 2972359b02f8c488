"""Environments with older releases of the model libraries. They are kept under the user's cache."""

import subprocess
import tomllib

from packaging.requirements import Requirement

from bench.servers import cached, install
from support.server import REPOSITORY, environment

_EXTRAS = ("sklearn", "xgboost", "lightgbm", "catboost", "skops")


def floors():
    """The oldest releases that the tabular extras accept, with the oldest NumPy and a SciPy of that time."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    wanted = {Requirement(text) for extra in _EXTRAS for text in project["optional-dependencies"][extra]}
    wanted |= {Requirement(text) for text in project["dependencies"] if text.startswith("numpy")}
    pins = {f"{each.name}=={floor.version}" for each in wanted for floor in each.specifier}
    return sorted({*pins, "scipy==1.10.1"})


def oldest_environment():
    return install("oldest-libraries", floors(), alone=False)


def write_models(library, packages, folder):
    """Have `packages`, laid over the oldest environment, train and save the library's models."""
    layers = []
    for package in packages:
        with cached(f"release-{package}") as layer:
            if not (layer / "installed").exists():
                pip = [oldest_environment() / "bin/pip", "install", "--quiet", "--no-deps", "--upgrade"]
                subprocess.run([*pip, "--target", layer, package], check=True)
                (layer / "installed").touch()
        layers.append(str(layer))
    script = REPOSITORY / "tests/support/release_models.py"
    command = [oldest_environment() / "bin/python", "-P", script, library, folder]
    subprocess.run(command, check=True, env=environment(PYTHONPATH=":".join(layers), OMP_NUM_THREADS="1"))
    return sorted(path for path in folder.iterdir() if path.suffix != ".answers")
