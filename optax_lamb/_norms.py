"""Norms of each leaf and of a whole tree, for users, for clipping and for loss scaling."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._base import leaf_options
from optax_lamb._base.formulas import Scalar, root, square
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.trees import Params, Tree
from optax_lamb._base.xla_hints import compute_once, opaque
from optax_lamb._step.rule import Leaf, Rule, Stages, Values, static
from optax_lamb._step.schedules import run

UNIT = 2.0**32  # Norms are given in this unit, so that no finite array has an infinite one.
_SHRINK_BITS = 96  # Times 2**-96, no float32 is large enough for a sum of squares to overflow.


class _SumOfSquares(Rule):
    """Measures the sum of `function(leaf, *scalars)**2`. The leaf arrives as `x.grad`."""

    scalars: tuple[Scalar | None, ...]
    function: Callable[..., Array] = static(jnp.asarray)

    def norm_operands(self, x: Values) -> list[Array]:
        return [self.function(x.grad, *self.scalars)]

    def measure(self, sums_of_squares: Sequence[Array]) -> Array:
        return sums_of_squares[0]

    def step(self, x: Values, ratio: Scalar) -> Array:
        return jnp.zeros(())  # Only the measures are used.


class _NormInUnits(_SumOfSquares):
    """Measures the norm instead, in multiples of `UNIT`.

    The squares of a finite array can overflow. So it also takes the norm of a shrunken copy, and
    uses that if the first norm is infinite.
    """

    shrink: Scalar = 1.0

    @classmethod
    def of(cls, function: Callable[..., Array], *scalars: Scalar | None) -> "_NormInUnits":
        # If XLA knew the factor, it would square that first, which gives 0.
        return cls(scalars, function, opaque(jnp.float32(2.0**-_SHRINK_BITS)))

    def norm_operands(self, x: Values) -> list[Array]:
        (operand,) = super().norm_operands(x)
        return [operand, operand * self.shrink ** _times_to_shrink(operand)]

    def measure(self, sums_of_squares: Sequence[Array]) -> Array:
        plain, shrunken = map(root, sums_of_squares)
        rescued = shrunken * (2.0 ** (_SHRINK_BITS * _times_to_shrink(plain)) / UNIT)
        return jnp.where(jnp.isinf(plain), rescued, plain / UNIT)


def _times_to_shrink(x: Array) -> int:
    """1 for float32, and 8 for float64, whose exponents reach that much further."""
    return jnp.finfo(x.dtype).maxexp // 128


def _measure_groups(
    rule: Rule, tree: Params, layer_axes: PerLeaf, axis_name: PerLeaf
) -> dict[tuple[str, ...], Array]:
    """For the names of each group of leaves, their measures in one array."""
    layouts = leaf_options.layouts(tree, layer_axes, axis_name)
    leaves = {name: Leaf(x, x, layout=layouts[name]) for name, x in tree.floats.items()}
    return run(Stages(rule), leaves).measures


def _measures_in_one_array(rule: Rule, tree: Params, axis_name: PerLeaf) -> Array:
    """The array starts with a zero, so that an empty tree has a sum and a maximum too."""
    groups = _measure_groups(rule, tree, None, axis_name).values()
    return jnp.concatenate([jnp.zeros(1, float), *(x.astype(float) for x in groups)])


def any_nonzero(
    function: Callable[..., Array], tree: Params, axis_name: PerLeaf, *scalars: Scalar
) -> Array:
    """Whether `function(leaf, *scalars)`, an array of 0s and 1s, has a 1 anywhere in the tree."""
    counts = _measures_in_one_array(_SumOfSquares(scalars, function), tree, axis_name)
    return compute_once(counts.sum()) > 0


def global_norm(
    function: Callable[..., Array], tree: Params, axis_name: PerLeaf, *scalars: Scalar | None
) -> Array:
    """The norm of `function(leaf, *scalars)` over all leaves, in multiples of `UNIT`."""
    norms = _measures_in_one_array(_NormInUnits.of(function, *scalars), tree, axis_name)
    # Relative to the largest norm, their squares can neither overflow nor all underflow.
    largest = lax.stop_gradient(norms.max())
    largest = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1)
    return compute_once(largest * root(square(norms / largest).sum()))


def tree_norms(tree: Tree, *, layer_axes: PerLeaf = None, axis_name: PerLeaf = None) -> Tree:
    """The L2 norm of every leaf, `sqrt(sum(abs(x)**2))`, computed in at least float32.

    Args:
        tree: Any pytree. Leaves that are not floating point give None.
        layer_axes: As in `lamb`. A leaf with layer axes gets one norm per layer.
        axis_name: As in `lamb`.

    Examples:
        >>> optax_lamb.tree_norms({"w": jnp.array([300, 400], jnp.float16)})
        {'w': Array(500., dtype=float32)}
        >>> optax_lamb.tree_norms(jnp.array([[3.0, 4.0], [0.0, 1.0]]), layer_axes=0)
        Array([5., 1.], dtype=float32)
    """
    params = Params(tree, allow_quantized=True)
    params.floats |= {name: x.astype(jnp.float32) for name, x in params.quantized.items()}
    groups = _measure_groups(_NormInUnits.of(jnp.asarray), params, layer_axes, axis_name)
    pairs = (pair for names, x in groups.items() for pair in zip(names, x * UNIT, strict=True))
    return params.unflatten(dict(pairs))
