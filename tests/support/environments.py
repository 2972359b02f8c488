"""Small environments and wheels that are made without a download, and a model that reports what it can import."""

import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np

from support.server import write_files

#: For a module's name, it returns the module's version. For `$NAME`, it returns that variable.
REPORTER = """
    import importlib, os, sys

    def predict(name: str) -> str:
        if name.startswith("$"):
            return os.environ.get(name[1:], "")
        if name == "prefix":
            return sys.prefix
        try:
            return importlib.import_module(name).__version__
        except ModuleNotFoundError:
            return "missing"
"""


def ask(server, model, *names):
    replies = [server.predict(model, [name]) for name in names]
    assert all(reply.status == 200 for reply in replies), [reply.body for reply in replies]
    return [reply.json["predictions"][0] for reply in replies]


def failure_of(server, model):
    reply = server.predict(model, ["sys"])
    assert reply.status == 503, reply.body
    return reply.error


def numpy_alone(folder):
    """Return a folder from which the tests' NumPy, and no other package, can be imported."""
    folder.mkdir(parents=True)
    for entry in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / entry.name).symlink_to(entry)
    return folder


def make_venv(folder, files, *, numpy=None, symlinks=True):
    """Create a virtual environment with `files` as its packages. `numpy` is a result of `numpy_alone`."""
    venv.create(folder, symlinks=symlinks)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    write_files(packages, files | ({"numpy.pth": str(numpy)} if numpy else {}))
    return folder


def module(name, version):
    """Return the files of an installed package that has only a version."""
    return {
        f"{name}/__init__.py": f"__version__ = {version!r}",
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
    }


def write_wheel(folder, name, version, files=None):
    """Write a wheel of `module(name, version)`, or one that holds `files` in place of the package."""
    info = f"{name}-{version}.dist-info"
    content = module(name, version)
    if files is not None:
        content = {f"{info}/METADATA": content[f"{info}/METADATA"], **files}
    content[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    content[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*content, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in content.items():
            wheel.writestr(member, text)
    return path
