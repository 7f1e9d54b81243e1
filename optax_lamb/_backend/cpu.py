"""The order of work on a CPU, where a loop has one output and scratch is slow to fault in."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._backend import fusion, shared
from optax_lamb._backend.shared import Done, Work
from optax_lamb._tree.leaf import Layout, Leaf, varying_axes

_RUN = 8  # Shorter runs need more scratch, and longer ones are slower.
_LANES = 8  # The elements of a run lie this far apart, so that a vector adds that many runs.
_STACK = 16  # Each place in a stack needs loops of its own to copy results out.


def suits(groups: list[list[Leaf]]) -> bool:
    """Whether all axes can be cut into runs: they have known lengths, and are not split."""
    arrays = jax.tree.leaves(leaves := [group[0] for group in groups])
    split = (varying_axes(x) or any(jax.typeof(x).sharding.spec) for x in arrays)
    is_known = all(isinstance(length, int) for x in arrays for length in np.shape(x))
    return is_known and not any(split) and not any(x.layout and x.layout.axis_names for x in leaves)


def run_groups(work: Work, groups: list[list[Leaf]]) -> list[Done]:
    """One leaf after another: each is still in cache for its second pass, and all share one
    scratch buffer. The CPU orders work by data alone, so each turn hands a 1 on to the next.
    """
    found: list[Done] = []
    one = fusion.opaque(jnp.float32(1))
    for group in groups:
        count, first, turns = len(group), group[0], []
        # On a mesh, a stack would give all of its leaves one sharding.
        stacks = shared.is_small(first.value) and shared.is_on_one_device(first.value)
        size = _STACK if stacks and first.layout and count > _STACK // 2 else 1
        for start in range(0, count, size):
            batch = [group[i % count] for i in range(start, start + size)]  # Repeats fill the last.
            done, one = _run_stack(work, batch, one) if size > 1 else _run_leaf(work, batch[0], one)
            turns.append(done)
        measures = jnp.concatenate([x for x, _ in turns])[:count] if first.layout else None
        found.append((measures, [result for _, results in turns for result in results][:count]))
    return found


@jax.jit
def _run_stack(work: Work, leaves: list[Leaf], one: Array) -> tuple[Done, Array]:
    """Small leaves as one array, which is far less to compile."""

    @jax.jit
    def run() -> Done:
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *leaves)
        return jax.vmap(lambda leaf: _run_leaf(work, leaf, one)[0])(stack)

    # Outside a conditional, XLA would repeat the work in each loop that copies a result out.
    measures, (stack,) = lax.cond(one > 0, run, lambda: optax.tree.zeros_like(run.eval_shape()))
    results = [jax.tree.map(operator.itemgetter(i), stack) for i in range(_STACK)]
    return (measures[:, 0], results), _one_after(measures)


@jax.jit
def _run_leaf(work: Work, leaf: Leaf, one: Array) -> tuple[Done, Array]:
    layout, shares = leaf.layout, fusion.can_hold_master(leaf.residual)
    needs_scratch = layout or (leaf.residual is not None and not shares)
    waits = needs_scratch and not shared.is_small(leaf.value)
    leaf = work.advance(shared.tied_to(leaf, one) if waits else leaf)
    if layout is None:
        result = work.finish(leaf, None)
        return (None, [result]), _one_after(result.residual) if waits else one
    terms = shared.squares(work, leaf, share_master=shares)
    # LLVM vectorises a run only if all its work is short. Decoding both a packed buffer and a split
    # residual is not, but that master needs scratch anyway, which the shorter runs then share.
    is_long = leaf.residual is not None and not shares and shared.is_packed(leaf)
    sums = _sum_runs(terms, layout, _RUN // 2 if is_long else _RUN)
    measures = shared.second_stage(work, [sums], layout)
    measures, (leaf,) = shared.between_passes(measures, [leaf])
    return (measures, [work.finish(leaf, measures[0])]), _one_after(measures) if waits else one


def _one_after(x: Any) -> Array:
    """A 1 that XLA cannot know before it has `x`."""
    return (abs(x.ravel()[:1].sum(dtype=jnp.float32)) != -1).astype(jnp.float32)


def _sum_runs(terms: list[Array], layout: Layout, run: int) -> Sequence[Array]:
    """Sums short runs first. The CPU vectorises those, but not a fused sum over a whole row."""
    block, shape = run * _LANES, layout.shape
    even = [axis for axis in layout.summed_axes if shape[axis] % block == 0]
    if not even and (shared.is_small(terms[0]) or not layout.summed_axes):
        return terms
    axis = even[-1] if even else max(layout.summed_axes, key=shape.__getitem__)
    padding = [(0, -length % block * (a == axis)) for a, length in enumerate(shape)]
    cut = (*shape[:axis], -(-shape[axis] // block), run, _LANES, *shape[axis + 1 :])
    # XLA fuses a joint reduction with whatever computes its terms. It would store a single term and
    # hand it to a library, so that is summed twice.
    pair = tuple(jnp.pad(x, padding).reshape(cut) for x in (terms[0], terms[-1]))
    zeros = (np.zeros((), terms[0].dtype),) * 2
    found = lax.reduce(pair, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis + 1])
    return [lax.collapse(x, axis, axis + 2) for x in (found if terms[1:] else [lax.max(*found)])]
