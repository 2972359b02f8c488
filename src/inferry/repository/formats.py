"""Identifies the runtime of a model file without running any of its code."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from inferry.core.text import to_text
from inferry.runtimes.registry import MODEL_CLASS_ADAPTERS, RUNTIMES

RUNTIME_BY_SUFFIX = {suffix: name for name, entry in RUNTIMES.items() for suffix in entry.suffixes}
#: Many kinds of file have these suffixes, so only the first bytes can identify a model.
SHARED_SUFFIXES = (".json", ".txt", ".model")
_MAGIC = {name: re.compile(entry.magic) for name, entry in RUNTIMES.items() if entry.magic}
_ADAPTED_BASE_CLASSES = tuple(adapter.base_class for adapter in MODEL_CLASS_ADAPTERS)
#: These names suggest a model file, but no runtime reads them.
_UNSERVED = re.compile(
    r".*\.(h5|hdf5|keras|pb|tflite|safetensors|ckpt|gguf|ggml|pmml|mlmodel|rds|sav|bin|engine|plan|ort|mar|model|jl|pck"
    r"|(joblib|pkl|pickle|skops|onnx|ubj|bst|cbm|pt)\.(gz|bz2|xz|z|lzma|lz4|zip|tar\.gz))|model\.\w+",
    re.IGNORECASE,
)


def runtime_of(file: Path) -> str | None:
    suffix = file.suffix.lower()
    # KServe names LightGBM's files model.bst too.
    if suffix not in SHARED_SUFFIXES and not (suffix == ".bst" and file.is_file()):
        return RUNTIME_BY_SUFFIX.get(suffix)
    with file.open("rb") as stream:
        first_bytes = to_text(stream.read(256), "replace").encode()
    found = (runtime for runtime, pattern in _MAGIC.items() if pattern.match(first_bytes))
    return next(found, RUNTIME_BY_SUFFIX.get(suffix))


def looks_like_model(file: Path) -> bool:
    """Return whether the name of a file that no runtime reads suggests that the file was meant to be served."""
    return _UNSERVED.fullmatch(file.name) is not None and file.suffix.lower() not in (".toml", ".md")


def defines_model(file: Path) -> bool:
    """Return whether a Python file looks like a model. It is not imported, since it may be a training script."""
    return _defines_model(file.read_bytes())


@functools.lru_cache(maxsize=256)  # A watched repository is scanned repeatedly.
def _defines_model(source: bytes) -> bool:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return True  # Loading the file reports the line of the error.
    for node in _module_level(tree.body):
        match node:
            case ast.FunctionDef(name="predict") | ast.AsyncFunctionDef(name="predict"):
                return True
            case ast.FunctionDef(name="generate" | "stream") | ast.AsyncFunctionDef(name="generate" | "stream") if (
                _is_streaming(node)
            ):
                return True
            case ast.Name(id="predict") | ast.alias(name="predict", asname=None) | ast.alias(asname="predict"):
                return True
            case ast.ClassDef(bases=bases, body=body):
                if any(ast.unparse(base).endswith(_ADAPTED_BASE_CLASSES) for base in bases):
                    return True
                predicts = any(getattr(member, "name", "") == "predict" for member in body)
                names = [ast.unparse(base).rpartition(".")[2] for base in bases]
                # A subclass of MLServer's `MLModel` is served only through the settings file that names it.
                if any(name.endswith("Model") and name != "MLModel" for name in names) and (
                    predicts or b"inferry" in source
                ):
                    return True
    return False


def _is_streaming(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Return whether a function streams. The `generate` of a data script seldom yields and has type hints."""
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))
    returns = "" if function.returns is None else ast.unparse(function.returns)
    hinted = any(argument.annotation for argument in function.args.args)
    return bool(re.search("Iterator|Iterable|Generator", returns)) or (yields and hinted)


def _module_level(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _module_level(ast.iter_child_nodes(node))
