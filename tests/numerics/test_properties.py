"""Properties over generated options, shapes and values.

Numbers are arguments of a compiled step, so that only a new structure costs a compilation.
"""

import functools

import jax
import numpy as np
import optax
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import optax_lamb as ol
import reference
from helpers import BF16, F16, F32, assert_close, masters, stepper
from reference import f64

seeds = st.integers(0, 999)
dtypes = st.sampled_from([F32, BF16, F16])


def numbers(low, high):
    return st.floats(low, high, allow_subnormal=False).map(lambda x: float(np.float32(x)))


def powers(low, high):
    return st.floats(low, high).map(lambda x: float(np.float32(10.0**x)))


def scanned(tx, params, grads):
    def step(carry, grad):
        return stepper(tx)(*carry, grad), None

    return jax.lax.scan(step, (params, tx.init(params)), grads)[0]


# A leaf's dtype, whether it is decayed, and whether it adapts.
LEAVES = {"a": (BF16, True, True), "b": (F32, False, True), "c": (F16, True, False)}
MASK, TRUST_MASK = ({name: row[i] for name, row in LEAVES.items()} for i in (1, 2))
SWITCHES = ("bias_correction", "grad_averaging", "decoupled_decay", "always_adapt")
bounds = st.tuples(st.just(0.0) | powers(-2, 1), st.just(np.inf) | powers(-2, 1)).map(sorted)


@functools.partial(jax.jit, static_argnums=0)
def lamb_masters(switches, options, params, grads):
    switches = dict(zip(SWITCHES, switches, strict=True))
    tx = ol.lamb(mask=MASK, trust_mask=TRUST_MASK, **switches, **options)
    return masters(scanned(tx, params, grads))


@settings(max_examples=400)
@given(
    switches=st.tuples(*[st.booleans()] * 4),
    options=st.fixed_dictionaries(
        {
            "learning_rate": powers(-3, -1),
            "b1": numbers(0, 0.95),
            "b2": numbers(0.5, 0.95),
            "eps": powers(-8, 0),
            "eps_root": st.just(0.0) | powers(-8, 0),
            "weight_decay": st.just(0.0) | powers(-3, 0),
            "weight_norm_bounds": bounds,
            "ratio_bounds": bounds,
        }
    ),
    scales=st.tuples(st.just(0.0) | powers(-2, 2), st.just(0.0) | powers(-2, 2)),
    seed=seeds,
)
def test_lamb_follows_the_rule_with_any_options(switches, options, scales, seed):
    rng = np.random.default_rng(seed)
    params, grads = (
        {k: (scale * rng.standard_normal(shape)).astype(row[0]) for k, row in LEAVES.items()}
        for scale, shape in zip(scales, [(35,), (4, 35)], strict=True)
    )
    found = lamb_masters(switches, options, params, grads)
    for name, (_, decays, adapts) in LEAVES.items():
        own = options | dict(zip(SWITCHES, switches, strict=True))
        own |= {} if decays else {"weight_decay": 0.0}
        own |= {} if adapts else {"ratio_bounds": (1, 1)}
        assert_close(found[name], reference.lamb(params[name], grads[name], **own)[0], 5e-6)


# On both sides of each length at which the sums change their method.
LENGTHS = [1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 65, 128, 255, 256, 257, 1031, 8192, 8193]


@st.composite
def leaves(draw):
    """A shape of up to 200,000 elements, its layer axes and a dtype."""
    shape = []
    for _ in range(draw(st.sampled_from([2, 3, 1, 4, 0]))):
        fits = [n for n in LENGTHS if n * np.prod(shape) <= 200_000]
        shape.append(draw(st.sampled_from(fits[::-1])))
    shape = tuple(draw(st.permutations(shape)))
    axes = tuple(a for a, n in enumerate(shape) if n < 9 and draw(st.booleans()))
    return shape, axes, draw(dtypes)


# Shrinking a failure would compile for minutes.
@settings(
    max_examples=7,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(tree=st.lists(leaves(), min_size=3, max_size=3), seed=seeds)
def test_each_layer_of_any_shape_steps_like_a_leaf_of_its_own(tree, seed, arrangement):
    tree, rng = [*tree, tree[0]], np.random.default_rng(seed)  # Twins are summed together.
    params, grads = (
        [rng.standard_normal((*steps, *shape)).astype(dtype) for shape, _, dtype in tree]
        for steps in ((), (2,))
    )
    # With mixed signs, the direction of a tiny layer can cancel, which magnifies any rounding.
    grads = [abs(g) * np.sign(w) for w, g in zip(params, grads, strict=True)]
    tx = ol.lamb(0.1, weight_decay=0.1, layer_axes=[axes for _, axes, _ in tree])

    @jax.jit
    def train(params, grads):
        params, state = scanned(tx, params, grads)
        return ol.master_params(state, params), ol.trust_ratios(state, params)

    found = jax.device_get(train(params, grads))
    for (shape, axes, _), w, g, after, ratios in zip(tree, params, grads, *found, strict=True):
        assert ratios.shape == tuple(shape[a] for a in axes)
        wanted, wanted_ratios = np.zeros(shape), np.zeros(ratios.shape)
        for layer in np.ndindex(ratios.shape):
            at = tuple(layer[axes.index(a)] if a in axes else slice(None) for a in range(w.ndim))
            steps = [x[at] for x in g]
            wanted[at], wanted_ratios[layer] = reference.lamb(w[at], steps, 0.1, weight_decay=0.1)
        assert_close(after, wanted, 5e-6)
        assert_close(ratios, wanted_ratios, 2e-5)


@functools.partial(jax.jit, static_argnums=(0, 1))
def sgd_masters(nesterov, inside, rates, momentum, decay, params, grads):
    options = {"weight_decay": decay, "mask": MASK, "lr_in_momentum": inside}
    tx = ol.momentum_sgd(lambda t: rates[t], momentum, nesterov, **options)
    return masters(scanned(tx, params, grads))


@settings(max_examples=200)
@given(
    st.booleans(),
    st.booleans(),
    arrays("f4", 4, elements=numbers(0, 0.25)),
    numbers(0, 0.99),
    numbers(0, 1),
    seeds,
)
def test_sgd_follows_the_rule_with_any_options(nesterov, inside, rates, momentum, decay, seed):
    rng = np.random.default_rng(seed)
    params, grads = (
        {k: rng.standard_normal(shape).astype(row[0]) for k, row in LEAVES.items()}
        for shape in [(35,), (4, 35)]
    )
    found = sgd_masters(nesterov, inside, rates, momentum, decay, params, grads)
    for name, w in params.items():
        options = f64(rates), momentum, nesterov, decay * MASK[name], inside
        assert_close(found[name], reference.sgd(w, grads[name], *options))


ADDER = ol.with_master_weights(optax.identity())


@jax.jit
def add(params, state, step):
    result = stepper(ADDER)(params, state, step)
    return *result, masters(result)


@settings(max_examples=300)
@given(data=st.data(), dtype=st.sampled_from([BF16, F16]), seed=seeds)
def test_a_master_takes_any_step_as_float32_would(data, dtype, seed):
    """Exactly, unless the parameter misses the nearest value. Many of these steps cancel."""
    rng, scale = np.random.default_rng(seed), data.draw(powers(-8, 2))
    params = (scale * rng.standard_normal(1024)).astype(dtype)
    master, state = params.astype(np.float32), ADDER.init(params)
    for _ in range(4):
        multiple = data.draw(st.sampled_from([0.0, -1.0, -0.5, 1.0]) | numbers(-2, 1))
        noise = data.draw(st.just(0.0) | powers(-8, 0.5)) * scale * rng.standard_normal(1024)
        step = (multiple * master + noise).astype(np.float32)
        step[abs(step) < 1e-25] = 0  # XLA flushes what is far smaller still.
        wanted = master + step
        params, state, master = jax.device_get(add(params, state, step))
        miss = np.where(params == wanted.astype(dtype), 0, abs(f64(params) - wanted))
        assert (abs(f64(master) - wanted) <= 2.0**-18 * miss).all()


@jax.jit
def clip(grads, rescale, max_abs, max_norm):
    return ol.rescale_and_clip(rescale, max_abs=max_abs, max_norm=max_norm).update(grads, ())[0]


@settings(max_examples=300)
@given(
    st.tuples(powers(-8, 34), powers(-8, 34)), powers(-3, 3), powers(-8, 38), powers(-8, 38), seeds
)
def test_clipping_follows_the_rule_at_any_magnitude(scales, rescale, max_abs, max_norm, seed):
    rng = np.random.default_rng(seed)
    grads = [
        (x * rng.standard_normal(n)).astype(np.float32)
        for x, n in zip(scales, (5, 9001), strict=True)
    ]
    limited = np.clip(rescale * f64(np.concatenate(grads)), -max_abs, max_abs)
    wanted = limited * min(1, max_norm / np.linalg.norm(limited))
    assert_close(np.concatenate(clip(grads, rescale, max_abs, max_norm)), wanted)
