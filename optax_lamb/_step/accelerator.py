"""The order of work on a GPU or a TPU, where each kernel and each collective costs a launch.

A leaf's new buffers and its partial sums take one kernel. A few more kernels then finish the sums
of its whole group at once. Each stage is jitted, so that it is traced once for a group.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._base.leaf_options import Layout
from optax_lamb._base.xla_hints import by_platform, opaque
from optax_lamb._math.array_types import is_on_one_device, varying_axes
from optax_lamb._step import sums
from optax_lamb._step.stages import GroupResult, Leaf, LeafResult, Stages

_ROW = 32  # A partial sum has at least this many elements, where the leaf's shape allows it.
_LONG_ROW = 2**14  # XLA sums a longer row in several kernels.


def run_group(stages: Stages, group: list[Leaf]) -> GroupResult:
    ones, layout = opaque(jnp.ones(2, jnp.float32)), group[0].layout
    group = [_update_buffers(stages, leaf, ones) for leaf in group]
    if layout is None:
        return GroupResult([_finish(stages, leaf, None) for leaf in group], None)

    def measured_by(sum_partly: Callable[[Stages, Leaf, Layout], Sequence[Array]]) -> Array:
        partial_sums = [sum_partly(stages, leaf, layout) for leaf in group]
        return sums.measures_of(stages, partial_sums, layout)

    measures = lax.platform_dependent(
        tpu=lambda: measured_by(_sum_whole), default=lambda: measured_by(_sum_rows)
    )
    hidden_measures, hidden_group = sums.between_passes(measures, group)
    # Within `shard_map`, jax 0.10 types all results of a barrier as varying between the shards if
    # one of them does. The measures do not vary, and the state that logs them must not either.
    if not varying_axes(group[0].value):
        measures = hidden_measures
    rows = zip(group, hidden_group, jnp.unstack(measures), strict=True)
    # The state gets the buffers from before the barrier. If a wrapper such as `optax.MultiSteps`
    # does more work on them, that can then join the kernel which writes them.
    results = [
        _finish(stages, x, measure)._replace(buffers=leaf.buffers) for leaf, x, measure in rows
    ]
    return GroupResult(results, measures)


@jax.jit
def _update_buffers(stages: Stages, leaf: Leaf, ones: Array) -> Leaf:
    # XLA merges the kernels of small leaves if they all read one array, which must be no scalar.
    if sums.is_small(leaf.value):
        leaf = sums.depending_on(ones[0], leaf)
    return stages.update_buffers(leaf)


@jax.jit
def _finish(stages: Stages, leaf: Leaf, measure: Array | None) -> LeafResult:
    return stages.finish(leaf, measure)


@functools.partial(jax.jit, static_argnums=2)
def _sum_rows(stages: Stages, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The GPU's partial sums: the sum of each row, or for a small leaf just the squares."""
    squares = sums.squares(stages, leaf)
    # A kernel can update the buffers in place only if it holds a single reduction. Two real sums
    # are one complex sum.
    x, axes = squares[0] if len(squares) == 1 else lax.complex(*squares), _row_axes(layout)
    if sums.is_small(leaf.value):
        return [x]  # Complex too, so that on a mesh all the sums can share one collective.
    # XLA does not fuse a sum that has too few rows to occupy the GPU, so a leaf of middling size is
    # cut into many short rows. With buffers that are slow to decode, it asks for more rows still.
    middling, row = (256, 2 * _ROW) if stages.buffer_codec.decodes_slowly else (16, _ROW)
    can_be_reshaped = is_on_one_device(x) and not layout.layer_axes
    if sums.is_small(x, middling * sums.SMALL) and x.size % row == 0 and can_be_reshaped:
        return [x.reshape(-1, row).sum(1).reshape(-1, *[1] * (x.ndim - 1))]
    if len(squares) == 1 or len(axes) != 1 or sums.at_most(x.shape[axes[0]], 2**30) > _LONG_ROW:
        return [sums.long_sum(x, axes)]
    # For a complex sum a GPU loads one element at a time, and for a joint sum several. Not so on a
    # CPU, which would add up a joint sum in one long run, and lose accuracy.
    return by_platform(
        plain=lambda: [sums.long_sum(x, axes)],
        gpu=lambda: [lax.expand_dims(lax.complex(*sums.jointly(squares, axes[0])), axes)],
    )


def _row_axes(layout: Layout) -> list[int]:
    """The axes that make up a row: the last ones, until they hold `_ROW` elements together.

    A very long axis that is no multiple of 64, such as a vocabulary of 50,257, is taken last. To
    sum over it, XLA would make a padded copy of the leaf.
    """
    lengths = {axis: sums.at_most(layout.shape[axis], 2**30) for axis in layout.summed_axes[::-1]}
    axes = sorted(lengths, key=lambda axis: lengths[axis] > _LONG_ROW and lengths[axis] % 64 > 0)
    return [a for i, a in enumerate(axes) if math.prod(lengths[b] for b in axes[:i]) < _ROW]


@functools.partial(jax.jit, static_argnums=2)
def _sum_whole(stages: Stages, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The TPU's partial sums: a separate, whole sum for each operand.

    The TPU does not fuse a joint sum of both with the update of the buffers. And with row sums, it
    would spend a collective on each leaf that is sharded unlike the rest of its group.
    """
    return [sums.long_sum(x, layout.summed_axes) for x in sums.squares(stages, leaf)]
