"""The loop over stacked layers, any of which may be in the host's memory.

XLA can only slice a host array, or overwrite a slice of it. Any other operation on it would run on
the host's CPU, and a copy would double the host's memory. So only this file touches such arrays.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import in_memory_of, is_on_host, on_device, varying_axes
from optax_lamb._base.trees import Tree, refilled
from optax_lamb._base.xla_hints import opaque

Arrays = dict[int, Array]  # Some of a tree's arrays, by their index in it.
UNCHANGED: tuple[Arrays, Arrays] = {}, {}  # No weights and no state.


class Turn(NamedTuple):
    """One layer's arrays, on the device. They keep their first axis, with a length of 1."""

    layer_index: Array
    read: Tree
    weights: Arrays
    fetch_state: Callable[[], Arrays]  # Call it as late as possible.
    # None, unless the previous layer is on its way to the host. Then this returns its argument once
    # that layer has arrived. Fetching can only start from then on, so a function that calls this
    # halfway through its work hides one transfer behind each half.
    after_sending: Callable[[Tree], Tree] | None


def scan_layers(
    function: Callable[[Tree, Turn], tuple[Tree, Tree, Tree]],
    carry: Tree,
    read: Tree,
    changed: tuple[Arrays, Arrays] = UNCHANGED,
    reverse: bool = False,
) -> tuple[Tree, tuple[Arrays, Arrays], Tree]:
    """Like `lax.scan` over the stacked arrays in `read`, and the weights and state in `changed`.

    `function(carry, turn)` returns the carry, the layer's new weights and state, and a result. This
    returns the last carry, the `changed` arrays, which it updates in place, and all the results.

    While the device works on one layer, the previous one goes back to the host. Then the next one
    is fetched, and this one's state. The first turn has no previous layer, and the last no next
    one. Their indices are clamped, so one layer too many goes each way, which does no harm.
    """
    depth = len(jax.tree.leaves((read, changed))[0])
    first, last, direction = (depth - 1, 0, -1) if reverse else (0, depth - 1, 1)

    def fetch_from_host(stacked: Tree, index: Array | int) -> Arrays:
        arrays = enumerate(jax.tree.leaves(stacked))
        return {i: one_layer(x, index) for i, x in arrays if is_on_host(x)}

    def take_turn(loop: Tree, _: None) -> tuple[Tree, Tree]:
        index, carry, changed, fetched, unsent = loop
        # All reading comes after this. To read the old arrays, XLA would have to copy them.
        changed = _with_layer(changed, unsent, index - direction)

        def after_sending(value: Tree) -> Tree:
            nonlocal changed
            arrays = dict(enumerate(jax.tree.leaves(changed)))
            value, sent = _together(value, {i: arrays[i] for i in unsent})
            changed = refilled(changed, list((arrays | sent).values()))
            return value

        def fetch_next() -> Arrays:
            # Without the casts, XLA would take this from the loop's next count. It counts in place,
            # and so would first wait for every transfer that uses this count.
            following = (index.astype("int16") + direction).astype("int32")
            return fetch_from_host((read, changed[0]), following)

        def fetch_state() -> Arrays:
            """XLA takes a transfer for short, and would hide some only behind the optimizer."""
            state = one_layer(changed[1], index)
            if unsent:
                state, arrived = _together(state, fetch_next())
                ahead.update(arrived)
            return state

        arrays = enumerate(jax.tree.leaves((read, changed[0])))
        own = [fetched[i] if i in fetched else one_layer(x, index) for i, x in arrays]
        own_read, weights = refilled((read, changed[0]), own)
        turn = Turn(index, own_read, weights, fetch_state, after_sending if unsent else None)
        ahead: Arrays = {}
        carry, stepped, result = function(carry, turn)

        fetched = ahead or fetch_next()
        new = dict(enumerate(jax.tree.leaves(stepped)))
        unsent = {i: new.pop(i) for i in unsent}
        return (index + direction, carry, _with_layer(changed, new, index), fetched, unsent), result

    if any(map(is_on_host, jax.tree.leaves((read, changed)))):
        require_sound_jax()
    # The index is a counter. Only then can a GPU's copy engine take over the transfers.
    fetched, unsent = fetch_from_host((read, changed[0]), first), fetch_from_host(changed, first)
    loop, results = lax.scan(
        take_turn, (np.int32(first), carry, changed, fetched, unsent), length=depth, reverse=reverse
    )
    _, carry, changed, _, unsent = loop
    return carry, _with_layer(changed, unsent, last), results


def one_layer(stacked: Tree, index: Array | int) -> Tree:
    def of_array(x: Array) -> Array:
        return on_device(lax.dynamic_slice_in_dim(x, index, 1, allow_negative_indices=False))

    return jax.tree.map(of_array, stacked)


def _together(*trees: Tree) -> Tree:
    """The same trees, of which none is ready until all are.

    To `shard_map`, each would then differ between replicas if any did. There, XLA picks the order.
    """
    return trees if any(map(varying_axes, jax.tree.leaves(trees))) else opaque(trees)


def _with_layer(stacked: Tree, layer: Arrays, index: Array | int) -> Tree:
    """Writes one layer into some of the `stacked` arrays."""
    arrays = jax.tree.leaves(stacked)
    for i, x in layer.items():
        arrays[i] = lax.dynamic_update_slice_in_dim(
            arrays[i], in_memory_of(x, arrays[i]), index, 0, allow_negative_indices=False
        )
    return refilled(stacked, arrays)


def require_sound_jax() -> None:
    """Refuses the versions of JAX that cannot stream layers from the host."""
    if jax.__version_info__ < (0, 10):
        raise RuntimeError(
            f"jax {jax.__version__} cannot keep layers in host memory. Install jax 0.11.1 or later."
        )
    if jax.__version_info__ < (0, 11, 1) and jax.default_backend() == "gpu":
        raise RuntimeError(
            f"jax {jax.__version__} would give wrong results: on a GPU, 0.10 and 0.11.0 read the "
            "wrong layers of an array in host memory. Install jax 0.11.1 or later, which needs "
            "Python 3.12, or train without offloading."
        )
