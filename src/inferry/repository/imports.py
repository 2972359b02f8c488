"""Finds the modules beside a single-file model that its code imports, without running any code."""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from importlib import machinery
from pathlib import Path

IMPORT_FUNCTIONS = ("import_module", "__import__")


def with_imports(modules: Iterable[Path], folder: Path) -> list[Path]:
    """Return these modules and the modules in `folder` that they import, directly or indirectly."""
    found = list(dict.fromkeys(modules))
    for module in found:  # The list grows as it is read.
        for file in sources_of(module):
            for name in sorted(imported_by(file)):
                if (path := module_in(folder, name)) is not None and path not in found:
                    found.append(path)
    return found


def sources_of(module: Path) -> list[Path]:
    return sorted(module.rglob("*.py")) if module.is_dir() else [module] * (module.suffix == ".py")


def module_in(folder: Path, name: str) -> Path | None:
    """Return the file or package that `import name` loads from a single-file model's folder, which is searched last."""
    if not name.isidentifier():
        return None
    package = folder / name
    candidates = [package] * (package / "__init__.py").is_file()
    candidates += [file for suffix in machinery.all_suffixes() if (file := folder / (name + suffix)).is_file()]
    candidates += [package] * package.is_dir()  # This would be a namespace package.
    return candidates[0] if candidates and not is_library(name, folder) else None


def is_library(name: str, folder: Path) -> bool:
    """Return whether an installed module has this name. A worker does not search the working directory."""
    paths = [path for path in sys.path if Path(path).resolve() not in (folder.resolve(), Path.cwd())]
    return name in sys.stdlib_module_names or machinery.PathFinder.find_spec(name, paths) is not None


def imported_by(file: Path) -> frozenset[str]:
    """Return the top-level modules that a file imports, or none if it is unreadable. Loading it reports the error."""
    try:
        return _imported_by(file.read_bytes())
    except OSError:
        return frozenset()


def nodes_run_on_import(source: bytes) -> list[ast.AST]:
    """Return every node of a module except those under `if __name__ == "__main__":`, which a worker never runs."""

    def walk(node: ast.AST) -> Iterator[ast.AST]:
        yield node
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            children = node.orelse
        for child in children:
            yield from walk(child)

    try:
        return list(walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def name_of(node: ast.AST) -> str:
    """Return the last part of a dotted name, or an empty string for any other expression."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@functools.lru_cache(maxsize=256)  # A watched repository is read repeatedly.
def _imported_by(source: bytes) -> frozenset[str]:
    names = []
    for node in nodes_run_on_import(source):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(name), level=0):
                names.append(name)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                names += [name] * (name_of(function) in IMPORT_FUNCTIONS)
    return frozenset(name.partition(".")[0] for name in names)
