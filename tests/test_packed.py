"""Both moments in 16 bits, in either layout."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import BF16, F32, assert_same_bits, run
from reference import f64

FULL = ol.scale_by_adam(eps=1e-15)


@pytest.fixture(params=["packed", "packed2"])
def option(request):
    return request.param


@pytest.fixture
def packed(option):
    return ol.scale_by_adam(eps=1e-15, moment_dtype=option)


def converted(state, tx):
    return ol.convert_state(state, jnp.zeros(state[1].shape), tx)[1]


def test_every_word_means_what_the_manual_says_and_survives_a_conversion(option, packed):
    words = np.arange(2**16)
    words = words[words % 512 < 511]
    sign, code = 1 - 2 * (words >> 15), words >> 9 & 63
    scale = (8 + words % 8) * 2.0 ** (words % 512 // 8 - 46)
    if option == "packed":
        ratio = np.where(code < 8, code / 128, (8 + code % 8) * 2.0 ** (code // 8 - 8))
        state = ol.PackedAdamState(jnp.int32(5), jnp.asarray(words, jnp.uint16))
    else:
        ratio = ((4 + (code + 2) % 4) * 2.0 ** ((code + 2) // 4) - 6) * 2.0**-15
        state = ol.Packed2AdamState(jnp.int32(5), jnp.asarray(words.astype(np.int16)))
    full = converted(state, FULL)
    np.testing.assert_array_equal([full.mu, full.nu], [sign * ratio * scale, scale**2])
    assert_same_bits(converted(full, packed), state)


def test_mu_is_rounded_without_bias(packed):
    grads = np.float32([3e-9, -0.7, 512])[:, None] * np.ones(2**16, "f")
    state = optax.ScaleByAdamState(
        jnp.int32(9), 0 * grads, np.float32([[1], [40], [9000]]) * grads**2
    )
    state = converted(state, packed)
    mu = f64(converted(packed.update(grads, state)[1], FULL).mu) / (0.1 * grads)
    assert (abs(mu.mean(axis=1) - 1) < 4 * mu.std(axis=1) / 2**8).all()
    assert (mu.std(axis=1) > 0.01).all()


def test_the_mean_step_is_that_of_float32_over_6000_noisy_steps(packed):
    """Rows: steady, falling thirtyfold, and sparse. Columns: gradients from 1e-9 to 1e3."""
    scales = np.repeat(np.logspace(-9, 3, 4, dtype="f"), 1024) * np.tile(np.linspace(1, 2, 1024), 4)

    def step(states, t):
        noise, chance = jax.random.uniform(jax.random.key(t), (2, len(scales)))
        grad = scales * (0.5 - jnp.log(1 - noise) * jnp.sign(chance - 0.5))
        grads = jnp.stack(
            [grad, grad / jnp.where(t < 1000, 1, 30), grad * (chance * 1e3 % 1 < 0.02)]
        )
        results = [tx.update(grads, x) for tx, x in zip((FULL, packed, FULL), states, strict=True)]
        (steps, states) = zip(*results, strict=True)
        nearest = converted(converted(states[2], packed), FULL)
        steps = jnp.stack(steps).reshape(3, 3, 4, -1)
        return (*states[:2], nearest), jnp.stack([steps.mean(-1), abs(steps).mean(-1)], axis=1)

    start = tuple(tx.init(jnp.zeros((3, len(scales)))) for tx in (FULL, packed, FULL))
    means = f64(jax.lax.scan(step, start, jnp.arange(6000))[1])
    for window in (means, means[1000:], means[1000:2000], means[-1000:]):
        wanted, found, nearest = window.mean(axis=0)
        np.testing.assert_allclose(found, wanted, rtol=0.05)
        assert abs(nearest / wanted - 1).max() > 0.3


@pytest.mark.parametrize("options", [{}, {"eps": 0.0, "nesterov": True}], ids=str)
def test_outside_its_range_no_step_is_nan_or_huge(options, option):
    sizes = np.float32([0, 1e-38, 1e-25, 1e-14, 1e7, 1e15, 3e38, -3e38])[:, None] * np.ones(64, "f")
    tx = ol.adamw(1.0, weight_decay=0.0, moment_dtype=option, **options)

    def step(state, t):
        updates, state = tx.update(jnp.where(t // 500 % 2, sizes * 1e-9, sizes), state, 0 * sizes)
        return state, updates

    steps = f64(jax.lax.scan(step, tx.init(sizes), jnp.arange(2000))[1])
    assert abs(steps).max() < 4  # Float32 Adam's bound is 7.3.
    assert not steps[:, 0].any()
    np.testing.assert_allclose(steps[:500, 4:].mean(axis=(0, 2)), [-1, -1, -1, 1], rtol=0.05)


def test_converted_moments_above_the_range_keep_their_ratio(option, packed):
    state = optax.ScaleByAdamState(jnp.int32(9), jnp.array([5e11, 1]), jnp.array([1e24, jnp.inf]))
    _, mu, nu = converted(converted(state, packed), FULL)
    nearest_to_half = 0.5 if option == "packed" else 0.5 - 6 * 2**-15
    # NumPy divides, because a GPU's division is not exact.
    np.testing.assert_array_equal(f64(mu) / np.sqrt(f64(nu)), [nearest_to_half, 0])


def test_a_gradient_that_is_not_finite_shows_as_it_does_in_float32(packed):
    grads = [jnp.array([jnp.nan, jnp.inf, -jnp.inf, 1]), jnp.ones(4)]
    for tx in (FULL, packed):
        assert np.isnan(run(tx, jnp.ones(4), grads)[0]).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    "options",
    [{"b1": 0.0}, {"b2": 0.9999}, {"b2": 0.8}, {"b2": 0}, {"b1": 0.995}, {"grad_averaging": False}],
    ids=str,
)
def test_options_that_it_cannot_serve_are_refused(options, option):
    with pytest.raises(ValueError, match=rf"`{next(iter(options))}=.*moment_dtype=jnp.bfloat16"):
        ol.lamb(0.1, moment_dtype=option, **options)


@pytest.mark.parametrize(
    "betas", [(0.9, 0.95), (0.95, 0.95), (0.95, 0.999), (0.99, 0.9999), (0, 0)]
)
def test_other_betas_are_served(betas, option):
    tx, ones = ol.scale_by_adam(*betas, moment_dtype=option), jnp.ones(4096)
    bias = {"packed": 0.02, "packed2": 0.03}[option]  # Even noise has most with constant gradients.
    assert f64(run(tx, 0 * ones, [ones] * 50)[0]).mean() == pytest.approx(50, rel=bias)


def test_a_complex_leaf_and_a_derivative_of_the_moments_are_refused(packed):
    with pytest.raises(TypeError, match="Leaf 'z' is complex"):
        packed.init({"z": jnp.ones(2, jnp.complex64)})
    with pytest.raises(TypeError, match="have no derivative"):
        jax.grad(lambda g: packed.update(g, packed.init(g))[0])(1.0)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_state_of_another_kind_is_refused(dtype):
    params = jnp.ones(2, dtype)
    kinds = {None: "ScaleByAdamState", "packed": "PackedAdamState", "packed2": "Packed2AdamState"}
    for old, new in itertools.permutations(kinds, 2):
        state = ol.adamw(0.1, moment_dtype=old).init(params)
        with pytest.raises(TypeError, match=f"{kinds[old]} where a {kinds[new]} belongs"):
            ol.adamw(0.1, moment_dtype=new).update(params, state, params)


def test_lamb_gives_no_element_a_huge_step_when_most_ratios_round_to_zero(option):
    """Its step has a fixed norm. Rows: gradients that stop, fall a millionfold, or are tiny."""
    tx, params = ol.lamb(1.0, layer_axes=0, moment_dtype=option), jnp.ones((4, 2**14))

    def step(state, t):
        sizes = jnp.where(t < 10, jnp.array([1, 1, 3e-18, 0]), jnp.array([0, 1e-6, 3e-18, 0]))
        updates, state = tx.update(sizes[:, None] * params, state, params)
        return state, abs(updates).max(axis=1)

    state, largest = jax.lax.scan(step, tx.init(params), jnp.arange(300))
    assert (largest.max(axis=0) < 20).all()  # One element alone would take 128.
    assert (largest[:, 3].max(), ol.trust_ratios(state, params)[3]) == (0, 1)
