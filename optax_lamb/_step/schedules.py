"""The order of work on a CPU, where a loop has one output and fresh scratch memory is slow.

Leaves take turns. Each is then still in cache for its second pass, and all of them can share one
scratch buffer. XLA orders work only by what depends on what, so each turn passes a *token* to the
next: a 1 that XLA cannot know before that turn has its sums.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._base.leaf_options import Layout
from optax_lamb._base.xla_hints import opaque
from optax_lamb._math.array_types import is_on_one_device, varying_axes
from optax_lamb._step import sums
from optax_lamb._step.stages import GroupResult, Leaf, LeafResult, Stages

_RUN = 8  # The elements in a partial sum. Shorter runs need more scratch; longer ones are slower.
_LANES = 8  # The elements of a run lie this far apart, so that one vector adds this many runs.
_STACK = 16  # The number of small leaves that are stacked into one array.
_STACKING_COST = 2**13  # Stacking a leaf takes about as long as a step on this many elements.
# To fuse a computation, XLA needs a bit for each pair of its operations. With buffers that are slow
# to decode, a leaf has over 300 operations, and this many leaves then take a gigabyte.
_MOST_SLOW_LEAVES = 256


def can_run(groups: list[list[Leaf]]) -> bool:
    """Whether every axis can be cut into runs: its length is known, and it is not split."""
    leaves = [group[0] for group in groups]
    arrays = jax.tree.leaves(leaves)
    is_known = all(isinstance(length, int) for x in arrays for length in np.shape(x))
    is_split = any(varying_axes(x) or any(jax.typeof(x).sharding.spec) for x in arrays)
    is_mapped = any(leaf.layout and leaf.layout.axis_names for leaf in leaves)
    return is_known and not is_split and not is_mapped


def run_groups(stages: Stages, groups: list[list[Leaf]]) -> list[GroupResult]:
    token, stacks_pay = opaque(jnp.float32(1)), _stacks_pay(groups)
    # Stacks and `_run_apart` both keep a program small enough to compile, but slow its steps down.
    must_stack = _are_too_many(stages, groups)
    is_too_long = _are_too_many(stages, [group for group in groups if not _can_stack(group)])
    found = []
    for group in groups:
        count, turns = len(group), []
        if _can_stack(group) and (must_stack or (stacks_pay and group[0].layout)):
            for start in range(0, count, _STACK):
                # The last stack is filled up with repeats, so that it needs no program of its own.
                stack = [group[i % count] for i in range(start, start + _STACK)]
                result, token = _run_stack(stages, stack, token)
                turns.append(result)
        else:
            for leaf in group:
                result, token = (_run_apart if is_too_long else _run_leaf)(stages, leaf, token)
                turns.append(result)
        results = [result for turn in turns for result in turn.leaves][:count]
        measures = [turn.measures for turn in turns if turn.measures is not None]
        found.append(GroupResult(results, jnp.concatenate(measures)[:count] if measures else None))
    return found


def _are_too_many(stages: Stages, groups: list[list[Leaf]]) -> bool:
    return stages.buffer_codec.decodes_slowly and sum(map(len, groups)) > _MOST_SLOW_LEAVES


def _can_stack(group: list[Leaf]) -> bool:
    """Whether the group has enough small leaves, on one device: a stack has only one sharding."""
    first = group[0]
    is_many = len(group) > _STACK // 2
    return is_many and sums.is_small(first.value) and is_on_one_device(first.value)


def _stacks_pay(groups: list[list[Leaf]]) -> bool:
    """Whether small leaves are so little of the tree that stacking them adds under 1/16 to a step.

    A stack is far less to compile than its leaves, but they must be copied in and out on every
    step. That is worth it for the biases of a large model, and not if the tree is mostly biases.
    """
    stacked = sum(len(group) for group in groups if _can_stack(group))
    elements = sum(len(group) * np.size(group[0].value) for group in groups)
    return 16 * stacked * _STACKING_COST <= elements


@jax.jit
def _run_stack(stages: Stages, leaves: list[Leaf], token: Array) -> tuple[GroupResult, Array]:
    """One turn for `_STACK` small leaves, as a single array."""

    @jax.jit
    def run() -> GroupResult:
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *leaves)
        return jax.vmap(lambda leaf: _run_leaf(stages, leaf, token)[0])(stack)

    # The condition is always true. But XLA does not fuse across it, and would otherwise repeat the
    # whole work in each loop that copies one leaf's result out of the stack.
    (stack,), measures = lax.cond(token > 0, run, lambda: optax.tree.zeros_like(run.eval_shape()))

    def result_at(place: Array) -> LeafResult:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, keepdims=False), stack)

    # If XLA knew the places, it would compile different loops for each one.
    results = [result_at(place) for place in opaque(list(np.arange(_STACK, dtype=np.uint32)))]
    if measures is None:
        return GroupResult(results, None), _token_after(stack.update)
    return GroupResult(results, measures[:, 0]), _token_after(measures)


@jax.jit
def _run_apart(stages: Stages, leaf: Leaf, token: Array) -> tuple[GroupResult, Array]:
    """`_run_leaf`, in a computation of its own: the branch of a condition that is always true."""

    def never_taken() -> tuple[GroupResult, Array]:
        """It hands the state on, so that XLA lets the other branch update that in place."""
        ((result,), measures), _ = optax.tree.zeros_like(_run_leaf.eval_shape(stages, leaf, token))
        result = result._replace(residual=leaf.residual, buffers=leaf.buffers)
        return GroupResult([result], measures), token

    return lax.cond(token > 0, lambda: _run_leaf(stages, leaf, token), never_taken)


@jax.jit
def _run_leaf(stages: Stages, leaf: Leaf, token: Array) -> tuple[GroupResult, Array]:
    """One turn for one leaf. Returns its result, as a group of one, and the next token."""
    layout, codec = leaf.layout, stages.master_codec
    has_room_for_master = bool(codec and codec.residual_can_hold_master)
    master_needs_scratch = leaf.residual is not None and not has_room_for_master
    # A leaf that needs little or no scratch may run at any time.
    waits = (layout is not None or master_needs_scratch) and not sums.is_small(leaf.value)
    leaf = stages.update_buffers(sums.depending_on(token, leaf) if waits else leaf)
    if layout is None:
        result = stages.finish(leaf, None)
        if waits and result.residual is not None:
            token = _token_after(result.residual)
        return GroupResult([result], None), token

    squares = sums.squares(stages, leaf, share_master=has_room_for_master)
    # LLVM vectorises a run only if its loop is short, and decoding both slow buffers and a residual
    # makes it long. Half the run doubles the partial sums, but they fit in the master's scratch.
    is_long = master_needs_scratch and stages.buffer_codec.decodes_slowly
    partial_sums = _sum_runs(squares, layout, _RUN // 2 if is_long else _RUN)
    measures = sums.measures_of(stages, [partial_sums], layout)
    measures, (leaf,) = sums.between_passes(measures, [leaf])
    result = stages.finish(leaf, measures[0])
    return GroupResult([result], measures), _token_after(measures) if waits else token


def _token_after(x: Array) -> Array:
    """A 1 that XLA cannot know before it has `x`: no magnitude is -1, but XLA does not see that."""
    return (abs(x.ravel()[:1].sum(dtype=jnp.float32)) != -1).astype(jnp.float32)


def _sum_runs(squares: list[Array], layout: Layout, run: int) -> Sequence[Array]:
    """The CPU's partial sums. It vectorises sums of short runs, but no fused sum of a whole row."""
    block, shape = run * _LANES, layout.shape
    even_axes = [axis for axis in layout.summed_axes if shape[axis] % block == 0]
    if not even_axes and (sums.is_small(squares[0]) or not layout.summed_axes):
        return squares
    axis = even_axes[-1] if even_axes else max(layout.summed_axes, key=shape.__getitem__)
    padding = [(0, -length % block if a == axis else 0) for a, length in enumerate(shape)]
    blocks = -(-shape[axis] // block)
    cut = (*shape[:axis], blocks, run, _LANES, *shape[axis + 1 :])
    runs = sums.jointly([jnp.pad(x, padding).reshape(cut) for x in squares], axis + 1)
    return [lax.collapse(x, axis, axis + 2) for x in runs]
