"""Runs the code of the manual and of the docstrings."""

import ast
import doctest
import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_lamb
from helpers import (
    HOST_MEMORY_WORKS,
    IS_OLDEST_OPTAX,
    assert_close,
    needs_muon_axes,
    random_tree,
    stepper,
)
from manual import PAGES, ROOT, code_of
from support import llama

PUBLIC = {name: getattr(optax_lamb, name) for name in optax_lamb.__all__ if name != "ops"}
PUBLIC |= {f"ops.{name}": getattr(optax_lamb.ops, name) for name in optax_lamb.ops.__all__}
# What the pages call the optimizers that they recommend. None may raise an alarm.
OPTIMIZERS = {"tx", "by_hand", "decayed", "injected", "lars", "small", "staged"}


@pytest.mark.filterwarnings("ignore:`exclude_by_name` excludes nothing")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs_and_its_optimizers_lose_no_steps(page, tmp_path, monkeypatch):
    if page.name == "scaling.md" and jax.device_count() != 8:
        pytest.skip("These recipes are written for eight devices.")
    monkeypatch.chdir(tmp_path)
    namespace, optimizers = {"__name__": "__main__"}, {}
    for block in code_of(page):
        if re.search("pinned_host|many_transfers", block) and not HOST_MEMORY_WORKS:
            continue
        if IS_OLDEST_OPTAX and re.search("selective_transform|MuonDimensionNumbers", block):
            continue
        exec(compile(block, str(page), "exec"), namespace)
        for name in OPTIMIZERS & set(namespace):
            if "params" in namespace:
                optimizers.setdefault(id(namespace[name]), (namespace[name], namespace["params"]))
    for tx, params in optimizers.values():
        leaves = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), params)
        optax_lamb.check_precision(tx, leaves)


def three_byte_muon(rate):
    namespace = {"jax": jax, "jnp": jnp, "optax": optax, "optax_lamb": optax_lamb}
    (block,) = (x for x in code_of(ROOT / "docs/recipes.md") if "def three_byte_muon" in x)
    exec(block.split("\n\n\nsmall")[0], namespace)
    return namespace["three_byte_muon"](rate)


@needs_muon_axes
def test_the_muon_recipe_takes_each_kernel_as_the_matrix_that_it_is():
    attention = nnx.MultiHeadAttention(4, 64, decode=False, keep_rngs=False, rngs=nnx.Rngs(0))
    kernels = {k: x["kernel"].shape for k, x in nnx.to_pure_dict(nnx.state(attention)).items()}
    shapes = {f"{name}/kernel": shape for name, shape in kernels.items()}
    shapes |= {"conv/kernel": (3, 3, 32, 32), "layers/key/kernel": (1, 64, 4, 16)}
    shapes |= {"layers/0/kernel": (64, 64)}
    grads, tx = random_tree(0, shapes=shapes), three_byte_muon(1.0)
    found, _ = jax.jit(tx.update)(grads, tx.init(grads), grads)
    plain = optax.contrib.muon(1.0)
    for name, grad in grads.items():
        matrix = grad.reshape(-1, 32 if "conv" in name else 64)
        wanted, _ = plain.update(matrix, plain.init(matrix), matrix)
        assert_close(found[name].reshape(matrix.shape), wanted, 1e-3)
    with pytest.raises(ValueError, match="axes of experts"):
        tx.init({"experts": jnp.ones((4, 8, 8))})


@needs_muon_axes
def test_the_muon_recipe_trains_a_whole_language_model_in_three_bytes():
    config = llama.Config(
        16, 32, 48, 2, 4, 2, 8, 8, 1e-6, 100.0, llama.RopeScaling(), False, ("q_proj",), False
    )
    graph, start = nnx.split(llama.Llama(config, None, jnp.bfloat16, nnx.Rngs(0)))
    rows = jax.random.randint(jax.random.key(0), (8, 9), 0, config.vocab_size)

    def loss(params):
        logits = nnx.merge(graph, params)(rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def gain(tx, params):
        def step(carry, _):
            return stepper(tx)(*carry, jax.grad(loss)(carry[0])), None

        (end, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=100)
        return float(loss(params) - loss(end))

    def plain_optax(rate):
        def axes(params):
            matrix = optax.contrib.MuonDimensionNumbers(1, 2)
            return jax.tree.map(lambda x: matrix if x.ndim == 3 else None, params)

        return optax.contrib.muon(rate, muon_weight_dimension_numbers=axes)

    tx = three_byte_muon(2e-4)
    state = jax.tree.leaves(jax.eval_shape(tx.init, start))
    assert sum(x.size * x.dtype.itemsize for x in state if x.size > 3) == 3 * optax.tree.size(start)
    wanted = gain(plain_optax(2e-4), optax.tree.cast(start, jnp.float32))
    assert gain(tx, start) == pytest.approx(wanted, rel=0.03)
    assert gain(plain_optax(2e-4), start) < 0.8 * wanted


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name):
    namespace = {"jax": jax, "jnp": jnp, "optax": optax, "optax_lamb": optax_lamb}
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(PUBLIC[name]), namespace, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted > 0) == (0, True)


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: optax_lamb\.(\S+)", text, re.MULTILINE)) == sorted(PUBLIC)


def test_the_troubleshooting_page_quotes_every_message_and_no_other():
    def text_of(node):
        constants = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
        return "|".join(x for x in constants if isinstance(x, str))

    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall("“(.*?)”", page)
    sources = (x.read_text(encoding="utf-8") for x in (ROOT / "optax_lamb").rglob("*.py"))
    modules = [ast.parse(source) for source in sources]
    calls = [x for module in modules for x in ast.walk(module) if isinstance(x, ast.Call)]
    messages = [text_of(x) for x in calls if re.search(r"(Error|\.warn)$", ast.unparse(x.func))]
    assert len(messages) > 100
    assert [x for x in messages if x and not any(quote in x for quote in quotes)] == []
    everything = "|".join(map(text_of, modules))
    assert [quote for quote in quotes if quote not in everything] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]*)#?(.*?)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_nothing_else_is_exported_and_no_framework_is_imported():
    assert sorted(name for name in vars(optax_lamb) if name[0] != "_") == sorted(optax_lamb.__all__)
    code = "import sys, optax_lamb; assert not {'flax', 'equinox', 'orbax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_guide_shows_what_describe_prints(capsys):
    page = ROOT / "docs/layerwise.md"
    exec("\n".join(code_of(page)[:2]), {})
    assert f"```text\n{capsys.readouterr().out}```" in page.read_text(encoding="utf-8")
