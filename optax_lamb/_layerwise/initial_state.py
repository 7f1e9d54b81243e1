"""Builds a `LayerwiseState`. If it is for the host, the device holds only a little at a time."""

import collections
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import is_key, on_host
from optax_lamb._base.trees import Tree, refilled
from optax_lamb._base.xla_hints import opaque, together
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.optimizer import Optimizer, Part
from optax_lamb._layerwise.placement import belongs_on_host
from optax_lamb._layerwise.streaming import Arrays, Stack, Stacks, scan_layers


def initial_state(
    optimizer: Optimizer, layer_of: Mapping[int, str], offload: bool, params: Tree
) -> LayerwiseState:
    """`layer_of` gives the number of the layer for each leaf of a list."""
    leaves, axes = dict(enumerate(jax.tree.leaves(params))), optimizer.axes
    shared = optimizer.part(leaves.keys() - axes.keys(), is_stacked=False)
    stacked = optimizer.part(axes, is_stacked=True)
    # XLA keeps only those arrays of these two that are not replaced below.
    arrays, first_layer = (
        part.init(optimizer.as_seen({i: leaves[i] for i in part.leaves}))
        for part in (shared, stacked)
    )
    arrays |= {
        k: stacked.for_all_layers(k, x) for k, x in first_layer.items() if k not in stacked.own
    }
    if offload:
        by_layer: dict[object, Arrays] = collections.defaultdict(dict)
        for i in shared.leaves:
            by_layer[layer_of.get(i, i)][i] = leaves[i]
        arrays = _on_host(arrays) | _on_host_in_turn(optimizer, by_layer.values())
    for depth, group in optimizer.by_depth(axes).items():
        assert depth
        stacks = {i: Stack(keys.hidden(leaves[i]), axes[i]) for i in group}
        part = optimizer.part(group, is_stacked=True)
        arrays |= _of_stacks(part, stacks, first_layer, depth, offload)
    states = (refilled(x.template, [arrays[k] for k in x.entries]) for x in (shared, stacked))
    return LayerwiseState(*states)


def _on_host(arrays: Arrays) -> Arrays:
    return {k: on_host(x) if belongs_on_host(x) else x for k, x in arrays.items()}


def _on_host_in_turn(optimizer: Optimizer, layers: Iterable[Arrays]) -> Arrays:
    """The own arrays of each layer, which is not begun until those of the last have arrived."""
    arrays, latest = dict[Tree, Array](), None
    for weights in layers:
        part = optimizer.part(weights, is_stacked=False)
        weights, _ = together(weights, latest)
        new = {k: x for k, x in part.init(optimizer.as_seen(weights)).items() if k in part.own}
        new, _ = together(new, latest)  # Zeros do not depend on the weights.
        arrays |= _on_host(new)
        latest = [arrays[k] for k in new] or latest
    return arrays


def _of_stacks(part: Part, weights: Stacks, one_layer: Arrays, depth: int, offload: bool) -> Arrays:
    """The arrays of this part alone, made a layer at a time."""

    def blank(number: int, place: Tree) -> Stack:
        """XLA only allocates one that is for the host. Of equal ones, it would make copies."""
        row = part.as_slice(place, one_layer[place])
        row = jnp.zeros_like(row) if is_key(row) else jnp.full_like(row, np.int32(number))
        axis = part.axis_of(place) or 0
        array = jnp.broadcast_to(row, (*row.shape[:axis], depth, *row.shape[axis + 1 :]))
        return Stack(on_host(array) if offload else array, axis)

    def add_layer(stacks: Stacks, index: Array, layer: Arrays, _: Arrays) -> Tree:
        arrays = {k: part.as_slice(k, x) for k, x in part.init(layer).items() if k in stacks}
        # Without the barrier, XLA would copy equal arrays from host to host.
        arrays = opaque(arrays) if offload else arrays
        return {k: stacks[k].with_layer(x, index) for k, x in arrays.items()}, ({}, {}), None

    stacks = {place: blank(number, place) for number, place in enumerate(sorted(part.own))}
    stacks, _, _ = scan_layers([], add_layer, stacks, weights, ({}, {}), depth)
    return {k: x.array for k, x in stacks.items()}
