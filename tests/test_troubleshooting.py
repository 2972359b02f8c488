"""The messages that docs/troubleshooting.md quotes are still in the source."""

import ast
import re

import pytest
from support.server import REPOSITORY

pytestmark = pytest.mark.in_process

PAGE = (REPOSITORY / "docs/troubleshooting.md").read_text(encoding="utf-8")
FIRST_CELLS = re.findall(r"^\| (.*?) \|", PAGE, re.MULTILINE)
MESSAGES = [cell for cell in FIRST_CELLS if cell != "Message"]


@pytest.fixture(scope="module")
def literals():
    """Every string literal except docstrings. An f-string gives one literal for each of its fixed parts."""
    found = set()
    for path in (REPOSITORY / "src/inferry").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
        found.update(node.value for node in constants if isinstance(node.value, str))
    return found


def test_each_row_starts_with_one_quoted_message():
    assert MESSAGES
    assert [cell for cell in MESSAGES if not re.fullmatch(r"`[^`]*\w[^`]*`", cell)] == []


@pytest.mark.parametrize("message", MESSAGES)
def test_every_fixed_part_of_a_message_is_in_a_string_literal(message, literals):
    fragments = [fragment.strip() for fragment in message.strip("`").split("…")]
    assert [fragment for fragment in fragments if not any(fragment in literal for literal in literals)] == []
