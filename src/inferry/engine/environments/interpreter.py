"""Runs workers on another interpreter, which need not have Inferry installed.

The worker's `PYTHONPATH` is one temporary folder of links: to Inferry, and to each of the worker's few dependencies
that the environment lacks. So the environment's own packages always win, the server's other libraries stay invisible,
and the processes that a model starts can import what the model can.
"""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
import weakref
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

from inferry.core.errors import LoadError
from inferry.core.install_advice import BUILT, ENVIRONMENT_VARIABLE, pip_install
from inferry.core.settings import inheritable_environment
from inferry.repository.last_good import unpacked_folders

#: The packages that every worker imports, with the oldest releases that it can use.
WORKER_PACKAGES = {
    "numpy": "numpy>=1.23.5",
    "msgspec": "msgspec>=0.19",
    "packaging": "packaging",
    "webencodings": "webencodings",
}
_OLDEST_PYTHON = (3, 11)
#: This is read at import because the first use of `sysconfig` is not thread-safe, and uv's module uses it too.
_SERVER_ABI = sysconfig.get_config_var("EXT_SUFFIX")
_INSPECTION_TIMEOUT_S = 60
#: An empty value is the same as none. The user's site folder may be where the server's libraries are installed.
_ISOLATING_VARIABLES = {"PYTHONPATH": "", "PYTHONHOME": "", "PYTHONNOUSERSITE": "1"}
#: This prints a `_Facts` for the packages in its arguments. It must also run on interpreters that are too old.
_INSPECTION = """
import json, sys, sysconfig
packages = {}
if sys.version_info >= (3, 8):
    from importlib import metadata, util
    for name in filter(util.find_spec, sys.argv[1:]):
        packages[name] = next((each.version for each in metadata.distributions(name=name)), None)
abi = sysconfig.get_config_var("EXT_SUFFIX")
print("\\n" + json.dumps({"version": sys.version_info[:2], "abi": abi, "prefix": sys.prefix, "packages": packages}))
"""


class _Facts(msgspec.Struct):
    """What an interpreter reports about itself."""

    version: tuple[int, int]
    #: The suffix of its compiled modules, which names the Python version and the processor that they are built for.
    abi: str | None
    prefix: str
    #: The worker's packages that it has, with their versions where those are recorded.
    packages: dict[str, str | None]


class Interpreter:
    """An interpreter that can run workers. Its folder of links is removed when the object is garbage-collected."""

    def __init__(self, path: Path, kind: str) -> None:
        """`path` is an interpreter or an environment's folder. This blocks, and raises `LoadError` if it is unfit."""
        # Links are not resolved, since the interpreter of a virtual environment is a link that leads out of it.
        self.python = _python_in(path) if path.is_dir() else path
        facts = _inspect(self.python)
        _require_fit(self.python, facts, kind)
        self._links = _link(["inferry", *(name for name in WORKER_PACKAGES if name not in facts.packages)])
        weakref.finalize(self, shutil.rmtree, self._links, ignore_errors=True)
        #: The variables that a worker needs, in addition to the server's.
        self.variables = _ISOLATING_VARIABLES | _activation(Path(facts.prefix))
        self.variables |= {"PYTHONPATH": str(self._links), ENVIRONMENT_VARIABLE: kind}

    def exists(self) -> bool:
        """The cache or the temporary folder may have been cleared since the last worker started."""
        return os.path.exists(self.python) and os.path.exists(self._links / "inferry")  # noqa: PTH110


def _python_in(folder: Path) -> Path:
    for python in (folder / "bin/python", folder / "bin/python3"):
        if python.exists():
            return python
        if python.is_symlink():
            raise LoadError(f"{python} links to {python.readlink()}, which does not exist")
    raise LoadError(f"{folder} is not a Python environment: it has no bin/python")


def _inspect(python: Path) -> _Facts:
    try:
        ended = subprocess.run(
            [python, "-c", _INSPECTION, *WORKER_PACKAGES],
            cwd="/",  # With -c, modules in the current folder would count as installed.
            env=inheritable_environment() | _ISOLATING_VARIABLES,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_INSPECTION_TIMEOUT_S,
            check=False,
        )
    except OSError as error:
        raise LoadError(f"its interpreter {python} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise LoadError(f"its interpreter {python} did not start within {_INSPECTION_TIMEOUT_S} s") from None
    try:
        return msgspec.json.decode(ended.stdout.strip().rpartition(b"\n")[2], type=_Facts)
    except msgspec.DecodeError:
        last_line = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line[:500] or f"it ended with status {ended.returncode}"
        raise LoadError(f"{python} is not a working Python interpreter: {cause}") from None


def _require_fit(python: Path, facts: _Facts, kind: str) -> None:
    """NumPy is never borrowed, since it affects a model's results. msgspec is compiled for one Python version."""
    version, oldest = (".".join(map(str, each)) for each in (facts.version, _OLDEST_PYTHON))
    if facts.version < _OLDEST_PYTHON:
        raise LoadError(f"its interpreter {python} is Python {version}, and a worker needs {oldest} or later")
    not_borrowed = {"numpy"} if facts.abi == _SERVER_ABI else {"numpy", "msgspec"}
    unmet = {}
    for name, wanted in WORKER_PACKAGES.items():
        if name in not_borrowed and name not in facts.packages:
            unmet[wanted] = "not installed"
        elif (found := facts.packages.get(name)) and not Requirement(wanted).specifier.contains(found, True):
            unmet[wanted] = f"{found} is installed"
    if unmet:
        needs = ", ".join(f"{wanted} ({state})" for wanted, state in unmet.items())
        advice = "change its requirements.txt" if kind == BUILT else f"run: {pip_install(*unmet, python=str(python))}"
        raise LoadError(f"its environment, with Python {version}, needs {needs}; {advice}")


def _link(packages: list[str]) -> Path:
    """Return a new folder of links to these packages. Its prefix has the orphan reaper remove it after a SIGKILL."""
    prefix = Path(unpacked_folders())
    links = Path(tempfile.mkdtemp("-packages", prefix.name, prefix.parent.absolute()))
    for name in packages:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise LoadError(f"the server's installation has no {name}")
        (links / name).symlink_to(Path(spec.origin).absolute().parent)
    return links


def _activation(prefix: Path) -> dict[str, str]:
    """Return the variables through which other programs find the environment, in place of the server's."""
    is_virtual, is_conda = (prefix / "pyvenv.cfg").exists(), (prefix / "conda-meta").exists()
    variables = {"VIRTUAL_ENV": str(prefix) * is_virtual, "CONDA_PREFIX": str(prefix) * is_conda}
    if is_virtual or is_conda:
        variables["PATH"] = _prepended("PATH", prefix / "bin")
    if (prefix / "bin/conda-unpack").exists():  # The libraries of a packed environment may name its original folder.
        variables["LD_LIBRARY_PATH"] = _prepended("LD_LIBRARY_PATH", prefix / "lib")
    return variables


def _prepended(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
