"""LAMB on two-byte moments while gradients fall and rise."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import repeat, stepper
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec
from reference import f64

CHANGE, STEPS, WINDOW = 1000, 7000, 100
FACTORS = np.float32([1, 1e-1, 1e-2, 1e-3, 1e3])  # Of each layer's gradients, from `CHANGE` on.
SIZES = np.float32([3e-2, 40, 1, 7e2, 2e-3])  # Of each layer's gradients before that.


class CoarseRatios(BufferCodec):
    """The control, which lacks the range of `"packed2"`, as the first packed format did.

    It rounds `mu / sqrt(nu)` without bias to multiples of 2**-7, and its floor in the norm is a
    sixteenth of that. `nu` stays exact.
    """

    option, stored_dtype, is_random = "coarse", np.dtype(np.float32), True

    def encode(self, values, noise_sources):
        (mu, nu), noise = values, noise_sources[0].draw(values[0].shape) / np.float32(2**32)
        unit = jnp.sqrt(nu) * 2**-7
        return jnp.sign(mu) * jnp.floor(abs(mu) / unit + noise) * unit, nu

    def decode(self, stored, for_norm=False):
        mu, nu = stored
        return jnp.where(for_norm & (mu == 0), jnp.sqrt(nu) * 2**-11, mu), nu


@pytest.fixture(autouse=True)
def control_codec():
    with mock.patch.dict(registry.BUFFER_CODECS, coarse=CoarseRatios()):
        yield


def shares_along_float32(shape, layer_axes, moment_dtype="packed2"):
    """For each window and factor, the step's part along float32's, and the error of its length.

    The leaf has one row for each factor. Elements of a row differ thirtyfold in size.
    """
    params = jnp.ones((len(FACTORS), *shape))
    txs = [
        ol.lamb(1.0, eps=1e-12, layer_axes=layer_axes, moment_dtype=x) for x in (None, moment_dtype)
    ]
    spread, means = jax.random.uniform(jax.random.key(STEPS), (2, *params.shape), minval=-1)

    def step(states, t):
        sizes = SIZES * jnp.where(t < CHANGE, 1, FACTORS)
        noisy = 0.1 * means + jax.random.normal(jax.random.key(t), params.shape)
        grads = (sizes * (30 ** (spread / 2) * noisy).T).T
        results = [tx.update(grads, x, params) for tx, x in zip(txs, states, strict=True)]
        steps, states = zip(*results, strict=True)
        products = jnp.stack([steps[0] * steps[0], steps[0] * steps[1], steps[1] * steps[1]])
        return states, products.reshape(3, len(FACTORS), -1).sum(-1)

    _, products = jax.lax.scan(step, tuple(tx.init(params) for tx in txs), jnp.arange(STEPS))
    full, along, own = f64(products).reshape(-1, WINDOW, 3, len(FACTORS)).sum(1).swapaxes(0, 1)
    return along / full, abs(np.sqrt(own / full) - 1)


# Measured with the keys 0 to 15, as the mean and the standard deviation. Each limit below lies
# about three standard deviations or more beyond its mean.
#
#                   steady           changed          at first         length
# scanned layers    0.9763 ± 0.0003  0.9423 ± 0.0031  0.8859 ± 0.0128  0.0006 ± 0.0001
# layers of 8       0.9807 ± 0.0003  0.9569 ± 0.0021  0.9249 ± 0.0027  0.0008 ± 0.0002
# scalars           0.9298 ± 0.0007  0.8777 ± 0.0013  0.8849 ± 0.0054  0.0180 ± 0.0007
@pytest.mark.parametrize(
    ("shape", "layer_axes", "steady", "changed", "at_first", "length"),
    [
        pytest.param((1024,), 0, 0.97, 0.9, 0.84, 0.002, id="scanned layers"),
        pytest.param((128, 8), (0, 1), 0.97, 0.9, 0.9, 0.002, id="layers of 8 elements"),
        # A scalar's step is only a sign, so noise in a `mu` near zero turns the whole step round,
        # and a `mu` that rounds to zero takes none.
        pytest.param((1024,), (0, 1), 0.92, 0.87, 0.87, 0.02, id="scalars"),
    ],
)
def test_lambs_step_follows_float32s(shape, layer_axes, steady, changed, at_first, length):
    found, errors_of_length = shares_along_float32(shape, layer_axes)
    # After a 1000-fold fall, `mu` only decays for 66 steps, and gathers the noise of all their
    # roundings. So that window has a limit of its own.
    first_after_deepest_fall = CHANGE // WINDOW, FACTORS.argmin()
    assert found[first_after_deepest_fall] >= at_first
    found[first_after_deepest_fall] = 1
    assert found[:, 0].min() >= steady and found.min() >= changed, found.min(axis=0)
    assert errors_of_length.max() < length
    control, _ = shares_along_float32(shape, layer_axes, "coarse")
    assert (control.min(axis=0)[2:4] < 0.7).all()  # After the two deepest falls.


def test_a_run_with_a_rough_start_ends_as_in_float32():
    """A small regression, whose loss is 100 times as large for the first 100 of 4,000 steps."""
    sizes = {"first": (16, 64), "last": (64, 1)}

    def network(seed):
        keys = jax.random.split(jax.random.key(seed), len(sizes))
        pairs = zip(keys, sizes.items(), strict=True)
        return {name: jax.random.normal(key, x) / x[0] ** 0.5 for key, (name, x) in pairs}

    def predict(params, x):
        return jnp.tanh(x @ params["first"]) @ params["last"]

    teacher = network(0)

    def loss(params, seed, rows=64):
        x = jax.random.normal(jax.random.key(seed), (rows, 16))
        return jnp.mean((predict(params, x) - predict(teacher, x)) ** 2)

    def final_loss(moment_dtype, seed):
        tx = ol.lamb(optax.cosine_decay_schedule(1e-2, 4000), moment_dtype=moment_dtype)

        def step(carry, t):
            grads = jax.grad(lambda p: jnp.where(t < 100, 100, 1) * loss(p, t + 9))(carry[0])
            return stepper(tx)(*carry, grads), None

        start = network(seed)
        (params, _), _ = jax.lax.scan(step, (start, tx.init(start)), jnp.arange(4000))
        return loss(params, 2, rows=4096)

    wanted, found, control = (
        jax.vmap(lambda seed, x=x: final_loss(x, seed))(jnp.arange(1, 7))
        for x in (None, "packed2", "coarse")
    )
    assert found.mean() < wanted.mean() + wanted.std()  # Within the scatter between seeds.
    assert control.mean() > 4 * wanted.mean()


def test_an_idle_leaf_keeps_its_decay():
    def end(moment_dtype):
        tx = ol.lamb(1e-3, weight_decay=0.01, moment_dtype=moment_dtype)
        weights = jnp.full(1024, 0.02)
        weights, state = stepper(tx)(weights, tx.init(weights), jnp.full(1024, 1e-3))
        return f64(repeat(tx._replace(init=lambda _: state), weights, 0 * weights, 1299)[0])

    wanted = 0.02 * 0.999**1300  # Each step shrinks the weight by the rate, whatever its direction.
    # The floor in the norm shortens the steps a little. Over 32 keys, the weights end at
    # 1.0115 ± 0.0008 times `wanted`, so the limit is that mean and four standard deviations.
    assert end("packed2").mean() == pytest.approx(wanted, rel=0.015)
    assert end("coarse").mean() > 2 * wanted
