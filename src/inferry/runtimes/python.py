"""Models written in Python: plain functions, or a subclass of `inferry.Model`."""

import importlib.util
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from inferry.authoring.method import Method
from inferry.authoring.model import Model
from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import RawTensor
from inferry.runtimes.base import Chunks, Outputs, Runtime, Source, Tensors
from inferry.runtimes.devices import device_of
from inferry.runtimes.registry import MODEL_CLASS_ADAPTERS
from inferry.runtimes.sources import FreshLoader

_METHODS = ("predict", "generate", "stream")


def load(spec: ModelSpec) -> Runtime:
    path = Path(spec.file)
    module = import_file(path)
    kind = _subclass_in(module, Model)
    for adapter in MODEL_CLASS_ADAPTERS if kind is None else ():
        sdk = sys.modules.get(adapter.sdk_module)
        if sdk is not None and (adapted := _subclass_in(module, getattr(sdk, adapter.base_class))) is not None:
            runtime: Runtime = importlib.import_module(adapter.module).load_class(sdk, adapted)
            return runtime
    model = None if kind is None else kind()
    return PythonRuntime(spec, module, path.name) if model is None else PythonRuntime(spec, model, type(model).__name__)


class PythonRuntime(Runtime):
    """Serves the methods of an `inferry.Model`, or the functions of a module."""

    def __init__(self, spec: ModelSpec, owner: Model | ModuleType, label: str) -> None:
        self._model = owner if isinstance(owner, Model) else None
        self._methods = {name: Method(name, function, wait_for) for name, function in _methods_of(owner).items()}
        if not self._methods:
            raise LoadError(
                f"{label} defines no predict(), generate() or stream(); write one as a function or in an inferry.Model"
            )
        signatures = {name: method.signature for name, method in self._methods.items()}
        if (size := spec.settings.max_batch_size) is not None:
            if size and not any(signature.max_batch_size for signature in signatures.values()):
                raise LoadError("max_batch_size is set, but predict is not marked @inferry.batched")
            if "predict" in signatures:
                signatures["predict"] = replace(signatures["predict"], max_batch_size=size)
        self.description = Description(spec.runtime, signatures)
        self.checks = {name: method.check for name, method in self._methods.items() if method.validating}
        if self._model is not None:
            self._model.directory = spec.directory
            self._model.settings = spec.settings.settings
            self._model.device = device_of(spec)
            wait_for(self._model.load())

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs | Coroutine[Any, Any, Outputs]:
        return self._methods[method].call(inputs, options, rows)

    def stream(self, method: str, inputs: Tensors, options: dict[str, Any], source: Source) -> Chunks:
        if isinstance(source, AsyncIterator):
            return self._methods[method].async_chunks(inputs, options, source)
        return self._methods[method].chunks(inputs, options, source)

    def close(self) -> None:
        if self._model is not None:
            wait_for(self._model.close())


def wait_for(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    from inferry.runtimes import loop  # Most workers never need asyncio.

    return loop.wait_for(result)


def _methods_of(owner: Model | ModuleType) -> dict[str, Callable[..., Any]]:
    methods = {}
    for name in _METHODS:
        function = getattr(owner, name, None)
        # A `generate` or `stream` that the module imports from a library is not one of the model's methods.
        imported = isinstance(owner, ModuleType) and getattr(function, "__module__", None) != owner.__name__
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if callable(function) and (name == "predict" or not imported or (yields and not _is_library(function))):
            methods[name] = function
    return methods


def _is_library(function: Any) -> bool:
    return "site-packages" in Path(inspect.getfile(function)).parts


def import_file(path: Path) -> ModuleType:
    # The module keeps its file's name so that pickles of its classes load, unless that would shadow a library.
    name = path.stem
    taken = name in sys.modules or not name.isidentifier()
    if taken or getattr(importlib.util.find_spec(name), "origin", str(path)) != str(path):
        name = "_inferry_model"
    loader = FreshLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _subclass_in(module: ModuleType, base: type) -> Any:
    """Return the subclass that the module defines, or else, if it has no functions to serve, the one it imports."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    found = {kind for kind in classes if issubclass(kind, base) and kind is not base}
    own = {kind for kind in found if kind.__module__ == module.__name__}
    if not own and _methods_of(module):
        return None
    candidates = own or found
    leaves = [kind for kind in candidates if not any(kind in other.__mro__[1:] for other in candidates)]
    if len(leaves) > 1:
        name = "inferry.Model" if base is Model else base.__name__
        raise LoadError(f"expected one subclass of {name}, got {sorted(kind.__name__ for kind in leaves)}")
    return leaves[0] if leaves else None
