"""One step of all leaves: each is decoded, given to the rule, and encoded again."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._backend import LeafResult, Task, TreeResult, run
from optax_lamb._backend.fusion import compute_once_on_cpu, salted
from optax_lamb._engine.rule import Rule, Values
from optax_lamb._math.formulas import cast_like, root
from optax_lamb._math.randomness import Dice, salt
from optax_lamb._store import (
    NO_STEP,
    WIDE,
    BufferCodec,
    MasterCodec,
    Skip,
    decode_master,
    old_if_skipped,
)
from optax_lamb._store.buffer_codec import Arrays
from optax_lamb._tree import Layout, Leaf, Params, Tree, dtype_of, is_half, static
from optax_lamb._tree.placement import sharded_like


class StoredMasters(NamedTuple):
    """What a step needs of the masters' piece of the state."""

    codec: MasterCodec | None  # None if the transform returns its steps in full precision.
    residuals: Mapping[str, Array]  # Of the leaves that have one.
    seed: Array | None = None  # None unless the codec rounds at random.


class StoredBuffers(NamedTuple):
    """What a step needs of the buffers' piece of the state."""

    codec: BufferCodec
    fields: Mapping[str, Mapping[str, Array]]  # By the name of the field, and then of the leaf.
    dice: Dice | None = None  # None unless the codec rounds at random.


def step_leaves(
    rule: Rule,
    tree: Params,
    grads: Mapping[str, Array],
    skip: Skip,
    masters: StoredMasters,
    buffers: StoredBuffers = StoredBuffers(WIDE, {}),  # noqa: B008
    decaying: frozenset[str] = frozenset(),
    layouts: Mapping[str, Layout] | None = None,
) -> TreeResult:
    """Steps each leaf that has a gradient. Those that have a layout get a trust ratio."""
    leaves = {}
    for name, grad in grads.items():
        param = tree.floats[name]
        if masters.codec and is_half(param):
            _check_update_dtype(masters.codec.update_dtype, name, dtype_of(param))
        leaves[name] = Leaf(
            param,
            grad,
            masters.residuals.get(name),
            tuple(field[name] for field in buffers.fields.values()),
            master_salt=None if masters.seed is None else salt(name, "param"),
            buffer_salts=()
            if buffers.dice is None
            else tuple(salt(name, x) for x in buffers.fields),
            decays=name in decaying,
            layout=layouts.get(name) if layouts else None,
        )
    master_seed, buffer_dice = jax.tree.map(compute_once_on_cpu, (masters.seed, buffers.dice))
    task = _StepTask(rule, skip.flag, master_seed, buffer_dice, masters.codec, buffers.codec)
    results = run(task, leaves)
    for name, leaf in leaves.items():
        new = results.leaves[name]
        skip.report_handled((leaf.residual, leaf.buffers), (new.residual, new.buffers))
        if masters.codec and is_half(leaf.value):
            skip.report_handled(NO_STEP, new.update)
    return results


def updates_tree(tree: Params, results: TreeResult, grads: Tree, codec: MasterCodec | None) -> Tree:
    """What `update` returns.

    With a master codec these are final updates, so every leaf must have one. Without, another
    transform follows, and a leaf that took no step gets None.
    """
    updates = {name: x.update for name, x in results.leaves.items()}
    if codec is None:
        return tree.unflatten(updates)
    return tree.complete_updates(updates, grads, codec.update_dtype)


def _check_update_dtype(update_dtype: np.dtype | None, name: str, dtype: np.dtype) -> None:
    if update_dtype not in (None, jnp.float32, dtype):
        raise ValueError(
            f"`update_dtype` is {update_dtype}, but leaf '{name}' is {dtype}. Use None or float32."
        )


class _StepTask(Task):
    """Puts the codecs around each method of a rule."""

    rule: Rule
    skip: Array | None
    master_seed: Array | None
    buffer_dice: Dice | None
    master_codec: MasterCodec | None = static(None)
    buffer_codec: BufferCodec = static(WIDE)

    def update_buffers(self, leaf: Leaf) -> Leaf:
        if not leaf.buffers:
            return leaf
        rule, x = self._decode(leaf)
        encoded = _encode_buffers(self._codec_for(leaf), rule.new_buffers(x), self._dice_for(leaf))
        pairs = zip(leaf.buffers, encoded, strict=True)
        buffers = tuple(
            old_if_skipped(self.skip, old, sharded_like(new, old)) for old, new in pairs
        )
        return leaf.replace(buffers=buffers, old_buffers=leaf.buffers)

    def norm_operands(self, leaf: Leaf) -> tuple[Array, Array]:
        rule, x = self._decode(leaf, for_norm=True)
        return rule.norm_operands(x)

    def measure(self, *sums: Array) -> Array:
        return self.rule.ratio(*map(root, sums))

    def finish(self, leaf: Leaf, measure: Array | None) -> LeafResult:
        rule, x = self._decode(leaf)
        if self._codec_for(leaf).is_biased:  # Compute the new buffers again, unrounded.
            x = x._replace(buffers=rule.new_buffers(x._replace(buffers=x.old_buffers)))
        if measure is not None and leaf.layout and leaf.layout.layer_axes:
            measure = jnp.expand_dims(measure, leaf.layout.summed_axes)
        step = rule.step(x, cast_like(x.weight, 1.0 if measure is None else measure))
        if self.master_codec is None:
            return LeafResult(step, None, leaf.buffers)
        if not is_half(leaf.value):
            return LeafResult(sharded_like(step, leaf.value), None, leaf.buffers)
        seed = None if self.master_seed is None else salted(self.master_seed, leaf.master_salt)
        update, residual = _encode_master(
            self.master_codec, leaf.value, leaf.residual, x.weight, step, seed, self.skip
        )
        return LeafResult(update, residual, leaf.buffers)

    def decodes_buffers_slowly(self) -> bool:
        return self.buffer_codec.decodes_slowly

    def keeps_master_in_residual(self, leaf: Leaf) -> bool:
        codec = self.master_codec
        return leaf.residual is not None and codec is not None and codec.residual_can_hold_master

    def _codec_for(self, leaf: Leaf) -> BufferCodec:
        return self.buffer_codec.for_param(leaf.value)

    def _dice_for(self, leaf: Leaf) -> list[Dice]:
        if self.buffer_dice is None:
            return []
        seed, step = self.buffer_dice
        return [Dice(salted(seed, salt), step) for salt in leaf.buffer_salts]

    def _decode(self, leaf: Leaf, for_norm: bool = False) -> tuple[Rule, Values]:
        """The rule as it applies to this leaf, and the leaf's values."""
        weight = decode_master(
            self.master_codec or MasterCodec(), leaf.value, leaf.residual, self.skip
        )
        codec = self._codec_for(leaf)
        grad = codec.limit_gradient(jnp.asarray(leaf.grad, weight.dtype))
        buffers, old_buffers = (
            _decode_buffers(codec, stored, weight.dtype, for_norm) if stored else ()
            for stored in (leaf.buffers, leaf.old_buffers)
        )
        rule = self.rule if leaf.decays else self.rule.replace(weight_decay=None)
        return cast_like(weight, rule), Values(weight, grad, buffers, old_buffers)


# The codecs are most of what there is to trace, and every pass of every order of work calls them.
# These wrappers trace them once for each type of leaf. Being inlined, they leave no mark on XLA.


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def _decode_buffers(codec: BufferCodec, stored: Arrays, dtype: np.dtype, for_norm: bool) -> Arrays:
    return tuple(x.astype(dtype) for x in codec.decode(stored, for_norm))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _encode_buffers(codec: BufferCodec, values: Arrays, dice: Sequence[Dice]) -> Arrays:
    return codec.encode(values, dice)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _encode_master(codec: MasterCodec, *arrays: Array) -> tuple[Array, Array | None]:
    return codec.encode(*arrays)
