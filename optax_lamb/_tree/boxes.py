"""The boxes that Flax NNX keeps arrays in: its Variables, and `jax.Ref`.

Flax is no dependency of this package, so a Variable is recognised by its methods.
"""

from typing import Any

import jax


def is_variable(x: object) -> bool:
    # In NNX's hijax mode a variable is itself traced, and then its abstract value has the methods.
    return hasattr(type(x.aval if isinstance(x, jax.core.Tracer) else x), "get_metadata")


def read(leaf: Any) -> Any:
    """The array in a box, or the leaf itself. In NNX's hijax and ref modes, boxes are leaves."""
    if is_variable(leaf):
        return leaf.get_value() if hasattr(leaf, "get_value") else leaf.value
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def without_empty_variables(tree: Any) -> Any:
    """`tree` with a bare None in place of each variable that holds None.

    NNX, and the trainers that are built on it, expect every variable to hold an array.
    """
    return jax.tree.map(
        lambda x: None if is_variable(x) and read(x) is None else x, tree, is_leaf=is_variable
    )


def refilled(tree: Any, values: list[Any]) -> Any:
    """`tree` with `values` as its leaves. Where a leaf was a box, the value gets a new box."""

    def write(leaf: Any, value: Any) -> Any:
        if is_variable(leaf):
            return leaf.copy(value)
        return jax.new_ref(value) if isinstance(leaf, jax.Ref) else value

    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, [write(*x) for x in zip(leaves, values, strict=True)])
