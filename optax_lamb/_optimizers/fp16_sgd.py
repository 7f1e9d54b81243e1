"""Momentum SGD as Caffe2's half-precision kernel computes it, with the very same roundings."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import round_nearest
from optax_lamb._base.formulas import Scalar
from optax_lamb._step.rule import Rule, Values, static
from optax_lamb._storage.masters import MasterCodec, Move


class Fp16MomentumRule(Rule):
    """For `momentum_sgd(fp32_update=False)`. The arrays are float32, but hold float16 values."""

    learning_rate: Scalar
    momentum: Scalar
    nesterov: bool = static(False)

    def new_buffers(self, x: Values) -> tuple[Array]:
        (trace,), grad = x.buffers, _to_fp16(x.grad)
        if self.weight_decay is not None:
            grad = _multiply_add(_to_fp16(self.weight_decay), x.weight, grad)
        return (_multiply_add(_to_fp16(self.learning_rate), grad, self._times_momentum(trace)),)

    def step(self, x: Values, ratio: Scalar) -> Array:
        (trace,), (old_trace,) = x.buffers, x.old_buffers
        if not self.nesterov:
            return -trace
        # Caffe2 writes Nesterov's step as `(1 + momentum) * trace - momentum * old_trace`.
        ahead = _multiply_add(_to_fp16(self.momentum), trace, trace)
        return -_to_fp16(ahead - self._times_momentum(old_trace))

    def _times_momentum(self, trace: Array) -> Array:
        return _to_fp16(_to_fp16(self.momentum) * trace)


class RoundedSteps(MasterCodec):
    """Turns the steps of that rule, which are float16 values already, into updates."""

    def update_for(self, move: Move) -> Array:
        # After a float32 update is added, XLA may drop the rounding of the sum. So in that case the
        # update must lead exactly to the rounded weight, as the base class's does.
        return move.step if move.update_dtype == move.dtype else super().update_for(move)


def require_fp16(what: str, dtype: np.dtype) -> None:
    if dtype != jnp.float16:
        raise TypeError(
            f"`fp32_update=False` works in float16, but {what} is {dtype}. Cast it to float16 or "
            "use `fp32_update=True` for it."
        )


def _to_fp16(x: Scalar) -> Array:
    return round_nearest(jnp.asarray(x), jnp.float16)


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` for float16 values, rounded once, as a fused multiply-add is.

    The product is exact in float32, but the sum may be rounded onto a float16 tie that it did not
    lie on, and would then be rounded a second time, the wrong way. A tie has an even last bit. So a
    sum that is inexact and even is moved to the next float32 towards the exact value.
    """
    product = a * b
    total = product + c
    c_part = total - product
    error = lax.stop_gradient((product - (total - c_part)) + (c - c_part))  # Knuth's two-sum.
    fixed = lax.stop_gradient(total)
    is_even = lax.bitcast_convert_type(fixed, jnp.uint32) & 1 == 0
    nudge = jnp.nextafter(fixed, jnp.copysign(jnp.inf, error)) - fixed
    return _to_fp16(jnp.where(is_even & (abs(error) > 0), total + nudge, total))
