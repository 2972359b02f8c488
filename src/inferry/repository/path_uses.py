"""Finds the paths that a Python module builds from its own location, without running it.

The analysis starts at each expression that gives the module's location, and follows it outward through path operations
and assignments. A path is reported where it is put to any other use. So code that the analysis does not understand,
such as a glob or a name from a setting, is reported as a use of the last known folder.
"""

import ast
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import Error
from inferry.repository.imports import IMPORT_FUNCTIONS, name_of, nodes_run_on_import

#: These functions and methods return the same path in another form.
_CONVERSIONS = {"Path", "PurePath", "str", "fspath", "abspath", "normpath", "absolute", "as_posix", "expanduser"}
_FOLLOWING_LINKS = {"resolve", "realpath"}
_RENAMING = {"with_name", "with_suffix", "with_stem", "replace", "format"}
#: These names also reveal the module's location, but the analysis does not follow them.
_INTROSPECTION = {"__spec__", "__loader__", "__path__", "getfile", "getsourcefile", "getabsfile", "co_filename"}
_TAKES_FOLDER = re.compile(r"load|read|open|path|dir|glob|walk|join|pretrained|pipeline", re.IGNORECASE)
_WRITES = re.compile(
    rb"""write|save|dump|touch|unlink|mkdir|makedirs|connect|shelve|Handler|\.to_|["'][wax][bt+]*["']"""
)
_MAX_PATHS_PER_NAME = 64


class PathUse(NamedTuple):
    """A path that a module uses, and the line that uses it."""

    path: Path
    line: int


class PathUses:
    """The paths that one module uses. `file` is the module and `folder` is the model's `directory`, both absolute."""

    def __init__(self, file: Path, folder: Path) -> None:
        self._file, self._folder = file, folder
        self._nodes = nodes_run_on_import(file.read_bytes())
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._loads: dict[str, list[ast.expr]] = defaultdict(list)
        self._bindings: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                (self._loads if isinstance(node.ctx, ast.Load) else self._bindings)[name_of(node)].append(node)
            elif isinstance(node, ast.arg):
                self._bindings[node.arg].append(node)
        self._assigned: dict[str, set[str]] = defaultdict(set)
        #: The expressions that were joined to a known path, and so are not relative to the working directory.
        self._joined: set[ast.AST] = set()
        #: The folders that the module stores in variables, where other modules can reach them too.
        self.folders_by_name: dict[str, Path] = {}
        self.from_own_location = list(self._from_own_location())

    def names_used(self) -> set[str]:
        """Return the names that this module may take from other modules."""
        return {node.name for node in self._nodes if isinstance(node, ast.alias)} | {
            node.attr for node in self._nodes if isinstance(node, ast.Attribute)
        }

    def from_literals(self) -> Iterator[PathUse]:
        """Yield the paths in the folder that the module may read by an absolute or working-directory path."""
        for call in self._nodes:
            if not isinstance(call, ast.Call) or name_of(call.func) == "print" or self._opens_to_write(call):
                continue
            for argument in (*call.args[:1], *(keyword.value for keyword in call.keywords)):
                if argument in self._joined or not (text := self._string_value(argument)):
                    continue
                path = Path(os.path.normpath(self._folder / text))
                is_folder = os.path.isdir(path) and _TAKES_FOLDER.search(ast.unparse(call.func))  # noqa: PTH112
                if self._folder in path.parents and (is_folder or os.path.isfile(path)):  # noqa: PTH113
                    yield PathUse(path, call.lineno)

    def _from_own_location(self) -> Iterator[PathUse]:
        for node in self._nodes:
            if isinstance(node, ast.Call) and name_of(node.func) in IMPORT_FUNCTIONS:
                if not (node.args and isinstance(node.args[0], ast.Constant)):
                    yield PathUse(self._folder, node.lineno)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                if isinstance(node, ast.Name) and node.id == "__file__":
                    yield from self._follow(node, str(self._file))
                elif isinstance(node, ast.Attribute) and node.attr == "directory":
                    yield from self._follow(node, str(self._folder))
                elif name_of(node) in _INTROSPECTION or name_of(node) == "__file__":
                    yield PathUse(self._folder, node.lineno)

    def _follow(self, node: ast.expr, path: str) -> Iterator[PathUse]:
        while (step := self._step(node, path)) is not None:
            node, path = step
        parent, normalised = self._parents[node], Path(os.path.normpath(path))
        match parent:
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if self._can_track(name_of(target)):
                name = name_of(target)
                if self._folder not in normalised.parents:
                    self.folders_by_name[name] = normalised
                if path not in self._assigned[name]:
                    self._assigned[name].add(path)
                    for load in self._loads[name]:
                        yield from self._follow(load, path)
                if self._folder in normalised.parents:  # Another module may use the variable.
                    yield PathUse(normalised, node.lineno)
            case ast.Call(func=function) if ast.unparse(function) in ("sys.path.append", "sys.path.insert"):
                if normalised != self._folder:  # The export searches only the folder itself for imports.
                    yield PathUse(self._folder, node.lineno)
            case ast.Attribute(attr="name" | "stem" | "suffix"):
                pass
            case _ if normalised == self._file or not (normalised.is_dir() or self._uses_as_is(parent)):
                # An operation that the analysis does not follow could turn the path into that of any sibling file.
                yield PathUse(normalised.parent, node.lineno)
            case _:
                yield PathUse(normalised, node.lineno)

    def _can_track(self, name: str) -> bool:
        """Limit the paths for each name, or `path = path / "more"` would be followed forever."""
        return bool(name) and len(self._assigned[name]) < _MAX_PATHS_PER_NAME

    def _uses_as_is(self, parent: ast.AST) -> bool:
        """Return whether the expression uses the path as it is, and does not derive another path from it."""
        return not (isinstance(parent, ast.BinOp | ast.FormattedValue | ast.Subscript) or name_of(parent) in _RENAMING)

    def _step(self, node: ast.expr, path: str) -> tuple[ast.expr, str] | None:
        """Return the enclosing expression and its value, if that expression is a known operation on the path."""
        parent = self._parents[node]
        outer = self._parents.get(parent)
        match parent, outer:
            case ast.Attribute(attr="parent") as attribute, _:
                return attribute, str(Path(path).parent)
            case ast.Attribute(attr="parents"), ast.Subscript(slice=ast.Constant(value=int(index))) as item:
                return item, str(Path(path).parents[min(index, len(Path(path).parents) - 1)])
            case ast.Attribute(attr=method), ast.Call(func=function, args=arguments) as call if function is parent:
                return self._apply(call, method, path, arguments)
            case ast.Call(func=function, args=[first, *arguments]) as call, _ if first is node:
                return self._apply(call, name_of(function), path, arguments)
            case ast.BinOp(left=left, op=ast.Div(), right=right) as operation, _ if left is node:
                return self._apply(operation, "join", path, [right])
            case ast.BinOp(left=left, op=ast.Add(), right=right) as operation, _ if left is node:
                return None if (text := self._string_value(right)) is None else (operation, path + text)
            case ast.FormattedValue(), ast.JoinedStr(values=[first, ast.Constant(value=str(rest))]) as string:
                return (string, path + rest) if first is parent else None
        return None

    def _apply(self, result: ast.expr, name: str, path: str, arguments: list[ast.expr]) -> tuple[ast.expr, str] | None:
        texts = [text for text in map(self._string_value, arguments) if text is not None]
        if len(texts) < len(arguments):
            return None
        if name in _CONVERSIONS or name in ("join", "joinpath"):
            path = str(Path(path, *texts))
        elif name in _FOLLOWING_LINKS:
            path = os.path.realpath(path)
        elif name == "dirname":
            path = str(Path(path).parent)
        elif name == "with_name" and len(texts) == 1:
            path = str(Path(path).parent / texts[0])
        elif name == "with_suffix" and len(texts) == 1:
            path = str(Path(path).parent / (Path(path).stem + texts[0]))
        else:
            return None
        self._joined.update(arguments)
        return result, path

    def _string_value(self, node: ast.AST) -> str | None:
        """Return the value of a string literal, or of a variable whose only assignment is a string literal."""
        if isinstance(node, ast.Name) and len(bindings := self._bindings[node.id]) == 1:
            assignment = self._parents[bindings[0]]
            if isinstance(assignment, ast.Assign | ast.AnnAssign) and assignment.value is not None:
                node = assignment.value
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None

    def _opens_to_write(self, call: ast.Call) -> bool:
        modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        return name_of(call.func) == "open" and any((self._string_value(mode) or "r")[0] in "wax" for mode in modes)


def files_read_by(source: Path, folder: Path) -> list[Path]:
    """Return the files and folders under `folder` that a module names and does not appear to write to."""
    try:
        status = source.stat()
        paths = _paths_read(source, folder, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except (OSError, ValueError, SyntaxError, RecursionError, Error):
        return []
    return [path for path in paths if path.exists()]


@functools.lru_cache(maxsize=1024)  # A watched repository is read repeatedly.
def _paths_read(source: Path, folder: Path, stamp: object) -> list[Path]:
    analysis, lines = PathUses(source, folder), source.read_bytes().splitlines()
    uses = [use for use in (*analysis.from_own_location, *analysis.from_literals()) if folder in use.path.parents]
    written = {use.path for use in uses if _WRITES.search(lines[use.line - 1])}
    return sorted({use.path for use in uses} - written)
