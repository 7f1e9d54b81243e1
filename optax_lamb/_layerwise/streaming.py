"""The loop over stacked layers, any of which may be in the host's memory.

XLA can only slice a host array, or overwrite a slice of it. Any other operation on it would run on
the host's CPU, and a copy would double the host's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import in_memory_of, is_on_host, on_device
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import together
from optax_lamb._step.rule import Record, static

Arrays = dict[Any, Array]


class Stack(Record):
    """An array with one part for each layer. A part keeps the `axis`, with a length of 1."""

    array: Array
    axis: int = static(0)

    def layer(self, index: Array | int) -> Array:
        """On the device."""
        return on_device(
            lax.dynamic_slice_in_dim(self.array, index, 1, self.axis, allow_negative_indices=False)
        )

    def with_layer(self, part: Array, index: Array | int) -> "Stack":
        part = in_memory_of(part, self.array)
        array = lax.dynamic_update_slice_in_dim(
            self.array, part, index, self.axis, allow_negative_indices=False
        )
        return Stack(array, self.axis)


Stacks = dict[Any, Stack]


def joined(parts: Array, axis: int) -> Array:
    """The whole array, from parts that a loop has stacked on a new axis 0."""
    return jnp.moveaxis(jnp.squeeze(parts, axis + 1), 0, axis)


class Update(NamedTuple):
    """The arrays that a loop updates in place, and what it does with each layer's gradients."""

    weights: Stacks
    state: Stacks
    # From the layer's index, weights, gradients and state, to its weights, state and any result.
    function: Callable[[Array, Arrays, Arrays, Arrays], tuple[Arrays, Arrays, Tree]]

    @property
    def is_on_host(self) -> bool:
        return any(is_on_host(x) for x in jax.tree.leaves((self.weights, self.state)))


def scan_layers(
    phases: Sequence[Callable[[Tree, Arrays], Tree]],
    finish: Callable[[Tree, Array, Arrays, Arrays], tuple[Tree, tuple[Arrays, Arrays], Tree]],
    carry: Tree,
    read: Stacks,
    changed: tuple[Stacks, Stacks],
    depth: int,
    reverse: bool = False,
) -> tuple[Tree, tuple[Stacks, Stacks], Tree]:
    """Like `lax.scan` over the stacks in `read`, and over the weights and the state in `changed`.

    In each turn, the carry goes through each `phase(carry, layer)`, where `layer` has the parts of
    `read` and of the weights. `finish(carry, index, layer, state)` then returns the next carry, the
    new parts of `changed`, and a result. This returns the last carry, `changed` and all results.

    During the first phase, the previous layer goes back to the host. During the second, the next
    one is fetched, and this one's state. The two transfers cannot run together, because XLA would
    copy a host array that is read while it is written. The first turn has no previous layer, and
    the last no next one. Their indices are clamped, so one layer too many goes each way.
    """
    first, last, direction = (depth - 1, 0, -1) if reverse else (0, depth - 1, 1)

    def take_turn(loop: Tree, _: None) -> tuple[Tree, Tree]:
        index, carry, changed, fetched, unsent = loop
        # All reading comes after this. To read the old arrays, XLA would have to copy them.
        changed = _with_layer(changed, unsent, index - direction)
        layer = {k: x.layer(index) for k, x in (read | changed[0]).items() if k not in fetched}
        layer |= fetched
        for number, phase in enumerate(phases):
            if number:
                carry, sent = together(carry, tuple(map(_on_host, changed)))
                changed = changed[0] | sent[0], changed[1] | sent[1]
            carry = phase(carry, layer)

        state = {k: x.layer(index) for k, x in changed[1].items()}
        fetched = _fetch(read | changed[0], _next_index(index, direction, depth))
        if any(unsent):  # XLA takes a transfer for short, and would hide it only behind `finish`.
            state, fetched = together(state, fetched)
        carry, parts, result = finish(carry, index, layer, state)

        unsent = tuple({k: new[k] for k in old} for new, old in zip(parts, unsent, strict=True))
        staying = [{k: x[k] for k in x if k not in y} for x, y in zip(parts, unsent, strict=True)]
        changed = _with_layer(changed, staying, index)
        return (index + direction, carry, changed, fetched, unsent), result

    if any(map(_on_host, (read, *changed))):
        require_sound_jax()
    # The index is a counter. Only then can a GPU's copy engine take over the transfers.
    unsent = tuple(_fetch(x, first) for x in changed)
    loop = np.int32(first), carry, changed, _fetch(read | changed[0], first), unsent
    (_, carry, changed, _, unsent), results = lax.scan(
        take_turn, loop, length=depth, reverse=reverse
    )
    return carry, _with_layer(changed, unsent, last), results


def read_layers(
    function: Callable[[Tree, Arrays], tuple[Tree, Tree]],
    carry: Tree,
    read: Stacks,
    depth: int,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """`scan_layers` for a `function(carry, layer)` that changes no stack."""

    def finish(carry: Tree, _: Array, layer: Arrays, state: Arrays) -> tuple[Tree, Any, Tree]:
        carry, result = function(carry, layer)
        return carry, ({}, {}), result

    carry, _, results = scan_layers([], finish, carry, read, ({}, {}), depth, reverse)
    return carry, results


def _on_host(stacks: Stacks) -> Stacks:
    return {k: x for k, x in stacks.items() if is_on_host(x.array)}


def _fetch(stacks: Stacks, index: Array | int) -> Arrays:
    return {k: x.layer(index) for k, x in _on_host(stacks).items()}


def _next_index(index: Array, direction: int, depth: int) -> Array:
    """Without the casts, XLA would take this from the loop's next count. It counts in place, and so
    would first wait for every transfer that uses this count.
    """
    narrow = "int16" if depth < np.iinfo(np.int16).max else "int32"
    return (index.astype(narrow) + direction).astype("int32")


def _with_layer(
    changed: tuple[Stacks, Stacks], parts: Sequence[Arrays], index: Array | int
) -> tuple[Stacks, Stacks]:
    """Writes one layer into some of the weights and some of the state."""
    weights, state = (
        stacks | {k: stacks[k].with_layer(x, index) for k, x in new.items()}
        for stacks, new in zip(changed, parts, strict=True)
    )
    return weights, state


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
