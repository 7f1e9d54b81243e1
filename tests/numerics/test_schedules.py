"""The tuned schedules against the plain one, which `test_lamb.py` holds to the formulas."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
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

# Each takes another way through the tuned schedules: small, odd, middling, large and in layers.
SHAPES = {
    "bias": (128,),
    "odd": (7, 9),
    "adapter": (130, 64),
    "table": (520, 130),
    "stack": (3, 70),
}
LAYERS = {name: 0 if name == "stack" else None for name in SHAPES}
RATE, STEPS = 0.01, 3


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
def trained(mode, schedule, key=0):
    make, dtype, _ = MODES[mode]
    with arranged_for(schedule):
        return run(make(key=key), random_tree(0, dtype, SHAPES), gradients(STEPS, dtype, SHAPES))


def distances(mode, found):
    start, wanted = random_tree(0, MODES[mode][1], SHAPES), masters(trained(mode, "plain"))
    return jax.tree.leaves(jax.tree.map(relative_distance, found, wanted, start))


def with_one_tipped_rounding_undone(found, plain_run):
    """Requires that each leaf's worst error is no more than one tipped rounding of a moment gives.

    Neighbouring codes of `mu / sqrt(nu)` differ by at most a quarter. Adam's direction is at most 1
    in its first steps, and a tipped code stays in `mu` for all the steps that are left. The trust
    ratio rises from step to step here, so the last one is the largest.
    """

    def undone(found, wanted, trust_ratio):
        errors = abs(found - wanted)
        assert errors.max() <= STEPS * RATE * trust_ratio.max() / 4
        worst = np.unravel_index(errors.argmax(), errors.shape)
        return found.at[worst].set(wanted[worst])

    return jax.tree.map(undone, found, masters(plain_run), ol.trust_ratios(*plain_run[::-1]))


@pytest.mark.parametrize("schedule", ["native", "gpu", "tpu"])
@pytest.mark.parametrize("mode", MODES)
def test_a_tuned_schedule_ends_where_the_plain_one_does(mode, schedule):
    found = masters(trained(mode, schedule))
    if mode == "3 bytes":
        found = with_one_tipped_rounding_undone(found, trained(mode, "plain"))
    assert max(distances(mode, found)) < MODES[mode][2]


def test_elements_that_missed_their_steps_would_show():
    plain_run, start = trained("3 bytes", "plain"), random_tree(0, BF16, SHAPES)["table"]
    found = masters(plain_run)
    found["table"] = found["table"].at[0].set(start[0].astype(jnp.float32))
    with pytest.raises(AssertionError):
        with_one_tipped_rounding_undone(found, plain_run)


@pytest.mark.parametrize("mode", ["3 bytes", "2-byte sgd"])
def test_other_random_bits_would_show(mode):
    assert min(distances(mode, masters(trained(mode, "plain", key=1)))) > 10 * MODES[mode][2]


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
def test_each_platform_gets_its_own_schedule_and_only_tuned_ones_have_tricks(platform, stage):
    tx = ol.lamb(RATE, master_weights="split8", moment_dtype=jnp.bfloat16)
    text = program_for(platform, tx, {"table": (520, 130)})
    stages = ("_run_leaf", "_sum_rows", "_sum_whole", "_run_plainly")
    assert [x for x in stages if f"@{x}" in text] == [stage]
    assert ("optimization_barrier" in text or "complex" in text) == (platform != "metal")


def test_a_cpu_bundles_small_leaves_only_beside_large_ones():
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
