"""Norms of leaves, and sums over a whole tree."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._backend import passes
from optax_lamb._backend.fusion import compute_once, opaque
from optax_lamb._backend.shared import Work
from optax_lamb._math.formulas import Scalar, cast_like, root, square
from optax_lamb._math.rounding import widen
from optax_lamb._tree import Leaf, Params, Tree, static

UNIT = 2.0**32  # In these units, the norm of any finite array is finite.
_SHRINK = 96  # Times 2**-96, no float32 has a square that a sum could overflow with.


class _Norm(Work):
    """The work that finds the norm of `term(leaf, *scalars)`, in multiples of `UNIT`.

    It also sums a copy times `shrink`, in case the squares overflow. Without, it gives their sum.
    """

    scalars: tuple[Scalar | None, ...] = ()
    term: Callable[..., Array] = static(widen)
    # XLA would square a constant first, which gives 0.
    shrink: Array | None = field(default_factory=lambda: opaque(jnp.float32(2.0**-_SHRINK)))

    def terms(self, leaf: Leaf) -> list[Array]:
        x = self.term(leaf.value, *self.scalars)
        return [x] if self.shrink is None else [x, x * cast_like(x, self.shrink) ** _widths(x)]

    def measure(self, *sums: Array) -> Array:
        if self.shrink is None:
            return sums[0]
        rescued = root(sums[1]) * (2.0 ** (_SHRINK * _widths(sums[0])) / UNIT)
        return jnp.where(jnp.isinf(sums[0]), rescued, root(sums[0]) / UNIT)


def _widths(x: Array) -> int:
    """The range of exponents of `x`, in multiples of float32's."""
    return jnp.finfo(x.dtype).maxexp // 128


def _run(work: _Norm, tree: Params, layer_axes: Any, axis_name: Any) -> passes.Outcome:
    layouts = tree.layouts(layer_axes, axis_name)
    return passes.run(work, {k: Leaf(x, layout=layouts[k]) for k, x in tree.floats.items()})


def _all_measures(work: _Norm, tree: Params, axis_name: Any) -> Array:
    groups = _run(work, tree, None, axis_name).measures.values()
    return jnp.concatenate([jnp.zeros(1, float), *(x.astype(float) for x in groups)])


def any_marked(marks: Callable[..., Array], tree: Params, axis_name: Any, *scalars: Any) -> Array:
    """Whether `marks(leaf, *scalars)`, an array of 0 and 1, has a 1 anywhere in the tree."""
    return compute_once(_all_measures(_Norm(scalars, marks, None), tree, axis_name).sum()) > 0


def global_norm(term: Callable[..., Array], tree: Params, axis_name: Any, *scalars: Any) -> Array:
    """The norm of `term(leaf, *scalars)` over all leaves, in multiples of `UNIT`."""
    norms = _all_measures(_Norm(scalars, term), tree, axis_name)
    largest = lax.stop_gradient(norms.max())
    largest = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1)
    return compute_once(largest * root(square(norms / largest).sum()))


def tree_norms(tree: Tree, *, layer_axes: Any = None, axis_name: Any = None) -> Tree:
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
    found = _run(_Norm(), params, layer_axes, axis_name).results
    return params.unflatten({name: jnp.multiply(x.update, UNIT) for name, x in found.items()})
