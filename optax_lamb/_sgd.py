"""Momentum SGD."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._base import checks
from optax_lamb._base.formulas import Scalar, add_decay
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.randomness import Key
from optax_lamb._base.trees import Params
from optax_lamb._engine.parts import BufferPart, MasterPart
from optax_lamb._format import MomentumSgdState
from optax_lamb._math.array_types import dtype_of
from optax_lamb._optimizers.fp16_sgd import Fp16MomentumRule, RoundedSteps, require_fp16
from optax_lamb._state.options import SgdOptions, announce
from optax_lamb._step.driver import drive
from optax_lamb._step.rule import Rule, Values, static
from optax_lamb._storage.buffers import WIDE, NearestBuffers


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
    """For `lr_in_momentum=False`: the rate multiplies the step, and not the push."""

    def push(self, x: Values) -> Array:
        return add_decay(x.grad, self.weight_decay, x.weight)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return self.learning_rate * super().step(x, ratio)


def momentum_rule(
    momentum: Scalar, nesterov: bool, lr_in_momentum: bool, fp32_update: bool
) -> Rule:
    """The rule for these options, once they are checked. The caller fills in the rate and decay."""
    checks.beta("momentum", momentum := checks.as_scalar(momentum))
    nesterov = checks.boolean("nesterov", nesterov)
    checks.boolean("lr_in_momentum", lr_in_momentum)
    if checks.boolean("fp32_update", fp32_update):
        rule_class = MomentumRule if lr_in_momentum else RateLastMomentumRule
        return rule_class(0.0, momentum, nesterov)
    if not lr_in_momentum:
        raise ValueError("`fp32_update=False` is Caffe2's rule and needs `lr_in_momentum=True`.")
    return Fp16MomentumRule(0.0, momentum, nesterov)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TracePart(BufferPart):
    options: SgdOptions

    def init(self, tree: Params) -> MomentumSgdState:
        state = super().init(tree)
        announce(state.count, self.options)
        return state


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
    per half-precision parameter and 4 per float32 one.

    Args:
        learning_rate: A number or a schedule.
        momentum: In [0, 1).
        nesterov: Whether to use Nesterov's step.
        weight_decay: A number or a schedule.
        mask: False where a leaf is not decayed: a tree, a prefix or a function of the parameters.
        lr_in_momentum: False multiplies the last line's step by the rate, and not `push`, as
            PyTorch and Optax do. The two differ only while the rate changes.
        fp32_update: False rounds every operation to float16, as Caffe2's kernel does by default.
            It needs float16 leaves and `master_weights=None`, and keeps a float16 trace.
        master_weights: The `storage` of `with_master_weights`.
        momentum_dtype: None, float32, bfloat16 or float16. A 16-bit trace is rounded
            stochastically, or to nearest with `master_weights=None`.
        update_dtype: As in `with_master_weights`.
        key: An integer or a PRNG key that seeds stochastic rounding.
        dither: As in `with_master_weights`.

    Returns:
        A transformation whose state is a `MasterWeightsState` around a `MomentumSgdState`, or
        with `fp32_update=False` the `MomentumSgdState` alone.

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

    options = SgdOptions(
        rate_at=lambda count: checks.rate_and_decay_at(count, learning_rate, weight_decay)[0],
        lr_in_momentum=bool(lr_in_momentum),
        is_scheduled=callable(learning_rate) or callable(weight_decay),
    )
    if fp32_update:
        codec = checks.buffer_codec("momentum_dtype", momentum_dtype, "trace") or WIDE
        if master_weights is None:  # Then the trace is rounded to nearest too, as in Caffe2.
            codec = codec.without_noise()
        masters = MasterPart(master_weights, update_dtype, key, dither)
        trace = _TracePart(MomentumSgdState, codec, key, options=options)
        return drive(rule_at, trace, masters, decay_mask=mask)

    if master_weights is not None:
        raise ValueError("`fp32_update=False` keeps no master. Pass `master_weights=None`.")
    checks.boolean("dither", dither)
    reason = " `fp32_update=False` works in float16."
    checks.dtype("momentum_dtype", momentum_dtype, ("float16",), reason)
    steps = RoundedSteps(checks.dtype("update_dtype", update_dtype, ("float16", "float32"), reason))
    trace = _TracePart(
        MomentumSgdState,
        NearestBuffers(jnp.dtype(jnp.float16)),
        checks.key(key),
        check_leaf=lambda name, param: require_fp16(f"leaf '{name}'", dtype_of(param)),
        options=options,
    )
    return drive(rule_at, trace, decay_mask=mask, codec_without_masters=steps)
