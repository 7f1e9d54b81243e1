"""Gives each micro-batch, step and part of the optimizer PRNG keys of its own.

Each function changes the typed keys in a tree, and leaves its other leaves as they are.
"""

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._base.arrays import is_key
from optax_lamb._base.trees import Tree


def folded(tree: Tree, number: Array | int) -> Tree:
    def of_key(key: Array) -> Array:
        return jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), number).reshape(key.shape)

    return jax.tree.map(lambda x: of_key(x) if is_key(x) else x, tree)


def apart(tree: Tree, number: Array | int) -> Tree:
    """Keys that differ from all that a user's code derives.

    That code will split its key, or fold in a small count, as Flax does. So this folds in a number
    from the top of the range.
    """
    return folded(tree, ~jnp.uint32(number))


def for_next_step(params: Tree, is_skipped: Array) -> Tree:
    return jax.tree.map(lambda x: jnp.where(is_skipped, x, apart(x, 0)) if is_key(x) else x, params)


def hidden(tree: Tree) -> Tree:
    """Integer zeros in place of the keys, since Optax's optimizers do arithmetic on every leaf."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.int32) if is_key(x) else x, tree)
