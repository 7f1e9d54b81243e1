"""Formulas that several optimizers and operators share. Their inputs have at least 32 bits."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Scalar = float | Array  # A hyperparameter, which may be traced.
Bounds = tuple[Scalar | None, Scalar | None]  # Lower and upper. None is no bound.
_Scalars = TypeVar("_Scalars")


def cast_like(x: Array, scalars: _Scalars) -> _Scalars:
    """Casts a tree of scalars to the dtype of `x`, so that they never promote it."""
    return jax.tree.map(lambda scalar: jnp.asarray(scalar, x.dtype), scalars)


def rescale_and_limit(grad: Array, rescale: Scalar, max_abs: Scalar | None) -> Array:
    """`rescale * grad`, with no element's magnitude above `max_abs`."""
    grad = grad * cast_like(grad, rescale)
    if max_abs is None:
        return grad
    if jnp.iscomplexobj(grad):
        return grad * cast_like(grad, shrink_factor(abs(grad), jnp.real(max_abs)))
    max_abs = cast_like(grad, max_abs)
    return jnp.clip(grad, -max_abs, max_abs)


def shrink_factor(norm: Array, limit: Scalar) -> Array:
    """The factor that brings `norm` down to `limit`, or 1 if it is within the limit."""
    limit = cast_like(norm, limit)
    return jnp.where(norm <= limit, 1, limit / jnp.where(norm == 0, 1, norm))


def root(sum_of_squares: Array) -> Array:
    """The square root, with a derivative of 0 at 0 in place of infinity."""
    is_zero = sum_of_squares == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, sum_of_squares)))


def square(x: Array) -> Array:
    """`abs(x)**2`, which is real also for a complex `x`."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def add_decay(x: Array, weight_decay: Scalar | None, weight: Array) -> Array:
    """`x + weight_decay * weight`. A decay of None adds nothing, and does not read the weight."""
    return x if weight_decay is None else x + cast_like(x, weight_decay) * weight


def decoupled_decay(x: Array, rate: Scalar, weight_decay: Scalar | None, weight: Array) -> Array:
    """`x - rate * weight_decay * weight`."""
    if weight_decay is None:
        return x
    return add_decay(x, -cast_like(x, rate) * cast_like(x, weight_decay), weight)


class TrustLimits(NamedTuple):
    """The options that can make a trust ratio differ from the plain quotient of two norms."""

    weight_norm_bounds: Bounds = (None, None)
    ratio_bounds: Bounds = (None, None)
    adapts: Array | None = None  # False on a step whose ratios are all 1. None is always true.
    coefficient: Scalar | None = None  # Multiplies the quotient.
    eps: Scalar | None = None  # Is added to its denominator.

    def only_while_decaying(self, weight_decay: Scalar | None) -> "TrustLimits":
        """For `always_adapt=False`: the ratio is 1 on a step whose decay is zero."""
        if weight_decay is None:
            return self
        return self._replace(adapts=jnp.asarray(weight_decay) != 0)


def trust_ratio(weight_norm: Array, direction_norm: Array, limits: TrustLimits) -> Array:
    """`weight_norm / direction_norm` within the limits, or 1 if either norm is 0.

    That 1 ignores the bounds on the ratio. A norm that is NaN gives NaN.
    """
    weight_norm = jnp.clip(weight_norm, *cast_like(weight_norm, limits.weight_norm_bounds))
    is_one = (weight_norm == 0) | (direction_norm == 0)
    if limits.adapts is not None:
        is_one |= ~limits.adapts
    if limits.coefficient is not None:
        weight_norm *= cast_like(weight_norm, limits.coefficient)
    if limits.eps is not None:
        direction_norm += cast_like(direction_norm, limits.eps)
    ratio = weight_norm / jnp.where(is_one, 1, direction_norm)
    return jnp.where(is_one, 1, jnp.clip(ratio, *cast_like(ratio, limits.ratio_bounds)))
