"""Rules on the structure of the source that import-linter cannot express."""

import ast
import graphlib
import re

import grimp
import pytest
from support.server import REPOSITORY

pytestmark = pytest.mark.in_process

SOURCE = REPOSITORY / "src/inferry"
MODULES = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in sorted(SOURCE.rglob("*.py"))}


def test_no_files_import_one_another_in_a_cycle():
    """The graph includes imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("inferry", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


def test_only_the_commands_and_the_public_modules_import_a_compatibility_package():
    importers = {name for name, text in MODULES.items() if re.search(r"(from|import) inferry\.compat", text)}
    outside = {name for name in importers if not name.startswith(("compat/", "triton/"))}
    assert outside == {"cli/serve.py", "graphpipe.py"}


def test_only_the_engine_passes_requests_to_a_version():
    users = {name for name, text in MODULES.items() if re.search(r"\.processor\.(infer|stream)\(", text)}
    assert users == {"engine/engine.py"}


def test_every_class_says_what_it_is_for():
    undocumented = [
        f"{name}: {node.name}"
        for name, text in MODULES.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert undocumented == []
