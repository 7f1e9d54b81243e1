"""Lets any optimizer take None for a gradient, as this package's do."""

from typing import Any

import jax
import optax

from optax_lamb._tree.paths import Tree, is_absent


def allow_missing_gradients(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`inner` gets zeros for such a leaf. Its update and new state for that leaf are discarded."""

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        treedef: Any = jax.tree.structure(updates, is_leaf=is_absent)
        grads, weights = map(treedef.flatten_up_to, (updates, params))
        is_missing = [g is None and w is not None for g, w in zip(grads, weights, strict=True)]
        if not any(is_missing):
            return inner.update(updates, state, params, **extra)

        def mirrors_params(tree: Tree) -> bool:
            return treedef == jax.tree.structure(tree, is_leaf=is_absent)

        def substituted(tree: Tree, substitute: Tree) -> Tree:
            """`tree`, with the leaves of `substitute` wherever a gradient is missing."""
            if not mirrors_params(tree):  # Such as a count.
                return tree
            rows = zip(is_missing, *map(treedef.flatten_up_to, (substitute, tree)), strict=True)
            return treedef.unflatten([other if missing else own for missing, other, own in rows])

        with_zeros = substituted(updates, optax.tree.zeros_like(params))
        steps, new_state = inner.update(with_zeros, state, params, **extra)
        new_state = jax.tree.map(substituted, new_state, state, is_leaf=mirrors_params)
        return substituted(steps, updates), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update)
