"""Gives each layer, micro-batch and step PRNG keys of its own.

Each function changes the typed keys in a tree, and leaves its other leaves as they are. A user's
function will split its key, or fold in a small count, as Flax does. So layers and steps fold in
numbers from the top of the range, and the keys that they get differ from all of those.
"""

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._base.arrays import is_key
from optax_lamb._base.trees import Tree


def for_micro_batch(tree: Tree, index: Array | int) -> Tree:
    def folded(key: Array) -> Array:
        return jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), index).reshape(key.shape)

    return jax.tree.map(lambda x: folded(x) if is_key(x) else x, tree)


def for_layer(tree: Tree, index: Array | int) -> Tree:
    return for_micro_batch(tree, ~jnp.uint32(index))


def for_next_step(params: Tree, is_skipped: Array) -> Tree:
    def advanced(key: Array) -> Array:
        return jnp.where(is_skipped, key, for_layer(key, 0))

    return jax.tree.map(lambda x: advanced(x) if is_key(x) else x, params)


def hidden(tree: Tree) -> Tree:
    """Integer zeros in place of the keys, since Optax's optimizers do arithmetic on every leaf."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.int32) if is_key(x) else x, tree)
