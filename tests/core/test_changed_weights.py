"""Weights that are pruned, projected, reset or loaded while the optimizer's state lives on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import BF16, F16, F32, STORAGES, assert_same_bits, masters, random_tree, run, stepper
from reference import f64

SIZE = 2**17
pytestmark = pytest.mark.parametrize("dtype", [BF16, F16])
with_residuals = pytest.mark.parametrize("storage", ["float32", "split"])


def normal(seed, scale, dtype=F32):
    return random_tree(seed, dtype, {"x": (SIZE,)}, scale)["x"]


@functools.cache
def adder(storage):
    """Adds its gradient to the master: the optimizer, and a compiler that shares one program."""
    tx = ol.with_master_weights(optax.identity(), storage=storage, dither=storage == "float32")
    step = jax.jit(stepper(tx))
    return lambda params, steps, state=None: run(tx, params, steps, state, lambda _: step)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_zero_step_keeps_any_new_weight_or_with_a_float32_residual_its_neighbour(storage, dtype):
    add = adder(storage)
    trained, state = add(1 + normal(0, 0.1, dtype), [normal(1, 0.01), normal(2, 0.01)])
    changes = {
        "pruned": jnp.where(normal(3, 1) > 0, trained, 0),
        "projected": trained * 0.9,
        "reset": jnp.full_like(trained, 0.5),
        "small": jnp.full_like(trained, 0.001),
        "loaded": normal(4, 0.02, dtype),
    }
    for name, weights in changes.items():
        after, new_state = add(weights, [jnp.zeros(SIZE)], state)
        reach = 0
        if storage == "float32" and name != "pruned":
            reach = f64(np.spacing(abs(np.asarray(weights)))) * (weights != 0)
        assert (abs(f64(after) - f64(weights)) <= reach).all(), name
        for master in (masters((weights, state)), masters((after, new_state))):
            gap = np.maximum(
                f64(jnp.finfo(dtype).eps) * abs(f64(weights)), 2.0**-23 * (weights != 0)
            )
            limit = gap if storage == "float32" else gap / 2
            assert (abs(f64(master) - f64(weights)) <= limit).all(), name


def test_a_stale_float32_residual_is_dropped_whole(dtype):
    _, state = adder("float32")(jnp.ones(SIZE, dtype), [jnp.full(SIZE, 3e-4)])
    loaded = jnp.full(SIZE, 0.001, dtype)
    assert_same_bits(masters((loaded, state)), loaded.astype(F32))


@with_residuals
def test_a_zeroed_leaf_has_a_ratio_of_one(storage, dtype):
    """Many of these weights have just crossed zero, or come close to it."""
    tx = ol.lamb(1.0, master_weights=storage)
    params, state = run(tx, normal(0, 1e-3, dtype), [normal(1, 1)])
    zeros = jnp.zeros_like(params)
    assert not masters((zeros, state)).any()
    assert ol.trust_ratios(run(tx, zeros, [normal(1, 1)], state)[1], zeros) == 1


def test_a_step_that_crosses_zero_keeps_its_miss_for_that_weight_alone(dtype):
    add, start = adder("float32"), normal(0, 1.0, dtype)
    step = -start.astype(F32) * (1 + normal(1, 0.01))
    params, state = add(start, [step])
    wanted = np.asarray(start.astype(F32) + step)
    assert (f64(params) != f64(wanted.astype(dtype))).mean() > 0.5  # Most updates missed.
    assert_same_bits(masters((params, state)), wanted)
    assert_same_bits(masters(add(params, [jnp.zeros(SIZE)], state)), wanted)
    loaded = normal(2, 1e-3, dtype)
    moved = f64(add(loaded, [jnp.zeros(SIZE)], state)[0]) != f64(loaded)
    assert moved.mean() < 1 / 20  # The seal has 31 values.


def test_an_unsealed_miss_of_a_released_state_costs_one_rounding_of_its_step(dtype):
    start = normal(0, 1.0, dtype)
    step = -start.astype(F32) * (1 + normal(1, 0.01))
    wanted = np.asarray(start.astype(F32) + step)
    update = (f64(wanted.astype(dtype)) - f64(start)).astype(dtype)
    params = (f64(start) + f64(update)).astype(dtype)
    state = ol.lamb(0.1).init(params)._replace(residual=wanted - params.astype(np.float32))
    error = abs(f64(masters((params, state))) - wanted)
    assert error.any()
    assert (error <= f64(jnp.finfo(dtype).eps) * abs(step) + 2.0**-25).all()


@with_residuals
def test_steps_too_small_for_any_parameter_add_up_from_zero(storage, dtype):
    result = adder(storage)(jnp.zeros(SIZE, dtype), [jnp.full(SIZE, 2.0**-30)] * 3)
    assert (masters(result) == 3 * 2.0**-30).all()


@with_residuals
def test_a_weight_that_overflowed_can_be_replaced(storage, dtype):
    add, largest = adder(storage), float(jnp.finfo(dtype).max)
    params, state = add(jnp.full(SIZE, largest, dtype), [jnp.full(SIZE, largest / 2)] * 2)
    assert jnp.isposinf(params).all()
    loaded = normal(0, 1.0, dtype)
    result = add(loaded, [jnp.zeros(SIZE)], state)
    assert_same_bits((result[0], masters(result)), (loaded, loaded.astype(F32)))


@with_residuals
def test_a_skipped_step_keeps_a_stale_residual(storage, dtype):
    tx = ol.with_loss_scaling(ol.lamb(0.01, master_weights=storage), initial_scale=1)
    step, loaded = jax.jit(stepper(tx)), normal(2, 1e-3, dtype).at[:9].set(0)
    _, state = step(trained := normal(0, 1.0, dtype), tx.init(trained), normal(1, 1.0))
    after, skipped = step(loaded, state, jnp.full(SIZE, jnp.inf))
    assert_same_bits((after, skipped.inner_state), (loaded, state.inner_state))
