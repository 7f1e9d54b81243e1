"""Steps one half of `(shared, layers)` at a time: the shared leaves, or those of one layer.

The optimizer sees the user's tree both times, so that names and masks work. The leaves of the other
half are masked out, as in a group of `optax.partition`. A layer keeps its first axis, with a length
of 1, so that ranks and axes mean what they do in the usual step.
"""

from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._format import LayerwiseState
from optax_lamb._math.array_types import is_trainable
from optax_lamb._math.fusion import following_sharding
from optax_lamb._state.entries import Entry, describe_by_field
from optax_lamb._tree import Params, Tree
from optax_lamb._tree.paths import with_paths
from optax_lamb._wrappers.loss_scaling import keep_type


def one_layer(layers: Tree, index: Array | int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index), layers)


class Halves:
    """The optimizer `tx`, for parameters that have the shapes of `params`."""

    def __init__(self, tx: optax.GradientTransformation, params: Tree) -> None:
        self._tx = tx
        self._no_shared, self._no_layers = jax.tree.map(lambda _: optax.MaskedNode(), params)
        half = self._no_shared, jax.eval_shape(lambda layers: one_layer(layers, 0), params[1])
        self._layer_state, paths = jax.eval_shape(tx.init, half), dict(with_paths(half))
        entries = describe_by_field(self._layer_state, half)
        # For each array of one layer's state: whether all layers share it, and if not, whether it
        # has the layers' axis already, as a moment does.
        self._is_common = [not x.value.ndim and x.path not in paths for x in entries]
        self._has_axis = [bool(x.path) and x.value.shape[:1] == (1,) for x in entries]

    def init(self, params: Tree) -> LayerwiseState:
        def for_layer(weights: Tree) -> list[Array]:
            half = self._no_shared, jax.tree.map(lambda x: x[None], weights)
            pairs = zip(jax.tree.leaves(self._tx.init(half)), self._has_axis, strict=True)
            return [x[0] if has_axis else x for x, has_axis in pairs]

        pairs = zip(jax.vmap(for_layer)(params[1]), self._is_common, strict=True)
        layers_state = self._as_layer_state([x[0] if is_common else x for x, is_common in pairs])
        state = LayerwiseState(self._tx.init((params[0], self._no_layers)), layers_state)
        weights = dict(with_paths(params))

        def sharded(entry: Entry) -> Array:
            """Under `jit`, the zeros of an Optax optimizer would be replicated."""
            weight: Any = weights.get(entry.path)
            mirrors = is_trainable(weight) and np.shape(weight) == np.shape(entry.value)
            return following_sharding(entry.value, weight) if mirrors else entry.value

        arrays = map(sharded, describe_by_field(state, params))
        return jax.tree.unflatten(jax.tree.structure(state), arrays)

    def step_shared(self, shared: Tree, state: Tree, grads: Tree) -> tuple[Tree, Tree]:
        (shared, _), state = self._step((shared, self._no_layers), state, (grads, self._no_layers))
        return shared, state

    def step_layer(
        self, index: Array, layers: Tree, state: Tree, first_state: Tree, grads: Tree
    ) -> tuple[Tree, Tree]:
        """Writes one layer's step into the stacks. Counts come from the step's `first_state`."""
        stacks, arrays = jax.tree.leaves(state), jax.tree.leaves(first_state)
        for i, stack in enumerate(stacks):
            if not self._is_common[i]:
                arrays[i] = lax.dynamic_index_in_dim(stack, index, keepdims=self._has_axis[i])
        half, grads = (self._no_shared, one_layer(layers, index)), (self._no_shared, grads)
        (_, weights), new_state = self._step(half, self._as_layer_state(arrays, state), grads)

        def written(stack: Array, x: Array) -> Array:
            return lax.dynamic_update_index_in_dim(stack, x, index, 0)

        rows = zip(stacks, jax.tree.leaves(new_state), self._is_common, strict=True)
        stacks = [new if is_common else written(stack, new) for stack, new, is_common in rows]
        return jax.tree.map(written, layers, weights), self._as_layer_state(stacks, state)

    def _step(self, half: Tree, state: Tree, grads: Tree) -> tuple[Tree, Tree]:
        updates, new_state = self._tx.update(grads, state, half)
        remedy = "`tx` sees one layer at a time, so it cannot hold an array for the whole stack."
        Params(half, allow_quantized=True).gradients(updates, "update", remedy)  # Checks shapes.
        return optax.apply_updates(half, updates), jax.tree.map(keep_type, state, new_state)

    def _as_layer_state(self, arrays: list[Array], like: Tree = None) -> Tree:
        structure = jax.tree.structure(self._layer_state if like is None else like)
        return jax.tree.unflatten(structure, arrays)
