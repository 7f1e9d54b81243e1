"""What each platform's order of work is given, and the parts that they share.

A trust ratio takes two passes over a leaf: one to sum squares, and one to apply the ratio. Both
compute the direction, which is cheaper than storing it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._backend.fusion import opaque
from optax_lamb._math.formulas import square
from optax_lamb._math.rounding import widen
from optax_lamb._tree import Layout, Leaf, Record, Stepped, is_half

_SMALL = 4096  # Up to this many elements, launching a kernel costs more than running it.
_WINDOW = 32  # The CPU adds up to this many elements of each summed axis in one running sum.
Done = tuple[Array | None, list[Stepped]]  # The measures of some leaves, stacked, and the results.


class Work(Record):
    """The stages that each leaf goes through."""

    def advance(self, leaf: Leaf) -> Leaf:
        """Writes the new buffers."""
        return leaf

    def terms(self, leaf: Leaf) -> Sequence[Array]:
        """One or two arrays whose squares are summed, if the leaf has a layout."""
        raise NotImplementedError

    def measure(self, *sums: Array) -> Array:
        """A ratio or a norm, element by element from those sums."""
        return sums[0]

    def finish(self, leaf: Leaf, measure: Array | None) -> Stepped:
        """The second pass."""
        return Stepped(measure)


def is_on_one_device(x: Array) -> bool:
    return jax.typeof(x).sharding.mesh.size <= 1


def is_small(x: Array, times: int = 1) -> bool:
    size = math.prod(np.shape(x))
    return isinstance(size, int) and size <= times * _SMALL  # `jax.export` has symbolic sizes.


def is_packed(leaf: Leaf) -> bool:
    """Such a buffer takes many operations to decode, which changes what XLA is willing to fuse."""
    return any(jnp.issubdtype(x.dtype, jnp.integer) for x in leaf.buffers)


def at_most(length: int, most: int) -> int:
    return min(length, most) if isinstance(length, int) else most


def long_sum(x: Array, axes: Sequence[int]) -> Array:
    """An accurate sum over any axes, which it keeps with a length of 1.

    XLA sums one long axis as a tree. Over several axes, the CPU's running sum grows to the product
    of their windows, so they take turns. The barrier keeps XLA from merging the turns.
    """
    turn: list[int] = []
    for axis in sorted(axes, reverse=True):
        if math.prod(at_most(x.shape[a], _WINDOW) for a in (*turn, axis)) > _WINDOW**2:
            x, turn = opaque(x.sum(turn, keepdims=True)), []
        turn.append(axis)
    return x.sum(turn, keepdims=True)


def tied_to(leaf: Leaf, one: Array) -> Leaf:
    """The same leaf, but XLA must read `one`, a 1 that it cannot foresee, to work on it."""
    field, x = ("value", widen(leaf.value)) if leaf.grad is None else ("grad", widen(leaf.grad))
    return leaf.replace(**{field: x * one.astype(x.dtype)})


def squares(work: Work, leaf: Leaf, share_master: bool = False) -> list[Array]:
    """The first pass forms a master of its own, because XLA would store one that both use."""
    if is_half(leaf.value) and not share_master:
        leaf = leaf.replace(**opaque({"value": leaf.value, "residual": leaf.residual}))
    return [square(x) for x in work.terms(leaf)]


def second_stage(work: Work, partial_sums: Sequence[Sequence[Array]], layout: Layout) -> Array:
    """Finishes the sums of some leaves together. Their measures have shape `(leaves, *layers)`."""
    axes, names = [axis + 1 for axis in layout.summed_axes], layout.axis_names
    totals = [long_sum(jnp.stack(x), axes).squeeze(axes) for x in zip(*partial_sums, strict=True)]
    return work.measure(*(lax.psum(totals, names) if names else totals))


def between_passes(measures: Array, leaves: list[Leaf]) -> tuple[Array, list[Leaf]]:
    """Without this, XLA would see that both passes share the direction, and store it."""
    measures, buffers = opaque((measures, [leaf.buffers for leaf in leaves]))
    return measures, [leaf.replace(buffers=x) for leaf, x in zip(leaves, buffers, strict=True)]
