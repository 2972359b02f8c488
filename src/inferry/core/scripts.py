"""Distinguishes a training script from an importable module, without running the file."""

import ast
from pathlib import Path

#: A module that calls one of these outside any function is a training script. Importing it would train again.
_TRAINING_CALLS = ("fit", "dump", "save", "read_", "load_", "fetch_", "open", "main", "train")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def importable_definitions(file: Path) -> set[str]:
    """Return the names of the file's top-level functions and classes, or none if importing it would train a model."""
    try:
        body = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError, OSError):
        return set()
    unguarded = [
        statement
        for statement in body
        if not isinstance(statement, _DEFINITIONS)
        and not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test))
    ]
    calls = [ast.unparse(node.func) for each in unguarded for node in ast.walk(each) if isinstance(node, ast.Call)]
    if any(call.rpartition(".")[2].startswith(_TRAINING_CALLS) for call in calls):
        return set()
    return {each.name for each in body if isinstance(each, _DEFINITIONS)}
