"""The list of targets."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable

from inferry.core.errors import Error

_MODULES = [
    f"fuzz.{name}"
    for name in (
        *("connections", "codecs", "media", "management", "tables", "fleet"),
        *("triton", "graphpipe", "clarifai", "migrations", "openai"),
    )
]


@dataclasses.dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    seeds: tuple[bytes, ...]
    #: What the parser may raise on bad input. Any other exception is a finding.
    refusals: tuple[type[Exception], ...]

    def run(self, data: bytes) -> None:
        with contextlib.suppress(*self.refusals):
            self.parse(data)


_targets: dict[str, Target] = {}


def target(*seeds: bytes, refusals: tuple[type[Exception], ...] = (Error,)) -> Callable:
    """Fuzz a function under its own name, starting from `seeds`, which it must accept."""

    def add(parse: Callable[[bytes], object]) -> Callable[[bytes], object]:
        _targets[parse.__name__] = Target(parse, seeds, refusals)
        return parse

    return add


def load() -> dict[str, Target]:
    for module in _MODULES:
        importlib.import_module(module)
    return _targets
