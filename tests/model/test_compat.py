"""Private APIs of the libraries stand in one module, and none is looked up at import."""

import ast
import re
from pathlib import Path

import reeltrain

SOURCE = Path(reeltrain.__file__).parent
COMPAT = SOURCE / "model/compat.py"
PUBLIC = {"_replace", "_asdict", "_fields", "_exit", "_thread"}  # of named tuples, `os`, and a documented module


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
            yield node.attr
        if isinstance(node, ast.ImportFrom | ast.Import):
            parts = [
                *(getattr(node, "module", None) or "").split("."),
                *(p for a in node.names for p in a.name.split(".")),
            ]
            yield from (part for part in parts if re.match(r"_[a-z]", part))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_only_compat_uses_them():
    trees = {file: ast.parse(file.read_text(encoding="utf-8")) for file in SOURCE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in own_names(tree)} | PUBLIC
    assert {file for file, tree in trees.items() if set(private_names(tree)) - ours} == {COMPAT}


def test_compat_looks_none_up_at_import():
    outside = [node for node in ast.parse(COMPAT.read_text()).body if not isinstance(node, ast.FunctionDef)]
    assert list(private_names(ast.Module(outside, []))) == []
