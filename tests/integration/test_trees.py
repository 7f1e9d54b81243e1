"""Unusual leaves and masks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F16,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    dtype_for,
    masters,
    parts,
    random_tree,
    repeat,
    run,
)

NAMES = [
    "lamb-float32",
    "lamb-stochastic",
    "sgd-split",
    "sgd-caffe2",
    "adamw-float32",
    "parts",
    "scaled",
]


@pytest.mark.parametrize("name", NAMES)
def test_integer_bool_and_key_leaves_are_untouched(name):
    others = {"int": jnp.array([100, 7, 16777217]), "bool": jnp.array([True, False]), "none": None}
    params = others | {"key": jax.random.key(3), "w": jnp.ones(3, dtype_for(name))}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    tx = optax.chain(ol.rescale_and_clip(max_norm=1.0), OPTIMIZERS[name](0.1))
    after, _ = jax.jit(lambda p: repeat(tx, p, grads, 2))(params)
    assert after.pop("key") == params["key"]
    assert (after.pop("w") < 1).all()
    assert_same_bits(after, others)


@pytest.mark.parametrize("name", NAMES)
def test_a_none_gradient_leaves_the_leaf_and_its_state_alone(name):
    dtype, tx = dtype_for(name), OPTIMIZERS[name](0.1)
    params, grads = (
        {"frozen": random_tree(i, dtype), "live": random_tree(i, dtype)} for i in (0, 1)
    )
    before = run(tx, params, [grads])
    after = run(tx, before[0], [grads | {"frozen": None}], before[1])

    def frozen(result):
        found = [x for path, x in jax.tree.leaves_with_path(result) if "frozen" in str(path)]
        has_ratios = name.startswith(("lamb", "scaled"))
        return found, ol.trust_ratios(result[1], params)["frozen"] if has_ratios else None

    assert_same_bits(frozen(after), frozen(before))
    assert_close(masters(after)["live"], masters(run(tx, params, [grads] * 2))["live"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("params", [{}, {"a": None}, {"a": np.zeros((0, 3), np.float16)}])
def test_empty_trees_and_leaves(name, params):
    after, state = run(OPTIMIZERS[name](0.1), params, [params])
    assert_same_bits(after, params)
    assert optax.tree.get(state, "count") == 1


@pytest.mark.parametrize("factory", [ol.lamb, ol.momentum_sgd, parts])
def test_numpy_arrays_and_python_numbers_work_without_jit(factory):
    params = {"half": np.ones(2, np.float16), "double": np.ones(2), "number": 1.0}
    found = masters(run(factory(0.25), params, [params], compiler=lambda f: f))
    assert_close(found, jax.tree.map(lambda x: 0.75 * x, params))


def test_a_mixed_tree_can_be_donated():
    params = {"a": jnp.ones(3, BF16), "b": jnp.ones(3), "c": jnp.ones(3, F16)}
    grads, tx = (
        [optax.tree.ones_like(params)] * 2,
        ol.with_loss_scaling(ol.lamb(0.5), initial_scale=1),
    )
    after, _ = run(tx, params, grads, compiler=lambda f: jax.jit(f, donate_argnums=(0, 1)))
    assert params["a"].is_deleted()
    assert_close(after, optax.tree.full_like(after, 0.25))


def test_names_with_separators_keep_their_own_ratios():
    values = iter(jnp.full((2, 2), float(x)) for x in range(2, 9))
    params = {"a/b": next(values), "é": next(values), "a/": {"b": next(values)}}
    params["a"] = {"b": next(values), "/b": next(values), "": {"b": next(values)}}
    for axes in (None, 0):
        _, state = run(ol.lamb(0.1, layer_axes=axes), params, [params])
        wanted = jax.tree.map(lambda x, axes=axes: x[0, 0] if axes is None else x[0], params)
        assert_close(ol.trust_ratios(state, params), wanted, 2e-5)


@pytest.mark.parametrize("compiler", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_init_takes_parameters_in_host_memory(compiler):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    params, tx = {"half": jnp.ones(4, BF16), "full": jnp.ones(4)}, ol.lamb(0.1)
    there = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host"))
    assert_same_bits(compiler(tx.init)(there), tx.init(params))


@pytest.mark.parametrize("name", ["lamb-float32", "lamb-stochastic", "scaled"])
def test_many_small_leaves_step_as_they_would_alone(name):
    """Beside a large leaf, a CPU stacks them. A leaf is alone if the others have no gradient."""
    shapes = {f"leaf{i:02}": (2, 64) for i in range(19)} | {"large": (2560, 1024)}
    tx = OPTIMIZERS[name](0.01)
    params, grads = (random_tree(i, dtype_for(name), shapes) for i in (0, 1))
    together = run(tx, params, [grads] * 2)
    for key in ("leaf01", "leaf18"):
        alone = run(tx, params, [dict.fromkeys(shapes) | {key: grads[key]}] * 2)
        assert_same_bits(together[0][key], alone[0][key])
        for read in (ol.master_params, ol.trust_ratios):
            assert_close(*(read(state, params)[key] for params, state in (together, alone)))
