"""Inputs on which Optax, or a simple master-weight wrapper around it, goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F16,
    F32,
    STORAGES,
    assert_close,
    masters,
    repeat,
    run,
)


def first_update(tx, w, g):
    return tx.update(g, tx.init(w), w)[0]


def ones(dtype, value=1.0, shape=4):
    return jnp.full(shape, value, dtype)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("tx", "wanted"), [(ol.lamb(1e-3), 0.90479), (ol.momentum_sgd(1e-4), 0.9090)]
)
def test_small_steps_add_up(tx, wanted, dtype):
    params, state = repeat(tx, ones(dtype), ones(dtype), 100)
    np.testing.assert_allclose(ol.master_params(state, params), wanted, atol=1e-5)
    assert_close(params, ones(F32, wanted), 2.0**-8)


def test_nu_does_not_stall():
    _, state = repeat(ol.lamb(0.0), ones(BF16), ones(BF16), 3000)
    np.testing.assert_allclose(optax.tree.get(state, "nu"), 0.9503, atol=1e-4)


@pytest.mark.parametrize(("g", "wanted"), [(1e-3, 0.999), (300, 1.0)])
def test_fp16_gradients_are_squared_in_float32(g, wanted):
    direction = first_update(ol.scale_by_adam(eps=1e-6), ones(F32), ones(F16, g))
    np.testing.assert_allclose(direction, wanted, atol=2e-5)


@pytest.mark.parametrize(("w", "wanted"), [(0.02, -2e-4), (1.0, -0.01)])
def test_fp16_norms_do_not_overflow(w, wanted):
    w = ones(F16, w, (256, 256))
    found = masters(run(ol.lamb(0.01), w, [jnp.ones_like(w)])) - w.astype(F32)
    np.testing.assert_allclose(found, wanted, rtol=3e-4)


def test_fp16_norms_do_not_underflow():
    params, state = run(ol.lamb(0.01), ones(F16, 1e-4), [ones(F16)])
    np.testing.assert_allclose(ol.trust_ratios(state, params), 1e-4, rtol=3e-4)


def test_fp16_gradients_are_widened_before_clipping_and_rescaling():
    assert_close(
        first_update(ol.rescale_and_clip(max_norm=1.0), None, ones(F16, 300, 1)), np.ones(1)
    )
    found = first_update(ol.rescale_and_clip(2.0**-16), None, ones(F16, 1e-3))
    np.testing.assert_allclose(found, 1e-3 * 2.0**-16, rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "g", "momentum", "limit"),
    [(BF16, 1, 0.9, 10), (BF16, 1, 0.99, 100), (BF16, 1, 0.999, 1000), (F16, 1e4, 0.9, 1e5)],
)
def test_the_trace_reaches_its_limit(dtype, g, momentum, limit):
    tx = ol.momentum_sgd(0.0, momentum, lr_in_momentum=False)
    _, state = repeat(tx, ones(dtype), ones(dtype, g), 12000)
    np.testing.assert_allclose(optax.tree.get(state, "trace"), limit, rtol=1e-4)


def test_a_zero_bias_can_be_left_out_of_adaptation():
    tx = ol.lamb(1e-3, trust_mask=ol.exclude_by_name("bias"))
    params, _ = repeat(tx, {"bias": jnp.zeros(4)}, {"bias": -jnp.ones(4)}, 100)
    np.testing.assert_allclose(params["bias"], 0.1, rtol=2e-5)


def test_stacked_layers_get_their_own_ratios():
    w = jnp.array([[1.0] * 3, [100.0] * 3])
    assert_close(first_update(ol.lamb(0.01, layer_axes=0), w, jnp.ones_like(w)), -0.01 * w)


@pytest.mark.parametrize("w", [[1.0, 2.0], [0.0, 0.0]])
@pytest.mark.parametrize("g", [[0.0, 1.0], [0.0, 0.0]])
def test_derivatives_are_finite_at_zero(w, g):
    tx = optax.chain(ol.rescale_and_clip(max_norm=1.0), ol.lamb(0.1, eps_root=1e-8))
    derivatives = jax.grad(lambda w, g: first_update(tx, w, g).sum(), (0, 1))
    assert np.isfinite(jax.jit(derivatives)(jnp.array(w), jnp.array(g))).all()


def test_weights_loaded_after_init_are_kept():
    tx = ol.lamb(1e-3)
    result = run(tx, ones(BF16, 5), [ones(BF16)], tx.init(ones(BF16)))
    assert_close(masters(result), ones(F32, 4.995))


@pytest.mark.filterwarnings("ignore:.*arrived as bfloat16")
def test_inject_hyperparams_needs_float32():
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(ol.lamb)(1e-3).init(ones(BF16))
    tx = optax.inject_hyperparams(ol.lamb, hyperparam_dtype=jnp.float32)(1e-3)
    np.testing.assert_allclose(masters(repeat(tx, ones(BF16), ones(BF16), 100)), 0.90479, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "factory"),
    [
        ("learning_rate", lambda x: ol.lamb(x)),
        ("learning_rate", lambda x: ol.momentum_sgd(lambda _: x)),
        ("weight_decay", lambda x: ol.lamb(0.1, weight_decay=x)),
        ("max_norm", lambda x: ol.rescale_and_clip(max_norm=x)),
    ],
)
def test_a_hyperparameter_in_half_precision_warns(name, factory):
    with pytest.warns(UserWarning, match=f"`{name}` arrived as bfloat16.*hyperparam_dtype"):
        first_update(optax.inject_hyperparams(factory)(1e-3), ones(BF16), ones(BF16))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_infinite_weights_stay_infinite(storage, dtype):
    w, g = jnp.array([-jnp.inf, jnp.inf, 1]), jnp.array([0.0, 1.0, 1.0])
    for tx, grad in (
        (ol.lamb(0.25, master_weights=storage, dither=False), 0 * g),
        (ol.momentum_sgd(0.25, 0.0, master_weights=storage, dither=storage == "float32"), g),
    ):
        result, (wanted, _) = (run(tx, x, [grad] * 2) for x in (w.astype(dtype), w))
        np.testing.assert_array_equal(wanted[:2], w[:2])
        np.testing.assert_array_equal([result[0].astype(F32), masters(result)], [wanted] * 2)


@pytest.mark.parametrize("factory", [ol.lamb, ol.momentum_sgd])
def test_counts_stop_at_the_largest_integer(factory):
    tx, last = factory(0.1), jnp.int32(2**31 - 1)
    state = optax.tree.set(tx.init(ones(F32)), count=last)._replace(rounding_step=last)
    _, state = run(tx, ones(F32), [ones(F32)], state)
    assert (optax.tree.get(state, "count"), state.rounding_step) == (last, last)
