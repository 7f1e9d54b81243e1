"""The order of work on a GPU or a TPU, where each kernel and each collective costs a launch."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._backend import fusion, shared
from optax_lamb._backend.shared import Done, Work
from optax_lamb._tree.leaf import Layout, Leaf, varying_axes

_ROW = 32  # The first stage of a sum reduces at least this many elements, where it can.
_finish = jax.jit(lambda work, leaf, measure: work.finish(leaf, measure))


def run_group(work: Work, group: list[Leaf]) -> Done:
    """A leaf's buffers and first sums are one kernel, and a few more finish the sums of all."""
    ones, layout = fusion.opaque(jnp.ones(2, jnp.float32)), group[0].layout
    group = [_advance(work, leaf, ones) for leaf in group]
    if layout is None:
        return None, [_finish(work, leaf, None) for leaf in group]

    def by(stage: Callable[[Work, Leaf, Layout], Sequence[Array]]) -> Callable[[], Array]:
        return lambda: shared.second_stage(work, [stage(work, x, layout) for x in group], layout)

    measures = lax.platform_dependent(tpu=by(_sum_whole), default=by(_sum_rows))
    fenced, reread = shared.between_passes(measures, group)
    # On jax 0.10, a barrier would make the measures vary as the shards do.
    measures = measures if varying_axes(group[0].value) else fenced
    # The state gets the buffers from before the barrier, so that a wrapper's work on them fuses.
    rows = zip(group, reread, jnp.unstack(measures), strict=True)
    return measures, [_finish(work, x, m)._replace(buffers=leaf.buffers) for leaf, x, m in rows]


@jax.jit
def _advance(work: Work, leaf: Leaf, ones: Array) -> Leaf:
    """XLA merges the kernels of small leaves if they read a common array that is no scalar."""
    return work.advance(shared.tied_to(leaf, ones[0]) if shared.is_small(leaf.value) else leaf)


@functools.partial(jax.jit, static_argnums=2)
def _sum_rows(work: Work, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The GPU's first stage: row sums, or for a small leaf just the squares."""
    terms = shared.squares(work, leaf)
    if shared.is_small(leaf.value):
        return terms
    # The kernel updates the moments in place only if it holds a single reduction, and a complex
    # sum is two real ones.
    x = terms[0] if len(terms) == 1 else lax.complex(*terms)
    # XLA fuses no sum with too few rows to fill the GPU, so a lesser leaf is cut into short ones.
    is_whole = shared.is_on_one_device(x) and not layout.layer_axes
    times, row = (256, 2 * _ROW) if shared.is_packed(leaf) else (16, _ROW)
    if shared.is_small(x, times) and x.size % row == 0 and is_whole:
        x = x.reshape(-1, row).sum(1).reshape(-1, *[1] * (x.ndim - 1))
    else:
        x = shared.long_sum(x, _row_axes(layout))
    return [x] if len(terms) == 1 else [x.real, x.imag]


def _row_axes(layout: Layout) -> list[int]:
    """The last axes, but not one so long and uneven that XLA would pad a copy of the leaf."""
    lengths = {axis: shared.at_most(layout.shape[axis], 2**30) for axis in layout.summed_axes[::-1]}
    axes = sorted(lengths, key=lambda axis: lengths[axis] > 2**14 and lengths[axis] % 64 > 0)
    return [a for i, a in enumerate(axes) if math.prod(lengths[b] for b in axes[:i]) < _ROW]


@functools.partial(jax.jit, static_argnums=2)
def _sum_whole(work: Work, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The TPU's first stage. It does not fuse a joint reduction with the moments, and it would
    spend a collective on each leaf whose row sums are sharded unlike the rest of its group.
    """
    return [shared.long_sum(x, layout.summed_axes) for x in shared.squares(work, leaf)]
