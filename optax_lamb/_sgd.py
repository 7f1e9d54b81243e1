"""Momentum SGD, in float32 or with the very roundings of Caffe2's float16 kernel."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from optax_lamb._base import checks
from optax_lamb._base.arrays import dtype_of, round_nearest
from optax_lamb._base.formulas import Scalar, add_decay
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.randomness import Key
from optax_lamb._format import MomentumSgdState
from optax_lamb._state.options import SgdOptions
from optax_lamb._step.driver import BufferManager, MasterManager, drive
from optax_lamb._step.rule import Rule, Values, static
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import WIDE, NearestBuffers
from optax_lamb._storage.masters import MasterCodec, Move


class MomentumRule(Rule):
    """The formula in the docstring of `momentum_sgd`, line by line."""

    learning_rate: Scalar
    momentum: Scalar
    nesterov: bool = static(False)

    def push(self, x: Values) -> Array:
        return self.learning_rate * add_decay(x.grad, self.weight_decay, x.weight)

    def new_buffers(self, x: Values) -> tuple[Array]:
        (trace,) = x.buffers
        return (self.momentum * trace + self.push(x),)

    def step(self, x: Values, ratio: Scalar) -> Array:
        (trace,) = x.buffers
        return -(self.momentum * trace + self.push(x)) if self.nesterov else -trace


class RateLastMomentumRule(MomentumRule):
    """For `lr_in_momentum=False`: the learning rate multiplies the step, and not the push."""

    def push(self, x: Values) -> Array:
        return add_decay(x.grad, self.weight_decay, x.weight)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return self.learning_rate * super().step(x, ratio)


def momentum_rule(
    momentum: Scalar, nesterov: bool, lr_in_momentum: bool, fp32_update: bool
) -> Rule:
    """Checks these options and returns their rule, with no learning rate or decay filled in yet."""
    checks.beta("momentum", momentum := checks.as_scalar(momentum))
    nesterov = checks.boolean("nesterov", nesterov)
    checks.boolean("lr_in_momentum", lr_in_momentum)
    if checks.boolean("fp32_update", fp32_update):
        rule_class = MomentumRule if lr_in_momentum else RateLastMomentumRule
        return rule_class(0.0, momentum, nesterov)
    if not lr_in_momentum:
        raise ValueError("`fp32_update=False` is Caffe2's rule and needs `lr_in_momentum=True`.")
    return Fp16MomentumRule(0.0, momentum, nesterov)


def momentum_sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    lr_in_momentum: bool = True,
    fp32_update: bool = True,
    master_weights: str | None = "float32",
    momentum_dtype: DTypeLike | None = None,
    update_dtype: DTypeLike | None = None,
    key: Key = 0,
    dither: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Momentum SGD for any precision, by Caffe2's and MXNet's rule:

        push = learning_rate * (grad + weight_decay * w)
        trace = momentum * trace + push
        w = w - trace, or with `nesterov`, w - (momentum * trace + push)

    For a bfloat16 or float16 leaf, `w` is its float32 master. By default the state takes 8 bytes
    per 16-bit parameter and 4 per float32 one.

    Args:
        learning_rate: A number or a schedule.
        momentum: In [0, 1).
        nesterov: Whether to use Nesterov's step.
        weight_decay: A number or a schedule.
        mask: False where a leaf is not decayed: a tree, a prefix or a function of the parameters.
        lr_in_momentum: False multiplies the last line's step by the learning rate, and not `push`,
            as PyTorch and Optax do. The two differ only while the learning rate changes.
        fp32_update: False rounds every operation to float16, as Caffe2's kernel does by default.
            It needs float16 leaves and `master_weights=None`, and keeps a float16 trace.
        master_weights: What the state keeps of each master, beside its 16-bit parameter.
            `"float32"` takes 4 bytes and is exact. `"split"` takes 2, and `"split8"` 1.
            `"stochastic"` keeps nothing, and rounds each new weight at random, without bias. None
            keeps nothing, and rounds to nearest, which loses small steps.
        momentum_dtype: None, float32, bfloat16 or float16. A 16-bit trace is rounded
            stochastically, or to nearest with `master_weights=None`.
        update_dtype: That of the updates of 16-bit leaves: None for their own dtype, or float32.
        key: An integer or a PRNG key that seeds stochastic rounding.
        dither: True makes 16-bit parameters follow even a small move of their masters, on average.
            False rounds them to nearest. `with_master_weights` says more.

    Returns:
        A transformation whose state is a `MasterWeightsState` around a `MomentumSgdState`, or
        with `fp32_update=False` the `MomentumSgdState` alone.

    Examples:
        >>> tx = optax_lamb.momentum_sgd(0.5, momentum=0.5, nesterov=True)
        >>> params = grads = jnp.ones(1, jnp.float16)
        >>> tx.update(grads, tx.init(params), params)[0]
        Array([-0.75], dtype=float16)
    """
    checks.rate_and_decay(learning_rate, weight_decay)
    rule = momentum_rule(momentum, nesterov, lr_in_momentum, fp32_update)

    def rule_at(count: Array) -> Rule:
        rate, decay = checks.rate_and_decay_at(count, learning_rate, weight_decay)
        return rule.replace(learning_rate=rate, weight_decay=decay)

    is_scheduled = callable(learning_rate) or callable(weight_decay)
    options = SgdOptions(learning_rate, lr_in_momentum, is_scheduled)
    if fp32_update:
        codec = registry.buffer_codec_for("momentum_dtype", momentum_dtype, "trace") or WIDE
        if master_weights is None:  # Then the trace is rounded to nearest too, as in Caffe2.
            codec = codec.without_noise()
        masters = MasterManager(master_weights, update_dtype, key, dither)
        trace = BufferManager(MomentumSgdState, codec, key, options=options)
        return drive(rule_at, trace, masters, decay_mask=mask)

    if master_weights is not None:
        raise ValueError("`fp32_update=False` keeps no master. Pass `master_weights=None`.")
    checks.boolean("dither", dither)
    reason = " `fp32_update=False` works in float16."
    checks.dtype("momentum_dtype", momentum_dtype, ("float16",), reason)
    steps = RoundedSteps(checks.dtype("update_dtype", update_dtype, ("float16", "float32"), reason))
    trace = BufferManager(
        MomentumSgdState,
        NearestBuffers(jnp.dtype(jnp.float16)),
        checks.key(key),
        check_leaf=lambda name, param: require_fp16(f"leaf '{name}'", dtype_of(param)),
        options=options,
    )
    return drive(rule_at, trace, decay_mask=mask, codec_without_masters=steps)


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
    c_in_total = total - product
    error = lax.stop_gradient(
        (product - (total - c_in_total)) + (c - c_in_total)
    )  # Knuth's two-sum.
    fixed = lax.stop_gradient(total)
    is_even = lax.bitcast_convert_type(fixed, jnp.uint32) & 1 == 0
    nudge = jnp.nextafter(fixed, jnp.copysign(jnp.inf, error)) - fixed
    return _to_fp16(jnp.where(is_even & (abs(error) > 0), total + nudge, total))
