"""Rescaling and clipping of gradients."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb import _norms as norms
from optax_lamb._base import checks, formulas
from optax_lamb._base.arrays import widen
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.trees import Params, Tree


def rescale_and_clip(
    rescale: Scalar = 1.0,
    *,
    max_abs: Scalar | None = None,
    max_norm: Scalar | None = None,
    axis_name: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """Widens gradients to at least float32, rescales them and clips them, in that order:

        grad = clip(rescale * grad, -max_abs, max_abs)
        grad = grad * min(1, max_norm / norm(all grads))

    A traced factor or limit cannot be checked. If it is negative, it counts as 0.

    Args:
        rescale: A positive factor, such as one over the batch size.
        max_abs: The limit on each element's magnitude, or None.
        max_norm: The limit on the norm over all leaves, or None.
        axis_name: As in `lamb`; it needs `max_norm`.

    Examples:
        >>> tx = optax_lamb.rescale_and_clip(max_norm=1.0)
        >>> grad = jnp.array([256], jnp.float16)
        >>> tx.update(grad, tx.init(grad))[0]
        Array([1.], dtype=float32)
    """
    rescale, max_abs = checks.rescale_and_limit(rescale, max_abs)
    max_norm = checks.limit("max_norm", max_norm)
    if axis_name is not None and max_norm is None:
        raise ValueError("`axis_name` only affects `max_norm`. Set `max_norm` or leave it out.")

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree = Params(updates)
        factors: Sequence[Array] = ()
        if max_norm is not None:
            norm = norms.global_norm(rescaled, tree, axis_name, rescale, max_abs)
            factors = _shrink_factors(norm, max_norm)
        clipped = {name: rescaled(x, rescale, max_abs, factors) for name, x in tree.floats.items()}
        return tree.unflatten(tree.leaves | clipped), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


@jax.jit
def rescaled(
    grad: Array, rescale: Scalar, max_abs: Scalar | None, factors: Sequence[Array] = ()
) -> Array:
    """One gradient, widened, rescaled and limited, and then multiplied by each of the factors."""
    grad = formulas.rescale_and_limit(widen(grad), rescale, max_abs)
    for factor in formulas.cast_like(grad, factors):
        grad *= factor
    return grad


def _shrink_factors(norm_in_units: Array, max_norm: Scalar) -> tuple[Array, Array]:
    """Two factors whose product brings the norm down to `max_norm`.

    For a huge norm, a single factor could underflow. So the first brings it down to a waypoint that
    float32 can hold, and the second from there.
    """
    waypoint = jnp.maximum(formulas.cast_like(norm_in_units, max_norm), norms.UNIT**2)
    first = formulas.shrink_factor(norm_in_units, waypoint / norms.UNIT)
    second = formulas.shrink_factor(jnp.minimum(norm_in_units * norms.UNIT, waypoint), max_norm)
    return first, second
