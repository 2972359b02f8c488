"""Words the advice for a missing package, which depends on the environment that the process runs in."""

import os
import shlex
import sys

#: The front sets this variable for a worker that does not run in the server's environment, to one of the two values.
ENVIRONMENT_VARIABLE = "INFERRY_MODEL_ENVIRONMENT"
#: The environment was built from `requirements.txt`, or it was named by the setting `python`.
BUILT, NAMED = "built", "named"
_PACKAGE_BY_MODULE = {"sklearn": "scikit-learn", "PIL": "pillow", "google": "protobuf"}


def environment_kind() -> str:
    """Return `BUILT` or `NAMED` in a model's own environment, and "" in the server's."""
    kind = os.environ.get(ENVIRONMENT_VARIABLE, "")
    return kind if kind in (BUILT, NAMED) else ""


def pip_install(*arguments: str, python: str = "") -> str:
    """Return the command that installs into the environment of `python`, or else into this process's."""
    python = python or (sys.executable if environment_kind() else "")
    return shlex.join([*([python, "-m"] if python else []), "pip", "install", *arguments])


def how_to_install(module: str, extra: str = "") -> str:
    """Return advice such as "run: pip install NAME". In the server's environment it names the extra, if any."""
    top_level = module.partition(".")[0]
    package = _PACKAGE_BY_MODULE.get(top_level, top_level)
    kind = environment_kind()
    if kind == BUILT:
        return f"add {package} to the model's requirements.txt"
    return f"run: {pip_install(f'inferry[{extra}]' if extra and not kind else package)}"
