"""The operators of MXNet, MegEngine and Caffe2, on single arrays.

In mixed precision, `weight` is the float32 master and only `grad` has 16 bits. Arithmetic is
in at least float32, and each result is rounded once, to the dtype of the input it replaces.
Options mean what they do in `lamb`, `momentum_sgd` and `rescale_and_clip`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_lamb._adam import AdamOptions
from optax_lamb._base import checks, formulas
from optax_lamb._base.arrays import dtype_of, is_16bit, is_complex, is_trainable, narrow, wide_dtype
from optax_lamb._base.formulas import Bounds, Scalar, TrustLimits, cast_like, trust_ratio
from optax_lamb._lamb import LambRule
from optax_lamb._sgd import momentum_rule, require_fp16
from optax_lamb._step.rule import Values
from optax_lamb._step.schedules import plain_norm

__all__ = ["lamb_phase1", "lamb_phase2", "lamb_update", "momentum_sgd_update"]


def lamb_phase1(
    weight: ArrayLike,
    grad: ArrayLike,
    mu: ArrayLike,
    nu: ArrayLike,
    step: ArrayLike,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    rescale: Scalar = 1.0,
    max_abs: Scalar | None = None,
) -> tuple[Array, Array, Array]:
    """MXNet's `lamb_update_phase1`: returns `(direction, mu, nu)`.

    The gradient is rescaled and clipped, the moments advance, and the direction is Adam's plus
    `weight_decay * weight`. `step` is an integer, 1 on the first update.

    Examples:
        >>> one, zero = jnp.ones(1), jnp.zeros(1)
        >>> direction, _, _ = optax_lamb.ops.lamb_phase1(one, one, zero, zero, 1, weight_decay=0.5)
        >>> round(direction.item(), 3)
        1.5
    """
    w, g, m, v = _widened(weight=weight, grad=grad, mu=mu, nu=nu)
    if is_16bit(mu) or is_16bit(nu):
        raise TypeError("`mu` and `nu` stall or underflow in 16 bits. Keep them in float32.")
    checks.positive_integer("step", step, "; the first update is step 1")
    checks.non_negative("weight_decay", weight_decay)
    rescale, max_abs = checks.rescale_and_limit(rescale, max_abs)
    options = AdamOptions(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    adam = options.at(jnp.subtract(step, 1))
    # This phase uses neither the learning rate nor the limits.
    rule = cast_like(w, LambRule(adam, 0.0, TrustLimits(), weight_decay=weight_decay))
    m, v = rule.new_buffers(Values(w, formulas.rescale_and_limit(g, rescale, max_abs), (m, v)))
    return rule.u(Values(w, g, (m, v))), narrow(m, dtype_of(mu)), narrow(v, dtype_of(nu))


def lamb_phase2(
    weight: ArrayLike,
    direction: ArrayLike,
    weight_norm: ArrayLike,
    direction_norm: ArrayLike,
    learning_rate: ArrayLike,
    *,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
) -> Array:
    """MXNet's `lamb_update_phase2`: returns `weight - learning_rate * ratio * direction`.

    The ratio is that of `scale_by_trust_ratio`. Pass the norms unclamped, with one element each.

    Examples:
        >>> optax_lamb.ops.lamb_phase2(jnp.full(1, 4.0), jnp.ones(1), 4.0, 1.0, 0.25)
        Array([3.], dtype=float32)
    """
    w, u = _widened(weight=weight, direction=direction)
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    norms = _norm("weight_norm", weight_norm), _norm("direction_norm", direction_norm)
    ratio = trust_ratio(*cast_like(w.real, norms), limits)
    return narrow(w + _step_along(u, ratio, checks.learning_rate(learning_rate)), dtype_of(weight))


def lamb_update(
    weight: ArrayLike,
    grad: ArrayLike,
    mu: ArrayLike,
    nu: ArrayLike,
    step: ArrayLike,
    learning_rate: ArrayLike,
    *,
    weight_decay: Scalar = 0.0,
    decoupled_decay: bool = False,
    always_adapt: bool = True,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    **phase1_options: Any,
) -> tuple[Array, Array, Array]:
    """MegEngine's `LAMBUpdate`, or both of MXNet's phases: returns `(weight, mu, nu)`.

    It also takes every option of `lamb_phase1`.

    Examples:
        >>> one, zero = jnp.ones(1), jnp.zeros(1)
        >>> weight, mu, nu = optax_lamb.ops.lamb_update(4 * one, one, zero, zero, 1, 0.25)
        >>> round(weight.item(), 3)
        3.0
    """
    (w,), rate = _widened(weight=weight), checks.learning_rate(learning_rate)
    checks.non_negative("weight_decay", weight_decay)
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    checks.boolean("decoupled_decay", decoupled_decay)
    if not checks.boolean("always_adapt", always_adapt):
        limits = limits.only_while_decaying(weight_decay)
    phase1_options["weight_decay"] = 0.0 if decoupled_decay else weight_decay
    u, mu, nu = lamb_phase1(w, grad, mu, nu, step, **phase1_options)

    def decayed(x: Array) -> Array:
        return formulas.decoupled_decay(x, rate, weight_decay, w) if decoupled_decay else x

    ratio = trust_ratio(plain_norm([decayed(w)]), plain_norm([u]), limits)
    return narrow(w + decayed(_step_along(u, ratio, rate)), dtype_of(weight)), mu, nu


def momentum_sgd_update(
    weight: ArrayLike,
    grad: ArrayLike,
    trace: ArrayLike,
    learning_rate: ArrayLike,
    *,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    lr_in_momentum: bool = True,
    fp32_update: bool = True,
    rescale: Scalar = 1.0,
    max_abs: Scalar | None = None,
) -> tuple[Array, Array, Array]:
    """Caffe2's `FP16MomentumSGDUpdate`, for any dtype and size: returns `(step, trace, weight)`.

    The new weight is `weight - step`, by the rule of `momentum_sgd`. `step` has the weight's
    dtype. `fp32_update=False` needs a float16 weight and trace.

    Examples:
        >>> one = jnp.ones(1, jnp.float16)
        >>> results = optax_lamb.ops.momentum_sgd_update(one, one, one, 0.25, momentum=0.5)
        >>> [float(x[0]) for x in results]
        [0.75, 0.75, 0.25]
    """
    w, g, old_trace = _widened(weight=weight, grad=grad, trace=trace)
    rule = momentum_rule(momentum, nesterov, lr_in_momentum, fp32_update)
    checks.non_negative("weight_decay", weight_decay)
    rescale, max_abs = checks.rescale_and_limit(rescale, max_abs)
    if not fp32_update:
        require_fp16("`weight`", dtype_of(weight))
        require_fp16("`trace`", dtype_of(trace))
    rule = rule.replace(
        learning_rate=checks.learning_rate(learning_rate), weight_decay=weight_decay
    )
    rule, g = cast_like(w, rule), formulas.rescale_and_limit(g, rescale, max_abs)
    (new_trace,) = rule.new_buffers(Values(w, g, (old_trace,)))
    step, dtype = -rule.step(Values(w, g, (new_trace,), (old_trace,)), 1.0), dtype_of(weight)
    return narrow(step, dtype), narrow(new_trace, dtype_of(trace)), narrow(w - step, dtype)


def _step_along(direction: Array, ratio: Array, rate: Scalar) -> Array:
    return cast_like(direction, -rate) * cast_like(direction, ratio) * direction


def _widened(**arrays: ArrayLike) -> list[Array]:
    """The arrays in the dtype of the weight's arithmetic, once they are checked against it."""
    weight = arrays["weight"]
    for name, x in arrays.items():
        if not is_trainable(x) or (is_complex(x) and not is_complex(weight)):
            raise TypeError(f"`{name}` must be a floating-point array like `weight`; got {x!r}.")
        if jnp.shape(x) != jnp.shape(weight):
            raise ValueError(
                f"`{name}` has shape {jnp.shape(x)}, but must have the shape of `weight`, "
                f"{jnp.shape(weight)}."
            )
    return [jnp.asarray(x, wide_dtype(dtype_of(weight))) for x in arrays.values()]


def _norm(name: str, value: ArrayLike) -> Array:
    """A norm that the user has computed. It may be NaN."""
    norm = checks.as_scalar(value)
    checks.number(name, norm, "at least 0", lambda x: not x < 0)
    return jnp.asarray(norm)
