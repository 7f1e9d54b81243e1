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
from optax_lamb._base.arrays import is_key, is_trainable, on_device, on_host
from optax_lamb._base.trees import Params, Tree, refilled, with_paths
from optax_lamb._base.xla_hints import by_platform, following_sharding, opaque
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.streaming import Arrays, Turn, one_layer, scan_layers
from optax_lamb._state.entries import Entry, describe_by_field
from optax_lamb._step.skipping import update_unless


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
        self.shapes = jax.eval_shape(
            lambda shared, layers: keys.hidden(
                (jax.tree.map(on_device, shared), one_layer(layers, 0))
            ),
            *params,
        )
        self._no_shared, self._no_layers = jax.tree.map(lambda _: optax.MaskedNode(), params)
        layer = self._no_shared, self.shapes[1]
        self._layer_state, paths = jax.eval_shape(tx.init, layer), dict(with_paths(layer))
        entries = describe_by_field(self._layer_state, layer)
        # For each array of one layer's state: whether all layers share it, and if not, whether it
        # has the layers' axis already, as a moment does.
        self._is_kept_once = [is_kept_once(x, paths) for x in entries]
        self._has_axis = [bool(x.path) and x.value.shape[:1] == (1,) for x in entries]

    def init(self, params: Tree, offload: bool) -> LayerwiseState:
        """Makes the layers' state a layer at a time, so that the device need never hold it all."""

        def for_layer(_: None, turn: Turn) -> tuple[None, None, tuple[Arrays, Arrays]]:
            stacked, kept_once = self.split(self._init((self._no_shared, turn.read)))
            stacked = {i: x[0] if self._has_axis[i] else x for i, x in stacked.items()}
            if offload:  # Without the barrier, XLA would copy equal arrays from host to host.
                stacked = jax.tree.map(on_host, opaque(stacked))
            return None, None, (stacked, kept_once)

        _, _, (stacked, kept_once) = scan_layers(for_layer, None, params[1])
        # A key in the state would otherwise equal that in the state of the shared leaves.
        kept_once = {i: keys.for_layer(x[0], 0) for i, x in kept_once.items()}
        shared_state = self._init((jax.tree.map(on_device, params[0]), self._no_layers))
        return LayerwiseState(shared_state, self.joined(stacked, kept_once))

    def split(self, state: Tree) -> tuple[Arrays, Arrays]:
        """The layers' state as its stacked arrays, and those that it keeps once, such as counts."""
        arrays = list(enumerate(jax.tree.leaves(state)))
        stacked = {i: x for i, x in arrays if not self._is_kept_once[i]}
        return stacked, {i: on_device(x) for i, x in arrays if self._is_kept_once[i]}

    def joined(self, stacked: Arrays, kept_once: Arrays) -> Tree:
        return refilled(self._layer_state, jax.tree.leaves(stacked | kept_once))

    def step_shared(self, shared: Tree, state: Tree, grads: Tree, skip: Array) -> tuple[Tree, Tree]:
        params, grads = (shared, self._no_layers), (grads, self._no_layers)
        (shared, _), state = self._step(params, state, grads, skip, self._extra_args)
        return shared, state

    def step_layer(
        self, index: Array, weights: Tree, own: Arrays, kept_once: Arrays, grads: Tree, skip: Array
    ) -> tuple[Tree, Arrays, Arrays]:
        """Returns one layer's new weights, its `own` slices of the state, and those `kept_once`."""
        arrays = {i: x if self._has_axis[i] else x[0] for i, x in own.items()}
        kept_once = {  # Layer 0 comes last, so the key that it returns is kept.
            i: jnp.where(index == 0, x, keys.for_layer(x, index)) if is_key(x) else x
            for i, x in kept_once.items()
        }
        old = (self._no_shared, weights), self.joined(arrays, kept_once)
        grads, extra_args = (self._no_shared, grads), keys.for_layer(self._extra_args, index)

        def step(skip: Array | None) -> tuple[Tree, Tree]:
            return self._step(*old, grads, skip, extra_args)

        # A CPU would read the stacked arrays in several loops while it writes them, and so copy
        # them whole for each layer. Around a condition, it copies just the layer out and back in.
        (_, weights), state = by_platform(
            plain=lambda: step(skip), cpu=lambda: lax.cond(skip, lambda: old, lambda: step(None))
        )
        arrays, kept_once = self.split(state)
        own = {i: x if self._has_axis[i] else x[None] for i, x in arrays.items()}
        return weights, own, kept_once

    def _init(self, params: Tree) -> Tree:
        params = keys.hidden(params)
        state, weights = self._tx.init(params), dict(with_paths(params))

        def sharded(entry: Entry) -> Array:
            """Under `jit`, the zeros of an Optax optimizer would be replicated."""
            weight: Any = weights.get(entry.path)
            mirrors = is_trainable(weight) and np.shape(weight) == np.shape(entry.value)
            return following_sharding(entry.value, weight) if mirrors else entry.value

        return refilled(state, [sharded(x) for x in describe_by_field(state, params)])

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
