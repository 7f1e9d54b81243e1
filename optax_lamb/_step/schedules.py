"""The *schedules*: the order in which each platform takes leaves through the stages of a step.

The plain schedule takes one leaf after another, with no trick for XLA. It is the specification, and
runs on every platform that has no tuned one. The tuned schedules compute the same, up to the
rounding of float32 sums, in an order that compiles to a faster program.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._base.arrays import is_16bit, is_on_one_device, varying_axes, widen
from optax_lamb._base.formulas import root, square
from optax_lamb._base.leaf_options import Layout
from optax_lamb._base.xla_hints import by_platform, opaque
from optax_lamb._step.rule import GroupResult, Leaf, LeafResult, Stages


class TreeResult(NamedTuple):
    """The results of all leaves, by their names."""

    leaves: dict[str, LeafResult]
    # By the names of each group. They stay stacked, because taking them apart only to join them
    # again for the state would cost a kernel per leaf.
    measures: dict[tuple[str, ...], Array]


def run(stages: Stages, leaves: dict[str, Leaf]) -> TreeResult:
    """Takes each leaf through the stages."""
    names_by_type = collections.defaultdict(list)
    for name, leaf in leaves.items():
        types = jax.tree.structure(leaf), *map(jax.typeof, jax.tree.leaves(leaf))
        names_by_type[types].append(name)
    groups = [[leaves[name] for name in names] for names in names_by_type.values()]

    def group_by_group() -> list[GroupResult]:
        return [_run_group_on_accelerator(stages, group) for group in groups]

    def leaf_by_leaf() -> list[GroupResult]:
        return _run_on_cpu(stages, groups)

    found = by_platform(
        plain=lambda: [_run_group_plainly(stages, group) for group in groups],
        cpu=leaf_by_leaf if _can_take_turns(groups) else group_by_group,
        accelerator=group_by_group,
    )
    result = TreeResult({}, {})
    for names, group in zip(names_by_type.values(), found, strict=True):
        result.leaves.update(zip(names, group.leaves, strict=True))
        if group.measures is not None:
            result.measures[tuple(names)] = group.measures
    return result


def _run_group_plainly(stages: Stages, group: list[Leaf]) -> GroupResult:
    results, measures = zip(*(_run_plainly(stages, leaf) for leaf in group), strict=True)
    return GroupResult(list(results), jnp.stack(measures) if group[0].layout else None)


@jax.jit
def _run_plainly(stages: Stages, leaf: Leaf) -> tuple[LeafResult, Array | None]:
    leaf, measure = stages.update_buffers(leaf), None
    if layout := leaf.layout:
        sums = [square(x).sum(layout.summed_axes) for x in stages.norm_operands(leaf)]
        sums = lax.psum(sums, layout.axis_names) if layout.axis_names else sums
        measure = stages.rule.measure(sums)
    return stages.finish(leaf, measure), measure


# What both tuned schedules share.
#
# Each leaf is first shrunk to *partial sums*, in the same loop that computes the squares, and in a
# way that differs by platform. Then those are added up. Both passes compute the optimizer's
# direction, because that is cheaper than storing it, so XLA must be kept from sharing it.

_SMALL = 4096  # Up to this many elements, launching a kernel costs more than running it.
_WINDOW = 32  # The CPU adds up to this many elements of each summed axis in one running sum.


def _is_small(x: Array, limit: int = _SMALL) -> bool:
    size = math.prod(np.shape(x))
    return isinstance(size, int) and size <= limit  # Under `jax.export`, it may be symbolic.


def _at_most(length: int, most: int) -> int:
    """`min(length, most)`, where a symbolic length counts as long."""
    return min(length, most) if isinstance(length, int) else most


def _long_sum(x: Array, axes: Sequence[int]) -> Array:
    """An accurate sum over any axes, which it keeps with a length of 1.

    XLA sums one long axis as a tree of short running sums. But over several axes at once, the CPU
    puts a window of each into the same running sum, which then grows long and loses accuracy. So we
    sum only a few axes at a time, with a barrier that keeps XLA from merging those sums again.
    """
    together: list[int] = []
    for axis in sorted(axes, reverse=True):
        if math.prod(_at_most(x.shape[a], _WINDOW) for a in (*together, axis)) > _WINDOW**2:
            x, together = opaque(x.sum(together, keepdims=True)), []
        together.append(axis)
    return x.sum(together, keepdims=True)


def plain_norm(arrays: Sequence[Array]) -> Array:
    """The norm of the arrays together, by a short program. It overflows above about 1e19."""
    sums = [_long_sum(square(widen(x)), range(x.ndim)).reshape(()) for x in arrays]
    return root(jnp.stack(sums).sum()) if sums else jnp.zeros(())


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_jointly(arrays: Sequence[Array], axis: int) -> Sequence[Array]:
    """Sums one or two arrays along an axis in a single loop.

    XLA fuses a reduction of two arrays with whatever computes them. A single array it would store
    and hand to a library. So that one is summed twice, and the maximum keeps both sums in use.
    """
    zeros = (np.zeros((), arrays[0].dtype),) * 2
    pair = lax.reduce(
        (arrays[0], arrays[-1]), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis]
    )
    return list(pair) if len(arrays) == 2 else [lax.max(*pair)]


@_sum_jointly.defjvp
def _derivative_of_sums(
    axis: int, primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]
) -> tuple[Sequence[Array], Sequence[Array]]:
    """JAX's own rule would slice the axis, which it cannot do if that is split over a mesh."""
    return _sum_jointly(primals[0], axis), [x.sum(axis) for x in tangents[0]]


def _depending_on(one: Array, leaf: Leaf) -> Leaf:
    """The same leaf, multiplied by `one`: a 1 that XLA cannot see through.

    All work on the leaf then has `one` as an input, so it must wait for whatever computes that.
    """
    grad = widen(leaf.grad)
    return leaf.replace(grad=grad * one.astype(grad.dtype))


def _squares(stages: Stages, leaf: Leaf, share_master: bool = False) -> list[Array]:
    """The squares that the first pass sums.

    If both passes used one decoded master, XLA would store it in between. So unless the caller has
    room for that, the first pass decodes its own, from arrays that XLA cannot recognise.
    """
    if is_16bit(leaf.value) and not share_master:
        leaf = leaf.replace(**opaque({"value": leaf.value, "residual": leaf.residual}))
    return [square(x) for x in stages.norm_operands(leaf)]


def _measures_of(stages: Stages, partial_sums: Sequence[Sequence[Array]], layout: Layout) -> Array:
    """Adds up the partial sums of several leaves. The result has shape `(leaves, *layers)`.

    A leaf's two partial sums may come as one complex array.
    """
    axes, names = [axis + 1 for axis in layout.summed_axes], layout.axis_names
    totals = [_long_sum(jnp.stack(x), axes).squeeze(axes) for x in zip(*partial_sums, strict=True)]
    if jnp.iscomplexobj(totals[0]):
        totals = [totals[0].real, totals[0].imag]
    return stages.rule.measure(lax.psum(totals, names) if names else totals)


def _between_passes(measures: Array, leaves: list[Leaf]) -> tuple[Array, list[Leaf]]:
    """Hides from XLA that the second pass reads the same buffers as the first.

    It would otherwise notice that both compute the same direction from them, and store it.
    """
    measures, buffers = opaque((measures, [leaf.buffers for leaf in leaves]))
    return measures, [leaf.replace(buffers=x) for leaf, x in zip(leaves, buffers, strict=True)]


# The schedule on a CPU, where a loop has one output and fresh scratch memory is slow.
#
# Leaves take turns. Each is then still in cache for its second pass, and all of them can share one
# scratch buffer. XLA orders work only by what depends on what, so each turn passes a *token* to the
# next: a 1 that XLA cannot know before that turn has its sums.

_RUN = 8  # The elements in a partial sum. Shorter runs need more scratch; longer ones are slower.
_LANES = 8  # The elements of a run lie this far apart, so that one vector adds this many runs.
_BUNDLE = 16  # The number of small leaves in a *bundle*, which is stepped as one array.
_BUNDLING_COST = 2**13  # Bundling a leaf takes about as long as a step on this many elements.
# To fuse a computation, XLA needs a bit for each pair of its operations. With buffers that are slow
# to decode, a leaf has over 300 operations, and this many leaves then take a gigabyte.
_MOST_SLOW_LEAVES = 256


def _can_take_turns(groups: list[list[Leaf]]) -> bool:
    """Whether every axis can be cut into runs: its length is known, and it is not split."""
    leaves = [group[0] for group in groups]
    arrays = jax.tree.leaves(leaves)
    is_known = all(isinstance(length, int) for x in arrays for length in np.shape(x))
    is_split = any(varying_axes(x) or any(jax.typeof(x).sharding.spec) for x in arrays)
    is_mapped = any(leaf.layout and leaf.layout.axis_names for leaf in leaves)
    return is_known and not is_split and not is_mapped


def _run_on_cpu(stages: Stages, groups: list[list[Leaf]]) -> list[GroupResult]:
    token, bundles_pay = opaque(jnp.float32(1)), _bundles_pay(groups)
    # Bundles and `_run_apart` both keep a program small enough to compile, but slow its steps down.
    must_bundle = _are_too_many(stages, groups)
    is_too_long = _are_too_many(stages, [group for group in groups if not _can_bundle(group)])
    found = []
    for group in groups:
        count, turns = len(group), []
        if _can_bundle(group) and (must_bundle or (bundles_pay and group[0].layout)):
            for start in range(0, count, _BUNDLE):
                # The last bundle is filled up with repeats, so that it needs no program of its own.
                bundle = [group[i % count] for i in range(start, start + _BUNDLE)]
                result, token = _run_bundle(stages, bundle, token)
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


def _can_bundle(group: list[Leaf]) -> bool:
    """Whether the group has enough small leaves, on one device: a bundle has only one sharding."""
    first = group[0]
    is_many = len(group) > _BUNDLE // 2
    return is_many and _is_small(first.value) and is_on_one_device(first.value)


def _bundles_pay(groups: list[list[Leaf]]) -> bool:
    """Whether small leaves are so little of the tree that bundling them adds under 1/16 to a step.

    A bundle is far less to compile than its leaves, but they must be copied in and out on every
    step. That is worth it for the biases of a large model, and not if the tree is mostly biases.
    """
    bundled = sum(len(group) for group in groups if _can_bundle(group))
    elements = sum(len(group) * np.size(group[0].value) for group in groups)
    return 16 * bundled * _BUNDLING_COST <= elements


@jax.jit
def _run_bundle(stages: Stages, leaves: list[Leaf], token: Array) -> tuple[GroupResult, Array]:
    """One turn for `_BUNDLE` small leaves, as a single array."""

    @jax.jit
    def run() -> GroupResult:
        bundle = jax.tree.map(lambda *arrays: jnp.stack(arrays), *leaves)
        return jax.vmap(lambda leaf: _run_leaf(stages, leaf, token)[0])(bundle)

    # The condition is always true. But XLA does not fuse across it, and would otherwise repeat the
    # whole work in each loop that copies one leaf's result out of the bundle.
    (bundle,), measures = lax.cond(token > 0, run, lambda: optax.tree.zeros_like(run.eval_shape()))

    def result_at(place: Array) -> LeafResult:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, keepdims=False), bundle)

    # If XLA knew the places, it would compile different loops for each one.
    results = [result_at(place) for place in opaque(list(np.arange(_BUNDLE, dtype=np.uint32)))]
    if measures is None:
        return GroupResult(results, None), _token_after(bundle.update)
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
    waits = (layout is not None or master_needs_scratch) and not _is_small(leaf.value)
    leaf = stages.update_buffers(_depending_on(token, leaf) if waits else leaf)
    if layout is None:
        result = stages.finish(leaf, None)
        if waits and result.residual is not None:
            token = _token_after(result.residual)
        return GroupResult([result], None), token

    squares = _squares(stages, leaf, share_master=has_room_for_master)
    # LLVM vectorises a run only if its loop is short, and decoding both slow buffers and a residual
    # makes it long. Half the run doubles the partial sums, but they fit in the master's scratch.
    is_long = master_needs_scratch and stages.buffer_codec.decodes_slowly
    partial_sums = _sum_runs(squares, layout, _RUN // 2 if is_long else _RUN)
    measures = _measures_of(stages, [partial_sums], layout)
    measures, (leaf,) = _between_passes(measures, [leaf])
    result = stages.finish(leaf, measures[0])
    return GroupResult([result], measures), _token_after(measures) if waits else token


def _token_after(x: Array) -> Array:
    """A 1 that XLA cannot know before it has `x`: no magnitude is -1, but XLA does not see that."""
    return (abs(x.ravel()[:1].sum(dtype=jnp.float32)) != -1).astype(jnp.float32)


def _sum_runs(squares: list[Array], layout: Layout, run: int) -> Sequence[Array]:
    """The CPU's partial sums. It vectorises sums of short runs, but no fused sum of a whole row."""
    block, shape = run * _LANES, layout.shape
    even_axes = [axis for axis in layout.summed_axes if shape[axis] % block == 0]
    if not even_axes and (_is_small(squares[0]) or not layout.summed_axes):
        return squares
    axis = even_axes[-1] if even_axes else max(layout.summed_axes, key=shape.__getitem__)
    padding = [(0, -length % block if a == axis else 0) for a, length in enumerate(shape)]
    blocks = -(-shape[axis] // block)
    cut = (*shape[:axis], blocks, run, _LANES, *shape[axis + 1 :])
    runs = _sum_jointly([jnp.pad(x, padding).reshape(cut) for x in squares], axis + 1)
    return [lax.collapse(x, axis, axis + 2) for x in runs]


# The schedule on a GPU or a TPU, where each kernel and each collective costs a launch.
#
# A leaf's new buffers and its partial sums take one kernel. A few more kernels then finish the sums
# of its whole group at once. Each stage is jitted, so that it is traced once for a group.

_ROW = 32  # A partial sum has at least this many elements, where the leaf's shape allows it.
_LONG_ROW = 2**14  # XLA sums a longer row in several kernels.


def _run_group_on_accelerator(stages: Stages, group: list[Leaf]) -> GroupResult:
    ones, layout = opaque(jnp.ones(2, jnp.float32)), group[0].layout
    group = [_update_buffers(stages, leaf, ones) for leaf in group]
    if layout is None:
        return GroupResult([_finish(stages, leaf, None) for leaf in group], None)

    def measured_by(sum_partly: Callable[[Stages, Leaf, Layout], Sequence[Array]]) -> Array:
        partial_sums = [sum_partly(stages, leaf, layout) for leaf in group]
        return _measures_of(stages, partial_sums, layout)

    measures = lax.platform_dependent(
        tpu=lambda: measured_by(_sum_whole), default=lambda: measured_by(_sum_rows)
    )
    hidden_measures, hidden_group = _between_passes(measures, group)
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
    if _is_small(leaf.value):
        leaf = _depending_on(ones[0], leaf)
    return stages.update_buffers(leaf)


@jax.jit
def _finish(stages: Stages, leaf: Leaf, measure: Array | None) -> LeafResult:
    return stages.finish(leaf, measure)


@functools.partial(jax.jit, static_argnums=2)
def _sum_rows(stages: Stages, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The GPU's partial sums: the sum of each row, or for a small leaf just the squares."""
    squares = _squares(stages, leaf)
    # A kernel can update the buffers in place only if it holds a single reduction. Two real sums
    # are one complex sum.
    x, axes = squares[0] if len(squares) == 1 else lax.complex(*squares), _row_axes(layout)
    if _is_small(leaf.value):
        return [x]  # Complex too, so that on a mesh all the sums can share one collective.
    # XLA does not fuse a sum that has too few rows to occupy the GPU, so a leaf of middling size is
    # cut into many short rows. With buffers that are slow to decode, it asks for more rows still.
    middling, row = (256, 2 * _ROW) if stages.buffer_codec.decodes_slowly else (16, _ROW)
    can_be_reshaped = is_on_one_device(x) and not layout.layer_axes
    if _is_small(x, middling * _SMALL) and x.size % row == 0 and can_be_reshaped:
        return [x.reshape(-1, row).sum(1).reshape(-1, *[1] * (x.ndim - 1))]
    if len(squares) == 1 or len(axes) != 1 or _at_most(x.shape[axes[0]], 2**30) > _LONG_ROW:
        return [_long_sum(x, axes)]
    # For a complex sum a GPU loads one element at a time, and for a joint sum several. Not so on a
    # CPU, which would add up a joint sum in one long run, and lose accuracy.
    return by_platform(
        plain=lambda: [_long_sum(x, axes)],
        gpu=lambda: [lax.expand_dims(lax.complex(*_sum_jointly(squares, axes[0])), axes)],
    )


def _row_axes(layout: Layout) -> list[int]:
    """The axes that make up a row: the last ones, until they hold `_ROW` elements together.

    A very long axis that is no multiple of 64, such as a vocabulary of 50,257, is taken last. To
    sum over it, XLA would make a padded copy of the leaf.
    """
    lengths = {axis: _at_most(layout.shape[axis], 2**30) for axis in layout.summed_axes[::-1]}
    axes = sorted(lengths, key=lambda axis: lengths[axis] > _LONG_ROW and lengths[axis] % 64 > 0)
    return [a for i, a in enumerate(axes) if math.prod(lengths[b] for b in axes[:i]) < _ROW]


@functools.partial(jax.jit, static_argnums=2)
def _sum_whole(stages: Stages, leaf: Leaf, layout: Layout) -> Sequence[Array]:
    """The TPU's partial sums: a separate, whole sum for each operand.

    The TPU does not fuse a joint sum of both with the update of the buffers. And with row sums, it
    would spend a collective on each leaf that is sharded unlike the rest of its group.
    """
    return [_long_sum(x, layout.summed_axes) for x in _squares(stages, leaf)]
