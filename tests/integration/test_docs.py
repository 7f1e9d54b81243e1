"""Runs the code of the manual and of the docstrings."""

import doctest
import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization

import optax_lamb
from helpers import (
    HOST_MEMORY_WORKS,
    IS_OLDEST_OPTAX,
    assert_close,
    needs_muon_axes,
    random_tree,
    stepper,
)
from manual import PAGES, ROOT, code_of, defined_in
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


def entries_of(page):
    return re.findall(r"^::: (optax_lamb\.[^_]\S*)", page.read_text(encoding="utf-8"), re.MULTILINE)


def test_the_reference_has_every_public_name_once_and_in_its_table():
    wanted = sorted(f"optax_lamb.{name}" for name in PUBLIC)
    assert sorted(entry for page in PAGES for entry in entries_of(page)) == wanted
    table = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"\.md#(optax_lamb\.\S+)\)", table)) == wanted


@pytest.mark.parametrize("name", ["lamb", "adamw", "momentum_sgd", "scale_by_adam", "layerwise"])
def test_a_docstring_lists_its_own_arguments(name):
    section = inspect.getdoc(PUBLIC[name]).split("Args:\n")[1].split("\n\n")[0]
    listed = re.findall(r"^    (\w+): ", section, re.MULTILINE)
    assert listed == list(inspect.signature(PUBLIC[name]).parameters)


def texts_of(page):
    return re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_troubleshooting_page_quotes_whole_messages():
    params = {"kernel": jnp.ones((4, 4), jnp.bfloat16)}
    tx, small = optax_lamb.adamw(1e-3), optax_lamb.adamw(1e-3, master_weights="split8")
    chain = optax.chain(tx, optax.scale(0.5))
    faults = [
        lambda: optax_lamb.check_precision(optax.adamw(1e-3), params),
        lambda: optax_lamb.check_saved_state(small.init(params), tx.init(params)),
        lambda: tx.update(params, serialization.to_state_dict(tx.init(params)), params),
        lambda: chain.update(params, chain.init(params), params),
    ]
    for fault, quote in zip(faults, texts_of(ROOT / "docs/troubleshooting.md"), strict=True):
        with pytest.raises((ValueError, TypeError)) as raised:
            fault()
        assert str(raised.value).split() == quote.split()


def test_getting_started_runs_twice_and_prints_what_it_shows(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, number = ROOT / "docs/getting-started.md", r"\d+\.\d+"
    for _ in range(2):
        names = defined_in(page)
        found = [float(x) for x in re.findall(number, capsys.readouterr().out)]
        shown = [float(x) for x in re.findall(number, "".join(texts_of(page)))]
        assert found == pytest.approx(shown, abs=0.011)
    full, bf16 = names["float32_loss"], names["bf16_loss"]
    ours, small = (names["loss_of"](names[x]) for x in ("model", "small_model"))
    assert bf16 > 2 * full and abs(ours / full - 1) < 0.05 and abs(small / full - 1) < 0.1


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings] + entries_of(
        page
    )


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
