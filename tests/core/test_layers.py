"""The structure that docs/internals.md describes."""

import ast
import inspect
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


def files_with(pattern):
    return {str(x.relative_to(PACKAGE)) for x, text in TEXTS.items() if re.search(pattern, text)}


def folders_with(pattern):
    return {Path(name).parts[0] for name in files_with(pattern)}


def test_imports_go_one_way():
    names = [x.removesuffix(".py") for x in LAYERS]
    for path in TEXTS.keys() - {PACKAGE / "__init__.py"}:
        depth = LAYERS.index(path.relative_to(PACKAGE).parts[0])
        assert set(imported_folders(path)) <= set(names[: depth + 1]), path


def test_the_manual_lists_the_layers_in_that_order():
    manual = (ROOT / "docs/internals.md").read_text(encoding="utf-8")
    table = manual.split("\n## ")[0]
    assert re.findall(r"^\| `([\w.]+)/?`", table, re.MULTILINE) == LAYERS


def test_only_two_files_steer_xla_directly():
    steering = files_with("optimization_barrier|platform_dependent")
    assert steering == {"_base/xla_hints.py", "_step/schedules.py"}


def test_no_optimizer_asks_what_class_or_codec_a_state_has():
    asking = folders_with(r"(isinstance|find_parts)\(.*State\b|(is|==) [\w.]*State\b")
    assert asking == {"_state"}
    assert folders_with(r"\b(master|buffer)_codec_of\(") == {"_state", "_storage"}


def test_a_codec_is_named_only_in_its_own_file():
    for option, file in [("split8", "masters"), ("packed2", "packed")]:
        assert files_with(rf'(?<!["`=])"{option}"(?!["`])') == {f"_storage/{file}.py"}


def test_the_manual_accounts_for_every_side_channel():
    assert not files_with(r"sys\.modules|\._src")
    channels = files_with(r"ContextVar\(|make_user_context|traceback|inspect")
    manual = (ROOT / "docs/internals.md").read_text(encoding="utf-8")
    section = manual.split("\n## Side channels")[1].split("\n## ")[0]
    assert channels == set(re.findall(r"^\| `(\S+\.py)`", section, re.MULTILINE))


def test_it_is_an_ordinary_package():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == optax_lamb.__version__
    for name in set(optax_lamb.__all__) - {"ops"}:
        assert re.match(rf"(def|class) {name}\(", inspect.getsource(getattr(optax_lamb, name)))


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"^(from|import) test_", path.read_text(encoding="utf-8"), re.M), path


def test_rules_with_the_same_fields_never_share_a_cached_trace():
    """`jax.jit` finds its traces by comparing structures."""
    coupled, decoupled = (jax.tree.structure(x(1, 2, 3)) for x in (LambRule, DecoupledLambRule))
    assert coupled != decoupled
    assert coupled == jax.tree.structure(LambRule(4, 5, 6))
    assert not files_with(r"register_dataclass\(")
