import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
import reference
from helpers import (
    BF16,
    F16,
    F32,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    repeat,
    run,
)
from optax_lamb._base.randomness import random_bits, step_seed

N = 2**18


def adder(storage="stochastic", **options):
    return ol.with_master_weights(optax.identity(), storage=storage, **options)


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [
        *itertools.product([BF16, F16], [1.0], [1e-5, -1e-5, 0.0123, -0.7001, -1.3337]),
        (BF16, 0.0, 3.3e-20),
        (F16, 0.0, 2e-8),
        (F16, -(2.0**-20), -1e-9),
        (F16, 2.0**-14, -2e-8),
    ],
)
def test_is_unbiased(dtype, start, step):
    after, _ = run(adder(), jnp.full((N // 64, 64), start, dtype), [jnp.full((N // 64, 64), step)])
    after, wanted = reference.f64(after), float(np.float32(start) + np.float32(step))
    low, high = np.unique(after)
    assert low < wanted < high
    assert abs(after.mean() - wanted) < 4 * np.sqrt((wanted - low) * (high - wanted) / N)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_split8_walks_without_bias_across_gaps_binades_and_zero(dtype):
    """Each step is a fraction of what the residual can tell apart, and each walk spans a gap."""
    info, steps = jnp.finfo(dtype), 1024
    starts = np.float32([1, 1, -1.5, 2**-14, 2**-14, -(2**-20), 2**-24, 0])
    gaps = np.maximum(abs(starts), float(info.smallest_normal)) * float(info.eps)
    gaps = np.maximum(gaps, 2.0**-31) / np.float32([1, 1, 1.5, 1, 1, 1, 1, 1])
    step = gaps * np.float32([1, -1, 1, 1, -1, 1, -1.5, -1]) / steps
    params, grads = (np.repeat(x[:, None], 4096, axis=1) for x in (starts.astype(dtype), step))
    found = reference.f64(masters(repeat(adder("split8", dither=False), params, grads, steps)))
    np.testing.assert_allclose(found.mean(axis=1) - starts, steps * step, rtol=0.04)
    assert (found.std(axis=1)[:6] < 0.1 * gaps[:6]).all()  # With no residual, a whole gap.


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_split8_keeps_8_more_bits_in_the_documented_format(dtype):
    weights = random_tree(0, F32, {"x": (N,)})["x"] * 2.0 ** -(np.arange(N) % 20)
    weights = weights[abs(weights) > 2.0**-25]
    params = weights.astype(dtype)
    params, state = ol.set_master_params(adder("split8").init(params), params, weights)
    size, residual = abs(reference.f64(params)), reference.f64(state.residual)
    inner = np.where(residual < 0, 0.9999 * size, size)  # On the master's side.
    info = jnp.finfo(dtype)
    gap = float(info.eps) * np.maximum(2 ** np.floor(np.log2(inner)), float(info.smallest_normal))
    wanted = np.sign(reference.f64(params)) * (size + residual * gap / 256)
    np.testing.assert_array_equal(masters((params, state)), wanted)
    assert (abs(wanted - reference.f64(weights)) <= gap / 512 + 2.0**-38 * (dtype == F16)).all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_representable_values_inf_and_nan_are_left_alone(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    values = values[~((abs(values) > 0) & (abs(values) < 2.0**-126))]  # XLA flushes these.
    after, _ = run(adder(), jnp.zeros(values.shape, dtype), [values])
    np.testing.assert_array_equal(np.asarray(after).astype(np.float32), values)


def test_bits_are_unrelated_across_leaves_buffers_steps_keys_and_positions():
    """Every store lies halfway between two bf16 values, so it shows one random bit."""
    halfway, coins = 1 + 2.0**-8, []
    ones = {name: jnp.ones(N, BF16) for name in "ab"}
    for key, count in ((0, 0), (0, 1), (1, 0), (jax.random.key(2), 0)):
        tx = adder(key=key)
        state = tx.init(ones)._replace(rounding_step=jnp.int32(count))
        coins += run(tx, ones, [optax.tree.full_like(ones, halfway - 1, F32)], state)[0].values()
        tx = ol.scale_by_adam(0.0, 0.0, moment_dtype=BF16, key=key)
        state = tx.init(optax.tree.cast(ones, F32))._replace(count=jnp.int32(count))
        coins += tx.update(optax.tree.full_like(ones, halfway, F32), state)[1].mu.values()
        coins += tx.update(optax.tree.full_like(ones, halfway**0.5, F32), state)[1].nu.values()
    coins += [np.roll(coins[0], shift) for shift in (1, 2, 64)]
    correlations = np.corrcoef(reference.f64(coins)) - np.eye(len(coins))
    assert np.abs(correlations).max() < 4.5 / N**0.5


def draws(shape, positions):
    """The bits at these positions, by step. No others are computed, so the leaf may be huge."""

    def indices(dtype, shape, axis):
        return jnp.asarray(np.array(positions)[:, axis].astype(dtype))

    seeds = step_seed(0, jnp.arange(5000))
    with mock.patch("jax.lax.broadcasted_iota", indices):
        return np.asarray(random_bits(seeds[:, None], shape))


@pytest.mark.parametrize(
    ("shape", "positions"),
    [
        ((4096, 4096), [(0, 0), (0, 1), (2048, 0), (4095, 4095)]),
        ((32, 4096, 4096), [(0, 0, 0), (16, 0, 0), (31, 4095, 4095)]),
        ((256, 4096, 4096), [(0, 0, 0), (1, 0, 0), (255, 4095, 4095)]),
        ((4, 256, 4096, 4096), [(0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (1, 1, 0, 0)]),
        ((2**20, 2**13), [(0, 0), (2**19, 0), (0, 1)]),
        ((2**33 + 5,), [(0,), (1,), (2**32,), (2**33,)]),
    ],
    ids=lambda x: str(x) if isinstance(x, tuple) else "",
)
def test_every_position_gets_fresh_uniform_bits_of_its_own_at_every_step(shape, positions):
    bits = draws(shape, positions)
    assert [len(set(column)) for column in bits.T] == [5000] * len(positions)
    coins = (bits[..., None] >> np.arange(32) & 1).reshape(5000, -1)  # Each bit of each position.
    assert abs(coins.mean(axis=0) - 0.5).max() < 4.5 * 0.5 / 5000**0.5
    pairs = np.corrcoef(np.hstack([coins[1:], coins[:-1]]).T)  # Also with the step before.
    assert abs(pairs - np.eye(len(pairs))).max() < 5.5 / 5000**0.5


def test_every_spelling_of_a_key_gives_the_same_bits():
    params, grads = random_tree(0, BF16), gradients(1)
    keys = 7, np.int32(7), jnp.array(7), jax.random.key(7), jax.random.PRNGKey(7)
    first, *others = (run(adder(key=key), params, grads) for key in keys)
    assert_same_bits(others, [first] * 4)


def test_bf16_nu_does_not_stall():
    ones = jnp.ones(4096, BF16)
    _, state = repeat(ol.lamb(0.0, moment_dtype=BF16), ones, ones, 3000)
    assert reference.f64(optax.tree.get(state, "nu")).mean() == pytest.approx(0.9503, rel=0.01)


def test_a_bf16_trace_does_not_stall():
    tx = ol.momentum_sgd(0.0, 0.99, lr_in_momentum=False, momentum_dtype=BF16)
    _, state = repeat(tx, jnp.ones(4096, BF16), jnp.ones(4096, BF16), 1500)
    assert reference.f64(optax.tree.get(state, "trace")).mean() == pytest.approx(100, rel=0.01)


def test_the_four_byte_mode_keeps_learning():
    ones = jnp.ones(4096, BF16)
    params, _ = repeat(
        ol.lamb(1e-3, master_weights="stochastic", moment_dtype=BF16), ones, ones, 100
    )
    assert reference.f64(params).mean() == pytest.approx(0.90479, rel=1e-3)


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (ol.lamb, {"master_weights": "stochastic"}),
        (ol.lamb, {"moment_dtype": BF16}),
        (ol.adamw, {"moment_dtype": "packed2"}),
        (ol.adamw, {"master_weights": "split8"}),
        (ol.momentum_sgd, {"master_weights": "stochastic"}),
        (ol.momentum_sgd, {"momentum_dtype": BF16}),
    ],
)
def test_the_whole_key_reaches_every_rounding(factory, options):
    params, grads = (random_tree(i, BF16, {"x": (256,)}) for i in (0, 1))
    results = [
        masters(run(factory(0.01, key=key, **options), params, [grads]))["x"] for key in (0, 2**32)
    ]
    assert np.not_equal(*results).mean() > 0.1
