"""Norms of leaves, and sums over a whole tree."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._backend.fusion import compute_once, opaque
from optax_lamb._backend.orders import run
from optax_lamb._backend.task import LeafResult, Task, TreeResult
from optax_lamb._math.formulas import Scalar, cast_like, root, square
from optax_lamb._math.rounding import widen
from optax_lamb._tree import Leaf, Params, Tree, per_leaf, static
from optax_lamb._tree.per_leaf import PerLeaf

UNIT = 2.0**32  # Norms are given in this unit, so that no finite array has an infinite one.
_SHRINK_BITS = 96  # Times 2**-96, no float32 is large enough for a sum of squares to overflow.


class _SumOfSquares(Task):
    """Measures each leaf by the sum of `function(leaf, *scalars)**2`."""

    scalars: tuple[Scalar | None, ...]
    function: Callable[..., Array] = static(widen)

    def norm_operands(self, leaf: Leaf) -> list[Array]:
        return [self.function(leaf.value, *self.scalars)]

    def measure(self, *sums: Array) -> Array:
        return sums[0]

    def finish(self, leaf: Leaf, measure: Array | None) -> LeafResult:
        assert measure is not None
        return LeafResult(measure)


class _Norm(_SumOfSquares):
    """Measures the norm instead, in multiples of `UNIT`.

    The squares of a finite array can overflow. So it also sums those of a shrunken copy, and uses
    them if the first sum is infinite.
    """

    shrink: Scalar = 1.0

    @classmethod
    def of(cls, function: Callable[..., Array], *scalars: Scalar | None) -> "_Norm":
        # If XLA knew the factor, it would square that first, which gives 0.
        return cls(scalars, function, opaque(jnp.float32(2.0**-_SHRINK_BITS)))

    def norm_operands(self, leaf: Leaf) -> list[Array]:
        (x,) = super().norm_operands(leaf)
        return [x, x * cast_like(x, self.shrink) ** _times_to_shrink(x)]

    def measure(self, *sums: Array) -> Array:
        plain, shrunken = sums
        rescued = root(shrunken) * (2.0 ** (_SHRINK_BITS * _times_to_shrink(plain)) / UNIT)
        return jnp.where(jnp.isinf(plain), rescued, root(plain) / UNIT)


def _times_to_shrink(x: Array) -> int:
    """1 for float32, and 8 for float64, whose exponents reach that much further."""
    return jnp.finfo(x.dtype).maxexp // 128


def _measure_leaves(
    task: Task, tree: Params, layer_axes: PerLeaf, axis_name: PerLeaf
) -> TreeResult:
    layouts = per_leaf.layouts(tree, layer_axes, axis_name)
    return run(task, {name: Leaf(x, layout=layouts[name]) for name, x in tree.floats.items()})


def _measures_in_one_array(task: Task, tree: Params, axis_name: PerLeaf) -> Array:
    """It starts with a zero, so that an empty tree has a sum and a maximum too."""
    groups = _measure_leaves(task, tree, None, axis_name).measures.values()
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
    norms = _measures_in_one_array(_Norm.of(function, *scalars), tree, axis_name)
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

    >>> optax_lamb.tree_norms({"w": jnp.array([300, 400], jnp.float16)})
    {'w': Array(500., dtype=float32)}
    >>> optax_lamb.tree_norms(jnp.array([[3.0, 4.0], [0.0, 1.0]]), layer_axes=0)
    Array([5., 1.], dtype=float32)
    """
    params = Params(tree, allow_quantized=True)
    params.floats |= {name: x.astype(jnp.float32) for name, x in params.quantized.items()}
    found = _measure_leaves(_Norm.of(widen), params, layer_axes, axis_name).leaves
    return params.unflatten({name: jnp.multiply(x.update, UNIT) for name, x in found.items()})
