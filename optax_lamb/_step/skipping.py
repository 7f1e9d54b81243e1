"""Skipping a step without a second copy of the state."""

import weakref
from collections.abc import Mapping
from contextvars import ContextVar

import jax
import optax
from jax import Array

from optax_lamb._base.arrays import is_16bit, is_trainable, narrow, sharded_like
from optax_lamb._base.trees import Tree
from optax_lamb._storage.masters import NO_STEP, old_if_skipped


def update_unless(
    is_skipped: Array | None,
    tx: optax.GradientTransformationExtraArgs,
    grads: Tree,
    state: Tree,
    params: Tree,
    extra_args: Mapping[str, object],
) -> tuple[Tree, Tree]:
    """`tx.update`, but on a skipped step the updates change nothing, and the state stays."""
    skip = Skip(is_skipped, state)
    token = _OFFERED.set(skip)
    try:
        updates, new_state = tx.update(grads, state, params, **extra_args)
    finally:
        _OFFERED.reset(token)
    updates = jax.tree.map(lambda x: skip.select(NO_STEP, x) if is_trainable(x) else x, updates)
    return updates, jax.tree.map(skip.select, state, jax.tree.map(_keep_type, state, new_state))


def _keep_type(old: Array, new: Array) -> Array:
    """`new` with the dtype and the sharding of `old`.

    The state of an Optax optimizer takes on those of the gradients, which we have widened.
    """
    if is_trainable(old):
        new = sharded_like(new, old)
    return narrow(new, old.dtype) if is_16bit(old) and new.dtype != old.dtype else new


class Skip:
    """Lets `update_unless` tell this package's transforms inside it that a step is skipped.

    The caller could choose between the old and the new state after the step, but that keeps both
    in memory. A transform can instead choose as it writes each array, in place, and report those
    arrays as handled. The caller chooses for the rest, so a transform that ignores this is right.

    It travels in a context variable. An extra argument of `update` would reach a line search, which
    hands it on to the user's loss function.
    """

    def __init__(self, flag: Array | None, state: Tree = None) -> None:
        self.flag = flag
        self._array_ids = _array_ids(state)
        # By the ids of the old and the new array. The references are weak, or the tracers of a
        # `lax.cond` inside the optimizer would outlive it.
        self._handled: weakref.WeakValueDictionary[tuple[int, int], Array]
        self._handled = weakref.WeakValueDictionary()

    @classmethod
    def offered_to(cls, state: Tree) -> "Skip":
        """The skip for the transform that has this state, or else one that never happens.

        A transform behind a `jit` of its own gets none, because its state holds other arrays there.
        That is as it must be: the trace may be cached, so it cannot use this step's flag.
        """
        skip = _OFFERED.get()
        return skip if skip and skip._array_ids & _array_ids(state) else cls(None)

    def report_handled(self, old: Tree, new: Tree) -> None:
        """Promises that on a skipped step, each leaf of `new` equals that of `old`."""
        for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
            if after is not before:
                self._handled[id(before), id(after)] = after

    def select(self, old: Array | float, new: Array) -> Array:
        """`old` on a skipped step and `new` otherwise, unless a transform has seen to that."""
        is_handled = (id(old), id(new)) in self._handled or new is old
        return new if is_handled else old_if_skipped(self.flag, old, new)


def _array_ids(state: Tree) -> set[int]:
    return {id(leaf) for leaf in jax.tree.leaves(state)}


_OFFERED: ContextVar[Skip | None] = ContextVar("skip", default=None)
