"""Runs an optimizer on the shared leaves of `(shared, layers)`, or on those of one layer.

The optimizer sees the user's tree both times, so that names and masks work. The other leaves are
masked out, as in a group of `optax.partition`. A layer keeps its first axis, with a length of 1, so
that ranks and axes mean what they do in the standard training step.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._analysis.dependence import is_kept_once
from optax_lamb._base.arrays import is_key, is_trainable
from optax_lamb._base.trees import Params, Tree, refilled, with_paths
from optax_lamb._base.xla_hints import by_platform, following_sharding
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import keys
from optax_lamb._state.entries import Entry, describe_by_field
from optax_lamb._step.skipping import update_unless


def one_layer(layers: Tree, index: Array | int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index), layers)


class LayerOptimizer:
    """The optimizer `tx`, for parameters that have the shapes of `params`.

    Attributes:
        shapes: The shared leaves and one layer, as `tx` sees them.
    """

    def __init__(
        self,
        tx: optax.GradientTransformationExtraArgs,
        params: Tree,
        extra_args: Mapping[str, object],
    ) -> None:
        self._tx, self._extra_args = tx, extra_args
        self.shapes = jax.eval_shape(lambda x: keys.hidden((x[0], one_layer(x[1], 0))), params)
        self._no_shared, self._no_layers = jax.tree.map(lambda _: optax.MaskedNode(), params)
        layer = self._no_shared, self.shapes[1]
        self._layer_state, paths = jax.eval_shape(tx.init, layer), dict(with_paths(layer))
        entries = describe_by_field(self._layer_state, layer)
        # For each array of one layer's state: whether all layers share it, and if not, whether it
        # has the layers' axis already, as a moment does.
        self._is_kept_once = [is_kept_once(x, paths) for x in entries]
        self._has_axis = [bool(x.path) and x.value.shape[:1] == (1,) for x in entries]

    def init(self, params: Tree) -> LayerwiseState:
        params = keys.hidden(params)

        def for_layer(weights: Tree) -> list[Array]:
            layer = self._no_shared, jax.tree.map(lambda x: x[None], weights)
            pairs = zip(jax.tree.leaves(self._tx.init(layer)), self._has_axis, strict=True)
            return [x[0] if has_axis else x for x, has_axis in pairs]

        pairs = zip(jax.vmap(for_layer)(params[1]), self._is_kept_once, strict=True)
        # A key in the state would otherwise equal that in the state of the shared leaves.
        arrays = [keys.for_layer(x[0], 0) if is_kept_once else x for x, is_kept_once in pairs]
        layers_state = refilled(self._layer_state, arrays)
        state = LayerwiseState(self._tx.init((params[0], self._no_layers)), layers_state)
        weights = dict(with_paths(params))

        def sharded(entry: Entry) -> Array:
            """Under `jit`, the zeros of an Optax optimizer would be replicated."""
            weight: Any = weights.get(entry.path)
            mirrors = is_trainable(weight) and np.shape(weight) == np.shape(entry.value)
            return following_sharding(entry.value, weight) if mirrors else entry.value

        entries = describe_by_field(state, params)
        return refilled(state, [sharded(x) for x in entries])

    def step_shared(self, shared: Tree, state: Tree, grads: Tree, skip: Array) -> tuple[Tree, Tree]:
        params, grads = (shared, self._no_layers), (grads, self._no_layers)
        (shared, _), state = self._step(params, state, grads, skip, self._extra_args)
        return shared, state

    def step_layer(
        self, index: Array, layers: Tree, state: Tree, first_state: Tree, grads: Tree, skip: Array
    ) -> tuple[Tree, Tree]:
        """Writes one layer's step into the stacked arrays. Counts come from the `first_state`."""
        stacked, arrays = jax.tree.leaves(state), jax.tree.leaves(first_state)
        for i, x in enumerate(arrays):
            if not self._is_kept_once[i]:
                arrays[i] = lax.dynamic_index_in_dim(stacked[i], index, keepdims=self._has_axis[i])
            elif is_key(x):  # Layer 0 comes last, so the key that it returns is kept.
                arrays[i] = jnp.where(index == 0, x, keys.for_layer(x, index))
        params, grads = (self._no_shared, one_layer(layers, index)), (self._no_shared, grads)
        extra_args = keys.for_layer(self._extra_args, index)
        old = params, refilled(state, arrays)

        def step(skip: Array | None) -> tuple[Tree, Tree]:
            return self._step(*old, grads, skip, extra_args)

        # A CPU would read the stacked arrays in several loops while it writes them, and so copy
        # them whole for each layer. Around a condition, it copies just the layer out and back in.
        (_, weights), state = by_platform(
            plain=lambda: step(skip), cpu=lambda: lax.cond(skip, lambda: old, lambda: step(None))
        )

        def written(whole: Array, x: Array) -> Array:
            return lax.dynamic_update_index_in_dim(whole, x, index, 0)

        triples = zip(stacked, jax.tree.leaves(state), self._is_kept_once, strict=True)
        arrays = [x if is_kept_once else written(whole, x) for whole, x, is_kept_once in triples]
        return jax.tree.map(written, layers, weights), refilled(state, arrays)

    def with_old_counts_if(self, skip: Array, state: Tree, first_state: Tree) -> Tree:
        """The layers' state. If a step is given up after their turn, they must not count it."""
        triples = zip(*map(jax.tree.leaves, (first_state, state)), self._is_kept_once, strict=True)
        arrays = [
            jnp.where(skip, old, x) if is_kept_once else x for old, x, is_kept_once in triples
        ]
        return refilled(state, arrays)

    def _step(
        self,
        params: Tree,
        state: Tree,
        grads: Tree,
        skip: Array | None,
        extra_args: Mapping[str, object],
    ) -> tuple[Tree, Tree]:
        visible = keys.hidden(params)
        updates, new_state = update_unless(skip, self._tx, grads, state, visible, extra_args)
        tree = Params(params, allow_quantized=True)
        remedy = "`tx` sees one layer at a time, so it cannot hold an array for all layers."
        updates = tree.gradients(updates, "update", remedy)
        stepped = optax.apply_updates({name: tree.floats[name] for name in updates}, updates)
        # An Optax optimizer keeps moments for integer leaves too, and would turn those into floats.
        fixed = {path for name, path in tree.paths.items() if not is_trainable(tree.leaves[name])}
        pairs = zip(describe_by_field(state, visible), jax.tree.leaves(new_state), strict=True)
        arrays = [old.value if old.path in fixed else new for old, new in pairs]
        return tree.unflatten(tree.leaves | stepped), refilled(state, arrays)
