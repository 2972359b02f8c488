"""Stops a shared worker from loading a pickle that refers to code other than that of the common libraries.

Such code could change state that all the models of a process depend on. This is no defence against a hostile file.
"""

import sys
from typing import Any

_LIBRARIES = frozenset(
    {
        "catboost",
        "joblib",
        "lightgbm",
        "numpy",
        "pandas",
        "pyarrow",
        "scipy",
        "sklearn",
        "xgboost",
        "_catboost",
        "_loss",
    }
)
#: The parts of the standard library that those libraries' own objects are made of.
_STANDARD_MODULES = frozenset(
    {"__builtin__", "_codecs", "builtins", "collections", "copy_reg", "copyreg", "datetime", "functools", "zoneinfo"}
)
_EVENT = "pickle.find_class"


class HasUserCode(BaseException):
    """The file needs other code. This is not an `Exception`, so that no library takes it for a damaged file."""


def refuse_from_now_on() -> None:
    """Make every later unpickling in this process raise `HasUserCode` before it imports such code."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == _EVENT and arguments[0].partition(".")[0] not in _LIBRARIES | _STANDARD_MODULES:
            raise HasUserCode(arguments[0])

    sys.addaudithook(check)


def announce(qualified_name: str) -> None:
    """Subject a class to the same check, for a file format that does not use `pickle`."""
    sys.audit(_EVENT, *qualified_name.rpartition(".")[::2])
