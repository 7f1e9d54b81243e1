"""Norms of leaves, and sums over a whole tree."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from optax_lamb import _platforms, _rules, _sums
from optax_lamb._platforms import Operands
from optax_lamb._rounding import widen
from optax_lamb._trees import Leaves, Tree


def sum_of_squares(terms: _platforms.Terms, tree: Tree, axis_name: Any, *scalars: Any) -> Array:
    """The sum over all leaves of the squares of `terms(Operands((leaf, *scalars)))`."""
    leaves = Leaves(tree)
    operands = [Operands((leaf, *scalars)) for leaf in _platforms.bundle(leaves.values)]
    layouts = _sums.layouts(leaves, None, axis_name)
    grouped, _ = _platforms.first_pass(terms, operands, layouts, _unchanged)
    subtotals = [sums.sum().astype(float) for sums in grouped]
    return _platforms.compute_once(sum(subtotals, jnp.zeros((), float)))


def _unchanged(sums: Array) -> Array:
    return sums


def _widened(operands: Operands) -> tuple[Array]:
    return (widen(operands.inputs),)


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
    leaves = Leaves(tree)
    operands = [Operands(leaf) for leaf in _platforms.bundle(leaves.values)]
    layouts = _sums.layouts(leaves, layer_axes, axis_name)
    _, norms = _platforms.first_pass(_widened, operands, layouts, _rules.root)
    return leaves.unflatten([norms[i][0] if i in norms else None for i in range(len(layouts))])
