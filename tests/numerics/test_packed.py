"""Both moments in 16 bits."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies

import optax_lamb as ol
from helpers import BF16, F32, assert_same_bits, run
from reference import f64

FULL = ol.scale_by_adam(eps=1e-15)


@pytest.fixture
def packed():
    return ol.scale_by_adam(eps=1e-15, moment_dtype="packed2")


def converted(state, tx):
    return ol.convert_state(state, jnp.zeros(state[1].shape), tx)[1]


@pytest.mark.parametrize("option", ["packed", "packed2"])
def test_every_word_means_what_the_manual_says(option, packed):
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
    if option == "packed2":
        assert_same_bits(converted(full, packed), state)
    else:
        assert np.isnan(converted(state._replace(moments=jnp.uint16([0xFFFF])), FULL).mu)
        with pytest.raises(ValueError, match="only opens saved states"):
            converted(full, ol.scale_by_adam(moment_dtype="packed"))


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


@functools.cache
def normal_noise():
    """For each of 7,000 steps. Drawing it within a loop would take longer than the steps."""
    return jax.vmap(lambda t: jax.random.normal(jax.random.key(t), 1024))(jnp.arange(7000))


@jax.jit
def share_of_mean_step(noise, b1, b2, period, spread, size, fall):
    """Over steps 2,000 to 7,000. Each element has a gradient once in `period` steps."""
    txs = [ol.scale_by_adam(b1, b2, 1e-15, moment_dtype=x) for x in (None, "packed2")]
    places = jnp.arange(1024)

    def step(states, t):
        noisy = 1 + spread * noise[t]
        grads = noisy * size * 2 ** (places / 1024) * ((t + places) % period == 0)
        grads /= jnp.where(t < 2000, 1, fall)
        steps, states = zip(
            *(tx.update(grads, x) for tx, x in zip(txs, states, strict=True)), strict=True
        )
        return states, jnp.stack(steps).mean(axis=1)

    start = tuple(tx.init(jnp.zeros(places.shape)) for tx in txs)
    wanted, found = jax.lax.scan(step, start, jnp.arange(7000))[1][2000:].mean(axis=0)
    return found / wanted


def is_served(b1, b2):
    try:
        return bool(ol.scale_by_adam(b1, b2, moment_dtype="packed2"))
    except ValueError:
        return False


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    b1=strategies.floats(0.8, 0.99),
    b2=strategies.floats(1, 3).map(lambda digits: 1 - 10**-digits),
    period=strategies.just(1) | strategies.integers(10, 300),
    spread=strategies.sampled_from([0.0, 2.0]),
    digits=strategies.floats(-8, 3),
)
@hypothesis.example(b1=0.9, b2=0.95, period=100, spread=0.0, digits=0.0)
@hypothesis.example(b1=0.99, b2=0.999, period=100, spread=0.0, digits=0.0)
@hypothesis.example(b1=0.9, b2=0.999, period=300, spread=2.0, digits=0.0)
@hypothesis.example(b1=0.9, b2=0.999, period=89, spread=0.0, digits=0.0)
@hypothesis.example(b1=0.9, b2=0.999, period=128, spread=0.0, digits=0.0)
@hypothesis.example(b1=0.9, b2=0.999, period=256, spread=0.0, digits=0.0)
def test_the_mean_step_has_no_bias_at_any_betas_sparsity_and_scale(b1, b2, period, spread, digits):
    hypothesis.assume(is_served(b1, b2))
    share = share_of_mean_step(normal_noise(), b1, b2, period, spread, 10**digits, 1)
    assert float(share) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.999), (0.9, 0.95)], ids=str)
def test_nor_much_in_the_5000_steps_after_gradients_fall(betas):
    share = share_of_mean_step(normal_noise(), *betas, 1, 2.0, 1.0, 30)
    assert share == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("factory", [ol.adamw, ol.lamb])
def test_rare_and_frequent_rows_of_an_embedding_move_as_in_float32(factory):
    chances = 1 / np.arange(1, 257, dtype="f")[:, None]  # Zipf's law.
    params = jnp.ones((256, 64))

    def moves(moment_dtype):
        tx = factory(1.0, b2=0.95, weight_decay=0.0, moment_dtype=moment_dtype)

        def step(carry, t):
            seen, noise = jax.random.uniform(jax.random.key(t), (2, *params.shape))
            updates, state = tx.update((seen[:, :1] < chances) * noise, carry[1], params)
            return (carry[0] + updates, state), None

        total = jax.lax.scan(step, (0 * params, tx.init(params)), jnp.arange(2000))[0][0]
        return np.add.reduceat(f64(total).sum(axis=1), [0, 4, 16, 64])

    np.testing.assert_allclose(moves("packed2"), moves(None), rtol=0.03)


@pytest.mark.parametrize("options", [{}, {"eps": 0.0, "nesterov": True}], ids=str)
def test_outside_its_range_no_step_is_nan_or_huge(options):
    sizes = np.float32([0, 1e-38, 1e-25, 1e-14, 1e7, 1e15, 3e38, -3e38])[:, None] * np.ones(64, "f")
    tx = ol.adamw(1.0, weight_decay=0.0, moment_dtype="packed2", **options)

    def step(state, t):
        updates, state = tx.update(jnp.where(t // 500 % 2, sizes * 1e-9, sizes), state, 0 * sizes)
        return state, updates

    steps = f64(jax.lax.scan(step, tx.init(sizes), jnp.arange(2000))[1])
    assert abs(steps).max() < 4  # Float32 Adam's bound is 7.3.
    assert not steps[:, 0].any()
    np.testing.assert_allclose(steps[:500, 4:].mean(axis=(0, 2)), [-1, -1, -1, 1], rtol=0.05)


def test_converted_moments_above_the_range_keep_their_ratio(packed):
    state = optax.ScaleByAdamState(jnp.int32(9), jnp.array([5e11, 1]), jnp.array([1e24, jnp.inf]))
    _, mu, nu = converted(converted(state, packed), FULL)
    nearest_to_half = 0.5 - 6 * 2**-15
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
def test_options_that_it_cannot_serve_are_refused(options):
    with pytest.raises(ValueError, match=rf"`{next(iter(options))}=.*moment_dtype=jnp.bfloat16"):
        ol.lamb(0.1, moment_dtype="packed2", **options)


@pytest.mark.parametrize(
    "betas", [(0.9, 0.95), (0.95, 0.95), (0.95, 0.999), (0.99, 0.9999), (0, 0)]
)
def test_other_betas_are_served(betas):
    tx, ones = ol.scale_by_adam(*betas, moment_dtype="packed2"), jnp.ones(4096)
    assert f64(run(tx, 0 * ones, [ones] * 50)[0]).mean() == pytest.approx(50, rel=0.02)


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


def test_lamb_gives_no_element_a_huge_step_when_most_ratios_round_to_zero():
    """Its step has a fixed norm. Rows: gradients that stop, fall a millionfold, or are tiny."""
    params = jnp.ones((4, 2**14))

    def largest_steps_and_last_ratios(key):
        tx = ol.lamb(1.0, layer_axes=0, moment_dtype="packed2", key=key)

        def step(state, t):
            sizes = jnp.where(t < 10, jnp.array([1, 1, 3e-18, 0]), jnp.array([0, 1e-6, 3e-18, 0]))
            updates, state = tx.update(sizes[:, None] * params, state, params)
            return state, abs(updates).max(axis=1)

        state, largest = jax.lax.scan(step, tx.init(params), jnp.arange(300))
        return largest.max(axis=0), ol.trust_ratios(state, params)

    largest, ratios = jax.lax.map(largest_steps_and_last_ratios, jnp.arange(8))
    # One element alone would take 128. Over 32 keys, the largest step is 27.8 ± 5.4, with a long
    # upper tail. So the limit is on the mean of eight, and lies four standard errors above that.
    assert largest.max(axis=1).mean() < 27.8 + 4 * 5.4 / 8**0.5
    assert (largest[:, 3] == 0).all() and (ratios[:, 3] == 1).all()
