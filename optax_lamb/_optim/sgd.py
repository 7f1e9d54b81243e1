"""Momentum SGD."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb._math.formulas import Scalar, add_decay, fp16_multiply_add, to_fp16
from optax_lamb._optim.driver import Buffers, drive
from optax_lamb._optim.master import Masters
from optax_lamb._optim.options import leave_note
from optax_lamb._optim.rule import Rule, Values
from optax_lamb._store import BufferCodec, RoundedSteps, buffer_codec
from optax_lamb._tree import Params, Tree, checks, dtype_of, static


class MomentumRule(Rule):
    rate: Scalar
    momentum: Scalar
    nesterov: bool = static(False)
    lr_in_momentum: bool = static(True)

    def advance(self, x: Values) -> tuple[Array, ...]:
        push = add_decay(x.grad, x.weight, self.decay)
        return (self.momentum * x.buffers[0] + (self.rate * push if self.lr_in_momentum else push),)

    def step(self, x: Values, ratio: Scalar) -> Array:
        (step,) = self.advance(x) if self.nesterov else x.buffers
        return -step if self.lr_in_momentum else -self.rate * step


class Fp16MomentumRule(MomentumRule):
    """Caffe2's half-precision kernel, rounding for rounding."""

    def advance(self, x: Values) -> tuple[Array, ...]:
        grad = to_fp16(x.grad)
        if self.decay is not None:
            grad = fp16_multiply_add(to_fp16(self.decay), x.weight, grad)
        return (fp16_multiply_add(to_fp16(self.rate), grad, self._carried(x.buffers[0])),)

    def step(self, x: Values, ratio: Scalar) -> Array:
        (trace,) = x.buffers
        if not self.nesterov:
            return -trace
        ahead = fp16_multiply_add(to_fp16(self.momentum), trace, trace)
        return -to_fp16(ahead - self._carried(x.previous[0]))

    def _carried(self, trace: Array) -> Array:
        return to_fp16(to_fp16(self.momentum) * trace)


def momentum_rule(momentum: Any, nesterov: bool, lr_in_momentum: bool, fp32_update: bool) -> Rule:
    """The rule with these options, once they are checked, and no rate or decay yet."""
    checks.beta("momentum", momentum := checks.unwrapped(momentum))
    if not fp32_update and not lr_in_momentum:
        raise ValueError("`fp32_update=False` is Caffe2's rule and needs `lr_in_momentum=True`.")
    kind = MomentumRule if fp32_update else Fp16MomentumRule
    return kind(0.0, momentum, bool(nesterov), bool(lr_in_momentum))


class MomentumSgdState(NamedTuple):
    """The state of `momentum_sgd`, inside its `MasterWeightsState`.

    Attributes:
        count: int32. The number of steps taken.
        trace: The momentum buffer, shaped like the parameters.

    >>> optax_lamb.momentum_sgd(0.1).init(jnp.ones(2, jnp.float16)).inner_state.trace
    Array([0., 0.], dtype=float32)
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    trace: Tree


def momentum_sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Any = 0.9,
    nesterov: bool = False,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    lr_in_momentum: bool = True,
    fp32_update: bool = True,
    master_weights: str | None = "float32",
    momentum_dtype: Any = None,
    update_dtype: Any = None,
    key: Any = 0,
    dither: bool = False,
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
        key: An integer or a PRNG key that seeds stochastic rounding and `dither`.
        dither: As in `with_master_weights`. Set it to fine-tune pretrained 16-bit weights.

    Returns:
        A transformation whose state is a `MasterWeightsState` around a `MomentumSgdState`, or
        with `fp32_update=False` the `MomentumSgdState` alone.

    >>> tx = optax_lamb.momentum_sgd(0.5, momentum=0.5, nesterov=True)
    >>> params = grads = jnp.ones(1, jnp.float16)
    >>> tx.update(grads, tx.init(params), params)[0]
    Array([-0.75], dtype=float16)
    """
    checks.rate_and_decay(learning_rate, weight_decay)
    options = momentum_rule(momentum, nesterov, lr_in_momentum, fp32_update)

    def rule(count: Array) -> Rule:
        rate, decay = checks.scheduled(learning_rate, weight_decay, count)
        return options.replace(rate=rate, decay=decay)

    note = SgdOptions(rule, callable(learning_rate) or callable(weight_decay))
    if fp32_update:
        dtype = checks.dtype("momentum_dtype", momentum_dtype, ("float32", "bfloat16", "float16"))
        masters = Masters(master_weights, update_dtype, key, "master_weights", dither)
        codec = buffer_codec(dtype, stochastic=master_weights is not None)
        trace = Buffers(MomentumSgdState, rule, mask, codec, key)
        return _noting(note, drive(trace, masters=masters))
    if master_weights is not None:
        raise ValueError("`fp32_update=False` keeps no master. Pass `master_weights=None`.")
    if checks.switch("dither", dither):
        raise ValueError("`fp32_update=False` keeps no master to dither. Leave `dither` out.")
    reason = " `fp32_update=False` works in float16."
    checks.dtype("momentum_dtype", momentum_dtype, ("float16",), reason)
    steps = RoundedSteps(checks.dtype("update_dtype", update_dtype, ("float16", "float32"), reason))
    codec = BufferCodec(jnp.dtype(jnp.float16))
    trace = _Fp16Trace(MomentumSgdState, rule, mask, codec, checks.key(key))
    return _noting(note, drive(trace, codec=steps))


class SgdOptions(NamedTuple):
    """What `convert_state` must know of a `momentum_sgd`."""

    rule: Callable[[Array], Any]  # Of the number of steps taken.
    is_scheduled: bool


def _noting(
    options: SgdOptions, tx: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    def init(params: Tree) -> Any:
        state = tx.init(params)
        leave_note(getattr(state, "inner_state", state).count, options)
        return state

    return tx._replace(init=init)


class _Fp16Trace(Buffers):
    def check(self, tree: Params) -> None:
        for name, leaf in tree.floats.items():
            checks.fp16_only(f"leaf '{name}'", dtype_of(leaf))
