"""The structure that docs/internals.md describes."""

import ast
import re
from pathlib import Path

import jax

import optax_lamb
from manual import ROOT
from optax_lamb._lamb import DecoupledLambRule, LambRule

PACKAGE = Path(optax_lamb.__file__).parent
LAYERS = [
    "_base",
    "_format.py",
    "_storage",
    "_state",
    "_analysis",
    "_step",
    "_norms.py",
    "_adam.py",
]
LAYERS += ["_lamb.py", "_sgd.py", "_trust.py", "ops.py", "_master.py", "_loss_scaling.py"]
LAYERS += ["_clipping.py", "_layerwise"]
TEXTS = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def imported_folders(path):
    for node in ast.walk(ast.parse(TEXTS[path])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{start}{alias.name}.".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "optax_lamb")


def test_imports_go_one_way():
    names = [x.removesuffix(".py") for x in LAYERS]
    for path in TEXTS.keys() - {PACKAGE / "__init__.py"}:
        depth = LAYERS.index(path.relative_to(PACKAGE).parts[0])
        assert set(imported_folders(path)) <= set(names[: depth + 1]), path


def test_the_manual_lists_the_layers_in_that_order():
    manual = (ROOT / "docs/internals.md").read_text(encoding="utf-8")
    table = manual.split("\n## ")[0]
    assert re.findall(r"^\| `([\w.]+)/?`", table, re.MULTILINE) == LAYERS


def test_the_changelog_starts_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == optax_lamb.__version__


def test_rules_with_the_same_fields_never_share_a_cached_trace():
    """`jax.jit` finds its traces by comparing structures."""
    coupled, decoupled = (jax.tree.structure(x(1, 2, 3)) for x in (LambRule, DecoupledLambRule))
    assert coupled != decoupled
    assert coupled == jax.tree.structure(LambRule(4, 5, 6))
