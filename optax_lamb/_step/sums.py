"""The pieces that both tuned orders use to sum squares in the first pass.

Each leaf is first shrunk to *partial sums*, in the same loop that computes the squares, and in a
way that differs by platform. Then those are added up. Both passes compute the
optimizer's direction, because that is cheaper than storing it, so XLA must be kept from sharing it.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import widen
from optax_lamb._base.formulas import root, square
from optax_lamb._base.leaf_options import Layout
from optax_lamb._base.xla_hints import opaque
from optax_lamb._math.array_types import is_half
from optax_lamb._step.stages import Leaf, Stages

SMALL = 4096  # Up to this many elements, launching a kernel costs more than running it.
_WINDOW = 32  # The CPU adds up to this many elements of each summed axis in one running sum.


def is_small(x: Array, limit: int = SMALL) -> bool:
    size = math.prod(np.shape(x))
    return isinstance(size, int) and size <= limit  # Under `jax.export`, it may be symbolic.


def at_most(length: int, most: int) -> int:
    """`min(length, most)`, where a symbolic length counts as long."""
    return min(length, most) if isinstance(length, int) else most


def long_sum(x: Array, axes: Sequence[int]) -> Array:
    """An accurate sum over any axes, which it keeps with a length of 1.

    XLA sums one long axis as a tree of short running sums. But over several axes at once, the CPU
    puts a window of each into the same running sum, which then grows long and loses accuracy. So we
    sum only a few axes at a time, with a barrier that keeps XLA from merging those sums again.
    """
    together: list[int] = []
    for axis in sorted(axes, reverse=True):
        if math.prod(at_most(x.shape[a], _WINDOW) for a in (*together, axis)) > _WINDOW**2:
            x, together = opaque(x.sum(together, keepdims=True)), []
        together.append(axis)
    return x.sum(together, keepdims=True)


def plain_norm(arrays: Sequence[Array]) -> Array:
    """The norm of the arrays together, by a short program. It overflows above about 1e19."""
    sums = [long_sum(square(widen(x)), range(x.ndim)).reshape(()) for x in arrays]
    return root(jnp.stack(sums).sum()) if sums else jnp.zeros(())


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def jointly(arrays: Sequence[Array], axis: int) -> Sequence[Array]:
    """Sums one or two arrays along an axis in a single loop.

    XLA fuses a reduction of two arrays with whatever computes them. A single array it would store
    and hand to a library. So that one is summed twice, and the maximum keeps both sums in use.
    """
    zeros = (np.zeros((), arrays[0].dtype),) * 2
    pair = lax.reduce(
        (arrays[0], arrays[-1]), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis]
    )
    return list(pair) if len(arrays) == 2 else [lax.max(*pair)]


@jointly.defjvp
def _derivative_of_sums(
    axis: int, primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]
) -> tuple[Sequence[Array], Sequence[Array]]:
    """JAX's own rule would slice the axis, which it cannot do if that is split over a mesh."""
    return jointly(primals[0], axis), [x.sum(axis) for x in tangents[0]]


def depending_on(one: Array, leaf: Leaf) -> Leaf:
    """The same leaf, multiplied by `one`: a 1 that XLA cannot see through.

    All work on the leaf then has `one` as an input, so it must wait for whatever computes that.
    """
    grad = widen(leaf.grad)
    return leaf.replace(grad=grad * one.astype(grad.dtype))


def squares(stages: Stages, leaf: Leaf, share_master: bool = False) -> list[Array]:
    """The squares that the first pass sums.

    If both passes used one decoded master, XLA would store it in between. So unless the caller has
    room for that, the first pass decodes its own, from arrays that XLA cannot recognise.
    """
    if is_half(leaf.value) and not share_master:
        leaf = leaf.replace(**opaque({"value": leaf.value, "residual": leaf.residual}))
    return [square(x) for x in stages.norm_operands(leaf)]


def measures_of(stages: Stages, partial_sums: Sequence[Sequence[Array]], layout: Layout) -> Array:
    """Adds up the partial sums of several leaves. The result has shape `(leaves, *layers)`.

    A leaf's two partial sums may come as one complex array.
    """
    axes, names = [axis + 1 for axis in layout.summed_axes], layout.axis_names
    totals = [long_sum(jnp.stack(x), axes).squeeze(axes) for x in zip(*partial_sums, strict=True)]
    if jnp.iscomplexobj(totals[0]):
        totals = [totals[0].real, totals[0].imag]
    return stages.rule.measure(lax.psum(totals, names) if names else totals)


def between_passes(measures: Array, leaves: list[Leaf]) -> tuple[Array, list[Leaf]]:
    """Hides from XLA that the second pass reads the same buffers as the first.

    It would otherwise notice that both compute the same direction from them, and store it.
    """
    measures, buffers = opaque((measures, [leaf.buffers for leaf in leaves]))
    return measures, [leaf.replace(buffers=x) for leaf, x in zip(leaves, buffers, strict=True)]
