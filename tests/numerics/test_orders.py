"""The tuned orders of work against the plain one, which `test_lamb.py` holds to the formulas."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F16,
    arranged_for,
    assert_close,
    gradients,
    masters,
    random_tree,
    relative_distance,
    run,
)
from optax_lamb._step import schedules

# Each takes another way through the tuned orders: small, odd, middling, large and in layers.
SHAPES = {
    "bias": (128,),
    "odd": (7, 9),
    "adapter": (130, 64),
    "table": (520, 130),
    "stack": (3, 70),
}
LAYERS = {name: 0 if name == "stack" else None for name in SHAPES}
RATE = 0.01


def lamb(**options):
    return ol.lamb(RATE, weight_decay=0.1, layer_axes=LAYERS, **options)


def scaled_and_clipped(key):
    inner = optax.chain(ol.rescale_and_clip(max_norm=1.0), lamb(master_weights="split"))
    return ol.with_loss_scaling(inner, initial_scale=4.0)


# The optimizer for a key, its dtype, and the distance allowed. Where a mode rounds at random, a
# last bit of float32 tips a few roundings.
MODES = {
    "default": (lambda key: lamb(), BF16, 2e-5),
    "scaled and clipped": (scaled_and_clipped, F16, 2e-5),
    "3 bytes": (
        functools.partial(lamb, master_weights="split8", moment_dtype="packed2"),
        BF16,
        1e-3,
    ),
    "2-byte sgd": (
        functools.partial(ol.momentum_sgd, RATE, master_weights="stochastic", momentum_dtype=BF16),
        BF16,
        1e-3,
    ),
}


@functools.cache
def trained(mode, order, key=0):
    make, dtype, _ = MODES[mode]
    with arranged_for(order):
        return masters(
            run(make(key=key), random_tree(0, dtype, SHAPES), gradients(3, dtype, SHAPES))
        )


def without_the_worst_element(found, wanted):
    errors = abs(found - wanted)
    return jnp.where(
        jnp.arange(errors.size).reshape(errors.shape) == errors.argmax(), wanted, found
    )


def distances(mode, found):
    start, wanted = random_tree(0, MODES[mode][1], SHAPES), trained(mode, "plain")
    if mode == "3 bytes":  # One tipped rounding of a moment changes that element's step by a fifth.
        found = jax.tree.map(without_the_worst_element, found, wanted)
    return jax.tree.leaves(jax.tree.map(relative_distance, found, wanted, start))


@pytest.mark.parametrize("order", ["native", "gpu", "tpu"])
@pytest.mark.parametrize("mode", MODES)
def test_a_tuned_order_ends_where_the_plain_one_does(mode, order):
    assert max(distances(mode, trained(mode, order))) < MODES[mode][2]


@pytest.mark.parametrize("mode", ["3 bytes", "2-byte sgd"])
def test_other_random_bits_would_show(mode):
    assert min(distances(mode, trained(mode, "plain", key=1))) > 10 * MODES[mode][2]


def program_for(platform, tx, shapes):
    params = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "stage"),
    [
        ("cpu", "_run_leaf"),
        ("cuda", "_sum_rows"),
        ("rocm", "_sum_rows"),
        ("tpu", "_sum_whole"),
        ("metal", "_run_plainly"),
    ],
)
def test_each_platform_gets_its_own_order_and_only_tuned_ones_have_tricks(platform, stage):
    tx = ol.lamb(RATE, master_weights="split8", moment_dtype=jnp.bfloat16)
    text = program_for(platform, tx, {"table": (520, 130)})
    stages = ("_run_leaf", "_sum_rows", "_sum_whole", "_run_plainly")
    assert [x for x in stages if f"@{x}" in text] == [stage]
    assert ("optimization_barrier" in text or "complex" in text) == (platform != "metal")


def test_a_cpu_stacks_small_leaves_only_beside_large_ones():
    biases = {f"bias{i}": (64,) for i in range(32)}
    assert "@_run_bundle" not in program_for("cpu", ol.lamb(RATE), biases)
    assert "@_run_bundle" in program_for("cpu", ol.lamb(RATE), biases | {"table": (8192, 1024)})


@pytest.mark.parametrize("factory", [ol.lamb, ol.adamw])
def test_a_tree_that_is_too_long_for_one_computation_takes_the_same_steps(factory, monkeypatch):
    shapes = {f"small{i}": (8,) for i in range(9)} | {"large": (80, 64), "other": (80, 64)}
    params, grads = random_tree(0, BF16, shapes), gradients(2, BF16, shapes)
    tx = factory(0.01, master_weights="split8", moment_dtype="packed2")
    wanted = run(tx, params, grads)
    monkeypatch.setattr("optax_lamb._step.schedules._MOST_SLOW_LEAVES", 1)
    with mock.patch.object(schedules, "_run_apart", wraps=schedules._run_apart) as apart:
        found = run(tx, params, grads)
    assert apart.call_count == 2
    assert_close(masters(found), masters(wanted), 2**-15)  # One code of the residual.
