"""Builds a `LayerwiseState`. If it is for the host, the device holds only a little at a time."""

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._base.arrays import on_host
from optax_lamb._base.trees import Tree, refilled
from optax_lamb._base.xla_hints import opaque, together
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.optimizer import Optimizer, Part
from optax_lamb._layerwise.streaming import Arrays, Stack, Stacks, scan_layers


def initial_state(optimizer: Optimizer, offload: bool, params: Tree) -> LayerwiseState:
    leaves, axes = dict(enumerate(jax.tree.leaves(params))), optimizer.axes
    shared = optimizer.as_seen({i: x for i, x in leaves.items() if i not in axes})
    whole = optimizer.part(axes, is_stacked=True)
    # XLA keeps only the small arrays of this, since the loops below replace all others.
    first_layer = whole.init(optimizer.as_seen({i: leaves[i] for i in axes}))
    arrays = {k: whole.for_all_layers(k, x) for k, x in first_layer.items() if k not in whole.own}
    shared_state = optimizer.init_part(shared)
    if offload:
        shared_state, arrays = _sent_in_turn((shared_state, arrays))
    for depth, group in optimizer.by_depth(axes).items():
        assert depth
        stacks = {i: Stack(keys.hidden(leaves[i]), axes[i]) for i in group}
        part = optimizer.part(group, is_stacked=True)
        arrays |= _of_stacks(part, stacks, first_layer, depth, offload)
    layers_state = refilled(whole.template, [arrays[place] for place in whole.entries])
    return LayerwiseState(shared_state, layers_state)


def _sent_in_turn(tree: Tree) -> Tree:
    """All arrays but the scalars, on the host. Each one waits until the previous has arrived."""
    arrays, structure = jax.tree.flatten(tree)
    previous = None
    for index in (index for index, x in enumerate(arrays) if x.ndim):
        x, _ = together(arrays[index], previous)
        previous = arrays[index] = on_host(x)
    return jax.tree.unflatten(structure, arrays)


def _of_stacks(part: Part, weights: Stacks, one_layer: Arrays, depth: int, offload: bool) -> Arrays:
    """The arrays of this part alone, made a layer at a time."""

    def blank(place: Tree) -> Stack:
        """XLA only allocates one that is for the host."""
        zeros = jnp.zeros_like(part.as_slice(place, one_layer[place]))
        axis = part.axis_of(place) or 0
        zeros = jnp.broadcast_to(zeros, (*zeros.shape[:axis], depth, *zeros.shape[axis + 1 :]))
        return Stack(on_host(zeros) if offload else zeros, axis)

    def add_layer(stacks: Stacks, index: Array, layer: Arrays, _: Arrays) -> Tree:
        arrays = {k: part.as_slice(k, x) for k, x in part.init(layer).items() if k in stacks}
        # Without the barrier, XLA would copy equal arrays from host to host.
        arrays = opaque(arrays) if offload else arrays
        return {k: stacks[k].with_layer(x, index) for k, x in arrays.items()}, ({}, {}), None

    stacks, _, _ = scan_layers(
        [], add_layer, {k: blank(k) for k in part.own}, weights, ({}, {}), depth
    )
    return {k: x.array for k, x in stacks.items()}
