"""Models written in Python: a `predict` function, or a subclass of `inferry.Model`."""

import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from inferry.authoring.method import Method
from inferry.authoring.model import Model
from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.runtimes.base import Outputs, Runtime

if TYPE_CHECKING:
    import asyncio


def load(spec: ModelSpec) -> "PythonRuntime":
    return PythonRuntime(spec)


class PythonRuntime(Runtime):
    def __init__(self, spec: ModelSpec) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        path = Path(spec.file)
        module = _import(path)
        self._model = _instantiate(module)
        function = getattr(module if self._model is None else self._model, "predict", None)
        if not callable(function):
            owner = path.name if self._model is None else type(self._model).__name__
            raise LoadError(f"{owner} defines no predict(); write one as a function or in an inferry.Model")
        self._methods = {"predict": Method("predict", function, self._resolve)}
        signature = self._methods["predict"].signature
        if (size := spec.settings.max_batch_size) is not None:
            if size and not signature.max_batch_size:
                raise LoadError("max_batch_size is set, but predict is not marked @inferry.batched")
            signature = replace(signature, max_batch_size=size)
        self.description = Description("python", {"predict": signature})
        self.checks = {name: method.check for name, method in self._methods.items() if method.validating}
        if self._model is not None:
            self._model.directory = path.parent
            self._model.settings = spec.settings.settings
            self._resolve(self._model.load())

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        return self._methods[method].call(inputs, options, rows)

    def close(self) -> None:
        if self._model is not None:
            self._resolve(self._model.close())

    def _resolve(self, result: Any) -> Any:
        """Await what an async method returned. All of them share one loop, so `load` can open sessions."""
        if not inspect.iscoroutine(result):
            return result
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
        return self._loop.run_until_complete(result)


def _import(path: Path) -> ModuleType:
    # Under its own name, pickles of its classes load; but it must not take a library's place.
    name = path.stem
    taken = name in sys.modules or not name.isidentifier()
    if taken or getattr(importlib.util.find_spec(name), "origin", str(path)) != str(path):
        name = "_inferry_model"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _instantiate(module: ModuleType) -> Model | None:
    found = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Model) and value is not Model
    }
    own = {kind for kind in found if kind.__module__ == module.__name__}
    if not own and hasattr(module, "predict"):
        return None
    candidates = own or found
    leaves = [kind for kind in candidates if not any(kind in other.__mro__[1:] for other in candidates)]
    if len(leaves) > 1:
        raise LoadError(f"expected one subclass of inferry.Model, got {sorted(kind.__name__ for kind in leaves)}")
    return leaves[0]() if leaves else None
