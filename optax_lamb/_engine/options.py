"""Lets the caller of `init` see options of an optimizer that its arrays do not show.

`convert_state` must know the new optimizer's rate and its bounds on the loss scale, and
`with_master_weights` must know what storage its inner optimizer was given. That optimizer may lie
deep inside Optax's wrappers, and the only thing that comes out of those is its state.
"""

from collections.abc import Iterator
from typing import Self

import jax

from optax_lamb._tree import Tree


class CarriesOptions:
    """A mixin for a state class, which gives the state that `init` returns an attribute `options`.

    That is no field. It is not saved, and it is None again once JAX has rebuilt the state from its
    leaves, as a step or a `jit` does.
    """

    options: object = None

    def carrying(self, options: object) -> Self:
        self.options = options
        return self

    def __getstate__(self) -> None:
        """Leaves the options out of a pickle. They may hold a schedule, which has none."""


def options_within(state: Tree) -> Iterator[object]:
    """The options of every state in any nesting of states, from the outside in."""
    return (x.options for x in _carriers(state))


def copy_options(state: Tree, rebuilt: Tree) -> Tree:
    """Returns `rebuilt`, which has the structure of `state`, and now its options too."""
    for old, new in zip(_carriers(state), _carriers(rebuilt), strict=True):
        new.carrying(old.options)
    return rebuilt


def _carriers(state: Tree) -> Iterator[CarriesOptions]:
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, CarriesOptions)):
        if isinstance(node, CarriesOptions) and isinstance(node, tuple):
            yield node
            yield from _carriers(tuple(node))
