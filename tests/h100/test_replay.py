"""The H100's own program for several unrolled steps, against the CPU's steps one at a time."""

import functools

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
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    dtype_for,
    gradients,
    masters,
    random_tree,
    run,
    stepper,
)
from replay import jit_for_cpu, on_h100

pytestmark = pytest.mark.usefixtures("h100")
SHAPES = {"kernel": (40, 256), "bias": (300,)}
RATE = 0.01

sgd, lamb = (functools.partial(f, RATE, weight_decay=0.01) for f in (ol.momentum_sgd, ol.lamb))
CASES = {name: (make(RATE), dtype_for(name)) for name, make in OPTIMIZERS.items()} | {
    "clipped float32": (optax.chain(ol.rescale_and_clip(max_norm=1.0), lamb()), F32),
    "fp16 split": (sgd(master_weights="split"), F16),
    "fp16 split8": (ol.adamw(RATE, master_weights="split8", moment_dtype="packed2"), F16),
    "nearest bf16 mu": (ol.adamw(RATE, mu_dtype=BF16, nesterov=True), BF16),
    "fp16 stochastic": (sgd(master_weights="stochastic", momentum_dtype=F16), F16),
    "float32 updates": (sgd(update_dtype=F32), BF16),
    "nearest bf16 trace": (sgd(master_weights=None, momentum_dtype=BF16), BF16),
    "nearest fp16 trace": (sgd(master_weights=None, momentum_dtype=F16), F16),
    "caffe2, float32 updates": (
        ol.momentum_sgd(
            RATE, weight_decay=0.5, fp32_update=False, master_weights=None, update_dtype=F32
        ),
        F16,
    ),
}


def unrolled(step):
    def steps(carry, inputs):
        return functools.reduce(lambda carry, x: step(*carry, x), inputs, carry)

    return steps


def assert_agree(found, wanted):
    """Arrays of 16 bits are equal. Wider ones may differ by the order of a sum."""

    def check(a, b):
        assert a.dtype == b.dtype
        assert_same_bits(a, b) if a.dtype.itemsize == 2 else assert_close(a, b)

    jax.tree.map(check, found, wanted)


def test_the_replay_shows_a_rounding_that_the_gpu_drops():
    def rounding_error(x):
        return x - x.astype(BF16).astype(F32)

    x = np.float32([1 + 2.0**-10])
    assert (rounding_error(x), on_h100(rounding_error, x)) == (2.0**-10, 0)


@pytest.mark.parametrize("name", CASES)
def test_optimizers(name):
    tx, dtype = CASES[name]
    has_norms = name.startswith(("lamb", "parts", "scaled", "clipped"))  # They depend on the size.
    shapes = SHAPES if has_norms else {"kernel": SHAPES["kernel"]}
    params, grads = random_tree(0, dtype, shapes), gradients(3, dtype, shapes)
    found = on_h100(unrolled(stepper(tx)), (params, tx.init(params)), grads)
    wanted = run(tx, params, grads, compiler=jit_for_cpu)

    def summary(result):
        state = jax.tree.leaves_with_path(result[1])
        return masters(result), [x for path, x in state if "residual" not in str(path)]

    if (
        "split8" in name
    ):  # The last bit of a step can decide a residual's rounding, one time in 256.
        a, b = (np.asarray(masters(x)["kernel"]) for x in (found, wanted))
        errors = abs(a - b) / np.where(a == b, 1, abs(b))  # Both may be exactly zero.
        assert np.mean(errors > 0) < 2**-8 and np.quantile(errors, 0.999) <= 2**-15
        assert_agree(summary(found)[1], summary(wanted)[1])
    else:
        assert_agree(summary(found), summary(wanted))


def two_phases(w, mu, nu, g):
    u, mu, nu = ol.ops.lamb_phase1(w, g, mu, nu, 3, weight_decay=0.1)
    return ol.ops.lamb_phase2(w, u, 2.0, 3.0, RATE), mu, nu


def one_phase(w, mu, nu, g):
    return ol.ops.lamb_update(w, g, mu, nu, 3, RATE, weight_decay=0.1)


def momentum(w, trace, total, g, **options):
    step, trace, w = ol.ops.momentum_sgd_update(w, g, trace, RATE, weight_decay=0.1, **options)
    return w, trace, total + step


@pytest.mark.parametrize(
    ("step", "dtypes"),
    [
        *((f, (half, F32, F32)) for f in (two_phases, one_phase) for half in (BF16, F16)),
        *((momentum, (half, half, F32)) for half in (BF16, F16)),
        (functools.partial(momentum, fp32_update=False, nesterov=True), (F16, F16, F32)),
    ],
)
def test_operators(step, dtypes):
    carry = [abs(random_tree(i, dtype, SHAPES)["kernel"]) for i, dtype in enumerate(dtypes)]
    grads = [g["kernel"] for g in gradients(3, dtypes[0], SHAPES)]
    assert_agree(on_h100(unrolled(step), carry, grads), unrolled(jit_for_cpu(step))(carry, grads))


@pytest.mark.filterwarnings("ignore:`with_loss_scaling` keeps no master")
def test_loss_scaling_rounds_the_half_state_of_another_optimizer():
    tx = ol.with_loss_scaling(optax.trace(0.5), initial_scale=4)

    def step(total, state, grads):
        _, state = tx.update(grads, state)
        return total + state.inner_state.trace, state

    grads = [g["bias"] for g in gradients(3, F16, SHAPES)]
    carry = jnp.zeros(300), tx.init(grads[0])
    assert_agree(on_h100(unrolled(step), carry, grads), unrolled(jit_for_cpu(step))(carry, grads))


@pytest.mark.parametrize(
    "tx",
    [sgd(momentum_dtype=F32), lamb(moment_dtype=F32)],
    ids=["trace", "moments"],
)
def test_float32_buffers_of_float64_weights(tx, x64):
    params, grads = random_tree(0, "float64", SHAPES), gradients(3, "float64", SHAPES)
    found, _ = on_h100(unrolled(stepper(tx)), (params, tx.init(params)), grads)
    assert_close(found, run(tx, params, grads, compiler=jit_for_cpu)[0], 1e-13)


@pytest.mark.parametrize(
    "tx",
    [ol.scale_by_trust_ratio(), sgd(weight_decay=0.9, fp32_update=False, master_weights=None)],
    ids=["trust ratio", "caffe2"],
)
@pytest.mark.filterwarnings("ignore:.* keeps no master")
def test_a_weight_that_was_cast_in_the_same_program_is_read_as_rounded(tx):
    def update(weight, grad):
        weight = weight.astype(F16)
        return tx.update(grad, tx.init(weight), weight)[0]

    weight, grad = np.full(300, 1 + 2.0**-11, np.float32), random_tree(0, F16, SHAPES)["bias"]
    assert_agree(on_h100(update, weight, grad), jit_for_cpu(update)(weight.astype(F16), grad))


def test_an_overflow_of_fp16_survives():
    def there_and_back(w):
        _, _, w = ol.ops.momentum_sgd_update(w, -w / w, 0 * w, 16.0)
        return w.astype(F32)

    assert on_h100(there_and_back, np.float16([65504])) == np.inf
