"""Checks what `layerwise` is given, and splits the batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.array_types import is_array, is_traced, is_trainable
from optax_lamb._tree import Params, Tree
from optax_lamb._tree.paths import name_of, with_paths


def check_params(params: Tree) -> None:
    """Requires `(shared, layers)`, with one depth for all leaves of the layers."""
    if not isinstance(params, tuple) or len(params) != 2 or not jax.tree.leaves(params[1]):
        raise TypeError(
            "`params` must be the tuple `(shared, layers)`, in which each leaf of `layers` is "
            f"stacked on axis 0; got {jax.tree.structure(params)}."
        )
    for name, leaf in Params(params, allow_quantized=True).leaves.items():
        if not is_array(leaf):
            raise TypeError(f"Leaf '{name}' of `params` is no array. Filter it out of the model.")
    (first, stack), *_ = layers = Params(params[1], allow_quantized=True).leaves.items()
    for name, leaf in layers:
        if not np.shape(leaf) or np.shape(leaf)[:1] != np.shape(stack)[:1] or not len(leaf):
            other = f", and leaf '{first}' has {np.shape(stack)}" if name != first else ""
            raise ValueError(
                f"Leaf '{name}' of the layers has shape {np.shape(leaf)}{other}. Stack all of "
                "them to one depth on axis 0, and put any other leaf among the shared ones."
            )
        sharding = jax.typeof(leaf).sharding if is_traced(leaf) else getattr(leaf, "sharding", None)
        if sharding is not None and sharding.shard_shape(leaf.shape)[0] != len(leaf):
            raise ValueError(
                f"Leaf '{name}' is split between devices along its layers, so each step would "
                "gather all of them. Split it along another axis."
            )


class Parts:
    """A batch, cut along axis 0 into micro-batches. Each of them gets its scalars whole."""

    def __init__(self, batch: Tree, count: int) -> None:
        self._leaves, self._structure = jax.tree.flatten(batch)
        self.count = count
        rows = {name_of(path): len(x) for path, x in with_paths(batch) if np.ndim(x)}
        for name, length in rows.items():
            if count > 1 and (length % count or len(set(rows.values())) > 1):
                raise ValueError(
                    f"Leaf '{name}' of the batch has {length} rows, of {rows} in all. For "
                    f"`micro_batches={count}`, all need one number of rows that it divides."
                )
        # After a reshape, rows that are split between devices would lie along the new axis.
        self._stacks = {
            place: jnp.stack(jnp.split(x, count))
            for place, x in enumerate(self._leaves)
            if count > 1 and np.ndim(x)
        }

    def __getitem__(self, index: Array | int) -> Tree:
        leaves = enumerate(self._leaves)
        own = [self._stacks[i][index] if i in self._stacks else x for i, x in leaves]
        return jax.tree.unflatten(self._structure, own)


def check_activation(x: Tree) -> Tree:
    """For what `first` returns."""
    if not (leaves := jax.tree.leaves(x)) or not all(map(is_trainable, leaves)):
        raise TypeError(
            f"`first` must return floating-point arrays; got {_types(x)}. Each layer also gets "
            "the batch, so masks and positions can come from there."
        )
    return x


def check_same_type(x: Tree, result: Tree) -> Tree:
    """For what `layer` returns."""
    if _types(x) != _types(result):
        raise TypeError(
            f"`layer` must return `x` with the shapes and dtypes that it came with, {_types(x)}; "
            f"got {_types(result)}. Cast its result, or return that dtype from `first`."
        )
    return result


def check_loss(loss: Array) -> Array:
    if not is_trainable(loss) or np.ndim(loss):
        raise TypeError(f"`last` must return the loss, one float; got {_types(loss)}.")
    return loss


def _types(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(np.shape(x))}", tree)
