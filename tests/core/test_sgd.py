import jax
import numpy as np
import optax
import pytest

import optax_lamb as ol
import reference
from helpers import (
    F16,
    assert_close,
    assert_same_bits,
    gradients,
    random_tree,
    run,
)


def test_rate_outside_the_trace_equals_optax_sgd():
    params, grads, rate = random_tree(0), gradients(5), optax.linear_schedule(0.1, 0.0, 5)
    ours, _ = run(ol.momentum_sgd(rate, 0.9, True, lr_in_momentum=False), params, grads)
    assert_close(ours, run(optax.sgd(rate, 0.9, True), params, grads)[0])


@pytest.mark.parametrize("size", [1, 3, 200_001])
@pytest.mark.parametrize("nesterov", [False, True])
def test_all_fp16_arithmetic_matches_bit_for_bit(size, nesterov):
    rng = np.random.default_rng(size)
    scales = 2.0 ** rng.integers(-20, 4, (3, size))
    w, g, b = (scales * rng.standard_normal((3, size))).astype(np.float16)
    wanted = reference.caffe2_fp16(w, g, b, 0.07, 0.9, 0.03, nesterov)
    options = {"momentum": 0.9, "weight_decay": 0.03, "nesterov": nesterov, "fp32_update": False}
    update = jax.jit(lambda *arrays: ol.ops.momentum_sgd_update(*arrays, 0.07, **options))
    np.testing.assert_array_equal(update(w, g, b), wanted)

    tx = ol.momentum_sgd(0.07, master_weights=None, **options)
    after, state = run(tx, w, [g], tx.init(w)._replace(trace=b))
    np.testing.assert_array_equal((state.trace, after), wanted[1:])


def test_a_multiply_add_is_rounded_once():
    """`rate * g` is just below half a step of the trace, by less than float32 resolves there."""
    rate, g, trace = 1 + 2.0**-10, np.float16([(1 - 2.0**-10) * 2.0**-1]), np.float16([2050])
    _, found, _ = ol.ops.momentum_sgd_update(g, g, trace, rate, momentum=0.5, fp32_update=False)
    assert float(found[0]) == 1025  # Rounding twice gives 1026.


def test_without_a_master_the_weight_takes_the_unrounded_step():
    w, g, trace = np.float16([1]), np.float16([1]), np.float16([0])
    rate = 2.0**-12 * (1 + 2.0**-11)  # Just over half a step below 1; as float16, exactly half.
    step, _, after = ol.ops.momentum_sgd_update(w, g, trace, rate)
    assert (float(step[0]), float(after[0])) == (2.0**-12, 1 - 2.0**-11)
    tx = ol.momentum_sgd(rate, master_weights=None, momentum_dtype=F16)
    assert_same_bits(run(tx, w, [g])[0], after)
