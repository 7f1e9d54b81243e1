"""The operators of MXNet, MegEngine and Caffe2, on single arrays.

In mixed precision, `weight` is the float32 master and only `grad` is half precision. Arithmetic is
in at least float32, and each result is rounded once, to the dtype of the input it replaces.
Options mean what they do in `lamb`, `momentum_sgd` and `rescale_and_clip`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_lamb._backend.shared import long_sum
from optax_lamb._math import formulas
from optax_lamb._math.rounding import HALF_DTYPES, narrow, wide_dtype
from optax_lamb._optim.adam import Adam
from optax_lamb._optim.lamb import LambRule
from optax_lamb._optim.rule import Values
from optax_lamb._optim.sgd import momentum_rule
from optax_lamb._tree import checks, dtype_of
from optax_lamb._tree.leaf import is_trainable

__all__ = ["lamb_phase1", "lamb_phase2", "lamb_update", "momentum_sgd_update"]


def lamb_phase1(
    weight: ArrayLike,
    grad: ArrayLike,
    mu: ArrayLike,
    nu: ArrayLike,
    step: ArrayLike,
    *,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-6,
    eps_root: Any = 0.0,
    weight_decay: Any = 0.0,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    rescale: Any = 1.0,
    max_abs: Any = None,
) -> tuple[Array, Array, Array]:
    """MXNet's `lamb_update_phase1`: returns `(direction, mu, nu)`.

    The gradient is rescaled and clipped, the moments advance, and the direction is Adam's plus
    `weight_decay * weight`. `step` is an integer, 1 on the first update.

    >>> one, zero = jnp.ones(1), jnp.zeros(1)
    >>> direction, mu, nu = optax_lamb.ops.lamb_phase1(one, one, zero, zero, 1, weight_decay=0.5)
    >>> round(direction.item(), 3)
    1.5
    """
    w, g, m, v = _widened(weight=weight, grad=grad, mu=mu, nu=nu)
    if dtype_of(mu) in HALF_DTYPES or dtype_of(nu) in HALF_DTYPES:
        raise TypeError("`mu` and `nu` stall or underflow in 16 bits. Keep them in float32.")
    checks.positive_integer("step", step, "; the first update is step 1")
    checks.non_negative("weight_decay", weight_decay)
    checks.rescale_and_limit(rescale, max_abs)
    adam = Adam(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    rule = formulas.cast_like(
        w, adam.rule(jnp.subtract(step, 1), LambRule, rate=0, decay=weight_decay)
    )
    m, v = rule.advance(Values(w, formulas.rescale_and_limit(g, rescale, max_abs), (m, v)))
    return rule.terms(Values(w, g, (m, v)))[1], narrow(m, dtype_of(mu)), narrow(v, dtype_of(nu))


def lamb_phase2(
    weight: ArrayLike,
    direction: ArrayLike,
    weight_norm: ArrayLike,
    direction_norm: ArrayLike,
    learning_rate: ArrayLike,
    *,
    weight_norm_bounds: formulas.Bounds = (None, None),
    ratio_bounds: formulas.Bounds = (None, None),
) -> Array:
    """MXNet's `lamb_update_phase2`: returns `weight - learning_rate * ratio * direction`.

    The ratio is that of `scale_by_trust_ratio`. Pass the norms unclamped, with one element each.

    >>> optax_lamb.ops.lamb_phase2(jnp.full(1, 4.0), jnp.ones(1), 4.0, 1.0, 0.25)
    Array([3.], dtype=float32)
    """
    w, u = _widened(weight=weight, direction=direction)
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    norms = _norm("weight_norm", weight_norm), _norm("direction_norm", direction_norm)
    ratio = limits.ratio(*formulas.cast_like(w.real, norms))
    return narrow(w + formulas.scaled_step(u, ratio, checks.rate(learning_rate)), dtype_of(weight))


def lamb_update(
    weight: ArrayLike,
    grad: ArrayLike,
    mu: ArrayLike,
    nu: ArrayLike,
    step: ArrayLike,
    learning_rate: ArrayLike,
    *,
    weight_decay: Any = 0.0,
    decoupled_decay: bool = False,
    always_adapt: bool = True,
    weight_norm_bounds: formulas.Bounds = (None, None),
    ratio_bounds: formulas.Bounds = (None, None),
    **phase1_options: Any,
) -> tuple[Array, Array, Array]:
    """MegEngine's `LAMBUpdate`, or both of MXNet's phases: returns `(weight, mu, nu)`.

    It also takes every option of `lamb_phase1`.

    >>> one, zero = jnp.ones(1), jnp.zeros(1)
    >>> weight, mu, nu = optax_lamb.ops.lamb_update(4 * one, one, zero, zero, 1, 0.25)
    >>> round(weight.item(), 3)
    3.0
    """
    (w,), rate = _widened(weight=weight), checks.rate(learning_rate)
    checks.non_negative("weight_decay", weight_decay)
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    phase1_options["weight_decay"] = 0.0 if decoupled_decay else weight_decay
    u, mu, nu = lamb_phase1(w, grad, mu, nu, step, **phase1_options)
    shrink = weight_decay if decoupled_decay else None
    squares = (formulas.square(x) for x in (formulas.decay_by_rate(w, w, rate, shrink), u))
    norms = (formulas.root(long_sum(x, range(w.ndim)).reshape(())) for x in squares)
    ratio = limits.while_decaying(None if always_adapt else weight_decay).ratio(*norms)
    w += formulas.decay_by_rate(formulas.scaled_step(u, ratio, rate), w, rate, shrink)
    return narrow(w, dtype_of(weight)), mu, nu


def momentum_sgd_update(
    weight: ArrayLike,
    grad: ArrayLike,
    trace: ArrayLike,
    learning_rate: ArrayLike,
    *,
    momentum: Any = 0.9,
    nesterov: bool = False,
    weight_decay: Any = 0.0,
    lr_in_momentum: bool = True,
    fp32_update: bool = True,
    rescale: Any = 1.0,
    max_abs: Any = None,
) -> tuple[Array, Array, Array]:
    """Caffe2's `FP16MomentumSGDUpdate`, for any dtype and size: returns `(step, trace, weight)`.

    The new weight is `weight - step`, by the rule of `momentum_sgd`. `step` has the weight's
    dtype. `fp32_update=False` needs a float16 weight and trace.

    >>> one = jnp.ones(1, jnp.float16)
    >>> [float(x[0]) for x in optax_lamb.ops.momentum_sgd_update(one, one, one, 0.25, momentum=0.5)]
    [0.75, 0.75, 0.25]
    """
    w, g, b = _widened(weight=weight, grad=grad, trace=trace)
    rule = momentum_rule(momentum, nesterov, lr_in_momentum, fp32_update)
    checks.non_negative("weight_decay", weight_decay)
    checks.rescale_and_limit(rescale, max_abs)
    if not fp32_update:
        checks.fp16_only("`weight`", dtype_of(weight))
        checks.fp16_only("`trace`", dtype_of(trace))
    rule = rule.replace(rate=checks.rate(learning_rate), decay=weight_decay)
    rule, g = formulas.cast_like(w, rule), formulas.rescale_and_limit(g, rescale, max_abs)
    new = rule.advance(Values(w, g, (b,)))
    step, dtype = -rule.step(Values(w, g, new, (b,)), 1.0), dtype_of(weight)
    return narrow(step, dtype), narrow(new[0], dtype_of(trace)), narrow(w - step, dtype)


def _widened(**arrays: Any) -> list[Array]:
    weight = arrays["weight"]
    for name, x in arrays.items():
        if not is_trainable(x) or (jnp.iscomplexobj(x) and not jnp.iscomplexobj(weight)):
            raise TypeError(f"`{name}` must be a floating-point array like `weight`; got {x!r}.")
        if jnp.shape(x) != jnp.shape(weight):
            raise ValueError(
                f"`{name}` has shape {jnp.shape(x)}, but must have the shape of `weight`, "
                f"{jnp.shape(weight)}."
            )
    return [jnp.asarray(x, wide_dtype(dtype_of(weight))) for x in arrays.values()]


def _norm(name: str, x: Any) -> Any:
    checks.number(name, checks.unwrapped(x), "at least 0", lambda norm: not norm < 0)
    return checks.unwrapped(x)
