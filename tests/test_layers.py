"""The structure that docs/internals.md describes."""

import ast
import re
from pathlib import Path

import jax

import optax_lamb
from optax_lamb._optimizers.lamb import DecoupledLambRule, LambRule

PACKAGE = Path(optax_lamb.__file__).parent
LAYERS = "_math _tree _backend _store _engine _optimizers _state _wrappers _check".split()  # noqa: SIM905
TEXTS = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def imported_folders(path):
    for node in ast.walk(ast.parse(TEXTS[path])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{start}{alias.name}.".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "optax_lamb")


def files_with(pattern):
    return {str(x.relative_to(PACKAGE)) for x, text in TEXTS.items() if re.search(pattern, text)}


def folders_with(pattern):
    return {Path(name).parts[0] for name in files_with(pattern)}


def test_imports_go_one_way():
    assert sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")) == sorted(LAYERS)
    for depth, layer in enumerate(LAYERS, 1):
        for path in (PACKAGE / layer).rglob("*.py"):
            assert set(imported_folders(path)) <= set(LAYERS[:depth]), path


def test_the_manual_lists_the_folders_in_that_order():
    manual = (Path(__file__).parents[1] / "docs/internals.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(_\w+)/`", manual, re.MULTILINE) == LAYERS


def test_only_the_backend_steers_xla():
    assert folders_with("optimization_barrier|platform_dependent") == {"_backend"}


def test_only_the_description_of_states_asks_what_class_or_codec_a_state_has():
    assert folders_with(r"(isinstance|find_parts)\(.*State\b|(is|==) [\w.]*State\b") == {"_state"}
    assert folders_with(r"\b(master|buffer)_codec_of\(dtype|\b(MASTER|BUFFER)_CODECS\b") == {
        "_state",
        "_store",
    }


def test_a_codec_is_named_only_in_its_own_file():
    for option, file in [("split8", "integer_residuals"), ("packed2", "packed")]:
        assert files_with(rf'(?<!["`=])"{option}"(?!["`])') == {f"_store/{file}.py"}


def test_there_are_no_other_side_channels():
    assert files_with(r"ContextVar\(") == {"_store/skipping.py", "_tree/per_leaf.py"}
    assert files_with("traceback|inspect") == {"_engine/callers.py", "_tree/empty_variables.py"}


def test_rules_with_the_same_fields_never_share_a_cached_trace():
    """`jax.jit` finds its traces by comparing structures."""
    coupled, decoupled = (jax.tree.structure(x(1, 2, 3)) for x in (LambRule, DecoupledLambRule))
    assert coupled != decoupled
    assert coupled == jax.tree.structure(LambRule(4, 5, 6))
    assert not files_with(r"register_dataclass\(")
